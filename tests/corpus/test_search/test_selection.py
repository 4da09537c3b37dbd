"""Which files are searched, and how each is read."""

import base64
import json
import os
import random
from pathlib import Path

import pytest

import grt
from grt.corpus.search import Searcher

KEY_BODY = base64.encodebytes(random.Random(0).randbytes(300)).decode()
PRIVATE_KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{KEY_BODY}-----END OPENSSH PRIVATE KEY-----\n"


def list_searched(encoder, *paths, **options):
    (matches,) = Searcher(encoder, *paths, **options).search(["zebra"], 999)
    return sorted({match.path.as_posix() for match in matches})


def test_secret_files_are_searched_only_when_named(bag_encoder, write_files, read_cache_bytes):
    secrets = {
        "d/id_rsa": PRIVATE_KEY,
        "d/server.pem": "Bag Attributes\n" + PRIVATE_KEY,
        "d/account.json": json.dumps({"private_key": PRIVATE_KEY}),
        "d/putty.txt": "PuTTY-User-Key-File-3: ssh-rsa\nComment: hunter2",
        "d/prod.env": "PASSWORD=hunter2",
        "d/prod.env.bak": "# old\nexport PASSWORD=hunter2",
        "d/env.production": "PASSWORD=hunter2",
    }
    ordinary = {
        "d/env.py": "import os\nhome = os.environ['HOME']",
        "d/id_rsa.pub": "ssh-rsa AAAA user@host",
        "d/keys.txt": "A key starts with -----BEGIN RSA PRIVATE KEY----- on its first line.",
        "d/quoted.md": "An example:\n\n" + PRIVATE_KEY,
    }
    write_files(secrets | ordinary)
    for _ in range(2):
        assert list_searched(bag_encoder, "d") == sorted(ordinary)
        assert b"hunter2" not in read_cache_bytes()
        assert not any(line.encode() in read_cache_bytes() for line in KEY_BODY.split())
        assert list_searched(bag_encoder, "d", "d/prod.env", "d/id_rsa") == sorted(
            [*ordinary, "d/prod.env", "d/id_rsa"]
        )


@pytest.mark.parametrize("root", [".", "sub"])
def test_repository_files_are_those_that_git_lists(bag_encoder, write_files, run_git, tmp_path, root):
    names = [
        "a.txt",
        "log1.txt",
        "UPPER.TMP",
        "personal.txt",
        "x.a",
        "x.{a,b}",
        "tracked.tmp",
        "out/a.txt",
        "local.txt",
    ]
    write_files({f"sub/{name}": "zebra" for name in names})
    write_files({".gitignore": b"# caf\xe9\nlog[[:digit:]].txt\n*.tmp\n*.{a,b}\nout/\n", "../excludes": "personal.txt"})
    run_git("init")
    run_git("config", "core.ignorecase", "true")
    run_git("config", "core.excludesFile", str(tmp_path / "excludes"))
    run_git("add", "--force", "sub/tracked.tmp")
    write_files({".git/info/exclude": "local.txt"})
    assert list_searched(bag_encoder, root) == ["sub/a.txt", "sub/tracked.tmp", "sub/x.a"]
    assert list_searched(bag_encoder, "sub/out") == ["sub/out/a.txt"]


@pytest.mark.parametrize("is_outer_repository", [False, True])
def test_nested_repository_uses_its_own_rules(bag_encoder, write_files, run_git, is_outer_repository):
    write_files(dict.fromkeys(["a.log", "inner/a.log", "inner/a.tmp", "inner/b.tmp", "inner/c.txt"], "zebra"))
    write_files({".gitignore": "*.log", "inner/.gitignore": "*.tmp", "inner/.ignore": "c.txt"})
    run_git("init", "inner")
    run_git("-C", "inner", "add", "--force", "b.tmp")
    if is_outer_repository:
        run_git("init")
    assert list_searched(bag_encoder, ".") == ["inner/a.log", "inner/b.tmp"]


