"""What a `Searcher` searches: files with an index in the cache, or texts with an index in memory."""

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ...shared_grt import replace_surrogates
from ..encoders import TextEncoder
from .globs import PathFilter
from .index import Index, Manifest
from .indexing import ProgressCallback, compute_state_key, embed_passages, update_index
from .passages import group_rows
from .pruning import prune_deleted_roots, prune_overlapping_indexes
from .ranking import Ranker
from .skipped import Skip, SkippedFile, describe_failures, summarize_skipped
from .sources import Request, Scope
from .storage import get_index_directory, open_index, read_roots, write_roots
from .walk import Listing

_MAX_CACHED_FILTERS = 16

_logger = logging.getLogger("grt")


class NoTextError(ValueError):
    """The paths or texts contain nothing to search."""


class FileCollection:
    ranker: Ranker

    def __init__(
        self,
        encoder: TextEncoder,
        request: Request,
        path_filter: PathFilter,
        index_root: Path,
        progress: bool | ProgressCallback,
    ) -> None:
        self._encoder = encoder
        self._request = request
        self._path_filter = path_filter
        self._index_root = index_root
        self._progress = progress
        self._resolve_scope()  # reports a missing path now; the first search resolves the paths again
        self._scope: Scope | None = None
        self._signature = b""
        self._state_key = b""
        self._messages: list[str] = []
        self.skipped: list[SkippedFile] = []
        self.entry_count = 0
        self.directories: list[str] = []

    def _resolve_scope(self) -> Scope:
        prune_deleted_roots(self._index_root)
        return Scope(self._request)

    def refresh(self) -> None:
        self._scope = None

    @contextmanager
    def open_index(self) -> Iterator[Index]:
        """Lock the index, and update it if this is the first search, or follows `refresh` or another's update."""
        scope = self._scope or self._resolve_scope()
        directory = get_index_directory(self._index_root, scope.identity, self._encoder.fingerprint)
        with open_index(directory, self._encoder.dimension) as index:
            if self._scope is None or index.signature != self._signature:
                self._scope = None  # an update that fails is repeated by the next search
                self._update(index, directory, scope)
                self._scope = scope
            yield index

    def _update(self, index: Index, directory: Path, scope: Scope) -> None:
        recorded_roots = read_roots(directory)
        if new_roots := set(scope.roots).difference(recorded_roots):
            write_roots(directory, sorted([*recorded_roots, *new_roots]))
        listing = scope.list_files(self._index_root)
        files = listing.files
        state_key = compute_state_key(scope, files) + repr(self._path_filter.globs).encode("utf-8", "backslashreplace")
        if self._path_filter:
            files = {path: stat for path, stat in files.items() if self._path_filter.accepts(*scope.split_path(path))}
        manifest = index.load_manifest(state_key)
        is_unchanged = manifest and (state_key, index.signature) == (self._state_key, self._signature)
        if not manifest:
            try:
                with _open_progress(self._progress) as on_progress:
                    filtered_paths = listing.files.keys() - files.keys()
                    manifest = update_index(index, self._encoder, scope, files, filtered_paths, state_key, on_progress)
            finally:
                prune_overlapping_indexes(directory, scope.roots)
        self._paths = list(files)
        self.entry_count = len(listing.files) + len(listing.skipped) + len(listing.directories)
        self.directories = listing.directories
        self._report_problems(scope, listing, manifest)
        if not manifest.blocks:
            raise NoTextError(f"there is no text to search in {', '.join(self._request.names[:5])}")
        if not is_unchanged:
            self._block_ids = np.array(manifest.blocks)
            self._owners = np.array(manifest.owners)
            self.ranker = Ranker(self._block_ids)
        self._searched_scope = scope
        self._file_masks: dict[object, np.ndarray] = {}
        self._signature = index.signature
        self._state_key = state_key

    def _report_problems(self, scope: Scope, listing: Listing, manifest: Manifest) -> None:
        """Set `skipped`, and log it and the warnings unless the previous update logged the same."""
        skips = {
            path: skip for path, skip in listing.skipped.items() if self._path_filter.accepts(*scope.split_path(path))
        }
        paths_by_warning = defaultdict(list)
        for file_index, skip_kind, detail in manifest.problems:
            path = self._paths[file_index]
            if skip_kind:
                skips[path] = Skip(skip_kind, detail or ("it is not text" if path in scope.files else ""))
            else:
                paths_by_warning[detail].append(scope.split_path(path)[1])
        self.skipped = [SkippedFile(Path(scope.split_path(path)[1]), *skips[path]) for path in sorted(skips)]
        messages = [
            f"{paths[0]}{f' (and {len(paths) - 1:,} more)' if paths[1:] else ''} {warning}"
            for warning, paths in paths_by_warning.items()
        ]
        if self.skipped:
            messages += [*describe_failures(self.skipped), summarize_skipped(self.skipped)]
        if messages != self._messages:
            for message in messages:
                _logger.warning("%s", message)
        self._messages = messages

    def _get_entry_mask(self, path_filter: PathFilter) -> np.ndarray:
        """Return whether `path_filter` accepts the file of each entry in the manifest."""
        if path_filter.globs not in self._file_masks:
            if len(self._file_masks) >= _MAX_CACHED_FILTERS:
                self._file_masks.clear()
            split_path = self._searched_scope.split_path
            accepted = np.array([path_filter.accepts(*split_path(path)) for path in self._paths])
            self._file_masks[path_filter.globs] = accepted[self._owners]
        return self._file_masks[path_filter.globs]

    def select_blocks(self, path_filter: PathFilter) -> np.ndarray:
        return self._block_ids[self._get_entry_mask(path_filter)]

    def find_paths(self, block_id: int, path_filter: PathFilter) -> list[Path | None]:
        """Return the display path of each accepted file that contains the block."""
        is_match = self._block_ids == block_id
        if path_filter:
            is_match &= self._get_entry_mask(path_filter)
        return [Path(self._searched_scope.split_path(self._paths[owner])[1]) for owner in self._owners[is_match]]


