"""Optimized PyTorch implementations of the ops in formulas.py.

Padding is removed, so that all layers process one row for each unmasked token. Inside a cascade the token axis is last,
so each stage's pairs are strided views of whole rows. Results of shape [N, D] keep that memory order, so that no
transpose is needed between ops.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from .formulas import compute_position_angles, compute_token_radius, from_polar, safe_sqrt, split_pairs, upcast
from .ops_small_batch import apply_gathered_cascades, call_cached, is_small_batch_inference
from .shared_grt import compute_strides

# A CPU cascade processes about this many elements at a time, so that its temporaries stay in the CPU cache.
_CHUNK_ELEMENT_COUNT = 2**19
# The minimax polynomial for sin(t) / t in t^2, from the highest power down. For |t| <= 1 its error is under 1e-7.
SINE_COEFFICIENTS = (-1.928379006e-4, 8.329797530e-3, -1.666659904e-1, 1.0)


def _is_exporting_onnx() -> bool:
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def is_static_graph(x: Tensor) -> bool:
    """Return whether the values of `x` are unavailable: in a compiled or captured graph, or on the meta device."""
    return is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())


class TokenLayout:
    """The positions of a padded batch's unmasked tokens. `mask` is [B, past_length + length], cached tokens first.

    A compiled or captured graph is static: it cannot branch on the mask, so padded slots keep their rows. Only ONNX
    allows data-dependent sizes, so an ONNX export still removes the padding.
    """

    def __init__(self, mask: Tensor, length: int, causal: bool) -> None:
        self.key_mask = mask
        self.causal = causal
        self.past_length = mask.shape[1] - length
        self.mask = mask[:, self.past_length :]
        self.is_static = is_static_graph(mask)
        self.offsets = None if self.is_static else F.pad(self.mask.sum(1).cumsum(0), (1, 0))
        removes_padding = _is_exporting_onnx() or not (self.is_static or self.mask.all())
        self.index = self.mask.flatten().nonzero()[:, 0] if removes_padding else None

    def compute_positions(self) -> Tensor:
        """Count positions over unmasked tokens only, so that left and right padding give the same result."""
        return self.key_mask.cumsum(1)[:, self.past_length :] - 1

    def _zero_padding(self, padded: Tensor) -> Tensor:
        if not self.is_static or self.index is not None:
            return padded
        return padded.masked_fill(~(self.mask if padded.dim() == 2 else self.mask[..., None]), 0)

    def pack(self, padded: Tensor) -> Tensor:
        """Convert [B, L, ...] to [N, ...]. The values in padded slots are never used."""
        if self.index is not None:
            return padded.flatten(0, 1).index_select(0, self.index)
        return self._zero_padding(padded).flatten(0, 1)

    def unpack(self, rows: Tensor) -> Tensor:
        """Convert [N, D] to [B, L, D], with zeros in padded slots."""
        rows = rows.contiguous()
        if self.index is not None:
            rows = rows.new_zeros(self.mask.numel(), rows.shape[1]).index_copy_(0, self.index, rows)
        return self._zero_padding(rows.view(*self.mask.shape, rows.shape[1]))

    def _build_attention_bias(self, like: Tensor) -> Tensor:
        """Return [B, 1, L or 1, past_length + L]: 0 where a query attends to a key, and -inf elsewhere.

        Every query attends to at least one key, so that no softmax is NaN.
        """
        if self.causal:
            keys = torch.arange(self.key_mask.shape[1], device=self.mask.device)
            queries = keys[self.past_length :, None]
            is_attended = (self.key_mask[:, None, None] & (keys <= queries)) | (keys == queries)
        else:
            is_attended = (self.key_mask | ~self.key_mask.any(1, keepdim=True))[:, None, None]
        return torch.where(is_attended, 0.0, -torch.inf).to(like.dtype)

    def try_packed_attention(self, qkv: Tensor, head_count: int) -> Tensor | None:
        """Run flash attention on packed rows, [3, N, D] to [N, D]. Return None unless CUDA autocast supports it."""
        if not (qkv.is_cuda and torch.is_autocast_enabled("cuda")) or self.index is None or self.causal:
            return None
        is_supported = torch.__version__ >= "2.10" and torch.cuda.get_device_capability(qkv.device) >= (8, 0)
        if not is_supported or torch.version.hip or qkv.shape[2] // head_count not in (16, 32, 64, 128):
            return None
        from torch.nn.attention.varlen import varlen_attn  # absent from torch 2.8

        assert self.offsets is not None
        q, k, v = qkv.to(torch.get_autocast_dtype("cuda")).contiguous().unflatten(2, (head_count, -1))
        offsets = self.offsets.int()
        max_length = self.mask.shape[1]
        context: Any = varlen_attn(q, k, v, offsets, offsets, max_length, max_length)
        return context.flatten(1).to(qkv.dtype)

    def compute_attention(
        self, q: Tensor, k: Tensor, v: Tensor, dropout: float, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return softmax(q k^T / sqrt(d)) v for padded [B, H, L, d], and the attention weights if requested."""
        if output_attentions:
            scores = upcast(q) @ upcast(k).mT * q.shape[-1] ** -0.5 + self._build_attention_bias(q)
            weights = F.dropout(scores.softmax(-1) * self.mask[:, None, :, None], dropout).to(v.dtype)
            return weights @ v, weights
        if not self.is_static and self.index is None and not self.past_length:  # no mask allows flash attention
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=self.causal), None
        return F.scaled_dot_product_attention(q, k, v, self._build_attention_bias(q), dropout), None


