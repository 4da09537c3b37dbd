import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grt.corpus.search import Searcher, index, indexing, passages
from grt.corpus.search.indexing import _is_mtime_stable

FILES = {f"d/{number}.txt": f"file {number} " + f"word{number} and more. " * 150 for number in range(12)}


@pytest.fixture(autouse=True)
def sample_files(working_directory, write_files, monkeypatch):
    monkeypatch.setattr(indexing, "_is_mtime_stable", lambda _: True)
    write_files(FILES)


def search_all(model, path="d", cache="cache"):
    results = Searcher(model, path, cache=cache).search(["word3 file", "zebra"], 999)
    return [sorted((str(m.path), m.line, m.text, round(m.score, 4)) for m in matches) for matches in results]


def get_database_path():
    (file,) = Path("cache").rglob("index.sqlite")
    return file


def test_update_reads_and_embeds_only_changes(bag_encoder, write_files, monkeypatch):
    search_all(bag_encoder)
    read_paths = []
    reader_class = indexing.FileReader
    monkeypatch.setattr(
        indexing, "FileReader", lambda source, *rest: read_paths.append(source.path) or reader_class(source, *rest)
    )
    bag_encoder.embedded_texts.clear()
    Path("d/1.txt").rename("d/renamed.txt")
    Path("d/2.txt").unlink()
    write_files({"d/3.txt": "A zebra.\n\n" + FILES["d/3.txt"]})
    results = search_all(bag_encoder)
    assert [Path(path).name for path in read_paths] == ["3.txt", "renamed.txt"]
    assert bag_encoder.embedded_texts == ["A zebra."]
    assert b"word2 and" not in get_database_path().read_bytes()
    assert results == search_all(bag_encoder, cache="fresh")


def test_inserting_a_row_embeds_one_row(bag_encoder, write_files):
    rows = [f"row {number}" for number in range(600)]
    for text in (rows, ["zebra", *rows]):
        bag_encoder.embedded_texts.clear()
        write_files({"rows.txt": "\n".join(text)})
        results = search_all(bag_encoder, "rows.txt")
    assert bag_encoder.embedded_texts == ["zebra"] and results == search_all(bag_encoder, "rows.txt", "fresh")


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.lists(st.integers(0, 3), max_size=4)), max_size=4))
def test_updated_index_matches_new_index(bag_encoder, write_files, monkeypatch, history):
    monkeypatch.setattr(indexing, "_is_mtime_stable", lambda _: False)
    monkeypatch.setattr(passages, "BLOCK_PASSAGES", 2)
    monkeypatch.setattr(indexing, "COMMIT_CHARACTERS", 2000)
    for state in history:
        for file in Path("e").glob("*"):
            file.unlink()
        write_files({f"e/{name}": "\n\n".join(f"word{part} " * 100 for part in parts) for name, parts in state.items()})
        write_files({"e/constant": "zebra"})
        assert search_all(bag_encoder, "e") == search_all(bag_encoder, "e", tempfile.mkdtemp(dir="."))


def test_detects_edit_with_same_size_and_mtime(bag_encoder, write_files, monkeypatch):
    monkeypatch.setattr(indexing, "_is_mtime_stable", _is_mtime_stable)
    for text in ("lions", "zebra", "tiger"):
        write_files({"e/a.txt": text})
        os.utime("e/a.txt", (1e9, 1e9))
        assert search_all(bag_encoder, "e")[0][0][2] == text


def test_searcher_updates_after_refresh_or_another_search(bag_encoder, write_files):
    searcher = Searcher(bag_encoder, "d", cache="cache")
    searcher.search(["zebra"])
    for text, trigger_update in [("zebra", searcher.refresh), ("zebra crossing", lambda: search_all(bag_encoder))]:
        write_files({"d/0.txt": text})
        trigger_update()
        assert searcher.search(["zebra"], 1)[0][0].text == text


def test_models_have_separate_indexes(bag_encoder, engine):
    expected = [search_all(model, cache=f"own{number}") for number, model in enumerate([bag_encoder, engine])]
    assert [search_all(model) for model in (bag_encoder, engine, bag_encoder)] == [*expected, expected[0]]


def test_interruption_keeps_committed_batches(bag_encoder, write_files, monkeypatch):
    monkeypatch.setattr(indexing, "COMMIT_CHARACTERS", 1)
    write_files({"rows.txt": "\n".join(f"row {number}" for number in range(1000))})
    bag_encoder.interrupt_after = 512
    with pytest.raises(KeyboardInterrupt):
        search_all(bag_encoder, "rows.txt")
    bag_encoder.interrupt_after = None
    results = search_all(bag_encoder, "rows.txt")
    assert len(bag_encoder.embedded_texts) == 1000 and results == search_all(bag_encoder, "rows.txt", "fresh")


