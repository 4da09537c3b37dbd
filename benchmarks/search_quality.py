"""nDCG@10 of `grt search` on retrieval sets in BEIR's layout, at several keyword weights. Each set is embedded once.

python benchmarks/search_quality.py SET... [--weights 0 0.3 0.4] [--reference SCORES.json] [--as-directory]
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from grt.corpus.encoders import TextEncoder, open_encoder
from grt.corpus.search.searcher import KEYWORD_WEIGHT, Searcher
from grt.training.evaluation import Retrieval, compute_ndcg
from grt.training.tasks import read_task


def write_documents(task: Retrieval, work_directory: Path, as_directory: bool) -> Path:
    if not as_directory:
        (work_directory / "rows.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in task.documents)
        )
        return work_directory / "rows.jsonl"
    (work_directory / "files").mkdir()
    for number, text in enumerate(task.documents):
        (work_directory / "files" / f"{number}.txt").write_text(text, encoding="utf-8")
    return work_directory / "files"


def compute_scores(encoder: TextEncoder, task: Retrieval, weights: list[float], as_directory: bool) -> list[float]:
    """Return the mean nDCG@10 at each weight. In a directory, a document has the rank of its best passage."""
    results = []
    with TemporaryDirectory() as work_directory:
        searcher = Searcher(
            encoder, write_documents(task, Path(work_directory), as_directory), cache=work_directory, progress=False
        )
        for weight in weights:
            matches = searcher.search(task.queries, 40 if as_directory else 10, weight)
            rankings = [
                [int(hit.path.stem) if as_directory and hit.path else hit.line - 1 for hit in hits] for hits in matches
            ]
            pairs = zip(rankings, task.gains, strict=True)
            results.append(
                float(np.mean([compute_ndcg(list(dict.fromkeys(ranking)), gains) for ranking, gains in pairs]))
            )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path, metavar="SET")
    parser.add_argument("--weights", nargs="+", type=float, default=[0, KEYWORD_WEIGHT, 1])
    parser.add_argument("--reference", type=Path, help="another model's nDCG@10, by the name of each set's directory")
    parser.add_argument("--as-directory", action="store_true", help="a file for each document, instead of one table")
    parser.add_argument("--model")
    args = parser.parse_args()

    def print_row(name: str, values: np.ndarray | list[float]) -> None:
        print(f"| {name} | {' | '.join(f'{value:.3f}' for value in values)} |", flush=True)

    encoder = open_encoder(args.model)
    table = []
    print_row("keyword weight", args.weights)
    print("|---" * (len(args.weights) + 1) + "|")
    for directory in args.sets:
        splits = [file.stem for file in directory.glob("qrels/*")]
        task = read_task(directory, splits[0] if len(splits) == 1 else "test")
        assert isinstance(task, Retrieval), f"{directory} is not a retrieval set"
        table.append(compute_scores(encoder, task, args.weights, args.as_directory))
        print_row(directory.name, table[-1])
    print_row("mean", np.mean(table, 0))
    if args.reference:
        reference = json.loads(args.reference.read_text())
        print_row(
            "relative to the reference", np.sum(table, 0) / sum(reference[directory.name] for directory in args.sets)
        )


if __name__ == "__main__":
    main()
