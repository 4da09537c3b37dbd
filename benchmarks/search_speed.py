"""Time and peak memory of `grt search` as a whole process, and the latency of warm calls to `grt mcp`.

python benchmarks/search_speed.py DIRECTORY
python benchmarks/search_speed.py DIRECTORY --generate PARAGRAPHS --passages 100000 [--random-vectors] [--mcp]

PARAGRAPHS is a table with the columns `title` and `text`. If DIRECTORY does not exist, it gets a file for each title.
"""

import argparse
import asyncio
import os
import sqlite3
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from embed import measure_process
from timing import measure_seconds

import grt
from grt.corpus.search.passages import PASSAGE_CHARACTERS, split_text
from grt.files.tables import open_table

QUERIES = [
    "which war ended with a treaty between the two kings",
    "how do plants store energy",
    "first album released by the band in the United States",
    "population of the largest city",
    "what is a hash table used for",
]
_RANDOM_VECTORS_SCRIPT = """import sys, numpy as np, grt.cli
from grt.corpus.search import indexing
def embed_randomly(encoder, texts):
    rows = np.random.default_rng().random((len(texts), encoder.dimension), np.float32) - 0.5
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
indexing.embed_passages = embed_randomly
sys.exit(grt.cli.main())"""


def write_articles(table: Path, directory: Path, passage_count: int) -> None:
    """Write Markdown files. A table that is too short is repeated with a counter, so that no passage is a copy."""
    articles = defaultdict(list)
    for _, (title, text) in open_table(table).iter_rows("title", "text"):
        articles[title].append(text)
    for repetition in count():
        for number, (title, paragraphs) in enumerate(articles.items()):
            text = "\n\n".join([f"# {title}", *paragraphs]).replace(".", f" [{repetition}]." if repetition else ".")
            file = directory / f"{repetition}-{number // 500}" / f"{number}.md"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8")
            passage_count -= len(split_text(text, PASSAGE_CHARACTERS, is_markdown=True))
            if passage_count <= 0:
                return


async def measure_mcp_calls(options: list[str]) -> None:
    """Print the round-trip times of the official client, once the server has loaded the index."""
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=["-m", "grt", "mcp", *options], env=dict(os.environ))
    async with Client(server) as client:
        while (await client.call_tool("search", {"query": "ready"})).structured_content["indexing"]:
            pass
        for label, globs in [("warm MCP calls", {}), ("with a glob", {"include": ["*1.md"]})]:
            milliseconds = []
            for query in QUERIES * 8:
                start_time = time.perf_counter()
                result = await client.call_tool("search", {"query": query, **globs})
                milliseconds.append(1000 * (time.perf_counter() - start_time))
                assert result.structured_content["hits"]
            print(f"{label}: median {statistics.median(milliseconds):.0f} ms, maximum {max(milliseconds):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--generate", type=Path, metavar="PARAGRAPHS", help="also measures a search after an edit")
    parser.add_argument("--passages", type=int, default=100_000)
    parser.add_argument("--random-vectors", action="store_true", help="omit the model's work from the first search")
    parser.add_argument("--mcp", action="store_true")
    parser.add_argument("--model", default="shipped")
    args = parser.parse_args()
    if args.generate and not args.directory.exists():
        write_articles(args.generate, args.directory, args.passages)
    with TemporaryDirectory() as cache:
        options = [str(args.directory), "--cache", cache, "--model", args.model, "--device", "cpu"]
        arguments = ["search", *options, "-q", QUERIES[0]]
        command = [sys.executable, "-m", "grt", *arguments]
        first_command = [sys.executable, "-c", _RANDOM_VECTORS_SCRIPT, *arguments] if args.random_vectors else command
        first_seconds, first_memory = measure_process(first_command)
        later_seconds, later_memory = sorted(measure_process(command) for _ in range(5))[2]
        (file,) = Path(cache).rglob("index.sqlite")
        with closing(sqlite3.connect(file)) as index:
            ((file_count, passage_count),) = index.execute(
                "SELECT (SELECT count(*) FROM files), count(*) FROM passages"
            )
            sample = [text for (text,) in index.execute("SELECT text FROM passages ORDER BY random() LIMIT 4000")]
        first_rate = passage_count / first_seconds
        print(f"{file_count:,} files, {passage_count:,} passages, an index of {file.stat().st_size / 2**20:,.0f} MiB")
        print(f"first search: {first_seconds:.1f} s, {first_memory:.0f} MiB, {first_rate:,.0f} passages/s")
        print(f"later searches, the median of 5: {later_seconds:.2f} s, {later_memory:.0f} MiB")
        if args.generate:
            with next(args.directory.rglob("*.md")).open("a") as article:
                article.write("\n\nA new sentence.")
            print("after an edit: {:.2f} s, {:.0f} MiB".format(*measure_process(command)))
        if args.mcp:
            asyncio.run(measure_mcp_calls(options))
    if not args.random_vectors:
        encoder = grt.Encoder(args.model)
        encoder.encode(sample[:100])
        rate = len(sample) / measure_seconds(lambda: encoder.encode(sample))
        print(f"{encoder.status()}: {rate:,.0f} passages/s; the first search reaches {first_rate / rate:.0%} of that")


if __name__ == "__main__":
    main()
