import types

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from .fake_hub import TOKEN, FakeHub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Start a fake Hub on loopback, and direct all of huggingface_hub's requests to it."""
    server = FakeHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    download_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"  # computed at import time
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", download_url)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(_http, "time", types.SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))  # retries
    huggingface_hub.close_session()
    yield server
    server.stop()


@pytest.fixture
def cpu_build():
    from grt.building.kernel import get_cached_build

    return get_cached_build("cpu")
