"""Deleted text leaves the cache, and `grt cache` lists and clears indexes."""

import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grt.cli import main
from grt.corpus.search import Searcher, indexing


@pytest.fixture(autouse=True)
def stable_mtimes(monkeypatch):
    monkeypatch.setattr(indexing, "_is_mtime_stable", lambda _: True)


@pytest.fixture
def search_paths(bag_encoder):
    return lambda *paths, **options: Searcher(bag_encoder, *paths, **options).search(["zebra"])[0]


@pytest.mark.parametrize("paths", [["d/private"], ["d/private/t.csv"], ["d/private/t.csv", "d/a.txt"]])
def test_any_search_erases_deleted_paths(search_paths, write_files, read_cache_bytes, paths):
    write_files({"d/private/t.csv": "text\nquokka", "d/a.txt": "lion", "unrelated/a.txt": "zebra"})
    search_paths(*paths)
    assert b"quokka" in read_cache_bytes()
    shutil.rmtree("d/private")
    search_paths("unrelated")
    assert b"quokka" not in read_cache_bytes() and b"private" not in read_cache_bytes()


@pytest.mark.parametrize("first_path", ["d", "d/sub", "d/sub/a.txt"])
@pytest.mark.parametrize("second_path", ["d", "d/sub", "d/sub/a.txt"])
def test_edit_is_erased_from_overlapping_indexes(search_paths, write_files, read_cache_bytes, first_path, second_path):
    write_files({"d/sub/a.txt": "quokka"})
    search_paths(first_path)
    write_files({"d/sub/a.txt": "zebra"})
    search_paths(second_path)
    assert b"quokka" not in read_cache_bytes()
    assert search_paths(first_path)[0].text == "zebra"


def test_emptied_table_is_erased(search_paths, write_files, read_cache_bytes):
    write_files({"t.csv": "text\nquokka"})
    search_paths("t.csv")
    write_files({"t.csv": "text\n"})
    with pytest.raises(ValueError, match="no text"):
        search_paths("t.csv")
    assert b"quokka" not in read_cache_bytes()


def test_pruning_keeps_vectors_of_appended_table(search_paths, bag_encoder, write_files):
    rows = ["title,body", *(f"title {number},body {number}" for number in range(512))]
    for content in (rows, [*rows, "new title,new body"]):
        bag_encoder.embedded_texts.clear()
        write_files({"t.csv": "\n".join(content)})
        search_paths("t.csv", column="title")
        search_paths("t.csv", column="body")
    assert bag_encoder.embedded_texts == ["new title", "new body"]


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_deleted_words_leave_the_cache_bytes(search_paths, write_files, read_cache_bytes, seed):
    generator = random.Random(seed)
    shutil.rmtree("d", ignore_errors=True)
    words = {
        f"d/{number}.txt": ["".join(generator.choices("bcdfghkmpqvwxz", k=14)) for _ in range(generator.randint(1, 90))]
        for number in range(60)
    }
    write_files({name: " ".join(file_words) for name, file_words in words.items()})
    search_paths("d")
    for _ in range(3):
        deleted_names = generator.sample(sorted(words), 15)
        for name in deleted_names:
            Path(name).unlink()
        search_paths("d")
        content = read_cache_bytes()
        # FTS5 stores a word without the prefix that it shares with the previous one.
        suffixes = [word[4:].encode() for name in deleted_names for word in words.pop(name)[::9]]
        assert not [suffix for suffix in suffixes if suffix in content]


def test_indexes_in_earlier_formats_are_erased(search_paths, write_files):
    write_files({"cache/search-v2/0-0/index.sqlite": "quokka", "cache/notes.txt": "zebra"})
    search_paths("cache/notes.txt", cache="cache")
    assert sorted(path.name for path in Path("cache").iterdir()) == ["notes.txt", "search-v3"]


def test_cache_command_lists_and_clears(search_paths, write_files, read_cache_bytes, capsys):
    def run_cache(*arguments):
        assert main(["cache", *arguments]) == 0
        return capsys.readouterr().out

    assert run_cache().startswith("0 indexes")
    write_files({"first/a.txt": "quokka", "second/a.txt": "wombat"})
    search_paths("first")
    search_paths("second")
    assert all(text in run_cache("list") for text in (str(Path("first").resolve()), "second", "2 indexes"))
    assert "cleared 1 index," in run_cache("clear", "first")
    assert b"quokka" not in read_cache_bytes() and b"wombat" in read_cache_bytes()
    run_cache("clear")
    assert not read_cache_bytes() and search_paths("first")[0].text == "quokka"
