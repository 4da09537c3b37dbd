import http.client
import json
import threading
import time
from contextlib import ExitStack, closing

import pytest

import grt


class Client:
    """A minimal HTTP client for a server on a loopback port."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def request(self, path, body=None, method=None, **headers):
        """Send a request on a new connection. Return the response, with a JSON body parsed strictly as `json`."""
        content = json.dumps(body) if isinstance(body, dict | list) else body
        with self.connect() as connection:
            method = method or ("GET" if body is None else "POST")
            connection.request(method, path, content, {"Content-Type": "application/json"} | headers)
            response = connection.getresponse()
            content = response.read()
            if response.getheader("Content-Type") == "application/json":
                response.json = json.loads(content, parse_constant=pytest.fail)
            return response


class BlockingEncoder:
    """Wraps the engine, records its calls, and blocks them until `release` is set."""

    def __init__(self, engine):
        self.engine = engine
        self.dimension = engine.dimension
        self.max_seq_length = engine.max_seq_length
        self.pooling_mode = engine.pooling_mode
        self.release = threading.Event()
        self.calls = []

    def encode_with_counts(self, texts, **options):
        self.calls.append(texts)
        assert self.release.wait(120)
        if "private failure" in texts:
            raise RuntimeError(texts)
        return self.engine.encode_with_counts(texts, **options)


@pytest.fixture(scope="session")
def engine():
    return grt.Encoder()


@pytest.fixture
def create_client():
    return Client


@pytest.fixture
def wait_until():
    def poll_condition(condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"the condition is still false after {timeout} seconds"
            time.sleep(0.01)

    return poll_condition


@pytest.fixture
def start_server(engine, monkeypatch, wait_until):
    """Return a function that starts a server thread on a free loopback port, and returns a `Client` for it."""
    pytest.importorskip("uvicorn")
    from grt.server.app import create_app
    from grt.server.listener import create_listener, create_server

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:

        def start_thread(encoder=engine, limits=None, **options):
            listener = stack.enter_context(create_listener("127.0.0.1", 0, loopback_only=True))
            server = create_server(create_app(encoder, limits=limits, **options), limits)
            thread = threading.Thread(target=server.run, args=([listener],))
            client = Client(listener.getsockname()[1])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            wait_until(lambda: server.started or not thread.is_alive())
            return client

        yield start_thread


@pytest.fixture
def client(start_server):
    return start_server()


@pytest.fixture
def blocking_encoder(engine, start_server):
    """Depends on `start_server`, so that it is released before the server is stopped."""
    encoder = BlockingEncoder(engine)
    yield encoder
    encoder.release.set()
