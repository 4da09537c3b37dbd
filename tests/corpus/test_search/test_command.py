import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = {
    "docs/pets.md": "# Pets\n\nThe dog barks at the postman.\n",
    "docs/money.md": "Stocks fell sharply on Wall Street.\n",
    "docs/deep/food.txt": "Bake the bread for an hour.\n",
    "notes.txt": "rain in the hills\n\na dog barks\nfresh bread\n",
}


@pytest.fixture(autouse=True)
def sample_files(working_directory, write_files):
    write_files(DOCS)


def get_paths(results):
    return sorted(Path(hit["path"]).as_posix() for hit in results)


def test_directory_hits_have_path_lines_and_text(get_hits, run_search):
    best, *others = get_hits("docs", "a barking puppy")
    assert len(others) == 2 and best.pop("score") > others[0]["score"] >= others[1]["score"]
    text = "# Pets\n\nThe dog barks at the postman."
    assert best == {
        "query": "a barking puppy",
        "path": str(Path("docs/pets.md")),
        "line": 1,
        "end_line": 3,
        "text": text,
    }
    assert run_search("docs", "-k", "1", "stocks")[1].endswith(f"  {Path('docs/money.md')}:1: {DOCS['docs/money.md']}")


def test_single_file_is_searched_by_line_with_several_queries(get_hits, run_search):
    results = get_hits("notes.txt", "fresh bread", "a dog barks", "-k", "1")
    assert [(hit["query"], hit["line"]) for hit in results] == [("fresh bread", 4), ("a dog barks", 3)]
    assert (
        run_search("notes.txt", "fresh bread", "-k", "1", "--keyword-weight", "0")[1] == " 1.000  line 4: fresh bread\n"
    )
    assert len(get_hits("notes.txt", "bread", "--split", "passages")) == 1
    assert [len(get_hits("docs/pets.md", "dog", *split)) for split in ([], ["--split", "rows"])] == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "searched", "queries"),
    [
        ("docs/pets.md docs/money.md dog", ["docs/money.md", "docs/pets.md"], ["dog"]),
        ("docs/pets.md -k 5 docs/money.md dog", ["docs/money.md", "docs/pets.md"], ["dog"]),
        ("docs/deep notes.txt docs/deep/food.txt dog", ["docs/deep/food.txt", "notes.txt"], ["dog"]),
        ("docs/deep -q notes.txt -q docs", ["docs/deep/food.txt"], ["notes.txt", "docs"]),
        ("notes.txt docs", ["notes.txt"], ["docs"]),
        ("notes.txt TCP/IP node.js", ["notes.txt"], ["TCP/IP", "node.js"]),
    ],
)
def test_splits_arguments_into_paths_and_queries(get_hits, arguments, searched, queries):
    results = get_hits(*arguments.split())
    assert sorted(set(get_paths(results))) == searched
    assert list(dict.fromkeys(hit["query"] for hit in results)) == queries


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("docs/pets.md docs/typo.md dog", "docs/typo.md looks like a path, but does not exist"),
        ("notes.txt dog docs/pets.md", "follows a query"),
        ("docs typo dog", "typo does not exist"),
        (". docs", "may be a path or the query"),
        ("nowhere dog", "nowhere does not exist"),
        ("docs dog --column text", "--column is for"),
        ("docs/pets.md docs/money.md", "there is no query"),
        ("docs \u200b", "nothing to search for"),
    ],
)
def test_rejects_ambiguous_arguments(run_search, monkeypatch, arguments, message):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    status, output, errors = run_search(*arguments.split(" "))
    assert (status, output) == (1, "") and message in errors


def test_json_includes_other_columns(get_hits, write_files):
    long_text = "filler words " * 400 + "the parcel was lost"
    write_files({"a.csv": f"id,subject,score\n007,card declined,5\n008,{long_text},1\n"})
    write_files({"b.jsonl": '{"subject": "lost dog", "id": "x", "tags": [1]}'})
    results = {hit["id"]: hit for hit in get_hits("a.csv", "b.jsonl", "parcel", "--column", "subject")}
    assert next(iter(results)) == "008" and len(results) == 3
    assert (results["007"]["line"], results["007"]["column_score"], results["008"]["column_score"]) == (2, "5", "1")
    assert results["008"]["text"].endswith("parcel was lost") and results["008"]["line"] == 3


def test_reads_queries_from_stdin(run_search, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("dog\r\n\n\u200b\nstocks\nbread"))
    status, output, errors = run_search("docs", "-k", "1", "--json")
    assert [Path(json.loads(line)["path"]).stem for line in output.splitlines()] == ["pets", "money", "food"]
    assert status == 0 and "nothing to search for" in errors


def test_flushes_each_result_without_importing_torch():
    code = "import sys, grt.cli; status = grt.cli.main(); sys.exit(status or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "search", "docs", "-k", "1", "--json", "--cache", "../c", "--device", "cpu"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        for query, stem in [("dog", "pets"), ("stocks", "money")]:
            print(query, file=process.stdin, flush=True)
            assert Path(json.loads(process.stdout.readline())["path"]).stem == stem
        assert process.communicate() == ("", "") and process.returncode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
