"""Reading evaluation tasks. A source's files and columns determine the task's kind."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..files.tables import Table, open_table
from .columns import Columns
from .evaluation import Classification, Retrieval, Similarity, Task
from .examples import Examples, parse_score, read_examples
from .sources import HubTable, Source, find_file_by_stem

_ID_COLUMNS = ("_id", "id")
_JUDGEMENT_COLUMNS = ("query-id", "corpus-id", "score")


def read_task(
    name: str | Path, split: str = "test", columns: Columns | None = None, reference: Examples | None = None
) -> Task:
    """Read a task. `split` applies to a directory or Hub data set whose name does not end in `@SPLIT`.

    Labelled texts are classified against the source's `train` split, or against `reference` if the source is a file.
    """
    source = Source.parse(name)
    columns = columns or Columns()
    path_or_id = source.path_or_id
    if isinstance(path_or_id, Path) and (path_or_id / "qrels").is_dir():
        judgements = open_table(find_file_by_stem(path_or_id / "qrels", source.split or split), _JUDGEMENT_COLUMNS)
        corpus, queries = (
            open_table(find_file_by_stem(path_or_id, stem), [*_ID_COLUMNS, "text"]) for stem in ("corpus", "queries")
        )
        return _read_retrieval_task(judgements, corpus, queries)

    table = source.open(split, columns.expected)
    if isinstance(path_or_id, str) and table.find_column("query-id"):  # MTEB's layout on the Hub
        return _read_retrieval_task(
            table, HubTable(path_or_id, "corpus", "corpus"), HubTable(path_or_id, "queries", "queries")
        )
    examples = _read_task_examples(table, columns)
    if examples.labels is None:
        return create_task(examples)
    train_table = source._replace(split="train").open("train", columns.expected)
    if train_table.path != table.path:
        reference = _read_task_examples(train_table, columns)
    if reference is None or reference.labels is None:
        raise ValueError(f"{table.path} has labelled texts: pass a directory that contains train.* and another split")
    if len(set(reference.labels)) < 2:
        raise ValueError(f"{train_table.path} has only one label")
    if set(reference.labels).isdisjoint(examples.labels):
        raise ValueError(
            f"{table.path} has labels such as {examples.labels[0]!r}, but the training texts have only other labels, "
            f"such as {reference.labels[0]!r}"
        )
    return create_task(examples, reference)


def _read_task_examples(table: Table, columns: Columns) -> Examples:
    """Read a table with `columns`, or with the default names if `columns` matches only the command's other sources."""
    names = columns.texts or ([columns.label] if columns.label else [])
    if names and not any(map(table.find_column, names)):
        with suppress(ValueError):
            return read_examples(table, Columns())
    return read_examples(table, columns)


def read_tasks(
    names: Sequence[str | Path], split: str, columns: Columns | None = None, reference: Examples | None = None
) -> dict[str, Task]:
    """Read tasks, keyed by their labels, or by their full names where labels collide."""
    labels = [Source.parse(name).label for name in names]
    return {
        label if labels.count(label) == 1 else str(name): read_task(name, split, columns, reference)
        for name, label in zip(names, labels, strict=True)
    }


def create_task(examples: Examples, reference: Examples | None = None) -> Task:
    """Create a similarity task from scored pairs, a classification task from labelled texts, or a retrieval task."""
    if examples.labels is not None:
        assert reference is not None and reference.labels is not None
        return Classification(
            reference.get_texts(0), reference.labels.tolist(), examples.get_texts(0), examples.labels.tolist()
        )
    if examples.scores is not None:
        return Similarity(examples.get_texts(0), examples.get_texts(1), examples.scores.tolist())
    candidates = np.unique(examples.rows[:, 1:])
    gains: dict[str, dict[int, float]] = defaultdict(dict)
    for anchor, positive in zip(examples.get_texts(0), candidates.searchsorted(examples.rows[:, 1]), strict=True):
        gains[anchor][int(positive)] = 1.0
    return Retrieval(list(gains), [examples.texts[text_id] for text_id in candidates], list(gains.values()))


def _read_texts_by_id(table: Table) -> dict[str, str]:
    texts: dict[str, str] = {}
    for row in table.iter_rows(
        table.get_column(*_ID_COLUMNS), *filter(None, [table.find_column("title")]), table.get_column("text")
    ):
        key, *parts = row.cells
        if key in texts:
            raise ValueError(f"{table.format_location(row)}: the id {key!r} is used twice")
        texts[key] = " ".join(parts).strip()
    if not texts:
        raise ValueError(f"{table.path} has no rows")
    return texts


def _read_retrieval_task(judgements: Table, corpus: Table, queries: Table) -> Retrieval:
    documents = _read_texts_by_id(corpus)
    query_texts = _read_texts_by_id(queries)
    document_indices = {key: index for index, key in enumerate(documents)}
    gains: dict[str, dict[int, float]] = defaultdict(dict)
    for row in judgements.iter_rows(*_JUDGEMENT_COLUMNS):
        query, document, score = row.cells
        if query not in query_texts:
            raise ValueError(f"{judgements.format_location(row)}: the query {query!r} is not in {queries.path}")
        if (gain := parse_score(score, judgements, row)) > 0:
            # As in trec_eval, a relevant document that the corpus lacks counts as not retrieved.
            gains[query][document_indices.setdefault(document, len(document_indices))] = gain
    if not any(index < len(documents) for query_gains in gains.values() for index in query_gains):
        raise ValueError(f"{judgements.path} marks no document of {corpus.path} as relevant")
    return Retrieval([query_texts[query] for query in gains], list(documents.values()), list(gains.values()))
