"""The layers between token ids and hidden states: the phase table, the position frequencies and the LM head."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import initialization as init

from .configuration_grt import GRTConfig
from .formulas import (
    RADIUS_STEP,
    compute_initial_log_freqs,
    compute_token_radius,
    from_polar,
    scale_pairs,
    split_pairs,
    upcast,
)
from .layers_grt import create_parameter, invert_softplus


class _HugePageEmbedding(torch.autograd.Function):
    """`F.embedding` for a large float32 table on the CPU, where page faults dominate the cost of the gradient.

    NumPy allocates the gradient, because it requests huge pages from Linux and torch does not.
    """

    @staticmethod
    def forward(ids: Tensor, table: Tensor) -> Tensor:
        return F.embedding(ids, table)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.shape = inputs[1].shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        zeros = torch.from_numpy(np.zeros(ctx.shape, np.float32))
        return None, zeros.index_add_(0, ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1]))


class PhaseEmbedding(nn.Module):
    """Stores one angle for each pair of each token, and one log radius for each token.

    With `has_radii`, each pair also has a fixed 8-bit radius, and the unit of `phase_angles` is `phase_step` radians,
    so that a checkpoint can store them as int8.
    """

    radius_codes: Tensor | None
    phase_step: Tensor | None

    def __init__(self, vocab_size: int, hidden_size: int, has_radii: bool = False) -> None:
        super().__init__()
        self.sparse = False  # as in `nn.Embedding`: whether the gradient of `phase_angles` is a sparse tensor
        self.phase_angles = create_parameter(vocab_size, hidden_size // 2)
        self.log_magnitude = create_parameter(vocab_size)
        radius_codes = torch.empty(vocab_size, hidden_size // 2, dtype=torch.uint8) if has_radii else None
        self.register_buffer("radius_codes", radius_codes)
        self.register_buffer("phase_step", torch.empty(()) if has_radii else None)

    def reset(self, config: GRTConfig) -> None:
        init.normal_(self.phase_angles, std=config.phase_init_scale)
        init.constant_(self.log_magnitude, config.log_magnitude_init)
        if self.radius_codes is not None:
            init.constant_(self.radius_codes, round(1 / RADIUS_STEP))
            init.ones_(self.phase_step)

    @property
    def num_embeddings(self) -> int:
        return self.phase_angles.shape[0]

    @torch.no_grad()
    def convert_to_radians(self) -> None:
        """Rescale `phase_angles` so that `phase_step` is 1, as learning rates and PairAdam assume."""
        if self.phase_step is not None and not self.phase_angles.is_meta:  # an offloaded table keeps its unit
            self.phase_angles.mul_(self.phase_step)
            self.phase_step.fill_(1)

    def look_up(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens' phases in radians [..., D/2], and their log magnitudes [...]."""
        table = self.phase_angles
        is_large = table.is_cpu and table.dtype == torch.float32 and table.numel() > 2**20
        if is_large and torch.is_grad_enabled() and not (self.sparse or is_compiling()):
            phases = _HugePageEmbedding.apply(ids, table)
        else:
            phases = F.embedding(ids, table, sparse=self.sparse)
        if self.phase_step is not None:
            phases = phases * self.phase_step
        return phases, self.log_magnitude.index_select(0, ids.flatten()).view(ids.shape)

    def apply_radii(self, x: Tensor, ids: Tensor) -> Tensor:
        return x if self.radius_codes is None else scale_pairs(x, F.embedding(ids, self.radius_codes))

    def forward(self, ids: Tensor) -> Tensor:
        """Return the token vectors before the position rotation, as `inputs_embeds` takes them."""
        phases, log_magnitudes = self.look_up(ids)
        return self.apply_radii(from_polar(upcast(phases), compute_token_radius(log_magnitudes)), ids).to(phases.dtype)


class PositionFrequencies(nn.Module):
    """Stores each pair's log frequency, in at least float32: bfloat16 gives a 10% error at 512 tokens."""

    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        self.pair_count = config.hidden_size // 2
        self.base = config.pos_freq_base
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        self.log_freqs = nn.Parameter(torch.empty(self.pair_count, dtype=dtype)) if config.learnable_rope else None

    def reset(self, config: GRTConfig) -> None:
        if self.log_freqs is not None:
            init.copy_(self.log_freqs, compute_initial_log_freqs(self.pair_count, self.base, self.log_freqs))

    # torch has no public hook for a parent module's `.to()` or `.half()`.
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return tensor.to(converted.device, torch.float32) if converted.itemsize < 4 else converted

        return super()._apply(keep_precision, recurse)

    def forward(self, like: Tensor) -> Tensor:
        return compute_initial_log_freqs(self.pair_count, self.base, like) if self.log_freqs is None else self.log_freqs


class CosineHead(nn.Module):
    """Computes each token's logit as the scaled cosine between the hidden state and the token's unit vector."""

    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        self.phase_angles = create_parameter(config.vocab_size, config.hidden_size // 2)
        self.output_scale = create_parameter()

    def reset(self, config: GRTConfig) -> None:
        init.normal_(self.phase_angles, std=config.phase_init_scale)
        init.constant_(self.output_scale, invert_softplus(config.output_scale_init))

    def forward(self, hidden: Tensor) -> Tensor:
        phases = upcast(self.phase_angles)
        hidden = upcast(hidden)
        scale = F.softplus(upcast(self.output_scale)) / math.sqrt(phases.shape[1])
        a, b = split_pairs(hidden * scale / (hidden.norm(dim=-1, keepdim=True) + 1e-6))
        return F.linear(a.contiguous(), phases.cos()) + F.linear(b.contiguous(), phases.sin())
