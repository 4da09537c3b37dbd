"""Detection of a CSV file's separator and header row."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .lines import NO_SEPARATOR, Line, split_records

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 4  # above the header of a single-column table


@dataclass(frozen=True)
class Header:
    separator: str
    line_number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def normalize_column_name(name: str) -> str:
    """Return a key that is equal for spellings such as `File Name`, `file_name` and `filename`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_header(first_lines: list[Line], expected_keys: Collection[str], path: Path) -> Header:
    """Return the row of `first_lines` that matches the most `expected_keys`, or else the first that is not a title."""
    separators = _SEPARATORS
    if first_lines and (directive := re.fullmatch(r'"?sep=(.)"?\n', first_lines[0][1], re.IGNORECASE)):
        separators = directive[1]
        first_lines = first_lines[1:]
    first_lines = [line for line in first_lines if not line[1].startswith("# ")]

    def score_candidate(candidate: tuple[Header, bool]) -> tuple[int, ...]:
        header, follows_title = candidate
        match_count = sum(normalize_column_name(name) in expected_keys for name in header.names)
        return match_count, follows_title, len(header.names) > 1, -header.line_number, len(header.names)

    candidates = [
        candidate
        for separator in separators
        for candidate in _iter_candidates(first_lines, separator, expected_keys, path)
    ]
    if not candidates:
        raise ValueError(f"{path} has no header row: it is empty, or its first line has an unclosed quote")
    best, _ = max(candidates, key=score_candidate)
    return Header(NO_SEPARATOR, best.line_number, best.cells) if len(best.cells) == 1 else best


def _iter_candidates(
    first_lines: list[Line], separator: str, expected_keys: Collection[str], path: Path
) -> Iterator[tuple[Header, bool]]:
    """Yield each row that can be the header, and whether only title rows precede it.

    A header has more names than any preceding row. A single-column header is an expected name after an empty row.
    """
    max_name_count = 0
    is_title_complete = True
    with suppress(ValueError):  # a wrong separator makes valid quotes appear misplaced
        for line_number, cells in split_records(first_lines, separator, path):
            header = Header(separator, line_number, cells)
            follows_title = is_title_complete and max_name_count <= 1
            is_expected_name = len(cells) == 1 and normalize_column_name(cells[0]) in expected_keys
            is_single_column = follows_title and is_expected_name and line_number <= _MAX_TITLE_LINES + 1
            if len(header.names) > max_name_count or is_single_column:
                yield header, follows_title
                max_name_count = len(header.names)
            is_title_complete = not header.names or (len(cells) > 1 and not any(cells[1:]))
