"""grt.Encoder's inputs, and its compatibility with the calls of sentence-transformers."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt.engine import Encoder, Unsupported
from grt.engine.scheduling import partition_texts

from .checkpoints import edit_json
from .layouts import GRT_MODULES, STOCK_MODULES, write_layout

TEXTS = ["a bad cab .", "", "z y x", "a cab"]
PROMPTS = {"prompts": {"query": "q : ", "document": "d : ", "other": "o "}, "default_prompt_name": "other"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Encoder(write_layout(tmp_path_factory.mktemp("model"), GRT_MODULES, model=PROMPTS), precision="float32")


@pytest.fixture
def load_reference(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GRT_KERNELS", "off")
    return lambda directory: grt.load(directory, device="cpu")


@pytest.mark.parametrize("library_name", ["pandas", "polars", "pyarrow"])
def test_rejects_data_frame(engine, library_name):
    library = pytest.importorskip(library_name)
    frame = (library.table if library_name == "pyarrow" else library.DataFrame)({"text": TEXTS})
    for call in (engine.encode, engine.encode_with_counts, lambda frame: engine.similarity(frame, "a")):
        with pytest.raises(TypeError, match=r'Pass one column of texts, such as df\["text"\]'):
            call(frame)


def test_accepts_series_and_arrays(engine):
    pandas = pytest.importorskip("pandas")
    expected = engine.encode(TEXTS)
    for texts in (pandas.Series(TEXTS, index=["columns", 0, 9, 3]), np.array(TEXTS), np.array(TEXTS, object)):
        assert np.array_equal(engine.encode(texts), expected)
        assert engine.similarity(texts, pandas.Series(list(expected))) == pytest.approx(expected @ expected.T, abs=1e-6)


@pytest.mark.parametrize(
    "texts", [{"text": "a"}, [{"text": "a"}], b"a", None, 7, [["a"], ["b"]], np.array([["1"], ["2"]]), [np.nan, "a"]]
)
def test_rejects_input_that_is_neither_texts_nor_vectors(engine, texts):
    with pytest.raises(TypeError, match=r"^texts.* must be"):
        engine.encode(texts)
    with pytest.raises(TypeError, match=r"^b.* must be"):
        engine.similarity("a", texts)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("padding", [" ", "\n", "\u200b", "\xa0"])
def test_words_are_read_beyond_long_padding(engine, padding, side):
    padded = f"{padding * 60_000} a cab {padding * 60_000}"
    vector, count = engine.encode_with_counts(padded, truncation_side=side)
    expected_vector, expected_count = engine.encode_with_counts("a cab")
    assert np.array_equal(vector, expected_vector) and count == expected_count
    assert np.array_equal(engine.encode(padded), expected_vector)


@given(st.lists(st.sampled_from("abcxyz"), max_size=12), st.integers(3, 9))
def test_truncation_keeps_selected_side_and_special_tokens(engine, words, max_length):
    limited = Encoder(engine.folder, precision="float32", max_seq_length=max_length)
    for side, kept_words in (("right", words[: max_length - 2]), ("left", words[2 - max_length :])):
        vector, count = limited.encode_with_counts(" ".join(words), prompt="", truncation_side=side)
        assert np.array_equal(vector, engine.encode(" ".join(kept_words), prompt=""))
        assert count == len(words) + 2


@given(st.lists(st.tuples(st.sampled_from(["a", "bad ", " ", ".", "\u200b"]), st.integers(1, 150)), max_size=12))
def test_partial_tokenization_equals_truncating_all_tokens(engine, runs):
    text = "".join(piece * count for piece, count in runs)
    limited = Encoder(engine.folder, max_seq_length=8)
    ids = [token[0] for token in limited.list_tokens("o " + text)]
    (actual,), _ = limited._tokenizer.tokenize_batch([text], 8, "o ")
    assert actual == ids[:-1][:7] + ids[-1:]
    assert limited.encode_rows([text])[1] == (len(ids) > 8)


@pytest.mark.parametrize("post_processor", ["kept", "removed"])
@pytest.mark.parametrize(
    "tokenizer_config",
    [{}, {"sep_token": None}, {"model_max_length": 5}, {"extra_special_tokens": ["[PAD]"], "pad_token": "[CLS]"}],
)
def test_excluded_prompt_matches_sentence_transformers(tmp_path, load_reference, tokenizer_config, post_processor):
    pooling = {"embedding_dimension": 32, "include_prompt": False}
    write_layout(tmp_path, GRT_MODULES, pooling=pooling, tokenizer=tokenizer_config)
    if post_processor == "removed":
        edit_json(tmp_path / "tokenizer.json", post_processor=None)
    reference = load_reference(tmp_path)
    engine = Encoder(tmp_path, precision="float32")
    for prompt in ("q [SEP]", "q [PAD] ", "q ? ", "q ", "a b c d e f "):  # "?" is [UNK]
        expected = reference.encode(TEXTS, prompt=prompt)
        assert engine.encode(TEXTS, prompt=prompt) == pytest.approx(expected, abs=2e-5), prompt


@pytest.mark.parametrize("function_name", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarity_function_matches_sentence_transformers(tmp_path, load_reference, function_name):
    write_layout(tmp_path, GRT_MODULES, model={"similarity_fn_name": function_name})
    reference = load_reference(tmp_path)
    engine = Encoder(tmp_path, precision="float32")
    a, b = np.random.default_rng(0).standard_normal((2, 4, 32), np.float32)
    assert engine.similarity(a, b[:3]) == pytest.approx(reference.similarity(a, b[:3]).numpy(), abs=1e-4)
    assert engine.similarity_pairwise(a, b) == pytest.approx(reference.similarity_pairwise(a, b).numpy(), abs=1e-4)
    assert engine.similarity(TEXTS, a) == pytest.approx(
        reference.similarity(reference.encode(TEXTS), a).numpy(), abs=1e-3
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"modules": GRT_MODULES, "model": {"similarity_fn_name": "dot", "truncate_dim": 8}},
        {"modules": STOCK_MODULES[:2], "model": {"similarity_fn_name": "dot"}, "pooling": {"pooling_mode": "mean"}},
        {"modules": GRT_MODULES, "model": {"similarity_fn_name": "maxsim"}},
    ],
)
def test_rejects_similarity_that_needs_unnormalized_vectors(tmp_path, layout):
    with pytest.raises(Unsupported, match="similarity_fn_name"):
        Encoder(write_layout(tmp_path, **layout)).similarity("a", "b")


@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
def test_calls_match_sentence_transformers(engine, load_reference, method):
    reference = load_reference(engine.folder)
    for options in (
        {"batch_size": 2, "show_progress_bar": False, "convert_to_numpy": True, "device": "cpu"},
        {"truncate_dim": 8, "normalize_embeddings": True, "precision": "float32"},
        {"truncate_dim": 8, "normalize_embeddings": False},
        {"prompt_name": "other", "convert_to_tensor": True},
        {"prompt": "z "},
    ):
        for texts in (TEXTS, TEXTS[0]):
            actual = getattr(engine, method)(texts, **options)
            expected = getattr(reference, method)(texts, **options)
            assert type(actual) is type(expected)
            np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert engine.get_embedding_dimension() == engine.get_sentence_embedding_dimension() == 32


def test_list_output_and_progress_bar(engine, capsys):
    rows = engine.encode(TEXTS, convert_to_numpy=False, show_progress_bar=True)
    assert isinstance(rows, list) and np.array_equal(rows, engine.encode(TEXTS))
    assert "4/4" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"device": "cuda"}, {"batch_size": 0}])
def test_rejects_unsupported_options(engine, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        engine.encode("a", **options)


def test_setting_max_seq_length_equals_passing_it(engine):
    changed = Encoder(engine.folder)
    original_fingerprint = changed.fingerprint
    changed.max_seq_length = 4
    expected = Encoder(engine.folder, max_seq_length=4)
    assert original_fingerprint != changed.fingerprint == expected.fingerprint
    assert np.array_equal(pickle.loads(pickle.dumps(changed)).encode(TEXTS), expected.encode(TEXTS))


def test_list_tokens_and_decode_ids(engine):
    tokens = [(2, "[CLS]", True), (4, "a", False), (3, "[SEP]", False), (3, "[SEP]", True)]
    assert engine.list_tokens("a [SEP]") == tokens
    assert engine.list_tokens("a [SEP]", add_special_tokens=False) == tokens[1:3]
    assert engine.decode_ids([2, 4, 3]) == "a"
    for token_id in (-1, 999, 2**40):
        with pytest.raises(ValueError, match=f"Token id {token_id} is not in"):
            engine.decode_ids([4, token_id])


@given(st.lists(st.integers(0, 40_000), max_size=40), st.integers(1, 16))
def test_partition_covers_each_text_once(lengths, thread_count):
    texts = ["a" * length for length in lengths]
    assert [text for chunk in partition_texts(texts, thread_count) for text in texts[chunk]] == texts


def test_dir_lists_public_names_that_can_be_loaded():
    assert {"Encoder", "Corpus", "embed_corpus"} <= set(grt.__all__) <= set(dir(grt))
    code = "import sys; sys.modules.update(sentence_transformers=None, torch=None, onnxruntime=None)\n"
    result = subprocess.run([sys.executable, "-c", code + "import grt; help(grt)"], capture_output=True, text=True)
    assert "class Encoder" in result.stdout, result.stderr
    pytest.importorskip("sentence_transformers")
    assert {"load", "GRTModel", "upload_model"} <= set(dir(grt))