CRASH_SCRIPT = """
import os, grt
from grt.corpus.search import index, indexing
indexing.COMMIT_CHARACTERS = 1
commit = index.Index.commit
commits = iter(range(99))
def commit_or_exit(self):
    if next(commits) == 9:
        self._connection.execute("PRAGMA cache_size = 1")
        self._connection.execute("UPDATE blocks SET data = zeroblob(99999)")  # half-written pages reach the file
        os._exit(9)
    commit(self)
index.Index.commit = commit_or_exit
grt.Searcher(grt.Encoder(), "d", cache="cache").search(["zebra"])
"""


def test_crash_during_write_keeps_earlier_commits(engine, monkeypatch, caplog):
    assert subprocess.run([sys.executable, "-c", CRASH_SCRIPT]).returncode == 9
    expected = search_all(engine, cache="fresh")
    embedded_texts = []
    embed = indexing.embed_passages
    monkeypatch.setattr(
        indexing, "embed_passages", lambda model, texts: embedded_texts.extend(texts) or embed(model, texts)
    )
    assert search_all(engine) == expected and not caplog.text
    assert sum(text.startswith("file") for text in embedded_texts) == len(FILES) - 9


def test_concurrent_searches_agree():
    command = [sys.executable, "-m", "grt", "search", "d", "word3", "--cache", "cache", "--device", "cpu"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    (output,) = {process.communicate()[0] for process in processes}
    assert b"3.txt" in output.splitlines()[0] and not any(process.returncode for process in processes)


@given(st.floats(0, 1), st.sampled_from([1, 300, 16384, 10**7]), st.sampled_from([b"\0", b"\x7f", b""]))
def test_corrupted_bytes_do_not_change_results(bag_encoder, position, size, filler):
    expected = search_all(bag_encoder)
    content = get_database_path().read_bytes()
    nonzero_offsets = [offset for offset, byte in enumerate(content) if byte]
    start = nonzero_offsets[int(position * (len(nonzero_offsets) - 1))]
    get_database_path().write_bytes(
        content[:start] + filler * len(content[start : start + size]) + content[start + size :]
    )
    assert search_all(bag_encoder) == expected


@pytest.mark.parametrize("has_same_signature", [False, True], ids=["signature changed", "signature unchanged"])
@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE blocks SET data = zeroblob(length(data)) WHERE id = 4",
        "UPDATE blocks SET data = substr(data, 5) WHERE id = 4",
        "DELETE FROM blocks WHERE id = 4",
        "UPDATE passages SET line = 7",
        "UPDATE passages SET text = CAST(x'ff' AS TEXT)",
        "DROP TABLE keywords",
    ],
)
def test_damaged_index_is_detected_and_rebuilt(bag_encoder, caplog, monkeypatch, damage, has_same_signature):
    expected = search_all(bag_encoder)
    with closing(sqlite3.connect(get_database_path())) as connection, connection:
        connection.execute(damage)
    if has_same_signature:
        monkeypatch.setattr(index.Index, "rebuild_derived_tables", lambda _: None)
    assert search_all(bag_encoder) == expected and "is damaged" in caplog.text


def test_copied_index_is_reused(bag_encoder, write_files):
    write_files({"rows.txt": "lion\0 zebra\n" + "tiger " * 20})
    expected = search_all(bag_encoder, "rows.txt")
    shutil.copytree("cache", "copy")
    bag_encoder.embedded_texts.clear()
    assert search_all(bag_encoder, "rows.txt", "copy") == expected and not bag_encoder.embedded_texts


def test_full_disk_is_reported_and_keeps_index(bag_encoder, write_files, monkeypatch):
    search_all(bag_encoder)
    write_files({"d/new.txt": " ".join(map(str, range(50_000)))})
    with monkeypatch.context() as patch:
        patch.setattr(index, "_SESSION", index._SESSION + "PRAGMA max_page_count = 1;")
        with pytest.raises(OSError, match=r"cannot write .*cache.*full"):
            search_all(bag_encoder)
    bag_encoder.embedded_texts.clear()
    search_all(bag_encoder)
    assert bag_encoder.embedded_texts and not any("word" in text for text in bag_encoder.embedded_texts)


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_index_is_readable_only_by_owner(bag_encoder):
    search_all(bag_encoder)
    assert [path.stat().st_mode & 0o077 for path in (get_database_path(), *get_database_path().parents[:2])] == [
        0,
        0,
        0,
    ]
