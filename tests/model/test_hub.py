"""`grt.load` and `save_pretrained` with a fake Hub on the loopback interface."""

import huggingface_hub.hf_api
import pytest
from huggingface_hub import constants
from numpy.testing import assert_allclose
from transformers.utils.hub import hf_api

import grt

from ..publishing.conftest import hub  # noqa: F401  (every test here then uses a fake Hub)
from ..publishing.fake_hub import Repo
from .small_model import TEXTS, compute_expected_for_texts

REPO_ID = "owner/model"


@pytest.fixture
def server(hub, checkpoint_directory, tmp_path, monkeypatch):  # noqa: F811
    """Return the fake Hub, with the small checkpoint as `REPO_ID`."""
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(hf_api(), "endpoint", hub.url)  # transformers keeps its own client
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    paths = filter(lambda path: path.is_file(), checkpoint_directory.rglob("*"))
    hub.repos["model", REPO_ID] = Repo(private=False)
    files = {path.relative_to(checkpoint_directory).as_posix(): path.read_bytes() for path in paths}
    hub.repos["model", REPO_ID].commit("main", files)
    return hub


def encode_from_hub():
    return grt.load(REPO_ID, device="cpu", precision="float32").encode(TEXTS)


@pytest.mark.parametrize("failure", ["stall", "drop", 503])
def test_loads_cached_model_after_one_failed_request(server, model, monkeypatch, failure):
    encode_from_hub()
    monkeypatch.setattr("grt.engine.hub._CACHED_TIMEOUT", 0.2)
    server.injected_errors[""] = failure
    server.requests.clear()
    assert_allclose(encode_from_hub(), compute_expected_for_texts(model, TEXTS), atol=1e-5)
    assert len(server.requests) == 1


def test_failed_update_leaves_cached_model_loadable(server, model):
    encode_from_hub()
    repo = server.repos["model", REPO_ID]
    repo.commit("main", repo.get_files() | {"model.safetensors": b"new weights"})
    server.injected_errors["GET .*safetensors"] = 500
    assert_allclose(encode_from_hub(), compute_expected_for_texts(model, TEXTS), atol=1e-5)


def test_uncached_model_reports_the_hub_error(server):
    server.injected_errors[""] = 503
    with pytest.raises(OSError, match=f"(?s){REPO_ID} is not a local directory, and did not load from the Hub.*503"):
        encode_from_hub()


def test_save_pretrained_pushes_modules_config(server, model, tmp_path):
    model.save_pretrained(tmp_path / "pushed", push_to_hub=True, repo_id="me/pushed")
    expected = {"model.safetensors", "modules.json", "1_Pooling/config.json", "pooling_circular.py"}
    assert server.repos["model", "me/pushed"].get_files().keys() >= expected
