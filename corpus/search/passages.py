"""Splitting documents and long rows into passages, and grouping passages into the blocks that are stored."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, batched
from typing import Any, NamedTuple

from ...files.texts import iter_chunks
from ..documents.model import Section
from .encoded_data import strip_encoded_data

PASSAGE_CHARACTERS = 1000
WHOLE_ROW_CHARACTERS = 2000  # about the 512 tokens that a model reads
BLOCK_PASSAGES = 256
CHUNK_CHARACTERS = 16_384  # a text is split one chunk at a time, so memory does not grow with its size


class Passage(NamedTuple):
    line: int  # counted in `unit`, from 1
    end_line: int
    text: str
    unit: str = "line"
    metadata: str = ""  # JSON of the fields of `Match` that describe a row; only on the row's first passage
    file_name: str = ""  # without its suffix; only on a document's first passage


class Block(NamedTuple):
    """Consecutive passages of one file. A row never spans two blocks."""

    passages: list[Passage]
    holds_rows: bool

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(json.dumps(self).encode()).digest()[:16]


def split_text(text: str, max_length: int, is_markdown: bool = False) -> list[tuple[int, str]]:
    """Return each passage's offset and text. Splits fall at headings, paragraphs, lines, sentences or words."""
    from semantic_text_splitter import MarkdownSplitter, TextSplitter  # a search of unchanged files needs neither

    return (MarkdownSplitter if is_markdown else TextSplitter)(max_length).chunk_indices(text)


def split_stream(chunks: Iterable[str], is_markdown: bool = False) -> Iterator[Passage]:
    """Split the concatenation of `chunks` into passages with line numbers."""
    line = 1
    text = ""
    iterator = iter(chunks)
    chunk = next(iterator, None)
    while chunk is not None:
        text += chunk
        chunk = next(iterator, None)
        if chunk is not None and len(text) + len(chunk) <= CHUNK_CHARACTERS:
            continue
        pieces = split_text(text, PASSAGE_CHARACTERS, is_markdown)
        # The last passage may continue in the next chunk, so it is split again with that chunk.
        may_continue = chunk is not None and pieces and len(text) - pieces[-1][0] <= 2 * PASSAGE_CHARACTERS
        carry_offset = pieces.pop()[0] if may_continue else len(text)
        counted_offset = 0
        for offset, piece in pieces:
            line += text.count("\n", counted_offset, offset)
            counted_offset = offset
            if piece.strip():
                yield Passage(line, line + piece.rstrip("\n").count("\n"), piece)
        line += text.count("\n", counted_offset, carry_offset)
        text = text[carry_offset:]


def _split_string(text: str) -> Iterator[Passage]:
    return split_stream(text[start : start + CHUNK_CHARACTERS] for start in range(0, len(text), CHUNK_CHARACTERS))


def split_each_section(sections: list[Section], unit: str) -> Iterator[Passage]:
    """Split pages, slides or cells. No passage spans two of them."""
    for section in sections:
        for passage in _split_string(section.text):
            yield Passage(section.number, section.number, passage.text, unit)


def split_joined_sections(sections: list[Section], unit: str) -> Iterator[Passage]:
    """Split paragraphs. A passage may span several, and has the numbers of its first and last."""
    first_lines = list(accumulate((section.text.count("\n") + 2 for section in sections), initial=1))
    for passage in _split_string("\n\n".join(section.text for section in sections)):
        first, last = (sections[bisect_right(first_lines, line) - 1] for line in (passage.line, passage.end_line))
        yield Passage(first.number, last.number, passage.text, unit)


def group_passages(passages: Iterable[Passage]) -> Iterator[Block]:
    return (Block(list(batch), holds_rows=False) for batch in batched(passages, BLOCK_PASSAGES, strict=False))


def group_rows(rows: Iterable[tuple[int, str, dict[str, Any]]], unit: str) -> Iterator[Block]:
    """Convert rows, each a number, a text and its metadata, to blocks. Empty rows are omitted."""
    row_passages = filter(None, (_split_row(*row, unit) for row in rows))
    for chunk in iter_chunks(row_passages, BLOCK_PASSAGES, BLOCK_PASSAGES, len):
        yield Block([passage for row in chunk for passage in row], holds_rows=True)


def _split_row(number: int, text: str, metadata: dict[str, object], unit: str) -> list[Passage]:
    text = strip_encoded_data(text)
    if not text.strip():
        return []
    first, *rest = [text] if len(text) <= WHOLE_ROW_CHARACTERS else [passage.text for passage in _split_string(text)]
    first_passage = Passage(number, number, first, unit, json.dumps(metadata) if metadata else "")
    return [first_passage, *(Passage(number, number, piece, unit) for piece in rest)]
