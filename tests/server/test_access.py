"""The API key, host and origin checks, and the `grt serve` command."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from grt.cli import main

pytest.importorskip("fastapi")
from grt.server.app import LOOPBACK_HOSTS

ORIGIN = "https://app.example.invalid"


def send_preflight(client, origin):
    headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,x-stainless-os",
    }
    return client.request("/v1/embeddings", method="OPTIONS", Origin=origin, **headers)


def test_requires_api_key_except_for_health(start_server):
    client = start_server(api_key="sesame")
    requests = [(path, {"inputs": "a"}) for path in ("/embed", "/", "/tokenize")]
    for path, body in [*requests, ("/v1/embeddings", {"input": "a"}), ("/v1/models", None), ("/info", None)]:
        keys = ["", "Bearer ", "Bearer sesam", "Bearer sésame", "sesame", "Bearer sesame"]
        assert [client.request(path, body, Authorization=key).status for key in keys] == [401] * 5 + [200]
    assert [client.request(path).status for path in ("/health", "/ping", "/")] == [200] * 3


def test_rejects_hosts_that_are_not_allowed(start_server):
    client = start_server(allowed_hosts=LOOPBACK_HOSTS)
    hosts = ["localhost:8000", "127.0.0.1", "[::1]:8000", "example.invalid", "127.0.0.1.example.invalid"]
    assert [client.request("/v1/models", Host=host).status for host in hosts] == [200, 200, 200, 403, 403]
    assert "API key" in client.request("/info", Host="example.invalid").json["error"]


def test_allows_no_origin_by_default(client):
    for response in (send_preflight(client, ORIGIN), client.request("/embed", {"inputs": "a"}, Origin=ORIGIN)):
        assert response.getheader("Access-Control-Allow-Origin") is None


def test_allows_only_named_origins(start_server):
    client = start_server(api_key="sesame", cors_origins=[ORIGIN])
    preflight = send_preflight(client, ORIGIN)
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Origin")) == (200, ORIGIN)
    assert "x-stainless-os" in preflight.getheader("Access-Control-Allow-Headers")
    assert send_preflight(client, "https://other.invalid").getheader("Access-Control-Allow-Origin") is None
    for key, status in (("sesame", 200), ("wrong", 401)):  # a page must be able to read errors too
        response = client.request("/embed", {"inputs": "a"}, Origin=ORIGIN, Authorization=f"Bearer {key}")
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, ORIGIN)
        assert "X-Truncated-Inputs" in response.getheader("Access-Control-Expose-Headers")


@pytest.mark.parametrize("origin", ["localhost:5173", "https://a.invalid/app", "https://*.a.invalid", "null", ""])
def test_command_rejects_malformed_origin(capsys, origin):
    with pytest.raises(SystemExit):
        main(["serve", "--cors-origin", origin])
    assert "is not an origin" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected_address", "message"),
    [
        ([], "127.0.0.1", "a mock"),
        (["--host", "0.0.0.0"], None, "GRT_API_KEY"),
        (["--host", "0.0.0.0", "--api-key", ""], None, "not empty"),
        (["--host", "0.0.0.0", "--api-key", "sesame"], "0.0.0.0", "a mock"),
        (["--host", "0.0.0.0", "--no-api-key"], "0.0.0.0", "a mock"),
    ],
)
def test_non_loopback_address_requires_key_or_opt_out(monkeypatch, capsys, arguments, expected_address, message):
    bound_addresses = [None]

    def create_server(address, **_):
        bound_addresses.append(address[0])
        raise OSError(1, "a mock")

    monkeypatch.delenv("GRT_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", create_server)
    assert main(["serve", *arguments]) == 1
    assert message in capsys.readouterr().err and bound_addresses[-1] == expected_address


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")
def test_command_finishes_requests_on_sigterm_and_logs_nothing(engine, create_client):
    code = "import sys, grt.cli; status = grt.cli.main(); sys.exit(status or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "serve", "--port", "0", "--device", "cpu"]
    command += ["--cors-origin", "HTTPS://App.example.invalid:443/"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"GRT_API_KEY": "sesame"}}
    texts = [f"private text {number}" for number in range(1000)]
    body = json.dumps({"inputs": texts}).encode()
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            client = create_client(int(process.stdout.readline().rpartition(":")[2].removesuffix("/v1\n")))
            with client.connect() as connection:
                headers = {"Content-Type": "application/json", "Content-Length": len(body)}
                connection.request("POST", "/embed", body[:10], headers | {"Authorization": "Bearer sesame"})
                assert client.request("/embed?private", {"inputs": "private"}).status == 401
                assert client.request("/embed", {"input": "private"}, Authorization="Bearer sesame").status == 422
                assert client.request("/health", Connection="Upgrade", Upgrade="h2c").status == 200
                assert send_preflight(client, ORIGIN).status == 200
                process.send_signal(signal.SIGTERM)
                time.sleep(0.3)
                connection.send(body[10:])
                np.testing.assert_allclose(json.load(connection.getresponse()), engine.encode(texts), atol=1e-6)
            assert process.communicate(timeout=60) == ("", "") and process.returncode == 0
        finally:
            process.kill()
