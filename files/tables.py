"""One streaming reader for text, CSV, TSV, JSON Lines and Parquet. Cells are strings: `NA` and `007` are not parsed.

table = open_table("pairs.csv", expected_columns=["query", "answer"])
for row in table.iter_rows("query", "answer"):
    query, answer = row.cells  # table.format_location(row) is "pairs.csv, line 7"
"""

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from .. import explain_missing_extra
from .base_table import Records, Row, Table
from .decoding import DEFAULT_ENCODING
from .header import Header, find_header, normalize_column_name
from .lines import MAX_LINE_LENGTH, open_text, read_lines, split_records
from .outputs import StrPath

__all__ = ["DelimitedTable", "JsonTable", "ParquetTable", "Row", "Table", "TextTable", "open_table"]

MAX_JSON_ARRAY_LENGTH = 5 * MAX_LINE_LENGTH  # an array cannot be streamed
_HEADER_SEARCH_LINES = 30  # the first lines, which determine a header or the keys of JSON records

_STRING_LITERAL = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_STRING_LIST = re.compile(rf"\[(?:\s*(?:{_STRING_LITERAL}),?)*+\s*\]")
# Numbers keep their spelling.
_STRING_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


class TextTable(Table):
    """A file with one text on each line, as the column `text`."""

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path, encoding)
        self.columns = ["text"]

    def _iter_values(self, columns: list[str], keep_empty: bool) -> Records:
        previous_number = 0
        for number, line in read_lines(self.path, self.encoding):
            if text := line.strip():
                if keep_empty and number > previous_number + 1:  # trailing blank lines are not rows
                    yield from _iter_empty_records(range(previous_number + 1, number), len(columns))
                previous_number = number
                yield number, [text] * len(columns)


def _iter_empty_records(line_numbers: range, column_count: int) -> Records:
    return ((number, [""] * column_count) for number in line_numbers)


class DelimitedTable(Table):
    """A CSV or TSV file."""

    def __init__(self, path: Path, encoding: str, header: Header) -> None:
        super().__init__(path, encoding)
        self.header = header
        self.columns = header.names

    def _parse_list(self, value: Any) -> list[Any]:
        """Parse a list as pandas and `datasets` write it in a cell: `['one', 'two']`, with or without commas."""
        if not _STRING_LIST.fullmatch(value):
            return [value]
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(item) for item in re.findall(_STRING_LITERAL, value)]
        return [value]

    @property
    def column_count(self) -> int:
        """The number of header cells up to the last named one."""
        return max(index for index, name in enumerate(self.header.cells) if name) + 1

    def _iter_values(self, columns: list[str], keep_empty: bool) -> Records:
        return self.iter_cells_by_index([self.header.cells.index(column) for column in columns], keep_empty)

    def iter_cells_by_index(self, indices: list[int], keep_empty: bool) -> Records:
        """Yield each row's line number and its cells at `indices`, which can select unnamed or duplicate columns."""
        header = self.header
        column_count = self.column_count
        lines = islice(read_lines(self.path, self.encoding), header.line_number - 1, None)
        max_cell_count = pending_empty_rows = 0
        for number, cells in islice(split_records(lines, header.separator, self.path), 1, None):
            # In a single column, an empty cell is a blank line, or "" if it must count even at the end of the file.
            if not any(cells) and not (keep_empty and len(header.cells) == len(cells) == 1):
                pending_empty_rows += keep_empty and (bool(cells) or column_count == 1)
                continue
            # Some programs end each data row with a separator.
            max_cell_count = max_cell_count or max(len(header.cells), len(cells))
            if len(cells) > max_cell_count or any(cells[column_count:]) or len(cells) == 1 < column_count:
                raise ValueError(
                    f"{self.path}, line {number} has {len(cells)} cells, but the header on line {header.line_number} "
                    f"has {column_count}: a text that contains {header.separator!r} or a line break needs double quotes"
                )
            if pending_empty_rows:  # trailing empty rows are never yielded
                yield from _iter_empty_records(range(number - pending_empty_rows, number), len(indices))
                pending_empty_rows = 0
            yield number, [cells[index] if index < len(cells) else "" for index in indices]


