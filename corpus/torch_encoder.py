"""An adapter that gives a `SentenceTransformer` the methods of `grt.Encoder`. Importing it does not import torch."""

import sys
from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..engine.inputs import check_truncate_dim, convert_to_texts, convert_to_vectors, is_left_truncation, select_prompt
from ..engine.tokenizer import TextTokenizer
from ..shared_grt import replace_surrogates, tokenize_texts

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

BATCH_SIZE = 64


class TorchEncoder:
    """Implements `TextEncoder` with the `SentenceTransformer` `model`."""

    def __init__(self, model: SentenceTransformer, batch_size: int = BATCH_SIZE) -> None:
        self.model = model
        self.batch_size = batch_size

    @cached_property
    def dimension(self) -> int:
        return self.model.get_embedding_dimension() or len(self.model.encode("a", show_progress_bar=False))

    @cached_property
    def max_seq_length(self) -> int:
        limit = self.model.max_seq_length
        return limit if isinstance(limit, int) else sys.maxsize  # a static embedding has no limit

    @cached_property
    def fingerprint(self) -> str:
        from ..checkpoints.fingerprint import compute_fingerprint

        return compute_fingerprint(self.model)

    @property
    def prompts(self) -> dict[str, str]:
        return {name: text or "" for name, text in self.model.prompts.items()}

    @property
    def pooling_mode(self) -> str:
        mode = next((module.pooling_mode for module in self.model if hasattr(module, "pooling_mode")), "unknown")
        return mode if isinstance(mode, str) else "+".join(mode)

    def get_prompt(self, prompt_name: str | None = None) -> str:
        return select_prompt(self.model.prompts, prompt_name, self.model.default_prompt_name)

    def encode(
        self,
        texts: Any,
        truncate_dim: int | None = None,
        *,
        prompt_name: str | None = None,
        normalize_embeddings: bool = True,
        truncation_side: Literal["left", "right"] | None = None,
    ) -> np.ndarray:
        """Return finite float32 rows, or one vector for a str."""
        check_truncate_dim(truncate_dim, self.dimension)
        model = self._select_model(truncation_side)
        if prompt_name in ("query", "document"):  # these methods also select a route through the model
            encode = getattr(model, f"encode_{prompt_name}")
        else:
            encode = partial(model.encode, prompt_name=prompt_name)
        vectors = encode(
            list(map(replace_surrogates, convert_to_texts(texts))),
            batch_size=self.batch_size,
            truncate_dim=truncate_dim,
            normalize_embeddings=normalize_embeddings,
            show_progress_bar=False,
        )
        if not np.isfinite(vectors).all():
            raise FloatingPointError(self._describe_non_finite_output())
        rows = np.ascontiguousarray(vectors, dtype=np.float32).reshape(-1, truncate_dim or self.dimension)
        return rows[0] if isinstance(texts, str) else rows

    def encode_with_counts(
        self,
        texts: Any,
        truncate_dim: int | None = None,
        *,
        prompt_name: str | None = None,
        truncation_side: Literal["left", "right"] | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        batch = convert_to_texts(texts)
        vectors = self.encode(batch, truncate_dim, prompt_name=prompt_name, truncation_side=truncation_side)
        token_counts = self._count_tokens(batch, prompt_name)
        return (vectors[0], token_counts[0]) if isinstance(texts, str) else (vectors, token_counts)

    def encode_rows(self, texts: list[str], truncate_dim: int | None = None) -> tuple[np.ndarray, int]:
        """Return the vectors and the number of truncated texts. Full-size vectors keep the model's own lengths."""
        vectors = self.encode(texts, truncate_dim, normalize_embeddings=truncate_dim is not None)
        # Counting tokenizes again. A token takes about one byte or more, so short texts cannot be truncated.
        max_short_size = self.max_seq_length // 2 - len(self.get_prompt().encode())
        token_counts = self._count_tokens([text for text in texts if len(text.encode()) > max_short_size])
        return vectors, int(np.count_nonzero(token_counts > self.max_seq_length))

    def similarity(self, a: Any, b: Any) -> np.ndarray:
        """Return the model's similarity matrix between `a` and `b`, each of which is texts or vectors."""
        encode = partial(self.encode, normalize_embeddings=False)
        return self.model.similarity(convert_to_vectors(a, "a", encode), convert_to_vectors(b, "b", encode)).numpy()

    def list_tokens(self, text: str, *, add_special_tokens: bool = True) -> list[tuple[int, str, bool]]:
        return self._text_tokenizer.list_tokens(text, add_special_tokens and not self._is_static_embedding)

    def decode_ids(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self._text_tokenizer.decode_ids(ids, skip_special_tokens)

    def _count_tokens(self, texts: list[str], prompt_name: str | None = None) -> np.ndarray:
        """Return each text's token count with its prompt, before truncation."""
        if not texts:
            return np.zeros(0, np.int64)
        rows = tokenize_texts(self._tokenize_batch, texts, self.max_seq_length, prompt=self.get_prompt(prompt_name))
        return np.array(list(map(len, rows)), np.int64)

    def _tokenize_batch(self, texts: list[str]) -> list[list[int]]:
        if self._is_static_embedding:
            return [encoding.ids for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False)]
        return self._tokenizer(texts, verbose=False)["input_ids"]

    @property
    def _is_static_embedding(self) -> bool:
        """A `StaticEmbedding` has a plain `tokenizers.Tokenizer`, and adds no special tokens."""
        return hasattr(self._tokenizer, "encode_batch")

    @cached_property
    def _tokenizer(self) -> Any:
        """A copy, because each call changes a tokenizer's settings, and other threads can be using the model's."""
        return deepcopy(self.model.tokenizer)

    @cached_property
    def _text_tokenizer(self) -> TextTokenizer:
        backend = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer)
        if not hasattr(backend, "to_str"):
            raise ValueError(f"The model's {type(backend).__name__} has no backend from the tokenizers library")
        return TextTokenizer(backend.to_str().encode())

    def _select_model(self, truncation_side: str | None) -> SentenceTransformer:
        if truncation_side is None:
            return self.model
        is_left = is_left_truncation(truncation_side)
        if self._is_static_embedding or is_left == (self._tokenizer.truncation_side == "left"):
            return self.model
        return self._opposite_side_model

    @cached_property
    def _opposite_side_model(self) -> SentenceTransformer:
        """A copy of the model that shares its weights, and truncates on the other side."""
        model = deepcopy(self.model, {id(tensor): tensor for tensor in self.model.state_dict(keep_vars=True).values()})
        model.tokenizer.truncation_side = "right" if model.tokenizer.truncation_side == "left" else "left"
        return model

    def _describe_non_finite_output(self) -> str:
        for name, tensor in self.model.state_dict().items():
            if not tensor.isfinite().all():
                return f"The model's weight {name} contains NaN or infinity"
        return "The model's weights overflow: a vector contains NaN or infinity"
