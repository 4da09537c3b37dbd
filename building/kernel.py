"""Build and cache the kernel tree for the host, in kernel-builder's layout, which `kernels` loads."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from huggingface_hub import constants
from kernels import Metadata
from kernels._rust import Digest, DigestAlgorithm, DigestValidationError  # `kernels` has no public way to hash a build
from tqdm import tqdm

from .toolchains import Toolchain, get_host_toolchain

TREE = Path(__file__).parents[1] / "kernels-community" / "grt"
_TORCH = Path(torch.__file__).parent

# kernel-builder generates these two files. These versions load the library by path, without Python headers.
_REGISTRATION = """#pragma once
#define STABLE_TORCH_LIBRARY_EXPAND(NAME, MODULE) STABLE_TORCH_LIBRARY(NAME, MODULE)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(NAME, KEY, MODULE) STABLE_TORCH_LIBRARY_IMPL(NAME, KEY, MODULE)
#define REGISTER_EXTENSION(NAME)
"""
_OPS = """from pathlib import Path

import torch

torch.ops.load_library(str(Path(__file__).with_name("{name}.so")))
ops = torch.ops.{name}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{name}::{{op_name}}"
"""


def get_cached_build(backend: str = "cpu", toolchain: Toolchain | None = None) -> Path:
    """Return the variant directory for `kernels.get_local_kernel`. On a cache miss, compile under a file lock.

    Given the parent directory, `kernels` would filter variants by name, with rules for kernel-builder's builds:
    no free-threaded Python, and no Metal before macOS 26. A local build has neither limit.
    """
    manifest = tomllib.loads((TREE / "build.toml").read_text())
    sections = [section for section in manifest["kernel"].values() if section["language"] == f"cpp-{backend}"]
    if not sections:
        raise OSError(f"build.toml has no kernel for backend {backend!r}")
    toolchain = toolchain or get_host_toolchain(backend)
    sources = [TREE / name for section in (manifest["torch"], *sections) for name in section["src"]]
    sources += toolchain.extra_sources
    python_files = sorted((TREE / "torch-ext" / "grt").glob("*.py"))

    machine = platform.machine(), platform.libc_ver(), sys.platform
    tools = toolchain.compiler.get_command(), toolchain.variant, toolchain.flags, toolchain.link_flags
    digest = hashlib.sha256(repr((machine, tools)).encode())
    for path in (Path(__file__), TREE / "build.toml", *sources, *python_files):
        digest.update(path.read_bytes())
    name = f"_grt_{backend}_{digest.hexdigest()[:12]}"

    cache_directory = Path(constants.HF_ASSETS_CACHE).expanduser().absolute() / "grt" / "kernels"
    variant = cache_directory / name / _format_variant_name(toolchain)
    if not _is_valid_build(variant):
        with _lock_build(variant.parent) as temporary_directory:
            if not _is_valid_build(variant):  # another process may have built it while this one waited
                staged_variant = temporary_directory / name / variant.name
                staged_variant.mkdir(parents=True)
                _compile(
                    name, backend, toolchain, sections, sources, temporary_directory, staged_variant / f"{name}.so"
                )
                _write_package(name, backend, toolchain, manifest["general"], python_files, staged_variant)
                if variant.parent.exists():
                    variant.parent.rename(temporary_directory / "damaged")
                staged_variant.parent.rename(variant.parent)
    return variant


def read_verified_metadata(variant: Path) -> Metadata:
    """Return a built variant's metadata. Raise ValueError unless its files match their digest."""
    try:
        metadata = Metadata.read_from_file(variant / "metadata.json")
        if metadata.digest is None:
            raise ValueError("its metadata.json has no digest")
        metadata.digest.validate(Digest.hash_variant(metadata.digest.algorithm, variant))
    except (OSError, DigestValidationError) as error:
        raise ValueError(str(error)) from error
    return metadata


def _is_valid_build(variant: Path) -> bool:
    try:
        read_verified_metadata(variant)
    except ValueError:
        return False
    return True


@contextmanager
def _lock_build(build: Path) -> Iterator[Path]:
    """Lock `build` against other processes, and yield a temporary directory on the same file system."""
    with ExitStack() as stack:
        try:
            build.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(f"{build}.lock"))
            temporary_directory = stack.enter_context(tempfile.TemporaryDirectory(dir=build.parent))
        except OSError as error:
            cause = f"the kernel cache {build.parent} cannot be written ({error.strerror})"
            raise OSError(f"{cause}; HF_ASSETS_CACHE overrides its location") from error
        yield Path(temporary_directory)


def _format_variant_name(toolchain: Toolchain) -> str:
    machine = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
    return f"torch-stable-abi210-{toolchain.variant}-{machine}-{sys.platform}"


def _run_command(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise OSError(f"{command[0]} failed:\n{result.stderr[-2000:]}")


def _compile(
    name: str,
    backend: str,
    toolchain: Toolchain,
    sections: list[dict[str, Any]],
    sources: list[Path],
    temporary_directory: Path,
    library: Path,
) -> None:
    compiler = toolchain.compiler.find()
    (temporary_directory / "registration.h").write_text(_REGISTRATION)
    flags = [
        *("-std=c++20", "-DTORCH_TARGET_VERSION=0x020a000000000000", *toolchain.flags),
        *(f"-D{backend.upper()}_KERNEL", f"-DTORCH_EXTENSION_NAME={name}"),
        *(f"-I{directory}" for directory in (temporary_directory, TREE, TREE / "torch-ext", _TORCH / "include")),
        *(flag for section in sections for flag in section.get("cxx-flags", ())),
    ]

    def compile_source(source: Path) -> Path:
        target = temporary_directory / f"{source.stem}.o"
        _run_command(*compiler, *flags, "-c", source, "-o", target)
        return target

    units = [source for source in sources if source.suffix in (".cpp", ".cu")]
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        progress = tqdm(
            pool.map(compile_source, units), f"Building GRT's {backend} kernel (once)", len(units), unit="file"
        )
        objects = list(progress)
    libraries = [f"-L{_TORCH / 'lib'}", *(f"-l{library_name}" for library_name in ("torch_cpu", *toolchain.libraries))]
    _run_command(*compiler, "-shared", *toolchain.link_flags, *objects, *libraries, "-o", library)


def _write_package(
    name: str, backend: str, toolchain: Toolchain, general: dict[str, Any], python_files: list[Path], variant: Path
) -> None:
    for path in python_files:
        shutil.copyfile(path, variant / path.name)
    (variant / "_ops.py").write_text(_OPS.format(name=name))
    metadata = {
        **{key: general[key] for key in ("name", "version", "license")},
        "id": name,
        "python-depends": [],
        "backend": {"type": backend, "archs": toolchain.architectures or None},
        "digest": {"algorithm": "sha256", "files": Digest.hash_variant(DigestAlgorithm.SHA256, variant).files},
    }
    (variant / "metadata.json").write_text(json.dumps(metadata, indent=2))
