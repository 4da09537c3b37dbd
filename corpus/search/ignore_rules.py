"""Which files are ignored: git decides inside a repository, and pathspec reads the ignore files elsewhere."""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pathspec import PathSpec, Pattern

# Git hooks set these, and they would redirect the command to another repository.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
# The first setting prevents a repository's configuration from running a program. The second keeps names as stored.
_GIT_OPTIONS = ("-c", "core.fsmonitor=false", "-c", "core.precomposeUnicode=false")
_POSIX_CLASSES = {  # git's wildmatch supports these, and pathspec does not
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "punct": ':-@{-~_`#-.!"',
    "space": " \t",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_POSIX_CLASS = re.compile(rf"\[:({'|'.join(_POSIX_CLASSES)}):\]")


class IgnoreFile(NamedTuple):
    directory: str  # with a trailing separator
    spec: PathSpec


def read_ignore_file(directory: str, name: str) -> list[IgnoreFile]:
    """Return the rules of `directory`/`name` as a list of one, or an empty list if it cannot be read."""
    path = Path(directory, name)
    try:
        content = path.read_bytes() if path.is_file() else b""
    except OSError:
        return []
    if not content:
        return []
    from pathspec import PathSpec

    patterns: list[Pattern] = []
    for line in content.decode("utf-8-sig", "surrogateescape").splitlines():
        with suppress(ValueError, re.PatternError):  # git also ignores a malformed pattern
            line = _POSIX_CLASS.sub(lambda match: _POSIX_CLASSES[match[1]], line)
            patterns += PathSpec.from_lines("gitignore", [line], backend="simple").patterns
    return [IgnoreFile(directory, PathSpec(patterns, backend="simple"))]


def is_ignored(path: str, ignore_files: list[IgnoreFile]) -> bool:
    """Apply the last matching rule of the innermost file that has one. A directory's `path` ends in a separator."""
    for directory, spec in reversed(ignore_files):
        if (result := spec.check_file(path[len(directory) :]).include) is not None:
            return result
    return False


def list_git_paths(directory: str) -> set[str] | None:
    """Return the files below `directory` that git tracks or would add, and their parent directories.

    Returns None if git is not installed, rejects the repository, or ignores `directory` itself.
    """
    listing = _run_git(directory, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing is None or (not listing and _run_git(directory, "check-ignore", "--no-index", ".")):
        return None
    paths = set()
    for name in os.fsdecode(listing).replace("/", os.sep).split("\0"):
        while name and (path := directory + name) not in paths:
            paths.add(path)
            name = name.rpartition(os.sep)[0]
    return paths


def _run_git(directory: str, *arguments: str) -> bytes | None:
    if not (git := shutil.which("git")):
        return None
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    command = [git, "-C", directory, *_GIT_OPTIONS, *arguments]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    return None if result.returncode else result.stdout
