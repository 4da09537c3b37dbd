"""The shipped checkpoint, through the interfaces that users call."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer

import grt
from grt.cli import main

SENTENCES = [
    "A man is playing a guitar on stage.",
    "A musician performs with an acoustic guitar.",
    "The stock market closed higher today.",
]
EDGE_CASE_TEXTS = ["", " \t\n", "ᏣᎳᎩ 𓀀𓀁", "\x00\ufeff", "word " * 5000, "x" * 1_000_000]


def test_similarity_command(capsys):
    assert main(["similarity", *SENTENCES]) == 0
    related, unrelated = (float(line.split()[0]) for line in capsys.readouterr().out.splitlines())
    assert related > unrelated + 0.2


def test_kernel_status_names_the_backend(encoder, monkeypatch):
    assert "fused cpu kernel" in encoder.transformers_model.kernel_status()
    monkeypatch.setenv("GRT_KERNELS", "off")
    assert encoder.transformers_model.kernel_status() == "PyTorch (GRT_KERNELS is off)"


def test_shipped_resolves_to_the_packaged_checkpoint(encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_allclose(grt.load("shipped").encode(SENTENCES), encoder.encode(SENTENCES), atol=1e-6)


def test_invalid_name_raises_with_cause(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing is not a checkpoint directory"):
        grt.load(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="contains no checkpoint"):
        grt.load(tmp_path)
    with pytest.raises(OSError, match="my-modle is not a local directory, and did not load from the Hub"):
        grt.load("my-modle", local_files_only=True)


def test_encode_moves_a_module_added_on_another_device():
    model = grt.load(device="cpu").append(torch.nn.Linear(1, 1, device="meta"))
    with pytest.raises(NotImplementedError, match="meta tensor"):  # the only other device here cannot be copied from
        model.encode(SENTENCES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_edge_case_texts_in_each_dtype(encoder, kernel_mode, dtype):
    model = grt.load(device="cpu", model_kwargs={"dtype": dtype})
    vectors = model.encode(SENTENCES + EDGE_CASE_TEXTS, convert_to_tensor=True)
    assert vectors.dtype == dtype and vectors.isfinite().all()
    assert not model.encode(EDGE_CASE_TEXTS[:2]).any()
    expected = encoder.encode(SENTENCES + EDGE_CASE_TEXTS, convert_to_tensor=True)
    assert torch.cosine_similarity(vectors.float(), expected)[expected.any(1)].min() > 0.999


def test_config_files_agree_on_max_length(encoder, root):
    assert json.loads((root / "config.json").read_text())["max_position_embeddings"] == 512
    assert json.loads((root / "tokenizer_config.json").read_text())["model_max_length"] == 512
    assert encoder.max_seq_length == 512
    at_limit, over_limit = encoder.encode(["word " * 512, "word " * 512 + "guitar " * 100])
    assert_allclose(at_limit, over_limit, atol=1e-6)


def test_vectors_are_independent_of_batch_size_and_padding_side(encoder, kernel_mode, monkeypatch):
    texts = [*SENTENCES, "Hi", "many words " * 90]
    expected = encoder.encode(texts, batch_size=1)
    assert_allclose(encoder.encode(texts), expected, atol=1e-5)
    monkeypatch.setattr(encoder.tokenizer, "padding_side", "left")
    assert_allclose(encoder.encode(texts), expected, atol=1e-5)


def test_concurrent_encode_and_pickling(encoder, kernel_mode):
    batches = [[f"{text} {n}" * (n % 7 + 1) for text in SENTENCES] for n in range(16)]
    expected = [encoder.encode(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(encoder.encode, batches)), expected, atol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(encoder)).encode(batches[0]), expected[0], atol=1e-6)


@pytest.mark.slow
def test_multiprocess_encode(encoder):
    model = grt.load(device="cpu")
    assert_allclose(model.encode(SENTENCES, device=["cpu"]), encoder.encode(SENTENCES), atol=1e-6)


def test_load_runs_no_checkpoint_code(encoder, tmp_path):
    encoder.save(tmp_path)
    for path in tmp_path.glob("*.py"):
        path.write_text("raise SystemExit('the checkpoint code ran')")
    assert_allclose(grt.load(tmp_path).encode(SENTENCES), encoder.encode(SENTENCES), atol=1e-6)


def test_remote_code_uses_the_installed_kernel(encoder, root):
    model = SentenceTransformer(str(root), trust_remote_code=True, device="cpu")
    assert type(model[1]).__module__.startswith("transformers_modules")
    assert "fused cpu kernel" in model.transformers_model.kernel_status()
    assert_allclose(model.encode(SENTENCES), encoder.encode(SENTENCES), atol=1e-6)


ROUND_TRIP_SCRIPT = """
import shutil, numpy as np, torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer

root, saved, *texts = sys.argv[1:]
shipped = SentenceTransformer(root, trust_remote_code=True)
SentenceTransformer(saved, trust_remote_code=True).save("reloaded")
shutil.rmtree(saved)
reloaded = SentenceTransformer("reloaded", trust_remote_code=True)
assert (reloaded.max_seq_length, reloaded[1].pooling_mode) == (7, "mean")
inputs = AutoTokenizer.from_pretrained(root, trust_remote_code=True)(texts[0], return_tensors="pt")
with torch.no_grad():
    tokens = AutoModel.from_pretrained(root, trust_remote_code=True)(**inputs).last_hidden_state[0]
np.savez("vectors", shipped=shipped.encode(texts), reloaded=reloaded.encode(texts), tokens=tokens)
"""


@pytest.mark.slow
def test_load_save_and_reload_offline_without_package(encoder, root, tmp_path, run_without_package):
    changed = grt.load(device="cpu")
    changed.max_seq_length = 7
    changed[1].pooling_mode = "mean"
    changed.transformers_model.final_norm.scale.data[::2] *= 2
    changed.save(tmp_path / "saved")
    result = run_without_package(ROUND_TRIP_SCRIPT, root, tmp_path / "saved", *SENTENCES)
    assert result.stderr.count("GRT runs on plain PyTorch") == 1
    vectors = np.load(tmp_path / "vectors.npz")
    assert_allclose(vectors["shipped"], encoder.encode(SENTENCES), atol=1e-5)
    assert_allclose(vectors["reloaded"], changed.encode(SENTENCES), atol=1e-5)
    tokens = encoder.encode(SENTENCES[0], output_value="token_embeddings").numpy()
    assert np.linalg.norm(vectors["tokens"] - tokens) < 1e-5 * np.linalg.norm(tokens)


def test_load_defaults_to_circular_pooling_without_modules_json(encoder, root, tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(root / name, tmp_path)
    assert_allclose(grt.load(tmp_path).encode(SENTENCES), encoder.encode(SENTENCES), atol=1e-6)
