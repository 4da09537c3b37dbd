"""Tests the real client against the fake Hub: one commit on success, and a rollback with a clear error on failure."""

import os
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import _http, httpx

from grt.publishing import hub as hub_module
from grt.publishing.hub import Destination, PublishError, connect

from .fake_hub import LFS_PART_SIZE, LFS_THRESHOLD

MODEL = Destination("me/model")
KERNEL = Destination("me/kernels", "kernel", "v1")
FILES = {
    "config.json": b"{}",
    "directory/one-part.bin": np.random.default_rng(0).bytes(LFS_THRESHOLD),
    "model.safetensors": np.random.default_rng(0).standard_normal(LFS_PART_SIZE // 2, np.float32).tobytes()
    + b"abc" * 99_999,
}


@pytest.fixture
def staging_directory(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "staged" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "staged" / name).write_bytes(content)
    return tmp_path / "staged"


def publish(staging_directory, destination=MODEL, public=False, replaces=()):
    with connect() as client:
        return client.publish(staging_directory, destination, "Upload", public, replaces)


@pytest.mark.parametrize("destination", [MODEL, KERNEL])
def test_uploads_small_and_large_files_in_one_commit(hub, staging_directory, destination):
    result = publish(staging_directory, destination)
    repo = hub.repos[destination.repo_type, destination.repo_id]
    assert repo.get_files(destination.branch).items() >= FILES.items()
    assert (len(repo.commits), repo.branches[destination.branch]) == (2, result.commit)
    assert repo.private and result.private
    assert len(hub.parts) == 3


def test_uploads_large_files_through_xet(hub, staging_directory, tmp_path):
    script = f"""
from pathlib import Path
from grt.publishing.hub import Destination, connect
with connect() as client:
    client.publish(Path({str(staging_directory)!r}), Destination("me/model"), "Upload", False, [])
"""  # a subprocess, because hf_xet fixes its cache directory and session on first use
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_HUB_")}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HF_HOME": str(tmp_path)}, check=True)
    repo = hub.repos["model", "me/model"]
    assert repo.get_files().items() >= FILES.items()
    assert len(repo.commits) == 2
    assert hub.xorbs and not hub.parts


def test_second_upload_deletes_only_replaced_files_and_keeps_visibility(hub, staging_directory):
    assert not publish(staging_directory, public=True).private
    repo = hub.repos["model", "me/model"]
    repo.commit("main", repo.get_files() | {"old.safetensors": b"x", "notes.txt": b"mine"})
    assert not publish(staging_directory, replaces=["*.safetensors"]).private
    assert repo.get_files().keys() == {".gitattributes", "notes.txt", *FILES}
    assert publish(staging_directory).commit == repo.branches["main"]
    assert len(repo.commits) == 4


@pytest.mark.parametrize(("token", "message"), [("", "no Hugging Face token"), ("hf_old", "does not accept the token")])
def test_rejects_missing_or_invalid_token(hub, staging_directory, monkeypatch, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(PublishError, match=message):
        publish(staging_directory)
    assert not hub.repos


@pytest.mark.parametrize(
    ("request_pattern", "injected_error", "message"),
    [
        ("repos/create", 403, "could not create me/kernels: the Hub denied access.*approved accounts"),
        ("POST .*/branch/", 403, "write access.*Nothing was published"),
        ("/preupload/", 429, "rate limit.*Nothing was published"),
        ("/commit/", 429, "rate limit.*Nothing was published"),
        ("/commit/", 500, "returned 500.*Nothing was published"),
        ("PUT /lfs/.*/2", "drop", "connection to the Hub failed.*Nothing was published"),
        ("/commit/", "drop", "connection to the Hub failed.*Nothing was published"),
    ],
)
def test_failure_deletes_new_repo(hub, staging_directory, request_pattern, injected_error, message):
    hub.injected_errors[request_pattern] = injected_error
    with pytest.raises(PublishError, match=message):
        publish(staging_directory, KERNEL)
    assert not hub.repos


@pytest.mark.parametrize("branch", ["main", "v1"])
def test_failure_leaves_existing_repo_unchanged(hub, staging_directory, branch):
    publish(staging_directory)
    before = dict(hub.repos["model", "me/model"].branches)
    (staging_directory / "config.json").write_text("[]")
    hub.injected_errors["/commit/"] = "drop"
    with pytest.raises(PublishError, match="Nothing was published"):
        publish(staging_directory, Destination("me/model", branch=branch))
    assert hub.repos["model", "me/model"].branches == before


def test_keeps_commit_after_lost_response(hub, staging_directory):
    hub.injected_errors["/commit/"] = "drop_response"
    with pytest.raises(PublishError, match="has a new commit"):
        publish(staging_directory)
    assert hub.repos["model", "me/model"].get_files().items() >= FILES.items()


def test_reports_failed_rollback(hub, staging_directory):
    hub.injected_errors["/commit/|DELETE"] = "drop"
    with pytest.raises(PublishError, match="an empty repo may remain"):
        publish(staging_directory)


@pytest.mark.parametrize(("status", "message"), [(429, "rate limit"), (502, "returned 502"), (503, "returned 503")])
def test_reports_status_of_card_validation_error_page(hub, staging_directory, status, message):
    (staging_directory / "README.md").write_text("A card.")
    hub.injected_errors["validate-yaml"] = status, b"<html>Try again later</html>"
    with pytest.raises(PublishError, match=f"{message}.*Nothing was published"):
        publish(staging_directory)
    assert not hub.repos


def test_reports_card_validation_message(hub, staging_directory):
    (staging_directory / "README.md").write_text("A card.")
    hub.injected_errors["validate-yaml"] = 400, b'{"errors": [{"message": "no such licence"}]}'
    with pytest.raises(PublishError, match="no such licence"):
        publish(staging_directory)


@pytest.mark.parametrize("request_pattern", ["GET /api/models/me/model$", "/refs", "/commit/"])
def test_times_out_after_client_is_recreated(hub, staging_directory, monkeypatch, request_pattern):
    monkeypatch.setattr(hub_module, "TIMEOUT", 1.0)
    hub.injected_errors[request_pattern] = "stall"
    with connect() as client, pytest.raises(PublishError, match="timed out"):
        huggingface_hub.close_session()  # as the library does when a connection fails
        client.publish(staging_directory, MODEL, "Upload", False, [])


def test_uses_and_restores_custom_client_factory(staging_directory, monkeypatch):
    requests = []
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", _http._GLOBAL_CLIENT_FACTORY)  # restores it afterwards
    huggingface_hub.set_client_factory(lambda: httpx.Client(event_hooks={"request": [requests.append]}))
    publish(staging_directory)
    assert any("/commit/" in request.url.path for request in requests)
    assert huggingface_hub.get_session().event_hooks == {"request": [requests.append], "response": []}
    huggingface_hub.close_session()


def test_reports_unreachable_hub(hub, staging_directory):
    hub.stop()
    with pytest.raises(PublishError, match="could not log in: the connection to the Hub failed"):
        publish(staging_directory)
