"""Synthetic training data and tiny models. Each text has one topic, and each topic has question and answer words."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

import grt
from grt.cli import main
from grt.training import trainers

TOPIC_COUNT = 12
STOP_WORDS = ["the", "of", "a", "is"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *STOP_WORDS]
WORDS += [f"{side}{topic}{form}" for side in "qa" for topic in range(TOPIC_COUNT) for form in "xy"]
SIZES = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "intermediate_size": 32,
    "n_qkv_rotations": 2,
    "ffn_n_rotations": 2,
    "max_position_embeddings": 160,
}
SHAPE = "--width 32 --heads 2 --blocks 1 --ffn-width 32 --attention-stages 2 --ffn-stages 2 --max-length 64"


def make_tokenizer(special_tokens):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if special_tokens:
        backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "sep_token": "[SEP]"}
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=160, model_input_names=inputs, **names)


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="session")
def training_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training_data")
    rng = random.Random(0)

    def make_text(side, topic):
        words = [f"{side}{topic % TOPIC_COUNT}{rng.choice('xy')}" for _ in range(2)]
        return " ".join(words + rng.choices(STOP_WORDS, k=rng.randrange(4)))

    def make_scored_pair(row):
        return {
            "sentence1": make_text("q", row),
            "sentence2": make_text("a", row + row // TOPIC_COUNT % 2),
            "score": 1 - row // TOPIC_COUNT % 2,
        }

    write_rows(
        directory / "pairs.jsonl", ({"query": make_text("q", row), "answer": make_text("a", row)} for row in range(240))
    )
    triplets = (
        {"anchor": make_text("q", i), "positive": make_text("a", i), "negative": make_text("a", i + 1)}
        for i in range(96)
    )
    write_rows(directory / "triplets.jsonl", triplets)
    for split, rows in (("train", 100), ("validation", 48)):
        write_rows(directory / "sts" / f"{split}.jsonl", map(make_scored_pair, range(rows)))
    (directory / "texts.txt").write_text(
        "".join(f"{make_text('q', row)} {make_text('a', row)}\n" for row in range(400))
    )

    for split, rows in (("train", 240), ("test", 48)):
        labelled = ({"text": make_text(rng.choice("qa"), row), "label": row % TOPIC_COUNT // 2} for row in range(rows))
        write_rows(directory / "topics" / f"{split}.jsonl", labelled)

    torch.manual_seed(0)
    config = grt.GRTConfig(vocab_size=len(WORDS), is_causal=False, phase_init_scale=2.0, **SIZES)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "max_position_embeddings": 160}
    for name, model in {
        "encoder": grt.GRTModel(config),
        "teacher": BertModel(BertConfig(vocab_size=len(WORDS), hidden_size=24, **sizes)),
        "other-teacher": BertModel(BertConfig(vocab_size=len(WORDS), hidden_size=16, **sizes)),
    }.items():
        model.save_pretrained(directory / name)
        make_tokenizer(name != "encoder").save_pretrained(directory / name)
    return directory


@pytest.fixture
def commands(training_data, tmp_path):
    """The command line of each training command for `training_data`, without the output option."""
    encoder = f"--model {training_data}/encoder"
    teacher = f"--teacher {training_data}/teacher --cache {tmp_path}/cache"
    return {
        "finetune": f"finetune {training_data}/pairs.jsonl {encoder} --batch-size 16",
        "published": f"finetune --recipe published {training_data}/triplets.jsonl {training_data}/sts {encoder}",
        "distill": f"distill {training_data}/texts.txt {teacher} --batch-size 16 {SHAPE}",
        "pretrain": f"pretrain {training_data}/texts.txt --tokenizer {training_data}/encoder --block-size 16 {SHAPE}",
    }


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs a command line in an empty directory, and returns its captured output."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        capsys.readouterr()
        result = main(line.split())
        output = capsys.readouterr()
        assert result == status, output.err
        return output

    return run_command


@pytest.fixture
def read_weights():
    return lambda directory: load_file(Path(directory, "model.safetensors"))


@pytest.fixture
def read_reports():
    """Return a function that parses the table of reports in a model's card."""

    def parse_card(directory):
        lines = [line for line in Path(directory, "README.md").read_text().splitlines() if line.startswith("|")]
        names, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
        return [{name: float(cell) for name, cell in zip(names, row, strict=True) if cell} for row in rows]

    return parse_card


@pytest.fixture
def call_before_step(monkeypatch):
    """`call_before_step(n, action)` calls `action(model)` once, before the nth training step from now."""

    def install_hook(number, action):
        original = trainers._StageTrainer.training_step
        calls = []

        def run_step(trainer, *args, **kwargs):
            calls.append(None)
            if len(calls) == number:
                action(trainer.model)
            return original(trainer, *args, **kwargs)

        monkeypatch.setattr(trainers._StageTrainer, "training_step", run_step)

    return install_hook
