"""Token offsets for /tokenize. tokenizers 1.0 reports none, so decoded tokens are aligned with the source text."""

import unicodedata
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import accumulate, filterfalse
from typing import TypedDict

from ..corpus.encoders import TextEncoder
from ..shared_grt import replace_surrogates

_REPLACEMENT_CHARACTER = "\ufffd"
_IGNORABLE_CATEGORIES = ("Z", "Cc", "Cf", "Co", "Mn")  # separators, control and private characters, accents
_MAX_TOKENS_PER_CHARACTER = 4  # a byte-level tokenizer can emit one token for each UTF-8 byte
_SEARCH_WINDOW = 256  # in characters: how far the next token may be from the previous one
_BYTE_CONTINUATION_MARKER = ["<0x23>", "<0x23>"]  # byte fallback also emits the "##" before a character inside a word

type _Decoder = Callable[[tuple[int, ...]], str]


class Token(TypedDict):
    """`start` and `stop` are UTF-8 byte offsets. They are null for tokens that the post-processor adds."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


def _is_ignorable(character: str) -> bool:
    return character == _REPLACEMENT_CHARACTER or unicodedata.category(character).startswith(_IGNORABLE_CATEGORIES)


@lru_cache(maxsize=65_536)
def _fold_character(character: str) -> str:
    """Remove what a normalizer may change: case, compatibility forms, accents, whitespace and control characters."""
    if _is_ignorable(character):
        return ""
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    return "".join(filterfalse(_is_ignorable, decomposed)) or character  # a spacing accent has no other part


def _iter_groups(tokens: list[tuple[int, str]], decode: _Decoder) -> Iterator[tuple[int, str]]:
    """Yield the size and folded text of each shortest run of tokens that decodes to whole characters."""
    ids = tuple(token_id for token_id, _ in tokens)
    start = 0
    while start < len(ids):
        has_marker = [entry for _, entry in tokens[start : start + 2]] == _BYTE_CONTINUATION_MARKER
        first = start + 2 * has_marker
        runs = (ids[first : first + size] for size in range(1, _MAX_TOKENS_PER_CHARACTER + 1))
        run = next((run for run in runs if _REPLACEMENT_CHARACTER not in decode(run)), ids[first : first + 1])
        yield first + len(run) - start, "".join(map(_fold_character, decode(run)))
        start = first + len(run)


def _align_tokens(text: str, tokens: list[tuple[int, str]], decode: _Decoder) -> list[tuple[int, int]]:
    """Return each token's character span in `text`. An unknown token spans the gap between its neighbours."""
    folded_characters = list(map(_fold_character, text))
    folded_text = "".join(folded_characters)
    source_indices = [index for index, folded in enumerate(folded_characters) for _ in folded] + [len(text)]
    folded_spans: list[tuple[int, int]] = []
    cursor = unmatched_count = 0
    for size, piece in _iter_groups(tokens, decode):
        if not folded_text.startswith(piece, cursor):
            piece = piece.removeprefix("##")  # WordPiece's continuation marker
        window = _SEARCH_WINDOW if unmatched_count else 0
        start = folded_text.find(piece, cursor + bool(unmatched_count), cursor + window + len(piece))
        if start < 0:
            unmatched_count += size
            continue
        folded_spans += [(cursor, start)] * unmatched_count + [(start, start + len(piece))] * size
        cursor = start + len(piece)
        unmatched_count = 0
    folded_spans += [(cursor, len(folded_text))] * unmatched_count
    return [
        (source_indices[start], source_indices[end - 1] + 1 if end > start else source_indices[start])
        for start, end in folded_spans
    ]


def describe_tokens(encoder: TextEncoder, text: str, add_special_tokens: bool) -> list[Token]:
    """Tokenize `text`, and return each token with the part of `text` that it covers."""
    text = replace_surrogates(text)
    tokens = encoder.list_tokens(text, add_special_tokens=add_special_tokens)
    decode = cache(lambda ids: encoder.decode_ids(list(ids), skip_special_tokens=False))
    spans = iter(
        _align_tokens(text, [(token_id, entry) for token_id, entry, is_special in tokens if not is_special], decode)
    )
    byte_offsets = [0, *accumulate(len(character.encode()) for character in text)]
    result = []
    for token_id, vocabulary_entry, is_special in tokens:
        if is_special:
            result.append(Token(id=token_id, text=vocabulary_entry, special=True, start=None, stop=None))
        else:
            start, end = next(spans)
            result.append(
                Token(
                    id=token_id, text=text[start:end], special=False, start=byte_offsets[start], stop=byte_offsets[end]
                )
            )
    return result
