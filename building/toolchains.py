"""Each backend's compiler and flags, for the host's devices and torch build."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden")


@dataclass(frozen=True)
class Compiler:
    language: str
    variable: str  # the environment variable that overrides `default`
    default: str
    toolkit_variable: str = ""
    default_toolkit: str = ""  # the toolkit's default installation directory

    def get_command(self) -> list[str]:
        return shlex.split(os.getenv(self.variable) or self.default)

    def find(self) -> list[str]:
        """Return the command with the program resolved to a path. A cached build does not call this."""
        program, *options = self.get_command()
        configured, default = (
            [f"{home}/bin"] if home else [] for home in (os.getenv(self.toolkit_variable), self.default_toolkit)
        )
        program_path = shutil.which(program, path=os.pathsep.join([*configured, *os.get_exec_path(), *default]))
        if not program_path:
            raise OSError(f"no {self.language} compiler was found (looked for {program}; {self.variable} overrides it)")
        if sys.platform == "darwin" and program_path.startswith("/usr/bin/") and not _has_apple_tools():
            raise OSError("Apple's command-line tools are not installed (`xcode-select --install` installs them)")
        return [program_path, *options]


def _has_apple_tools() -> bool:
    """Check for the command-line tools. Without them, the compilers in /usr/bin open an installer dialog."""
    result = subprocess.run(["/usr/bin/xcode-select", "--print-path"], capture_output=True, text=True)
    return result.returncode == 0 and Path(result.stdout.strip()).is_dir()


CXX = Compiler("C++", "CXX", "c++")
NVCC = Compiler("CUDA", "CUDACXX", "nvcc", "CUDA_HOME", "/usr/local/cuda")
ICPX = Compiler("SYCL", "SYCLCXX", "icpx", "CMPLR_ROOT", "/opt/intel/oneapi/compiler/latest")


@dataclass(frozen=True)
class Toolchain:
    variant: str  # the backend's part of the build's name, by which `kernels` matches it to torch
    compiler: Compiler
    flags: tuple[str, ...]
    link_flags: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()  # torch libraries to link, in addition to torch_cpu
    architectures: tuple[str, ...] = ()  # the supported device architectures; empty means all
    extra_sources: tuple[Path, ...] = ()


def make_metal_toolchain() -> Toolchain:
    return Toolchain("metal", CXX, (*_HOST_FLAGS, "-O2"))


def make_cuda_toolchain(capabilities: list[tuple[int, int]], version: str) -> Toolchain:
    """Target `capabilities`. `version` is torch's CUDA version. The runtime is static, so nvcc's may differ."""
    targets = tuple(f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}" for major, minor in capabilities)
    flags = ("-O3", "-DUSE_CUDA", f"-Xcompiler={','.join(_HOST_FLAGS)}", *targets)
    architectures = tuple(f"{major}.{minor}" for major, minor in capabilities)
    return Toolchain(f"cu{version.replace('.', '')}", NVCC, flags, targets, ("torch_cuda",), architectures)


def make_xpu_toolchain(version: str) -> Toolchain:
    """Target any Intel GPU, through JIT compilation. `version` is torch's oneAPI version, such as 20250302."""
    sycl = ("-fsycl", "-fsycl-device-code-split=per_kernel", "-O2", "-ffp-model=precise")  # icpx defaults to fast maths
    return Toolchain(f"xpu{version[:4]}{version[5]}", ICPX, (*_HOST_FLAGS, *sycl), sycl, ("torch_xpu",))


def get_host_toolchain(backend: str) -> Toolchain:
    if sys.platform == "win32":  # the flags are GCC's and Clang's, and torch's libraries there are MSVC's
        raise OSError("kernels are not built on Windows")
    if backend == "cpu":
        return Toolchain("cpu", CXX, _HOST_FLAGS)
    if backend == "metal" and sys.platform == "darwin":
        return make_metal_toolchain()
    if backend == "cuda" and torch.version.cuda and torch.cuda.is_available():
        devices = range(torch.cuda.device_count())
        return make_cuda_toolchain(sorted(set(map(torch.cuda.get_device_capability, devices))), torch.version.cuda)
    if backend == "xpu" and torch.version.xpu:
        return make_xpu_toolchain(torch.version.xpu)
    raise OSError(f"the {backend} kernel cannot be built on this host with torch {torch.__version__}")
