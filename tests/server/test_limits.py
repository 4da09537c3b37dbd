"""Load limits, timeouts, cancellation and backend failures."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("fastapi")
from grt.server.limits import Limits

JSON_HEADERS = {"Content-Type": "application/json"}


@pytest.fixture
def open_connection(start_server):
    """Return a function that opens a connection to a client's server, and optionally sends a request to /embed."""
    with ExitStack() as stack:

        def connect(client, body=None, receive_buffer_size=None):
            connection = stack.enter_context(client.connect())
            connection.sock = socket.socket()
            if receive_buffer_size:
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer_size)
            connection.sock.settimeout(30)
            connection.sock.connect(("127.0.0.1", client.port))
            if body:
                connection.request("POST", "/embed", json.dumps(body), JSON_HEADERS)
            return connection

        yield connect


def is_closed_by_server(connection):
    """Wait for the server to close the connection. An open one raises TimeoutError."""
    with suppress(ConnectionError):
        return connection.sock.recv(1) == b""
    return True


@pytest.mark.parametrize("limit", [{"max_pending_texts": 4}, {"max_pending_bytes": 4 * 21}])
def test_rejects_overload_and_batches_accepted_requests(start_server, engine, blocking_encoder, limit):
    texts = [f"text {number}" for number in range(10, 22)]
    client = start_server(blocking_encoder, Limits(**limit))
    with ThreadPoolExecutor(len(texts)) as threads:
        futures = [threads.submit(client.request, "/embed", {"inputs": text}) for text in texts]
        rejected = [future.result() for future in islice(as_completed(futures), 8)]
        health = client.request("/health")
        blocking_encoder.release.set()
    assert (health.status, health.json["error_type"]) == (503, "Unhealthy")
    assert {(response.status, response.getheader("Retry-After")) for response in rejected} == {(429, "1")}
    for text, future in zip(texts, futures, strict=True):
        if future.result() not in rejected:
            np.testing.assert_allclose(future.result().json, engine.encode([text]), atol=1e-6)
    assert sum(map(len, blocking_encoder.calls)) == 4 and len(blocking_encoder.calls) <= 2
    assert client.request("/embed", {"inputs": "a"}).status == 200


def test_accepts_900_concurrent_small_requests(start_server, engine, blocking_encoder, open_connection):
    client = start_server(blocking_encoder)
    texts = [f"chunk {number}" for number in range(900)]
    connections = [open_connection(client, {"inputs": text}) for text in texts]
    assert client.request("/health").status == 200
    blocking_encoder.release.set()
    responses = [connection.getresponse() for connection in connections]
    assert {response.status for response in responses} == {200}
    np.testing.assert_allclose([json.load(response)[0] for response in responses], engine.encode(texts), atol=1e-6)


@pytest.mark.parametrize("text_count", [1, 2000], ids=["queued", "partly-encoded"])
def test_disconnect_cancels_queued_work(start_server, blocking_encoder, open_connection, wait_until, text_count):
    client = start_server(blocking_encoder, Limits(max_pending_texts=text_count + 2))
    active = open_connection(client, {"inputs": ["first"] * text_count})
    wait_until(lambda: blocking_encoder.calls)
    queued = open_connection(client, {"inputs": ["abandoned"] * 2})
    wait_until(lambda: client.request("/health").status == 503)
    # Close one connection at a time, with a full queue, so that /health shows each cancellation.
    queued.close()
    wait_until(lambda: client.request("/health").status == 200)
    last = open_connection(client, {"inputs": ["last"] * 2})
    wait_until(lambda: client.request("/health").status == 503)
    active.close()
    wait_until(lambda: client.request("/health").status == 200)
    blocking_encoder.release.set()
    assert last.getresponse().status == 200
    assert blocking_encoder.calls[1:] == [["last", "last"]]


@pytest.fixture
def wide_encoder():
    """An encoder whose response to 2,048 texts, about 40 MB, exceeds any socket buffer."""
    return SimpleNamespace(
        dimension=1024,
        max_seq_length=512,
        pooling_mode="mean",
        encode_with_counts=lambda texts, **_: (np.full((len(texts), 1024), 0.1, np.float32), np.ones(len(texts))),
    )


def test_clients_that_never_read_do_not_block_others(start_server, wide_encoder, open_connection):
    client = start_server(wide_encoder)
    body = {"inputs": ["a" * 4091] * 2048}  # just under 8 MiB, so four of them fill max_pending_bytes
    for _ in range(4):
        assert open_connection(client, body, receive_buffer_size=4096).sock.recv(12) == b"HTTP/1.1 200"
    assert client.request("/embed", {"inputs": "a" * 100_000}).status == 200
    assert client.request("/health").status == 200


