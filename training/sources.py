"""Data sources: a file, `DIRECTORY[@SPLIT]`, or a Hub data set `OWNER/NAME[:CONFIG][@SPLIT]`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..files.tables import Table, open_table
from ..files.texts import TEXT_COLUMNS, iter_chunks, select_text_column

_MAX_SHARD_TEXTS = 8192
_MAX_SHARD_CHARACTERS = 4_000_000
_HUB_ID_PATTERN = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([^@]+))?")
_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".gz", ".xlsx")


class HubTable(Table):
    """A split of a Hub data set, which `datasets` caches on disk."""

    unit = "row"

    def __init__(self, name: str, config: str | None, split: str) -> None:
        import datasets

        super().__init__(Path(f"{name}{f':{config}' if config else ''}@{split}"), "utf-8")
        try:
            self.dataset = datasets.load_dataset(name, config, split=split)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            raise OSError(f"{self.path} is not a file, and did not load as a Hub data set: {error}") from error
        self.columns = self.dataset.column_names

    def _iter_values(self, columns: list[str], keep_empty: bool) -> Iterator[tuple[int, Sequence[Any]]]:
        batches = self.dataset.select_columns(list(dict.fromkeys(columns))).iter(1024)
        rows = (row for batch in batches for row in zip(*(batch[name] for name in columns), strict=True))
        for number, values in enumerate(rows, 1):
            if keep_empty or any(value not in (None, "") for value in values):
                yield number, values


class Source(NamedTuple):
    path_or_id: Path | str  # a file or directory, or the id of a Hub data set
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, name: str | Path) -> Source:
        name = str(name)
        if name and Path(name).exists():
            return cls(Path(name))
        path_or_id, _, split = name.rpartition("@") if "@" in name else (name, "", "")
        if path_or_id and Path(path_or_id).is_dir():
            return cls(Path(path_or_id), None, split or None)
        hub_match = _HUB_ID_PATTERN.fullmatch(path_or_id)
        if not hub_match or path_or_id.lower().endswith(_FILE_SUFFIXES):
            raise FileNotFoundError(f"{name} does not exist")
        return cls(hub_match[1], hub_match[2], split or None)

    @property
    def label(self) -> str:
        """The name for reports and model cards, without parent directories."""
        path_or_id = self.path_or_id.absolute().name if isinstance(self.path_or_id, Path) else self.path_or_id
        return f"{path_or_id}{f':{self.config}' if self.config else ''}{f'@{self.split}' if self.split else ''}"

    def open(self, default_split: str, expected_columns: Iterable[str], lines: bool = False) -> Table:
        """Open the source's split, or `default_split`. `expected_columns` and `lines` are passed to `open_table`."""
        split = self.split or default_split
        if not isinstance(self.path_or_id, Path):
            return HubTable(self.path_or_id, self.config, split)
        return open_table(
            find_file_by_stem(self.path_or_id, split) if self.path_or_id.is_dir() else self.path_or_id,
            expected_columns,
            lines=lines,
        )


def find_file_by_stem(directory: Path, stem: str) -> Path:
    """Return the only file in `directory` whose name without suffixes is `stem`."""
    files = sorted(file for file in directory.iterdir() if file.is_file())
    matches = [file for file in files if file.name.partition(".")[0].casefold() == stem.casefold()]
    if len(matches) != 1:
        names = ", ".join(file.name for file in (matches or files)[:10]) or "no files"
        raise ValueError(f"{directory} needs exactly one file named {stem}.*, but it has {names}")
    return matches[0]


def has_split(source: Source, split: str) -> bool:
    if isinstance(source.path_or_id, Path):
        return any(source.path_or_id.glob(f"{split}.*"))
    import datasets

    return split in datasets.load_dataset(source.path_or_id, source.config)


class TextStream:
    """The texts of several sources. Each pass streams them from disk, truncated to `max_characters`."""

    def __init__(
        self, names: Sequence[str | Path], column: str | None = None, max_characters: int | None = None
    ) -> None:
        self.max_characters = max_characters
        sources = [Source.parse(name) for name in names]
        expected_columns = [column] if column else TEXT_COLUMNS
        self.labels = [source.label for source in sources]
        self.paths_or_ids = [source.path_or_id for source in sources]
        tables = (source.open("train", expected_columns, lines=not column) for source in sources)
        self._columns = [(table, select_text_column(table, column)) for table in tables]

    def iter_shards(self) -> Iterator[list[str]]:
        """Yield lists of texts. No shard spans two sources, so a new source invalidates no cached targets."""
        for table, column in self._columns:
            texts = filter(None, (cell.strip()[: self.max_characters] for cell in table.iter_cells(column)))
            shard = None
            for shard in iter_chunks(texts, _MAX_SHARD_TEXTS, _MAX_SHARD_CHARACTERS, len):
                yield shard
            if shard is None:
                raise ValueError(f"{table.path} has no text")
