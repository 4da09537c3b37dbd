"""Behavior that all commands share: their imports, and their terminal output."""

import argparse
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt import cli
from grt.cli import main
from grt.cli.terminal import escape_unprintable

CONTROL_TEXT = "a\x1b]0;title\x07\r\x9b\u202eb"
ESCAPED_TEXT = r"a\x1b]0;title\x07\r\x9b\u202eb"
WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, pyarrow=None, sentence_transformers=None)\n"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("rain\nsun\n")


def run_command(*arguments, prelude="", epilogue="", **options):
    code = f"{prelude}from grt.cli import main\nstatus = main()\n{epilogue}raise SystemExit(status)"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", code, *arguments], text=True, **options)


def test_command_table_matches_registered_parsers():
    def list_commands(parser):
        (commands,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
        return list(commands.choices)

    assert sorted(list_commands(cli.build_parser())) == sorted(cli._MODULES)
    assert all(name in list_commands(cli.build_parser(name)) for name in cli._MODULES)


@pytest.mark.parametrize("line", ["similarity rain sun", "info --device cpu", "embed in.txt -o out.npy --device cpu"])
def test_engine_commands_import_no_heavy_module_and_print_no_stderr(line):
    heavy_modules = "{'torch', 'transformers', 'pyarrow', 'huggingface_hub'}"
    result = run_command(
        *line.split(), "--model", "shipped", epilogue=f"import sys\nassert not {heavy_modules} & set(sys.modules)\n"
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout


@pytest.mark.parametrize(
    ("line", "extra"),
    [
        ("embed in.txt -o out.parquet", "parquet"),
        ("embed in.txt -o out.npy --device cuda", "torch"),
        ("convert shipped -o out", "torch"),
        ("info --torch", "torch"),
    ],
)
def test_missing_extra_is_reported_before_any_output(line, extra):
    result = run_command(*line.split(), prelude=WITHOUT_TORCH)
    assert result.returncode == 1
    assert re.fullmatch(rf"grt: error: .*install.*\[{extra}\].*\n", result.stderr)
    assert [file.name for file in Path().iterdir()] == ["in.txt"]


def test_similarity_prints_engine_cosines(capsys):
    others = ["Someone is making music.", "Stocks fell.", ""]
    assert main(["similarity", "A man plays a guitar.", *others]) == 0
    printed = [float(line[:6]) for line in capsys.readouterr().out.splitlines()]
    assert printed == pytest.approx(grt.Encoder().similarity("A man plays a guitar.", others)[0], abs=6e-4)


def test_info_matches_between_engine_and_torch(capsys):
    pytest.importorskip("torch")
    assert main(["info", "--device", "cpu"]) == main(["info", "--device", "cpu", "--torch"]) == 0
    engine, torch = (part.splitlines() for part in capsys.readouterr().out.split("checkpoint")[1:])
    assert engine[1:-2] == torch[1:-2]
    assert "native engine" in engine[-1] and "torch" in torch[-2]


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
@pytest.mark.parametrize(
    "arguments",
    [
        ["similarity", "rain", CONTROL_TEXT],
        ["similarity", "rain", "sun", "--model", f"./{CONTROL_TEXT}"],
        ["embed", CONTROL_TEXT, "-o", "out.npy"],
        ["embed", "in.txt", "-o", f"{CONTROL_TEXT}.npy"],
        ["embed", "in.txt", "-o", "out.npy", "--encoding", CONTROL_TEXT],
        ["info", CONTROL_TEXT],
        ["info", f"--{CONTROL_TEXT}"],
        ["sunstone", "search", "index", "query", "--top", CONTROL_TEXT],
        [CONTROL_TEXT],
    ],
)
def test_control_characters_are_escaped(capsys, arguments):
    with pytest.raises(SystemExit):
        raise SystemExit(main(arguments))
    printed = "".join(capsys.readouterr())
    assert ESCAPED_TEXT in printed
    assert printed.replace("\n", "").isprintable()


def test_output_is_escaped_except_progress_bar_movement(capsys, monkeypatch):
    def print_control_text(_):
        print(f"{CONTROL_TEXT}\tcafé 👩‍🔧")
        for text in ("\rbar", "\x1b[A", f"\r{CONTROL_TEXT}"):
            sys.stderr.write(text)

    monkeypatch.setattr("grt.cli.info._run_info", print_control_text)
    assert main(["info"]) == 0
    assert capsys.readouterr() == (f"{ESCAPED_TEXT}\tcafé 👩‍🔧\n", f"\rbar\x1b[A\r{ESCAPED_TEXT}")


@given(st.text(st.characters(exclude_categories=())) | st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp"])))
def test_escaped_text_is_one_valid_line(text):
    assert len(f"<{escape_unprintable(text)}>".splitlines()) == 1
    assert not re.search(rb"[\x00-\x1f\x7f]|\xc2[\x80-\x9f]", escape_unprintable(text).encode())


def test_rejects_lone_surrogate_in_argument(capsys):
    with pytest.raises(SystemExit):
        main(["similarity", "rain", "caf\udce9"])
    assert r"'caf\udce9' is not valid text: character 4" in capsys.readouterr().err


WARNING_COMMAND = """
import logging, warnings, grt.cli.info
def emit_warnings(_):
    warnings.simplefilter("always")
    warnings.warn("a library's warning")
    logging.getLogger("library").warning("a library's note")
    logging.getLogger("grt.part").warning("our note")
grt.cli.info._run_info = emit_warnings
"""


def test_only_grt_warnings_are_shown():
    assert run_command("info", prelude=WARNING_COMMAND).stderr == "grt: our note\n"
    assert (
        "a library's warning"
        in run_command("info", prelude=WARNING_COMMAND, env=os.environ | {"PYTHONWARNINGS": "default"}).stderr
    )


@pytest.mark.slow
def test_torch_command_prints_no_library_output():
    pytest.importorskip("torch")
    result = run_command("convert", "shipped", "-o", "out", env=os.environ | {"TQDM_DELAY": "0"})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_unwritable_stdout_sets_exit_status():
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    with Path("/dev/full").open("w") as full:
        result = run_command("info", stdout=full, env=buffered)
    assert (result.returncode, result.stderr) == (1, "grt: error: cannot write the output: No space left on device\n")
    reader, writer = os.pipe()
    os.close(reader)
    result = run_command("info", stdout=writer, env=buffered)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_version_flag_prints_distribution_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"grt {version('grt-embedding')}\n"
