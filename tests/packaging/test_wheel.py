"""Builds a complete wheel from the source archive with no compiler on PATH. .ci/run installs such wheels."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from grt.building.engine import TARGETS, get_host_target

pytest.importorskip("build")
pytestmark = pytest.mark.slow


def run_build(source, kind, **environment):
    command = [sys.executable, "-P", "-m", "build", "--no-isolation", kind, "--outdir", source / "dist", source]
    return subprocess.run(command, env=os.environ | {"PATH": ""} | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def archive(root, tmp_path_factory):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "tests", "result")
    checkout = shutil.copytree(root, tmp_path_factory.mktemp("sdist") / "checkout", ignore=ignored)
    result = run_build(checkout, "--sdist")
    assert result.returncode == 0, result.stderr
    return next(checkout.glob("dist/*.tar.gz"))


@pytest.fixture
def source(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    return next(tmp_path.iterdir())


def test_wheel_contains_the_package_and_runs(root, source, tmp_path):
    leftover = source / "build" / "lib" / "grt" / "deleted_since_the_last_build.py"
    leftover.parent.mkdir(parents=True)
    leftover.touch()
    (source / "setup.cfg").write_text("[build]\nbuild_lib = build/lib\n")
    result = run_build(source, "--wheel")
    assert result.returncode == 0, result.stderr
    (wheel,) = source.glob("dist/*.whl")
    assert wheel.name.endswith(f"-py3-none-{TARGETS[get_host_target()]}.whl")

    with zipfile.ZipFile(wheel) as contents:
        names = {name.removeprefix("grt/") for name in contents.namelist()}
        contents.extractall(tmp_path / "site")
    modules = [*root.glob("*.py"), *(file for init in root.glob("*/__init__.py") for file in init.parent.rglob("*.py"))]
    expected = {module.relative_to(root).as_posix() for module in modules} - {"setup.py"}
    assert {name for name in names if name.endswith(".py") and not name.startswith("kernels-community/")} == expected
    sources = (root / "kernels-community/grt").glob("grt_*/*")  # the torch kernels are compiled on first use
    assert names >= {"model.safetensors", "1_Pooling/config.json", *(s.relative_to(root).as_posix() for s in sources)}

    code = "import grt; print(grt.__file__, round(float((grt.Encoder().encode('rain') ** 2).sum()), 3))"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert output == f"{tmp_path / 'site' / 'grt' / '__init__.py'} 1.0\n"


def test_failed_engine_build_is_fatal_only_for_a_release(source):
    for source_file in source.glob("kernels-community/grt/grt_engine/*.cpp"):
        source_file.write_text("#error no engine\n")
    assert "no engine" in run_build(source, "--wheel", GRT_ENGINE_TARGET=get_host_target()).stderr
    assert not list(source.glob("dist/*"))
    assert "will need its `torch` extra" in run_build(source, "--wheel").stderr
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as contents:
        names = contents.namelist()
    assert "grt/modeling_grt.py" in names and not [name for name in names if "_native." in name and name[-3:] != ".py"]
