"""The GPU backends built for the CPU: their own sources and the real binding, linked with a device emulator."""

import functools
from dataclasses import replace
from pathlib import Path

import kernels

from grt.building import toolchains
from grt.building.kernel import get_cached_build

from .. import backends
from . import metal

# The scratch limit is small, so that each block of a backward pass runs several jobs.
_FLAGS = ("-DGRT_EMULATED", "-DGRT_SCRATCH_BYTES=1000000")


def _build_for_cpu(backend, toolchain, emulator_source, flags=(), link_flags=()):
    cpu_toolchain = replace(
        toolchain,
        variant="cpu",
        flags=(*toolchain.flags, *_FLAGS, *flags),
        link_flags=(*toolchain.link_flags, *link_flags),
        libraries=(),
        extra_sources=(Path(__file__).with_name(emulator_source),),
    )
    return get_cached_build(backend, cpu_toolchain)


@functools.cache
def load_sycl_kernel(sub_group_size):
    runtime_directory = Path(toolchains.ICPX.find()[0]).parents[1] / "lib"
    flags = [f"-DGRT_SUB_GROUP_SIZE={sub_group_size}"]
    link_flags = [f"-Wl,--disable-new-dtags,-rpath,{runtime_directory}"]
    variant = _build_for_cpu("xpu", toolchains.make_xpu_toolchain("20250302"), "sycl_queue.cpp", flags, link_flags)
    return kernels.get_local_kernel(variant, backend="cpu")


@functools.cache
def load_metal_kernel():
    backends.require("metal-on-cpu")
    variant = _build_for_cpu("metal", toolchains.make_metal_toolchain(), "metal_device.cpp")
    kernel = kernels.get_local_kernel(variant, backend="cpu")
    kernel.shader_compiler = metal.register_shader_compiler(next(variant.glob("*.so")), variant.parent)
    return kernel


def load_emulated_kernel(name):
    if name == "metal-on-cpu":
        return load_metal_kernel()
    return load_sycl_kernel({"sycl16-on-cpu": 16, "sycl32-on-cpu": 32}[name])
