from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer

import grt
from grt.training.distill_loop import DistillationTrainer
from grt.training.targets import WHITENING, Projection
from grt.training.teachers import TeacherEnsemble
from grt.training.token_store import TokenStore

CPU = torch.device("cpu")


def test_distill_fits_teachers_and_adapts_student(run_cli, commands, training_data, read_reports):
    teachers = f"--teacher {training_data}/other-teacher"
    run_cli(f"{commands['distill']} {teachers} --steps 200 --validation {training_data}/sts -o first")
    start, *_, end = read_reports("first")
    assert 1 - end["held-out cosine"] < min(0.05, (1 - start["held-out cosine"]) / 2) and "sts spearman" in end
    student = grt.load("first")
    assert student.preprocess(["q1x the"])["input_ids"].shape == (1, 2)  # no special tokens
    assert student.max_seq_length == 64 and not student.transformers_model.config.is_causal

    Path("fewer.txt").write_text("".join((training_data / "texts.txt").read_text().splitlines(True)[150:]))
    run_cli(
        f"distill fewer.txt --teacher {training_data}/teacher {teachers} --student first --cache cache "
        "--steps 1 -o second"
    )
    assert read_reports("second")[0]["held-out cosine"] > end["held-out cosine"] - 0.05


def test_ensemble_cosine_is_mean_of_teacher_cosines(training_data, tmp_path):
    texts = ["q1x the", "a2y of a", "is"]
    names = [str(training_data / "teacher"), str(training_data / "other-teacher")]
    vectors = TeacherEnsemble(names, 64, tmp_path, CPU).label_texts(texts)
    teacher_vectors = [grt.load(name).encode(texts, normalize_embeddings=True) for name in names]
    np.testing.assert_allclose(vectors @ vectors.T, sum(x @ x.T for x in teacher_vectors) / 2, atol=2e-3)


def test_cached_targets_are_used_only_for_the_same_teacher_and_texts(training_data, tmp_path, monkeypatch):
    def label_texts(name, texts, max_length=64):
        return TeacherEnsemble([str(training_data / name)], max_length, tmp_path, CPU).label_texts(texts)

    first = label_texts("teacher", ["q1x", "of"])
    calls = []
    encode = SentenceTransformer.encode
    monkeypatch.setattr(SentenceTransformer, "encode", lambda *args, **kw: calls.append(1) or encode(*args, **kw))
    assert np.array_equal(label_texts("teacher", ["q1x", "of"]), first) and not calls
    label_texts("teacher", ["q1x", "a"])
    label_texts("other-teacher", ["q1x", "of"])
    label_texts("teacher", ["q1x", "of"], 32)
    assert len(calls) == 3


@pytest.mark.parametrize("width", [4, 6, 10])
def test_projection_orders_dimensions_by_variance(width):
    vectors = np.random.default_rng(0).normal(size=(500, 6)) * [1, 9, 3, 7, 2, 5] + 100
    projection = Projection.from_pca(vectors, width)
    projected = (torch.from_numpy(vectors).float() - projection.mean) @ projection.rotation
    stds = [9 * (std / 9) ** (1 - WHITENING) for std in (9, 7, 5, 3, 2, 1, 0, 0, 0, 0)]
    assert projected.std(0).tolist() == pytest.approx(stds[:width], rel=0.1)
    assert projected.mean(0).abs().max() < 1e-3


@given(st.lists(st.lists(st.lists(st.integers(0, 99), max_size=5), min_size=1, max_size=4), max_size=3))
def test_store_recovers_from_torn_write(tmp_path_factory, shards):
    directory = tmp_path_factory.mktemp("store")
    shards = [*shards, [[7]]]
    for shard in shards:
        TokenStore(directory).append(shard, np.array([[len(row), sum(row)] for row in shard]))
        for file in directory.glob("*.bin"):
            file.write_bytes(file.read_bytes() + b"torn!")
    store = TokenStore(directory)
    texts = [row for shard in shards for row in shard if row]
    batch = store.get_batch(np.arange(len(store)))
    assert [ids[mask].tolist() for ids, mask in zip(*batch.values(), strict=True)] == texts
    assert store.vectors.tolist() == [[len(row), sum(row)] for row in texts]
    assert store.count_tokens(100).tolist() == [sum(row.count(token) for row in texts) for token in range(100)]


