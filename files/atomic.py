"""Atomic file and directory outputs. A symlink's target is written, and a replaced file keeps its mode."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import TEMPORARY_PREFIX, translate_write_errors
from .outputs import Inputs, StrPath, check_not_exists, check_output

__all__ = [
    "StrPath",
    "atomic_directory",
    "atomic_file",
    "check_not_exists",
    "check_output",
    "move_to_output",
    "write_json",
]


@contextmanager
def atomic_file(path: StrPath, overwrite: bool = False, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield a temporary path with the same file name, and rename it to `path` if the block raises no exception."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a directory, but the output must be a file")
    with _create_temporary_directory(path, overwrite, inputs) as (temporary_directory, target):
        temporary_path = temporary_directory / Path(path).name
        yield temporary_path
        _sync_file(temporary_path)
        check_not_exists(path, overwrite)
        _set_mode(temporary_path, _get_output_mode(target, temporary_directory))
        temporary_path.replace(target)


@contextmanager
def atomic_directory(
    path: StrPath, overwrite: bool = False, inputs: Inputs = (), discard: Iterable[str] = ()
) -> Iterator[Path]:
    """Yield an empty staging directory, and move its files to `path` if the block raises no exception.

    They replace files with the same names. Other files in `path` are kept, unless they match a glob pattern in
    `discard`, which lists files of a previous output that must not be read together with the new one.
    """
    if Path(path).is_file():
        raise NotADirectoryError(f"{path} is a file, but the output must be a directory")
    with _create_temporary_directory(path, overwrite, inputs) as (temporary_directory, target):
        staging = temporary_directory / target.name
        staging.mkdir()
        yield staging
        new_names = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
        for name in new_names:
            _sync_file(staging / name)
            _set_mode(staging / name, _get_output_mode(target / name, temporary_directory))
        check_not_exists(path, overwrite)
        if target.exists():
            matches = [file.relative_to(target) for pattern in discard for file in target.glob(pattern)]
            discarded_names = [name for name in matches if name.parts[0] != temporary_directory.name]
            _replace_files(staging, target, new_names, discarded_names)
        else:
            staging.rename(target)


def move_to_output(file: Path, path: StrPath, overwrite: bool = False) -> None:
    """Move the finished `file` to `path`. It is copied only if the two are on different file systems."""
    with atomic_file(path, overwrite) as temporary_path:
        try:
            temporary_path.hardlink_to(file)  # unlike a rename, this keeps `file` if a later step fails
        except OSError:
            shutil.copyfile(file, temporary_path)
    file.unlink()


def write_json(path: StrPath, value: Any, overwrite: bool = False) -> None:
    with atomic_file(path, overwrite) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


@contextmanager
def _create_temporary_directory(path: StrPath, overwrite: bool, inputs: Inputs) -> Iterator[tuple[Path, Path]]:
    """Yield an empty directory on the file system of `path`, as a rename requires, and the resolved `path`."""
    check_output(path, overwrite, inputs)
    target = Path(path).resolve()
    with translate_write_errors(os.fspath(path)):
        parent_directory = target if target.is_dir() else target.parent  # a directory can be a mount point
        parent_directory.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=parent_directory) as temporary_directory,
            translate_write_errors(temporary_directory),  # measures the free space before the cleanup changes it
        ):
            yield Path(temporary_directory), target


def _replace_files(staging: Path, target: Path, new_names: list[Path], discarded_names: list[Path]) -> None:
    """Move all old files out of `target`, weights first, and then the new files in, weights last.

    A killed process thus leaves a directory that fails to load, never a mixture. An exception restores the old files.
    """
    for directory in filter(Path.is_dir, map(target.joinpath, new_names)):
        raise IsADirectoryError(f"{directory} is a directory, but the output has a file with that name. Move it")
    old_names = [name for name in dict.fromkeys(new_names + discarded_names) if (target / name).is_file()]
    backup_directory = Path(tempfile.mkdtemp(dir=staging.parent))
    with ExitStack() as rollback:
        for index, name in enumerate(sorted(old_names, key=lambda name: name.suffix != ".safetensors")):
            (target / name).replace(backup_directory / str(index))
            rollback.callback((backup_directory / str(index)).replace, target / name)
        for name in sorted(new_names, key=lambda name: name.suffix == ".safetensors"):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(target / name)
            rollback.callback((target / name).unlink)
        rollback.pop_all()
    for name in sorted(discarded_names, reverse=True):
        with suppress(OSError):
            (target / name).rmdir()


def _sync_file(file: Path) -> None:
    """Flush `file` to disk. Otherwise a power failure after the rename can leave an empty file."""
    with file.open("rb+" if os.name == "nt" else "rb") as stream:
        os.fsync(stream.fileno())


def _get_output_mode(file: Path, temporary_directory: Path) -> int:
    """Return the mode of `file`, or the default mode of a new file. safetensors creates files with mode 0o600."""
    if file.is_file():
        return file.stat().st_mode
    probe = temporary_directory / f"{TEMPORARY_PREFIX}mode"
    probe.touch()
    return probe.stat().st_mode


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have no permissions
        path.chmod(mode)
