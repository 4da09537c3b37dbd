"""Files that a search does not cover, and how they are reported."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

_MAX_NAMES_PER_KIND = 10
_MAX_SUFFIXES = 4


class Skip(NamedTuple):
    kind: str  # a `FailureKind`, or unreadable, binary, secret, hidden, ignored, link or special
    detail: str = ""  # only for a file that the user probably expects to be searched, which a warning then names


class SkippedFile(NamedTuple):
    """A file that is not searched. A hidden, ignored or unreadable directory counts as one."""

    path: Path
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.path}: {self.kind}" + (f" ({self.detail})" if self.detail else "")


def summarize_skipped(skipped: list[SkippedFile]) -> str:
    """Count the files of each kind, as in `skipped 3 files: 2 binary (.png), 1 scanned`."""
    counts = []
    for kind, count in Counter(file.kind for file in skipped).most_common():
        suffixes = Counter(file.path.suffix.lower() for file in skipped if file.kind == kind == "binary")
        names = [suffix or "no suffix" for suffix, _ in suffixes.most_common(_MAX_SUFFIXES)]
        names += ["..."] * (len(suffixes) > _MAX_SUFFIXES)
        counts.append(f"{count:,} {kind}" + (f" ({', '.join(names)})" if names else ""))
    return f"skipped {len(skipped):,} {'file' if len(skipped) == 1 else 'files'}: {', '.join(counts)}"


def describe_failures(skipped: list[SkippedFile]) -> list[str]:
    """Return a line for each of the first files of each kind that have a `detail`."""
    by_kind = defaultdict(list)
    for file in skipped:
        if file.detail:
            by_kind[file.kind].append(file)
    return [f"skipped {file}" for files in by_kind.values() for file in files[:_MAX_NAMES_PER_KIND]]
