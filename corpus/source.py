"""A file's texts in chunks, which are the unit of storage, resumption and distribution."""

import hashlib
import json
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ..files.decoding import DEFAULT_ENCODING
from ..files.outputs import StrPath
from ..files.tables import open_table
from ..files.texts import TEXT_COLUMNS, iter_chunks, select_text_column

CHUNK_ROWS = 4096
CHUNK_CHARACTERS = 2_000_000


class Chunk(NamedTuple):
    start: int  # the index of its first row in the corpus
    texts: list[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.texts).encode()).hexdigest()[:32]


class CorpusStats(NamedTuple):
    row_count: int
    empty_row_count: int
    chunk_digests: list[str]


class Corpus:
    """One column of a text, CSV, JSON Lines or Parquet file."""

    def __init__(self, path: StrPath, column: str | None = None, encoding: str = DEFAULT_ENCODING) -> None:
        self.table = open_table(path, [column] if column else TEXT_COLUMNS, encoding, lines=not column)
        self.column = select_text_column(self.table, column)
        self.path = self.table.path

    def iter_records(self) -> Iterator[tuple[int, str, dict[str, str]]]:
        """Yield each row's number in the file, its text, and its other scalar cells."""
        return self.table.iter_records(self.column)

    def iter_chunks(self) -> Iterator[Chunk]:
        start = 0
        for texts in iter_chunks(self.table.iter_cells(self.column), CHUNK_ROWS, CHUNK_CHARACTERS, len):
            yield Chunk(start, texts)
            start += len(texts)

    def compute_stats(self) -> CorpusStats:
        """Read and validate the whole file, so that a bad row is reported before any work. The result is cached."""
        return self._stats

    @cached_property
    def _stats(self) -> CorpusStats:
        row_count = empty_row_count = 0
        digests = []
        for chunk in self.iter_chunks():
            row_count += len(chunk.texts)
            empty_row_count += chunk.texts.count("")
            digests.append(chunk.digest)
        if row_count == empty_row_count:
            raise ValueError(f"{self.path} has no text in the column {self.column!r}")
        return CorpusStats(row_count, empty_row_count, digests)

    def iter_checked_chunks(self) -> Iterator[Chunk]:
        """Yield the chunks, and raise `ValueError` if they differ from those that `compute_stats` read."""
        digests = iter(self.compute_stats().chunk_digests)
        for chunk in self.iter_chunks():
            if chunk.digest != next(digests, None):
                break
            yield chunk
        else:
            if next(digests, None) is None:
                return
        raise ValueError(f"{self.path} changed while it was being read")
