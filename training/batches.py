"""Batch order and validation splits. Both depend only on the seed, so any number of processes sees the same batches."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from .settings import Settings

_LENGTH_BUCKET_BOUNDS = 48 << np.arange(12)  # in tokens


class DistributedBatchSampler:
    """Yields one process's micro-batches for the whole run. Each epoch drops its last, incomplete batch.

    With `lengths`, examples are bucketed by length, so that one paragraph does not pad a batch of short lines.
    """

    def __init__(
        self,
        example_count: int,
        settings: Settings,
        rank: int = 0,
        world_size: int = 1,
        lengths: np.ndarray | None = None,
    ) -> None:
        self.example_count = example_count
        self._settings = settings
        self._rank = rank
        self._world_size = world_size
        shard_count = world_size * settings.accumulation
        if settings.batch_size % shard_count:
            raise ValueError(
                f"A batch of {settings.batch_size} does not split into {shard_count} equal parts "
                f"({world_size} processes, accumulation {settings.accumulation})"
            )
        self.batch_size = min(settings.batch_size, example_count // shard_count * shard_count)
        if not self.batch_size:
            raise ValueError(f"A batch needs at least {shard_count} examples, but there are {example_count}")
        self.steps = settings.steps or math.ceil(settings.epochs * (example_count // self.batch_size))
        self._buckets = None if lengths is None else _LENGTH_BUCKET_BOUNDS.searchsorted(lengths).astype(np.uint8)

    def _iter_epoch(self, epoch: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng([self._settings.seed, epoch])
        batch_count = self.example_count // self.batch_size
        order = rng.permutation(self.example_count)[: batch_count * self.batch_size]
        if self._buckets is not None:
            order = order[self._buckets[order].argsort(kind="stable")]
        batches = order.reshape(batch_count, self._world_size, self._settings.accumulation, -1)
        for index in rng.permutation(batch_count):
            yield from batches[index, self._rank]

    def __iter__(self) -> Iterator[list[int]]:
        return islice((batch.tolist() for epoch in count() for batch in self._iter_epoch(epoch)), len(self))

    def __len__(self) -> int:
        return self.steps * self._settings.accumulation


class EpochOffsetBatchSampler(DistributedBatchSampler):
    """Adds `epoch * example_count` to each index, so that a collate function can recover the epoch."""

    def _iter_epoch(self, epoch: int) -> Iterator[np.ndarray]:
        return (batch + epoch * self.example_count for batch in super()._iter_epoch(epoch))


def split_validation(
    example_count: int, max_validation_count: int, seed: int, min_example_count: int = 200
) -> tuple[np.ndarray, np.ndarray]:
    """Return training and validation indices. 5% are held out, or none if there are fewer than `min_example_count`."""
    validation_count = min(max_validation_count, math.ceil(example_count / 20))
    if example_count < min_example_count:
        validation_count = 0
    validation_indices = np.sort(np.random.default_rng(seed).choice(example_count, validation_count, replace=False))
    return np.delete(np.arange(example_count), validation_indices), validation_indices
