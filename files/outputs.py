"""Checks on output paths. Call them before any long computation."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .errors import TEMPORARY_PREFIX, WriteError
from .parameters import format_parameter

type StrPath = str | os.PathLike[str]
# Files, directories and model names, as the user passed them. None and "shipped" denote the shipped checkpoint.
type Inputs = Iterable[StrPath | None]

# No command reads files with these suffixes from an input directory, so they can be replaced there.
_OUTPUT_ONLY_SUFFIXES = (".htm", ".html", ".npy", ".onnx", ".parquet")
OUTPUT_HINT = "Use a different output path"


def check_output(path: StrPath, overwrite: bool = False, inputs: Inputs = ()) -> None:
    """Raise unless `path` is writable, overlaps none of `inputs`, and passes `check_not_exists`."""
    path = Path(path)
    protect_inputs(path, inputs)
    target = path.resolve()
    if os.path.lexists(target) and not (path.is_file() or path.is_dir()):
        raise OSError(f"{path} is not a regular file, so it cannot be replaced")
    check_not_exists(path, overwrite)
    directory = target if target.is_dir() else next(filter(os.path.lexists, target.parents))
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise WriteError(path, error.strerror or str(error), error.errno) from None


def check_not_exists(path: StrPath, overwrite: bool = False) -> None:
    """Raise unless `path` is absent, is an empty directory, or `overwrite` is true."""
    path = Path(path)
    if not overwrite and not is_absent_or_empty(path):
        raise FileExistsError(f"{path} already exists. {OUTPUT_HINT}, or pass {format_parameter('overwrite', True)}")


def protect_inputs(path: Path, inputs: Inputs) -> None:
    """Raise if `path` is an input, contains one, or is a file of one, through any links."""
    if not path.exists():
        return
    for name in inputs:
        input_path = Path(__file__).parents[1] if name in (None, "shipped") else Path(name or "")
        if not os.path.exists(input_path):  # noqa: PTH110  A Hub id can be an invalid path.
            continue
        if input_path.samefile(path):
            raise FileExistsError(f"{path} is the input {input_path}. {OUTPUT_HINT}")
        # The files in a model directory can be symlinks, as in the Hugging Face cache.
        entries = input_path.iterdir() if input_path.is_dir() else ()
        symlinks = [entry for entry in entries if entry.is_symlink() and entry.is_file()]
        if path.is_dir() and any(_is_inside(entry, path) for entry in (input_path, *symlinks)):
            raise FileExistsError(f"{path} contains the input {input_path}. {OUTPUT_HINT}")
        may_be_read = path.is_file() and path.resolve().suffix.lower() not in _OUTPUT_ONLY_SUFFIXES
        if may_be_read and (_is_inside(path, input_path) or any(map(path.samefile, symlinks))):
            raise FileExistsError(f"{path} is part of the input {input_path}. {OUTPUT_HINT}")


def is_absent_or_empty(path: Path) -> bool:
    """Return whether `path` does not exist, or is a directory with only this package's temporary files."""
    if not path.is_dir():
        return not path.exists()
    return all(entry.name.startswith(TEMPORARY_PREFIX) for entry in path.iterdir())


def _is_inside(path: Path, directory: Path) -> bool:
    """Compare directories by inode, because a file system can be case-insensitive or mounted twice."""
    return any(map(directory.samefile, path.resolve().parents))
