"""Selection of a table's text column, and splitting of texts into chunks."""

from collections.abc import Callable, Iterable, Iterator

from .parameters import format_parameter
from .tables import DelimitedTable, Table

TEXT_COLUMNS = ("text", "sentence", "content", "body", "document", "passage")


def select_text_column(table: Table, name: str | None = None) -> str:
    """Return the column `name`, or by default the only column that can be the text."""
    if name:
        return table.get_column(name)
    candidates = [column for default_name in TEXT_COLUMNS if (column := table.find_column(default_name))]
    if len(candidates) == 1 or table.find_column("text"):
        return candidates[0]
    may_lack_header = isinstance(table, DelimitedTable)
    if len(table.columns) == 1 and not may_lack_header:
        return table.columns[0]
    hint = (
        "; if that row is data, add a header or rename the file to .txt" if may_lack_header and not candidates else ""
    )
    raise ValueError(
        f"select the text column of {table.path} with {format_parameter('column')}: "
        f"its columns are {table.format_columns()}{hint}"
    )


def iter_chunks[T](
    items: Iterable[T], max_count: int, max_size: int, get_size: Callable[[T], int]
) -> Iterator[list[T]]:
    """Yield lists of consecutive items. A list ends at `max_count` items, or once their sizes sum to `max_size`."""
    chunk: list[T] = []
    chunk_size = 0
    for item in items:
        chunk.append(item)
        chunk_size += get_size(item)
        if len(chunk) >= max_count or chunk_size >= max_size:
            yield chunk
            chunk = []
            chunk_size = 0
    if chunk:
        yield chunk
