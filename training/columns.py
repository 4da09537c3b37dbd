"""Inference of a table's text, score and label columns. An ambiguous table is an error."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ..files.header import normalize_column_name
from ..files.parameters import format_parameter
from ..files.tables import Table
from ..files.texts import TEXT_COLUMNS

# These names imply that the two texts match.
_ANCHOR_NAMES = ("anchor", "query", "question")
_POSITIVE_NAMES = ("positive", "answer", "passage", "document", "response")
# These names do not imply a match.
_FIRST_TEXT_NAMES = ("sentence1", "text1", "question1", "sentence_a")
_SECOND_TEXT_NAMES = ("sentence2", "text2", "question2", "sentence_b")
_SCORE_NAMES = ("score", "similarity", "similarity_score", "label")
_BOOLEAN_VALUE_SETS = ({"0", "1"}, {"false", "true"}, {"no", "yes"})
_SINGLE_TEXT_NAMES = [*TEXT_COLUMNS, "utterance", "message", "review", "comment", "tweet", "description"]
_SINGLE_TEXT_NAMES += ["query", "question", "prompt", "input", "title", "headline", "subject"]
_LABEL_NAMES = ["label", "category", "intent", "class", "labels", "label_text", "label_name", "label_id", "class_name"]
_LABEL_NAMES += ["class_id", "topic", "sentiment", "emotion", "tag"]
_RECOGNIZED_NAMES = (
    *_ANCHOR_NAMES,
    *_POSITIVE_NAMES,
    *_FIRST_TEXT_NAMES,
    *_SECOND_TEXT_NAMES,
    *_SCORE_NAMES,
    "negative",
    *_SINGLE_TEXT_NAMES,
    *_LABEL_NAMES,
)
_MAX_LABEL_WORDS = 3


class Columns(NamedTuple):
    """Column names. In a user's request, omitted columns are inferred."""

    texts: Sequence[str] = ()
    score: str | None = None
    label: str | None = None

    @property
    def explicit(self) -> list[str]:
        return [*self.texts, *filter(None, [self.score, self.label])]

    @property
    def expected(self) -> list[str]:
        return [*self.explicit, *_RECOGNIZED_NAMES]


def find_columns(table: Table, requested: Columns) -> Columns:
    """Resolve the table's columns: one text and a label, two texts and a score, or two texts and any negatives."""
    if requested.label and (requested.score or len(requested.texts) > 1):
        raise ValueError("Labelled texts have one text column and one label column, and no scores")
    return _find_labelled_columns(table, requested) or _find_pair_columns(table, requested)


def _find_labelled_columns(table: Table, requested: Columns) -> Columns | None:
    if requested.score or len(requested.texts) > 2:
        return None
    texts = [table.get_column(name) for name in requested.texts]
    if len(texts) == 2:
        labels = [name for name in texts if _has_name(name, _LABEL_NAMES)]
        return Columns([name for name in texts if name != labels[0]], label=labels[0]) if len(labels) == 1 else None
    if (
        not requested.explicit
        and table.find_column(*_ANCHOR_NAMES, *_FIRST_TEXT_NAMES)
        and table.find_column(*_POSITIVE_NAMES, *_SECOND_TEXT_NAMES)
    ):
        return None
    label = (
        table.get_column(requested.label) if requested.label else _find_first_column(table, _LABEL_NAMES, exclude=texts)
    )
    text = texts[0] if texts else _find_first_column(table, _SINGLE_TEXT_NAMES, exclude=[label])
    other_columns = [
        name for name in table.columns if name not in (text, label) and normalize_column_name(name) not in ("", "id")
    ]
    if label is None and len(other_columns) == (1 if text else 2):
        classes = [name for name in other_columns if _is_categorical(table, name)]
        label = classes[0] if len(classes) == 1 else None
    other_columns = [name for name in other_columns if name != label]
    text = text or (other_columns[0] if len(other_columns) == 1 else None)
    if text is None or label is None:
        if requested.explicit:
            parameter = format_parameter("label_column" if text else "columns")
            raise ValueError(
                f"{table.path} has {table.format_columns()}: name the {'labels' if text else 'texts'} with {parameter}"
            )
        return None
    for other in () if requested.explicit else other_columns:
        if other != text and (
            _has_name(other, (*_ANCHOR_NAMES, *_FIRST_TEXT_NAMES, *_SECOND_TEXT_NAMES, "text_pair", "text_b"))
        ):
            raise ValueError(
                f"{table.path}: {label!r} may score pairs or label single texts. Pass "
                f"{_format_parameters(columns=[other, text], score_column=label)}, "
                f"or {_format_parameters(columns=[text], label_column=label)}"
            )
    return Columns([text], label=label)


