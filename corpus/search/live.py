"""A searcher for a long-running process: it indexes in the background, and follows changes to the files."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import watchfiles

from ..encoders import TextEncoder
from .collection import FileCollection, NoTextError
from .globs import Globs
from .searcher import KEYWORD_WEIGHT, Match, Searcher
from .skipped import SkippedFile
from .walk import FileStat, to_file_stat

# Up to this many entries, each search lists the files again, which is exact and takes milliseconds.
MAX_RESCANNED_ENTRIES = 2000
_WATCH_STEP_MS = 20


class LiveResult(NamedTuple):
    matches: list[Match]
    skipped: list[SkippedFile]


class LiveSearcher:
    """Runs searches on one background thread, so that a caller can stop waiting while indexing continues."""

    def __init__(
        self,
        load_encoder: Callable[[], TextEncoder],
        paths: Sequence[str],
        keyword_weight: float = KEYWORD_WEIGHT,
        **searcher_options: Any,
    ) -> None:
        for path in paths:
            if not path or not Path(path).exists():
                raise FileNotFoundError(f"{path} does not exist")
        self.roots = [os.path.realpath(path) for path in paths]
        self.indexed_fraction = 0.0
        self._load_encoder = cache(load_encoder)
        self._keyword_weight = keyword_weight
        self._searcher_options = searcher_options
        self._searcher: Searcher | None = None
        self._root_stats: dict[str, FileStat] = {}
        self._watcher: _Watcher | None = None
        self._is_closed = False
        self._executor = ThreadPoolExecutor(1)
        for _ in range(2):  # the first search builds the index, and the second keeps its vectors in memory
            self.submit_search("warm up", 1)

    def submit_search(self, query: str, top_k: int, include: Globs = (), exclude: Globs = ()) -> Future[LiveResult]:
        return self._executor.submit(self._search, query, top_k, include, exclude)

    def close(self) -> None:
        """Stop indexing after the current batch. Committed batches are kept."""
        self._is_closed = True
        self._executor.shutdown(cancel_futures=True)
        self._stop_watcher()

    def _search(self, query: str, top_k: int, include: Globs, exclude: Globs) -> LiveResult:
        searcher = self._get_current_searcher()
        for _ in range(2):
            try:
                matches = searcher.search(query, top_k, self._keyword_weight, include=include, exclude=exclude)
            except NoTextError:
                matches = []
            if not self._update_watcher(searcher):
                break
            searcher.refresh()  # a file may have changed between the listing and the start of the watcher
        return LiveResult(matches, searcher.skipped)

    def _get_current_searcher(self) -> Searcher:
        root_stats = dict(self._iter_root_stats())
        if not root_stats:
            self._searcher = None
            raise FileNotFoundError(f"none of the searched paths exists any more: {', '.join(self.roots[:5])}")
        if root_stats != self._root_stats:  # a directory that was replaced is no longer watched
            self._stop_watcher()
        if not self._searcher or root_stats.keys() != self._root_stats.keys():
            options: dict[str, Any] = self._searcher_options | {"progress": self._record_progress}
            self._searcher = Searcher(self._load_encoder(), *root_stats, **options)
        elif not self._watcher or self._watcher.consume_changes():
            self._searcher.refresh()
        self._root_stats = root_stats
        return self._searcher

    def _iter_root_stats(self) -> Iterator[tuple[str, FileStat]]:
        """Yield the roots that exist. One that a link has replaced is omitted, because it may lead anywhere."""
        for root in self.roots:
            with suppress(OSError):
                if os.path.realpath(root) == root:
                    yield root, to_file_stat(Path(root).stat())

    def _update_watcher(self, searcher: Searcher) -> bool:
        """Watch the listed directories if there are too many files to list for each search. Return if it started."""
        collection = searcher.collection
        assert isinstance(collection, FileCollection)
        if collection.entry_count <= MAX_RESCANNED_ENTRIES or not collection.directories:
            self._stop_watcher()
            return False
        # A recursive inotify watch would follow links, and enter ignored directories.
        is_recursive = sys.platform != "linux"
        directories = set(self._root_stats if is_recursive else collection.directories)
        if self._watcher and self._watcher.paths == directories:
            return False
        self._stop_watcher()
        self._watcher = _Watcher(directories, is_recursive)
        return True

    def _stop_watcher(self) -> None:
        if self._watcher:
            self._watcher.stop()
            self._watcher = None

    def _record_progress(self, indexed_bytes: int, total_bytes: int) -> None:
        if self._is_closed:
            raise CancelledError
        self.indexed_fraction = indexed_bytes / (total_bytes or 1)


class _Watcher:
    def __init__(self, paths: set[str], is_recursive: bool) -> None:
        """Start watching `paths`, and return once no later change can be missed."""
        self.paths = paths
        self._has_changes = threading.Event()
        self._is_ready = threading.Event()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._watch_paths, args=(is_recursive,), daemon=True)
        self._thread.start()
        self._is_ready.wait()

    def _watch_paths(self, is_recursive: bool) -> None:
        try:
            with suppress(OSError, RuntimeError):  # such as the system's limit on watches
                for changes in watchfiles.watch(
                    *self.paths,
                    watch_filter=None,
                    debounce=_WATCH_STEP_MS,
                    step=_WATCH_STEP_MS,
                    stop_event=self._stop_event,
                    rust_timeout=_WATCH_STEP_MS,
                    yield_on_timeout=True,
                    recursive=is_recursive,
                ):
                    if changes:
                        self._has_changes.set()
                    self._is_ready.set()
        finally:
            self._is_ready.set()

    def consume_changes(self) -> bool:
        """Return whether a file may have changed since the last call, which is always so if watching has failed."""
        if self._has_changes.is_set():
            self._has_changes.clear()
            return True
        return not self._thread.is_alive()

    def stop(self) -> None:
        self._stop_event.set()
        self._thread.join()
