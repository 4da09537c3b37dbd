"""Checkpoints laid out as the authors publish them: no code, and a stock Pooling entry that says "circular"."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer

import grt
from grt.cli import main

SENTENCES = [
    "A man is playing a guitar on stage.",
    "A musician performs with an acoustic guitar.",
    "The stock market closed higher today.",
]


def write_published_layout(directory, root, pooling):
    """Add sentence-transformers' config files to a directory of weights, and remove the remote code."""
    config = json.loads((directory / "config.json").read_text())
    config.pop("auto_map", None)
    files = {
        "config.json": config,
        "sentence_bert_config.json": {"max_seq_length": 512, "do_lower_case": False},
        "1_Pooling/config.json": pooling,
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (name, path) in enumerate(
                [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
            )
        ],
    }
    (directory / "1_Pooling").mkdir()
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    for code in directory.glob("*.py"):
        code.unlink()
    add_tokenizer(directory, root)


def add_tokenizer(directory, root):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(root / name, directory)


@pytest.mark.parametrize("name", ["published-layout", "causal-lm"])
def test_conformance_through_load_and_convert(root, tmp_path, name):
    source = shutil.copytree(root / "tests" / "conformance" / name, tmp_path / "source")
    if name == "causal-lm":
        add_tokenizer(source, root)
    else:
        write_published_layout(
            source, root, {"embedding_dimension": 64, "pooling_mode": "circular", "include_prompt": True}
        )
    assert main(["convert", str(source), "-o", str(tmp_path / "converted")]) == 0
    assert main(["convert", str(source), "-o", str(tmp_path / "converted")]) == 1
    case = load_file(source / "expected.safetensors")
    for model in (grt.load(source), SentenceTransformer(str(tmp_path / "converted"), trust_remote_code=True)):
        vectors = model.cpu()({key: case[key] for key in ("input_ids", "attention_mask")})["sentence_embedding"]
        assert (vectors - case["sentence_embedding"]).norm() < 1e-5 * case["sentence_embedding"].norm()


@pytest.mark.slow
def test_load_and_convert_grt_30m_shape(root, tmp_path):
    torch.manual_seed(0)
    original = grt.GRTModel(grt.GRTConfig(phase_init_scale=2.0))
    source = tmp_path / "source"
    original.config.save_pretrained(source)
    tables = {"blocks.11.ffn._ffn_inv_perms": torch.zeros(21, 1024, dtype=torch.long)}
    save_file(original.state_dict() | tables, source / "model.safetensors")
    write_published_layout(
        source, root, {"word_embedding_dimension": 256, "pooling_mode": "circular", "pooling_mode_cls_token": False}
    )
    assert main(["convert", str(source), "-o", str(tmp_path / "converted")]) == 0

    loaded = grt.load(source)
    converted = SentenceTransformer(str(tmp_path / "converted"), trust_remote_code=True)
    inputs = loaded.tokenizer(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():  # float64 runs the PyTorch formulas, which the conformance cases pin to the specification
        states = original.double()(**inputs).last_hidden_state
        expected = grt.CircularPooling(256)({**inputs, "token_embeddings": states})["sentence_embedding"].numpy()
    for model in (loaded, converted):
        assert model.max_seq_length == 512
        assert np.linalg.norm(model.encode(SENTENCES) - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.skipif(
    "GRT_PUBLISHED" not in os.environ, reason="GRT_PUBLISHED names the real weights, as REPO[@REVISION]"
)
def test_published_weights_give_published_cosines():
    """Compare with the cosines of the release that scored 0.6242 on STS-B. Later releases may differ."""
    name, _, revision = os.environ["GRT_PUBLISHED"].partition("@")
    vectors = grt.load(name, revision=revision or None).encode(SENTENCES)
    assert vectors[1:] @ vectors[0] == pytest.approx([0.779, 0.132], abs=2e-3)
