"""CPU inference through the kernel's whole encoder."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close

import grt
from grt.ops_torch import TokenLayout

from .small_model import IDS, MASK, TEXTS, WORDS, compute_expected_for_texts

LONG_TEXTS = [" ".join(WORDS[n % 12 :] * (n % 4)) for n in range(40)]


@pytest.fixture(autouse=True)
def require_kernel(monkeypatch):
    monkeypatch.setenv("GRT_KERNELS", "require")
    monkeypatch.delenv("GRT_KERNEL_PRECISION", raising=False)


@pytest.fixture
def layer_runs(monkeypatch):
    """Return a list that gets an item whenever a model runs layer by layer."""
    runs = []
    monkeypatch.setattr("grt.modeling_grt.TokenLayout", lambda *args: runs.append(args) or TokenLayout(*args))
    return runs


@pytest.fixture
def small_encoder(checkpoint_directory):
    return grt.load(checkpoint_directory, device="cpu", precision="float32")


def encode_with_layers(encoder, texts=TEXTS, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GRT_KERNELS", "off")
        return encoder.encode(texts, **options)


def test_model_uses_whole_encoder_only_for_plain_inference(model, layer_runs):
    expected = model(IDS, MASK)
    assert len(layer_runs) == 1 and expected.pooler_output.requires_grad
    with torch.no_grad():
        assert_close(dict(model(IDS, MASK)), dict(expected), atol=2e-5, rtol=0)
        assert len(layer_runs) == 1
        assert len(model(IDS, MASK, output_hidden_states=True).hidden_states) == 2
        assert len(model(IDS, MASK, output_attentions=True).attentions) == 1
        shifted = model(IDS, MASK, position_ids=torch.arange(10) + 7).last_hidden_state
    assert len(layer_runs) == 4 and not shifted.allclose(expected.last_hidden_state, atol=1e-2)


@pytest.mark.parametrize("remote_code", [False, True])
def test_encode_matches_engine_on_shipped_checkpoint(root, layer_runs, remote_code):
    encoder = SentenceTransformer(str(root), trust_remote_code=True) if remote_code else grt.load()
    texts = [f"A man plays {n} guitars{' loudly' * (n % 5)}." for n in range(70)]
    vectors = encoder.cpu().encode(texts)
    assert not layer_runs
    assert (vectors * grt.Encoder().encode(texts)).sum(1).min() > 0.9999
    assert (vectors * encode_with_layers(encoder, texts)).sum(1).min() > 0.9999
    assert_array_equal(encoder.encode(texts[3]), vectors[3])


def test_environment_selects_float32_unless_load_overrides_it(monkeypatch):
    texts = ["A man plays a guitar.", "Rain"]
    encoder = grt.load(device="cpu")
    default_vectors = encoder.encode(texts)
    monkeypatch.setenv("GRT_KERNEL_PRECISION", "float32")
    assert_allclose(encoder.encode(texts), encode_with_layers(encoder, texts), atol=1e-5)
    assert_array_equal(grt.load(device="cpu", precision="auto").encode(texts), default_vectors)
    monkeypatch.setenv("GRT_KERNEL_PRECISION", "int4")
    with pytest.raises(ValueError, match="precision must be 'auto' or 'float32', got 'int4'"):
        encoder.encode(texts)


@given(
    pooling_mode=st.sampled_from(["circular", "mean"]),
    include_prompt=st.booleans(),
    prompt=st.sampled_from([None, "h ", "h i j k l e "]),
    padding_side=st.sampled_from(["left", "right"]),
    batch_size=st.integers(1, 50),
)
def test_encode_options_match_layers(small_encoder, pooling_mode, include_prompt, prompt, padding_side, batch_size):
    small_encoder[1].pooling_mode = pooling_mode
    small_encoder[1].include_prompt = include_prompt
    small_encoder.tokenizer.padding_side = padding_side
    actual = small_encoder.encode(LONG_TEXTS, prompt=prompt, batch_size=batch_size)
    assert_allclose(actual, encode_with_layers(small_encoder, LONG_TEXTS, prompt=prompt, batch_size=40), atol=2e-5)


@pytest.mark.parametrize(
    ("kernel_setting", "options", "batch_count"),
    [("require", {}, 1), ("off", {}, 5), ("require", {"output_value": "token_embeddings"}, 5)],
)
def test_only_whole_encoder_gets_larger_batches(small_encoder, monkeypatch, kernel_setting, options, batch_count):
    monkeypatch.setenv("GRT_KERNELS", kernel_setting)
    with patch.object(small_encoder, "preprocess", wraps=small_encoder.preprocess) as preprocess:
        assert len(small_encoder.encode_query(LONG_TEXTS, batch_size=8, **options)) == 40
    assert preprocess.call_count == batch_count


def take_optimizer_step(model):
    model(IDS, MASK).pooler_output[:, 0].sum().backward()
    torch.optim.Adam(model.parameters(), 0.05, fused=True).step()


def scale_state_dict(model):
    return {name: tensor * 0.8 if tensor.is_floating_point() else tensor for name, tensor in model.state_dict().items()}


def grow_vocabulary(model):
    model.resize_token_embeddings(20)
    model.embedding.phase_angles.data[4] += 1


def convert_to_bfloat16_and_back(model):
    model.bfloat16()
    with torch.no_grad():
        assert model(IDS).pooler_output.dtype == torch.bfloat16
    model.float()


class Negation(nn.Module):
    def forward(self, x):
        return -x


WEIGHT_CHANGES = {
    "optimizer": take_optimizer_step,
    "in-place": lambda model: model.blocks[0].ffn.expand_angles.detach().add_(0.3),
    "data": lambda model: model.blocks[0].attention.v_coupling.data[1, 1, 3].add_(5),
    "data-assignment": lambda model: setattr(model.head.direct.weight, "data", model.head.direct.weight.data.flip(0)),
    "numpy": lambda model: model.blocks[0].res_gate_ffn.detach().numpy().fill(2),
    "table": lambda model: model.embedding.phase_angles.data[4].add_(1),
    "buffer": lambda model: setattr(model.pair_turns, "row_steps", model.pair_turns.row_steps * 3),
    "parameter": lambda model: setattr(model.final_norm, "scale", nn.Parameter(torch.rand(32))),
    "load_state_dict": lambda model: model.load_state_dict(scale_state_dict(model)),
    "load_state_dict-assign": lambda model: model.load_state_dict(scale_state_dict(model), assign=True),
    "resize": grow_vocabulary,
    "dtype": convert_to_bfloat16_and_back,
    "config": lambda model: model.config.update({"exact_word_share": 0.6}),
}
LAYER_CHANGES = {
    "hook": lambda model: model.blocks[0].ffn.register_forward_hook(lambda _, inputs, output: -output),
    "pre-hook": lambda model: model.final_norm.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    "wrapped": lambda model: setattr(model.blocks[0].mixer, "forward", torch.neg),
    "replaced": lambda model: setattr(model.blocks[0], "ffn", Negation()),
    "removed": lambda model: setattr(model, "repeat_turns", None),
    "appended": lambda model: model.blocks.append(model.blocks[0]),
    "parametrized": lambda model: register_parametrization(model.blocks[0].mixer, "angles", Negation()),
    "float64": lambda model: model.double().final_norm.scale.data[::2].neg_(),
    "global-hook": lambda model: nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: -output if module is model.final_norm else None
    ),
}


@pytest.mark.parametrize("name", WEIGHT_CHANGES | LAYER_CHANGES)
def test_encode_follows_model_changes(small_encoder, layer_runs, request, name):
    original = small_encoder.encode(TEXTS)
    result = (WEIGHT_CHANGES | LAYER_CHANGES)[name](small_encoder.transformers_model)
    if isinstance(result, torch.utils.hooks.RemovableHandle):
        request.addfinalizer(result.remove)
    layer_runs.clear()
    actual = small_encoder.encode(TEXTS)
    assert bool(layer_runs) == (name in LAYER_CHANGES)
    assert np.abs(actual - original).max() > 2e-4
    assert_allclose(actual, encode_with_layers(small_encoder), atol=2e-5)


def test_dropout_applies_in_training_mode_without_grad(tiny_model):
    model = tiny_model(attention_dropout=0.5)
    with torch.no_grad():
        assert not torch.equal(model(IDS)[0], model.train()(IDS)[0])


def test_invalid_id_raises_and_next_call_succeeds(model):
    with torch.no_grad():
        expected = model(IDS).pooler_output
        with pytest.raises(ValueError, match="Token id 12"):
            model(IDS + 1)
        assert torch.equal(model(IDS).pooler_output, expected)


def test_token_embeddings_have_float32_accuracy():
    texts = ["A man plays a guitar.", "Rain"]
    model = grt.load(device="cpu")
    expected = encode_with_layers(model, texts, output_value="token_embeddings")
    assert_close(model.encode(texts, output_value="token_embeddings"), expected, atol=1e-4, rtol=0)
    assert_close(model.encode(texts, output_value=None)[0]["token_embeddings"], expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "read",
    [
        lambda features: features["token_embeddings"],
        lambda features: features.get("token_embeddings"),
        lambda features: features.pop("token_embeddings"),
        lambda features: {**features}["token_embeddings"],
        lambda features: (features | {})["token_embeddings"],
        lambda features: dict(features.items())["token_embeddings"],
        lambda features: dict(zip(features, features.values(), strict=True))["token_embeddings"],
        lambda features: pickle.loads(pickle.dumps(features))["token_embeddings"],
    ],
    ids=["index", "get", "pop", "unpack", "union", "items", "values", "pickle"],
)
def test_every_dict_access_returns_token_embeddings(small_encoder, read):
    expected = small_encoder(small_encoder.preprocess(TEXTS))["token_embeddings"]
    with torch.inference_mode():
        features = small_encoder.preprocess(TEXTS)
        small_encoder(features)
    assert_close(read(features), expected, atol=2e-5, rtol=0)


def test_late_read_of_token_embeddings_raises_after_weight_change(small_encoder):
    with torch.inference_mode():
        features = small_encoder(small_encoder.preprocess(TEXTS))
    take_optimizer_step(small_encoder.transformers_model)
    with pytest.raises(RuntimeError, match="model changed"):
        features["token_embeddings"]


@pytest.mark.parametrize("key", ["token_embeddings", "attention_mask"])
def test_pooling_sees_in_place_feature_changes(small_encoder, key):
    def zero_first_token(module, inputs, features):
        features[key][:, 0] = 0

    original = small_encoder.encode(TEXTS)
    small_encoder[0].register_forward_hook(zero_first_token)
    actual = small_encoder.encode(TEXTS)
    assert np.abs(actual - original).max() > 1e-2
    assert_allclose(actual, encode_with_layers(small_encoder), atol=2e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda encoder: pickle.loads(pickle.dumps(encoder))])
def test_copy_follows_its_own_weights(small_encoder, clone):
    original = small_encoder.encode(TEXTS)
    duplicate = clone(small_encoder)
    take_optimizer_step(duplicate.transformers_model)
    assert_allclose(duplicate.encode(TEXTS), compute_expected_for_texts(duplicate.transformers_model, TEXTS), atol=2e-5)
    assert_array_equal(small_encoder.encode(TEXTS), original)


def test_concurrent_first_calls(small_encoder, model):
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(small_encoder.encode, LONG_TEXTS))
    assert_allclose(actual, compute_expected_for_texts(model, LONG_TEXTS), atol=2e-5)


def test_cache_does_not_keep_weights_alive(tiny_model):
    model = tiny_model()
    with torch.no_grad():
        model(IDS)
    reference = weakref.ref(model.embedding.phase_angles)
    del model
    gc.collect()
    gc.collect()
    assert reference() is None
