"""`grt finetune` and `grt pretrain`."""

import argparse
from dataclasses import fields, replace
from typing import Any

from ..training.settings import (
    BLOCK_SIZE,
    FEW_SHOT_CLASS_SIZE,
    FINETUNE,
    FINETUNE_FEW_SHOT,
    FINETUNE_LABELLED,
    KEEP,
    OPTIMIZERS,
    PRETRAIN,
    PUBLISHED_NLI,
    PUBLISHED_STS,
    PUBLISHED_TOKENIZER,
    Settings,
)
from .arguments import add_model_option
from .evaluate import DATA_HELP, add_column_options, get_requested_columns

SHAPE_OPTIONS = {
    "--width": "hidden_size",
    "--blocks": "num_hidden_layers",
    "--heads": "num_attention_heads",
    "--ffn-width": "intermediate_size",
    "--attention-stages": "n_qkv_rotations",
    "--mixer-stages": "n_mixer_rotations",
    "--ffn-stages": "ffn_n_rotations",
    "--max-length": "max_position_embeddings",
}


def register(commands: argparse._SubParsersAction) -> None:
    finetune = commands.add_parser(
        "finetune", help="train an encoder on your pairs, triplets, scored pairs or labelled texts"
    )
    finetune.epilog = (
        f"Labelled texts default to {FINETUNE_LABELLED.epochs:g} epochs in batches of {FINETUNE_LABELLED.batch_size}, "
        f"or {FINETUNE_FEW_SHOT.epochs:g} epochs in batches of {FINETUNE_FEW_SHOT.batch_size} "
        f"if there are fewer than {FEW_SHOT_CLASS_SIZE} per class."
    )
    finetune.add_argument("data", nargs="*", help=DATA_HELP)
    add_model_option(finetune)
    finetune.add_argument(
        "--recipe",
        choices=("default", "published"),
        default="default",
        help="published: the GRT authors' two stages, on triplets and then scored pairs, with their own defaults",
    )
    add_column_options(finetune)
    add_validation(finetune)
    add_run_options(finetune, FINETUNE).add_argument(
        "--keep",
        type=float,
        metavar="FRACTION",
        help=f"of the starting weights to keep, to reduce forgetting (default: {KEEP})",
    )
    finetune.set_defaults(run=_run_finetune)

    pretrain = commands.add_parser("pretrain", help="train a causal language model on text")
    pretrain.add_argument("data", nargs="+", help=f"texts: {DATA_HELP}")
    pretrain.add_argument("--tokenizer", metavar="PATH_OR_ID", help=f"default: {PUBLISHED_TOKENIZER}")
    pretrain.add_argument("--model", metavar="PATH_OR_ID", help="continue training this causal model")
    add_text_column(pretrain)
    training = add_run_options(pretrain, PRETRAIN)
    training.add_argument("--block-size", type=int, metavar="N", help=f"tokens in an example (default: {BLOCK_SIZE})")
    training.add_argument(
        "--accumulation", type=int, metavar="N", help="split each batch into N micro-batches, to save memory"
    )
    add_shape_options(pretrain, "GRT-30M's")
    pretrain.set_defaults(run=_run_pretrain, parameter_flags={"model_name": "--model"})


def add_text_column(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--column", metavar="NAME", help="the column of texts (default: text, sentence or content)")


def add_validation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--validation",
        action="append",
        default=[],
        metavar="DATA",
        help="score on this at each checkpoint: anything that `grt evaluate` reads; may be repeated",
    )


def add_run_options(parser: argparse.ArgumentParser, defaults: Settings) -> argparse._ArgumentGroup:
    parser.add_argument("-o", "--output", required=True, metavar="DIRECTORY", help="the output directory for the model")
    parser.add_argument("--overwrite", action="store_true", help="replace that model, or another unfinished run")
    group = parser.add_argument_group("training", "Repeat a command to resume it.")
    length = group.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float, metavar="N", help=f"default: {defaults.epochs:g}")
    length.add_argument("--steps", type=int, metavar="N", help="instead of --epochs")
    group.add_argument(
        "--batch-size", type=int, metavar="N", help=f"over all processes (default: {defaults.batch_size})"
    )
    group.add_argument("--learning-rate", type=float, metavar="RATE", help=f"default: {defaults.learning_rate:g}")
    group.add_argument(
        "--table-learning-rate",
        type=float,
        metavar="RATE",
        help=f"for the token table (default: {defaults.table_learning_rate / defaults.learning_rate:.2g} times that)",
    )
    group.add_argument("--optimizer", choices=OPTIMIZERS, help=f"default: {defaults.optimizer}")
    group.add_argument(
        "--checkpoint-steps", type=int, metavar="N", help="validate and save this often (default: a tenth of the run)"
    )
    group.add_argument("--seed", type=int, metavar="N", help=f"default: {defaults.seed}")
    return group


def add_shape_options(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("shape of a new model", f"The default is {default}.")
    for option, key in SHAPE_OPTIONS.items():
        group.add_argument(option, dest=key, type=int, metavar="N", help=key)


def get_option_overrides(args: argparse.Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def resolve_settings(args: argparse.Namespace, defaults: Settings) -> Settings:
    overrides = get_option_overrides(args, [field.name for field in fields(Settings)])
    if "epochs" in overrides:
        overrides["steps"] = None
    if "learning_rate" in overrides:  # the table's rate scales with it
        ratio = defaults.table_learning_rate / defaults.learning_rate
        overrides.setdefault("table_learning_rate", ratio * overrides["learning_rate"])
    return replace(defaults, **overrides)


def _run_finetune(args: argparse.Namespace) -> None:
    if args.recipe == "default" and not args.data:
        raise ValueError("Specify the data to train on: pairs, triplets, scored pairs or labelled texts")
    if args.recipe == "published" and (args.columns or args.score_column or args.label_column or args.keep):
        raise ValueError("--columns, --score-column, --label-column and --keep are not part of the published recipe")
    from ..training.finetune import finetune, finetune_published

    options = {"model_name": args.model, "validation": args.validation, "overwrite": args.overwrite}
    if args.recipe == "published":
        stages = resolve_settings(args, PUBLISHED_NLI), resolve_settings(args, PUBLISHED_STS)
        finetune_published(args.data, args.output, settings=stages, **options)
    else:
        options |= get_option_overrides(args, ["keep"])
        options |= {"settings": resolve_settings(args, FINETUNE), "columns": get_requested_columns(args)}
        options["labelled_settings"] = resolve_settings(args, FINETUNE_LABELLED)
        options["few_shot_settings"] = resolve_settings(args, FINETUNE_FEW_SHOT)
        finetune(args.data, args.output, **options)


def _run_pretrain(args: argparse.Namespace) -> None:
    from ..training.pretrain import pretrain

    pretrain(
        args.data,
        args.output,
        settings=resolve_settings(args, PRETRAIN),
        shape=get_option_overrides(args, list(SHAPE_OPTIONS.values())),
        tokenizer_name=args.tokenizer,
        model_name=args.model,
        block_size=args.block_size,
        column=args.column,
        overwrite=args.overwrite,
    )
