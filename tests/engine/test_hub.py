"""Checkpoints from a fake Hub on the loopback interface."""

import time

import pytest
from huggingface_hub import constants, hf_api

from grt.engine import Encoder, Unsupported

from .checkpoints import write_checkpoint

REPO_ID = "owner/model"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")  # the fake Hub imports it
    from ..publishing.fake_hub import FakeHub, Repo

    server = FakeHub()
    server.repos["model", REPO_ID] = Repo(private=False)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # huggingface_hub's backoff
    yield server
    server.stop()


def publish_checkpoint(hub, directory, branch="main", **options):
    files = {path.name: path.read_bytes() for path in write_checkpoint(directory, **options).iterdir()}
    hub.repos["model", REPO_ID].commit(branch, files | {"modeling_grt.py": b"raise SystemExit"})
    return directory


def list_cached_files(tmp_path):
    return [path.name for path in tmp_path.glob("cache/*/snapshots/*/*")]


def test_downloads_revision_without_code(hub, tmp_path):
    publish_checkpoint(hub, tmp_path / "main", coupling_std=0.2)
    directory = publish_checkpoint(hub, tmp_path / "v1", branch="v1")
    assert Encoder(REPO_ID, revision="v1").fingerprint == Encoder(directory).fingerprint
    assert sorted(list_cached_files(tmp_path)) == sorted(path.name for path in directory.iterdir())


def test_downloads_only_config_of_other_model(hub, tmp_path):
    publish_checkpoint(hub, tmp_path / "bert", model_type="bert")
    with pytest.raises(Unsupported, match=f"{REPO_ID} is not a GRT"):
        Encoder(REPO_ID)
    assert list_cached_files(tmp_path) == ["config.json"]


@pytest.mark.parametrize("failure", ["drop", 503, 429, 401])
def test_uses_cache_if_hub_fails(hub, tmp_path, failure):
    publish_checkpoint(hub, tmp_path / "model")
    hub.injected_errors[""] = failure
    with pytest.raises(OSError, match=f"{REPO_ID} is not a local directory, and did not load from the Hub"):
        Encoder(REPO_ID)
    hub.injected_errors.clear()
    expected = Encoder(REPO_ID).fingerprint
    hub.injected_errors[""] = failure
    assert Encoder(REPO_ID).fingerprint == expected


def test_uses_cache_after_one_timeout_if_hub_never_responds(hub, tmp_path, monkeypatch, caplog):
    publish_checkpoint(hub, tmp_path / "model")
    expected = Encoder(REPO_ID).fingerprint
    monkeypatch.setattr("grt.engine.hub._CACHED_TIMEOUT", 0.2)
    hub.injected_errors[""] = "stall"
    hub.requests.clear()
    with caplog.at_level("INFO", "grt"):
        assert Encoder(REPO_ID).fingerprint == expected
    assert len(hub.requests) == 1 and "ReadTimeout" in caplog.text


@pytest.mark.parametrize("failure", ["drop", 500, 403])
def test_failed_update_leaves_previous_snapshot_loadable(hub, tmp_path, monkeypatch, failure):
    publish_checkpoint(hub, tmp_path / "old")
    old_fingerprint = Encoder(REPO_ID).fingerprint
    new_fingerprint = Encoder(publish_checkpoint(hub, tmp_path / "new", coupling_std=0.2)).fingerprint
    for expected in (old_fingerprint, new_fingerprint):
        hub.injected_errors = {"GET .*safetensors": failure} if expected == old_fingerprint else {}
        assert Encoder(REPO_ID).fingerprint == expected
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            assert Encoder(REPO_ID).fingerprint == expected
