"""Removing base64, hexadecimal dumps and similar runs, which are data and not text."""

import re
import string
from collections.abc import Iterable, Iterator

_MIN_RUN_LENGTH = 60  # encoders wrap lines at 60, 64 or 76 characters
_RUN_CHARACTERS = string.ascii_letters + string.digits + "+/_=-"
_ALPHABET = f"[{_RUN_CHARACTERS}]"
# The second group is the short last line of a wrapped run.
_RUN = re.compile(
    rf"(?<!{_ALPHABET})({_ALPHABET}{{{_MIN_RUN_LENGTH},}}+)(\n[A-Za-z0-9+/]{{6,59}}+={{0,2}}$)?", re.MULTILINE
)
_DATA_URI_PAYLOAD = re.compile(r";base64,[A-Za-z0-9+/=%]+")
# Words, numbers, separators, and the hashes and UUID groups that people search for.
_WORD = re.compile(
    r"(?<![A-Za-z0-9])(?:[A-Z]{2,14}|[a-z]+|[0-9a-f]{1,12}|[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64})(?![A-Za-z0-9])"
    r"|[A-Z]?[a-z]{4,}|[_=-]|(?<!/)/(?!/)"
)
_CARRY_LENGTH = 256


def strip_encoded_data(text: str) -> str:
    """Remove encoded runs from `text`. Line breaks stay, so line numbers do not change."""
    if ";base64," in text:
        text = _DATA_URI_PAYLOAD.sub(";base64,", text)
    return _RUN.sub(_replace_run, text)


def strip_encoded_chunks(chunks: Iterable[str]) -> Iterator[str]:
    """Apply `strip_encoded_data` to a stream, with no fragment left of a run that spans two chunks."""
    carry = ""
    for chunk in chunks:
        text = carry + chunk
        run_length = len(text) - len(text.rstrip(_RUN_CHARACTERS))
        cut = len(text) - (run_length if run_length < 2 * _CARRY_LENGTH else _CARRY_LENGTH)
        carry = text[cut:]
        yield strip_encoded_data(text[:cut])
    yield strip_encoded_data(carry)


def _replace_run(match: re.Match[str]) -> str:
    run, last_line = match.groups("")
    if not _is_encoded(run):
        return match[0]
    return "\n" if last_line and _is_encoded(last_line[1:]) else last_line


def _is_encoded(run: str) -> bool:
    """Return whether under 60% of `run` matches `_WORD`, which excludes long paths and identifiers."""
    sample = run[:1000]
    return sum(map(len, _WORD.findall(sample))) < 0.6 * len(sample)
