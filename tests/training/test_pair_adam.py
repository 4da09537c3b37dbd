import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import grt


def run_steps(kind, initial_values, gradients, **options):
    weight = torch.nn.Parameter(torch.tensor(initial_values, dtype=torch.float64))
    optimizer = grt.PairAdam([{"params": [weight], "kind": kind}], **options)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    return weight.detach().flatten().tolist()


def test_angle_steps_match_reference_values():
    # Step 2: m = 0.9 * 0.2 - 0.1 = 0.08 and v = 0.999 * 0.004 + 0.001 = 0.004996. Angles never decay.
    second_update = 0.01 * (0.08 / 0.19) / (math.sqrt(0.004996 / 0.001999) + 1e-8)
    expected = 1 - 0.01 * 2 / (2 + 1e-8) - second_update
    assert run_steps("angles", [1.0], [[2.0], [-1.0]], lr=0.01, weight_decay=0.5) == pytest.approx(
        [expected], abs=1e-14
    )


def test_coupling_steps_match_reference_values():
    # As [2, 2], the first gradient's squares have row means 2.5 and 12.5, column means 5 and 10, and the mean 7.5.
    # The second gradient is all ones. The rate is 0.03, so each step also multiplies by 1 - 0.03 * 0.01.
    def compute_second_moment(first):
        return (0.999 * 0.001 * first + 0.001) / 0.001999

    expected = []
    for gradient, row, column in ((1, 2.5, 5), (2, 2.5, 10), (3, 12.5, 5), (4, 12.5, 10)):
        weight = 0.9997 - 0.03 * gradient / (math.sqrt(row * column / 7.5) + 1e-8)
        denominator = math.sqrt(compute_second_moment(row) * compute_second_moment(column) / compute_second_moment(7.5))
        expected.append(0.9997 * weight - 0.03 * (0.09 * gradient + 0.1) / 0.19 / (denominator + 1e-8))
    ones = [[[1.0, 1.0]], [[1.0, 1.0]]]
    assert run_steps("coupling", ones, [[[[1.0, 2.0]], [[3.0, 4.0]]], ones], lr=0.01) == pytest.approx(
        expected, abs=1e-14
    )


def test_other_weights_match_adamw():
    gradients = torch.randn(5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    weight = torch.nn.Parameter(torch.ones(7, dtype=torch.float64))
    adamw = torch.optim.AdamW([weight], lr=0.2)
    for weight.grad in gradients:
        adamw.step()
    assert run_steps("other", [1.0] * 7, gradients.tolist(), lr=0.2) == pytest.approx(weight.tolist(), abs=1e-12)


def test_angle_steps_are_clipped_then_wrapped():
    result = run_steps("angles", [0.0, 3.12, -3.12, math.pi], [[1.0, -1.0, 1.0, 0.0]], lr=1.0)
    assert result == pytest.approx([-0.05, 3.17 - math.tau, math.tau - 3.17, -math.pi], abs=1e-12)


@given(st.lists(st.floats(-50, 50, width=32), max_size=8))
def test_wrapping_preserves_direction_and_in_range_angles(values):
    initial_values = torch.tensor([*values, math.pi, -math.pi, 3.1415925, 1e-9])
    weight = torch.nn.Parameter(initial_values.clone())
    weight.grad = torch.zeros_like(weight)
    grt.PairAdam([{"params": [weight], "kind": "angles"}]).step()
    assert ((weight.double() >= -math.pi) & (weight.double() < math.pi)).all()
    torch.testing.assert_close(
        (weight.sin(), weight.cos()), (initial_values.sin(), initial_values.cos()), atol=1e-5, rtol=0
    )
    assert torch.equal(weight[initial_values.abs() < 3.14], initial_values[initial_values.abs() < 3.14])


def test_coupling_with_zero_gradient_only_decays():
    assert run_steps("coupling", [[1.0, 2.0]], [[[0.0, 0.0]]], lr=0.01) == pytest.approx([0.9997, 1.9994])


def test_resumes_exactly_from_state_dict(tiny_model):
    def apply_random_gradients(model, optimizer, seeds):
        for seed in seeds:
            generator = torch.Generator().manual_seed(seed)
            for weight in model.parameters():
                weight.grad = torch.randn(weight.shape, generator=generator)
            optimizer.step()

    model = tiny_model()
    resumed = tiny_model()
    file = io.BytesIO()
    optimizer = grt.PairAdam(grt.parameter_groups(model), lr=0.02)
    apply_random_gradients(model, optimizer, [0, 1, 2])
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    apply_random_gradients(model, optimizer, [3, 4])

    optimizer = grt.PairAdam(grt.parameter_groups(resumed))
    for target, state in zip((resumed, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        target.load_state_dict(state)
    apply_random_gradients(resumed, optimizer, [3, 4])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_groups_contain_each_trainable_parameter_once(tiny_model):
    model = tiny_model(grt.GRTForCausalLM)
    model.model.final_norm.scale.requires_grad_(False)
    names = {weight: name for name, weight in model.named_parameters()}
    groups = grt.PairAdam(grt.parameter_groups(model, table_lr=0.5), lr=0.1).param_groups
    actual = {names[w]: (g["kind"], g["lr"], g["weight_decay"]) for g in groups for w in g["params"]}
    assert sum(len(group["params"]) for group in groups) == len(names) - 1
    assert "model.final_norm.scale" not in actual
    assert actual["model.embedding.phase_angles"] == ("angles", 0.5, 0)
    assert actual["model.embedding.log_magnitude"] == ("other", 0.5, 0)
    assert actual["model.blocks.0.ffn.expand_angles"] == ("angles", 0.1, 0)
    assert actual["model.blocks.0.attention.q_coupling"] == ("coupling", 0.1, 0.01)
    assert actual["model.blocks.0.mixer.coupling"] == ("coupling", 0.1, 0.01)
    assert actual["model.pos_encoding.log_freqs"] == actual["model.blocks.1.res_gate_ffn"] == ("other", 0.1, 0)


def test_rejects_ungrouped_parameters_and_invalid_options(tiny_model):
    with pytest.raises(ValueError, match="parameter_groups"):
        grt.PairAdam(tiny_model().parameters())
    for options in ({"lr": -1}, {"betas": (0.9, 1)}, {"max_angular_step": math.nan}):
        with pytest.raises(ValueError, match=next(iter(options))):
            grt.PairAdam(grt.parameter_groups(tiny_model()), **options)
