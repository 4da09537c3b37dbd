"""Each fused op, forward and backward, against its float64 PyTorch reference."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from .cases import (
    CASE_FACTORIES,
    TOLERANCE,
    as_slice,
    assert_matches_float64,
    convert_arguments,
    make_attention_case,
    make_cascade_case,
    make_feed_forward_case,
    make_mixer_case,
    make_norm_case,
    make_polar_case,
    make_pool_case,
    run_forward_backward,
)

TOKEN_COUNTS = [0, 1, 33, 1134]
seeded = settings(
    derandomize=True, deadline=None, max_examples=20, database=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("token_count", TOKEN_COUNTS)
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("make_case", CASE_FACTORIES)
def test_matches_float64_on_slices(backend, make_case, dtype, token_count):
    assert_matches_float64(backend, make_case(token_count), dtype, as_slice)


@pytest.mark.parametrize("head_size", [2, 4, 8, 16, 24, 32, 64, 128])
def test_head_sizes(backend, head_size):
    assert_matches_float64(
        backend, make_cascade_case(51, head_size // 2, group_count=3, stage_count=3 if head_size == 24 else 7)
    )


def test_matches_float64_at_published_shape(backend):
    assert_matches_float64(backend, make_cascade_case(40, group_size=32, group_count=4, stage_count=11))
    assert_matches_float64(backend, make_mixer_case(40, group_count=8, stage_count=1))
    assert_matches_float64(backend, make_feed_forward_case(40, hidden_size=256, intermediate_size=1024, stage_count=21))


@seeded
@given(
    token_count=st.integers(1, 70),
    pair_count=st.integers(2, 70),
    extra_levels=st.integers(0, 2),
    stage_count=st.integers(1, 12),
)
def test_matches_float64_at_random_sizes(backend, token_count, pair_count, extra_levels, stage_count):
    torch.manual_seed(0)
    assert_matches_float64(backend, make_polar_case(token_count, pair_count))
    assert_matches_float64(backend, make_norm_case(token_count, 2 * pair_count))
    assert_matches_float64(backend, make_pool_case(token_count, 2 * pair_count))
    assert_matches_float64(
        backend,
        make_feed_forward_case(
            token_count, 2 * pair_count, 2 ** ((2 * pair_count - 1).bit_length() + extra_levels), stage_count
        ),
    )


@pytest.mark.parametrize(
    ("group_size", "group_count", "stage_count"), [(1, 3, 1), (2, 5, 2), (8, 3, 4), (16, 6, 8), (16, 1, 5)]
)
def test_mixer_groups(backend, group_size, group_count, stage_count):
    assert_matches_float64(backend, make_mixer_case(19, group_size, group_count, stage_count))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [2, 24, 64])
def test_attention(cpu, head_size, causal):
    assert_matches_float64(
        cpu, make_attention_case([5, 0, 1, 33, 131, 16, 49, 2, 3], head_count=3, head_size=head_size, causal=causal)
    )
    assert_matches_float64(cpu, make_attention_case([20], head_count=3, head_size=head_size, causal=causal))


@pytest.mark.parametrize("make_case", CASE_FACTORIES[1:])
def test_zero_pairs_have_finite_gradients(backend, make_case):
    name, x, *rest = make_case(20)
    results, _ = run_forward_backward(
        getattr(backend.kernel, name), convert_arguments([torch.zeros_like(x), *rest], backend.device, x.dtype)
    )
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("make_case", CASE_FACTORIES[:-1])
def test_nan_propagates_only_within_its_token(backend, make_case):
    name, x, *rest = make_case(20)
    x[7, 0] = torch.nan
    out = getattr(backend.kernel, name)(*convert_arguments([x, *rest], backend.device, x.dtype))
    assert out.isnan().any(-1).reshape(-1, 20).any(0).nonzero().flatten().tolist() == [7]


@pytest.mark.parametrize("make_case", [*CASE_FACTORIES, lambda token_count: make_attention_case([token_count, 3])])
def test_multithreaded_results_are_correct_and_deterministic(cpu_kernel, many_threads, make_case):
    name, *arguments = make_case(700)
    op = getattr(cpu_kernel, name)
    arguments = convert_arguments(arguments, "cpu", torch.float32)
    first, grad_output = run_forward_backward(op, arguments)
    assert all(map(torch.equal, first, run_forward_backward(op, arguments, grad_output)[0], strict=True))
    torch.set_num_threads(1)
    for parallel, serial in zip(first, run_forward_backward(op, arguments, grad_output)[0], strict=True):
        assert (parallel - serial).norm() <= TOLERANCE[torch.float32] * serial.norm()


@pytest.mark.parametrize("make_case", [*CASE_FACTORIES, lambda token_count: make_attention_case([token_count, 3])])
def test_opcheck(cpu_kernel, make_case):
    name, x, *rest = make_case(5)
    torch.library.opcheck(
        getattr(cpu_kernel.ops, name).default, tuple(convert_arguments([x.nan_to_num(), *rest], "cpu", x.dtype))
    )


@pytest.mark.parametrize("make_case", CASE_FACTORIES)
def test_rejects_each_mismatched_shape(backend, make_case):
    name, *arguments = convert_arguments(make_case(6), backend.device, torch.float32)
    for target in (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)):
        invalid = tree_map_only(torch.Tensor, lambda t, target=target: t[..., 1:] if t is target else t, arguments)
        with pytest.raises(RuntimeError, match=r"must|does not fit"):
            getattr(backend.kernel, name)(*invalid)


def test_rejects_invalid_strides_and_offsets(cpu_kernel):
    with pytest.raises(RuntimeError, match="twice its largest stride"):
        cpu_kernel.feed_forward(*make_feed_forward_case(2, hidden_size=8, intermediate_size=36, stage_count=4)[1:])
    for offsets in ([0, 9], [1, 4], [0, 5, 4], [0, -1, 4], []):
        with pytest.raises(RuntimeError, match="offsets must rise"):
            cpu_kernel.packed_attention(torch.ones(3, 4, 8), torch.tensor(offsets, dtype=torch.long), 2, False)


def test_rejects_second_derivative(cpu_kernel):
    x = torch.randn(2, 4, requires_grad=True)
    (grad,) = torch.autograd.grad(cpu_kernel.pearl_norm(x, torch.ones(4)).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="GRT_KERNELS=off"):
        grad.sum().backward()
