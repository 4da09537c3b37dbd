"""Argument factories for each op, and the comparison with its float64 PyTorch reference."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from grt import formulas

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def make_polar_case(token_count, pair_count=24):
    log_freqs = -torch.rand(pair_count) * 8 - 1
    return (
        "polar_embedding",
        torch.randn(token_count, pair_count) * 3,
        torch.randn(token_count) * 3,
        log_freqs,
        torch.arange(token_count) % 64,
    )


def make_norm_case(token_count, hidden_size=48):
    return "pearl_norm", torch.randn(token_count, hidden_size), torch.randn(hidden_size)


def make_cascade_case(token_count, group_size=8, group_count=2, stage_count=4, cascade_count=3, mixer=False):
    def draw_weights(*shape, std=1.0):
        return [torch.randn(stage_count, *shape) * std for _ in range(cascade_count)]

    angles, scales = (
        draw_weights(group_count * n) if mixer else draw_weights(group_count, n) for n in (group_size, 2 * group_size)
    )
    scales = [scale * 0.3 + 0.5 for scale in scales]
    x = torch.randn(token_count, 2 * group_count * group_size)
    return "coupled_cascade", x, angles, scales, draw_weights(group_count, 4 * group_size, group_size, std=0.5), mixer


def make_mixer_case(token_count, group_size=16, group_count=2, stage_count=6):
    return make_cascade_case(token_count, group_size, group_count, stage_count, cascade_count=1, mixer=True)


def make_feed_forward_case(token_count, hidden_size=24, intermediate_size=128, stage_count=8):
    weights = [torch.randn(stage_count, n) * 0.5 + 0.5 for n in (intermediate_size // 2, intermediate_size) * 2]
    return "feed_forward", torch.randn(token_count, hidden_size) * 2, *weights


def make_pool_case(token_count, hidden_size=40):
    mask = torch.rand(3, token_count) < torch.tensor([[0.7], [0.0], [1.1]])
    return "circular_pool", torch.randn(3, token_count, hidden_size).masked_fill(~mask[..., None], torch.nan), mask


def make_attention_case(lengths, head_count=2, head_size=16, causal=False):
    offsets = torch.tensor([0, *itertools.accumulate(lengths)])
    return "packed_attention", torch.randn(3, sum(lengths), head_count * head_size) * 2, offsets, head_count, causal


def packed_attention(qkv, offsets, head_count, causal):
    sequences = qkv.unflatten(2, (head_count, -1)).transpose(1, 2).split(offsets.diff().tolist(), 2)
    return (
        torch.cat([F.scaled_dot_product_attention(*s, is_causal=causal) for s in sequences], 1)
        .transpose(0, 1)
        .flatten(1)
    )


def make_block_case(lengths, head_count=3, head_size=16, stage_count=3, mixer_stages=2, causal=False):
    token_count = sum(lengths)
    hidden_size = head_count * head_size
    group_size = math.gcd(hidden_size // 2, 16)
    _, x, angles, scales, couplings, _ = make_cascade_case(
        token_count, head_size // 2, head_count, stage_count, cascade_count=4
    )
    mixer = make_mixer_case(token_count, group_size, hidden_size // 2 // group_size, mixer_stages)[2:5]
    ffn = make_feed_forward_case(token_count, hidden_size, intermediate_size=2 ** (hidden_size.bit_length() + 1))[2:]
    norms = list(torch.rand(3, hidden_size) + 0.5)
    gates = list(torch.randn(3))
    weights = [*angles, *mixer[0], *ffn[::2]], [*scales, *mixer[1], *ffn[1::2]], couplings + mixer[2]
    return "block", x, torch.tensor([0, *itertools.accumulate(lengths)]), norms, gates, *weights, causal


def block(x, offsets, norms, gates, angles, scales, couplings, causal):
    def run_cascades(x, start, end, mixer=False):
        return formulas.coupled_cascade(x, angles[start:end], scales[start:end], couplings[start:end], mixer)

    qkv = run_cascades(formulas.pearl_norm(x, norms[0]), 0, 3)
    x = x + gates[0] * run_cascades(packed_attention(qkv, offsets, couplings[0].shape[1], causal), 3, 4)[0]
    x = x + gates[1] * run_cascades(formulas.pearl_norm(x, norms[1]), 4, 5, mixer=True)[0]
    ffn = angles[5], scales[5], angles[6], scales[6]
    return x + gates[2] * formulas.feed_forward(formulas.pearl_norm(x, norms[2]), *ffn)


CASE_FACTORIES = [
    make_polar_case,
    make_norm_case,
    make_cascade_case,
    make_mixer_case,
    make_feed_forward_case,
    make_pool_case,
]


def as_slice(tensor):
    """Return the same values as a non-contiguous view of a larger tensor."""
    return torch.stack((tensor, torch.zeros_like(tensor)), -1)[..., 0]


def convert_arguments(arguments, device, dtype, layout=torch.clone):
    def convert_tensor(tensor):
        is_floating_point = tensor.is_floating_point()
        return layout(tensor.detach().cpu().to(device, dtype if is_floating_point else None)).requires_grad_(
            is_floating_point
        )

    return tree_map_only(torch.Tensor, convert_tensor, arguments)


def run_forward_backward(op, arguments, grad_output=None):
    out = op(*arguments)
    grad_output = torch.randn(out.shape).to(out.dtype) if grad_output is None else grad_output
    leaves = [leaf for leaf in tree_leaves(arguments) if getattr(leaf, "requires_grad", False)]
    return [out, *torch.autograd.grad(out, leaves, grad_output.to(out))], grad_output


def assert_matches_float64(backend, case, dtype=torch.float32, layout=torch.clone):
    name, *arguments = case
    arguments = convert_arguments(arguments, backend.device, dtype, layout)
    if name == "coupled_cascade" and backend.is_gpu and arguments[3][0].shape[-1] < 4:  # groups too small for a GPU
        assert not backend.kernel.supports(name, *arguments)
        with pytest.raises(RuntimeError, match="multiple of 4 pairs"):
            backend.kernel.coupled_cascade(*arguments)
        return
    assert backend.kernel.supports(name, *arguments)
    results, grad_output = run_forward_backward(getattr(backend.kernel, name), arguments)
    reference = packed_attention if name == "packed_attention" else getattr(formulas, name)
    expected_results, _ = run_forward_backward(
        reference, convert_arguments(arguments, "cpu", torch.float64), grad_output
    )
    for index, (result, expected) in enumerate(zip(results, expected_results, strict=True)):
        assert (result.shape, result.dtype) == (expected.shape, dtype)
        error = (result.cpu().double() - expected).norm()
        assert error <= TOLERANCE[dtype] * expected.norm(), (
            f"{name}, result {index}: relative error {error / expected.norm():.1e}"
        )
