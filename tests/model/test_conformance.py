"""Checkpoints in the published layout, with random weights and float64 outputs."""

import warnings

import kernels
import pytest
import torch
from safetensors.torch import load_file

from grt import CircularPooling, GRTConfig, GRTForCausalLM, GRTModel, formulas
from grt.building.kernel import get_cached_build

TOLERANCES = {"minimal": 1e-5, "every-option": 1e-5, "published-layout": 1e-5, "causal-lm": 1e-5, "bidirectional": 5e-5}


@pytest.fixture(params=["pytorch", "baseline", "avx2", "avx512"])
def cpu_backend(request, monkeypatch):
    monkeypatch.setenv("GRT_KERNELS", "off" if request.param == "pytorch" else "require")
    if request.param == "pytorch":
        yield
        return
    kernel = kernels.get_local_kernel(get_cached_build("cpu"), backend="cpu")
    if kernel.instruction_set(request.param) != request.param:
        pytest.skip(f"this CPU has no {request.param}")
    yield
    kernel.instruction_set("avx512")


def load_case(root, name, model_class=GRTModel, **options):
    directory = root / "tests" / "conformance" / name
    with warnings.catch_warnings(action="error"):
        model, info = model_class.from_pretrained(directory, output_loading_info=True, **options)
    assert not any(info.values())
    return model, load_file(directory / "expected.safetensors")


def compute_embedding(hidden, mask):
    return CircularPooling(hidden.shape[-1])({"token_embeddings": hidden, "attention_mask": mask})["sentence_embedding"]


def run_model(model, ids, mask):
    hidden = model(ids, mask).last_hidden_state
    return hidden, compute_embedding(hidden, mask)


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("name", TOLERANCES)
def test_formulas_match_expected_outputs_in_float64(root, name):
    model, case = load_case(root, name, dtype=torch.float64)
    weights = {key: weight.double() for key, weight in model.state_dict().items()}
    for row, mask in enumerate(case["attention_mask"].bool()):
        ids = case["input_ids"][row, mask]
        states = formulas.compute_token_states(ids, weights, model.config)
        assert compute_relative_error(states, case["last_hidden_state"][row, mask]) < 1e-10
        vector = formulas.compute_sentence_vector(ids, weights, model.config)
        assert compute_relative_error(vector, case["sentence_embedding"][row]) < 1e-10
        if "logits" in case:
            head = load_case(root, name, GRTForCausalLM, dtype=torch.float64)[0].lm_head
            logits = formulas.compute_logits(states, head.phase_angles, head.output_scale)
            assert compute_relative_error(logits, case["logits"][row, mask]) < 1e-10


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode], ids=["training", "inference"])
@pytest.mark.parametrize("name", TOLERANCES)
def test_encoder_matches_expected_outputs(root, cpu_backend, name, mode):
    model, case = load_case(root, name)
    hidden, embedding = mode()(run_model)(model, case["input_ids"], case["attention_mask"])
    assert compute_relative_error(hidden, case["last_hidden_state"]) < TOLERANCES[name]
    assert compute_relative_error(embedding, case["sentence_embedding"]) < TOLERANCES[name]


def test_causal_lm_matches_expected_logits(root, cpu_backend):
    model, case = load_case(root, "causal-lm", GRTForCausalLM)
    mask = case["attention_mask"].bool()
    for use_cache in (False, True):
        logits = model(case["input_ids"], case["attention_mask"], use_cache=use_cache).logits
        assert compute_relative_error(logits[mask], case["logits"][mask]) < TOLERANCES["causal-lm"]
    assert model.lm_head.phase_angles is model.model.embedding.phase_angles


@pytest.mark.parametrize("name", TOLERANCES)
def test_fused_gradients_match_float64(root, monkeypatch, name):
    monkeypatch.setenv("GRT_KERNELS", "require")  # float64 takes the PyTorch path
    gradients = []
    states = None
    for dtype in (torch.float32, torch.float64):
        model, case = load_case(root, name, dtype=dtype)
        hidden = model(case["input_ids"], case["attention_mask"]).last_hidden_state
        # The pooling gradient scales with 1 / radius, so a small pair amplifies the states' rounding
        # error 100 times, on any backend. Both passes therefore pool the same values.
        states = hidden.detach() if states is None else states
        hidden = hidden + (states - hidden).detach()
        (compute_embedding(hidden, case["attention_mask"]).cumsum(1).sum() + hidden.sin().mean()).backward()
        gradients.append({key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None})
    fused, expected = gradients
    assert fused.keys() == expected.keys()
    max_norm = max(gradient.norm() for gradient in expected.values())
    for key in expected:  # a gate's gradient is one sum that may nearly cancel
        assert (fused[key] - expected[key]).norm() < 2 * TOLERANCES[name] * expected[key].norm() + 1e-6 * max_norm, key


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("conversion", ["loading", "casting"])
def test_half_precision_at_512_tokens(root, kernel_mode, dtype, conversion):
    model, case = load_case(root, "bidirectional")
    assert case["input_ids"].shape[1] == 512
    original_log_freqs = model.pos_encoding.log_freqs.clone()
    half = model.to(dtype) if conversion == "casting" else load_case(root, "bidirectional", dtype=dtype)[0]
    _, embedding = run_model(half, case["input_ids"], case["attention_mask"])
    assert embedding.dtype == dtype
    assert torch.equal(half.pos_encoding.log_freqs, original_log_freqs)
    assert torch.cosine_similarity(embedding.double(), case["sentence_embedding"]).min() > 0.999


def test_default_config_has_grt_30m_parameter_counts():
    with torch.device("meta"):
        model = GRTModel(GRTConfig())
    assert model.num_parameters() == 29_305_497
    assert model.num_parameters() - model.embedding.phase_angles.numel() == 9_891_865
