import sys
from types import SimpleNamespace

import numpy as np
import pytest

import grt
from grt.corpus import encoders
from grt.corpus.encoders import encode_documents, encode_queries, has_accelerator, open_encoder
from grt.corpus.torch_encoder import TorchEncoder

TEXTS = ["rain", "", "A man plays the guitar.", "half \ud83d of an emoji", "the " * 600]


@pytest.fixture
def static_model(tmp_path):
    """Save a static embedding model with a query prompt and unnormalized vectors."""
    sentence_transformers = pytest.importorskip("sentence_transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "rain": 1, "find": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    table = sentence_transformers.sentence_transformer.modules.StaticEmbedding(
        tokenizer, 3 * np.eye(3, dtype=np.float32)
    )
    sentence_transformers.SentenceTransformer(modules=[table], prompts={"query": "find "}).save(
        str(tmp_path / "table"), create_model_card=False
    )
    return tmp_path / "table"


@pytest.mark.parametrize("name", [None, "shipped"])
def test_grt_on_cpu_uses_engine(name):
    assert isinstance(open_encoder(name, "cpu"), grt.Encoder)


def test_falls_back_to_pytorch_with_same_results(monkeypatch):
    pytest.importorskip("torch")
    engine = grt.Encoder(precision="float32")

    def raise_import_error(*_):
        raise ImportError("no native library")

    monkeypatch.setattr(encoders, "Encoder", raise_import_error)
    fallback = open_encoder("shipped", "cpu")
    assert isinstance(fallback, TorchEncoder)
    fallback.model[0].precision = "float32"
    assert (fallback.dimension, fallback.max_seq_length) == (engine.dimension, engine.max_seq_length)
    for texts in (TEXTS, "rain", []):
        for actual, expected in zip(
            *(encoder.encode_with_counts(texts, 64) for encoder in (fallback, engine)), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)
    np.testing.assert_allclose(fallback.similarity("rain", TEXTS), engine.similarity("rain", TEXTS), atol=1e-4)


def test_other_model_uses_its_prompts_and_embed_keeps_its_scale(static_model, tmp_path):
    encoder = open_encoder(static_model, "cpu")
    np.testing.assert_allclose(encode_documents(encoder, ["rain"]), [[0, 1, 0]])
    np.testing.assert_allclose(encode_queries(encoder, ["rain"]), [[0, 0.5**0.5, 0.5**0.5]], atol=1e-6)
    assert encoder.encode_with_counts(["rain \udce9 rain"])[1].tolist() == [3]
    assert encoder.encode_with_counts(["rain"], prompt_name="query")[1].tolist() == [2]
    (tmp_path / "in.txt").write_text("rain")
    grt.embed_corpus(encoder.model, grt.Corpus(tmp_path / "in.txt"), tmp_path / "out.npy")
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), [[0, 3, 0]])


@pytest.mark.parametrize(
    ("library", "has_driver", "expected"),
    [("cpu", True, False), ("cuda", False, False), ("cuda", True, True), ("hip", False, True), ("xpu", False, True)],
)
def test_torch_is_queried_only_if_its_libraries_support_a_gpu(tmp_path, monkeypatch, library, has_driver, expected):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / f"libtorch_{library}.so").touch()
    torch = SimpleNamespace(accelerator=SimpleNamespace(is_available=lambda: True))
    torch.__spec__ = SimpleNamespace(origin=str(tmp_path / "__init__.py"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", torch)
        patch.setattr(sys, "platform", "linux")
        patch.setattr("os.path.exists", lambda _: has_driver)
        assert has_accelerator() == expected


def test_torch_encoder_matches_engine_on_truncation_side_and_tokens():
    pytest.importorskip("torch")
    engine = grt.Encoder(precision="float32")
    adapter = TorchEncoder(grt.load(device="cpu", precision="float32"))
    texts = ["rain " * 600 + "sun " * 300, " " * 60_000 + "rain"]
    for side in ("left", None, "right"):
        actual = adapter.encode_with_counts(texts, truncation_side=side)
        expected = engine.encode_with_counts(texts, truncation_side=side)
        np.testing.assert_allclose(actual[0], expected[0], atol=1e-4)
        assert actual[1].tolist() == expected[1].tolist()
    assert adapter.list_tokens(TEXTS[3]) == engine.list_tokens(TEXTS[3])
    assert adapter.decode_ids([token[0] for token in adapter.list_tokens("light rain")]) == "light rain"
    assert (adapter.prompts, adapter.get_prompt()) == (engine.prompts, engine.get_prompt())
    assert adapter.pooling_mode == engine.pooling_mode == "circular"


def test_torch_encoder_rejects_mapping_and_names_non_finite_weight(static_model):
    encoder = open_encoder(static_model, "cpu")
    with pytest.raises(TypeError, match="got dict"):
        encoder.encode({"text": "rain"})
    encoder.model[0].embedding.weight.data[1] = np.nan
    with pytest.raises(FloatingPointError, match=r"0\.embedding\.weight contains NaN"):
        encoder.encode("rain")
