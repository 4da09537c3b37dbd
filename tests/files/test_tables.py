import csv
import gzip
import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from grt.files.lines import MAX_LINE_LENGTH
from grt.files.tables import open_table
from grt.files.texts import TEXT_COLUMNS

ROWS = [("NA", "007"), ("Hello, world; again", "1.50"), ("café", "x")]
CLEAN_CSV = 'text,label\nNA,007\n"Hello, world; again",1.50\ncafé,x\n'
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
FILE_VARIANTS = {
    "clean.csv": CLEAN_CSV,
    "windows.CSV": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "mac.csv": CLEAN_CSV.replace("\n", "\r"),
    "semicolons.csv": 'Text ;LABEL\nNA;007\n"Hello, world; again";1.50\ncafé;x',
    "hint.csv": 'sep=;\ntext;label\nNA;007\n"Hello, world; again";1.50\ncafé;x',
    "excel.txt": "text\tlabel\nNA\t007\nHello, world; again\t1.50\ncafé\tx\n",
    "commas.txt": CLEAN_CSV,
    "title.csv": "Survey,\n,\n" + CLEAN_CSV,
    "bare-title.csv": "Survey\n" + CLEAN_CSV,
    "comments.csv": "# Exported: Monday, 4 May\n" + CLEAN_CSV,
    "gaps.csv": CLEAN_CSV.replace("007\n", "007\n\n  \n,\n") + ",\n,\n",
    "padded.csv": 'text, label,\nNA, 007,\n"Hello, world; again", "1.50",\ncafé, x,\n',
    "pandas.csv": ',label,text\n0,007,NA\n1,1.50,"Hello, world; again"\n2,x,café\n',
    "lines.jsonl": '{"text":"NA","label":"007"}\n\n{"label":1.50,"text":"Hello, world; again"}\n'
    '{"text":"caf\\u00e9","label":"x"}',
    "array.json": json.dumps(RECORDS, indent=1),
}


def write_and_read(directory, name, content, *columns, **options):
    data = content.encode() if isinstance(content, str) else content
    (directory / name).write_bytes(data)
    return [row.cells for row in open_table(directory / name, expected_columns=columns).iter_rows(*columns, **options)]


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_give_same_rows(tmp_path, name):
    assert write_and_read(tmp_path, name, FILE_VARIANTS[name], "text", "label") == ROWS
    assert write_and_read(tmp_path, name + ".gz", gzip.compress(FILE_VARIANTS[name].encode()), "text", "label") == ROWS


@pytest.mark.parametrize("name", ["title.csv", "comments.csv", "hint.csv", "padded.csv"])
def test_header_is_found_without_expected_columns(tmp_path, name):
    assert write_and_read(tmp_path, name, FILE_VARIANTS[name]) == ROWS


def test_parquet_rows_lists_records_and_corruption(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"Text": ["NA", None, "b"], "n": [7, None, 8], "captions": [["x", "y"], None, []]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    table = open_table(tmp_path / "a.parquet")
    assert list(table.iter_rows("text", "n")) == [(1, ("NA", "7")), (3, ("b", "8"))]
    assert [row.cells for row in table.iter_rows("text", keep_empty=True)] == [("NA",), ("",), ("b",)]
    assert [row.cells for row in table.iter_lists("text", "captions")] == [(["NA"], ["x", "y"]), (["b"], [])]
    assert list(table.iter_records("text")) == [(1, "NA", {"n": "7"}), (2, "", {"n": ""}), (3, "b", {"n": "8"})]
    original = (tmp_path / "a.parquet").read_bytes()
    for damaged in (original[:-9], original[:4] + bytes(40) + original[44:], b"text\n"):
        with pytest.raises(ValueError, match=r"b\.parquet is not a Parquet file, or is damaged"):
            write_and_read(tmp_path, "b.parquet", damaged, "text")


def test_records_tolerate_invalid_other_cells(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 7, "text": "a", "tags": ["x"], "odd": "\\ud83d", "none": null}')
    assert list(open_table(tmp_path / "a.jsonl").iter_records("text")) == [
        (1, "a", {"id": "7", "odd": "\ufffd", "none": ""})
    ]
    (tmp_path / "a.csv").write_text("n,text,n,id\n1,a,2,007\n")
    assert list(open_table(tmp_path / "a.csv").iter_records("text")) == [(2, "a", {"id": "007"})]


def test_keep_empty_preserves_all_but_trailing_empty_rows(tmp_path):
    expected = [("a",), ("",), ("b",)]
    assert write_and_read(tmp_path, "a.txt", "a\n\nb\n\n\n", "text", keep_empty=True) == expected
    assert write_and_read(tmp_path, "a.csv", "text,n\na,1\n,\n\nb,2\n,\n", "text", keep_empty=True) == expected


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nfirst\n\nthird\n", ["first", "", "third"]),
        ("text\r\n\r\nsecond\r\n \r\n\r\nfifth\r\n\r\n", ["", "second", "", "", "fifth"]),
        ('text\nfirst\n""\n', ["first", ""]),  # as pandas writes a missing last value
        ('Survey\n""\ntext\nfirst\n', ["first"]),
        ("text\nfirst\n\ntext\n", ["first", "", "text"]),
    ],
)
def test_blank_line_is_empty_cell_in_single_column(tmp_path, content, texts):
    assert write_and_read(tmp_path, "a.csv", content, "text", keep_empty=True) == [(text,) for text in texts]
    assert write_and_read(tmp_path, "a.csv", content, "text") == [(text,) for text in texts if text]


