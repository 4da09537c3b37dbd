"""Read the recipe's training text, drop every text of an evaluation set, and split the rest into shards."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SHARD_COUNT = 96
# Sources of plain statements, whose similarity the STS-tuned teacher judges better than the general ones.
_EVERYDAY_PREFIXES = ("captions_", "news_", "nli_", "tatoeba")


class Record(NamedTuple):
    title: str  # empty for a line
    text: str
    is_everyday: bool


def read_lines(path: Path) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [line.rstrip("\n") for line in lines]


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in read_lines(path)]


def normalize_text(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())


def _iter_evaluation_texts(data_directory: Path) -> Iterator[str]:
    stsb_paths = [data_directory / "stsb" / f"{split}.jsonl.gz" for split in ("validation", "test")]
    for path in [*data_directory.glob("eval/*/*.jsonl.gz"), *stsb_paths]:
        for row in read_rows(path):
            yield from (row[key] for key in ("text", "sentence1", "sentence2") if key in row)


def _iter_sources(data_directory: Path) -> Iterator[list[Record]]:
    for path in sorted(data_directory.glob("text/*.txt.gz")):
        yield [Record("", line, path.name.startswith(_EVERYDAY_PREFIXES)) for line in read_lines(path)]
    for path in [*sorted(data_directory.glob("passages/*.jsonl.gz")), data_directory / "paragraphs.jsonl.gz"]:
        yield [Record(row["title"], row["text"], False) for row in read_rows(path)]


def write_shards(data_directory: Path, output_directory: Path) -> None:
    """Give each shard a contiguous slice of every source, so that neighbouring records are hard negatives."""
    excluded = set(map(normalize_text, _iter_evaluation_texts(data_directory))) - {""}
    for source in _iter_sources(data_directory):
        records = [record for record in source if excluded.isdisjoint(map(normalize_text, record[:2]))]
        for index in range(SHARD_COUNT):
            shard = records[len(records) * index // SHARD_COUNT : len(records) * (index + 1) // SHARD_COUNT]
            with (output_directory / f"{index}.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(record) + "\n" for record in shard)


def read_shard(directory: Path, index: int) -> list[Record]:
    with (directory / f"{index}.jsonl").open(encoding="utf-8") as lines:
        return [Record(*json.loads(line)) for line in lines]
