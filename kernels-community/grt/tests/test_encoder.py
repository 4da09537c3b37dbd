"""Test the whole-encoder op against formulas.py in float64."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grt import GRTConfig, GRTModel, formulas

from .test_ops import seeded

CONFIG = {
    **{"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64},
    **{"n_qkv_rotations": 3, "ffn_n_rotations": 5, "is_causal": False, "phase_init_scale": 2.0},
    **{"repeat_rows": 3, "place_rows": 4, "head_width": 70, "exact_word_size": 10, "token_radii": True},
}
MAX_DISTANCES = {"float32": 1e-5, "auto": 2e-4**0.5}  # the second is a cosine of 0.9999


def make_model():
    torch.manual_seed(0)
    model = GRTModel(GRTConfig(**CONFIG)).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.embedding.radius_codes.random_(1, 256)
    return model


def make_encoder(kernel, model):
    return kernel.Encoder(model.config.to_dict(), model.state_dict(keep_vars=True))


def check_outputs(encoder, model, ids, mask, precision="float32"):
    vectors, states = encoder.encode(ids, mask, output_states=True, precision=precision)
    tensors = {name: each.double() if each.is_floating_point() else each for name, each in model.state_dict().items()}
    assert not states[~mask.bool()].any()
    for row, row_mask, vector, row_states in zip(ids, mask.bool(), vectors, states, strict=True):
        expected_vector = formulas.compute_sentence_vector(row[row_mask], tensors, model.config)
        expected_states = formulas.compute_token_states(row[row_mask], tensors, model.config)
        assert (vector - expected_vector).norm() <= MAX_DISTANCES[precision]
        assert (row_states[row_mask] - expected_states).norm() <= MAX_DISTANCES[precision] * expected_states.norm()


@settings(seeded, max_examples=10)
@given(
    shape=st.tuples(st.integers(0, 5), st.integers(0, 40)),
    mask_dtype=st.sampled_from([torch.bool, torch.int64]),
    precision=st.sampled_from([*MAX_DISTANCES]),
)
def test_matches_formulas_for_any_padding(cpu, shape, mask_dtype, precision):
    model = make_model()
    mask = torch.rand(shape) < torch.rand(shape[0], 1) * 2
    ids = torch.randint(CONFIG["vocab_size"], shape).masked_fill(~mask, -7)
    check_outputs(make_encoder(cpu.kernel, model), model, ids.T.contiguous().T, mask.to(mask_dtype), precision)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda model: model.blocks[1].attention.v_coupling.data.neg_(),
        lambda model: model.blocks[0].res_gate_ffn.data.add_(1),
        lambda model: model.head.expand.weight.data[-1, -1].add_(5),
        lambda model: model.embedding.phase_angles.data.mul_(2),
        lambda model: model.embedding.phase_step.mul_(2),
        lambda model: setattr(model.embedding.phase_angles, "data", torch.randn(50, 16)),
        lambda model: model.share_memory().embedding.log_magnitude.data.normal_(),
    ],
)
def test_follows_changes_to_weights(cpu_kernel, mutate):
    model = make_model()
    encoder = make_encoder(cpu_kernel, model)
    ids = torch.randint(CONFIG["vocab_size"], (4, 9))
    previous_vectors, _ = encoder.encode(ids, precision="float32")
    mutate(model)
    assert not torch.allclose(encoder.encode(ids, precision="float32")[0], previous_vectors, atol=1e-4)
    check_outputs(encoder, model, ids, torch.ones_like(ids))


@pytest.mark.parametrize("shape", [(1, 70), (3, 300), (200, 11)])
def test_result_does_not_depend_on_threads(cpu_kernel, many_threads, shape):
    encoder = make_encoder(cpu_kernel, make_model())
    ids = torch.randint(CONFIG["vocab_size"], shape)
    mask = torch.rand(shape) < 0.8
    with ThreadPoolExecutor(2) as pool:
        results = [encoder.encode(ids, mask, output_states=True, precision="float32")]
        results += pool.map(lambda _: encoder.encode(ids, mask, output_states=True, precision="float32"), range(2))
    torch.set_num_threads(1)
    for actual in results:
        torch.testing.assert_close(actual, encoder.encode(ids, mask, output_states=True, precision="float32"))


def test_mean_pooling_excludes_prompt(cpu_kernel):
    model = make_model()
    model.config.head_width = model.config.exact_word_size = 0
    encoder = make_encoder(cpu_kernel, model)
    ids = torch.randint(CONFIG["vocab_size"], (2, 9))
    vectors, no_states = encoder.encode(ids, pooling="mean", prompt_length=3, precision="float32")
    no_vectors, states = encoder.encode(ids, pooling=None, output_states=True, precision="float32")
    assert no_vectors is no_states is None
    torch.testing.assert_close(vectors, torch.nn.functional.normalize(states[:, 3:].mean(1)))


@pytest.mark.parametrize(
    ("config_change", "tensor_change", "message"),
    [
        ({"num_hidden_layers": 2**31 - 1}, {}, "blocks.2.attention.q_angles is missing"),
        ({"vocab_size": 51}, {}, "phase_angles has a shape"),
        ({"num_attention_heads": 0}, {}, "must be positive"),
        ({"num_attention_heads": 3}, {}, "multiple of 2"),
        ({"repeat_rows": -1}, {}, "from 0 to"),
        ({"pair_rows": 2}, {}, "pair_rows"),
        ({"exact_word_size": 32}, {}, "exact_word_size"),
        ({}, {"final_norm.scale": torch.ones(32).half()}, "must have dtype float32"),
        ({}, {"final_norm.scale": torch.ones(64)[::2]}, "must be contiguous"),
    ],
)
def test_rejects_invalid_model(cpu_kernel, config_change, tensor_change, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        cpu_kernel.Encoder(model.config.to_dict() | config_change, model.state_dict() | tensor_change)


def test_rejects_invalid_calls(cpu_kernel):
    model = make_model()
    encoder = make_encoder(cpu_kernel, model)
    ids = torch.tensor([[1, 2]])
    with pytest.raises(RuntimeError, match="Token id 50 is outside 0 to 49"):
        encoder.encode(ids + 48)
    with pytest.raises(RuntimeError, match="mask has a shape"):
        encoder.encode(ids, torch.ones(1, 3, dtype=torch.bool))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(encoder)
    model.double()
    with pytest.raises(RuntimeError, match="must have dtype float32"):
        encoder.encode(ids)
