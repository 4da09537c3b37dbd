"""Listing the files below a directory."""

import os
from pathlib import Path
from typing import NamedTuple

from .ignore_rules import IgnoreFile, is_ignored, list_git_paths, read_ignore_file
from .skipped import Skip

type FileStat = tuple[int, int, int, int]  # size, mtime and ctime in nanoseconds, and inode

_HIDDEN_PREFIXES = (".", "~$")  # Office creates a `~$` lock file beside each open document
_UNREPORTED_NAMES = (".git", ".gitignore", ".ignore")


class Listing(NamedTuple):
    """Files and skipped entries by absolute path. A skipped directory ends in a separator, and is one entry."""

    files: dict[str, FileStat]
    skipped: dict[str, Skip]
    directories: list[str]  # those that were listed


def to_file_stat(status: os.stat_result) -> FileStat:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def walk_directory(root: str, excluded_directory: str, listing: Listing) -> None:
    """Add the regular files below `root`, which ends in a separator, to `listing`. Links are not followed."""
    pending = [(root, *_load_inherited_rules(root))]
    while pending:
        directory, git_paths, ignore_files = pending.pop()
        try:
            with os.scandir(directory) as iterator:
                entries = {entry.name: entry for entry in iterator}
        except OSError as error:
            listing.skipped[directory] = Skip("unreadable", error.strerror or str(error))
            continue
        listing.directories.append(directory)
        if ".git" in entries:  # a repository's own rules replace those of the directories above it
            git_paths = list_git_paths(directory)
            ignore_files = ignore_files if directory == root else []
        for name in (".gitignore", ".ignore") if git_paths is None else (".ignore",):
            if name in entries:
                ignore_files = ignore_files + read_ignore_file(directory, name)
        for name, entry in entries.items():
            path = entry.path
            try:
                is_directory = entry.is_dir(follow_symlinks=False)
                key = path + os.sep if is_directory else path
                if name.startswith(_HIDDEN_PREFIXES):
                    if name not in _UNREPORTED_NAMES:
                        listing.skipped[key] = Skip("hidden")
                elif path == excluded_directory:
                    continue
                elif (git_paths is not None and path not in git_paths) or (
                    ignore_files and is_ignored(key, ignore_files)
                ):
                    listing.skipped[key] = Skip("ignored")
                elif is_directory and not entry.is_junction():
                    pending.append((key, git_paths, ignore_files))
                elif entry.is_file(follow_symlinks=False):
                    # `entry.stat` reports no inode on Windows.
                    listing.files[path] = to_file_stat(os.lstat(path))
                else:
                    listing.skipped[key] = Skip("link" if entry.is_symlink() or is_directory else "special")
            except FileNotFoundError:  # deleted during the walk
                continue
            except OSError as error:
                listing.skipped[path] = Skip("unreadable", error.strerror or str(error))


def _load_inherited_rules(root: str) -> tuple[set[str] | None, list[IgnoreFile]]:
    """Return git's paths and the ignore files above `root`. Outside a repository, parent directories do not count."""
    directories = [Path(root), *Path(root).parents]
    depth = next((depth for depth, directory in enumerate(directories) if os.path.lexists(directory / ".git")), 0)
    if not depth:
        return None, []
    git_paths = list_git_paths(root)
    ignore_files: list[IgnoreFile] = []
    for parent in reversed(directories[1 : depth + 1]):
        for name in (".gitignore", ".ignore") if git_paths is None else (".ignore",):
            ignore_files += read_ignore_file(str(parent).rstrip(os.sep) + os.sep, name)
    # An ignored directory is searched if it is named, as an ignored file is.
    if is_ignored(root, ignore_files) or (git_paths is None and is_ignored(root + "any-name", ignore_files)):
        return git_paths, []
    return git_paths, ignore_files
