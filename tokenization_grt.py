"""Texts to padded ids: the result of a transformers tokenizer, in less time and without modifying the tokenizer."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from .shared_grt import tokenize_texts

_NON_PLAIN_CHARACTER = re.compile(r"[^\t\n\r -~]")
# On lowercase text without such characters, BERT's normalizer and pre-tokenizer produce exactly these words.
_WORD = re.compile(r"[a-z0-9]+|\S")


def copy_backend(tokenizer: Any) -> Tokenizer:
    """Create a backend tokenizer for one call. It shares the vocabulary, so this takes microseconds.

    Padding and truncation are state of the shared backend, which any thread that calls `tokenizer` modifies.
    """
    shared = tokenizer.backend_tokenizer
    backend = Tokenizer(shared.model)
    backend.normalizer = shared.normalizer
    backend.pre_tokenizer = shared.pre_tokenizer
    backend.post_processor = shared.post_processor
    backend.encode_special_tokens = tokenizer.split_special_tokens
    backend.add_tokens([token for _, token in sorted(shared.get_added_tokens_decoder().items())])
    return backend


def _supports_word_lookup(backend: Any) -> bool:
    """Return whether words are split as by `_WORD`, and a word in the vocabulary is always one token."""
    model = backend.model
    normalizer = backend.normalizer
    return (
        isinstance(model, models.BPE)
        and model.ignore_merges
        and not model.dropout
        and isinstance(normalizer, normalizers.BertNormalizer)
        and normalizer.lowercase
        and isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
    )


def _tokenize_batch(backend: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Return the ids without special tokens. Plain ASCII skips the backend's pipeline, which is mostly overhead."""
    added_tokens = [token.content.lower() for token in backend.get_added_tokens_decoder().values()]
    is_supported = _supports_word_lookup(backend) and not _NON_PLAIN_CHARACTER.search("".join(added_tokens))
    model = backend.model
    rows: list[Any] = [None] * len(texts)
    if is_supported:
        # Whitespace inside an added token can match other whitespace, so search only for its first word.
        markers = [token.split()[0] if token.strip() else "" for token in added_tokens]
        for index, text in enumerate(texts):
            if _NON_PLAIN_CHARACTER.search(text) or any(map((lowercase := text.lower()).__contains__, markers)):
                continue
            words = _WORD.findall(lowercase)
            ids: list[Any] = [*map(model.token_to_id, words)]
            if None in ids:
                pieces = (
                    [t.id for t in model.tokenize(w)] if i is None else (i,) for w, i in zip(words, ids, strict=True)
                )
                ids = [*chain.from_iterable(pieces)]
            rows[index] = ids
    if remaining := [index for index, row in enumerate(rows) if row is None]:
        encodings = backend.encode_batch_fast([texts[index] for index in remaining], add_special_tokens=False)
        for index, encoding in zip(remaining, encodings, strict=True):
            rows[index] = encoding.ids
    return rows


def tokenize_and_truncate(tokenizer: Any, texts: Sequence[str], prompt: str = "") -> list[list[int]]:
    backend = copy_backend(tokenizer)
    max_length = tokenizer.model_max_length
    truncate_left = tokenizer.truncation_side == "left"
    options: dict[str, Any] = {"prompt": prompt, "truncate_left": truncate_left, "characters_per_token": 12}
    if not backend.num_special_tokens_to_add(False):
        retained = slice(-max_length, None) if truncate_left else slice(max_length)
        return [
            row[retained] for row in tokenize_texts(partial(_tokenize_batch, backend), texts, max_length, **options)
        ]
    encodings = tokenize_texts(
        partial(backend.encode_batch_fast, add_special_tokens=False), texts, max_length, **options
    )
    backend.enable_truncation(max_length, direction=tokenizer.truncation_side)
    return [backend.post_process(encoding).ids for encoding in encodings]


def pad_rows(tokenizer: Any, rows: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded ids and the attention mask, with at least one column."""
    if len(rows) == 1 and rows[0]:
        return np.array(rows, np.int64), np.ones((1, len(rows[0])), np.int64)
    lengths = np.array([*map(len, rows)])
    indices = np.arange(lengths.max(initial=1))
    mask = (indices if tokenizer.padding_side == "right" else indices[::-1]) < lengths[:, None]
    ids = np.full(mask.shape, tokenizer.pad_token_id or 0, np.int64)
    ids[mask] = np.fromiter(chain.from_iterable(rows), np.int64)
    return ids, mask.astype(np.int64)
