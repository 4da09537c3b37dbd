"""Tokenization in the sentence-transformers module."""

import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sentence_transformers.base.modules import Transformer
from transformers import AutoTokenizer, BertTokenizer

import grt
from grt.tokenization_grt import tokenize_and_truncate

TEXTS = ["rain", "A longer sentence, which has many more words in it than the first one."]
# The first takes the fast path, and the second the stock path.
BOTH_PATHS = pytest.mark.parametrize("options", [{}, {"processing_kwargs": {"text": {"max_length": 64}}}], ids=str)


def assert_features_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(np.array_equal(actual[key], expected[key]) for key in actual)


@given(
    texts=st.lists(st.text(max_size=40), max_size=4), prompt=st.sampled_from([None, "query: "]), pad_left=st.booleans()
)
def test_fast_path_matches_stock_preprocess(encoder, monkeypatch, texts, prompt, pad_left):
    monkeypatch.setattr(encoder.tokenizer, "padding_side", "left" if pad_left else "right")
    texts = [*texts, "one word at least [PAD]"]
    assert_features_equal(encoder[0].preprocess(texts, prompt), Transformer.preprocess(encoder[0], texts, prompt))


@BOTH_PATHS
def test_preprocess_is_independent_of_concurrent_tokenizer_calls(encoder, options):
    expected = encoder.preprocess(TEXTS, **options)
    done = threading.Event()
    interval = sys.getswitchinterval()

    def call_tokenizer():
        while not done.is_set():
            encoder.tokenizer(TEXTS, padding=True)
            encoder.tokenizer(TEXTS, truncation=True, max_length=2)

    thread = threading.Thread(target=call_tokenizer)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(300):
            assert_features_equal(encoder.preprocess(TEXTS, **options), expected)
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)


@BOTH_PATHS
def test_preprocess_does_not_modify_shared_tokenizer(encoder, options):
    encoder.tokenizer(TEXTS, padding="max_length", truncation=True, max_length=3)
    encoder.preprocess(TEXTS, **options)
    backend = encoder.tokenizer.backend_tokenizer
    assert (backend.padding["length"], backend.truncation["max_length"]) == (3, 3)


def test_tokenizer_changes_take_effect():
    module = grt.load(device="cpu")[0]
    module.preprocess(TEXTS)
    module.tokenizer.add_tokens(["grtgrt", "<two words>"])
    module.tokenizer.backend_tokenizer.normalizer = None
    module.tokenizer.truncation_side = "left"
    module.max_seq_length = 5
    texts = [*TEXTS, "Rain <two words> grtgrt"]
    assert_features_equal(module.preprocess(texts), Transformer.preprocess(module, texts))
    assert module.preprocess(texts[2:])["input_ids"][0, -1] == len(module.tokenizer) - 2


def test_pad_to_multiple_of(encoder):
    features = encoder.preprocess(TEXTS, processing_kwargs={"text": {"pad_to_multiple_of": 32}})
    assert features["input_ids"].shape == (2, 32)


@BOTH_PATHS
@pytest.mark.parametrize(
    ("text", "repaired"), [("rain \ud83d fell", "rain \ufffd fell"), ("\udcff", "\ufffd"), ("a \ud83d\ude00", "a 😀")]
)
def test_lone_surrogates_become_replacement_character(encoder, options, text, repaired):
    assert_array_equal(
        encoder.encode([text], prompt=text, **options), encoder.encode([repaired], prompt=repaired, **options)
    )
    assert_features_equal(
        encoder.preprocess([("rain", text)], **options), encoder.preprocess([("rain", repaired)], **options)
    )


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("filler", [" ", "\n\t", "\u200b", "\x00"], ids=ascii)
def test_reads_words_beyond_a_long_run_of_ignored_characters(encoder, monkeypatch, filler, side):
    monkeypatch.setattr(encoder.tokenizer, "truncation_side", side)
    padding = filler * 60_000
    assert_features_equal(encoder.preprocess([padding + TEXTS[1] + padding]), encoder.preprocess([TEXTS[1]]))


@given(
    parts=st.lists(st.sampled_from(["rain ", "unbelievable", " " * 190, "\u200b" * 450, "x" * 70]), max_size=30),
    max_length=st.integers(3, 8),
    side=st.sampled_from(["right", "left"]),
    prompt=st.sampled_from([None, "query: ", "query: [SEP]"]),
)
def test_long_texts_with_special_tokens_match_stock_preprocess(wordpiece_module, parts, max_length, side, prompt):
    wordpiece_module.max_seq_length = max_length
    wordpiece_module.tokenizer.truncation_side = side
    wordpiece_module._prompt_length_mapping.clear()  # the stock method's cache ignores both settings
    texts = ["".join(parts), "rain"]
    actual = wordpiece_module.preprocess(texts, prompt)
    assert_features_equal(actual, Transformer.preprocess(wordpiece_module, texts, prompt))


@pytest.fixture(scope="module")
def wordpiece_module():
    """Return a module whose tokenizer adds [CLS] and [SEP], and maps a long word to one [UNK]."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "un", "##believable", "query", ":", "x", "##x"]
    module = grt.load(device="cpu")[0]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    module.processor = BertTokenizer(vocabulary, model_input_names=["input_ids", "attention_mask"])
    return module


@settings(max_examples=200)
@given(
    parts=st.lists(
        st.text(st.characters(codec="ascii"), max_size=6)
        | st.sampled_from(["The ", "Guitarists", "don't", "a_b", "[PAD]", "[pad]", "##s", "\r\n", "\u212a", "\xe9"]),
        max_size=8,
    )
)
def test_word_lookup_matches_backend(encoder, parts):
    texts = ["".join(parts), *parts]
    expected = encoder.tokenizer(texts)["input_ids"]
    assert tokenize_and_truncate(encoder.tokenizer, texts) == expected


def test_word_lookup_follows_added_tokens(root):
    tokenizer = AutoTokenizer.from_pretrained(root, trust_remote_code=True)
    texts = ["Cafe in NEW\tyork", "unGRTlike", "plain text"]
    for token in ("grt", "New York", "caf\xe9 in"):
        tokenizer.add_tokens([token])
        assert tokenize_and_truncate(tokenizer, texts) == tokenizer(texts)["input_ids"]
