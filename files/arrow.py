"""A table's columns as Arrow arrays, with the types that its format stores."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..shared_grt import replace_surrogates
from .tables import DelimitedTable, JsonTable, ParquetTable, Table, find_key
from .texts import iter_chunks

type Batches = Iterator[list[pa.Array]]

_BATCH_ROWS = 1024
_BATCH_CHARACTERS = 2_000_000
_TYPED_DECODER = json.JSONDecoder(strict=False)
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, UnicodeError)


def read_other_columns(table: Table, text_column: str) -> tuple[list[pa.Field], Batches]:
    """Return the fields of all columns but `text_column`, and their batches. Empty rows are included."""
    match table:
        case ParquetTable():
            indices = [index for index, name in enumerate(table.columns) if name != text_column]
            batches = ([batch.column(index) for index in indices] for batch in table.iter_batches())
            return [table.schema.field(index) for index in indices], batches
        case DelimitedTable():
            return _read_delimited_columns(table, text_column)
        case JsonTable():
            return _read_json_columns(table, text_column)
    return [], iter(())


def _read_delimited_columns(table: DelimitedTable, text_column: str) -> tuple[list[pa.Field], Batches]:
    names = table.header.cells[: table.column_count]
    indices = [index for index, name in enumerate(names) if name != text_column]
    rows = (cells for _, cells in table.iter_cells_by_index(indices, keep_empty=True))
    chunks = iter_chunks(rows, _BATCH_ROWS, _BATCH_CHARACTERS, lambda cells: sum(map(len, cells)))
    batches = ([pa.array(column, pa.string()) for column in zip(*chunk, strict=True)] for chunk in chunks)
    return [pa.field(names[index], pa.string()) for index in indices], batches


def _read_json_columns(table: JsonTable, text_column: str) -> tuple[list[pa.Field], Batches]:
    """Read the file once to infer the types. A key whose values have no common type is stored as JSON text."""
    types: dict[str, pa.DataType | None] = {}
    for chunk in _iter_json_chunks(table, text_column):
        for key in dict.fromkeys(key for record in chunk for key in record):
            types[key] = _widen_type(types.get(key, pa.null()), [record.get(key) for record in chunk])
    # An integer above 2^53 does not convert to a double, so a type with doubles needs a second pass.
    float_keys = [key for key, data_type in types.items() if "double" in str(data_type)]
    for chunk in _iter_json_chunks(table, text_column) if float_keys else ():
        for key in float_keys:
            try:
                _convert_values([record.get(key) for record in chunk], types[key])
            except _CONVERSION_ERRORS:
                types[key] = None
    types = {key: data_type if _is_storable(data_type) else None for key, data_type in types.items()}
    fields = [
        pa.field(replace_surrogates(key), pa.string() if data_type is None else data_type)
        for key, data_type in types.items()
    ]
    batches = (
        [_convert_values([record.get(key) for record in chunk], data_type) for key, data_type in types.items()]
        for chunk in _iter_json_chunks(table, text_column)
    )
    return fields, batches


def _iter_json_chunks(table: JsonTable, text_column: str) -> Iterator[list[dict[str, Any]]]:
    def iter_records() -> Iterator[dict[str, Any]]:
        for _, record in table.iter_objects(_TYPED_DECODER):
            record.pop(find_key(record, text_column), None)
            yield record

    return iter_chunks(iter_records(), _BATCH_ROWS, _BATCH_CHARACTERS, _estimate_record_size)


def _estimate_record_size(record: dict[str, Any]) -> int:
    return sum(len(value) for value in record.values() if isinstance(value, str | list))


def _widen_type(data_type: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    """Return a type for both `data_type` and `values`, or None if there is none."""
    python_types = set(map(type, values)) - {type(None)}
    if data_type is not None and (len(python_types) <= 1 or python_types == {int, float}):
        with suppress(*_CONVERSION_ERRORS):
            schemas = [pa.schema({"value": data_type}), pa.schema({"value": pa.array(values).type})]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def _is_storable(data_type: pa.DataType | None) -> bool:
    """Return whether Parquet can store `data_type`. It cannot store an object without keys."""
    with suppress(pa.ArrowException):
        if data_type is not None:
            pq.write_table(pa.schema({"value": data_type}).empty_table(), pa.MockOutputStream())
            return True
    return False


def _convert_values(values: list[Any], data_type: pa.DataType | None) -> pa.Array:
    if data_type is not None:
        return pa.array(values, data_type)
    return pa.array([None if value is None else _format_json_value(value) for value in values], pa.string())


def _format_json_value(value: Any) -> str:
    return replace_surrogates(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