@given(st.lists(st.text('ab,;\t "', max_size=4).map(str.strip), min_size=1))
def test_single_column_round_trips_through_csv_module(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "column.csv"
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([text] for text in ["text", *texts])
    assert [text for _, (text,) in open_table(path, ["text"]).iter_rows(keep_empty=True)] == texts


@pytest.mark.parametrize(
    "first_line", ["Text, content, and images were lost", "text\tlabel", "Body; text", "text", "sep=;"]
)
def test_text_file_is_read_as_lines_without_expected_columns(tmp_path, first_line):
    (tmp_path / "a.txt").write_text(f"{first_line}\nsecond, line\n")
    for table in (open_table(tmp_path / "a.txt"), open_table(tmp_path / "a.txt", TEXT_COLUMNS, lines=True)):
        assert [text for _, (text,) in table.iter_rows()] == [first_line, "second, line"]


@pytest.mark.parametrize(
    ("content", "column", "texts"),
    [
        ("id,subject\n1,rain\n", "subject", ["rain"]),
        ("text,label\nrain,1\n", "text", ["rain"]),
        ("subject\nrain, again\n", "subject", ["rain, again"]),
        ("rain, again\n\nText, call or write\n", "text", ["rain, again", "Text, call or write"]),
        ('"never closed\nrain\n', "text", ['"never closed', "rain"]),
    ],
)
def test_text_file_with_named_column(tmp_path, content, column, texts):
    assert write_and_read(tmp_path, "a.txt", content, column) == [(text,) for text in texts]


@given(st.lists(st.text(min_size=1), max_size=4), st.sampled_from([", ", " ", "\n "]))
def test_list_literal_in_csv_cell_is_parsed(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "lists.csv"
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("list", "note"), (f"[{delimiter.join(map(repr, texts))}]", "[sic] 'a' [b]")])
    assert [row.cells for row in open_table(path).iter_lists()] == [(texts, ["[sic] 'a' [b]"])]


def test_unquoted_files_keep_literal_quotes(tmp_path):
    one_column = 'text\nyes, really; yes\n"Go," he said\n"a, b"\n'
    assert write_and_read(tmp_path, "a.csv", one_column, "text") == [
        ("yes, really; yes",),
        ('"Go," he said',),
        ("a, b",),
    ]
    tabs = 'text\tn\n"never closed\t1\nsay "hi" now\t2\n'
    assert write_and_read(tmp_path, "a.tsv", tabs, "text") == [('"never closed',), ('say "hi" now',)]


def test_row_numbers_are_line_numbers(tmp_path):
    (tmp_path / "a.csv").write_text('Title,\ntext,n\n"two\nlines",1\n\nlast,2\n')
    table = open_table(tmp_path / "a.csv", expected_columns=["text"])
    assert [table.format_location(row) for row in table.iter_rows()] == [
        f"{table.path}, line 3",
        f"{table.path}, line 6",
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,n\na,1\nb, c,2\n", "line 3 has 3 cells"),
        ("a.csv", "text,n\na,1\nb, c,\n", "line 3 has 3 cells"),
        ("a.csv", "text,n\na,1\nbroken\nline,2\n", "line 3 has 1 cells"),
        ("a.csv", 'text,n\n"open,1\nb,2\n', "line 2 has a misplaced or unclosed quote"),
        ("a.csv", "message,kind\nhello,text\nbye,text\n", "no column 'text': it has 'message', 'kind'"),
        ("a.tsv", 'text\tn\n"Go on\t1\nno\t2\n6 ft 2"\t3\n', "lines 2 to 4 are either 3 rows"),
        ("a.csv", "text,text\na,b\n", "2 columns named"),
        ("a.csv", "", "empty"),
        ("a.csv", "text\nok\ncafé\n".encode("cp1252"), "line 3 .* UTF-8"),
        ("a.txt", "hello".encode("utf-16-le"), "not utf-8 text.*`encoding="),
        ("a.txt.gz", gzip.compress(b"hello\n" * 99)[:-9], "cannot be read"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1 has a list"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1 is not valid text .* lone surrogate"),
        ("a.xlsx", "PK", "workbook"),
    ],
)
def test_rejects_malformed_file_and_names_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        write_and_read(tmp_path, name, content, "text")


def test_line_length_limit(tmp_path):
    assert len(write_and_read(tmp_path, "a.txt", "x" * MAX_LINE_LENGTH + "\nb\n")) == 2
    with pytest.raises(ValueError, match="line 2 is longer than the limit"):
        write_and_read(tmp_path, "a.txt", "b\n" + "x" * (MAX_LINE_LENGTH + 1))


cell_texts = st.text(st.sampled_from("ab é#,;|\t\"'\n\\0"), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(cell_texts, cell_texts)),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
def test_rows_round_trip_through_csv_module(tmp_path_factory, rows, separator, quoting):
    assume(separator != "\t" or not any("\t" in text and "\n" in text for row in rows for text in row))  # ambiguous
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator, quoting=quoting).writerows([("text", "label"), *rows])
    assert [row.cells for row in open_table(path, expected_columns=["text"]).iter_rows()] == rows
    assert [row.cells for row in open_table(path).iter_rows()] == rows