class TextCollection:
    """Texts that are searched as the rows of a table. Nothing is written to disk."""

    def __init__(self, encoder: TextEncoder, texts: Iterable[str]) -> None:
        self._index = Index(None, encoder.dimension)
        weakref.finalize(self, self._index.close)
        self._index.initialize()
        self._lock = threading.Lock()
        block_ids = []
        for block in group_rows(_iter_rows(texts), "row"):
            vectors = embed_passages(encoder, [passage.text for passage in block.passages])
            block_ids.append(self._index.add_block(block.digest, block, vectors))
        if not block_ids:
            raise NoTextError("there is no text to search in `texts`")
        self._index.commit()
        self.ranker = Ranker(np.array(block_ids))
        self.skipped: list[SkippedFile] = []

    def refresh(self) -> None:
        """Do nothing: the texts were copied."""

    @contextmanager
    def open_index(self) -> Iterator[Index]:
        with self._lock:
            yield self._index

    def select_blocks(self, path_filter: PathFilter) -> np.ndarray:
        raise ValueError("include and exclude match paths, so they cannot be used with texts")

    def find_paths(self, block_id: int, path_filter: PathFilter) -> list[Path | None]:
        return [None]


def _iter_rows(texts: Iterable[str]) -> Iterator[tuple[int, str, dict[str, object]]]:
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise TypeError(f"texts[{number - 1}] must be a str, got {text!r:.60}")
        yield number, replace_surrogates(text), {}


@contextmanager
def _open_progress(progress: bool | ProgressCallback) -> Iterator[ProgressCallback]:
    """Yield `progress` if it is a callback, and otherwise one that draws a bar if `progress` is true."""
    if callable(progress):
        yield progress
        return
    from tqdm import tqdm

    disable = None if progress else True  # None draws the bar only on a terminal
    with tqdm(desc="Indexing", unit="B", unit_scale=True, delay=1, leave=False, disable=disable) as bar:

        def update_bar(indexed_bytes: int, total_bytes: int) -> None:
            bar.total = total_bytes
            bar.update(indexed_bytes - bar.n)

        yield update_bar
