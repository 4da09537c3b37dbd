import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt.cli import main
from grt.corpus import encoders, source
from grt.corpus.embedding import embed_corpus
from grt.corpus.source import Corpus

TEXTS = ["NA", "007", "", "A man plays, loudly.", *(f"sentence number {n} " * (n % 3) + "ends" for n in range(10))]
WRITERS = {
    "txt": lambda path: path.write_text("\n".join(TEXTS)),
    "csv": lambda path: path.write_text("id;Text\n" + "".join(f"{n};{text}\n" for n, text in enumerate(TEXTS))),
    "jsonl": lambda path: path.write_text("\n".join(json.dumps({"id": 1, "body": text or None}) for text in TEXTS)),
    "parquet": lambda path: import_parquet().write_table(sys.modules["pyarrow"].table({"anything": TEXTS}), path),
}


def import_parquet():
    return pytest.importorskip("pyarrow.parquet")


@pytest.fixture(scope="module")
def model():
    return grt.Encoder()


@pytest.fixture
def recorder(monkeypatch, model):
    """Record the texts that the command encodes. Raise KeyboardInterrupt after `interrupt_after` texts, if set."""

    class Recorder(list):
        interrupt_after = None

        def __getattr__(self, name):
            return getattr(model, name)

        def encode_rows(self, texts, dim):
            if self.interrupt_after is not None and len(self) >= self.interrupt_after:
                self.interrupt_after = None
                raise KeyboardInterrupt
            self.extend(texts)
            return model.encode_rows(texts, dim)

    instance = Recorder()
    monkeypatch.setattr(encoders, "open_encoder", lambda *_: instance)
    return instance


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "CHUNK_ROWS", 4)
    monkeypatch.chdir(tmp_path)
    WRITERS["txt"](tmp_path / "in.txt")
    return tmp_path


def run_embed(*options, file="in.txt", output="out.npy"):
    return main(["embed", file, "-o", output, "--quiet", *options])


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_one_vector_per_row(directory, model, recorder, suffix):
    WRITERS[suffix](directory / f"in.{suffix}")
    assert run_embed(file=f"in.{suffix}") == 0
    assert recorder == TEXTS
    np.testing.assert_allclose(np.load("out.npy"), model.encode(TEXTS), atol=1e-5)
    assert {path.name for path in directory.iterdir()} == {"in.txt", f"in.{suffix}", "out.npy"}


def test_parquet_output_with_truncated_vectors(model, recorder):
    read_table = import_parquet().read_table
    assert run_embed("--dim", "16", output="out.parquet") == 0
    table = read_table("out.parquet")
    assert table["text"].to_pylist() == TEXTS
    expected = model.encode(TEXTS, truncate_dim=16)
    np.testing.assert_allclose(table["embedding"].to_pylist(), expected, atol=1e-5)
    assert table.schema.metadata[b"grt_model_fingerprint"].decode() == model.fingerprint


def test_encoding_option(directory, recorder):
    (directory / "in.csv").write_text("note,n\ncafé,1\n", encoding="cp1252")
    assert run_embed("--encoding", "cp1252", "--column", "NOTE", file="in.csv") == 0
    assert recorder == ["café"]


@pytest.mark.parametrize("suffix", [".npy", ".parquet"])
def test_resumed_run_encodes_remaining_rows_and_writes_same_bytes(directory, recorder, suffix):
    if suffix == ".parquet":
        import_parquet()
    recorder.interrupt_after = 8
    assert run_embed(output="out" + suffix) == 130
    assert not (directory / f"out{suffix}").exists()
    assert run_embed(output="out" + suffix) == 0
    assert recorder == TEXTS
    assert run_embed(output="uninterrupted" + suffix) == 0
    assert (directory / f"out{suffix}").read_bytes() == (directory / f"uninterrupted{suffix}").read_bytes()


def test_rejects_resume_with_other_model_or_texts(directory, model, recorder):
    other_model = grt.Encoder(max_seq_length=3)
    recorder.interrupt_after = 8
    assert run_embed() == 130
    with pytest.raises(ValueError, match="another model"):
        embed_corpus(other_model, Corpus("in.txt"), "out.npy")
    (directory / "edited.txt").write_text("\n".join(["edited", *TEXTS[1:]]))
    with pytest.raises(ValueError, match="other texts"):
        embed_corpus(model, Corpus("edited.txt"), "out.npy")
    embed_corpus(other_model, Corpus("in.txt"), "out.npy", overwrite=True)
    np.testing.assert_allclose(np.load("out.npy"), other_model.encode(TEXTS), atol=1e-5)


