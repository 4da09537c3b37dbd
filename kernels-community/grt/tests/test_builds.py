"""Compile-time checks of the GPU builds."""

import re
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from kernels import Metadata
from kernels._rust import Build

from grt import ops_kernel
from grt.building import kernel as kernel_build
from grt.building import toolchains as kernel_toolchains
from grt.building.kernel import TREE, get_cached_build

from . import backends
from .emulators import builds, metal


def test_manifest_is_valid_and_lists_every_source():
    Build.open(TREE)
    manifest = tomllib.loads((TREE / "build.toml").read_text())
    assert manifest["general"]["edition"] == 6
    languages = {section["language"] for section in manifest["kernel"].values()}
    assert languages == {f"cpp-{backend}" for backend in manifest["general"]["backends"]}
    # kernel-builder copies only the listed files, so each section must list every file that it includes.
    for section in manifest["kernel"].values():
        listed = {(TREE / name).resolve() for name in (*section["src"], *manifest["torch"]["src"])}
        for source in listed:
            for name in set(re.findall(r'(?:#include|\.incbin) "(.+)"', source.read_text())) - {"registration.h"}:
                directories = (source.parent, *(TREE / directory for directory in section.get("include", ())))
                assert any((directory / name).resolve() in listed for directory in directories), (
                    f"{source.name} needs {name}"
                )


@pytest.mark.slow
def test_cuda_build_has_no_register_spills(tmp_path, monkeypatch):
    backends.require("nvcc")
    reports = []

    def run_and_record(*command):
        reports.append(subprocess.run(command, check=True, stderr=subprocess.PIPE, text=True).stderr)

    monkeypatch.setattr(kernel_build, "_run_command", run_and_record)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Xptxas=-v --threads=2")
    toolchain = kernel_toolchains.make_cuda_toolchain([(8, 0), (9, 0)], "13.0")
    directory = get_cached_build("cuda", replace(toolchain, libraries=()))  # a CPU torch has no torch_cuda

    assert directory.name.startswith("torch-stable-abi210-cu130-")
    assert Metadata.read_from_file(directory / "metadata.json").backend.archs == ["8.0", "9.0"]
    pattern = r"entry function '\w+?\d([A-Z][A-Za-z]+)ENS\w+' for '(sm_\d+)'.*?(\d+) bytes spill stores"
    spills = {(kernel, arch): int(size) for kernel, arch, size in re.findall(pattern, "".join(reports), re.DOTALL)}
    # One kernel serves every head size.
    assert spills.keys() >= {(f"CoupledCascade{suffix}", f"sm_{n}") for suffix in ("", "Backward") for n in (80, 90)}
    assert not any(spills.values()), spills


@pytest.mark.slow
def test_metal_shaders_have_consistent_address_spaces():
    backends.require("sycl16-on-cpu")
    clang = Path(kernel_toolchains.ICPX.find()[0]).parent / "compiler" / "clang++"

    def get_compiler_errors(source):
        command = [clang, *metal.FLAGS, "-Wno-unused", "-DCHECK_ADDRESS_SPACES", f"-I{TREE / 'grt_metal'}"]
        # Clang, unlike Metal, gives an address space to no local variable that is not static.
        source = source.replace("threadgroup grt::gpu::Float4 shared", "static threadgroup grt::gpu::Float4 shared")
        return subprocess.run(
            [*command, "-fsyntax-only", "-xc++", "-"], input=source, capture_output=True, text=True
        ).stderr

    ops_kernel.check_kernel(builds.load_metal_kernel(), torch.device("cpu"))  # compiles every shader
    assert len(metal.shader_sources) == 12
    for source in (*metal.shader_sources, (TREE / "grt_metal" / "shaders.metal").read_text()):
        assert get_compiler_errors(source) == ""
    assert "address_space" in get_compiler_errors(
        metal.shader_sources[0].replace("GRT_SHARED Float4* data", "GRT_GLOBAL Float4* data")
    )


def test_missing_compiler_error_names_program_and_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDACXX", "no-such-nvcc")
    with pytest.raises(OSError, match=r"no CUDA compiler .*no-such-nvcc; CUDACXX"):
        get_cached_build("cuda", kernel_toolchains.make_cuda_toolchain([(8, 0)], "13.0"))


def test_toolchain_targets_visible_devices(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.version, "xpu", "20250302")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(12, 0), (8, 6), (8, 6)].__getitem__)
    cuda = kernel_toolchains.get_host_toolchain("cuda")
    assert (cuda.variant, cuda.architectures) == ("cu128", ("8.6", "12.0"))
    assert "-gencode=arch=compute_120,code=sm_120" in cuda.flags
    assert kernel_toolchains.get_host_toolchain("xpu").variant == "xpu20253"
