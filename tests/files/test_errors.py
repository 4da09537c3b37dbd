"""Write errors, and parameter names in messages."""

import errno
import shutil
import sqlite3
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from grt.cli.arguments import format_flag
from grt.files.atomic import atomic_file
from grt.files.errors import WriteError, translate_write_errors
from grt.files.parameters import format_parameter, use_parameter_formatter


def test_write_error_stores_output_path_and_cause(tmp_path):
    with pytest.raises(WriteError) as raised, atomic_file(tmp_path / "out") as temporary_path:
        raise WriteError(temporary_path, "first: second", errno.EIO)
    assert (raised.value.path, raised.value.cause) == (str(tmp_path / "out"), "first: second")
    assert raised.value.errno == errno.EIO


@pytest.mark.parametrize(("free_bytes", "expected_type"), [(0, WriteError), (2**40, RuntimeError)])
def test_error_without_errno_is_classified_by_free_space(tmp_path, monkeypatch, free_bytes, expected_type):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    with pytest.raises(expected_type, match="file write failed"), atomic_file(tmp_path / "out"):
        raise RuntimeError("file write failed")


def test_full_database_is_write_error(tmp_path):
    with closing(sqlite3.connect(tmp_path / "index")) as database:
        database.execute("PRAGMA max_page_count = 1")
        with pytest.raises(WriteError, match="index: database or disk is full"), translate_write_errors("index"):
            database.execute("CREATE TABLE texts (text)")


@pytest.mark.parametrize(
    ("arguments", "keyword", "flag"),
    [
        (["score_column"], "`score_column`", "--score-column"),
        (["overwrite", True], "`overwrite=True`", "--overwrite"),
        (["captions", False], "`captions=False`", "--no-captions"),
        (["columns", ["a", "b"]], "`columns=['a', 'b']`", "--columns a b"),
        (["path_or_id", 0], "`path_or_id=0`", "--model 0"),
    ],
)
def test_parameter_is_keyword_in_python_and_flag_in_command(arguments, keyword, flag):
    with use_parameter_formatter(partial(format_flag, {"path_or_id": "--model"})):
        assert format_parameter(*arguments) == flag
    assert format_parameter(*arguments) == keyword
