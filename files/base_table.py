"""The interface that every table format implements: columns by name, and cells as strings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..shared_grt import replace_surrogates
from .header import normalize_column_name
from .lines import check_text

Records = Iterator[tuple[int, Sequence[Any]]]


class Row(NamedTuple):
    number: int  # from 1: the line number, or the row number in a Parquet file or JSON array
    cells: tuple[str, ...]


class ListRow(NamedTuple):
    number: int
    cells: tuple[list[str], ...]


class Table(ABC):
    """The columns of a file. Each iterator reads the file from its start."""

    columns: list[str]
    unit = "line"

    def __init__(self, path: Path, encoding: str) -> None:
        self.path = path
        self.encoding = encoding

    def find_column(self, *names: str) -> str | None:
        """Return the file's spelling of the first of `names` that it has, ignoring case, spaces, `_` and `-`."""
        for name in names:
            key = normalize_column_name(name)
            matches = [column for column in self.columns if column == name]
            matches = matches or [column for column in self.columns if normalize_column_name(column) == key]
            if len(matches) > 1:
                raise ValueError(f"{self.path} has {len(matches)} columns named {name!r}: rename all but one")
            if matches:
                return matches[0]
        return None

    def get_column(self, *names: str) -> str:
        """Return `find_column(*names)`, or raise `ValueError` if that is None."""
        column = self.find_column(*names)
        if column is None:
            alternatives = " or ".join(map(repr, names))
            raise ValueError(f"{self.path} has no column {alternatives}: it has {self.format_columns()}")
        return column

    def format_columns(self) -> str:
        return ", ".join(repr(column[:40]) for column in self.columns[:20]) or "none"

    def format_location(self, row: Row | ListRow) -> str:
        return f"{self.path}, {self.unit} {row.number}"

    def iter_rows(self, *columns: str, keep_empty: bool = False) -> Iterator[Row]:
        """Yield each row's cells in `columns`, by default all. A null or absent value is "".

        A row that is empty in every column is skipped, unless `keep_empty` is true.
        """
        for number, values in self._iter_values(self._resolve_columns(columns), keep_empty):
            yield Row(number, tuple([self._convert_to_text(value, number) for value in values]))

    def iter_cells(self, column: str) -> Iterator[str]:
        """Yield the cells of one column, including empty rows. It is faster than `iter_rows`."""
        records = self._iter_values([self.get_column(column)], True)
        return (self._convert_to_text(value, number) for number, (value,) in records)

    def iter_records(self, column: str) -> Iterator[tuple[int, str, dict[str, str]]]:
        """Yield each row's number, its cell in `column`, and its other scalar cells by name."""
        column = self.get_column(column)
        other_names = [name for name in self._list_scalar_columns() if name != column and self.columns.count(name) == 1]
        for number, (text, *values) in self._iter_values([column, *other_names], True):
            other_cells = {
                name: "" if value is None else replace_surrogates(str(value))
                for name, value in zip(other_names, values, strict=True)
                if not isinstance(value, list | dict | bytes)
            }
            yield number, self._convert_to_text(text, number), other_cells

    def iter_lists(self, *columns: str) -> Iterator[ListRow]:
        """Yield rows whose cells are lists. A scalar becomes a one-item list, and empty items are dropped."""
        for number, values in self._iter_values(self._resolve_columns(columns), False):
            cells = (value if isinstance(value, list) else self._parse_list(value) for value in values)
            texts = ([self._convert_to_text(item, number) for item in cell] for cell in cells)
            yield ListRow(number, tuple([text for text in cell if text] for cell in texts))

    def _resolve_columns(self, names: Sequence[str]) -> list[str]:
        return [self.get_column(name) for name in names] or self.columns

    def _list_scalar_columns(self) -> list[str]:
        return self.columns

    def _parse_list(self, value: Any) -> list[Any]:
        return [value]

    def _convert_to_text(self, value: Any, number: int) -> str:
        if type(value) is str and value.isascii():
            return value
        if isinstance(value, list | dict):
            raise ValueError(f"{self.path}, {self.unit} {number} has a list or an object where a string is expected")
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        text = "" if value is None else str(value)
        check_text(text, self.path, number, self.unit)  # a JSON escape can produce a lone surrogate
        return text

    @abstractmethod
    def _iter_values(self, columns: list[str], keep_empty: bool) -> Records:
        """Yield each row's number and its raw values in `columns`."""
