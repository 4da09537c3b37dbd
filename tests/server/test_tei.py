"""The routes and options of text-embeddings-inference."""

import numpy as np
import pytest
import tokenizers
from hypothesis import assume, given
from hypothesis import strategies as st

TEXTS = ["A man plays the guitar.", "It rains.", "naïve 😀"]


def test_route_aliases_return_same_response(client):
    expected = client.request("/embed", {"inputs": TEXTS}).json
    assert client.request("/", {"inputs": TEXTS}).json == expected
    assert client.request("/invocations", {"inputs": TEXTS}).json == expected
    assert [item["embedding"] for item in client.request("/embeddings", {"input": TEXTS}).json["data"]] == expected


def test_info_describes_model_and_limits(start_server, engine):
    client = start_server(model_name="my-model")
    info = client.request("/info").json
    assert info["model_id"] == info["served_model_name"] == "my-model"
    assert info["model_type"] == {"embedding": {"pooling": "circular"}}
    assert (info["max_input_length"], info["auto_truncate"]) == (engine.max_seq_length, True)
    sizes = (info["max_client_batch_size"], info["max_client_batch_size"] + 1)
    assert [client.request("/embed", {"inputs": ["a"] * size, "dimensions": 1}).status for size in sizes] == [200, 422]


def test_similarity_returns_cosines(client, engine):
    response = client.request("/similarity", {"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS}})
    np.testing.assert_allclose(response.json, engine.similarity(TEXTS[0], TEXTS)[0], atol=1e-5)
    assert client.request("/similarity", {"inputs": {"source_sentence": "a", "sentences": []}}).status == 400


@pytest.mark.parametrize(
    ("direction", "kept_word"), [(None, "rain "), ("Right", "rain "), ("Left", "sun "), ("left", "sun ")]
)
def test_truncates_on_requested_side(client, engine, direction, kept_word):
    limit = engine.max_seq_length
    body = {"inputs": ["snow", "rain " * limit + "sun " * limit], "truncation_direction": direction}
    response = client.request("/embed", body)
    np.testing.assert_allclose(response.json, engine.encode(["snow", kept_word * limit]), atol=1e-6)
    assert response.getheader("X-Truncated-Inputs") == "1"


def test_reports_truncation_unless_forbidden(client, engine):
    texts = ["rain", "sun " * 2000]
    response = client.request("/v1/embeddings", {"input": texts[1]})
    assert response.getheader("X-Truncated-Inputs") == "1"
    assert response.json["usage"]["total_tokens"] == engine.max_seq_length
    assert client.request("/embed", {"inputs": "rain", "truncate": False}).status == 200
    response = client.request("/embed", {"inputs": texts, "truncate": False})
    assert response.status == 422 and response.json["error"].startswith("input 1 has")


@pytest.mark.parametrize("padding", [" ", "\n", "\u200b", "\0"], ids=ascii)
def test_truncate_false_never_drops_words_after_padding(client, engine, padding):
    for text, direction in ((padding * 60_000 + "heavy rain", "Right"), ("heavy rain" + padding * 60_000, "Left")):
        response = client.request("/embed", {"inputs": text, "truncate": False, "truncation_direction": direction})
        if response.status != 422:
            np.testing.assert_allclose(response.json, engine.encode(["heavy rain"]), atol=1e-6)


def test_tokenize_returns_source_text_and_byte_offsets(client, engine):
    (tokens,) = client.request("/tokenize", {"inputs": " Café, RAIN"}).json
    spans = [(token["text"], token["start"], token["stop"], token["special"]) for token in tokens]
    assert spans == [("Café", 1, 6, False), (",", 6, 7, False), ("RAIN", 8, 12, False)]
    ids = [token["id"] for token in tokens]
    assert client.request("/decode", {"ids": ids}).json == ["cafe, rain"]
    assert client.request("/decode", {"ids": [ids[:1], ids[2:]]}).json == ["cafe", "rain"]
    (tokens,) = client.request("/tokenize", {"inputs": "a😀😀 b"}).json
    spans = dict.fromkeys((token["text"], token["start"], token["stop"]) for token in tokens)
    assert list(spans) == [("a", 0, 1), ("😀", 1, 5), ("😀", 5, 9), ("b", 10, 11)]
    assert len(client.request("/tokenize", {"inputs": "sun " * 2000}).json[0]) == 2000 > engine.max_seq_length


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/tokenize", {"inputs": ""}, 400),
        ("/tokenize", {"inputs": []}, 400),
        ("/tokenize", {"inputs": "a" * 500_001}, 422),
        ("/tokenize", {"inputs": "a", "prompt_name": "missing"}, 422),
        ("/decode", {"ids": []}, 400),
        ("/decode", {"ids": [-1]}, 422),
        ("/decode", {"ids": [2**31]}, 422),
    ],
    ids=range(7),
)
def test_tokenizer_routes_reject_invalid_input(client, path, body, status):
    response = client.request(path, body)
    assert (response.status, response.json["error_type"]) == (status, "Empty" if status == 400 else "Validation")


@pytest.fixture
def reference_tokenizer(engine):
    if not hasattr(tokenizers.Tokenizer, "encode"):
        pytest.skip("tokenizers 1.0 reports no offsets")
    return tokenizers.Tokenizer.from_file(str(engine.folder / "tokenizer.json"))


@given(
    st.lists(
        st.text(st.characters(max_codepoint=0x24F), min_size=1)
        | st.sampled_from(["Unbelievably", "##a", " 中文 ", "é😀", "한국어", "[UNK]"]),
        min_size=1,
    )
)
def test_tokenize_matches_tokenizer_offsets(client, reference_tokenizer, parts):
    text = "".join(parts)
    expected = reference_tokenizer.encode(text)
    assume("<0x23>" not in expected.tokens)  # tokenizers 0.23 shifts offsets after a byte-encoded "##"
    (tokens,) = client.request("/tokenize", {"inputs": text}).json
    assert [token["id"] for token in tokens] == expected.ids
    offsets = [tuple(len(text[:index].encode()) for index in span) for span in expected.offsets]
    assert [(token["start"], token["stop"]) for token in tokens] == offsets
