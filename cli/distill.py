"""`grt distill`."""

import argparse

from ..training.settings import ADAPT, DISTILL
from .evaluate import DATA_HELP
from .train import (
    SHAPE_OPTIONS,
    add_run_options,
    add_shape_options,
    add_text_column,
    add_validation,
    get_option_overrides,
    resolve_settings,
)

_DEFAULT_TEACHER = "sentence-transformers/all-MiniLM-L6-v2"


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "distill", help="train a student, or adapt one to your texts, from a teacher's vectors"
    )
    parser.add_argument("data", nargs="+", help=f"texts: {DATA_HELP}")
    parser.add_argument(
        "--teacher", action="append", metavar="PATH_OR_ID", help=f"may be repeated (default: {_DEFAULT_TEACHER})"
    )
    parser.add_argument(
        "--student",
        metavar="PATH_OR_ID",
        help=f"a GRT encoder to train further, such as `shipped` (by default {ADAPT.epochs:g} epochs, at a lower rate)",
    )
    parser.add_argument(
        "--cache", metavar="DIRECTORY", help="for the teachers' vectors (default: the Hugging Face cache)"
    )
    add_text_column(parser)
    add_validation(parser)
    add_run_options(parser, DISTILL)
    add_shape_options(parser, "the shipped checkpoint's")
    parser.set_defaults(run=_run_distill, parameter_flags={"student_name": "--student"})


def _run_distill(args: argparse.Namespace) -> None:
    from ..training.distill import distill

    distill(
        args.data,
        args.teacher or [_DEFAULT_TEACHER],
        args.output,
        settings=resolve_settings(args, ADAPT if args.student else DISTILL),
        shape=get_option_overrides(args, list(SHAPE_OPTIONS.values())),
        student_name=args.student,
        column=args.column,
        validation=args.validation,
        cache=args.cache,
        overwrite=args.overwrite,
    )
