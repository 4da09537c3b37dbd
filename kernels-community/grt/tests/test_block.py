"""Test the op that runs a whole block against the PyTorch ops in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

from .cases import TOLERANCE, as_slice, block, convert_arguments, make_block_case
from .test_ops import seeded


@torch.no_grad()
def check_block(kernel, case, dtype=torch.float32):
    arguments = convert_arguments(case[1:], "cpu", dtype, as_slice)
    assert kernel.supports("block", *arguments)
    actual = kernel.block(*arguments)
    expected = block(*convert_arguments(arguments, "cpu", torch.float64))
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    assert (actual - expected).norm() <= TOLERANCE[dtype] * expected.norm()


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("lengths", [[0], [1], [0, 5, 0, 1, 33, 531, 16, 49, 2, 300, 0]], ids=len)
def test_matches_float64_on_slices(cpu, lengths, dtype):
    check_block(cpu.kernel, make_block_case(lengths), dtype)


@seeded
@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=9),
    head_count=st.integers(1, 5),
    head_size=st.sampled_from([2, 8, 24, 32, 64]),
    causal=st.booleans(),
)
def test_matches_float64_for_any_shape(cpu, lengths, head_count, head_size, causal):
    torch.manual_seed(0)
    mixer_stages = 1 if head_size == 2 else 3
    check_block(cpu.kernel, make_block_case(lengths, head_count, head_size, mixer_stages=mixer_stages, causal=causal))


@torch.no_grad()
def test_result_is_independent_of_threads_and_nan_affects_only_its_sequence(cpu_kernel, many_threads):
    _, x, offsets, *rest = make_block_case([13] * 70)
    x[30, 0] = torch.nan
    parallel_result = cpu_kernel.block(x, offsets, *rest)
    assert parallel_result.isnan().any(1).nonzero().flatten().tolist() == list(range(26, 39))
    torch.set_num_threads(1)
    torch.testing.assert_close(cpu_kernel.block(x, offsets, *rest), parallel_result, equal_nan=True)


def test_opcheck(cpu_kernel):
    torch.library.opcheck(cpu_kernel.ops.block.default, make_block_case([5, 3])[1:])


def test_rejects_grad_mode(cpu_kernel):
    arguments = make_block_case([5])[1:]
    assert not cpu_kernel.supports("block", *arguments)
    with pytest.raises(RuntimeError, match="no gradient"):
        cpu_kernel.block(*arguments)


@torch.no_grad()
def test_rejects_invalid_shapes(cpu_kernel):
    arguments = make_block_case([4, 2])[1:]
    for target in tree_leaves(arguments)[:-1]:
        invalid = target[..., 1:] if target.dim() else target[None]
        invalid_arguments = tree_map_only(
            torch.Tensor, lambda t, target=target, invalid=invalid: invalid if t is target else t, arguments
        )
        with pytest.raises(RuntimeError, match=r"must|does not fit"):
            cpu_kernel.block(*invalid_arguments)
    with pytest.raises(RuntimeError, match="3 norms"):
        cpu_kernel.block(*arguments[:2], [], *arguments[3:])
