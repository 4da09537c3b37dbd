"""PyTorch code for CPU inference on a few tokens, where time depends on the number of operator calls."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .shared_grt import compute_strides

_MAX_TOKEN_COUNT = 40
_derived_weights = WeakTensorKeyDictionary()


def is_small_batch_inference(x: Tensor) -> bool:
    """Return whether x [N, D] has a few float32 tokens on the CPU, in eager inference without autocast."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_float32 = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and is_float32 and 0 < len(x) <= _MAX_TOKEN_COUNT


def call_cached(function: Callable[..., Any], *weights: Tensor) -> Any:
    """Return `function(*weights)`, recomputed only when a value differs. Edits through `.data` have no other sign."""
    values = torch.cat(weights, -1)
    entry = _derived_weights.get(weights[0])
    if entry is None or not torch.equal(entry[0], values):
        entry = _derived_weights[weights[0]] = values, function(*weights)
    return entry[1]


@lru_cache(maxsize=32)
def _build_gather_indices(
    cascade_count: int, hidden_size: int, group_size: int, strides: tuple[int, ...]
) -> list[Tensor]:
    """Return, for each stage, the state's rows that hold a, b, next a and next b. The last item orders the output."""
    rows = torch.arange(hidden_size, device="cpu").expand(cascade_count, -1)  # the row of each coordinate
    stage_output_rows = torch.arange(cascade_count * hidden_size, device="cpu").view(-1, 2, group_size).transpose(0, 1)
    indices = []
    for stride in strides:
        a, b = (half.reshape(-1, group_size) for half in rows.reshape(-1, 2, stride).unbind(1))
        indices.append(torch.stack((a, b, a.roll(-1, 1), b.roll(-1, 1))).flatten())
        rows = stage_output_rows.reshape(2, -1, stride).transpose(0, 1)
    return [*indices, rows.flatten()]


def apply_gathered_cascades(
    x: Tensor, angles: Sequence[Tensor], scales: Sequence[Tensor], couplings: Sequence[Tensor], mixer: bool
) -> Tensor:
    """Compute `formulas.coupled_cascade`, with one gather for all operands of a stage."""
    token_count, hidden_size = x.shape
    stage_count, _, _, group_size = couplings[0].shape
    strides = tuple(compute_strides(hidden_size if mixer else 2 * group_size, stage_count))
    *stage_indices, output_indices = _build_gather_indices(len(angles), hidden_size, group_size, strides)
    stages = zip(
        stage_indices,
        torch.stack(list(angles), 1).view(stage_count, -1, group_size, 1),
        F.softplus(torch.stack(list(scales), 1)).view(stage_count, -1, group_size, 2, 1).transpose(2, 3),
        torch.stack(list(couplings), 1).flatten(1, 2).to(x.dtype).mT,
        strict=True,
    )
    state = x.T.contiguous()
    for indices, fixed_angles, gains, weights in stages:
        a, b, next_a, next_b = state.index_select(0, indices).view(4, -1, group_size, token_count).unbind()
        cross = (a * (next_a if mixer else next_b)).addcmul_(b, next_b if mixer else next_a, value=-1)
        features = torch.cat(((a * a).addcmul_(b, b), a, b, cross), 1)
        norm = (features * features).sum(1, keepdim=True).sqrt_().add_(1e-2 if mixer else 1e-6)
        angle = torch.bmm(weights, features).div_(norm).tanh_().add_(fixed_angles)
        cos, sin = angle.cos(), angle.sin()
        rotated = torch.stack(((a * cos).addcmul_(b, sin, value=-1), (a * sin).addcmul_(b, cos)), 1)
        state = rotated.mul_(gains).view(-1, token_count)
    return state.index_select(0, output_indices).view(-1, hidden_size, token_count).mT
