"""Pairs, triplets, scored pairs and labelled texts, read and validated in full before training starts."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..files.header import normalize_column_name
from ..files.parameters import format_parameter
from ..files.tables import DelimitedTable, Row, Table
from .columns import Columns, find_columns


@dataclass
class Examples:
    """Each row has two texts with `scores`, one with `labels`, or else an anchor, a positive and negatives."""

    texts: list[str]  # each distinct text once
    rows: np.ndarray  # [examples, columns] of indices into `texts`
    scores: np.ndarray | None = None
    labels: np.ndarray | None = None  # of strings

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def kind(self) -> str:
        if self.labels is not None:
            return "labelled texts"
        if self.scores is not None:
            return "scored pairs"
        negative_count = self.rows.shape[1] - 2
        return {0: "pairs", 1: "triplets"}.get(negative_count, f"pairs with {negative_count} negatives")

    @property
    def class_count(self) -> int:
        return 0 if self.labels is None else len(set(self.labels))

    def get_texts(self, column_index: int) -> list[str]:
        return [self.texts[text_id] for text_id in self.rows[:, column_index]]

    def compute_targets(self) -> np.ndarray:
        """Return the label that the loss receives for each example: its class index, its score, or its text ids."""
        if self.labels is not None:
            return np.unique(self.labels, return_inverse=True)[1]
        return self.rows if self.scores is None else self.scores.astype(np.float32)

    def select(self, indices: np.ndarray) -> Examples:
        scores, labels = (None if values is None else values[indices] for values in (self.scores, self.labels))
        return Examples(self.texts, self.rows[indices], scores, labels)


def _normalize_label(label: str) -> str:
    """Map variant spellings of a label to one form: `Card.` to `card`, and a spreadsheet's `1.0` to `1`."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label).removesuffix(".") or label


def parse_score(cell: str, table: Table, row: Row) -> float:
    cell = unicodedata.normalize("NFKC", cell)
    is_semicolon_separated = isinstance(table, DelimitedTable) and table.header.separator == ";"
    may_have_thousands_separator = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) and not is_semicolon_separated
    try:
        score = float(cell if may_have_thousands_separator else cell.replace(",", "."))
    except ValueError:
        score = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}.get(cell.lower(), math.nan)
    if not math.isfinite(score):
        raise ValueError(f"{table.format_location(row)}: the score {cell[:40]!r} is not a number")
    return score


def read_examples(table: Table, requested: Columns, unit_scores: bool = False) -> Examples:
    """Read and validate a table. With `unit_scores`, for a loss that regresses cosines, scores must be in [-1, 1]."""
    if table.columns == ["text"] and next(table.iter_rows(), None) is None:
        raise ValueError(f"{table.path} is empty")
    columns, score_column, label_column = find_columns(table, requested)
    text_ids: dict[str, int] = {}
    cells = []
    scores = []
    labels = []
    for row in table.iter_rows(*columns, *filter(None, [score_column, label_column])):
        for column, cell in zip(columns, row.cells, strict=False):
            if not (text := cell.strip()):
                raise ValueError(f"{table.format_location(row)}: {column!r} is empty")
            cells.append(text_ids.setdefault(text, len(text_ids)))
        if label_column:
            if not (label := _normalize_label(row.cells[-1])):
                raise ValueError(f"{table.format_location(row)}: {label_column!r} is empty")
            labels.append(label)
        if score_column:
            scores.append(parse_score(row.cells[-1], table, row))
            if unit_scores and abs(scores[-1]) > 1:
                raise ValueError(
                    f"{table.format_location(row)}: the score {scores[-1]:g} is outside [-1, 1]: rescale the scores"
                )
    if len(cells) < 2 * len(columns):
        raise ValueError(f"{table.path} has {'only one row' if cells else 'no rows'}: at least two are needed")
    if score_column and (distinct_scores := set(scores)):
        if len(distinct_scores) == 1:
            raise ValueError(f"{table.path}: every {score_column!r} is {scores[0]:g}, so no pair ranks above another")
        is_inferred_from_label = normalize_column_name(score_column) == "label" and not requested.score
        if is_inferred_from_label and len(distinct_scores) > 2 and all(score.is_integer() for score in distinct_scores):
            raise ValueError(
                f"{table.path}: {score_column!r} may contain class indices. If a higher value means more similar, "
                f"pass {format_parameter('score_column', score_column)}"
            )
    rows = np.array(cells).reshape(-1, len(columns))
    return Examples(
        list(text_ids), rows, np.array(scores) if scores else None, np.array(labels, object) if labels else None
    )


def join_examples(datasets: Sequence[Examples]) -> Examples:
    """Concatenate data sets of one kind. If there are several, each one's scores are rescaled to [0, 1]."""
    if len(datasets) == 1:
        return datasets[0]
    text_ids: dict[str, int] = {}
    rows = [
        np.array([text_ids.setdefault(text, len(text_ids)) for text in dataset.texts])[dataset.rows]
        for dataset in datasets
    ]
    scores = [
        (dataset.scores - dataset.scores.min()) / np.ptp(dataset.scores)
        for dataset in datasets
        if dataset.scores is not None
    ]
    labels = [dataset.labels for dataset in datasets if dataset.labels is not None]
    targets = (np.concatenate(values) if values else None for values in (scores, labels))
    return Examples(list(text_ids), np.concatenate(rows), *targets)
