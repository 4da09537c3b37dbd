"""The backends that the suite can test, and which of them are present on the host.

`GRT_REQUIRED_BACKENDS`, a comma-separated list of names, turns the absence of a backend into an error.
"""

import functools
import os
import sys

import pytest
import torch

from grt.building import toolchains

INSTRUCTION_SETS = ["baseline", "avx2", "avx512"]
EMULATORS = ["sycl16-on-cpu", "sycl32-on-cpu", "metal-on-cpu"]
GPU_DEVICE_TYPES = {"gpu-cuda": "cuda", "gpu-rocm": "cuda", "gpu-xpu": "xpu", "gpu-mps": "mps"}


def _has_compiler(compiler):
    try:
        compiler.find()
    except OSError:
        return False
    return True


@functools.cache
def detect_backends():
    """Map each backend's name to whether it is present. "nvcc" stands for the compile-only CUDA test."""
    cpu_features = torch.cpu.get_capabilities()
    has_avx2 = all(map(cpu_features.get, ("avx2", "fma3")))
    has_icpx = _has_compiler(toolchains.ICPX)
    return {
        "baseline": True,
        "avx2": has_avx2,
        "avx512": has_avx2 and all(map(cpu_features.get, ("avx512_f", "avx512_dq", "avx512_vl"))),
        "sycl16-on-cpu": has_icpx,
        "sycl32-on-cpu": has_icpx,
        "metal-on-cpu": sys.platform == "linux",  # the fibers use ucontext
        "nvcc": _has_compiler(toolchains.NVCC),
        "gpu-cuda": torch.cuda.is_available() and not torch.version.hip,
        "gpu-rocm": torch.cuda.is_available() and bool(torch.version.hip),
        "gpu-xpu": torch.xpu.is_available(),
        "gpu-mps": torch.backends.mps.is_available(),
    }


def select_present(*names):
    return [name for name in names if detect_backends()[name]]


def list_absent():
    return [name for name, is_present in detect_backends().items() if not is_present]


def require(name):
    """Skip the calling test unless the backend `name` is present."""
    if name in list_absent():
        pytest.skip(f"{name} is absent")


def check_required_backends():
    required = os.getenv("GRT_REQUIRED_BACKENDS", "").replace(",", " ").split()
    present = select_present(*detect_backends())
    if missing := [name for name in required if name not in present]:
        raise pytest.UsageError(f"GRT_REQUIRED_BACKENDS names {missing}, but the present backends are {present}")
