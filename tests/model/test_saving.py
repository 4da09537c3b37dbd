"""The files and errors of saving and converting."""

import shutil
import subprocess
import sys

import pytest
import torch
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer

import grt
from grt.cli import main

TEXTS = ["A man plays a guitar.", "Rain"]


@pytest.fixture
def checkpoint_directory(tiny_model, encoder, tmp_path):
    """Save a small checkpoint with the shipped tokenizer, and add a user's file."""
    tiny_model(vocab_size=len(encoder.tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "bare")
    encoder.tokenizer.save_pretrained(tmp_path / "bare")
    (tmp_path / "bare" / "modules.json").unlink()
    grt.load(tmp_path / "bare").save(tmp_path / "model", create_model_card=False)
    (tmp_path / "model" / "train.csv").write_text("text\nmine\n")
    return tmp_path / "model"


def read_files(checkpoint_directory):
    return {
        file.relative_to(checkpoint_directory): file.read_bytes()
        for file in checkpoint_directory.rglob("*")
        if file.is_file()
    }


def test_convert_keeps_user_files(checkpoint_directory, encoder):
    assert main(["convert", "shipped", "-o", str(checkpoint_directory), "--overwrite"]) == 0
    assert (checkpoint_directory / "train.csv").read_text() == "text\nmine\n"
    assert_allclose(grt.load(checkpoint_directory).encode(TEXTS), encoder.encode(TEXTS), atol=1e-6)


@pytest.mark.parametrize("relation", ["same", "symlink", "parent"])
def test_convert_rejects_output_that_overlaps_input(checkpoint_directory, relation, capsys):
    source = checkpoint_directory
    output = checkpoint_directory
    if relation == "symlink":
        (output := checkpoint_directory.with_name("link")).symlink_to(checkpoint_directory)
    elif relation == "parent":
        source = shutil.copytree(checkpoint_directory.with_name("bare"), checkpoint_directory / "inner")
    before = read_files(checkpoint_directory)
    assert main(["convert", str(source), "-o", str(output), "--overwrite"]) == 1
    assert "the input" in capsys.readouterr().err
    assert read_files(checkpoint_directory) == before


def test_save_into_source_and_current_directory(checkpoint_directory, monkeypatch):
    model = grt.load(checkpoint_directory)
    model.transformers_model.final_norm.scale.data[::2] *= 2
    monkeypatch.chdir(checkpoint_directory)
    model.save(".", create_model_card=False)
    assert_allclose(grt.load(checkpoint_directory).encode(TEXTS), model.encode(TEXTS), atol=1e-6)
    assert (checkpoint_directory / "train.csv").exists()


@pytest.mark.parametrize("max_file_size", [100, 100_000], ids=["settings", "weights"])
def test_failed_save_reports_cause_and_keeps_files(checkpoint_directory, max_file_size):
    resource = pytest.importorskip("resource")
    model = grt.load(checkpoint_directory)
    before = read_files(checkpoint_directory)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, limits[1]))  # writes then fail as they do on a full disk
    try:
        with pytest.raises(OSError) as save_error:
            model.save(checkpoint_directory)
        with pytest.raises(OSError) as save_pretrained_error:
            model.transformers_model.save_pretrained(checkpoint_directory.with_name("other"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(save_error.value) == f"cannot write {checkpoint_directory}: File too large"
    assert "File too large" in str(save_pretrained_error.value) and str(checkpoint_directory.with_name("other")) in str(
        save_pretrained_error.value
    )
    assert read_files(checkpoint_directory) == before


@pytest.mark.slow
def test_load_encode_and_save_print_nothing(checkpoint_directory, encoder):
    encoder.encode(TEXTS)  # the kernel's one build shows a bar
    code = """import grt
for name in ("model", "bare", "shipped"):
    model = grt.load(name)
    model.encode(["a text", "word " * 999])
    model.save("copy")
"""
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=checkpoint_directory.parent, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_local_directory_name_is_not_sent_to_hub(checkpoint_directory, monkeypatch):
    requests = []
    monkeypatch.setattr("sentence_transformers.base.model_card.get_model_info", requests.append)
    monkeypatch.chdir(checkpoint_directory.parent)
    grt.load("model")
    assert not requests


@pytest.fixture
def lora_config():
    return pytest.importorskip("peft").LoraConfig(r=1, target_modules=[], target_parameters=["blocks.0.mixer.angles"])


def test_add_adapter_raises_and_keeps_model(checkpoint_directory, lora_config):
    for model in (
        grt.load(checkpoint_directory),
        SentenceTransformer(str(checkpoint_directory), trust_remote_code=True),
    ):
        with pytest.raises(ValueError, match="no PEFT adapter"):
            model.add_adapter(lora_config)
        with pytest.raises(ValueError, match="no PEFT adapter"):
            model.load_adapter(str(checkpoint_directory))
        model.save(str(checkpoint_directory.with_name("copy")), create_model_card=False)
        assert_allclose(grt.load(checkpoint_directory.with_name("copy")).encode(TEXTS), model.encode(TEXTS), atol=1e-6)


@pytest.mark.parametrize("function_name", ["get_peft_model", "inject_adapter_in_model"])
def test_injected_adapter_raises_before_first_step(checkpoint_directory, lora_config, function_name):
    model = grt.load(checkpoint_directory)
    model[0].model = getattr(sys.modules["peft"], function_name)(model=model[0].model, peft_config=lora_config)
    with torch.enable_grad(), pytest.raises(ValueError, match="no PEFT adapter"):
        model(model.preprocess(TEXTS))
    with pytest.raises(ValueError, match="no PEFT adapter"):
        model.save(checkpoint_directory.with_name("copy"))
    assert not checkpoint_directory.with_name("copy").exists()
