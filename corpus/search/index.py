"""The stored index: one SQLite database of passages, vectors and keywords.

Blocks are stored under a digest of their content, and a file is a list of blocks. A committed block is therefore
reused after a move, an append or an interruption.
"""

import json
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...files.texts import iter_chunks
from .database import Database
from .keywords import normalize_keywords
from .passages import Block, Passage

OFFSET_BITS = 32  # a passage's id is its block's id, followed by its offset in the block
# A block's `data` has one float32 row for each passage: these three values, then the vector.
LENGTH, STARTS_CONTEXT, STARTS_HIT, VECTOR = range(4)

_FILE_NAME_WEIGHT = 3  # occurrences that a word of a file's name counts for
_CHUNK_BYTES = 1 << 20  # small enough to stay in the CPU's cache between the checksum and the matrix product
# Without the categories Mn and Mc, the tokenizer would split Hindi words at their vowel signs.
_TOKENIZER = """tokenize="porter unicode61 remove_diacritics 0 categories 'L* N* Co Mn Mc'" """
_PASSAGE_COLUMNS = ", ".join(Passage._fields)
_SCHEMA = f"""
PRAGMA page_size = 16384;
BEGIN;
CREATE TABLE files (path TEXT PRIMARY KEY, entry TEXT) WITHOUT ROWID;
CREATE TABLE last_search (key BLOB, manifest TEXT);
CREATE TABLE blocks (id INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB, checksum INTEGER, data BLOB);
CREATE TABLE passages (id INTEGER PRIMARY KEY, text_key INTEGER, checksum INTEGER, {_PASSAGE_COLUMNS});
-- Covering indexes, for loading the hashes into memory. Sorted by hash, each commit would rewrite most of their pages.
CREATE INDEX digests ON blocks (id, digest);
CREATE INDEX text_keys ON passages (id, text_key);
CREATE VIRTUAL TABLE keywords USING fts5(words, content='', columnsize=0, {_TOKENIZER});
COMMIT;
"""
_SESSION = f"""
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -8192;
CREATE VIRTUAL TABLE temp.occurrences USING fts5vocab(main, keywords, instance);
CREATE VIRTUAL TABLE temp.scratch USING fts5(words, content='', columnsize=0, {_TOKENIZER});
CREATE VIRTUAL TABLE temp.scratch_occurrences USING fts5vocab(temp, scratch, instance);
"""
_SELECT_PASSAGES = f"SELECT id, checksum, {_PASSAGE_COLUMNS} FROM passages"


class DamagedIndexError(OSError):
    """The database fails a check. `open_index` deletes it, so that the next attempt rebuilds it."""


class FileEntry(NamedTuple):
    stat: list[int]  # the `FileStat` when it was read, or empty if the next search must read the file again
    options: list[object]  # the `ReadOptions`
    blocks: list[int]
    skip_kind: str = ""
    detail: str = ""  # why the file is skipped, or without `skip_kind` a warning about it
    is_secret: bool = False


class Manifest(NamedTuple):
    """The blocks of the files that one search covers. Files are indexed in the order of their paths."""

    blocks: list[int]
    owners: list[int]  # each block's file; copies with the same name share their blocks
    problems: list[tuple[int, str, str]]  # a file, with its `skip_kind` and `detail`


class VectorChunk(NamedTuple):
    block_sizes: list[int]
    rows: np.ndarray


