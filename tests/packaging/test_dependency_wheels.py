"""Checks that every base dependency has a wheel on each release platform. These tests query the package index."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from grt.building.engine import TARGETS

ROOT = Path(__file__).parents[2]
RELEASE_JOB = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())["jobs"]["wheel"]
RELEASE_TAGS = [TARGETS[entry["target"]] for entry in RELEASE_JOB["strategy"]["matrix"]["include"]]
UV_PLATFORMS = {
    "manylinux_2_28_x86_64": "x86_64-manylinux_2_28",
    "manylinux_2_28_aarch64": "aarch64-manylinux_2_28",
    "macosx_13_0_arm64": "aarch64-apple-darwin",
    "win_amd64": "x86_64-pc-windows-msvc",
}
pytestmark = pytest.mark.slow


def resolve_dependencies(wheel_tag, python_version, *options):
    """Return the pinned base dependencies, transitive ones included, for one platform and Python version."""
    command = [pytest.importorskip("uv").find_uv_bin(), "pip", "compile", ROOT / "pyproject.toml", *options]
    command += ["--python-platform", UV_PLATFORMS[wheel_tag], "--python-version", python_version]
    command += ["--system-certs", "--quiet", "--no-header", "--no-annotate"]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "13.0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("python_version", ["3.14", "3.15"])
@pytest.mark.parametrize("wheel_tag", RELEASE_TAGS)
def test_every_base_dependency_has_a_wheel(wheel_tag, python_version):
    wheels = resolve_dependencies(wheel_tag, python_version, "--only-binary=:all:")
    assert any(pin.startswith("numpy==") for pin in wheels)
    # pip prefers the newest version even if it has only a source archive, so an older wheel is not enough.
    assert wheels == resolve_dependencies(wheel_tag, python_version)
