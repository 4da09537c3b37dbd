"""Tokenized texts and their target vectors, in flat memory-mapped files."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files.atomic import StrPath, write_json

_COUNT_CHUNK_SIZE = 1 << 22


def compute_digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


class TokenStore:
    """An append-only store. Writing `store.json` commits a shard, so a killed process loses at most one shard."""

    def __init__(self, directory: StrPath) -> None:
        self.directory = Path(directory)
        self._sizes = self._read_sizes() or {"shards": 0, "texts": 0, "tokens": 0}

    def _read_sizes(self) -> dict[str, int] | None:
        """Return the sizes in `store.json`, or None if it is unreadable or a file is truncated."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            sizes = json.loads((self.directory / "store.json").read_bytes())
            byte_counts = {
                "ids": 4 * sizes["tokens"],
                "ends": 8 * sizes["texts"],
                "vectors": 2 * sizes["texts"] * sizes["width"],
            }
            if all((self.directory / f"{name}.bin").stat().st_size >= size for name, size in byte_counts.items()):
                return sizes
        return None

    def __len__(self) -> int:
        return self._sizes["texts"]

    @property
    def shard_count(self) -> int:
        return self._sizes["shards"]

    def append(self, ids: Sequence[Sequence[int]], vectors: np.ndarray | None = None) -> None:
        """Append one shard of texts, with one target vector each or with none. Skip texts that have no token."""
        vectors = np.empty((len(ids), 0)) if vectors is None else vectors
        width = self._sizes["width"] if self.shard_count else vectors.shape[1]
        if vectors.shape != (len(ids), width) or not np.isfinite(vectors).all():
            raise ValueError(f"{len(ids)} texts need as many finite vectors of width {width}, not {vectors.shape}")
        lengths = np.fromiter(map(len, ids), np.int64)
        text_count = len(self)
        token_count = self._sizes["tokens"]
        has_tokens = lengths > 0
        self._write_array("ids", np.fromiter(chain.from_iterable(ids), np.int32), token_count)
        self._write_array("ends", token_count + lengths[has_tokens].cumsum(), text_count)
        self._write_array("vectors", vectors[has_tokens].astype(np.float16), text_count * width)
        totals = {"texts": text_count + int(has_tokens.sum()), "tokens": token_count + int(lengths.sum())}
        self._sizes = {"shards": self.shard_count + 1, "width": width, **totals}
        write_json(self.directory / "store.json", self._sizes, overwrite=True)
        for name in ("ids", "ends", "vectors", "lengths"):
            self.__dict__.pop(name, None)

    def _write_array(self, name: str, values: np.ndarray, offset: int) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / f"{name}.bin").open("ab") as file:
            file.truncate(offset * values.itemsize)
            file.write(values.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def _map_array(self, name: str, dtype: type, *shape: int) -> np.ndarray:
        return np.asarray(np.memmap(self.directory / f"{name}.bin", dtype, "r", shape=shape))

    @cached_property
    def ids(self) -> np.ndarray:
        return self._map_array("ids", np.int32, self._sizes["tokens"])

    @cached_property
    def ends(self) -> np.ndarray:
        return self._map_array("ends", np.int64, len(self))

    @cached_property
    def vectors(self) -> np.ndarray:
        return self._map_array("vectors", np.float16, len(self), self._sizes["width"])

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.ends, prepend=0).astype(np.int32)

    def count_tokens(self, vocab_size: int) -> np.ndarray:
        counts = np.zeros(vocab_size, np.int64)
        for start in range(0, len(self.ids), _COUNT_CHUNK_SIZE):
            counts += np.bincount(self.ids[start : start + _COUNT_CHUNK_SIZE], minlength=vocab_size)
        return counts

    def get_batch(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Return the texts in `rows` as a padded model input."""
        lengths = self.lengths[rows, None]
        positions = np.arange(lengths.max())
        mask = positions < lengths
        ids = self.ids[self.ends[rows, None] - lengths + positions * mask]
        return {"input_ids": torch.from_numpy(ids).long(), "attention_mask": torch.from_numpy(mask)}
