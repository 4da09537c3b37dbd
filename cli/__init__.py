"""The `grt` command.

Each module in `_MODULES` defines `register(commands)`, which adds its parsers and sets these defaults on them: `run`,
the function that takes the parsed arguments; optionally `extra`, the extra to suggest for a missing module; and
optionally `parameter_flags`, which maps library parameters to flags with other spellings (see `files/parameters.py`).
The modules import their dependencies inside `run`, so that `--help` is fast.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from .. import explain_missing_extra
from ..files.parameters import use_parameter_formatter
from .arguments import format_flag
from .terminal import Parser, escape_standard_streams, escape_unprintable, silence_libraries

_MODULES = {
    "similarity": "similarity",
    "info": "info",
    "convert": "convert",
    "embed": "embed",
    "search": "search",
    "mcp": "mcp",
    "cache": "cache",
    "serve": "serve",
    "finetune": "train",
    "pretrain": "train",
    "distill": "distill",
    "evaluate": "evaluate",
    "export": "export",
    "upload": "upload",
    "sunstone": "sunstone",
}


class _VersionAction(argparse.Action):
    """Looks the version up only on request, because importing importlib.metadata would slow down every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"grt {version('grt-embedding')}")
        parser.exit()


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """Build the parser. If `command` is a known command, import and register only its module."""
    parser = Parser(prog="grt", description="Sentence embeddings from plane rotations.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in [_MODULES[command]] if command in _MODULES else dict.fromkeys(_MODULES.values()):
        import_module(f".{name}", __name__).register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    try:
        with silence_libraries():
            args = build_parser(argv[0] if argv else None).parse_args(argv)
        with (
            escape_standard_streams(),
            silence_libraries(),
            explain_missing_extra(getattr(args, "extra", None)),
            use_parameter_formatter(partial(format_flag, getattr(args, "parameter_flags", {}))),
        ):
            args.run(args)
            print(end="", flush=True)  # reports a full disk under redirection like any other error
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        _discard_stdout()
        return 141
    except (ValueError, OSError, ImportError, FloatingPointError) as error:  # errors that the user can fix
        print(f"grt: error: {escape_unprintable(' '.join(str(error).split('\n')))}", file=sys.stderr)
        try:
            print(end="", flush=True)
        except OSError:
            _discard_stdout()
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _discard_stdout() -> None:
    """Redirect stdout to the null device. Otherwise Python flushes it again at exit, and prints a second error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
