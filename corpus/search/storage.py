"""The cache directory: locking, opening, listing and deleting indexes."""

import hashlib
import json
import logging
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ...files.atomic import write_json
from ...files.cache import create_private_directory, get_cache_directory
from ...files.errors import WriteError, translate_write_errors
from ...files.outputs import StrPath
from ...files.parameters import format_parameter
from .index import DamagedIndexError, Index

FORMAT_VERSION = 3

_DATABASE_NAME = "index.sqlite"
_METADATA_NAME = "index.json"
# Rebuilding the index would not fix these.
_SYSTEM_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_PERM", "SQLITE_BUSY", "SQLITE_NOLFS")


class IndexInfo(NamedTuple):
    directory: Path
    roots: list[str]  # the files and directories that searches of this index have named; empty if unknown

    @property
    def size(self) -> int:
        """The database's size in bytes."""
        with suppress(FileNotFoundError):
            return (self.directory / _DATABASE_NAME).stat().st_size
        return 0


def get_index_root(cache: StrPath | None) -> Path:
    """Return the directory that has a subdirectory for each index."""
    return get_cache_directory("search", cache).absolute() / f"search-v{FORMAT_VERSION}"


def get_index_directory(index_root: Path, identity: str, fingerprint: str) -> Path:
    return index_root / f"{hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]}-{fingerprint}"


def list_indexes(index_root: Path) -> list[IndexInfo]:
    return [IndexInfo(directory, read_roots(directory)) for directory in sorted(index_root.glob("*-*/"))]


def read_roots(directory: Path) -> list[str]:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return [str(root) for root in json.loads((directory / _METADATA_NAME).read_bytes())["roots"]]
    return []


def write_roots(directory: Path, roots: list[str]) -> None:
    """Record the index's sources outside the database, so that other searches can check them cheaply."""
    write_json(directory / _METADATA_NAME, {"roots": roots}, overwrite=True)


def delete_index(directory: Path, blocking: bool = True) -> None:
    """Delete an index. Unless `blocking`, raise `filelock.Timeout` if a search is using it."""
    with FileLock(directory / "lock").acquire(blocking=blocking):
        _delete_index_files(directory)
    shutil.rmtree(directory, ignore_errors=True)  # Windows cannot delete the lock file while it is held


def delete_obsolete_formats(index_root: Path) -> None:
    """Delete indexes in earlier formats. They contain text, and no search would ever remove it."""
    for version in range(1, FORMAT_VERSION):
        shutil.rmtree(index_root.with_name(f"search-v{version}"), ignore_errors=True)


@contextmanager
def open_index(directory: Path, dimension: int, blocking: bool = True) -> Iterator[Index]:
    """Lock and open an index. A damaged one is deleted before `DamagedIndexError` is raised."""
    create_private_directory(directory.parent)
    create_private_directory(directory)
    file = directory / _DATABASE_NAME
    lock = FileLock(directory / "lock")
    with translate_write_errors(directory):
        try:
            acquired_lock = lock.acquire(timeout=5 if blocking else 0)
        except Timeout:
            if not blocking:
                raise
            logging.getLogger("grt").warning("waiting for another search, which is updating the index")
            acquired_lock = lock.acquire()
    with acquired_lock:
        try:
            with _translate_sqlite_errors(directory):
                if not file.exists():
                    file.touch(0o600)
                with closing(Index(file, dimension)) as index:
                    index.initialize()
                    if not index.has_valid_signature():
                        index.rebuild_derived_tables()
                    index.compact()  # in case the previous search was interrupted
                    yield index
        except DamagedIndexError as error:
            _delete_index_files(directory)
            raise DamagedIndexError(f"the search index in {directory} is damaged ({error})") from error


def _delete_index_files(directory: Path) -> None:
    with translate_write_errors(directory):
        for file in directory.glob("index.*"):
            file.unlink(missing_ok=True)


@contextmanager
def _translate_sqlite_errors(directory: Path) -> Iterator[None]:
    try:
        with translate_write_errors(directory):
            yield
    except sqlite3.Error as error:
        if "no such module" in str(error):
            raise ImportError("search needs a Python whose SQLite was built with FTS5") from None
        if (getattr(error, "sqlite_errorname", None) or "").startswith(_SYSTEM_ERRORS):
            raise WriteError(directory, f"{error}. Pass another directory as {format_parameter('cache')}") from None
        raise DamagedIndexError(str(error)) from error
