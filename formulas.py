"""GRT's mathematics in plain PyTorch, from token ids to a sentence vector. Start reading here.

The model calls the short formulas directly. The others are the reference for every optimized implementation:
ops_torch.py, the fused kernels and the engine. A function that has a fused kernel has that kernel's name.

D is the hidden size and N the number of tokens. Pair i of a vector is its coordinates (2i, 2i + 1).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .shared_grt import GATE_BOUNDS, MAX_BIGRAM_VOCAB_SIZE, compute_strides

RADIUS_STEP = 1 / 64  # the unit of `radius_codes`
HASH_MODULUS = 2**31 - 1  # a prime
NGRAM_HASH_FACTORS = (1000003, 1999993, 2999999, 3999971, 4999999, 5999993, 6999997, 7999993)


def upcast(x: Tensor) -> Tensor:
    """Convert to at least float32, because the formulas' epsilons underflow in float16."""
    return x if x.dtype == torch.float64 else x.float()


def split_pairs(x: Tensor) -> tuple[Tensor, ...]:
    """Return the first and the second coordinate of every pair."""
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def safe_sqrt(square: Tensor, minimum: float = 1e-15) -> Tensor:
    """Return max(sqrt(square), minimum), whose gradient is finite at zero."""
    return square.clamp_min(minimum**2).sqrt()


def from_polar(angles: Tensor, radius: Tensor | float, dim: int = -1) -> Tensor:
    """Return the pairs radius * (cos, sin), interleaved along `dim`."""
    dim %= angles.dim()
    return torch.stack((angles.cos(), angles.sin()), dim + 1).flatten(dim, dim + 1) * radius


def rotate_pairs(x: Tensor, angles: Tensor) -> Tensor:
    a, b = split_pairs(upcast(x))
    cos, sin = angles.cos(), angles.sin()
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2).to(x.dtype)


def compute_token_radius(log_magnitudes: Tensor) -> Tensor:
    """Return exp(clamp(log_magnitudes, -5, 5)), with a trailing axis of size 1."""
    log_radius = upcast(log_magnitudes)
    # With `clamp` alone, the gradient at exactly -5 and 5 differs between torch releases.
    return torch.where(log_radius.abs() > 5, log_radius.clamp(-5, 5), log_radius).exp()[..., None]


def compute_position_angles(log_freqs: Tensor, positions: Tensor) -> Tensor:
    return positions[..., None] * upcast(log_freqs).exp()


def compute_initial_log_freqs(pair_count: int, base: float, like: Tensor) -> Tensor:
    indices = torch.arange(pair_count, device=like.device, dtype=torch.promote_types(like.dtype, torch.float32))
    return -(indices / pair_count) * math.log(base)


def polar_embedding(phases: Tensor, log_magnitudes: Tensor, log_freqs: Tensor, positions: Tensor) -> Tensor:
    """Compute the token inputs [N, D] from the tokens' phases [N, D/2], log magnitudes [N] and positions [N]."""
    return from_polar(phases + compute_position_angles(log_freqs, positions), compute_token_radius(log_magnitudes))