def test_escapes_control_characters(run_search, get_hits, write_files):
    name = os.fsdecode(b"odd/\x1b[2J\n\xff.txt")
    write_files({name: "\x1b]0;bread\x07\nmore \x9b bread"})
    status, output, _ = run_search("odd", "-q", "bread\x1b[2J", "-q", "bread\nrolls")
    assert status == 0 and all(line.isprintable() for line in output.split("\n"))
    assert output.count(r"odd/\x1b[2J\n\udcff.txt:1-2") == 2 and r"bread\nrolls:" in output
    assert get_paths(get_hits("odd", "bread")) == [name]


def test_escapes_text_that_stdout_cannot_encode(run_search, write_files, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    write_files({"notes.txt": "a café"})
    assert run_search("notes.txt", "café", "thé")[0] == 0
    assert output.buffer.getvalue().count(rb"caf\xe9") == 3


def test_reports_unwritable_cache(run_search):
    status, _, errors = run_search("docs", "dog", "--cache", "notes.txt/cache")
    assert status == 1 and "cannot write" in errors and str(Path("notes.txt/cache")) in errors and "--cache" in errors


@pytest.mark.parametrize("in_git", [False, True])
def test_skips_hidden_ignored_and_binary_files(get_hits, write_files, run_git, in_git):
    skipped = [".env", ".notes/a.md", "a.log", "build/a.txt", "deep/secret.txt", ".kept"]
    write_files({f"docs/{name}": "dog" for name in [*skipped, "keep.log", "secret.txt", "outer.txt"]})
    write_files({"docs/.gitignore": "*.log\n!keep.log\n!.kept\nbuild/\n", "docs/deep/.gitignore": "/secret.txt"})
    write_files(
        {"docs/a.png": b"\x89PNG\0 dog", "docs/a.pdf": "%PDF-1.4 dog", "docs/empty.md": "", ".gitignore": "outer.txt"}
    )
    if in_git:
        run_git("init")
    if os.name == "posix":
        Path("docs/link.txt").symlink_to("../notes.txt")
        Path("docs/loop").symlink_to(".")
        os.mkfifo("docs/pipe")
    names = ["deep/food.txt", "keep.log", "money.md", *["outer.txt"] * (not in_git), "pets.md", "secret.txt"]
    for _ in range(2):  # the second time, the directory holds an index
        results = get_hits("docs", "dog", "--cache", "docs/cache", allow_warnings=True)
        assert get_paths(results) == [f"docs/{name}" for name in names]
    assert get_paths(get_hits("docs/.env", "docs/a.log", "dog")) == ["docs/.env", "docs/a.log"]


def test_warns_about_binary_and_undecodable_files(run_search, write_files):
    write_files({"a.png": b"\0", "old/a.txt": "the café is shut".encode("cp1252"), "none/.hidden": "dog"})
    errors = run_search("notes.txt", "a.png", "dog")[2]
    assert errors == "grt: skipped a.png: binary (it is not text)\ngrt: skipped 1 file: 1 binary (.png)\n"
    for _ in range(2):
        _, output, errors = run_search("old", "shut")
        assert "is shut" in output and "a.txt has bytes that are not utf-8" in errors
    _, output, errors = run_search("old", "shut", "--encoding", "cp1252")
    assert "café" in output and not errors
    write_files({"old/a.txt": "the sign \ufffd is valid text"})
    assert not run_search("old", "sign")[2]
    assert "no text to search in none" in run_search("none", "dog")[2]


@pytest.mark.skipif(os.name != "posix" or os.geteuid() == 0, reason="needs a user whom file modes bind")
def test_reports_unreadable_files_and_searches_the_rest(run_search):
    unreadable_paths = [Path("docs/deep"), Path("docs/money.md")]
    for path in unreadable_paths:
        path.chmod(0)
    status, output, errors = run_search("docs", "dog")
    assert status == 0 and "pets.md" in output and "docs/deep" in errors and "money.md: unreadable" in errors
    for path in unreadable_paths:
        path.chmod(0o700)
    assert "money.md" in run_search("docs", "dog")[1]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_byte_order_marks_and_line_endings_do_not_change_hits(get_hits, write_files, encoding, line_end):
    clean = get_hits("docs", "dog")
    write_files({"docs/pets.md": DOCS["docs/pets.md"].replace("\n", line_end).encode(encoding)})
    assert get_hits("docs", "dog") == clean


@pytest.mark.parametrize(("separator", "path"), [("\n", "big"), (" ", "big"), (" ", "big/a.txt")])
def test_finds_sentence_at_end_of_5_mb_file(get_hits, write_files, separator, path):
    sentences = ["The quarterly report lists the sales of each regional office."] * 82_000
    text = separator.join([*sentences, "The lighthouse keeper feeds a tame seal."])
    write_files({"big/a.txt": text})
    (best,) = get_hits(path, "who feeds the seal", "-k", "1")
    assert len(text) > 5e6 and best["text"].endswith("a tame seal.") and best["end_line"] == text.count("\n") + 1
