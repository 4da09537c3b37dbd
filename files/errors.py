"""Write errors, reported with their cause and the path that the user passed."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

TEMPORARY_PREFIX = ".grt-"  # the name prefix of this package's temporary directories

_NO_SPACE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_PERMISSION_ERRNOS = {errno.EACCES, errno.EPERM, errno.EROFS}
# The exact types that NumPy, torch.save, tokenizers and safetensors raise, without an errno, for a failed write.
_UNTYPED_WRITE_ERRORS = (OSError, RuntimeError, Exception, SafetensorError)
_SQLITE_WRITE_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR_WRITE")
# safetensors deletes its partial file after a failure, so the file system is then not completely full.
_MIN_FREE_BYTES = 256 * 2**20


class WriteError(OSError):
    """`path` cannot be written. `cause` describes why, and `errno` is None if the system reported no error number."""

    def __init__(self, path: Path | str, cause: str, error_number: int | None = None) -> None:
        super().__init__(f"cannot write {path}: {cause}")
        self.path = path
        self.cause = cause
        self.errno = error_number


@contextmanager
def translate_write_errors(path: Path | str) -> Iterator[None]:
    """Convert a full disk or a denied write in the block, from any library, to a `WriteError` for `path`."""
    try:
        yield
    except WriteError as error:
        if not _is_temporary(error.path):
            raise
        raise WriteError(path, error.cause, error.errno) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            if _is_write_failure(error, Path(path)):
                raise WriteError(path, os.strerror(error.errno), error.errno) from error
        elif getattr(error, "sqlite_errorname", None) in _SQLITE_WRITE_ERRORS:
            raise WriteError(path, str(error)) from error
        elif type(error) in _UNTYPED_WRITE_ERRORS and (error_number := _probe_free_space(Path(path))):
            raise WriteError(path, f"{os.strerror(error_number)} ({error})", error_number) from error
        raise


def _is_temporary(path: Path | str) -> bool:
    return any(part.startswith(TEMPORARY_PREFIX) for part in Path(path).parts)


def _is_write_failure(error: OSError, path: Path) -> bool:
    if error.errno not in _PERMISSION_ERRNOS:
        return error.errno in _NO_SPACE_ERRNOS
    # A permission error for a file that the block was reading must keep that file's name.
    failed_path = Path(str(error.filename or path))
    return _is_temporary(failed_path) or failed_path.resolve().is_relative_to(path.resolve())


def _probe_free_space(path: Path) -> int | None:
    """Return the errno that a large write at `path` would fail with for lack of space, or None."""
    try:
        directory = next(filter(Path.is_dir, (path.absolute(), *path.absolute().parents)))
        if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
            return errno.ENOSPC
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(bytes(2**20))  # fails over a quota
            probe.truncate(_MIN_FREE_BYTES)  # fails over a file size limit
    except OSError as error:
        return error.errno if error.errno in _NO_SPACE_ERRNOS else None
    return None
