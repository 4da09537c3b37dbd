"""One suite for every backend that is present: CPU instruction sets, GPU emulators and real GPUs."""

from dataclasses import dataclass
from types import ModuleType

import kernels
import pytest
import torch

from grt import ops_kernel
from grt.building.kernel import get_cached_build

from .backends import (
    EMULATORS,
    GPU_DEVICE_TYPES,
    INSTRUCTION_SETS,
    check_required_backends,
    list_absent,
    select_present,
)
from .emulators import builds


@dataclass
class Backend:
    kernel: ModuleType
    device: str
    is_gpu: bool


def pytest_configure():
    check_required_backends()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Kernel backends that are absent, and so untested: {', '.join(list_absent())}")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def many_threads():
    previous_count = torch.get_num_threads()
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(scope="session")
def cpu_kernel():
    return kernels.get_local_kernel(get_cached_build("cpu"), backend="cpu")


def _load_backend(request):
    name = request.param
    if name in EMULATORS:
        return Backend(builds.load_emulated_kernel(name), "cpu", is_gpu=True)
    if device := GPU_DEVICE_TYPES.get(name):
        assert ops_kernel.has_kernel(device), ops_kernel.kernel_status(device)
        return Backend(ops_kernel.loaded_kernels[device], device, is_gpu=True)
    kernel = request.getfixturevalue("cpu_kernel")
    request.addfinalizer(lambda: kernel.instruction_set(INSTRUCTION_SETS[-1]))
    assert kernel.instruction_set(name) == name
    return Backend(kernel, "cpu", is_gpu=False)


def _make_fixture(name, *backend_names):
    return pytest.fixture(_load_backend, name=name, params=select_present(*backend_names))


cpu = _make_fixture("cpu", *INSTRUCTION_SETS)
gpu = _make_fixture("gpu", *EMULATORS, *GPU_DEVICE_TYPES)
cuda_gpu = _make_fixture("cuda_gpu", "gpu-cuda", "gpu-rocm")
backend = _make_fixture("backend", *INSTRUCTION_SETS, *EMULATORS, *GPU_DEVICE_TYPES)
