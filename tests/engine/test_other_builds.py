"""Test the engine on Arm, on older x86 CPUs, on Windows and under the sanitizers, through driver.cpp."""

import os
import platform
import shutil
import struct
import subprocess
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from grt.building import engine as building
from grt.engine.native import LIBRARY, list_usable_variants

from .checkpoints import (
    BOUNDS,
    EXTENDED,
    assert_close,
    generate_batches,
    generate_configs,
    load_conformance_case,
    load_weights,
    run_native_model,
    write_checkpoint,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="it needs Linux on x86"),
]
DRIVER_ARGUMENTS = [
    *("-std=c++20", "-fno-exceptions", f"-I{building.TREE / 'grt_engine'}"),
    Path(__file__).with_name("driver.cpp"),
]


def find_program(name):
    if path := shutil.which(name):
        return path
    if os.getenv("CI") and name != "wine":
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed")


def compile_driver(compiler, output_directory):
    subprocess.run([*compiler, *DRIVER_ARGUMENTS, "-ldl", "-o", output_directory / "driver"], check=True)
    return output_directory / "driver"


def run_driver(command, directory, weights, rows, prompt_length=0):
    """Return the vectors and states of each variant that the driver's CPU supports, by name."""
    hidden_size = weights.config["hidden_size"]
    ids = np.fromiter(chain(*rows), np.int32)
    config = weights.config | {"prompt_length": prompt_length, "use_task_queue": len(rows) % 2}
    records = {
        **{key: np.float64(value) for key, value in config.items() if isinstance(value, int | float)},
        **{f"{key}={value}": np.float64(1) for key, value in config.items() if isinstance(value, str)},
        **weights.arrays,
        "ids": ids,
        "offsets": np.cumsum([0, *map(len, rows)]),
        "vectors": np.zeros((len(rows), hidden_size), np.float32),
        "states": np.zeros((len(ids), hidden_size), np.float32),
    }
    with (directory / "job").open("wb") as job:
        for name, array in records.items():
            job.write(struct.pack("64sqq", name.encode(), array.itemsize, array.nbytes) + array.tobytes())
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    outputs = np.fromfile(directory / "results", np.float32).reshape(-1, len(rows) + len(ids), hidden_size)
    return {name: np.split(output, [len(rows)]) for name, output in zip(result.stdout.split(), outputs, strict=True)}


def check_build(command, directory, expected_variants):
    """Check the conformance cases, and compare a model with the options that they lack against the host's build."""
    cases = [(*load_conformance_case(name), bound) for name, bound in BOUNDS.items()]
    weights = load_weights(write_checkpoint(directory / "model", half_phases=True, **EXTENDED))
    rows = [[], [5], list(range(40)) * 2]
    cases.append((weights, rows, *run_native_model(weights, "baseline", rows), 1e-5))
    for case_weights, case_rows, *expected_outputs, bound in cases:
        results = run_driver(command, directory, case_weights, case_rows)
        assert tuple(results) == expected_variants
        for variant, outputs in results.items():
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                assert_close(actual, expected, bound, variant)


def test_neon_variants_conform(tmp_path):
    """Run under qemu. It needs Debian's qemu-user and libc6-arm64-cross."""
    pytest.importorskip("ziglang")
    target = "aarch64-linux-gnu.2.28"
    emulator = [find_program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
    arguments = [compile_driver(building.get_zig_command(target), tmp_path), building.build(tmp_path, target)]
    check_build([*emulator, "-cpu", "max", *arguments], tmp_path, ("baseline", "neon_int16"))
    check_build([*emulator, "-cpu", "cortex-a72", *arguments], tmp_path, ("baseline",))


@pytest.mark.parametrize(
    ("cpu", "variants"), [("Nehalem", ("baseline",)), ("Haswell", ("baseline", "avx2", "avx2_int16"))]
)
def test_older_x86_cpus_get_only_supported_variants(tmp_path, cpu, variants):
    command = [find_program("qemu-x86_64"), "-cpu", cpu, compile_driver([find_program("g++")], tmp_path), LIBRARY]
    check_build(command, tmp_path, variants)


def test_windows_library_conforms(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    wine = find_program("wine")
    target = "x86_64-windows-gnu"
    library = building.build(tmp_path, target)
    subprocess.run([*building.get_zig_command(target), *DRIVER_ARGUMENTS, "-o", tmp_path / "driver.exe"], check=True)
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    check_build([wine, "driver.exe", library.name], tmp_path, list_usable_variants())


@pytest.fixture(scope="module")
def sanitized_command(tmp_path_factory):
    compiler = [find_program("g++"), "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0", "-Wno-psabi"]
    directory = tmp_path_factory.mktemp("sanitized")
    objects = building.compile_objects(compiler, directory)
    subprocess.run([*compiler, "-shared", *objects, "-o", directory / "library.so"], check=True)
    return [compile_driver(compiler, directory), directory / "library.so"]


@settings(max_examples=60)
@given(generate_configs(), generate_batches(), st.sampled_from([0, 0, 2, 500]))
@example(EXTENDED | {"token_radii": True}, [[0, 39]], 0)
@example(EXTENDED, [[]] * 200 + [[3] * 384, [4] * 383, [5]], 0)
def test_sanitizers_report_no_error(sanitized_command, tmp_path_factory, config, rows, prompt_length):
    directory = write_checkpoint(tmp_path_factory.mktemp("model"), **config)
    weights = load_weights(directory)
    results = run_driver(sanitized_command, directory, weights, rows, prompt_length)
    _, expected_states = run_native_model(weights, "baseline", rows)
    expected_norms = [float(len(row) > prompt_length) for row in rows]
    assert tuple(results) == list_usable_variants()
    for variant, (vectors, states) in results.items():
        assert_close(states, expected_states, 1e-4, variant)
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(expected_norms, abs=1e-5)


def test_sanitizers_detect_a_table_overrun(sanitized_command, tmp_path):
    weights = load_weights(write_checkpoint(tmp_path))
    weights.config["vocab_size"] += 1
    with pytest.raises(AssertionError, match="heap-buffer-overflow"):
        run_driver(sanitized_command, tmp_path, weights, [[weights.config["vocab_size"] - 1]])
