"""An on-disk cache of vectors that are expensive to compute."""

import io
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .atomic import atomic_file
from .errors import WriteError
from .outputs import StrPath
from .parameters import format_parameter


def get_cache_directory(purpose: str, override: StrPath | None = None) -> Path:
    """Return `override`, or the directory for `purpose` in the Hugging Face cache, without creating it."""
    if override is not None:
        return Path(override)
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "grt", purpose).expanduser()


def create_private_directory(directory: Path) -> None:
    """Create a cache directory that only its owner can read, because vectors reveal much of their texts."""
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    except OSError as error:
        cause = f"{error.strerror}. Pass another directory as {format_parameter('cache')}"
        raise WriteError(directory, cause, error.errno) from None


class VectorCache:
    """Stores one file for each key: a `.npy` array and its CRC-32. A truncated or corrupt entry is recomputed."""

    def __init__(self, directory: StrPath) -> None:
        self.directory = Path(directory)

    def get(self, key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        path = self.directory / f"{key}.npy"
        with suppress(OSError):
            content = path.read_bytes()
            if len(content) > 4 and _compute_checksum(memoryview(content)[:-4]) == content[-4:]:
                return np.load(io.BytesIO(content))
        create_private_directory(self.directory)
        vectors = compute()
        buffer = io.BytesIO()
        np.save(buffer, vectors)
        with atomic_file(path, overwrite=True) as temporary_path, temporary_path.open("wb") as stream:
            stream.writelines([buffer.getbuffer(), _compute_checksum(buffer.getbuffer())])
        return vectors


def _compute_checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)