class Index(Database):
    def __init__(self, file: Path | None, dimension: int) -> None:
        super().__init__(file, _SCHEMA, _SESSION)
        self._row_width = VECTOR + dimension

    def rebuild_derived_tables(self) -> None:
        """Recover from an external write. Only vectors and passages have checksums, so derive the rest."""
        execute = self._connection.execute
        _check(execute("PRAGMA integrity_check(1)").fetchone() == ("ok",), "SQLite's integrity check failed")
        execute("DELETE FROM files")
        execute("DELETE FROM last_search")
        execute("INSERT INTO keywords (keywords) VALUES ('delete-all')")
        rows = ((row[0], _get_keywords(_verify_passage(row))) for row in execute(_SELECT_PASSAGES))
        self._connection.executemany("INSERT INTO keywords (rowid, words) VALUES (?, ?)", rows)
        self.commit()

    def load_files(self) -> dict[str, FileEntry]:
        """Return each file's entry. Paths are stored as JSON, which can represent any file name."""
        (entries,) = self._connection.execute("SELECT group_concat(path || ':' || entry) FROM files").fetchone()
        try:
            return {path: FileEntry(*entry) for path, entry in json.loads(f"{{{entries or ''}}}").items()}
        except (ValueError, TypeError) as error:
            raise DamagedIndexError("its list of files is unreadable") from error

    def set_file(self, path: str, entry: FileEntry) -> None:
        self._connection.execute("REPLACE INTO files VALUES (?, ?)", (json.dumps(path), json.dumps(entry)))

    def remove_file(self, path: str) -> None:
        self._connection.execute("DELETE FROM files WHERE path = ?", (json.dumps(path),))
        self.request_compaction()

    def load_manifest(self, key: bytes) -> Manifest | None:
        row = self._connection.execute("SELECT manifest FROM last_search WHERE key = ?", (key,)).fetchone()
        with suppress(ValueError, TypeError):
            return Manifest(*json.loads(row[0]))
        return None

    def set_manifest(self, key: bytes, manifest: Manifest) -> None:
        statement = "REPLACE INTO last_search (rowid, key, manifest) VALUES (1, ?, ?)"
        self._connection.execute(statement, (key, json.dumps(manifest)))

    @cached_property
    def _block_ids_by_digest(self) -> dict[bytes, int]:
        return dict(self._connection.execute("SELECT digest, id FROM blocks"))

    @cached_property
    def _passage_ids_by_text_key(self) -> dict[int, int]:
        return dict(self._connection.execute("SELECT text_key, id FROM passages"))

    def find_block(self, digest: bytes) -> int | None:
        return self._block_ids_by_digest.get(digest)

    def add_block(self, digest: bytes, block: Block, vectors: np.ndarray) -> int:
        rows = np.empty((len(vectors), self._row_width), "<f4")
        rows[:, VECTOR:] = vectors
        rows[:, LENGTH] = [len(unicodedata.normalize("NFC", passage.text)) for passage in block.passages]
        # A table row is one hit and one context, however many passages it has. A document's block is one context.
        if block.holds_rows:
            has_new_line = np.diff([passage.line for passage in block.passages], prepend=-1) != 0
            has_metadata = np.array([bool(passage.metadata) for passage in block.passages])
            rows[:, STARTS_CONTEXT] = rows[:, STARTS_HIT] = has_new_line | has_metadata
        else:
            rows[:, STARTS_CONTEXT] = np.arange(len(rows)) == 0
            rows[:, STARTS_HIT] = 1
        values = (digest, _sum_words(rows), rows.data)
        block_id = self._connection.execute("INSERT INTO blocks VALUES (NULL, ?, ?, ?)", values).lastrowid or 0
        self._block_ids_by_digest[digest] = block_id
        passages = dict(enumerate(block.passages, block_id << OFFSET_BITS))
        records = [
            (passage_id, _compute_crc(passage.text), _compute_checksum(passage), *passage)
            for passage_id, passage in passages.items()
        ]
        self._connection.executemany(f"INSERT INTO passages VALUES (?, ?, ?{', ?' * len(Passage._fields)})", records)
        self._passage_ids_by_text_key.update((text_key, passage_id) for passage_id, text_key, *_ in records)
        keywords = [(passage_id, _get_keywords(passage)) for passage_id, passage in passages.items()]
        self._connection.executemany("INSERT INTO keywords (rowid, words) VALUES (?, ?)", keywords)
        return block_id

    def remove_unused_blocks(self, entries: dict[str, FileEntry]) -> None:
        """Erase the blocks that no entry lists. Call it last in an update, because `find_block` is not told."""
        execute = self._connection.execute
        used_blocks = set(chain.from_iterable(entry.blocks for entry in entries.values()))
        unused_blocks = sorted({block_id for (block_id,) in execute("SELECT id FROM blocks")} - used_blocks)
        for block_id in unused_blocks:
            id_range = (block_id << OFFSET_BITS, ((block_id + 1) << OFFSET_BITS) - 1)
            rows = execute(f"{_SELECT_PASSAGES} WHERE id BETWEEN ? AND ?", id_range).fetchall()
            self._connection.executemany(
                "INSERT INTO keywords (keywords, rowid, words) VALUES ('delete', ?, ?)",
                [(row[0], _get_keywords(_verify_passage(row))) for row in rows],
            )
            execute("DELETE FROM passages WHERE id BETWEEN ? AND ?", id_range)
            execute("DELETE FROM blocks WHERE id = ?", (block_id,))
        if unused_blocks:
            execute("DELETE FROM last_search")
            # FTS5 only appends delete markers, which contain the words. A merge of all segments erases both.
            execute("INSERT INTO keywords (keywords) VALUES ('optimize')")
            self.request_compaction()

    def find_vector(self, text: str) -> np.ndarray | None:
        """Return the vector of a stored passage whose text equals `text`."""
        passage_id = self._passage_ids_by_text_key.get(_compute_crc(text))
        query = "SELECT 1 FROM passages WHERE id = ? AND text = ?"
        if not passage_id or not self._connection.execute(query, (passage_id, text)).fetchone():
            return None
        block_id, offset = divmod(passage_id, 1 << OFFSET_BITS)
        with self._connection.blobopen("blocks", "data", block_id, readonly=True) as data, suppress(ValueError):
            data.seek(4 * (offset * self._row_width + VECTOR))
            vector = np.frombuffer(data.read(4 * (self._row_width - VECTOR)), "<f4")
            if abs(vector @ vector - 1) < 1e-4:  # otherwise a damaged vector would get a new, valid checksum
                return vector
        return None

    def iter_vector_chunks(self, block_ids: list[int]) -> Iterator[VectorChunk]:
        """Yield the rows of the sorted `block_ids`, a few blocks at a time."""
        query = "SELECT checksum, data FROM blocks WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id"
        cursor = self._connection.execute(
            f"SELECT * FROM ({query}) WHERE typeof(data) = 'blob' AND typeof(checksum) = 'integer'",
            (json.dumps(block_ids),),
        )
        row_bytes = 4 * self._row_width
        block_count = 0
        for chunk in iter_chunks(cursor, 1024, _CHUNK_BYTES, lambda row: len(row[1])):
            checksums, blobs = zip(*chunk, strict=True)
            _check(not any(len(blob) % row_bytes for blob in blobs), "a block has the wrong size")
            rows = np.frombuffer(b"".join(blobs), "<f4").reshape(-1, self._row_width)
            _check(_sum_words(rows) == sum(checksums) % 2**32, "a block's checksum does not match")
            block_count += len(blobs)
            yield VectorChunk([len(blob) // row_bytes for blob in blobs], rows)
        _check(block_count == len(block_ids), "blocks are missing")

    def load_passage(self, passage_id: int) -> Passage:
        row = self._connection.execute(f"{_SELECT_PASSAGES} WHERE id = ?", (passage_id,)).fetchone()
        _check(row, "a passage is missing")
        return _verify_passage(row)

    def find_occurrences(self, term: str) -> np.ndarray:
        """Return the passage id of each occurrence of the stem `term`."""
        query = "SELECT group_concat(doc) FROM occurrences WHERE term = ?"
        (passage_ids,) = self._connection.execute(query, (term,)).fetchone()
        return np.fromstring(passage_ids or "", np.int64, sep=",")

    def tokenize_texts(self, texts: list[str], terms: list[str] | None = None) -> list[tuple[int, str]]:
        """Return the index in `texts` and the stem of each word, or only of those whose stem is in `terms`.

        The texts are inserted as rows and read back as stems, so FTS5's query syntax never applies to them.
        """
        self._connection.executemany("INSERT INTO scratch (rowid, words) VALUES (?, ?)", enumerate(texts))
        query = "SELECT doc, term FROM scratch_occurrences"
        if terms is None:
            cursor = self._connection.execute(query)
        else:
            condition = "WHERE term IN (SELECT value FROM json_each(?))"
            cursor = self._connection.execute(f"{query} {condition}", (json.dumps(terms),))
        occurrences = cursor.fetchall()
        self._connection.rollback()
        return occurrences


def _check(condition: object, message: str) -> None:
    if not condition:
        raise DamagedIndexError(message)


def _verify_passage(row: tuple) -> Passage:
    passage = Passage(*row[2:])
    _check(_compute_checksum(passage) == row[1], "a passage's checksum does not match")
    return passage


def _get_keywords(passage: Passage) -> str:
    return normalize_keywords(passage.text + f" {passage.file_name}" * _FILE_NAME_WEIGHT)


def _sum_words(rows: np.ndarray) -> int:
    """Compute a checksum that runs at memory bandwidth, and is additive over blocks."""
    return int(rows.view("<u4").sum(dtype=np.uint32))


def _compute_crc(text: str) -> int:
    return zlib.crc32(text.encode())


def _compute_checksum(passage: Passage) -> int:
    return _compute_crc(" ".join(map(str, passage)))
