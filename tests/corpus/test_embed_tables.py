"""`grt embed` with standard input, and with the other columns of a table."""

import io
import json
import sys
import tempfile
from datetime import date
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt.cli import main
from grt.corpus import source


@pytest.fixture(scope="module")
def engine():
    return grt.Encoder()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(source, "CHUNK_ROWS", 3)


@pytest.fixture
def embed_to_parquet(engine, monkeypatch):
    """Embed a file, check the vectors, and return the output's other columns."""
    parquet = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("grt.files.arrow._BATCH_ROWS", 2)

    def embed_file(name, column=None):
        grt.embed_corpus(engine, grt.Corpus(name, column), "out.parquet", overwrite=True)
        table = parquet.read_table("out.parquet")
        assert table.column_names[:2] == ["text", "embedding"]
        np.testing.assert_array_equal(table["embedding"].to_pylist(), engine.encode(table["text"].to_pylist()))
        return table.drop_columns("embedding")

    return embed_file


def test_csv_columns_are_kept_as_strings_with_unique_names(embed_to_parquet):
    Path("in.csv").write_text(",id,subject,text,n,n,embedding\n0,007,rain,a,1,2,x\n,,,,,,\n2,NA,sun,b\n3,1.50,,c,,,\n")
    assert embed_to_parquet("in.csv", "subject").to_pydict() == {
        "text": ["rain", "", "sun", ""],
        "column_1": ["0", "", "2", "3"],
        "id": ["007", "", "NA", "1.50"],
        "text_1": ["a", "", "b", "c"],
        "n": ["1", "", "", ""],
        "n_1": ["2", "", "", ""],
        "embedding_1": ["x", "", "", ""],
    }


def test_parquet_columns_keep_their_types(embed_to_parquet):
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {"id": pa.array(range(5), pa.uint8()), "day": [date(2026, 1, 1), None] * 2 + [None]}
    columns |= {"tags": [["a"], [], None, ["b", "c"], []], "label": pa.array(list("xyxyx")).dictionary_encode()}
    pq.write_table(pa.table({"body": ["a", None, "c", "d", "e"], **columns}), "in.parquet", row_group_size=2)
    actual = embed_to_parquet("in.parquet").drop_columns("text")
    expected = pq.read_table("in.parquet").drop_columns("body")
    assert (actual.schema, actual.to_pydict()) == (expected.schema, expected.to_pydict())


def test_json_values_keep_their_types_or_become_json_text(embed_to_parquet):
    records = [{"text": "a", "id": index, "score": 1, "mixed": 1, "large": 2**60} for index in range(40)]
    records.append({"Text": "b", "score": 0.5, "mixed": "x", "large": 0.5, "late": {"tags": ["t"]}, "empty": {}})
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    rows = embed_to_parquet("in.jsonl").to_pylist()
    assert rows[39:] == [
        {"text": "a", "id": 39, "score": 1.0, "mixed": "1", "large": str(2**60), "late": None, "empty": None},
        {"text": "b", "id": None, "score": 0.5, "mixed": "x", "large": "0.5", "late": {"tags": ["t"]}, "empty": "{}"},
    ]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.just("key"), values, min_size=1),
    max_leaves=3,
)


@given(st.lists(JSON_VALUES, min_size=1, max_size=6))
def test_any_json_column_is_recoverable(embed_to_parquet, values):
    Path("in.jsonl").write_text("\n".join(json.dumps({"text": "a", "value": value}) for value in values))
    for actual, expected in zip(embed_to_parquet("in.jsonl")["value"].to_pylist(), values, strict=True):
        assert actual == expected or json.loads(actual) == expected


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b"rain\n\nsun\n", []),
        ("rain\r\n\r\nsun".encode("utf-16"), []),
        (b"id,subject\n1,rain\n2,\n3,sun\n", ["--column", "subject"]),
        (b'{"text": "rain"}\n{}\n{"text": "sun"}', ["--format", "jsonl"]),
    ],
)
def test_dash_reads_standard_input(engine, monkeypatch, content, options):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert main(["embed", "-", "-o", "out.npy", *options]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), engine.encode(["rain", "", "sun"]))
    assert [path.name for path in Path().iterdir()] == ["out.npy"]


def test_error_names_standard_input_and_leaves_no_copy(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"rain\ncaf\xe9\n")))
    assert main(["embed", "-", "-o", "out.npy"]) == 1
    assert "error: standard input, line 2 is not valid text" in capsys.readouterr().err
    assert not list(Path().iterdir())