def test_bad_input_is_rejected_before_the_teacher_runs(run_cli, training_data):
    Path("blank.txt").write_text("\n \n")
    Path("bad.jsonl").write_text('{"text": "a"}\n' * 40 + "{oops\n")
    Path("other.csv").write_text("id,colour\n1,a\n")
    for arguments, message in {
        "blank.txt": "blank.txt has no text",
        "bad.jsonl": "bad.jsonl, line 41",
        "other.csv": "select the text column of other.csv with --column",
        "absent.txt": "absent.txt does not exist",
        "--width 30": "hidden_size (30)",
        f"--width 64 --student {training_data}/encoder": "keeps its shape",
    }.items():
        line = f"distill {training_data}/texts.txt {arguments} --teacher {training_data}/teacher --cache cache -o out"
        assert message in run_cli(line, 1).err
    assert not list(Path().glob("out*")) and not Path("cache").exists()


@pytest.mark.parametrize("stop", [10, 19], ids=["without blocks", "with blocks"])
def test_resume_gives_identical_weights(run_cli, commands, read_weights, monkeypatch, stop):
    line = f"{commands['distill']} --steps 11 --checkpoint-steps 4"
    train_step = DistillationTrainer.train_step
    run_cli(f"{line} -o whole")

    def interrupt_step(trainer, batch):
        if trainer.global_step == stop:
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(DistillationTrainer, "train_step", interrupt_step)
        run_cli(f"{line} -o out", 130)
    assert not Path("out").exists()
    older, newer = sorted(Path("out.partial/distill").glob("checkpoint-*"), key=lambda path: int(path.stem[11:]))
    newer.write_bytes(newer.read_bytes()[:1000])
    assert f"distill: resuming after step {older.stem[11:]}\n" in run_cli(f"{line} -o out").err
    torch.testing.assert_close(read_weights("out"), read_weights("whole"), rtol=0, atol=0)
    assert not Path("out.partial").exists()


def test_restarts_without_distillation_checkpoint(run_cli, commands):
    Path("out.partial/distill/checkpoint-50").mkdir(parents=True)
    Path("out.partial/run.json").write_text('{"format": 1, "command": "distill"}')
    run_cli(f"{commands['distill']} --steps 1 -o out")
    assert grt.load("out").encode("q1x").shape == (32,) and not Path("out.partial").exists()


def test_stops_on_divergence(run_cli, commands):
    assert "try a lower learning rate" in run_cli(f"{commands['distill']} --steps 9 --learning-rate 1e30 -o out", 1).err
    assert not Path("out").exists()


def test_alignment_recovers_a_rotated_scaled_and_shifted_projection():
    vectors = np.random.default_rng(0).normal(size=(500, 6)) * [1, 9, 3, 7, 2, 5]
    base = Projection.from_pca(vectors, 6)
    rotation = torch.linalg.qr(torch.rand(6, 6) + torch.eye(6)).Q
    student = (torch.tensor(vectors).float() - base.mean) @ base.rotation @ rotation / 40 + 0.3
    assert torch.cosine_similarity(Projection.from_alignment(vectors, student)(vectors), student).min() > 0.9999


@pytest.mark.parametrize("name", ["store.json", "ids.bin", "ends.bin", "vectors.bin"])
def test_rebuilds_truncated_store(tmp_path, name):
    TokenStore(tmp_path).append([[1, 2], [3]], np.ones((2, 2)))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-3])
    store = TokenStore(tmp_path)
    assert store.shard_count == 0
    store.append([[4]], np.ones((1, 2)))
    assert TokenStore(tmp_path).ids.tolist() == [4]
