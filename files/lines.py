"""The numbered lines of a text file, and the CSV records that they form."""

import csv
import gzip
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from .decoding import decode_stream
from .parameters import format_parameter

MAX_LINE_LENGTH = 10_000_000  # characters
NO_SEPARATOR = "\x1e"  # for a single-column table, in which commas and semicolons are text

Line = tuple[int, str]


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a plain or gzipped file. Undecodable bytes become surrogates, which `check_text` reports."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as stream, decode_stream(stream, path, encoding) as text_stream:
            yield text_stream
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def check_text(text: str, path: Path, number: int, unit: str = "line") -> None:
    """Raise a `ValueError` that names the line or row `number` if `text` contains a surrogate."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        if "\udc80" <= text[error.start] <= "\udcff":  # the range that represents undecodable bytes
            cause = (
                'in this encoding: save the file as UTF-8 ("CSV UTF-8" in Excel), '
                f"or name its encoding with {format_parameter('encoding')}"
            )
        else:
            cause = f"(it contains the lone surrogate {text[error.start]!a}): remove that character"
        raise ValueError(f"{path}, {unit} {number} is not valid text {cause}") from None


def read_lines(path: Path, encoding: str) -> Iterator[Line]:
    """Yield each line's number, from 1, and its text with the line terminator."""
    with open_text(path, encoding) as stream:
        for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_LENGTH + 2), ""), 1):
            if len(line.removesuffix("\n")) > MAX_LINE_LENGTH:
                raise ValueError(f"{path}, line {number} is longer than the limit of {MAX_LINE_LENGTH:,} characters")
            if not line.isascii():
                check_text(line, path, number)
            yield number, line


def split_records(lines: Iterable[Line], separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's first line number and its stripped cells. A blank line has no cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    source = iter(lines)
    pushed_back: deque[Line] = deque()
    continuation_lines: list[Line] = []

    def read_line() -> Line | None:
        return pushed_back.popleft() if pushed_back else next(source, None)

    def iter_record_lines(first_line: str) -> Iterator[str]:
        yield first_line
        for line in iter(read_line, None):
            continuation_lines.append(line)
            yield line[1]

    for number, text in iter(read_line, None):
        if '"' not in text:
            cells = text.split(separator) if separator in text or text.strip() else []
        else:
            continuation_lines.clear()
            reader = csv.reader(iter_record_lines(text), delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
            except csv.Error as error:
                if separator not in ("\t", NO_SEPARATOR):
                    raise ValueError(f"{path}, line {number} has a misplaced or unclosed quote ({error})") from None
                # TSV and single-column files are often written without quoting.
                pushed_back.extendleft(reversed(continuation_lines))
                cells = text.split(separator)
            else:
                if separator == "\t" and continuation_lines:
                    _check_tsv_quotes([(number, text), *continuation_lines], len(cells), path)
        yield number, [cell.strip() for cell in cells]


def _check_tsv_quotes(record_lines: list[Line], cell_count: int, path: Path) -> None:
    """Raise if each line of a multi-line record is also a complete unquoted row."""
    if all(line.count("\t") == cell_count - 1 > 0 for _, line in record_lines):
        raise ValueError(
            f"{path}, lines {record_lines[0][0]} to {record_lines[-1][0]} are either {len(record_lines)} rows with "
            "unpaired quotes or one row with a quoted text: remove the first quote, or save as CSV or JSON Lines"
        )