def make_file_editor(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    ("name", "corrupt", "expected_texts"),
    [
        ("vectors.npy", make_file_editor(lambda data: data[: len(data) * 6 // 14]), TEXTS[4:]),
        ("vectors.npy", make_file_editor(lambda data: data[:-1]), TEXTS[8:]),
        ("vectors.npy", make_file_editor(lambda data: data + b"more"), TEXTS[8:]),
        ("vectors.npy", make_file_editor(lambda data: bytes(200) + data[200:]), TEXTS[:4] + TEXTS[8:]),
        ("vectors.npy", make_file_editor(lambda data: b""), TEXTS),
        ("vectors.npy", os.remove, TEXTS),
        ("job.json", make_file_editor(lambda data: b""), TEXTS),
        ("job.json", make_file_editor(lambda data: b"\xff" * len(data)), TEXTS),
        ("job.json", make_file_editor(lambda data: b"[]"), TEXTS),
        ("job.json", make_file_editor(lambda data: data.replace(b'version": 2', b'version": 1')), TEXTS),
        ("job.json", os.remove, TEXTS),
        ("done/4", make_file_editor(lambda data: b""), TEXTS[4:]),
        ("done/4", make_file_editor(lambda data: data[:-2]), TEXTS[4:]),
    ],
)
def test_corrupt_work_is_recomputed(directory, model, recorder, name, corrupt, expected_texts):
    recorder.interrupt_after = 8
    assert run_embed() == 130
    corrupt(directory / "out.npy.partial" / name)
    recorder.clear()
    assert run_embed() == 0
    assert recorder == expected_texts
    np.testing.assert_array_equal(np.load("out.npy"), model.encode(TEXTS))
    assert not (directory / "out.npy.partial").exists()


def test_full_disk_is_reported_and_keeps_finished_chunks(directory, model, recorder, capsys, limit_file_size):
    recorder.interrupt_after = 8
    assert run_embed() == 130
    with limit_file_size(9 * 4 * model.dimension):
        assert run_embed() == 1
    assert "cannot write out.npy.partial: File too large" in capsys.readouterr().err
    recorder.clear()
    assert run_embed() == 0
    assert recorder == TEXTS[8:]


@pytest.mark.parametrize("name", ["notes.txt", "done/in.txt"])
def test_user_file_in_work_directory_is_not_deleted(directory, recorder, name):
    user_file = directory / "out.npy.partial" / name
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    assert run_embed("--overwrite", file=str(user_file) if user_file.name == "in.txt" else "in.txt") == 1
    assert user_file.read_text() == "user data"


def test_truncated_rows_are_counted_across_resume(directory, model, recorder, capsys):
    lengths = [model.max_seq_length + extra for extra in (1, 0, -1, 99, 0, 0, 1, 0, 0)]
    (directory / "in.txt").write_text("\n".join("the " * length for length in lengths))
    recorder.interrupt_after = 4
    assert run_embed() == 130
    assert run_embed() == 0
    assert f"3 of the rows had more than {model.max_seq_length} tokens" in capsys.readouterr().out


def test_sentence_transformer_gives_engine_vectors_and_truncated_count(directory, model, caplog):
    pytest.importorskip("torch")
    encoder = grt.load(device="cpu", precision="float32")
    texts = [*TEXTS, "the " * model.max_seq_length, "the " * (model.max_seq_length + 1)]
    (directory / "in.txt").write_text("\n".join(texts))
    assert embed_corpus(encoder, Corpus("in.txt"), "out.npy", dim=64) == (len(texts), 64)
    np.testing.assert_allclose(np.load("out.npy"), grt.Encoder(precision="float32").encode(texts, 64), atol=1e-4)
    assert "in.txt: 1 of the rows had more than" in caplog.text


@pytest.mark.parametrize("texts", [TEXTS[:8], [*TEXTS, "more"], TEXTS[::-1]])
def test_rejects_file_modified_during_run(directory, model, texts):
    corpus = Corpus("in.txt")
    corpus.compute_stats()
    (directory / "in.txt").write_text("\n".join(texts))
    with pytest.raises(ValueError, match="changed while"):
        embed_corpus(model, corpus, "out.npy")
    assert not (directory / "out.npy").exists()


def test_rejects_concurrent_run_on_same_output(directory, recorder, capsys):
    with FileLock(directory / "out.npy.partial" / "lock"):
        assert run_embed() == 1
    assert "another process" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "output", "message"),
    [
        ("in.csv", "question,answer\na,b\n", "out.npy", "--column: its columns are 'question', 'answer'"),
        ("in.csv", "no header\njust text\n", "out.npy", "add a header"),
        ("in.csv", "text,n\n" + "a,1\n" * 99 + "b,c,2\n", "out.npy", "line 101"),
        ("in.txt", "\n\n", "out.npy", "no text"),
        ("in.txt", "word " * 2_000_001, "out.npy", "longer than the limit"),
        ("in.txt", "a", "out.csv", ".npy or .parquet"),
        ("kept.npy", "a", "kept.npy", "is the input"),
    ],
    ids=lambda value: value[:20],
)
def test_rejects_bad_input_before_encoding(directory, recorder, capsys, name, content, output, message):
    (directory / name).write_text(content)
    assert run_embed("--overwrite", file=name, output=output) == 1
    assert message in capsys.readouterr().err
    assert not recorder


def test_output_is_replaced_only_with_overwrite(directory, recorder):
    (directory / "out.npy").write_text("user data")
    assert run_embed() == 1
    assert (directory / "out.npy").read_text() == "user data"
    assert run_embed("--overwrite") == 0
    assert len(np.load("out.npy")) == len(TEXTS)


@pytest.mark.skipif(os.name == "nt", reason="POSIX links and permissions")
def test_symlinked_output_keeps_link_and_mode(directory, recorder):
    (directory / "private.npy").touch(0o600)
    (directory / "out.npy").symlink_to("private.npy")
    assert run_embed("--overwrite") == 0
    assert (directory / "out.npy").is_symlink() and len(np.load("private.npy")) == len(TEXTS)
    assert (directory / "private.npy").stat().st_mode & 0o777 == 0o600


def test_rejects_dim_above_model_dimension(directory, model, recorder, capsys):
    assert run_embed("--dim", "9999") == 1
    assert f"--dim must be from 1 to the model's {model.dimension}" in capsys.readouterr().err
    assert [file.name for file in directory.iterdir()] == ["in.txt"]


def test_header_like_first_line_is_embedded(directory, recorder):
    (directory / "in.txt").write_text("Text, content, and images were lost\nrain\n")
    assert run_embed() == 0
    assert recorder == ["Text, content, and images were lost", "rain"]


def test_long_line_is_truncated(directory, model, recorder):
    (directory / "in.txt").write_text("the quick brown fox " * 400_000)
    assert run_embed() == 0
    np.testing.assert_allclose(np.load("out.npy"), model.encode(["the quick brown fox " * 999]), atol=1e-5)


@given(st.lists(st.text(), min_size=1), st.integers(1, 30))
def test_chunks_cover_every_row_once(directory, monkeypatch, texts, max_characters):
    monkeypatch.setattr(source, "CHUNK_CHARACTERS", max_characters)
    (directory / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    chunks = list(Corpus("in.jsonl").iter_chunks())
    assert [row for chunk in chunks for row in enumerate(chunk.texts, chunk.start)] == list(enumerate(texts))


@pytest.mark.slow
def test_killed_run_resumes_under_torchrun(directory, model):
    pytest.importorskip("torch")
    texts = [f"line {n}" for n in range(2000)]
    (directory / "in.txt").write_text("\n".join(texts))
    script = "import grt.cli, grt.corpus.source\ngrt.corpus.source.CHUNK_ROWS = 4\nraise SystemExit(grt.cli.main())"
    (directory / "small_chunks.py").write_text(script)
    command = ["small_chunks.py", "embed", "in.txt", "-o", "out.npy", "--device", "cpu"]
    with subprocess.Popen([sys.executable, *command]) as process:
        while process.poll() is None and not (directory / "out.npy.partial/done/8").exists():
            time.sleep(0.002)
        process.kill()
    assert (directory / "out.npy.partial/done/8").exists() and not (directory / "out.npy").exists()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *loopback, *command], check=True)
    np.testing.assert_allclose(np.load("out.npy"), model.encode(texts), atol=1e-5)
    assert not (directory / "out.npy.partial").exists()