@pytest.mark.parametrize("has_git_directory", [False, True])
def test_ignore_files_apply_without_git(bag_encoder, write_files, monkeypatch, has_git_directory):
    monkeypatch.setenv("PATH", "")
    write_files(dict.fromkeys(["d/a.txt", "d/log1.txt", "d/x.a", "d/out/a.txt"], "zebra"))
    rules = b"\xef\xbb\xbfout/\r\n# caf\xe9\r\n[z-a]\r\nlog[[:digit:]].txt\r\n*.{a,b}\r\n"
    write_files({".gitignore": rules, ".git/HEAD": ""} if has_git_directory else {"d/.gitignore": rules})
    assert list_searched(bag_encoder, "d") == ["d/a.txt", "d/x.a"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include": "*.md"}, ["a.md", "src/deep/d.md"]),
        ({"include": ["*.{py,txt}"]}, ["b.txt", "src/c.py"]),
        ({"include": "src/*"}, ["src/c.py", "src/deep/d.md"]),
        ({"include": "root/src/*.py"}, ["src/c.py"]),
        ({"include": "**/deep/**"}, ["src/deep/d.md"]),
        ({"exclude": ["src", "root"]}, ["a.md", "b.txt"]),
        ({"include": "*.md", "exclude": "deep/"}, ["a.md"]),
    ],
)
def test_globs_select_files(bag_encoder, get_hits, write_files, options, expected):
    write_files({f"root/{name}": "zebra" for name in ["a.md", "b.txt", "src/c.py", "src/deep/d.md"]})
    expected = [f"root/{name}" for name in expected]
    assert list_searched(bag_encoder, "root", **options) == expected
    matches = Searcher(bag_encoder, "root").search("zebra", **options)
    assert sorted(match.path.as_posix() for match in matches) == expected
    patterns = {name: [value] if isinstance(value, str) else value for name, value in options.items()}
    flags = [f"--{name}={pattern}" for name in patterns for pattern in patterns[name]]
    assert sorted(Path(hit["path"]).as_posix() for hit in get_hits("root", "zebra", *flags)) == expected


def test_skipped_files_are_counted_and_listed(run_search, write_files):
    write_files({"d/a.txt": "zebra", "d/a.png": b"\0", "d/b.zip": b"\0", "d/.cache/a": "", "d/prod.env": "A=1"})
    summary = "grt: skipped 4 files: 2 binary (.png, .zip), 1 hidden, 1 secret"
    assert run_search("d", "zebra")[2].splitlines() == [summary]
    listed = [".cache: hidden", "a.png: binary", "b.zip: binary", "prod.env: secret"]
    assert run_search("d", "zebra", "--list-skipped")[2].splitlines() == [summary, *(f"  d{os.sep}{x}" for x in listed)]


@pytest.mark.parametrize(
    "content", ['{\n  "name": "zebra"\n}', '{"name": "zebra", "private": true}', '{"a": [1], // zebra\n}']
)
def test_json_that_is_no_table_is_searched_as_text(get_hits, write_files, content):
    write_files({"a.txt": "lion", "package.json": content})
    for paths in (["a.txt", "package.json"], ["package.json"]):
        assert get_hits(*paths, "-q", "zebra")[0]["text"] == content


@pytest.mark.parametrize(("name", "content"), [("t.csv", "id,animal\n1,zebra"), ("t.jsonl", '"zebra"\n{')])
def test_invalid_table_is_text_among_several_paths_and_an_error_alone(run_search, write_files, name, content):
    write_files({"a.txt": "lion", name: content})
    status, output, errors = run_search("a.txt", name, "-q", "zebra")
    assert status == 0 and "zebra" in output and f"{name} is searched as text" in errors
    assert run_search(name, "zebra")[:2] == (1, "")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize(("name", "content"), [("a.txt", "lion\r\nzèbre"), ("a.csv", "text\r\nzèbre")])
def test_single_file_with_byte_order_mark(get_hits, write_files, name, content, encoding):
    write_files({name: content.encode(encoding)})
    assert get_hits(name, "zèbre")[0].items() >= {"line": 2, "text": "zèbre"}.items()


def get_best_text(searcher):
    return searcher.search(["zebra"], 1)[0][0].text


@pytest.mark.parametrize("create_path", [str, grt.Corpus])
def test_refresh_reads_reordered_columns(bag_encoder, write_files, create_path):
    write_files({"t.csv": "id,text\n1,zebra"})
    searcher = Searcher(bag_encoder, create_path("t.csv"))
    assert get_best_text(searcher) == "zebra"
    write_files({"t.csv": "text,id\nzebra crossing,2"})
    searcher.refresh()
    assert get_best_text(searcher) == get_best_text(Searcher(bag_encoder, "t.csv")) == "zebra crossing"


@pytest.mark.parametrize("create_path", [str, grt.Corpus])
def test_chdir_does_not_change_the_searched_file(bag_encoder, write_files, monkeypatch, create_path):
    write_files({"t.csv": "text\noriginal", "other/t.csv": "text\nother"})
    searcher = Searcher(bag_encoder, create_path("t.csv"))
    monkeypatch.chdir("other")
    ((match,),) = searcher.search(["zebra"])
    assert match.text == get_best_text(Searcher(bag_encoder, "../t.csv")) == "original"
    assert match.path.read_text() == "text\noriginal"


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("has_searched", [False, True])
def test_retargeted_link_searches_its_new_target(bag_encoder, write_files, has_searched):
    write_files({"old.csv": "text\nold", "new.csv": "text\nnew"})
    Path("t.csv").symlink_to("old.csv")
    searcher = Searcher(bag_encoder, "t.csv")
    if has_searched:
        assert get_best_text(searcher) == "old"
        searcher.refresh()
    Path("t.csv").unlink()
    Path("t.csv").symlink_to("new.csv")
    assert get_best_text(searcher) == "new"
    assert get_best_text(Searcher(bag_encoder, "old.csv")) == "old"
