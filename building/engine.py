"""Compile the engine's native library with the `ziglang` package, which needs no system toolchain.

The wheel's build loads this file by its path, so it imports only the standard library.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREE = ROOT / "kernels-community" / "grt"

# Zig's name for each platform, and the tag of its wheel.
TARGETS = {
    "x86_64-linux-gnu.2.28": "manylinux_2_28_x86_64",
    "aarch64-linux-gnu.2.28": "manylinux_2_28_aarch64",
    "x86_64-linux-musl": "musllinux_1_2_x86_64",
    "aarch64-linux-musl": "musllinux_1_2_aarch64",
    "x86_64-macos.11.0": "macosx_11_0_x86_64",
    "aarch64-macos.11.0": "macosx_11_0_arm64",
    "aarch64-macos.13.0": "macosx_13_0_arm64",  # for releases: pypdfium2 has no wheel for an earlier macOS
    "x86_64-windows-gnu": "win_amd64",
    "aarch64-windows-gnu": "win_arm64",
}

# Each variant's file names its own instruction set, and is empty on other architectures.
_SOURCES = (
    *(TREE / "grt_cpu" / f"{name}.cpp" for name in ("baseline", "avx2", "avx512")),
    *sorted((TREE / "grt_engine").glob("*.cpp")),
)
# With -ffp-contract=on, only the source decides which operations fuse, so wide and narrow tiles round identically.
_FLAGS = (
    *("-std=c++20", "-fno-math-errno", "-ffp-contract=on", "-fno-exceptions", "-fno-rtti"),
    *("-fPIC", "-fvisibility=hidden", "-DGRT_ENGINE_LIBRARY"),
)


def get_host_target() -> str:
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine().lower())
    linux = "linux-gnu" if platform.libc_ver()[0] == "glibc" else "linux-musl"
    system = {"linux": linux, "darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    for target in TARGETS:
        if target.startswith(f"{machine}-{system}"):
            return target
    raise OSError(f"the engine has no build for {machine} on {sys.platform}")


def get_zig_command(target: str) -> list[str]:
    """Return the command that compiles for any CPU of the platform `target`."""
    return [sys.executable, "-m", "ziglang", "cc", "-target", target, "-mcpu=baseline", "-O2", "-s"]


def _run_compiler(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise OSError(f"The engine did not compile:\n{result.stderr[-4000:]}")


def compile_objects(compiler: Sequence[str], output_directory: Path) -> list[Path]:
    """Compile every source file of the library, and return the object files."""

    def compile_source(source: Path) -> Path:
        object_path = output_directory / f"{source.stem}.o"
        _run_compiler(*compiler, *_FLAGS, "-c", source, "-o", object_path)
        return object_path

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        return list(pool.map(compile_source, _SOURCES))


def build(output_directory: Path | None = None, target: str | None = None) -> Path:
    """Build the library for `target` (default: this machine), and move it atomically to `output_directory`.

    The default directory is the package's own, from which the engine loads it.
    """
    output_directory = output_directory or ROOT / "engine"
    target = target or get_host_target()
    name = "_native.dll" if "windows" in target else "_native.so"
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory, prefix="_native.") as temporary_directory:
        compiler = get_zig_command(target)
        temporary_path = Path(temporary_directory, name)
        _run_compiler(*compiler, "-shared", *compile_objects(compiler, temporary_path.parent), "-o", temporary_path)
        return temporary_path.replace(output_directory / name)


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile the engine's native library.")
    parser.add_argument("--target", choices=TARGETS, help="default: this machine")
    parser.add_argument("--folder", type=Path, help="the output directory (default: the package's engine directory)")
    args = parser.parse_args()
    try:
        print(build(args.folder, args.target))
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
