"""The recipe of the shipped weights, from its data directory to a checkpoint, with tiny teachers and a tiny corpus."""

import gzip
import json
import random
import re
import string
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import BertConfig, BertModel, BertTokenizer

import grt

pytest.importorskip("onnxruntime")
WORDS = [first + second for first in "abcdefgh" for second in "xyz"]
HELD_OUT = "this line belongs to an evaluation set"


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wt") as file:
        file.writelines((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


@pytest.fixture(scope="module", autouse=True)
def recipe_path(root):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "recipe")
        yield


@pytest.fixture
def data_directory(tmp_path):
    rng = random.Random(0)
    directory = tmp_path / "data"

    def make_text(length):
        return " ".join(rng.choices(WORDS, k=length))

    write_rows(directory / "text/docs.txt.gz", [HELD_OUT.upper() + "!", *(make_text(5) for _ in range(400))])
    write_rows(directory / "text/news_wire.txt.gz", [make_text(4) for _ in range(200)])
    for name in ("paragraphs", "passages/docs"):
        write_rows(directory / f"{name}.jsonl.gz", [{"title": make_text(2), "text": make_text(20)} for _ in range(20)])
    for split in ("train", "validation", "test"):
        pairs = [{"sentence1": make_text(6), "sentence2": make_text(6), "score": rng.random()} for _ in range(32)]
        write_rows(directory / f"stsb/{split}.jsonl.gz", pairs)
    triplets = [{key: make_text(3) for key in ("anchor", "positive", "negative")} for _ in range(8)]
    write_rows(directory / "nli/triplets.jsonl.gz", triplets)
    write_rows(directory / "eval/set/test.jsonl.gz", [{"text": HELD_OUT, "label": "a"}])
    return directory


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Return the recipe's main module, with three shards and one small random BERT for every teacher."""
    import dataset
    import shipped
    import teachers
    import texts

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, "##x", "##y", "##z"]
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    directory = tmp_path / "bert"
    BertModel(BertConfig(vocab_size=len(pieces), **sizes)).save_pretrained(directory)
    BertTokenizer({piece: index for index, piece in enumerate(pieces)}).save_pretrained(directory)
    for module, name in (
        (teachers, "MINILM"),
        (teachers, "PARAPHRASE_MINILM"),
        (teachers, "GRANITE"),
        (shipped, "MINILM"),
    ):
        monkeypatch.setattr(module, name, str(directory))
    monkeypatch.setattr(teachers, "MINILM_INT8", None)
    for module in (texts, shipped):
        monkeypatch.setattr(module, "SHARD_COUNT", 3)
    for module in (dataset, shipped):
        monkeypatch.setattr(module, "TRAINING_SHARD_COUNT", 2)
    for setting in ("set_flush_denormal", "set_float32_matmul_precision"):  # they would outlast this test
        monkeypatch.setattr(torch, setting, lambda _: None)
    return shipped


@pytest.mark.slow
def test_recipe_writes_a_checkpoint_resumes_and_reuses_labels(shipped, data_directory, tmp_path, monkeypatch, capsys):
    from labelling import Teacher

    work_directory = tmp_path / "work"

    def run_recipe(*options):
        sizes = ["--shards", 4, "--table-steps", 20, "--block-steps", 3, "--batch-size", 32, "--granite"]
        monkeypatch.setattr(sys, "argv", ["shipped.py", *map(str, [data_directory, work_directory, *sizes, *options])])
        shipped.main()
        return capsys.readouterr().out

    first_output = run_recipe()
    assert "step 23 of 23" in first_output
    assert not any(HELD_OUT in path.read_text().lower() for path in (work_directory / "shards").iterdir())
    weights_path = work_directory / "minilm-granite/shipped/model/model.safetensors"
    weights = weights_path.read_bytes()
    assert load_file(weights_path)["embedding.phase_angles"].dtype == torch.int8

    monkeypatch.setattr(Teacher, "_run_int8", None)  # every label must now come from the cache
    (work_directory / "minilm-granite/training/store.json").unlink()
    assert "resuming after step 23" in run_recipe() and weights_path.read_bytes() == weights

    encoder = grt.Encoder(weights_path.parent)
    vectors = encoder.encode(["ax by cz", "cz ax by dx", "ey fz gx"])
    cosines = encoder.similarity(vectors, vectors)
    assert vectors.shape == (3, 384) and cosines[0][1] > cosines[0][2] + 0.2

    def read_first_cosine(output):
        return float(re.search(r"held-out cosine (\S+)", output)[1])

    restarted_output = run_recipe("--name", "second", "--start", weights_path.parent, "--table-steps", 1)
    assert read_first_cosine(restarted_output) > read_first_cosine(first_output) + 0.05


@given(st.lists(st.tuples(st.text(), st.text(), st.booleans()), max_size=40), st.integers(0, 3))
def test_augmented_texts_are_never_blank_and_differ_by_at_most_one_word(rows, epoch):
    from augmentation import Augmenter
    from texts import Record

    records = [Record(*row) for row in rows]
    examples = list(Augmenter("seed", epoch, WORDS).iter_examples(records))
    assert examples == list(Augmenter("seed", epoch, WORDS).iter_examples(records))
    for student_text, teacher_text, _ in examples:
        word_pairs = list(zip(student_text.split(), teacher_text.split(), strict=True))
        assert word_pairs and sum(first != second for first, second in word_pairs) <= 1
