"""Fused ops of the Geometric Rotation Transformer, forward and backward. Tokens are rows: no op sees padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._autograd import run_op
from ._ops import ops

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_CPU_BUILD = hasattr(ops, "instruction_set")

if _CPU_BUILD:
    from ._encoder import Encoder as Encoder


def supports(name: str, x: Tensor, *arguments: Any) -> bool:
    """Check whether the op `name` can run on these arguments."""
    if name == "block" and torch.is_grad_enabled():
        return False
    return x.dtype in _DTYPES and (_CPU_BUILD or _is_supported_on_gpu(name, arguments))


def _is_supported_on_gpu(name: str, arguments: tuple[Any, ...]) -> bool:
    """Check that a tile fits in shared memory. The token count has no limit, since a traced graph may not know it."""
    if name == "circular_pool":
        return True
    if name in ("packed_attention", "block"):
        return False
    if torch.is_grad_enabled() and torch.are_deterministic_algorithms_enabled():
        return False  # blocks add up the weights' gradients in no fixed order
    if name == "coupled_cascade":
        _, scales, couplings, _ = arguments
        return couplings[0].shape[-1] % 4 == 0 and scales[0].shape[-1] <= 1024
    return name != "feed_forward" or arguments[1].shape[-1] <= 2048


def _get_compute_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Return the one dtype of an op's tensors, which on the CPU is always float32."""
    return torch.float32 if _CPU_BUILD or x.dtype != weight.dtype else x.dtype


def _allows_bfloat16_products() -> bool:
    """Check torch's own switch for bfloat16 inside float32 CPU matrix products. A traced graph stays in float32."""
    mkldnn: Any = torch.backends.mkldnn  # its attributes are created at run time
    return _CPU_BUILD and not torch.compiler.is_compiling() and mkldnn.matmul.fp32_precision == "bf16"


def _cast_tensors(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def polar_embedding(phases: Tensor, log_magnitudes: Tensor, log_freqs: Tensor, positions: Tensor) -> Tensor:
    """Compute inputs [N, D] from phases [N, D/2], log magnitudes [N], log frequencies [D/2] and int64 positions [N]."""
    tables = _cast_tensors(_get_compute_dtype(phases, log_magnitudes), phases, log_magnitudes)
    return run_op("polar_embedding", *tables, log_freqs.float(), positions).to(phases.dtype)


def pearl_norm(x: Tensor, scale: Tensor) -> Tensor:
    """Divide each row of x [N, D] by its root mean square pair radius, and multiply it by scale [D]."""
    return run_op("pearl_norm", *_cast_tensors(_get_compute_dtype(x, scale), x, scale)).to(x.dtype)


def coupled_cascade(
    x: Tensor, angles: Sequence[Tensor], scales: Sequence[Tensor], couplings: Sequence[Tensor], mixer: bool
) -> Tensor:
    """Apply P coupled cascades to x [N, D], giving [P, N, D]. Each list has P tensors, shaped as in a checkpoint.

    After `torch.set_float32_matmul_precision("medium")`, a CPU with AVX-512 BF16 multiplies the couplings in bfloat16.
    """
    dtype = _get_compute_dtype(x, couplings[0])
    weights = _cast_tensors(dtype, *angles), _cast_tensors(dtype, *scales), _cast_tensors(dtype, *couplings)
    name = "coupled_cascade_bfloat16" if _allows_bfloat16_products() else "coupled_cascade"
    return run_op(name, *_cast_tensors(dtype, x), *weights, mixer).to(x.dtype)


def feed_forward(
    x: Tensor, expand_angles: Tensor, expand_scales: Tensor, contract_angles: Tensor, contract_scales: Tensor
) -> Tensor:
    """Apply both plain cascades, with RadialGELU between them, to x [N, D]."""
    tensors = x, expand_angles, expand_scales, contract_angles, contract_scales
    return run_op("feed_forward", *_cast_tensors(_get_compute_dtype(x, expand_angles), *tensors)).to(x.dtype)


def circular_pool(hidden: Tensor, mask: Tensor) -> Tensor:
    """Multiply each pair's mean direction by its mean radius: [B, L, D] and a boolean [B, L] give [B, D]."""
    return run_op("circular_pool", *_cast_tensors(_get_compute_dtype(hidden, hidden), hidden), mask).to(hidden.dtype)


def packed_attention(qkv: Tensor, offsets: Tensor, heads: int, causal: bool) -> Tensor:
    """Apply attention within each range offsets[i]:offsets[i + 1] of rows: [3, N, D] gives [N, D]. CPU only."""
    return run_op("packed_attention", qkv.float(), offsets, heads, causal).to(qkv.dtype)


def block(
    x: Tensor,
    offsets: Tensor,
    norms: Sequence[Tensor],
    gates: Sequence[Tensor],
    angles: Sequence[Tensor],
    scales: Sequence[Tensor],
    couplings: Sequence[Tensor],
    causal: bool,
) -> Tensor:
    """Compute x += gate * layer(pearl_norm(x)) for attention, mixer and feed-forward in order. CPU inference only.

    Angles, scales and couplings are those of q, k, v, o, the mixer, and then (with no couplings) expand and contract.
    """
    if torch.is_grad_enabled():
        raise RuntimeError("block has no gradient: call it under torch.no_grad(), or use the separate ops")
    weights = (_cast_tensors(torch.float32, *tensors) for tensors in (norms, gates, angles, scales, couplings))
    return ops.block(x.float(), offsets, *weights, causal).to(x.dtype)


def instruction_set(limit: str | None = None) -> str:
    """Return the CPU code in use: "baseline", "avx2" or "avx512". With `limit`, first select the best one up to it."""
    return _INSTRUCTION_SETS[ops.instruction_set(-1 if limit is None else _INSTRUCTION_SETS.index(limit))]


__all__ = [
    *["Encoder"] * _CPU_BUILD,
    "block",
    "circular_pool",
    "coupled_cascade",
    "feed_forward",
    "instruction_set",
    "packed_attention",
    "pearl_norm",
    "polar_embedding",
    "supports",
]
