"""The teachers of `grt distill`, whose vectors are cached on disk."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from ..checkpoints.fingerprint import compute_fingerprint
from ..checkpoints.loading import load
from ..files.cache import VectorCache, get_cache_directory
from ..files.outputs import StrPath
from .token_store import compute_digest

_CACHE_FORMAT = "v1"
_DEFAULT_MAX_POSITIONS = 512


class TeacherEnsemble:
    """Concatenates the teachers' unit vectors, so that a cosine is the mean of their cosines."""

    def __init__(self, names: Sequence[str], max_length: int, cache: StrPath | None, device: torch.device) -> None:
        self.models = [load(name, device=str(device)) for name in names]
        for model in self.models:
            _extend_max_length(model, max_length)
        self.fingerprints = [compute_fingerprint(model) for model in self.models]
        self.caches = [
            VectorCache(get_cache_directory("targets", cache) / _CACHE_FORMAT / name) for name in self.fingerprints
        ]

    def label_texts(self, texts: list[str]) -> np.ndarray:
        key = compute_digest(texts)
        labels = [
            cache.get(key, partial(_encode_texts, model, texts))
            for model, cache in zip(self.models, self.caches, strict=True)
        ]
        return np.concatenate(labels, axis=1) / np.float32(math.sqrt(len(labels)))


def _encode_texts(teacher: SentenceTransformer, texts: list[str]) -> np.ndarray:
    vectors = teacher.encode(texts, batch_size=64, normalize_embeddings=True, show_progress_bar=False)
    if not np.isfinite(vectors).all():
        raise FloatingPointError("A teacher returned non-finite vectors")
    return vectors.astype(np.float16)


def _extend_max_length(teacher: SentenceTransformer, max_length: int) -> None:
    """Raise the teacher's limit toward `max_length`. Many truncate at 128 or 256 tokens by default."""
    if (config := getattr(teacher.transformers_model, "config", None)) is not None:
        position_count = min(_DEFAULT_MAX_POSITIONS, getattr(config, "max_position_embeddings", _DEFAULT_MAX_POSITIONS))
        special_token_count = teacher.tokenizer.num_special_tokens_to_add()
        teacher.max_seq_length = min(max_length + special_token_count, max(teacher.max_seq_length, position_count))