def _format_parameters(**values: object) -> str:
    return " ".join(format_parameter(name, value) for name, value in values.items())


def _has_name(column: str, names: Sequence[str]) -> bool:
    return normalize_column_name(column) in map(normalize_column_name, names)


def _find_first_column(table: Table, names: Sequence[str], exclude: Sequence[str | None]) -> str | None:
    return next((column for column in map(table.find_column, names) if column and column not in exclude), None)


def _is_categorical(table: Table, column: str) -> bool:
    """Check that the name implies neither text nor score, and that the values are short and repeated."""
    if _has_name(
        column,
        (*_ANCHOR_NAMES, *_POSITIVE_NAMES, *_FIRST_TEXT_NAMES, *_SECOND_TEXT_NAMES, *_SCORE_NAMES, *_SINGLE_TEXT_NAMES),
    ):
        return False
    values = set()
    row_count = 0
    for row in table.iter_lists(column):
        if any(len(value.split()) > _MAX_LABEL_WORDS for value in row.cells[0]):
            return False
        values.update(row.cells[0])
        row_count += 1
    return 0 < 2 * len(values) <= row_count


def _find_pair_columns(table: Table, requested: Columns) -> Columns:
    if requested.texts:
        if len(requested.texts) < 2 or (requested.score and len(requested.texts) > 2):
            raise ValueError("Name two text columns and any negatives, or two text columns and a score")
        texts = [table.get_column(name) for name in requested.texts]
        if not requested.score and len(texts) == 2 and _is_categorical(table, texts[1]):
            raise ValueError(
                f"{table.path}: {texts[1]!r} has a few short, repeated values. If they are classes, pass "
                f"{_format_parameters(columns=texts[:1], label_column=texts[1])}; "
                "if they are texts, rename the column to 'positive'"
            )
        return Columns(texts, table.get_column(requested.score) if requested.score else None)
    first = table.find_column(*_ANCHOR_NAMES, *_FIRST_TEXT_NAMES)
    second = table.find_column(*_POSITIVE_NAMES, *_SECOND_TEXT_NAMES)
    if first is None or second is None:
        missing = ("anchor", "query", "sentence1") if first is None else ("positive", "answer", "sentence2")
        raise ValueError(
            f"{table.path} has no column {' or '.join(map(repr, missing))}: it has {table.format_columns()}. "
            f"Name a pair's texts with {format_parameter('columns', ['A', 'B'])}, "
            f"or labelled texts with {_format_parameters(columns=['A'], label_column='B')}"
        )
    negatives = [name for name in table.columns if re.fullmatch(r"(hard)?negative\d*", normalize_column_name(name))]
    if negatives and not requested.score:
        return Columns([first, second, *negatives])
    score = table.get_column(requested.score) if requested.score else table.find_column(*_SCORE_NAMES)
    if score is None and second != table.find_column(*_POSITIVE_NAMES) and len(table.columns) > 2:
        raise ValueError(
            f"{table.path} has no column 'score': it has {table.format_columns()}. "
            f"Name it with {format_parameter('score_column')}, "
            f"or pass {format_parameter('columns', [first, second])} if every pair is a match"
        )
    if score is None:
        _reject_unused_boolean_columns(table, first, second)
    return Columns([first, second], score)


def _reject_unused_boolean_columns(table: Table, first: str, second: str) -> None:
    """Reject an unused boolean column: it may mark non-matching pairs, which must not be trained as matches."""
    for name in (name for name in table.columns if name not in (first, second)):
        values: set[str] = set()
        with suppress(ValueError):  # a column of objects
            for row in table.iter_lists(name):
                values.update(value.casefold() for value in row.cells[0])
                if len(values) > 2:
                    break
        if values in _BOOLEAN_VALUE_SETS:
            raise ValueError(
                f"{table.path}: {name!r} contains only {' and '.join(sorted(values))}. If it marks the matching "
                f"pairs, pass {format_parameter('score_column', name)}; "
                f"if all pairs match, pass {format_parameter('columns', [first, second])}"
            )
