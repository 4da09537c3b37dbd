"""The policy by which every command decodes a text file."""

import codecs
import io
import os
import re
from typing import IO, TextIO

from .parameters import format_parameter

DEFAULT_ENCODING = "utf-8-sig"

_PREFIX_SIZE = 8192
# UTF-32 comes first, because its little-endian byte-order mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# The high bytes of UTF-16 for most alphabets. UTF-8 accepts them, as control characters.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x06\x0e-\x10]")
_MAX_CONTROL_FRACTION = 1 / 64


class NotTextError(ValueError):
    """The file is binary, or is UTF-16 or UTF-32 without a byte-order mark."""


def decode_stream(stream: IO[bytes], path: str | os.PathLike[str], encoding: str = DEFAULT_ENCODING) -> TextIO:
    """Wrap the seekable binary `stream` of the file `path` in a text stream. A byte-order mark overrides `encoding`.

    Undecodable bytes become the surrogates U+DC80 to U+DCFF, so that the caller can report or replace them.
    Raises `NotTextError` if the first 8 KiB are not text.
    """
    prefix = stream.read(_PREFIX_SIZE)
    stream.seek(0)
    marked_encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if prefix.startswith(mark)), None)
    if marked_encoding is None and not _is_text(prefix, encoding):
        raise NotTextError(
            f"{path} is not {encoding.removesuffix('-sig')} text: it is binary, or has another encoding and no "
            f"byte-order mark. For UTF-16 from Windows, pass {format_parameter('encoding', 'utf-16-le')}"
        )
    return io.TextIOWrapper(stream, marked_encoding or encoding, errors="surrogateescape")


def _is_text(prefix: bytes, encoding: str) -> bool:
    """Return whether `prefix` is text in `encoding`. An occasional NUL, as in scraped text, is accepted."""
    try:
        text = codecs.getincrementaldecoder(encoding)("replace").decode(prefix)
    except UnicodeError:  # the codecs utf-16 and utf-32 require a byte-order mark
        return False
    if "\0" in text and "\N{REPLACEMENT CHARACTER}" in text:
        return False
    return len(_CONTROL_CHARACTER.findall(text)) <= _MAX_CONTROL_FRACTION * len(text)
