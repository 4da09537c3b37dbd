"""Updating an index to match the files."""

import hashlib
import marshal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ...files.texts import iter_chunks
from ..documents.extractor import Extractor
from ..encoders import TextEncoder
from .index import FileEntry, Index, Manifest
from .passages import Block, split_text
from .pruning import prune_changed_files, prune_entries
from .reading import FileReader
from .sources import Scope, Source
from .walk import FileStat

type ProgressCallback = Callable[[int, int], None]  # receives the bytes indexed so far, and the total

COMMIT_CHARACTERS = 1_000_000  # about one core-second of work, which is the most that an interruption loses
_COMMIT_ITEMS = 2048


class _IndexItem(NamedTuple):
    """A block of a file, or the file's entry, which follows its last block."""

    path: str
    byte_count: int  # approximately how much of the file it represents
    block: Block | None = None
    digest: bytes = b""
    entry: FileEntry | None = None


def compute_state_key(scope: Scope, files: dict[str, FileStat]) -> bytes:
    """Hash all that decides a manifest, so that an unchanged search need not load each file's entry."""
    named_options = [(path, *options) for path, (_, options) in scope.files.items()]
    return hashlib.sha256(marshal.dumps((files, scope.default_options.encoding, named_options), 2)).digest()


def update_index(
    index: Index,
    encoder: TextEncoder,
    scope: Scope,
    files: dict[str, FileStat],
    filtered_paths: set[str],
    state_key: bytes,
    on_progress: ProgressCallback,
) -> Manifest:
    """Read the changed `files`, embed their new passages, and erase what no file contains.

    `filtered_paths` are in the scope, but a glob excludes them. They stay indexed for as long as they are unchanged.
    """
    entries = index.load_files()
    changed_sources = [
        scope.get_source(path, stat)
        for path, stat in files.items()
        if path not in entries or not _is_current(entries[path], scope, path, stat)
    ]
    if changed_sources:
        try:
            _IndexWriter(index, encoder, entries).write_files(changed_sources, on_progress)
        except ValueError:  # a table is now empty or invalid, and its old text must still be erased
            prune_changed_files(index)
            raise
    directories = tuple(scope.directories)
    for path in entries.keys() - files.keys() - filtered_paths:
        if path.startswith(directories):  # deleted, hidden or ignored; other paths belong to other searches
            index.remove_file(path)
            del entries[path]
    prune_entries(index, entries, list(entries.keys() - files.keys()))
    index.remove_unused_blocks(entries)
    searched = [entries[path] for path in files]
    manifest = Manifest(
        [block_id for entry in searched for block_id in entry.blocks],
        [file_index for file_index, entry in enumerate(searched) for _ in entry.blocks],
        [
            (file_index, entry.skip_kind, entry.detail)
            for file_index, entry in enumerate(searched)
            if entry.skip_kind or entry.detail
        ],
    )
    index.set_manifest(state_key if all(entry.stat for entry in searched) else b"", manifest)
    index.commit()
    index.compact()
    return manifest