def polar_embedding(phases: Tensor, log_magnitudes: Tensor, log_freqs: Tensor, positions: Tensor) -> Tensor:
    angles = upcast(phases) + compute_position_angles(log_freqs, positions)
    return from_polar(angles.T, compute_token_radius(log_magnitudes).T, dim=0).T.to(phases.dtype)


def disable_autocast(device_type: str) -> AbstractContextManager:
    """Return a context without autocast, which would undo `upcast` at each matrix product."""
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if is_enabled else nullcontext()


def _apply_in_chunks(function: Callable[[Tensor], Tensor], x: Tensor, row_count: int) -> Tensor:
    """Apply a tokens-last `function`, whose temporaries have `row_count` rows, to a tokens-first `x`."""
    is_single_chunk = is_compiling() or x.device.type != "cpu"
    chunks = [x] if is_single_chunk else x.tensor_split(x.shape[0] * row_count // _CHUNK_ELEMENT_COUNT + 1)
    with disable_autocast(x.device.type):
        results = [function(upcast(chunk).T.contiguous()) for chunk in chunks]
    return (torch.cat(results, -1) if len(results) > 1 else results[0]).mT.to(x.dtype)


def build_pair_matrices(angles: Tensor, scales: Tensor) -> Tensor:
    """Combine each pair's fixed rotation and two gains into a 2 x 2 matrix. Axis 0 holds its entries, row-major."""
    cos, sin = upcast(angles).cos(), upcast(angles).sin()
    gain_lo, gain_hi = split_pairs(F.softplus(upcast(scales)))
    return torch.stack((gain_lo * cos, -gain_lo * sin, gain_hi * sin, gain_hi * cos))


def _compute_cos_sin_of_tanh(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return cos(tanh(z)) and sin(tanh(z)). May overwrite z."""
    is_small = not is_compiling() and z.numel() < 2**13  # dispatch overhead then exceeds the arithmetic
    if is_small or z.requires_grad or not z.is_cpu or z.dtype == torch.float64:
        angle = z.tanh()
        return angle.cos(), angle.sin()
    # On a CPU, torch's tanh, sin and cos are several times as slow as this.
    angle = z.tanh() if is_compiling() else z.mul_(2).sigmoid_().mul_(2).sub_(1)
    square = angle * angle
    c7, c5, c3, c1 = SINE_COEFFICIENTS
    sin = (square * c7).add_(c5).mul_(square).add_(c3).mul_(square).add_(c1).mul_(angle)
    return (1 - sin * sin).sqrt_(), sin


def _sum_products(w: Tensor, x: Tensor, y: Tensor, z: Tensor, sign: int = 1) -> Tensor:
    """Return w * x + sign * y * z. In eager mode this allocates one temporary instead of three."""
    if is_compiling():
        return w * x + y * z if sign > 0 else w * x - y * z
    return (w * x).addcmul_(y, z, value=sign)


def coupled_cascade(
    x: Tensor, angles: Sequence[Tensor], scales: Sequence[Tensor], couplings: Sequence[Tensor], mixer: bool
) -> Tensor:
    """Apply P coupled cascades to the same tokens: [N, D] to [P, N, D].

    A coupling is [stages, groups, 4g, g]. A projection has one group for each head, and strides within the head.
    The mixer strides over all of D.
    """
    if is_small_batch_inference(x):
        return apply_gathered_cascades(x, angles, scales, couplings, mixer)
    cascade_count = len(angles)
    hidden_size = x.shape[-1]
    stage_count, group_count, _, group_size = couplings[0].shape
    matrices = build_pair_matrices(torch.stack(list(angles), 1), torch.stack(list(scales), 1))
    matrices = matrices.view(4, stage_count, cascade_count, group_count, group_size, 1)
    weights = upcast(torch.stack(list(couplings), 1)).mT

    def apply_stages(state: Tensor) -> Tensor:
        token_count = state.shape[-1]
        state = state[None]
        for stage, stride in enumerate(compute_strides(hidden_size if mixer else 2 * group_size, stage_count)):
            block_count = hidden_size // (2 * stride)
            halves = state.reshape(state.shape[0], block_count, 2, stride, token_count).split(1, 2)
            a, b = (half.reshape(state.shape[0], group_count, group_size, token_count) for half in halves)
            next_a, next_b = (torch.cat(half.split([1, group_size - 1], 2)[::-1], 2) for half in (a, b))
            square = _sum_products(a, a, b, b)
            cross = _sum_products(a, next_a, b, next_b, -1) if mixer else _sum_products(a, next_b, b, next_a, -1)
            # The squares of the features a and b sum to `square`.
            norm = safe_sqrt(_sum_products(square, square, cross, cross).add_(square).sum(2, keepdim=True))
            product = weights[stage] @ torch.cat((square, a, b, cross), 2)
            cos, sin = _compute_cos_sin_of_tanh(product * (norm + (1e-2 if mixer else 1e-6)).reciprocal())
            a, b = _sum_products(a, cos, b, sin, -1), _sum_products(a, sin, b, cos)
            aa, ab, ba, bb = matrices[:, stage]
            halves = _sum_products(a, aa, b, ab), _sum_products(a, ba, b, bb)
            state = torch.cat([half.view(cascade_count, block_count, 1, stride, token_count) for half in halves], 2)
            state = state.view(cascade_count, hidden_size, token_count)
        return state

    return _apply_in_chunks(apply_stages, x, cascade_count * hidden_size)


def factorize_cascades(matrices: Tensor, strides: list[int]) -> list[Tensor]:
    """Merge the stages of plain cascades, given as pair matrices [4, stages, cascades, pairs], into a few factors.

    Consecutive stages whose strides double mix coordinates only within small sets, here of at most 32. Exactly one
    path leads from each input of a set to each output, and a matrix entry is the product along that path. A factor is
    [cascades, blocks, sets in a block, set_size, set_size].
    """
    cascade_count = matrices.shape[2]
    row_count = 2 * matrices.shape[3]
    starts = [stage for stage, stride in enumerate(strides) if stride.bit_length() % 5 == 1]  # strides 1, 32, 1024...
    factors = []
    for start, end in pairwise([*starts, len(strides)]):
        paths = matrices.new_ones(cascade_count * row_count, 1)  # for each output, the coefficients of its inputs
        for stage in range(start, end):
            rotation = matrices[:, stage].view(2, 2, -1, strides[stage], 1).permute(2, 0, 3, 1, 4)
            halves = paths.view(-1, 1, 2, strides[stage], paths.shape[1]).transpose(2, 3)
            paths = (rotation * halves).reshape(cascade_count * row_count, -1)
        set_size = paths.shape[1]
        factors.append(paths.view(cascade_count, -1, set_size, strides[start], set_size).transpose(2, 3).contiguous())
    return factors


def _apply_factors(factors: list[Tensor], cascade_index: int, state: Tensor) -> Tensor:
    for factor in factors:
        _, block_count, set_count, set_size, _ = factor.shape
        by_set = state.reshape(block_count, set_size, set_count, state.shape[1]).transpose(1, 2)
        state = (factor[cascade_index] @ by_set).transpose(1, 2).reshape(state.shape)
    return state


def _apply_radial_gelu(state: Tensor) -> Tensor:
    by_pair = state.unflatten(0, (-1, 2))
    a, b = by_pair.split(1, 1)
    radius = safe_sqrt(_sum_products(a, a, b, b))
    return (by_pair * (F.gelu(radius) / (radius + 1e-8))).flatten(0, 1)


def feed_forward(
    x: Tensor, expand_angles: Tensor, expand_scales: Tensor, contract_angles: Tensor, contract_scales: Tensor
) -> Tensor:
    """Pad with zeros, expand, apply RadialGELU, contract, and keep the first D values: [N, D] to [N, D]."""
    hidden_size = x.shape[-1]
    strides = compute_strides(expand_scales.shape[1], len(expand_scales))
    # No stride moves an input beyond `row_count`, so the rest of the intermediate width stays zero.
    block_size = 2 * max(strides)
    row_count = -(-hidden_size // block_size) * block_size

    def factorize(*weights: Tensor) -> list[Tensor]:
        angles = torch.stack(weights[0::2], 1)[..., : row_count // 2]
        scales = torch.stack(weights[1::2], 1)[..., :row_count]
        return factorize_cascades(build_pair_matrices(angles, scales), strides)

    weights = expand_angles, expand_scales, contract_angles, contract_scales
    factors = call_cached(factorize, *weights) if is_small_batch_inference(x) else factorize(*weights)

    def apply_network(state: Tensor) -> Tensor:
        padded = torch.cat((state, state.new_zeros(row_count - hidden_size, state.shape[1])))
        return _apply_factors(factors, 1, _apply_radial_gelu(_apply_factors(factors, 0, padded)))[:hidden_size]

    return _apply_in_chunks(apply_network, x, row_count)
