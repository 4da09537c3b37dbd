"""The checkpoints that the engine loads, and those that it rejects."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import grt
from grt.cli import main
from grt.engine import Encoder, Unsupported
from grt.engine.checkpoint import read_config
from grt.shared_grt import CONFIG_DEFAULTS, LEGACY_CONFIG_KEYS

from .checkpoints import EXTENDED, SMALL, edit_json, make_random_weights, write_checkpoint, write_json
from .layouts import GRT_MODULES, STOCK_MODULES, write_layout

TEXTS = ["a bad cab", "z"]


def test_defaults_and_legacy_keys_match_grt_config(tmp_path):
    pytest.importorskip("torch")
    for stored in ({}, dict(zip(LEGACY_CONFIG_KEYS, (64, 2, 3, 1024, 99), strict=True))):
        write_json(tmp_path / "config.json", {"model_type": "grt", **stored})
        config = grt.GRTConfig(**stored)
        actual = read_config(tmp_path)
        assert {key: actual[key] for key in CONFIG_DEFAULTS} == {key: getattr(config, key) for key in CONFIG_DEFAULTS}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_loads_sharded_weights_of_any_float_dtype(tmp_path, monkeypatch, dtype):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("GRT_KERNELS", "off")
    directory = write_checkpoint(tmp_path, **EXTENDED)
    model = grt.GRTModel.from_pretrained(directory).to(getattr(torch, dtype))
    (directory / "model.safetensors").unlink()
    model.save_pretrained(directory, max_shard_size="20kB")
    assert (directory / "model.safetensors.index.json").exists()
    expected = grt.load(directory, device="cpu", model_kwargs={"dtype": torch.float32}).encode(TEXTS)
    assert Encoder(directory, precision="float32").encode(TEXTS) == pytest.approx(expected, abs=2e-5)


def test_fingerprint_depends_on_content_but_not_path(tmp_path):
    directory = write_checkpoint(tmp_path / "model")
    fingerprints = [Encoder(directory).fingerprint]
    assert Encoder(shutil.copytree(directory, tmp_path / "copy")).fingerprint == fingerprints[0]
    for change in (
        lambda: write_checkpoint(directory, coupling_std=0.31),
        lambda: edit_json(directory / "config.json", is_causal=True),
        lambda: edit_json(directory / "tokenizer.json", normalizer=None),
        lambda: edit_json(directory / "tokenizer_config.json", model_max_length=9),
    ):
        change()
        assert Encoder(directory).fingerprint not in fingerprints
        fingerprints.append(Encoder(directory).fingerprint)


def test_encoder_works_after_weights_file_is_overwritten(tmp_path):
    engine = Encoder(write_checkpoint(tmp_path))
    expected = engine.encode(TEXTS)
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert np.array_equal(engine.encode(TEXTS), expected)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "modules.json"])
@given(fraction=st.floats(0, 0.999))
def test_error_names_truncated_file(tmp_path_factory, name, fraction):
    path = write_layout(tmp_path_factory.mktemp("model"), GRT_MODULES) / name
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(OSError, match=f"{name}.* truncated or damaged"):
        Encoder(path.parent)


def test_error_names_missing_or_misshapen_weight(tmp_path):
    config = {**EXTENDED, "num_hidden_layers": 1, "peri_ln": True, "residual_norm_mode": "pearlnorm"}
    path = write_checkpoint(tmp_path, **config) / "model.safetensors"
    weights = make_random_weights(SMALL | config)
    for name, weight in weights.items():
        save_file(weights | {name: np.ascontiguousarray(weight[..., 1:] if weight.ndim else weight[None])}, path)
        with pytest.raises(OSError, match=f"{name} has shape"):
            Encoder(tmp_path)
        save_file({key: value for key, value in weights.items() if key != name}, path)
        with pytest.raises(OSError, match=f"lacks the weight {name}"):
            Encoder(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": "32"}, "hidden_size must be .* got '32'"),
        ({"num_attention_heads": 0}, "num_attention_heads must be .* got 0"),
        ({"num_attention_heads": 3}, r"multiple of 2 \* num_attention_heads \(3\)"),
        ({"intermediate_size": 16}, "must be >= hidden_size"),
        ({"intermediate_size": 66}, "needs a multiple of 32"),
        ({"residual_gate_mode": "other"}, "residual_gate_mode must be .* got 'other'"),
        ({"d_model": 64}, "name the same size"),
        ({"ffn_n_experts": 4}, "other models"),
        ({"pair_rows": 2}, "pair_rows must be even"),
        ({"place_rows": 2, "is_causal": True}, "need is_causal=False"),
        ({"exact_word_size": 4}, "needs a head_width"),
        ({"exact_word_share": 1}, "exact_word_share must be .* got 1"),
    ],
)
def test_rejects_invalid_config(tmp_path, change, message):
    edit_json(write_checkpoint(tmp_path) / "config.json", **change)
    with pytest.raises(ValueError, match=message):
        Encoder(tmp_path)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (
            {"modules": [*GRT_MODULES, "sentence_transformers.models.Dense"]},
            "module sentence_transformers.models.Dense",
        ),
        ({"modules": [GRT_MODULES[0], "custom.Pooling"]}, "module custom.Pooling"),
        ({"modules": GRT_MODULES[:1]}, "followed by a pooling"),
        ({"modules": STOCK_MODULES, "pooling": {"pooling_mode": "cls"}}, "pooling_mode cls"),
        ({"modules": STOCK_MODULES, "pooling": {"pooling_mode_max_tokens": True}}, "pooling_mode .*max"),
        ({"modules": STOCK_MODULES, "pooling": {"pooling_mode": "mean"}, "config": EXTENDED}, "omits the model's head"),
        ({"modules": GRT_MODULES, "transformer": {"query_length": 8}}, "sets query_length"),
        ({"tokenizer": {"split_special_tokens": True}}, "sets split_special_tokens"),
        ({"config": {"model_type": "bert"}}, "not a GRT"),
    ],
)
def test_rejects_layouts_that_require_torch(tmp_path, layout, message):
    with pytest.raises(Unsupported, match=message):
        Encoder(write_layout(tmp_path, **layout))


def test_rejects_token_id_outside_model_vocabulary(tmp_path):
    with pytest.raises(ValueError, match="Token id 29 is outside 0 to 9"):
        Encoder(write_checkpoint(tmp_path, vocab_size=10)).encode("z")


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -np.nan])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_error_names_non_finite_weight(tmp_path, dtype, value):
    path = write_checkpoint(tmp_path, **EXTENDED, num_hidden_layers=1) / "model.safetensors"
    weights = load_file(path)
    for name in [name for name, weight in weights.items() if weight.dtype.kind == "f"]:
        corrupt = weights[name].astype(dtype)
        corrupt.flat[-1] = value
        save_file(weights | {name: corrupt}, path)
        with pytest.raises(ValueError, match=f"{name} contains NaN or infinity"):
            Encoder(tmp_path)


@pytest.mark.parametrize("precision", ["auto", "float32"])
def test_finite_weights_that_overflow_give_no_vector(tmp_path, precision):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    save_file(
        load_file(path)
        | {
            "embedding.log_magnitude": np.full(SMALL["vocab_size"], 1e30, np.float32),
            "blocks.0.ffn.expand_scales": np.full((5, 64), 1e38, np.float32),
        },
        path,
    )
    with pytest.raises(FloatingPointError, match="NaN or infinity"):
        Encoder(tmp_path, precision=precision).encode(TEXTS)


def test_embed_writes_nothing_for_non_finite_weight(tmp_path, capsys):
    path = write_checkpoint(tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {"final_norm.scale": np.full(32, np.nan, np.float32)}, path)
    (tmp_path / "in.txt").write_text("a b")
    assert main(["embed", f"{tmp_path}/in.txt", "-o", f"{tmp_path}/out.npy", "--model", str(path.parent)]) == 1
    assert "final_norm.scale contains NaN" in capsys.readouterr().err
    assert not list(tmp_path.glob("out.npy*"))
