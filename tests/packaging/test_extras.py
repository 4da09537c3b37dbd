"""The engine's commands run on the base install, and every other feature's error names the extra that it requires."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

import grt

OPTIONAL_MODULES = sorted(module for modules in grt._EXTRAS.values() for module in modules)
HIDE_EXTRAS = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL_MODULES}))\n"
RUN_COMMAND = "import sys; from grt.cli import main; sys.exit(main(sys.argv[1:]))"
SIMILARITY_COMMAND = ["similarity", "A man plays a guitar.", "Someone is making music.", "Stocks fell today."]


@pytest.fixture
def run_python(tmp_path):
    (tmp_path / "notes.txt").write_text("Lunch is at noon.\nThe train leaves at six.\n")

    def run(code, *arguments):
        return subprocess.run([sys.executable, "-c", code, *arguments], cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    "command",
    [
        SIMILARITY_COMMAND,
        ["info"],
        ["embed", "notes.txt", "-o", "vectors.npy"],
        ["search", "notes.txt", "when do we eat", "--cache", "cache"],
    ],
    ids=lambda command: command[0],
)
def test_engine_commands_need_no_extra(run_python, command):
    result = run_python(HIDE_EXTRAS + RUN_COMMAND, *command)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("finetune notes.txt -o out", "torch"),
        ("distill notes.txt -o out --teacher shipped", "torch"),
        ("pretrain notes.txt -o out", "torch"),
        ("convert shipped -o out", "torch"),
        ("upload model me/model --dry-run", "torch"),
        ("embed notes.txt -o vectors.npy --device cuda", "torch"),
        ("embed notes.txt -o vectors.parquet", "parquet"),
        ("export onnx -o out.onnx", "onnx"),
        ("sunstone index .", "sunstone"),
        ("serve", "serve"),
    ],
)
def test_command_error_names_required_extra(run_python, command, extra):
    result = run_python(HIDE_EXTRAS + RUN_COMMAND, *command.split())
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("grt: error: ") and line.endswith(f'pip install "grt-embedding[{extra}]"')


@pytest.mark.parametrize(
    ("code", "extra"),
    [
        ("import grt; grt.load()", "torch"),
        ("from grt import PairAdam", "torch"),
        ("import grt; grt.export_onnx", "onnx"),
        ("from grt.sunstone import build_index", "sunstone"),
    ],
)
def test_library_error_names_required_extra(run_python, code, extra):
    assert run_python(HIDE_EXTRAS + code).stderr.strip().endswith(f'pip install "grt-embedding[{extra}]"')


def test_onnxruntime_error_on_python_3_15_suggests_3_14(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 15, 0))
    with pytest.raises(ModuleNotFoundError, match=r"use Python 3\.14"), grt.explain_missing_extra():
        raise ModuleNotFoundError(name="onnxruntime")


def test_unrelated_import_error_is_unchanged():
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'no_such_module'$"), grt.explain_missing_extra():
        import no_such_module  # noqa: F401


def test_each_optional_module_is_provided_by_its_extra(root):
    pytest.importorskip("torch")
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = packages_distributions()
    for extra, modules in grt._EXTRAS.items():
        required = {re.match(r"[\w-]+", requirement)[0] for requirement in extras[extra]}
        for module in installed.keys() & modules:
            assert required & {name.lower().replace("_", "-") for name in installed[module]}, module


def test_command_prints_nothing_at_exit_after_importing_triton(run_python):
    """If the final garbage collection skips triton's objects, triton prints leak warnings."""
    pytest.importorskip("triton")
    result = run_python(f"import triton\n{RUN_COMMAND}", *SIMILARITY_COMMAND)
    assert (result.stderr, len(result.stdout.splitlines())) == ("", 2)


def test_remote_code_parses_as_python_3_13(root):
    """intel-extension-for-pytorch exists for no later Python."""
    remote = [path for path in root.glob("*.py") if path.stem not in ("__init__", "__main__", "setup", "upload")]
    assert root / "modeling_grt.py" in remote
    for path in remote:
        ast.parse(path.read_bytes(), path, feature_version=(3, 13))
