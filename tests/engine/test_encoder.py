"""grt.Encoder gives the vectors of grt.load, in any batch, thread or process."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import grt
from grt.engine import SHIPPED, Encoder, native
from grt.engine.threads import count_usable_cores, parallel_for
from grt.shared_grt import replace_surrogates

from .checkpoints import EXTENDED, write_checkpoint
from .layouts import GRT_MODULES, STOCK_MODULES, write_layout

SENTENCES = [
    "A man is playing a guitar on stage.",
    "A musician performs with an acoustic guitar.",
    "The stock market closed higher today.",
    "Ça va très bien, 谢谢 🙂 [UNK] tab\tnew\nline",
    "half a pair \ud83d and a whole one \ud83d\ude42",
    "",
    "Long texts are truncated, and the words at their ends are lost. " * 70,
]
MANY_TEXTS = [f"{SENTENCES[i % 5]} {i}" * (1 + i % 7) for i in range(150)]


@pytest.fixture(scope="module")
def engine():
    return Encoder(threads=3)


def test_vectors_are_unit_float32_rows(engine):
    vectors = engine.encode(iter(SENTENCES))
    assert (vectors.dtype, vectors.shape) == (np.float32, (7, engine.dimension))
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1, 1, 1, 1, 1, 0, 1], abs=1e-6)
    assert np.array_equal(engine.encode(SENTENCES[0]), vectors[0])
    assert engine.encode([]).shape == (0, engine.dimension)
    truncated = vectors[:3, :40] / np.linalg.norm(vectors[:3, :40], axis=1, keepdims=True)
    assert engine.encode(SENTENCES[:3], 40) == pytest.approx(truncated, abs=1e-6)


def test_similarity_accepts_texts_or_vectors(engine):
    cosines = engine.similarity(SENTENCES[0], SENTENCES[1:3])
    vectors = engine.encode(SENTENCES)
    assert cosines[0, 0] > cosines[0, 1] + 0.2
    assert engine.similarity(3 * vectors[0], vectors[1:3].tolist()) == pytest.approx(cosines, abs=1e-6)


def test_int16_products_keep_cosine_above_0_9999(engine):
    assert ("int16" in engine.status()) == native.list_usable_variants()[-1].endswith("int16")
    texts = [*MANY_TEXTS, SENTENCES[-1], "a", "?"]
    assert (engine.encode(texts) * Encoder(precision="float32").encode(texts)).sum(1).min() > 0.9999


def test_falls_back_to_float32_if_weights_amplify_rounding(tmp_path):
    directory = write_checkpoint(tmp_path, coupling_std=8.0, n_qkv_rotations=11, num_hidden_layers=4)
    assert "float32 products" in Encoder(directory).status()


def test_shipped_model_matches_torch():
    pytest.importorskip("torch")
    encoder = grt.load(device="cpu", precision="float32")
    vectors = Encoder("shipped", precision="float32").encode(SENTENCES)
    assert np.linalg.norm(vectors - encoder.encode(SENTENCES), axis=1).max() < 1e-4


PROMPTS = {"prompts": {"query": "q : ", "other": "o o o "}, "default_prompt_name": "other"}
LAYOUTS = {
    "bare and causal": {"config": {"is_causal": True, "max_position_embeddings": 20}},
    "published": {"modules": STOCK_MODULES, "transformer": {"max_seq_length": 9, "do_lower_case": True}},
    "stock mean": {
        "modules": STOCK_MODULES,
        "pooling": {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True},
    },
    "left truncation": {"modules": GRT_MODULES, "tokenizer": {"truncation_side": "left", "model_max_length": 12}},
    "prompts": {"modules": GRT_MODULES, "model": PROMPTS | {"truncate_dim": 20}},
    "head without the prompt": {
        "modules": GRT_MODULES,
        "config": EXTENDED,
        "model": PROMPTS,
        "pooling": {"embedding_dimension": 32, "include_prompt": False},
    },
    "head after a mean": {
        "modules": GRT_MODULES,
        "config": EXTENDED,
        "pooling": {"embedding_dimension": 32, "pooling_mode": "mean"},
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_checkpoint_settings_match_torch(tmp_path, monkeypatch, name):
    pytest.importorskip("torch")
    monkeypatch.setenv("GRT_KERNELS", "off")
    directory = write_layout(tmp_path, **LAYOUTS[name])
    texts = ["a Bad cab .", "", " ".join("abcdefghijklmnopqrstuvwxyz")]
    model = grt.load(directory, device="cpu")
    engine = Encoder(directory, precision="float32")
    assert (engine.max_seq_length, engine.dimension) == (model.max_seq_length, model.get_embedding_dimension())
    for options in ({}, {"prompt_name": "query"}, {"prompt": "z "}):
        expected = model.encode(texts, normalize_embeddings=True, **options)
        assert engine.encode(texts, **options) == pytest.approx(expected, abs=2e-5)


@settings(max_examples=200)
@given(
    st.lists(
        st.text(st.characters(), max_size=6)
        | st.text(st.characters(max_codepoint=127))
        | st.sampled_from([" ", "  ", "\n", "[UNK]", "[unk]", "don't", "Σ", "\u0301"])
    )
)
def test_token_ids_match_reference_tokenizer(engine, reference_tokenizer, parts):
    text = "".join(parts)
    assert [token_id for token_id, _, _ in engine.list_tokens(text)] == reference_tokenizer.encode(
        replace_surrogates(text)
    ).ids


@pytest.fixture(scope="module")
def reference_tokenizer():
    tokenizer = Tokenizer.from_file(str(SHIPPED / "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def test_counts_precede_truncation_and_huge_text_is_not_fully_tokenized(tmp_path):
    engine = Encoder(write_checkpoint(tmp_path), max_seq_length=10)
    vectors, counts = engine.encode_with_counts(["a " * 8, "a " * 30, "a " * 50_000_000])
    assert counts.tolist() == [10, 32, 502]
    assert np.array_equal(vectors, vectors[[0, 0, 0]])


def test_vectors_are_bitwise_equal_across_batches_and_threads(engine):
    expected = Encoder(threads=1).encode(MANY_TEXTS)
    assert np.array_equal(engine.encode(MANY_TEXTS), expected)
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(engine.encode, MANY_TEXTS)), expected)
        assert all(np.array_equal(vectors, expected) for vectors in pool.map(engine.encode, [MANY_TEXTS] * 4))


def test_pickle_preserves_options(tmp_path):
    engine = Encoder(write_checkpoint(tmp_path), max_seq_length=5, precision="float32")
    restored = pickle.loads(pickle.dumps(engine))
    assert restored.fingerprint == engine.fingerprint
    assert np.array_equal(restored.encode("a b c d e f"), engine.encode("a b c"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_imports_no_torch_and_works_after_fork_during_encode():
    code = """
