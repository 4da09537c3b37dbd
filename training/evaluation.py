"""Similarity, retrieval and classification metrics for an encoder. Higher is better for every metric.

task = tasks.read_task("data/stsb")
task.score(grt.load())  # {"spearman": ...}
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
from scipy.stats import spearmanr

_RANK_CUTOFF = 10
_DOCUMENT_CHUNK_SIZE = 16384
_QUERY_CHUNK_SIZE = 1024

type Scores = Mapping[str, Mapping[str, float]]  # by task, then by metric


def _encode_normalized(model: Any, texts: Sequence[str], method: str = "encode") -> np.ndarray:
    """Encode with a `SentenceTransformer` or a `grt.Encoder`. `method` selects the query or document prompt."""
    vectors = np.asarray(getattr(model, method, model.encode)(list(texts)), np.float32)
    if not np.isfinite(vectors).all():
        raise FloatingPointError("The model returned vectors that are not finite")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _iter_cosines(queries: np.ndarray, documents: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(queries), _QUERY_CHUNK_SIZE):
        yield queries[start : start + _QUERY_CHUNK_SIZE] @ documents.T


def _find_nearest(queries: np.ndarray, documents: Iterable[np.ndarray], count: int) -> np.ndarray:
    """Return the indices of each query's `count` nearest documents, best first. `documents` yields chunks of rows."""
    best_cosines = np.empty((len(queries), 0), np.float32)
    best_indices = np.empty((len(queries), 0), np.intp)
    start = 0
    for chunk in documents:
        indices = []
        cosines = []
        top_count = min(count, len(chunk))
        for chunk_cosines in _iter_cosines(queries, chunk):
            top_indices = np.argpartition(-chunk_cosines, top_count - 1)[:, :top_count]
            indices.append(top_indices + start)
            cosines.append(np.take_along_axis(chunk_cosines, top_indices, 1))
        best_cosines = np.hstack([best_cosines, np.vstack(cosines)])
        best_indices = np.hstack([best_indices, np.vstack(indices)])
        order = np.lexsort((best_indices, -best_cosines))[:, :count]
        best_cosines = np.take_along_axis(best_cosines, order, 1)
        best_indices = np.take_along_axis(best_indices, order, 1)
        start += len(chunk)
    return best_indices


def compute_ndcg(ranking: Sequence[int], gains: Mapping[int, float]) -> float:
    """Compute nDCG@10 as trec_eval does: each document contributes its judged relevance divided by log2(rank + 1)."""

    def compute_dcg(values: Sequence[float]) -> float:
        return sum(value / np.log2(rank + 2) for rank, value in enumerate(values[:_RANK_CUTOFF]))

    return float(compute_dcg([gains.get(index, 0) for index in ranking]) / compute_dcg(sorted(gains.values())[::-1]))


@dataclass
class Similarity:
    first: Sequence[str]
    second: Sequence[str]
    scores: Sequence[float]
    kind: ClassVar = "pairs"
    main_metric: ClassVar = "spearman"

    def score(self, model: Any) -> dict[str, float]:
        first, second = np.split(_encode_normalized(model, [*self.first, *self.second]), 2)
        cosines = (first * second).sum(1)
        if not (np.ptp(cosines) and np.ptp(self.scores)):
            return {"spearman": 0.0}
        return {"spearman": float(spearmanr(cosines, self.scores).statistic)}


@dataclass
class Retrieval:
    queries: Sequence[str]
    documents: Sequence[str]
    gains: Sequence[Mapping[int, float]]  # for each query, the relevance by document index
    kind: ClassVar = "retrieval"
    main_metric: ClassVar = "ndcg@10"

    def score(self, model: Any) -> dict[str, float]:
        queries = _encode_normalized(model, self.queries, "encode_query")
        chunks = batched(self.documents, _DOCUMENT_CHUNK_SIZE, strict=False)
        rankings = _find_nearest(
            queries, (_encode_normalized(model, chunk, "encode_document") for chunk in chunks), _RANK_CUTOFF + 1
        )
        scores = [
            # Some corpora contain the queries themselves. Exclude such a match unless it is judged.
            compute_ndcg([index for index in ranking if index in gains or self.documents[index] != query], gains)
            for query, ranking, gains in zip(self.queries, rankings.tolist(), self.gains, strict=True)
        ]
        return {"ndcg@10": float(np.mean(scores))}


@dataclass
class Classification:
    train_texts: Sequence[str]
    train_labels: Sequence[str]
    texts: Sequence[str]
    labels: Sequence[str]
    with_regression: bool = True
    kind: ClassVar = "classification"
    main_metric: ClassVar = "1nn_accuracy"

    def score(self, model: Any) -> dict[str, float]:
        """Compute the accuracy of logistic regression and of 1-nearest-neighbour on the unit vectors."""
        train_vectors = _encode_normalized(model, self.train_texts)
        test_vectors = _encode_normalized(model, self.texts)
        train_labels = np.array(self.train_labels)
        labels = np.array(self.labels)
        scores = {}
        if self.with_regression:
            from sklearn.linear_model import LogisticRegression

            scores["accuracy"] = float(
                LogisticRegression(max_iter=1000).fit(train_vectors, train_labels).score(test_vectors, labels)
            )
        neighbours = np.concatenate([cosines.argmax(1) for cosines in _iter_cosines(test_vectors, train_vectors)])
        return scores | {"1nn_accuracy": float(np.mean(train_labels[neighbours] == labels))}


Task = Similarity | Retrieval | Classification


def score_tasks(model: Any, tasks: Mapping[str, Task]) -> dict[str, float]:
    """Return all scores in one flat mapping, such as {"stsb spearman": ...}."""
    return {f"{name} {metric}": value for name, task in tasks.items() for metric, value in task.score(model).items()}


def compute_relative_scores(tasks: Mapping[str, Task], scores: Scores, reference: Scores) -> dict[str, float]:
    """Divide a model's summed main metrics by the reference's, for each kind of task. "overall" is their mean."""
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for name, task in tasks.items():
        totals[task.kind] += scores[name][task.main_metric], reference[name][task.main_metric]
    by_kind = {}
    for kind in filter(totals.__contains__, (Retrieval.kind, Classification.kind, Similarity.kind)):
        total, reference_total = totals[kind]
        if reference_total <= 0:
            raise ValueError(
                f"The reference model scores {reference_total:.4f} on {kind}, but a relative score needs a positive one"
            )
        by_kind[kind] = float(total / reference_total)
    return by_kind | {"overall": fmean(by_kind.values())}