def test_write_timeout_frees_capacity(start_server, wide_encoder, open_connection, wait_until):
    client = start_server(wide_encoder, Limits(max_pending_texts=2048, write_timeout=1))
    connection = open_connection(client, {"inputs": ["a"] * 2048}, receive_buffer_size=4096)
    assert connection.sock.recv(12) == b"HTTP/1.1 200"
    assert client.request("/health").status == 503
    wait_until(lambda: client.request("/health").status == 200)
    assert len(client.request("/embed", {"inputs": ["a"] * 100}).json) == 100


def test_2048_idle_connections_do_not_block_others(client, open_connection):
    for _ in range(2048):
        open_connection(client)
    assert client.request("/embed", {"inputs": "a"}).status == 200
    assert client.request("/health").status == 200


def test_connection_limit_evicts_oldest_idle_connection(start_server, blocking_encoder, open_connection, wait_until):
    client = start_server(blocking_encoder, Limits(max_connections=3, header_timeout=600))
    busy = open_connection(client, {"inputs": "a"})
    wait_until(lambda: blocking_encoder.calls)
    oldest = open_connection(client)
    newer = open_connection(client)
    assert client.request("/health").status == 200
    assert is_closed_by_server(oldest)
    blocking_encoder.release.set()
    newer.request("GET", "/info")
    assert busy.getresponse().status == newer.getresponse().status == 200


def test_reports_503_while_all_connections_are_busy(start_server, blocking_encoder, open_connection, wait_until):
    client = start_server(blocking_encoder, Limits(max_connections=1))
    busy = open_connection(client, {"inputs": "a"})
    wait_until(lambda: blocking_encoder.calls)
    assert client.request("/health").status == 503
    assert "connections are busy" in client.request("/v1/embeddings", {"input": "a"}).json["error"]["message"]
    blocking_encoder.release.set()
    assert busy.getresponse().status == client.request("/health").status == 200


@pytest.mark.parametrize("is_reused", [False, True], ids=["new", "keep-alive"])
def test_partial_headers_do_not_extend_timeout(start_server, open_connection, wait_until, is_reused):
    client = start_server(limits=Limits(**{"keep_alive_timeout" if is_reused else "header_timeout": 0.3}))
    connection = open_connection(client)
    if is_reused:
        connection.request("GET", "/health")
        connection.getresponse().read()
    connection.send(b"POST /embed HTTP/1.1\r\nX-Padding: ")
    with pytest.raises(ConnectionError):
        wait_until(lambda: connection.send(b"x"), timeout=10)


def test_header_timeout_does_not_interrupt_a_request(start_server, blocking_encoder, open_connection):
    client = start_server(blocking_encoder, Limits(header_timeout=0.5))
    busy = open_connection(client, {"inputs": "a"})
    assert is_closed_by_server(open_connection(client))
    blocking_encoder.release.set()
    assert busy.getresponse().status == 200


def test_rejects_large_and_slow_bodies(start_server):
    client = start_server(limits=Limits(max_body_bytes=1000, body_timeout=0.2))
    response = client.request("/embed", b"", **{"Content-Length": "1001"})
    assert response.status == 413 and "1,000 bytes" in response.json["error"]
    assert "1,000 bytes" in client.request("/v1/embeddings", iter([b" " * 600] * 2)).json["error"]["message"]
    assert client.request("/embed", b"{", **{"Content-Length": "9"}).status == 408


def test_encoder_error_fails_one_request_and_logs_no_text(start_server, blocking_encoder, wait_until, caplog):
    client = start_server(blocking_encoder, Limits(max_pending_texts=3))
    with ThreadPoolExecutor() as threads:
        futures = [threads.submit(client.request, "/v1/embeddings", {"input": "first"})]
        wait_until(lambda: blocking_encoder.calls)
        futures += [threads.submit(client.request, "/v1/embeddings", {"input": t}) for t in ("private failure", "good")]
        wait_until(lambda: client.request("/health").status == 503)
        blocking_encoder.release.set()
    assert [future.result().status for future in futures] == [200, 500, 200]
    assert "RuntimeError" in caplog.text and "private" not in caplog.text + str(futures[1].result().json)
    assert client.request("/embed", {"inputs": "private failure"}).json["error_type"] == "Backend"
    assert client.request("/health").status == 200


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_never_sends_non_finite_vectors(start_server, wide_encoder, value):
    def encode_with_counts(texts, **_):
        vectors = np.zeros((len(texts), 1024), np.float32)
        vectors[-1, 7] = value
        return vectors, np.ones(len(texts))

    wide_encoder.encode_with_counts = encode_with_counts
    client = start_server(wide_encoder)
    for encoding in ("float", "base64"):
        response = client.request("/v1/embeddings", {"input": ["a"] * 100, "encoding_format": encoding})
        assert response.status == 500 and "NaN or infinity" in response.json["error"]["message"]
    assert client.request("/embed", {"inputs": "a"}).status == 424
    assert client.request("/health").status == 503