import os, signal, sys, threading
import grt
encoder = grt.Encoder(threads=3)
texts = [f"text number {i}" for i in range(200)]
expected = encoder.encode(texts)
def encode_forever():
    while True:
        encoder.encode(texts)
        encoder.encode(texts[0])
threading.Thread(target=encode_forever, daemon=True).start()
for _ in range(8):
    if not os.fork():
        signal.alarm(60)
        is_equal = (encoder.encode(texts) == expected).all() and (encoder.encode(texts[0]) == expected[0]).all()
        os._exit(not (is_equal and threading.active_count() == 3))
    assert os.wait()[1] == 0
assert not {"torch", "transformers", "huggingface_hub"} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_worker_exception_propagates_to_caller():
    with pytest.raises(ZeroDivisionError):
        parallel_for(lambda item: 1 / item, [1, 2, 3, 0, 4, 5], thread_count=3)


def test_omp_num_threads_limits_core_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert count_usable_cores() == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda engine: engine.encode(["a", None]), TypeError, r"texts\[1\] must be a str, got NoneType"),
        (lambda engine: engine.encode("a", 0), ValueError, "truncate_dim must be from 1"),
        (lambda engine: engine.encode("a", engine.dimension + 1), ValueError, "truncate_dim must be from 1"),
        (lambda engine: engine.encode("a", prompt_name="nope"), ValueError, "no prompt named 'nope'"),
        (lambda _: Encoder(max_seq_length=10**6), ValueError, "max_seq_length must be from"),
        (lambda _: Encoder(precision="int4"), ValueError, "precision must be"),
        (lambda _: Encoder(threads=0), ValueError, "threads must be"),
    ],
)
def test_rejects_invalid_arguments(engine, call, error, message):
    with pytest.raises(error, match=message):
        call(engine)


def test_missing_library_error_names_build_command(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "LIBRARY", tmp_path / "absent.so")
    native.load_library.cache_clear()
    with pytest.raises(ImportError, match=r"python -m grt\.building\.engine"):
        Encoder()