def pearl_norm(x: Tensor, scale: Tensor) -> Tensor:
    x_float = upcast(x)
    mean_over_pairs = (x_float * x_float).sum(-1, keepdim=True) / (x.shape[-1] // 2)
    return (x_float * torch.rsqrt(mean_over_pairs + 1e-8) * scale).to(x.dtype)


def radial_gelu(x: Tensor) -> Tensor:
    a, b = split_pairs(x)
    radius = safe_sqrt(a * a + b * b)
    return x * (F.gelu(radius) / (radius + 1e-8)).repeat_interleave(2, -1)


def cascade(x: Tensor, angles: Tensor, scales: Tensor, couplers: Sequence[Callable[..., Tensor]] = ()) -> Tensor:
    """Apply stages of plane rotations to the last axis. In a coupled cascade, stage k adds `couplers[k](a, b)`."""
    p = torch.arange(x.shape[-1] // 2, device=x.device)
    for k, stride in enumerate(compute_strides(x.shape[-1], len(angles))):
        lo = p // stride * 2 * stride + p % stride
        hi = lo + stride
        a, b = x[..., lo], x[..., hi]
        t = angles[k] + couplers[k](a, b) if couplers else angles[k]
        gain_lo, gain_hi = split_pairs(F.softplus(scales[k]))
        x = torch.empty_like(x)
        x[..., lo] = gain_lo * (a * t.cos() - b * t.sin())
        x[..., hi] = gain_hi * (a * t.sin() + b * t.cos())
    return x


def compute_coupling_angles(coupling: Tensor, is_mixer: bool, a: Tensor, b: Tensor) -> Tensor:
    """Compute the input-dependent angles of each group of g pairs (a, b). `coupling` is [groups, 4g, g]."""
    shape = a.shape
    group_count, _, g = coupling.shape
    a, b = a.reshape(len(a), group_count, g), b.reshape(len(b), group_count, g)
    next_a, next_b = a.roll(-1, -1), b.roll(-1, -1)
    c = a * next_a - b * next_b if is_mixer else a * next_b - b * next_a
    eps = 1e-2 if is_mixer else 1e-6
    f = torch.cat((a * a + b * b, a, b, c), -1)
    return torch.einsum("ngf,gfp->ngp", f / (f.norm(dim=-1, keepdim=True) + eps), coupling).tanh().reshape(shape)


def coupled_cascade(
    x: Tensor, angles: Sequence[Tensor], scales: Sequence[Tensor], couplings: Sequence[Tensor], mixer: bool
) -> Tensor:
    """Apply P coupled cascades to the same tokens: [N, D] to [P, N, D]. Only the mixer's strides cross heads."""
    x = x if mixer else x.unflatten(-1, (couplings[0].shape[1], -1))
    couplers = [[partial(compute_coupling_angles, stage, mixer) for stage in coupling] for coupling in couplings]
    return torch.stack([cascade(x, *weights).flatten(1) for weights in zip(angles, scales, couplers, strict=True)])


def attention(qkv: Tensor, head_count: int, causal: bool) -> Tensor:
    """Compute softmax(q k^T / sqrt(d)) v in each head, for one text: [3, N, D] to [N, D]."""
    q, k, v = qkv.unflatten(-1, (head_count, -1)).transpose(1, 2)
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


def feed_forward(
    x: Tensor, expand_angles: Tensor, expand_scales: Tensor, contract_angles: Tensor, contract_scales: Tensor
) -> Tensor:
    padded = torch.cat((x, x.new_zeros(len(x), expand_scales.shape[1] - x.shape[1])), 1)
    activated = radial_gelu(cascade(padded, expand_angles, expand_scales))
    return cascade(activated, contract_angles, contract_scales)[:, : x.shape[1]]


def compute_gate(raw_gate: Tensor, mode: str) -> Tensor:
    if mode not in GATE_BOUNDS:
        return raw_gate
    center, half_range = GATE_BOUNDS[mode]
    return center + half_range * upcast(raw_gate).tanh()


def block(x: Tensor, weights: Mapping[str, Tensor], config: Any) -> Tensor:
    """Apply one block to one text. A norm, gate or layer that has no entry in `weights` is skipped."""

    def apply_norm(name: str, x: Tensor) -> Tensor:
        return pearl_norm(x, weights[f"{name}.scale"]) if f"{name}.scale" in weights else x

    def apply_gate(name: str, x: Tensor) -> Tensor:
        return compute_gate(weights[name], config.gate_mode) * x if name in weights else x

    def apply_cascades(x: Tensor, *names: str, mixer: bool = False) -> Tensor:
        angles, scales, couplings = ([weights[n + kind] for n in names] for kind in ("angles", "scales", "coupling"))
        return coupled_cascade(x, angles, scales, couplings, mixer)

    qkv = apply_cascades(apply_norm("norm1", x), "attention.q_", "attention.k_", "attention.v_")
    (attended,) = apply_cascades(attention(qkv, config.num_attention_heads, config.is_causal), "attention.o_")
    x = x + apply_gate("res_gate_attn", apply_norm("post_norm_attn", attended))
    if "mixer.angles" in weights:
        x = x + apply_gate("res_gate_mixer", apply_cascades(apply_norm("norm_mixer", x), "mixer.", mixer=True)[0])
    ffn = [weights[f"ffn.{half}_{kind}"] for half in ("expand", "contract") for kind in ("angles", "scales")]
    x = x + apply_gate("res_gate_ffn", apply_norm("post_norm_ffn", feed_forward(apply_norm("norm_ffn", x), *ffn)))
    return apply_norm("res_norm_block", x)


def compute_token_states(ids: Tensor, weights: Mapping[str, Tensor], config: Any) -> Tensor:
    """Compute the last hidden state [N, D] of one text's ids [N]. `weights` is a `GRTModel`'s state dict."""
    phases = weights["embedding.phase_angles"][ids] * weights.get("embedding.phase_step", 1)
    phases = phases + compute_phase_offsets(ids, weights, config)
    initial_log_freqs = compute_initial_log_freqs(phases.shape[1], config.pos_freq_base, phases)
    log_freqs = weights.get("pos_encoding.log_freqs", initial_log_freqs)
    positions = torch.arange(len(ids), device=ids.device)
    x = polar_embedding(phases, weights["embedding.log_magnitude"][ids], log_freqs, positions)
    if config.token_radii:
        x = scale_pairs(x, weights["embedding.radius_codes"][ids])
    for index in range(config.num_hidden_layers):
        prefix = f"blocks.{index}."
        x = block(x, {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}, config)
    return pearl_norm(x, weights["final_norm.scale"])


def circular_pool(hidden: Tensor, mask: Tensor) -> Tensor:
    """Multiply each pair's mean direction by its mean radius: [B, L, D] and a boolean [B, L] to [B, D]."""
    a, b = split_pairs(upcast(hidden).masked_fill(~mask[..., None], 0))
    radius = safe_sqrt(a * a + b * b, minimum=1e-9)
    token_count = mask.sum(1, keepdim=True).clamp_min(1)
    direction = torch.stack(((a / radius).sum(1), (b / radius).sum(1)), -1) / token_count[..., None]
    mean_radius = (radius * mask[..., None]).sum(1) / token_count
    return (direction * mean_radius[..., None]).flatten(1).to(hidden.dtype)


def compute_sentence_vector(ids: Tensor, weights: Mapping[str, Tensor], config: Any) -> Tensor:
    """Compute one text's unit vector, or zeros if it has no tokens."""
    states = compute_token_states(ids, weights, config)
    x = F.normalize(circular_pool(states[None], torch.ones_like(ids, dtype=torch.bool)[None])[0], dim=0)
    return apply_sentence_head(x, ids, weights, config) if config.head_width and len(ids) else x


def compute_logits(hidden: Tensor, phases: Tensor, output_scale: Tensor) -> Tensor:
    """Compute the language-model head: the scaled cosine between the hidden state and each token's unit vector."""
    unit_vectors = from_polar(phases, 1 / math.sqrt(phases.shape[1]))
    return F.softplus(output_scale) * (hidden / (hidden.norm(dim=-1, keepdim=True) + 1e-6)) @ unit_vectors.T


# This project's extensions of the published model follow. Each is disabled by default.


def scale_pairs(x: Tensor, radius_codes: Tensor) -> Tensor:
    """Multiply each pair of x [..., D] by its own radius, given as bytes [..., D/2]."""
    return (x.unflatten(-1, (-1, 2)) * (radius_codes.to(x.dtype) * RADIUS_STEP)[..., None]).flatten(-2)


def compute_pair_keys(previous_ids: Tensor, ids: Tensor) -> Tensor:
    return previous_ids.long() * MAX_BIGRAM_VOCAB_SIZE + ids


def compute_pair_slots(keys: Tensor, row_count: int) -> tuple[Tensor, Tensor]:
    """Return the two candidate rows of each bigram key, one in each half of the hash table."""
    half = row_count // 2
    return keys % half, half + keys % (half - 1)


def dequantize_offsets(codes: Tensor, row_steps: Tensor, column_steps: Tensor) -> Tensor:
    """Decode bytes [..., D/4] to angles [..., D/2]: the low nibbles are the first half, the high nibbles the second."""
    column_steps = upcast(column_steps)
    codes = codes.to(column_steps.dtype)
    high = (codes / 16).floor()
    return (torch.cat((codes - 16 * high, high), -1) - 7.5) * row_steps[..., None] * column_steps


def compute_phase_offsets(ids: Tensor, weights: Mapping[str, Tensor], config: Any) -> Tensor:
    """Sum each token's phase offsets [N, D/2], by its bigram, its earlier occurrences and its position bucket."""
    offsets = torch.zeros_like(weights["embedding.phase_angles"][ids])
    for n, token in enumerate(ids):
        if config.pair_rows and n > 0:
            key = compute_pair_keys(ids[n - 1], token)
            for row in compute_pair_slots(key, config.pair_rows):
                if weights["pair_turns.keys"][row] == key:
                    steps = weights["pair_turns.row_steps"][row], weights["pair_turns.column_steps"]
                    offsets[n] += dequantize_offsets(weights["pair_turns.codes"][row], *steps)
                    break
        if config.repeat_rows:
            offsets[n] += weights["repeat_turns.angles"][min(config.repeat_rows - 1, int((ids[:n] == token).sum()))]
        if config.place_rows:
            offsets[n] += weights["place_turns.angles"][min(config.place_rows - 1, math.floor(math.log2(n + 1)))]
    return offsets


def compute_word_codes(ids: Tensor, stems: Tensor) -> Tensor:
    """Return a known token's stem. For an unknown token (stem -1), hash the unknown tokens among the next 8."""
    length = ids.shape[-1]
    unknown_ids = F.pad((ids + 1) * (stems < 0), (0, len(NGRAM_HASH_FACTORS)))
    terms = [unknown_ids[..., k : k + length] * factor for k, factor in enumerate(NGRAM_HASH_FACTORS)]
    return torch.where(stems < 0, torch.stack(terms).sum(0) % HASH_MODULUS, stems.long())


def compute_word_weights(log_weights: Tensor, counts: Tensor) -> Tensor:
    """Weight each token. The weight saturates in `counts`, its code's term frequency, and decays with position."""
    weights = upcast(log_weights).exp()
    n = torch.arange(weights.shape[-1], device=weights.device, dtype=weights.dtype)
    return weights * 2 / (1 + counts) * (1 + n / 4) ** -0.2


def compute_hash_embedding(codes: Tensor, multipliers: Tensor, dtype: torch.dtype) -> Tensor:
    """Map each code to a unit vector of pseudorandom phases, [..., E]."""
    angles = (codes[..., None] * multipliers % HASH_MODULUS).to(dtype) * (2 * math.pi / HASH_MODULUS)
    return from_polar(angles, 1 / math.sqrt(len(multipliers)))


def concatenate_parts(semantic: Tensor, lexical: Tensor, known_fraction: Tensor, lexical_weight: float) -> Tensor:
    """Join the semantic and the exact-word vector. `known_fraction` keeps texts in unknown scripts dissimilar."""
    semantic = semantic * known_fraction.clamp_min(0.05) * math.sqrt(1 - lexical_weight)
    return F.normalize(torch.cat((semantic, lexical * math.sqrt(lexical_weight)), -1), dim=-1)


def apply_sentence_head(x: Tensor, ids: Tensor, weights: Mapping[str, Tensor], config: Any) -> Tensor:
    """Compute one text's output vector from its pooled unit vector x."""
    z = x * math.sqrt(len(x))
    expanded = (weights["head.expand.weight"] @ z + weights["head.expand.bias"]).relu()
    contracted = weights["head.contract.weight"] @ expanded + weights["head.contract.bias"]
    semantic = F.normalize(weights["head.direct.weight"] @ z + contracted, dim=0)
    if not config.exact_word_size:
        return semantic
    stems = weights["head.words.stems"][ids]
    codes = compute_word_codes(ids, stems)
    token_weights = compute_word_weights(weights["head.words.log_weights"][ids], (codes[:, None] == codes).sum(1))
    e = token_weights @ compute_hash_embedding(codes, weights["head.words.multipliers"], x.dtype)
    lexical = e / (e @ e + weights["head.words.softness"] ** 2 + 1e-12).sqrt()
    return concatenate_parts(semantic, lexical, (stems >= 0).to(x.dtype).mean(), config.exact_word_share)
