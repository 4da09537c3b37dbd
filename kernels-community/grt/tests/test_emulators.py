"""The Metal emulator's shader compiler, the AddressSanitizer run, and backend detection."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from grt.building.kernel import TREE

from . import backends
from .emulators import builds, metal


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=TREE, env=os.environ | environment, capture_output=True, text=True)


def test_concurrent_compilations_of_one_shader_both_succeed(tmp_path, monkeypatch):
    builds.load_metal_kernel().pearl_norm(torch.ones(1, 2), torch.ones(2))
    barrier = threading.Barrier(2, timeout=120)
    run = subprocess.run

    def run_and_wait(*arguments, **options):
        run(*arguments, **options)
        barrier.wait()

    monkeypatch.setattr(subprocess, "run", run_and_wait)
    with ThreadPoolExecutor(2) as pool:
        libraries = list(pool.map(metal.compile_shader, [metal.shader_sources[0]] * 2, [tmp_path] * 2))
    assert all(library.shader for library in libraries)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_shader_compiler_exception_fails_the_op_without_a_crash():
    backends.require("metal-on-cpu")
    code = """import torch
from tests.emulators import builds, metal
metal.compile_shader = lambda *_: 1 / 0
builds.load_metal_kernel().pearl_norm(torch.ones(1, 2), torch.ones(2))
"""
    result = run_python("-c", code)
    assert result.returncode == 1, result.stderr
    assert "ZeroDivisionError" in result.stderr and "RuntimeError" in result.stderr


@pytest.mark.slow
def test_address_sanitizer_reports_only_the_deliberate_overflow():
    backends.require("metal-on-cpu")
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the sanitizer intercepts __cxa_throw at startup
    ]
    result = run_python(
        "-m", "tests.emulators.run_sanitized", LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0"
    )
    assert result.stdout == "All cases passed\n", result.stderr
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr


def test_required_backends_must_be_present(monkeypatch):
    monkeypatch.setenv("GRT_REQUIRED_BACKENDS", "baseline")
    backends.check_required_backends()
    for name in (backends.list_absent()[0], "no-such-backend"):
        monkeypatch.setenv("GRT_REQUIRED_BACKENDS", f"baseline,{name}")
        with pytest.raises(pytest.UsageError, match=rf"names \['{name}'\]"):
            backends.check_required_backends()


def test_detected_instruction_set_matches_the_kernel(cpu_kernel):
    assert cpu_kernel.instruction_set() == backends.select_present(*backends.INSTRUCTION_SETS)[-1]
