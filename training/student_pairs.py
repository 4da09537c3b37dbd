"""Select the bigrams that get a row of phase offsets, and train those rows as floats."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..extensions_grt import BigramPhaseOffsets
from ..formulas import compute_pair_keys, compute_pair_slots
from ..shared_grt import MAX_BIGRAM_VOCAB_SIZE
from .token_store import TokenStore

_MIN_BIGRAM_COUNT = 8  # the row of a rarer bigram would memorize its few texts
_MAX_SAMPLED_TOKENS = 50_000_000  # counting bigrams takes about 30 bytes a token


def rank_bigrams(store: TokenStore, token_weights: Tensor) -> Tensor:
    """Return the keys of the frequent bigrams, sorted by their count times the geometric mean of their weights."""
    is_sampled = np.zeros(len(store.ids), bool)
    is_sampled[:: len(store.ids) // _MAX_SAMPLED_TOKENS + 1] = True
    is_sampled[store.ends - store.lengths] = False  # a text's first token ends no bigram
    indices = is_sampled.nonzero()[0]
    keys = compute_pair_keys(torch.from_numpy(store.ids[indices - 1]), torch.from_numpy(store.ids[indices]))
    keys, counts = map(torch.from_numpy, np.unique(keys, return_counts=True))
    keys, counts = (column[counts >= _MIN_BIGRAM_COUNT] for column in (keys, counts))
    scores = (
        counts * (token_weights[keys // MAX_BIGRAM_VOCAB_SIZE] * token_weights[keys % MAX_BIGRAM_VOCAB_SIZE]).sqrt()
    )
    return keys[scores.argsort(descending=True, stable=True)]


def insert_keys(table: BigramPhaseOffsets, keys: Tensor) -> None:
    """Insert `keys` in order, each into the first free one of its two slots. Skip a key if both are occupied."""
    slots = [-1] * len(table.keys)
    keys = keys[: 4 * len(slots)]
    columns = (column.tolist() for column in (keys, *compute_pair_slots(keys, len(slots))))
    for key, first, second in zip(*columns, strict=True):
        if slots[index := first if slots[first] < 0 else second] < 0:
            slots[index] = key
    table.keys.copy_(torch.tensor(slots))


class TrainableBigramOffsets(nn.Module):
    """Replaces a new student's `BigramPhaseOffsets` with float offsets that have sparse gradients."""

    def __init__(self, packed: BigramPhaseOffsets) -> None:
        super().__init__()
        self.packed = packed
        self.compute_indices = packed.compute_indices
        self.angles = nn.Parameter(packed.column_steps.new_zeros(len(packed.keys), len(packed.column_steps)))

    def forward(self, rows: Tensor) -> Tensor:
        matches = (rows >= 0).nonzero()[:, 0]
        offsets = F.embedding(rows[matches], self.angles, sparse=True)
        return offsets.new_zeros(len(rows), offsets.shape[1]).index_copy_(0, matches, offsets)

    @torch.no_grad()
    def quantize(self) -> BigramPhaseOffsets:
        """Round the offsets to 16 levels. For normal values, a step of a third of their RMS has the least error."""
        column_steps = self.angles.square().mean(0).sqrt().clamp_min(1e-12)
        scaled = self.angles / column_steps
        row_steps = torch.maximum(scaled.square().mean(1).sqrt() / 3, scaled.abs().amax(1) / 9.5)
        low, high = (scaled / F.threshold(row_steps, 0, 1)[:, None] + 7.5).round().clamp(0, 15).byte().chunk(2, 1)
        self.packed.codes.copy_(low + 16 * high)
        self.packed.row_steps.copy_(row_steps)
        self.packed.column_steps.copy_(column_steps)
        return self.packed
