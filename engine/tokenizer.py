"""Conversion of texts to token ids, with tokenizers 1.0 or with the 0.23 that transformers requires."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from ..shared_grt import CHARACTERS_PER_TOKEN, replace_surrogates, tokenize_texts
from .checkpoint import Unsupported

_MAX_CACHED_WORDS = 50_000
_MAX_CACHED_WORD_LENGTH = 32
# The characters for each retained token that are tokenized first, if token counts are not needed. English has about 5.
_SHORT_CHARACTERS_PER_TOKEN = 10
# How BertPreTokenizer splits ASCII text: at whitespace, and around each punctuation character.
_ASCII_PRE_TOKEN = re.compile(r"[A-Za-z0-9]+|\S")


class _WordCache(dict[str, tuple[int, ...]]):
    """Maps space-separated words to their ids. It is for tokenizers 0.23, which is several times slower than 1.0."""

    def __init__(self, tokenizer: Any) -> None:
        self._encode = tokenizer.encode
        self._tokenize_pre_token = tokenizer.model.tokenize
        self._lowercase = tokenizer.normalizer.lowercase
        added_tokens = [re.escape(token.content) for token in tokenizer.get_added_tokens_decoder().values()]
        # The normalizer only lowercases a word without a match, so the slow full pipeline can be skipped.
        pattern = "|".join([r"[^\t\n\r!-~]", *(f"(?i:{token})" for token in added_tokens)])
        self._needs_full_pipeline = re.compile(pattern).search

    def __missing__(self, word: str) -> tuple[int, ...]:
        if self._needs_full_pipeline(word):
            ids = tuple(self._encode(word, add_special_tokens=False).ids)
        else:
            normalized = word.lower() if self._lowercase else word
            pre_tokens = (normalized,) if normalized.isalnum() else _ASCII_PRE_TOKEN.findall(normalized)
            ids = tuple([token.id for pre_token in pre_tokens for token in self._tokenize_pre_token(pre_token)])
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            if len(self) >= _MAX_CACHED_WORDS:
                self.clear()
            self[word] = ids
        return ids

    @staticmethod
    def is_compatible(tokenizer: Any) -> bool:
        """Return whether `tokenizer` tokenizes each space-separated word independently of its neighbors."""
        added_tokens = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        return (
            isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            # A non-ASCII token can contain spaces after normalization, which inserts them around Chinese characters.
            and all(token.isascii() and token.split() == [token] for token in added_tokens)
        )


class TextTokenizer:
    """A thread-safe tokenizer, built from the content of a tokenizer.json."""

    def __init__(self, source: bytes, lower_case: bool = False) -> None:
        self.source = source
        self._word_cache: _WordCache | None = None
        tokenizer: Any = Tokenizer.from_str(_add_lowercase_normalizer(source) if lower_case else source.decode())
        if hasattr(tokenizer, "compile"):
            tokenizer.padding = tokenizer.truncation = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
            if _WordCache.is_compatible(tokenizer):
                self._word_cache = _WordCache(tokenizer)
        self._tokenizer = tokenizer
        # Find the special tokens that the post-processor adds before and after every text.
        text_ids = tokenizer.encode("a", add_special_tokens=False).ids
        all_ids = tokenizer.encode("a").ids
        start = next(index for index in range(len(all_ids) + 1) if all_ids[index : index + len(text_ids)] == text_ids)
        self._prefix_ids = all_ids[:start]
        self._suffix_ids = all_ids[start + len(text_ids) :]

    @property
    def special_token_count(self) -> int:
        return len(self._prefix_ids) + len(self._suffix_ids)

    def tokenize_batch(
        self,
        texts: Sequence[str],
        max_length: int,
        prompt: str = "",
        truncate_left: bool = False,
        count_all: bool = False,
    ) -> tuple[list[list[int]], list[int]]:
        """Return each text's ids, truncated to `max_length` with the special tokens kept, and their original counts.

        A count above `max_length` is a lower bound. With `count_all`, it is exact unless the text is very long.
        """
        rows = tokenize_texts(
            self._encode_texts,
            texts,
            max_length,
            prompt=prompt,
            truncate_left=truncate_left,
            characters_per_token=CHARACTERS_PER_TOKEN if count_all else _SHORT_CHARACTERS_PER_TOKEN,
        )
        token_counts = list(map(len, rows))
        if max(token_counts, default=0) > max_length:
            start = len(self._prefix_ids) if truncate_left else max_length - len(self._suffix_ids)
            for row in rows:
                del row[start : start + max(len(row) - max_length, 0)]
        return rows, token_counts

    def count_prompt_tokens(
        self, prompt: str, max_length: int, truncate_left: bool, special_tokens: Collection[str]
    ) -> int:
        """Return the prompt's length as sentence-transformers defines it: without one trailing special token."""
        (ids,), _ = self.tokenize_batch([prompt], max_length, truncate_left=truncate_left)
        return len(ids) - (bool(ids) and self._tokenizer.id_to_token(ids[-1]) in special_tokens)

    def list_tokens(self, text: str, add_special_tokens: bool = True) -> list[tuple[int, str, bool]]:
        """Return each token's id, its vocabulary string, and whether the post-processor added it."""
        (ids,) = self._encode_texts([replace_surrogates(text)])
        text_indices = range(len(self._prefix_ids), len(ids) - len(self._suffix_ids))
        return [
            (ids[index], self._tokenizer.id_to_token(ids[index]), index not in text_indices)
            for index in (range(len(ids)) if add_special_tokens else text_indices)
        ]

    def decode_ids(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        for token_id in set(ids):
            if not 0 <= token_id < 2**32 or self._tokenizer.id_to_token(token_id) is None:
                raise ValueError(f"Token id {token_id} is not in the vocabulary")
        return self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        if self._word_cache is not None:
            get_ids = self._word_cache.__getitem__
            return [
                [*self._prefix_ids, *chain.from_iterable(map(get_ids, text.split(" "))), *self._suffix_ids]
                for text in texts
            ]
        if hasattr(self._tokenizer, "encode_batch_fast"):  # in 0.23, only a batch call releases the GIL
            return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        return [self._tokenizer.encode(text).ids for text in texts]


def load_tokenizer(directory: Path, lower_case: bool) -> TextTokenizer:
    path = directory / "tokenizer.json"
    if not path.exists():
        raise Unsupported(f"{directory} has no tokenizer.json, and the engine reads no other tokenizer format")
    source = path.read_bytes()
    try:
        return TextTokenizer(source, lower_case)
    except Exception as error:  # tokenizers 0.23 raises a plain Exception
        message = f"{path} is truncated or damaged, or this release of tokenizers cannot read it: {error}"
        raise OSError(message) from error


def _add_lowercase_normalizer(source: bytes) -> str:
    content = json.loads(source)
    steps = [{"type": "Lowercase"}, *filter(None, [content.get("normalizer")])]
    return json.dumps(content | {"normalizer": {"type": "Sequence", "normalizers": steps}})
