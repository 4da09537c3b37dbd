"""Sample the recipe's batches: runs of neighbouring texts, and in every fourth batch scored pairs and NLI triplets."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grt.training.distill_loop import TABLE_BATCH_MULTIPLIER, DistillationBatch
from grt.training.distill_loss import RANKING_SCALE
from grt.training.token_store import TokenStore

_RUN_LENGTH = 32  # neighbours share a source, and a passage is next to its queries: they are worth ranking
_EVERYDAY_FRACTION = 0.25  # of the runs start at an everyday sentence; the others start anywhere
_SUPERVISED_INTERVAL = 4
_PAIR_LOSS_WEIGHT = 0.4
_TRIPLET_LOSS_WEIGHT = 0.03
_PAIR_COUNT = 32
_TRIPLET_COUNT = 32
_CPU_CHUNK_LENGTHS = (12, 24, 48, 112)  # on a GPU, padding costs less than the launches for more chunks


def compute_supervised_loss(scores: Tensor, vectors: Tensor) -> Tensor:
    """Correlate the pairs' cosines with `scores`, and rank each anchor's positive first."""
    first, second, anchors, candidates = vectors.split([_PAIR_COUNT, _PAIR_COUNT, _TRIPLET_COUNT, 2 * _TRIPLET_COUNT])
    cosines = (first * second).sum(1)
    correlation = F.cosine_similarity(cosines - cosines.mean(), (scores - scores.mean()).to(cosines), dim=0)
    labels = torch.arange(_TRIPLET_COUNT, device=vectors.device)
    triplet_loss = F.cross_entropy(RANKING_SCALE * anchors @ candidates.T, labels)
    return _PAIR_LOSS_WEIGHT * (1 - correlation) + _TRIPLET_LOSS_WEIGHT * triplet_loss


class BatchSampler(torch.utils.data.Dataset):
    """Item n is the batch of step n. The store starts with two texts for each score, then three for each triplet."""

    def __init__(
        self, store_directory: Path, scores: list[float], triplet_count: int, batch_size: int, table_steps: int
    ) -> None:
        self.store = TokenStore(store_directory)
        paths = (store_directory / f"everyday-{index}.npy" for index in range(1, self.store.shard_count))
        self.everyday_rows = np.concatenate([np.load(path) for path in paths])
        self.table_steps = table_steps
        self.scores = torch.tensor(scores)
        self.triplet_count = triplet_count
        self.batch_size = batch_size
        self.chunk_lengths = () if torch.cuda.is_available() else _CPU_CHUNK_LENGTHS

    def __getitem__(self, step: int) -> DistillationBatch:
        rng = np.random.default_rng(step)
        triplet_start = 2 * len(self.scores)
        first_row = triplet_start + 3 * self.triplet_count
        run_count = self.batch_size // _RUN_LENGTH * (TABLE_BATCH_MULTIPLIER if step < self.table_steps else 1)
        starts = rng.integers(first_row, len(self.store), run_count)
        starts = np.where(rng.random(run_count) < _EVERYDAY_FRACTION, rng.choice(self.everyday_rows, run_count), starts)
        rows = (starts.clip(max=len(self.store) - _RUN_LENGTH)[:, None] + np.arange(_RUN_LENGTH)).ravel()
        targets = torch.from_numpy(self.store.vectors[rows])
        auxiliary_loss = None
        if step % _SUPERVISED_INTERVAL == 0:
            pairs = rng.integers(len(self.scores), size=_PAIR_COUNT)
            anchors = triplet_start + 3 * rng.integers(self.triplet_count, size=_TRIPLET_COUNT)
            rows = np.concatenate((rows, 2 * pairs, 2 * pairs + 1, anchors, anchors + 1, anchors + 2))
            auxiliary_loss = partial(compute_supervised_loss, self.scores[torch.from_numpy(pairs)])
        order = self.store.lengths[rows].argsort(kind="stable")
        chunks = np.split(rows[order], self.store.lengths[rows[order]].searchsorted(self.chunk_lengths, "right"))
        padded = [self.store.get_batch(chunk) for chunk in chunks if len(chunk)]
        return DistillationBatch(padded, targets, torch.from_numpy(order.argsort()), auxiliary_loss)
