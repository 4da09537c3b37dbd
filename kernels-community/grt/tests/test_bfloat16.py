"""Test the coupled cascade with bfloat16 products against its float32 form."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="it needs AVX-512 BF16")


def make_arguments(token_count, group_size, stage_count, mixer):
    hidden_size = 4 * group_size
    angle_shape = (stage_count, hidden_size // 2) if mixer else (stage_count, 2, group_size)
    scale_shape = (*angle_shape[:-1], 2 * angle_shape[-1])
    shapes = angle_shape, scale_shape, (stage_count, 2, 4 * group_size, group_size)
    weights = [[(0.3 * torch.randn(shape)).requires_grad_() for _ in range(2)] for shape in shapes]
    return torch.randn(token_count, hidden_size, requires_grad=True), *weights, mixer


@pytest.mark.parametrize(("group_size", "stage_count", "mixer"), [(16, 3, False), (32, 6, False), (16, 6, True)])
@pytest.mark.parametrize("token_count", [17, 75])
def test_outputs_and_gradients_are_close_to_float32(cpu_kernel, request, token_count, group_size, stage_count, mixer):
    arguments = make_arguments(token_count, group_size, stage_count, mixer)
    grad = torch.randn(2, *arguments[0].shape)

    def run_cascade():
        out = cpu_kernel.coupled_cascade(*arguments)
        return out, *torch.autograd.grad(out, tree_leaves(arguments[:-1]), grad)

    expected_results = run_cascade()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    for actual, expected in zip(run_cascade(), expected_results, strict=True):
        assert 0 < (actual - expected).norm() <= 1e-2 * expected.norm()