def embed_passages(encoder: TextEncoder, texts: list[str]) -> np.ndarray:
    """Return unit vectors. A text with more tokens than the model reads gets the mean of its parts' vectors."""
    vectors, token_counts = encoder.encode_with_counts(texts, prompt_name="document")
    for row in np.flatnonzero(np.asarray(token_counts) > encoder.max_seq_length):
        parts = [part for _, part in split_text(texts[row], len(texts[row]) * 2 // 3 or 1)]
        if len(parts) > 1:
            total = np.array([len(part) for part in parts]) @ embed_passages(encoder, parts)
            vectors[row] = total / (np.linalg.norm(total) or 1)
    return vectors


def _is_current(entry: FileEntry, scope: Scope, path: str, stat: FileStat) -> bool:
    if entry.is_secret and bool(entry.skip_kind) == (path in scope.files):
        return False
    return tuple(entry.stat) == stat and tuple(entry.options) == scope.get_options(path)


def _is_mtime_stable(stat: FileStat) -> bool:
    """Return whether a later write would change the file's times, which have a limited resolution."""
    _, mtime, ctime, _ = stat
    resolution = 2e9 if mtime % 10**7 == 0 and ctime % 10**7 == 0 else 2e7  # round times suggest FAT, which has 2 s
    return abs(time.time_ns() - max(mtime, ctime)) > resolution


def _iter_items(source: Source, extractor: Extractor) -> Iterator[_IndexItem]:
    is_stable = _is_mtime_stable(source.stat)
    remaining_bytes = source.stat[0]
    reader = FileReader(source, extractor)
    for block in reader.iter_blocks():
        byte_count = min(remaining_bytes, sum(len(passage.text) for passage in block.passages))
        remaining_bytes -= byte_count
        yield _IndexItem(source.path, byte_count, block, block.digest)
    stat = list(source.stat) if is_stable and reader.skip_kind != "unreadable" else []
    entry = FileEntry(stat, list(source.options), [], reader.skip_kind, reader.detail, reader.is_secret)
    yield _IndexItem(source.path, remaining_bytes, entry=entry)


class _Batch(NamedTuple):
    items: list[_IndexItem]
    cached_vectors: dict[str, np.ndarray]
    new_texts: list[str]
    new_vectors: Future[np.ndarray] | None


class _IndexWriter:
    """Embeds one batch on another thread while it stores the previous batch and reads the next."""

    def __init__(self, index: Index, encoder: TextEncoder, entries: dict[str, FileEntry]) -> None:
        self._index = index
        self._encoder = encoder
        self._entries = entries
        self._current_file_blocks: list[int] = []

    def write_files(self, sources: list[Source], on_progress: ProgressCallback) -> None:
        total_bytes = sum(source.stat[0] for source in sources)
        stored_bytes = 0
        on_progress(stored_bytes, total_bytes)
        with ThreadPoolExecutor(1) as executor, closing(Extractor()) as extractor:
            items = (item for source in sources for item in _iter_items(source, extractor))
            pending_batch = None
            for chunk in iter_chunks(items, _COMMIT_ITEMS, COMMIT_CHARACTERS, _estimate_size):
                next_batch = self._submit_batch(chunk, executor)
                if pending_batch:
                    stored_bytes += self._store_batch(pending_batch)
                    on_progress(stored_bytes, total_bytes)
                pending_batch = next_batch
            if pending_batch:
                self._store_batch(pending_batch)

    def _submit_batch(self, items: list[_IndexItem], executor: ThreadPoolExecutor) -> _Batch:
        blocks = [item.block for item in items if item.block and not self._index.find_block(item.digest)]
        cached_vectors = {}
        new_texts = []
        for text in dict.fromkeys(passage.text for block in blocks for passage in block.passages):
            if (vector := self._index.find_vector(text)) is None:
                new_texts.append(text)
            else:
                cached_vectors[text] = vector
        new_vectors = executor.submit(embed_passages, self._encoder, new_texts) if new_texts else None
        return _Batch(items, cached_vectors, new_texts, new_vectors)

    def _store_batch(self, batch: _Batch) -> int:
        """Commit `batch`, and return how many bytes of the files it represents."""
        vectors = batch.cached_vectors
        if batch.new_vectors:
            vectors |= zip(batch.new_texts, batch.new_vectors.result(), strict=True)
        for item in batch.items:
            if item.block:
                block_id = self._index.find_block(item.digest) or self._index.add_block(
                    item.digest, item.block, np.array([vectors[passage.text] for passage in item.block.passages])
                )
                self._current_file_blocks.append(block_id)
            elif item.entry:
                self._entries[item.path] = item.entry._replace(blocks=self._current_file_blocks)
                self._index.set_file(item.path, self._entries[item.path])
                self._current_file_blocks = []
        self._index.commit()
        return sum(item.byte_count for item in batch.items)


def _estimate_size(item: _IndexItem) -> int:
    """Count at least 100 characters for each passage, because its vector takes memory however short it is."""
    passages = item.block.passages if item.block else []
    return sum(max(100, len(passage.text) + len(passage.metadata)) for passage in passages)
