"""Erasing the text of deleted and edited files from indexes that no search has updated."""

import os
from contextlib import suppress
from pathlib import Path

from .index import FileEntry, Index
from .reading import iter_table_blocks
from .sources import ReadOptions
from .storage import delete_index, delete_obsolete_formats, list_indexes, open_index, write_roots
from .walk import to_file_stat


def prune_deleted_roots(index_root: Path) -> None:
    """Delete each index whose sources are all gone, and prune each that has lost some."""
    delete_obsolete_formats(index_root)
    for info in list_indexes(index_root):
        remaining_roots = [root for root in info.roots if not _is_deleted(root)]
        with suppress(OSError):  # an index that is locked or unwritable is left to a later search
            if remaining_roots != info.roots and remaining_roots:
                _prune_index(info.directory, remaining_roots)
            elif not remaining_roots and (info.roots or info.size):
                delete_index(info.directory, blocking=False)


def prune_overlapping_indexes(directory: Path, roots: list[str]) -> None:
    """Prune the other indexes that overlap `roots`: those of other models or nested paths."""
    for info in list_indexes(directory.parent):
        if info.directory != directory and have_overlap(roots, info.roots):
            with suppress(OSError):
                _prune_index(info.directory)


def have_overlap(first_paths: list[str], second_paths: list[str]) -> bool:
    return _covers_any(first_paths, second_paths) or _covers_any(second_paths, first_paths)


def _covers_any(roots: list[str], paths: list[str]) -> bool:
    """Return whether any of `paths` is one of `roots` or is below one. Directories end in a separator."""
    directories = tuple(root for root in roots if root.endswith(os.sep))
    return not set(roots).isdisjoint(paths) or any(path.startswith(directories) for path in paths)


def _prune_index(directory: Path, remaining_roots: list[str] | None = None) -> None:
    with open_index(directory, dimension=0, blocking=False) as index:  # pruning reads no vectors
        prune_changed_files(index)
        if remaining_roots:
            write_roots(directory, remaining_roots)


def prune_changed_files(index: Index) -> None:
    entries = index.load_files()
    prune_entries(index, entries, list(entries))
    index.remove_unused_blocks(entries)
    index.commit()
    index.compact()


def prune_entries(index: Index, entries: dict[str, FileEntry], paths: list[str]) -> None:
    """Remove those of `paths` that were deleted or edited from `index` and `entries`."""
    for path in paths:
        entry = entries[path]
        with suppress(OSError):
            if list(to_file_stat(os.lstat(path))) == entry.stat:
                continue
        if blocks := _find_unchanged_blocks(index, path, ReadOptions._make(entry.options)):
            entries[path] = FileEntry([], entry.options, blocks)
            index.set_file(path, entries[path])
        else:
            del entries[path]
            index.remove_file(path)


def _find_unchanged_blocks(index: Index, path: str, options: ReadOptions) -> list[int]:
    """Return the stored blocks that a table still contains, so that an append does not discard all its vectors."""
    if options.as_rows:
        with suppress(OSError, ValueError, ImportError):
            return list(filter(None, (index.find_block(block.digest) for block in iter_table_blocks(path, options))))
    return []


def _is_deleted(root: str) -> bool:
    try:
        os.lstat(root)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
