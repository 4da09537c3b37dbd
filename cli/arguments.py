"""Arguments that several commands share."""

import argparse
import codecs
from collections.abc import Mapping

from ..files.decoding import DEFAULT_ENCODING

TABLE_HELP = "text (one a line), CSV, TSV, JSON Lines or Parquet; all but Parquet may be gzipped"


def format_flag(flags: Mapping[str, str], name: str, value: object) -> str:
    """Return the command-line form of the library parameter `name`. `flags` lists the flags with other spellings."""
    flag = flags.get(name) or f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return flag
    return " ".join([flag, *map(str, value if isinstance(value, list | tuple) else [value])])


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_text(text: str) -> str:
    """Reject lone surrogates, to which Python converts bytes that are invalid in the terminal's encoding."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise argparse.ArgumentTypeError(
            f"{text[:60]!r} is not valid text: character {error.start + 1} is a lone surrogate, or a byte that is "
            "invalid in the terminal's encoding"
        ) from None
    return text


def parse_device(text: str) -> str:
    if text == "cpu":
        return text
    from .. import explain_missing_extra

    with explain_missing_extra():
        import torch

    try:
        torch.zeros(1, device=text).cpu()
    except RuntimeError, AssertionError, ImportError:
        raise argparse.ArgumentTypeError(f"this PyTorch has no device {text!r}") from None
    return text


def parse_encoding(name: str) -> str:
    try:
        "".encode(name)  # rejects binary codecs such as hex
        return DEFAULT_ENCODING if codecs.lookup(name).name == "utf-8" else name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_model_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="PATH_OR_ID", help="a checkpoint (default: shipped, the one in grt)")


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_device, help="cpu, cuda, mps or xpu (default: the fastest available)")


def add_corpus_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that select how a file of texts is read and embedded."""
    parser.add_argument("--column", metavar="NAME", help="the text column (default: text, sentence...)")
    parser.add_argument(
        "--encoding", type=parse_encoding, default=DEFAULT_ENCODING, help="if not UTF-8: cp1252, utf-16-le..."
    )
    add_model_option(parser)
    add_device_option(parser)
    parser.add_argument(
        "--batch-size", type=parse_positive_int, default=64, metavar="N", help="for PyTorch (default: 64)"
    )
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
