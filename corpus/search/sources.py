"""Which files a search covers, and how each is read."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from ...files.outputs import StrPath
from ...files.parameters import format_parameter
from ...files.tables import TextTable
from ..documents.model import detect_format
from ..source import Corpus
from .walk import FileStat, Listing, to_file_stat, walk_directory

type Split = Literal["rows", "passages"]

_MARKDOWN_SUFFIXES = (".md", ".markdown", ".mdx")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".parquet", ".pq", ".gz")


class ReadOptions(NamedTuple):
    encoding: str
    as_rows: bool = False
    column: str | None = None
    is_strict: bool = False  # a table that cannot be read raises, and is neither skipped nor read as text


class Source(NamedTuple):
    """A file to search."""

    path: str  # absolute, with links resolved
    display_path: str  # as the user would write it
    stat: FileStat
    is_named: bool  # by the user, and not found in a directory
    options: ReadOptions


class Request:
    """The paths and reading options that the caller passed. A later `chdir` does not change what they name."""

    def __init__(
        self, paths: Sequence[StrPath | Corpus], column: str | None, encoding: str, split: Split | None
    ) -> None:
        if split not in (None, "rows", "passages"):
            raise ValueError(f'split must be "rows" or "passages", got {split!r}')
        self.column = column
        self.encoding = encoding
        self.split = split
        self.names = [os.fspath(path.path if isinstance(path, Corpus) else path) for path in paths]
        self.absolute_paths = [name and str(Path(name).absolute()) for name in self.names]
        # Only a corpus's options are kept, because its header and statistics describe the file as it was.
        self.corpus_options = [_get_corpus_options(path) if isinstance(path, Corpus) else None for path in paths]

    def select_options(self, path: str) -> ReadOptions:
        """Decide how the named file `path` is read."""
        document_format = detect_format(path)
        is_alone = len(self.names) == 1
        if self.split == "passages" or (document_format and (self.split, document_format) != ("rows", "html")):
            return ReadOptions(self.encoding)
        if self.split == "rows" or self.column:
            return ReadOptions(self.encoding, True, self.column, is_strict=True)
        if path.lower().endswith(_TABLE_SUFFIXES) or (is_alone and not is_markdown(path)):
            return ReadOptions(self.encoding, True, is_strict=is_alone and not path.lower().endswith(".json"))
        return ReadOptions(self.encoding)


class Scope:
    """The files and directories that a request's paths resolve to now."""

    def __init__(self, request: Request) -> None:
        self.default_options = ReadOptions(request.encoding)
        self.directories: dict[str, str] = {}  # the display path by resolved path, each with a trailing separator
        self.files: dict[str, tuple[str, ReadOptions]] = {}
        for name, absolute_path, options in zip(
            request.names, request.absolute_paths, request.corpus_options, strict=True
        ):
            path = os.path.realpath(absolute_path)
            if not name or not Path(path).exists():
                raise FileNotFoundError(f"{name} does not exist")
            display_path = name if str(Path(name).absolute()) == absolute_path else absolute_path  # after a chdir
            if Path(path).is_dir():
                prefix = "" if display_path == os.curdir else display_path.rstrip(os.sep) + os.sep
                self.directories[path.rstrip(os.sep) + os.sep] = prefix
            elif Path(path).is_file():
                self.files[path] = (display_path, options or request.select_options(name))
            else:
                raise ValueError(f"{name} is not a regular file")
        if (request.column or request.split == "rows") and not any(pair[1].as_rows for pair in self.files.values()):
            parameter = format_parameter("column") if request.column else format_parameter("split", "rows")
            raise ValueError(f"{parameter} is for text files and tables that are named, and none of the paths is one")

    @property
    def roots(self) -> list[str]:
        return [*self.directories, *self.files]

    @property
    def identity(self) -> str:
        """The key of the index. `docs` and `docs/*.md` share one, and a lone file has one for each column."""
        if not self.directories and len(self.files) == 1:
            ((path, (_, options)),) = self.files.items()
            return repr((path, options.as_rows, options.column))
        directories = [*self.directories, *(str(Path(path).parent) for path in self.files)]
        drive = Path(directories[0]).drive  # on Windows, two drives have no common directory
        return os.path.commonpath([directory for directory in directories if Path(directory).drive == drive])

    def list_files(self, index_root: Path) -> Listing:
        """List each file once, sorted by path. `index_root` is excluded, since a directory may contain it."""
        listing = Listing({}, {}, [])
        for directory in self.directories:
            walk_directory(directory, os.path.realpath(index_root), listing)
        listing.files.update((path, to_file_stat(Path(path).stat())) for path in self.files)
        roots = set(self.roots)  # a hidden or ignored path is searched if it is also named
        skipped = {path: skip for path, skip in listing.skipped.items() if path not in roots or skip.detail}
        return Listing({path: listing.files[path] for path in sorted(listing.files)}, skipped, listing.directories)

    def get_options(self, path: str) -> ReadOptions:
        return self.files[path][1] if path in self.files else self.default_options

    def get_source(self, path: str, stat: FileStat) -> Source:
        return Source(path, self.split_path(path)[1], stat, path in self.files, self.get_options(path))

    def split_path(self, path: str) -> tuple[str, str]:
        """Return `path` relative to its searched directory, or a named file's name, and the display path."""
        if path in self.files:
            display_path = self.files[path][0]
            return display_path.rpartition(os.sep)[2], display_path
        for directory, prefix in self.directories.items():
            if path.startswith(directory):
                return path[len(directory) :], prefix + path[len(directory) :]
        raise KeyError(path)


def is_markdown(path: str) -> bool:
    return path.lower().endswith(_MARKDOWN_SUFFIXES)


def _get_corpus_options(corpus: Corpus) -> ReadOptions:
    column = None if isinstance(corpus.table, TextTable) else corpus.column
    return ReadOptions(corpus.table.encoding, True, column, is_strict=True)
