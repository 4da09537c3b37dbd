"""Selection between a fused kernel and PyTorch."""

import importlib.util
import json
import os
import subprocess
import sys
import threading

import kernels
import pytest
import torch
from huggingface_hub import constants

from grt import GRTModel
from grt.building import kernel as kernel_build
from grt.cli import main

from ..publishing.conftest import hub  # noqa: F401  (every test here then uses a fake Hub)


@pytest.fixture
def kernel_loader(monkeypatch):
    """Import a new copy of ops_kernel, as remote code does. It has loaded no kernel."""
    for name in ("GRT_KERNELS", "GRT_KERNEL_REPO", "GRT_KERNEL_REVISION", "LOCAL_KERNELS"):
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.find_spec("grt.ops_kernel")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


def test_missing_compiler_falls_back_to_pytorch_with_one_warning(kernel_loader, missing_compiler, caplog, monkeypatch):
    assert not kernel_loader.has_kernel("cpu") and not kernel_loader.has_kernel("cpu")
    assert caplog.text.count("no-such-compiler") == 1
    monkeypatch.setenv("GRT_KERNELS", "require")
    with pytest.raises(ImportError, match="no-such-compiler"):
        kernel_loader.has_kernel("cpu")


def test_rejects_unknown_mode(kernel_loader, monkeypatch):
    monkeypatch.setenv("GRT_KERNELS", "yes")
    with pytest.raises(ValueError, match="auto, require or off"):
        kernel_loader.has_kernel("cpu")


def test_local_kernels_redirects_a_repo(kernel_loader, monkeypatch):
    monkeypatch.setenv("GRT_KERNEL_REPO", "someone/grt")
    monkeypatch.setenv("LOCAL_KERNELS", f"someone/grt={kernel_build.get_cached_build('cpu')}")
    assert "redirected by LOCAL_KERNELS" in kernel_loader.kernel_status("cpu")
    assert (
        kernel_loader.loaded_kernels["cpu"].pearl_norm(torch.ones(1, 2), torch.ones(2)).allclose(torch.tensor(0.5**0.5))
    )


def test_hub_download_times_out(kernel_loader, monkeypatch):
    release = threading.Event()
    monkeypatch.setenv("GRT_KERNEL_REPO", "someone/never-cached")
    monkeypatch.setattr(kernels, "get_kernel", lambda *_, **__: release.wait())
    monkeypatch.setattr(kernel_loader, "_HUB_TIMEOUT_SECONDS", 0.05)
    status = kernel_loader.kernel_status("cpu")
    release.set()
    assert "built on this machine" in status and "timed out" in status


@pytest.mark.parametrize("corruption", ["truncated", "missing"])
@pytest.mark.parametrize("pattern", ["*.so", "metadata.json", "__init__.py"])
def test_corrupt_download_is_fetched_again(kernel_loader, monkeypatch, tmp_path, pattern, corruption):
    kernels.get_local_kernel(kernel_build.get_cached_build("cpu"), backend="cpu")  # so the corrupt copy is never mapped
    assert main(["upload", "kernels", "me/kernels", "--local-build", "cpu", "--public"]) == 0
    url_template = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"  # the client fixes this at import
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setenv("GRT_KERNEL_REPO", "me/kernels")
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "kernels"))
    (file,) = kernels.install_kernel("me/kernels", version=1, backend="cpu", trust_remote_code=True).glob(pattern)
    original_bytes = file.read_bytes()
    if corruption == "missing":
        file.unlink()
    else:
        file.write_bytes(original_bytes[: len(original_bytes) // 2])
    assert "me/kernels at v1, from the Hub" in kernel_loader.kernel_status("cpu")
    assert file.read_bytes() == original_bytes
    assert "from the cache" in kernel_loader._from_repo("cpu")[1]


def test_config_cannot_name_a_kernel(tiny_model, tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"kernel_repo": "someone/else", "KERNEL_REPO": "someone/else"})
    )
    monkeypatch.setattr(kernels, "get_kernel", lambda *_, **__: pytest.fail("a kernel was fetched"))
    assert "someone/else" not in GRTModel.from_pretrained(tmp_path).kernel_status()


@pytest.mark.slow
def test_concurrent_processes_build_once(tmp_path):
    code = "from grt.building.kernel import get_cached_build; print(get_cached_build('cpu'))"
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path)}
    options = {"env": environment, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tmp_path}
    outputs = [
        process.communicate()
        for process in [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(2)]
    ]
    assert outputs[0][0] == outputs[1][0] and outputs[0][0].startswith(str(tmp_path)), outputs
    assert sorted("Building GRT's cpu kernel" in stderr for _, stderr in outputs) == [False, True]
