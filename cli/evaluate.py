"""`grt evaluate`."""

import argparse
import json
import sys
from typing import Any

from ..corpus.encoders import encode_documents, encode_queries, open_encoder
from .arguments import parse_positive_int

DATA_HELP = "a file, DIRECTORY[@SPLIT], or a Hub data set OWNER/NAME[:CONFIG][@SPLIT]"
_SHIPPED = "shipped"


def add_column_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        nargs="+",
        default=[],
        metavar="NAME",
        help="the two text columns of pairs, then any negatives; or the one text column of labelled texts",
    )
    parser.add_argument("--score-column", metavar="NAME", help="the pairs' scores: higher means more similar")
    parser.add_argument("--label-column", metavar="NAME", help="the texts' classes, as names or numbers")


def get_requested_columns(args: argparse.Namespace) -> Any:
    from ..training.columns import Columns

    return Columns(args.columns, args.score_column, args.label_column)


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("evaluate", help="score models on similarity, retrieval and classification")
    parser.add_argument("data", nargs="+", help=f"scored pairs, pairs, a BEIR directory or labelled texts: {DATA_HELP}")
    parser.add_argument(
        "--model",
        action="append",
        metavar="PATH_OR_ID",
        help=f"any SentenceTransformer; may be repeated (default: {_SHIPPED!r}, the checkpoint that ships with grt)",
    )
    parser.add_argument(
        "--reference",
        metavar="PATH_OR_ID",
        help="also score this model, and give each kind of task and the overall score as a share of it",
    )
    parser.add_argument("--split", default="test", help="for data without @SPLIT (default: test)")
    parser.add_argument(
        "--truncate-dim", type=parse_positive_int, metavar="N", help="use only each vector's first N dimensions"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_column_options(parser)
    parser.set_defaults(run=_run_evaluate)


class _TruncatingEncoder:
    """Truncates an encoder's vectors to `width`, and has the methods that tasks call."""

    def __init__(self, name: str, width: int | None) -> None:
        self.encoder = open_encoder(name)
        self.width = width
        if width and width > self.encoder.dimension:
            raise ValueError(
                f"--truncate-dim {width} is more than the {self.encoder.dimension} values that {name} returns"
            )

    def encode(self, texts: list[str]) -> Any:
        return self.encoder.encode(texts)[:, : self.width]

    def encode_query(self, texts: list[str]) -> Any:
        return encode_queries(self.encoder, texts)[:, : self.width]

    def encode_document(self, texts: list[str]) -> Any:
        return encode_documents(self.encoder, texts)[:, : self.width]


def _run_evaluate(args: argparse.Namespace) -> None:
    from ..training.evaluation import compute_relative_scores
    from ..training.tasks import read_tasks

    tasks = read_tasks(args.data, args.split, get_requested_columns(args))
    names = dict.fromkeys([*(args.model or [_SHIPPED]), *filter(None, [args.reference])])
    models = {name: _TruncatingEncoder(name, args.truncate_dim) for name in names}
    results: dict[str, dict[str, dict[str, float]]] = {name: {} for name in models}
    for name, model in models.items():
        for label, task in tasks.items():
            print(f"Scoring {name} on {label}", file=sys.stderr)
            results[name][label] = task.score(model)
    if args.reference:
        for scores in results.values():
            scores["share of reference"] = compute_relative_scores(tasks, scores, results[args.reference])
    print(json.dumps(results, indent=2) if args.json else _format_table(results))


def _format_table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    rows = [["data", "metric", *results]]
    for label, metrics in next(iter(results.values())).items():
        rows += [[label, key, *(f"{scores[label][key]:.4f}" for scores in results.values())] for key in metrics]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
