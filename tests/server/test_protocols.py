"""Real clients, and the validation that both protocols share."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from hypothesis import given
from hypothesis import strategies as st

TEXTS = ["A man plays the guitar.", "It rains.", "naïve 😀"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 64}])
def test_openai_client(client, engine, options):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as openai_client:
        for texts in (TEXTS, TEXTS * 50, TEXTS[0]):
            response = openai_client.embeddings.create(input=texts, model="grt", **options)
            vectors, counts = engine.encode_with_counts(np.atleast_1d(texts).tolist(), options.get("dimensions"))
            np.testing.assert_allclose([item.embedding for item in response.data], vectors, atol=1e-6)
            assert [item.index for item in response.data] == list(range(len(vectors)))
            assert response.usage.prompt_tokens == response.usage.total_tokens == counts.sum()
        models = openai_client.models
        assert [model.id for model in models.list()] == [models.retrieve("grt").id] == [response.model]
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            openai_client.embeddings.create(input=[[9906, 1917]], model="grt")


def test_langchain_client(client, engine):
    langchain = pytest.importorskip("langchain_openai")
    embeddings = langchain.OpenAIEmbeddings(
        base_url=f"{client.url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    np.testing.assert_allclose(embeddings.embed_documents(TEXTS * 400), engine.encode(TEXTS * 400), atol=1e-6)
    np.testing.assert_allclose(embeddings.embed_query(TEXTS[0]), engine.encode(TEXTS[0]), atol=1e-6)


def test_hugging_face_inference_client(start_server, engine):
    url = start_server(api_key="sesame").url
    with InferenceClient(url, api_key="sesame") as client:
        np.testing.assert_allclose(client.feature_extraction(TEXTS), engine.encode(TEXTS), atol=1e-6)
        vectors = client.feature_extraction(TEXTS[0], normalize=True, truncate=True, dimensions=64)
        np.testing.assert_allclose(vectors, engine.encode(TEXTS[:1], 64), atol=1e-6)
    with InferenceClient(url, api_key="sesame", provider="hf-inference") as client:
        assert client.health_check() and client.get_endpoint_info()["model_id"] == "grt"


@pytest.mark.parametrize("is_chunked", [False, True])
def test_reads_body_of_h2c_upgrade_request(client, engine, is_chunked):
    """Java's HttpClient sends these headers on every cleartext request by default."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    with client.connect() as connection:
        for text in TEXTS:
            body = json.dumps({"inputs": text}).encode()
            content = iter([body[:5], body[5:]]) if is_chunked else body
            connection.request("POST", "/embed", content, headers | {"Content-Type": "application/json"})
            response = connection.getresponse()
            assert (response.status, response.will_close) == (200, False)
            np.testing.assert_allclose(json.load(response), engine.encode([text]), atol=1e-6)


@given(st.lists(st.text(st.characters(), min_size=1), min_size=1, max_size=70), st.none() | st.integers(1, 64))
def test_embed_returns_engine_vectors(client, engine, texts, dimensions):
    texts[0] += "\ud83d"  # JavaScript produces lone surrogates when it slices a string
    response = client.request("/embed", {"inputs": texts, "dimensions": dimensions})
    np.testing.assert_allclose(response.json, engine.encode(texts, dimensions), atol=1e-5)


def test_serves_pytorch_model(start_server, encoder, engine):
    from grt.corpus.encoders import as_encoder

    client = start_server(as_encoder(encoder))
    response = client.request("/embed", {"inputs": TEXTS})
    np.testing.assert_allclose(response.json, encoder.encode(TEXTS, normalize_embeddings=True), atol=1e-5)
    engine_client = start_server(engine)
    assert (
        client.request("/tokenize", {"inputs": TEXTS}).json
        == engine_client.request("/tokenize", {"inputs": TEXTS}).json
    )
    body = {"inputs": "rain " * 600 + "sun " * 600, "truncation_direction": "left"}
    assert np.vdot(client.request("/embed", body).json, engine_client.request("/embed", body).json) > 0.9999


@pytest.mark.parametrize(
    ("texts", "options", "statuses", "tei_type", "message"),
    [
        ([], {}, (400, 400), "Empty", "empty list"),
        ("", {}, (400, 400), "Empty", "input 0 is empty"),
        (["private", ""], {}, (400, 400), "Empty", "input 1 is empty"),
        (["private", None], {}, (400, 422), "Validation", "input 1 is not a string"),
        ([1, 2], {}, (400, 400), "Validation", "check_embedding_ctx_length"),
        ("private", {"dimensions": 0}, (400, 422), "Validation", "dimensions"),
        ("private", {"dimensions": 99999}, (400, 422), "Validation", "at most the model's"),
        (["private"] * 2049, {}, (413, 422), "Validation", "2,048 texts"),
    ],
)
def test_invalid_input_uses_each_protocols_error_format(client, texts, options, statuses, tei_type, message):
    openai = client.request("/v1/embeddings", {"input": texts} | options)
    tei = client.request("/embed", {"inputs": texts} | options)
    compatible = client.request("/embeddings", {"input": texts} | options)
    assert (openai.status, tei.status) == statuses
    assert set(openai.json["error"]) == {"message", "type", "param", "code"}
    assert tei.json == {"error": openai.json["error"]["message"], "error_type": tei_type}
    assert compatible.json == {"message": tei.json["error"], "code": tei.status, "type": tei_type}
    assert message in tei.json["error"] and "private" not in tei.json["error"]


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe{", b"[]", b"{}", b"[" * 500_000], ids=range(6))
def test_rejects_malformed_body(client, body):
    response = client.request("/v1/embeddings", body)
    assert (response.status, response.json["error"]["type"]) == (400, "invalid_request_error")


def test_rejects_wrong_content_type_prompt_and_route(client):
    assert "Content-Type" in client.request("/embed", {"inputs": "a"}, **{"Content-Type": "text/plain"}).json["error"]
    assert "prompt_name" in client.request("/embed", {"inputs": "a", "prompt_name": "missing"}).json["error"]
    assert [client.request(path).status for path in ("/v1/embeddings", "/v2", "/v1/models/other")] == [405, 404, 404]


@pytest.mark.slow
def test_responses_conform_to_openapi_schema(client, tmp_path):
    pytest.importorskip("schemathesis")
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    arguments = ["run", f"{client.url}/openapi.json", "--checks", checks, "--max-examples", "40", "--seed", "1"]
    arguments += ["--suppress-health-check", "all", "--request-timeout", "120"]
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"NO_COLOR": "1"})
    assert result.returncode == 0 and "Tested: 14" in result.stdout, result.stdout + result.stderr
