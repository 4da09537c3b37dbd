"""The optional layers that this project adds to the published GRT. formulas.py has the reference implementations.

Phase offsets adjust a token's phases by its context, and the sentence head transforms the pooled vector. Both read the
ids of a padded batch, [B, L], and a boolean mask.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_grt import GRTConfig
from .formulas import (
    HASH_MODULUS,
    circular_pool,
    compute_hash_embedding,
    compute_pair_keys,
    compute_pair_slots,
    compute_word_codes,
    compute_word_weights,
    concatenate_parts,
    dequantize_offsets,
    upcast,
)
from .ops_kernel import dispatch_op
from .ops_torch import disable_autocast


def _align_left(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's unmasked ids to its start, and pad with zeros. Return the new ids and mask."""
    length = ids.shape[1]
    indices = torch.where(mask, mask.cumsum(1) - 1, length)  # padding goes to an extra column, which is dropped
    aligned = F.pad(torch.zeros_like(indices), (0, 1)).scatter(1, indices, ids.long())[:, :length]
    return aligned, torch.arange(length, device=ids.device) < mask.sum(1, keepdim=True)


def _count_occurrences(values: Tensor, earlier_only: bool) -> Tensor:
    """Count, for each element, the equal elements in its row: all of them, or only those at lower indices."""
    indices = torch.arange(values.shape[1], device=values.device)
    if torch.compiler.is_exporting():  # ONNX has no searchsorted
        is_equal = values[:, :, None] == values[:, None]
        return (is_equal & (indices < indices[:, None]) if earlier_only else is_equal).sum(2)
    sorted_values, order = values.contiguous().sort(dim=1, stable=True)
    ends = indices if earlier_only else torch.searchsorted(sorted_values, sorted_values, right=True)
    return torch.empty_like(order).scatter(1, order, ends - torch.searchsorted(sorted_values, sorted_values))


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`, with a backward pass that is faster, and deterministic on a CPU."""
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


class BigramPhaseOffsets(nn.Module):
    """A row of 4-bit phase offsets for each frequent bigram, in a hash table with two candidate slots a key."""

    keys: Tensor
    codes: Tensor
    row_steps: Tensor

    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        self.register_buffer("keys", torch.empty(config.pair_rows, dtype=torch.int64))
        self.register_buffer("codes", torch.empty(config.pair_rows, config.hidden_size // 4, dtype=torch.uint8))
        self.register_buffer("row_steps", torch.empty(config.pair_rows))
        self.column_steps = nn.Parameter(torch.empty(config.hidden_size // 2))

    def reset(self, config: GRTConfig) -> None:
        init.constant_(self.keys, -1)
        init.zeros_(self.codes)
        init.zeros_(self.row_steps)
        init.ones_(self.column_steps)

    def compute_indices(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the row index of the bigram that ends at each token, or -1."""
        previous_positions = mask.cumsum(1) - 2
        keys = compute_pair_keys(_align_left(ids, mask)[0].gather(1, previous_positions.clamp_min(0)), ids * mask)
        has_previous = mask & (previous_positions >= 0)
        rows = torch.full_like(keys, -1)
        for slots in reversed(compute_pair_slots(keys, len(self.keys))):
            rows = torch.where((_gather_rows(self.keys, slots) == keys) & has_previous, slots, rows)
        return rows

    def forward(self, rows: Tensor) -> Tensor:
        indices = rows.clamp_min(0)
        row_steps = _gather_rows(self.row_steps, indices) * (rows >= 0)
        return dequantize_offsets(_gather_rows(self.codes, indices), row_steps, self.column_steps)


class _PhaseOffsetTable(nn.Module):
    def __init__(self, row_count: int, config: GRTConfig) -> None:
        super().__init__()
        self.angles = nn.Parameter(torch.empty(row_count, config.hidden_size // 2))

    def reset(self, config: GRTConfig) -> None:
        init.zeros_(self.angles)

    def forward(self, rows: Tensor) -> Tensor:
        return _gather_rows(upcast(self.angles), rows)


class RepeatPhaseOffsets(_PhaseOffsetTable):
    """Row r applies to a token with r earlier occurrences in its text. The last row also applies to higher counts."""

    def compute_indices(self, ids: Tensor, mask: Tensor) -> Tensor:
        return _count_occurrences(torch.where(mask, ids, -1), earlier_only=True).clamp_max(len(self.angles) - 1)


class PositionBucketPhaseOffsets(_PhaseOffsetTable):
    """Row r applies to the positions from 2^r - 1 to 2^(r+1) - 2. The last row also applies to later positions."""

    def compute_indices(self, ids: Tensor, mask: Tensor) -> Tensor:
        # Create the bounds on the device, because a graph capture allows no copy from the host.
        bucket_starts = 2 ** torch.arange(min(len(self.angles), 32), device=mask.device)
        return ((mask.cumsum(1)[..., None] >= bucket_starts).sum(-1) - 1).clamp_min(0)


class ExactWords(nn.Module):
    """A hashed bag of word stems, so that texts match on rare words that the encoder does not distinguish."""

    stems: Tensor
    multipliers: Tensor

    def __init__(self, vocab_size: int, output_size: int) -> None:
        super().__init__()
        self.register_buffer("stems", torch.empty(vocab_size, dtype=torch.int32))
        self.register_buffer("multipliers", torch.empty(output_size // 2, dtype=torch.int64))
        self.log_weights = nn.Parameter(torch.empty(vocab_size))
        self.softness = nn.Parameter(torch.empty(()))  # the epsilon of the normalization in `forward`

    def reset(self, config: GRTConfig) -> None:
        init.copy_(self.stems, torch.arange(len(self.stems), device=self.stems.device))
        init.copy_(self.multipliers, torch.randint_like(self.multipliers, 1, HASH_MODULUS))
        init.zeros_(self.log_weights)
        init.ones_(self.softness)

    def resize_vocabulary(self, vocab_size: int) -> None:
        """Truncate or extend the tables. Each new token gets its own stem."""
        new_stems = torch.arange(vocab_size).to(self.stems)[len(self.stems) :]
        self.stems = torch.cat((self.stems[:vocab_size], new_stems))
        self.log_weights.data = F.pad(self.log_weights.data, (0, vocab_size - len(self.log_weights)))
        self.log_weights.grad = None

    def compute_known_fraction(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the fraction of each text's tokens that have a stem, [B, 1]."""
        is_known = (_gather_rows(self.stems, ids.long() * mask) >= 0) & mask
        return is_known.sum(1, keepdim=True).to(upcast(self.softness)) / mask.sum(1, keepdim=True).clamp_min(1)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return [B, E], with row norms under 1."""
        ids, mask = _align_left(ids, mask.bool())
        codes = compute_word_codes(ids, _gather_rows(self.stems, ids) * mask)  # stem 0 keeps padding out of hashes
        counts = _count_occurrences(torch.where(mask, codes, -1), earlier_only=False)
        weights = compute_word_weights(_gather_rows(self.log_weights, ids), counts) * mask
        with disable_autocast(ids.device.type):
            total = (weights[:, None] @ compute_hash_embedding(codes, self.multipliers, weights.dtype))[:, 0]
        return total * torch.rsqrt((total * total).sum(1, keepdim=True) + upcast(self.softness) ** 2 + 1e-12)


class InputDtypeLinear(nn.Linear):
    """A linear layer that computes in its input's dtype. `initializer` is "identity" (no bias), "random" or "zero"."""

    def __init__(self, in_features: int, out_features: int, initializer: str) -> None:
        super().__init__(in_features, out_features, bias=initializer != "identity")
        self.initializer = initializer

    def reset(self, config: GRTConfig) -> None:
        if self.initializer == "identity":
            init.eye_(self.weight)
        else:
            init.normal_(self.weight, std=self.in_features**-0.5 if self.initializer == "random" else 0.0)
            init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        with disable_autocast(x.device.type):
            return F.linear(x, self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class SentenceHead(nn.Module):
    """Maps the pooled unit vector to the output: a residual MLP's semantic vector, then the exact-word vector."""

    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        self.config = config
        semantic_size = config.hidden_size - config.exact_word_size
        self.direct = InputDtypeLinear(config.hidden_size, semantic_size, "identity")
        self.expand = InputDtypeLinear(config.hidden_size, config.head_width, "random")
        self.contract = InputDtypeLinear(config.head_width, semantic_size, "zero")
        self.words = ExactWords(config.vocab_size, config.exact_word_size) if config.exact_word_size else None

    def forward(self, x: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """Return unit vectors [B, D] in at least float32, and zeros for a text with no tokens."""
        mask = mask.bool()
        z = upcast(x) * math.sqrt(x.shape[-1])
        semantic = F.normalize(self.direct(z) + self.contract(self.expand(z).relu()), dim=-1)
        semantic = semantic * mask.any(1, keepdim=True)
        if self.words is None:
            return semantic
        known_fraction = self.words.compute_known_fraction(ids, mask)
        return concatenate_parts(semantic, self.words(ids, mask), known_fraction, self.config.exact_word_share)


def pool_states(
    states: Tensor, mask: Tensor, ids: Tensor | None, head: nn.Module | None, pooling_mode: str = "circular"
) -> Tensor:
    """Pool token states [B, L, D] under a boolean mask, normalize, and apply `head`, which needs `ids`."""
    if pooling_mode == "circular":
        pooled = upcast(dispatch_op(circular_pool, states, mask))
    else:  # after normalization, the sum equals the mean
        pooled = upcast(states).masked_fill(~mask[..., None], 0).sum(1)
    vectors = F.normalize(pooled, dim=1)
    return (vectors if head is None else head(vectors, ids, mask)).to(states.dtype)
