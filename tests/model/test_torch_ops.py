"""The optimized PyTorch ops, compared with formulas.py."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from grt import formulas, ops_torch
from grt.ops_small_batch import apply_gathered_cascades


@given(token_count=st.integers(0, 3), level_count=st.integers(1, 11), stage_count=st.integers(1, 25), data=st.data())
def test_factorized_feed_forward_matches_formula(token_count, level_count, stage_count, data):
    torch.manual_seed(0)
    width = 2 ** (level_count + 1)
    hidden_size = 2 * data.draw(st.integers(1, 2**level_count))
    x = torch.randn(token_count, hidden_size).double()
    weights = [torch.randn(stage_count, width // n).double() for n in (2, 1, 2, 1)]
    assert_close(ops_torch.feed_forward(x, *weights), formulas.feed_forward(x, *weights))


@given(
    token_count=st.integers(0, 5),
    group_size=st.sampled_from([1, 2, 8]),
    group_count=st.sampled_from([1, 2, 4]),
    stage_count=st.integers(1, 6),
    cascade_count=st.integers(1, 3),
    mixer=st.booleans(),
)
def test_coupled_cascade_matches_formula(token_count, group_size, group_count, stage_count, cascade_count, mixer):
    torch.manual_seed(0)
    shapes = [(group_count * n,) if mixer else (group_count, n) for n in (group_size, 2 * group_size)] + [
        (group_count, 4 * group_size, group_size)
    ]
    weights = [torch.randn(cascade_count, stage_count, *shape).double().unbind() for shape in shapes]
    x = torch.randn(token_count, 2 * group_size * group_count).double()
    expected = formulas.coupled_cascade(x, *weights, mixer)
    assert_close(ops_torch.coupled_cascade(x, *weights, mixer), expected)
    if token_count:
        assert_close(apply_gathered_cascades(x, *weights, mixer), expected)


def test_polynomial_rotation_has_float32_accuracy():
    z = torch.cat((torch.linspace(-12, 12, 100_001), torch.tensor([-1e30, 1e30, torch.nan])))
    angle = z.double().tanh()
    actual = torch.stack(ops_torch._compute_cos_sin_of_tanh(z)).double()
    assert_close(actual, torch.stack((angle.cos(), angle.sin())), atol=4e-7, rtol=0, equal_nan=True)


def test_autocast_does_not_affect_cascades(tiny_model, kernel_mode):
    block = tiny_model().blocks[0]
    x = torch.randn(3, 32)
    x[1] = 0  # its radius would be 0 / 0 in float16
    for layer in (block.mixer, block.ffn):
        assert torch.equal(torch.autocast("cpu", torch.float16)(layer)(x), layer(x))
