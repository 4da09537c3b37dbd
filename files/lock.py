"""An exclusive inter-process lock on a work directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock in the block, or raise `OSError` if another process holds it. A killed process releases it."""
    try:
        lock = FileLock(directory / "lock").acquire(blocking=False)
    except Timeout:
        raise OSError(f"another process is writing to {directory}") from None
    with lock:
        yield
