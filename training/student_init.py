"""Initial values with which a GRT computes a weighted mean of its tokens' vectors: a good encoder before training.

Circular pooling weighs all tokens equally, and norms hide a token's radius from attention. So the last pair of each
head encodes the token's weight as an angle, and the last block's attention averages the tokens by that weight.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..configuration_grt import GRTConfig
from ..embedding_grt import PhaseEmbedding
from ..formulas import RADIUS_STEP
from ..modeling_grt import GRTModel

LOG_WEIGHT_SCALE = 8.0  # a token's log weight is minus this times the sine of its angle
_POOLING_GATE = 30.0
_OTHER_GATES = 0.1
_LOW_SCALE = -2.0  # a gain of 0.13
_NEAR_ZERO_SCALE = -5.0  # a gain of 0.007
# Position rotates the input itself, so that a word would have another vector at each position. Most pairs therefore
# start with a frequency near zero (0.003 rad in 512 tokens), and a few in the last heads encode position alone.
_MIN_LOG_FREQ = -12.0
_POSITION_FREQUENCIES = {0.6: 3.0, 0.06: 6.0}  # radians a token: the gain with which block 0 prefers near tokens


def has_weight_pairs(config: GRTConfig) -> bool:
    return config.head_size >= 16 and config.num_hidden_layers > 0


def _get_position_heads(config: GRTConfig) -> slice:
    count = config.num_attention_heads // 4 if config.num_hidden_layers > 1 and config.learnable_rope else 0
    return slice(config.num_attention_heads - count, None)


def get_weight_pair_mask(config: GRTConfig) -> Tensor:
    """Select the last pair of each head, [D / 2]."""
    return (torch.arange(config.hidden_size // 2) + 1) % (config.head_size // 2) == 0


def get_content_pair_mask(config: GRTConfig) -> Tensor:
    """Select the pairs that encode a token's meaning, and not its weight or position, [D / 2]."""
    is_content = torch.ones(config.num_attention_heads, config.head_size // 2, dtype=torch.bool)
    if has_weight_pairs(config):
        is_content[:, -1] = is_content[_get_position_heads(config), : len(_POSITION_FREQUENCIES)] = False
    return is_content.flatten()


def compute_weighted_means(x: Tensor, lengths: Tensor, config: GRTConfig) -> Tensor:
    """Approximate a new student's blocks and pooling on the inputs x [N, D] of concatenated texts, at a low cost."""
    heads = x.unflatten(1, (config.num_attention_heads, -1))
    weights = (-LOG_WEIGHT_SCALE * heads[..., -1]).clamp(-5, 5).exp()
    text_indices = torch.repeat_interleave(lengths, output_size=len(x))
    sums, totals = (
        rows.new_zeros(len(lengths), rows.shape[1]).index_add_(0, text_indices, rows)
        for rows in ((heads * weights[..., None]).flatten(1), weights)
    )
    means = sums.unflatten(1, heads.shape[1:]) / totals[..., None].clamp_min(1e-9)
    return means.flatten(1) * get_content_pair_mask(config).repeat_interleave(2).to(means)


def normalize_token_vectors(vectors: Tensor, is_content: Tensor) -> Tensor:
    """Scale each row's content pairs to a root mean square radius of 1, and each other pair to a radius of 1."""
    pairs = vectors.unflatten(1, (-1, 2))
    squares = pairs.square().sum(2)
    content_mean = (squares * is_content).sum(1, keepdim=True) / is_content.sum()
    return (pairs * (torch.where(is_content, content_mean, squares) + 1e-12).rsqrt()[..., None]).flatten(1)


@torch.no_grad()
def set_token_vectors(embedding: PhaseEmbedding, vectors: Tensor, is_content: Tensor) -> None:
    """Store vectors [V, D] as phases and, if the table has them, radii."""
    a, b = normalize_token_vectors(vectors, is_content).unflatten(1, (-1, 2)).unbind(2)
    embedding.phase_angles.copy_(torch.atan2(b, a))
    if embedding.radius_codes is not None and embedding.phase_step is not None:
        embedding.radius_codes.copy_((torch.hypot(a, b) / RADIUS_STEP).round().clamp_max(255))
        embedding.phase_step.fill_(1)


def _init_pooling_attention(config: GRTConfig, block: Any) -> None:
    attention = block.attention
    gain = math.sqrt(LOG_WEIGHT_SCALE * math.sqrt(config.head_size))
    for name, weight in attention.named_parameters():
        if name.endswith("angles"):
            weight.zero_()
    # In stage 0 a pair is two neighbours. The query keeps the weight pair's cosine, near 1; the key, minus its sine.
    attention.k_angles[0, :, -1] = math.pi / 2
    for scales in (attention.q_scales, attention.k_scales):
        scales[0] = _LOW_SCALE
        scales[0, :, -2] = gain
    attention.v_scales[0].view(-1, 2)[~get_content_pair_mask(config)] = _NEAR_ZERO_SCALE
    block.res_gate_attn.fill_(_POOLING_GATE)


def _init_position_pairs(config: GRTConfig, log_freqs: Tensor, attention: Any) -> None:
    heads = _get_position_heads(config)
    for pair, (frequency, gain) in enumerate(_POSITION_FREQUENCIES.items()):
        log_freqs.view(config.num_attention_heads, -1)[heads, pair] = math.log(frequency)
        for scales in (attention.q_scales, attention.k_scales):
            scales[0, heads, 2 * pair : 2 * pair + 2] = gain


def _whiten_token_vectors(head: Any, token_vectors: Tensor, is_content: Tensor) -> Tensor:
    """Whiten the vectors and rotate them at random onto the content pairs. Set the head to the inverse map.

    A phase keeps only its pair's direction, which loses least when all pairs have the same variance.
    """
    semantic_vectors = token_vectors[:, : len(head.direct.weight)]
    std = semantic_vectors.std(0)
    basis = torch.zeros(len(is_content), len(std))
    basis[is_content] = torch.nn.init.orthogonal_(basis[is_content])
    head.direct.weight.copy_((basis * std / std.mean()).T)
    return semantic_vectors / std.clamp_min(1e-3 * std.max()) @ basis.T


@torch.no_grad()
def init_weighted_mean(model: GRTModel, token_vectors: Tensor, log_weights: Tensor) -> None:
    """`token_vectors` is [V, D], and `log_weights` [V]. The model's `residual_gate_mode` must be "free"."""
    config = model.config
    is_content = get_content_pair_mask(config)
    if model.head is not None:
        token_vectors = _whiten_token_vectors(model.head, token_vectors, is_content.repeat_interleave(2))
    std = token_vectors.std(0) * is_content.repeat_interleave(2)
    model.final_norm.scale.copy_((std / std.mean()).clamp_min(0.05))
    pairs = torch.where(is_content[:, None], token_vectors.unflatten(1, (-1, 2)), torch.tensor([1.0, 0.0]))
    set_token_vectors(model.embedding, pairs.flatten(1), is_content)
    for name, weight in model.named_parameters():
        if "res_gate" in name:
            weight.fill_(_OTHER_GATES)
    if (log_freqs := model.pos_encoding.log_freqs) is not None:
        log_freqs.fill_(_MIN_LOG_FREQ)
    if has_weight_pairs(config):
        sines = (log_weights.median() - log_weights) / LOG_WEIGHT_SCALE
        model.embedding.phase_angles[:, get_weight_pair_mask(config)] = sines.clamp(-1, 1).asin()[:, None]
        _init_pooling_attention(config, model.blocks[-1])
        if log_freqs is not None:
            _init_position_pairs(config, log_freqs, model.blocks[0].attention)
