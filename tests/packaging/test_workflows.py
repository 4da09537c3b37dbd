"""Checks the GitHub workflows against the repository. The workflows themselves run only on GitHub."""

import re
import tomllib

import yaml

from grt.building.engine import TARGETS


def load_jobs(root, name):
    return yaml.safe_load((root / ".github" / "workflows" / name).read_text())["jobs"]


def test_nix_is_sandboxed_on_linux(root):
    sandboxes = {
        name: step["with"]["extra_nix_config"]
        for name, job in load_jobs(root, "kernels.yml").items()
        for step in job["steps"]
        if "install-nix" in step.get("uses", "")
    }
    by_runner = "sandbox = ${{ runner.os == 'Linux' && 'true' || 'relaxed' }}"
    assert sandboxes == {"variants": "sandbox = true", "build": by_runner, "publish": "sandbox = true"}


def test_kernel_builder_pin_matches_kernels_version(root):
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (pin,) = re.findall(r'"github:huggingface/kernels/v(.+)"', (root / "kernels-community/grt/flake.nix").read_text())
    assert f"kernels>={pin}" in extras["torch"]
    assert "github:huggingface" not in (root / ".github/workflows/kernels.yml").read_text()


def test_release_builds_wheels_for_four_platforms(root):
    matrix = load_jobs(root, "release.yml")["wheel"]["strategy"]["matrix"]["include"]
    tags = {TARGETS[entry["target"]] for entry in matrix}
    assert tags == {"manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "macosx_13_0_arm64", "win_amd64"}
