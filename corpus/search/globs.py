"""The `include` and `exclude` globs."""

import glob
import re
from collections.abc import Iterable
from itertools import chain

type Globs = str | Iterable[str]

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 1000


class PathFilter:
    """Selects the paths that match an `include` glob, if there is one, and no `exclude` glob.

    A glob without an inner slash matches a file or directory name at any depth. Any other glob matches from the
    searched directory, or from the start of the path as the results show it.
    """

    def __init__(self, include: Globs = (), exclude: Globs = ()) -> None:
        self.globs = (_as_tuple(include), _as_tuple(exclude))
        self._include = _GlobSet(self.globs[0])
        self._exclude = _GlobSet(self.globs[1])

    def __bool__(self) -> bool:
        return any(self.globs)

    def accepts(self, relative_path: str, display_path: str) -> bool:
        if self.globs[0] and not self._include.matches(relative_path, display_path):
            return False
        return not (self.globs[1] and self._exclude.matches(relative_path, display_path))


class _GlobSet:
    def __init__(self, patterns: tuple[str, ...]) -> None:
        relative_patterns = []
        display_patterns = []
        for pattern in chain.from_iterable(map(_expand_braces, patterns)):
            suffixes = ["/**"] if pattern.endswith("/") else ["", "/**"]
            pattern = pattern.rstrip("/")
            if "/" not in pattern:
                relative_patterns += [f"**/{pattern}{suffix}" for suffix in suffixes]
                continue
            pattern = pattern.removeprefix("./")
            relative_patterns += [pattern.lstrip("/") + suffix for suffix in suffixes]
            if not pattern.startswith("*"):  # a leading wildcard would match the parents of the searched directory
                display_patterns += [prefix + pattern + suffix for prefix in ("", "./") for suffix in suffixes]
        self._match_relative = _compile_globs(relative_patterns).match
        self._match_display = _compile_globs(display_patterns).match

    def matches(self, relative_path: str, display_path: str) -> bool:
        return bool(self._match_relative(relative_path) or self._match_display(display_path))


def _as_tuple(patterns: Globs) -> tuple[str, ...]:
    return tuple(filter(None, [patterns] if isinstance(patterns, str) else patterns))


def _compile_globs(patterns: list[str]) -> re.Pattern[str]:
    expressions = [glob.translate(pattern, recursive=True, include_hidden=True) for pattern in patterns]
    return re.compile("|".join(expressions) or "(?!)")


def _expand_braces(pattern: str) -> list[str]:
    """Expand `*.{md,txt}` to `*.md` and `*.txt`."""
    pending = [pattern]
    expanded = []
    while pending:
        candidate = pending.pop()
        if braces := _BRACES.search(candidate):
            pending += [candidate[: braces.start()] + item + candidate[braces.end() :] for item in braces[1].split(",")]
        else:
            expanded.append(candidate)
        if len(pending) + len(expanded) > _MAX_ALTERNATIVES:
            raise ValueError(f"the glob {pattern!r:.60} has more than {_MAX_ALTERNATIVES:,} alternatives")
    return expanded
