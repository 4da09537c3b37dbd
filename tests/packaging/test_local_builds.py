"""Tests the kernel that is compiled on first use: its cache, and simulated platforms."""

import shutil
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import kernels  # noqa: E402
from huggingface_hub import constants  # noqa: E402
from kernels._internals import variants  # noqa: E402

from grt.building import kernel, toolchains  # noqa: E402


@pytest.fixture(scope="module")
def real_build():
    return kernel.get_cached_build("cpu")


@pytest.fixture
def compilations(real_build, tmp_path, monkeypatch):
    """Use an empty cache and a fake compiler that copies the real library. Return the list of compiled names."""
    compiled_names = []

    def fake_compile(name, *arguments):
        compiled_names.append(name)
        shutil.copyfile(next(real_build.glob("*.so")), arguments[-1])

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(kernel, "_compile", fake_compile)
    return compiled_names


def test_digest_matches_the_one_that_kernels_verifies(real_build, tmp_path, caplog):
    """A model falls back to PyTorch if `kernels._rust` changes, so this has to fail instead."""
    library = next(real_build.glob("*.so")).name
    assert kernel.read_verified_metadata(real_build).digest.files.keys() >= {"__init__.py", "_ops.py", library}
    loaded = kernels.get_local_kernel(real_build, backend="cpu")
    assert loaded.pearl_norm(torch.ones(1, 2), torch.ones(2)).allclose(torch.tensor(0.5**0.5))
    assert not caplog.text
    modified = shutil.copytree(real_build, tmp_path / real_build.name)
    (modified / "_ops.py").write_text("")
    with pytest.raises(RuntimeError, match="do not match the digest"):
        kernels.get_local_kernel(modified, backend="cpu")


@pytest.mark.parametrize("pattern", ["*.so", "metadata.json", "_ops.py"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
        lambda path: path.write_bytes(b"\xff" + path.read_bytes()[1:]),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["deleted", "emptied", "zeroed", "one byte", "no directory"],
)
def test_rebuilds_corrupt_build(compilations, pattern, corrupt):
    variant = kernel.get_cached_build("cpu")
    original_files = {path.name: path.read_bytes() for path in variant.iterdir()}
    assert kernel.get_cached_build("cpu") == variant and len(compilations) == 1
    corrupt(next(variant.glob(pattern)))
    assert kernel.get_cached_build("cpu") == variant and len(compilations) == 2
    assert {path.name: path.read_bytes() for path in variant.iterdir()} == original_files


def test_reports_unwritable_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # not even root can write below a file
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"cache .*file.grt.kernels cannot be written \(.+\); HF_ASSETS_CACHE"):
        kernel.get_cached_build("cpu")


def test_free_threaded_python_accepts_the_build(real_build, monkeypatch):
    monkeypatch.setattr(variants, "_is_free_threaded_build", lambda: True)
    with pytest.raises(FileNotFoundError, match="free-threaded"):
        kernels.get_local_kernel(real_build.parent, backend="cpu")
    assert kernels.get_local_kernel(real_build, backend="cpu").instruction_set()


def test_macos_15_accepts_a_metal_build(real_build, tmp_path, monkeypatch):
    variant = shutil.copytree(real_build, tmp_path / "torch-stable-abi210-metal-aarch64-darwin")
    monkeypatch.setattr(variants, "_select_backend", lambda _: variants.Metal())
    for name, value in {"system": "Darwin", "machine": "arm64", "mac_ver": ("15.6",)}.items():
        monkeypatch.setattr(variants.platform, name, lambda value=value: value)
    with pytest.raises(FileNotFoundError, match="require macOS 26"):
        kernels.get_local_kernel(variant.parent, backend="cpu")
    assert kernels.get_local_kernel(variant, backend="cpu").instruction_set()


@pytest.mark.parametrize("backend", ["cpu", "cuda", "xpu"])
def test_windows_compiles_nothing(compilations, monkeypatch, backend):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="not built on Windows"):
        patch.setattr(sys, "platform", "win32")
        kernel.get_cached_build(backend)
    assert not compilations


@pytest.mark.parametrize(
    ("compiler", "status", "tools_path", "is_usable"),
    [
        ("/usr/bin/c++", 2, "", False),
        ("/usr/bin/c++", 0, "/Library/Developer/DeletedTools\n", False),
        ("/usr/bin/c++", 0, "/\n", True),
        ("/opt/homebrew/bin/c++", 2, "", True),
    ],
)
def test_macos_without_command_line_tools_does_not_run_compiler_stub(
    monkeypatch, compiler, status, tools_path, is_usable
):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: compiler)
    monkeypatch.setattr(
        subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, status, tools_path)
    )
    monkeypatch.setattr(sys, "platform", "darwin")
    if is_usable:
        assert toolchains.CXX.find()[0] == compiler
    else:
        with pytest.raises(OSError, match="xcode-select --install"):
            toolchains.CXX.find()