class JsonTable(Table):
    """JSON Lines, or one JSON array. A record is an object, or a string that denotes `{"text": string}`."""

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path, encoding)
        with open_text(path, encoding) as stream:
            self.is_array = stream.read(1024).lstrip().startswith("[")
        self.unit = "row" if self.is_array else "line"
        keys = (key for _, record in islice(self.iter_objects(), _HEADER_SEARCH_LINES) for key in record)
        self.columns = list(dict.fromkeys(keys))
        if not self.columns:
            raise ValueError(f"{path} is empty")

    def iter_objects(self, decoder: json.JSONDecoder = _STRING_DECODER) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each record's number and its object."""
        values: Iterable[tuple[int, Any]]
        if self.is_array:
            with open_text(self.path, self.encoding) as stream:
                content = stream.read(MAX_JSON_ARRAY_LENGTH + 1)
            if len(content) > MAX_JSON_ARRAY_LENGTH:
                raise ValueError(
                    f"{self.path} is a JSON array of over {MAX_JSON_ARRAY_LENGTH:,} characters: save it as JSON Lines"
                )
            values = enumerate(self._parse_json(decoder, content, 1), 1)
        else:
            values = (
                (number, self._parse_json(decoder, line.rstrip(), number))
                for number, line in read_lines(self.path, self.encoding)
                if not line.isspace()
            )
        for number, value in values:
            if not isinstance(value, dict | str):
                raise ValueError(f"{self.path}, {self.unit} {number} is neither a JSON object nor a string")
            yield number, {"text": value} if isinstance(value, str) else value

    def _parse_json(self, decoder: json.JSONDecoder, text: str, line_number: int) -> Any:
        try:
            return decoder.decode(text)
        except json.JSONDecodeError as error:
            line_number += error.lineno - 1
            cause = f"{error.msg}, column {error.colno}"
        except RecursionError:
            cause = "nested too deeply"
        raise ValueError(f"{self.path}, line {line_number} is not valid JSON ({cause}): write one object on each line")

    def _iter_values(self, columns: list[str], keep_empty: bool) -> Records:
        for number, record in self.iter_objects():
            if keep_empty or any(value not in (None, "") for value in record.values()):
                yield number, [record.get(find_key(record, name)) for name in columns]


def find_key(record: dict[str, Any], name: str) -> str:
    """Return the key of `record` that equals `name`, or else one that is another spelling of it, or else `name`."""
    if name in record:
        return name
    return next((key for key in record if normalize_column_name(key) == normalize_column_name(name)), name)


class ParquetTable(Table):
    unit = "row"

    def __init__(self, path: Path, encoding: str) -> None:
        super().__init__(path, encoding)
        with self._open_file() as file:
            self.schema = file.schema_arrow
        self.columns = self.schema.names

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        with explain_missing_extra():
            import pyarrow.parquet

        with self.path.open("rb") as stream:  # pyarrow cannot open every valid file name
            try:  # with a buffer, a row group is read one page at a time
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            except (pyarrow.ArrowException, OSError, UnicodeError) as error:
                raise ValueError(f"{self.path} is not a Parquet file, or is damaged: {error}") from None

    def iter_batches(self, columns: list[str] | None = None, batch_size: int = 1024) -> Iterator[Any]:
        """Yield Arrow record batches with `columns`, by default all."""
        with self._open_file() as file:
            yield from file.iter_batches(batch_size=batch_size, columns=columns, use_threads=False)

    def _list_scalar_columns(self) -> list[str]:
        """Omit nested and binary columns: vectors and images take far longer to read than texts."""
        return [field.name for field in self.schema if not field.type.num_fields and "binary" not in str(field.type)]

    def _iter_values(self, columns: list[str], keep_empty: bool) -> Records:
        number = 0
        for batch in self.iter_batches(list(dict.fromkeys(columns))):
            try:
                rows = list(zip(*(batch[name].to_pylist() for name in columns), strict=True))
            except UnicodeError as error:
                raise ValueError(f"{self.path} is damaged: {error}") from None
            for values in rows:
                number += 1
                if keep_empty or any(value not in (None, "") for value in values):
                    yield number, values


def open_table(
    path: StrPath, expected_columns: Iterable[str] = (), encoding: str = DEFAULT_ENCODING, lines: bool = False
) -> Table:
    """Open a file in the format that its suffix names. All formats but Parquet can also end in `.gz`.

    `expected_columns` distinguishes a CSV's header from a title above it. A file with another suffix, such as `.txt`,
    has one text on each line, unless `expected_columns` is not empty. With `lines=True`, such a file is never read as
    a CSV: pass it if `expected_columns` only lists default names for a single column.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f'{path} is a workbook: save the sheet as "CSV UTF-8"')
    if suffix in (".parquet", ".pq"):
        return ParquetTable(path, encoding)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return JsonTable(path, encoding)
    expected_keys = {normalize_column_name(name) for name in expected_columns}
    is_text_file = suffix not in (".csv", ".tsv", ".tab")
    if is_text_file and (lines or not expected_keys):
        return TextTable(path, encoding)
    header = find_header(list(islice(read_lines(path, encoding), _HEADER_SEARCH_LINES)), expected_keys, path)
    has_text_column = "text" in map(normalize_column_name, header.names)
    has_text_header = has_text_column and (header.line_number == 1 or header.separator == "\t")
    if is_text_file and expected_keys == {"text"} and not has_text_header:  # a `TextTable` has this column too
        return TextTable(path, encoding)
    return DelimitedTable(path, encoding, header)
