"""Tests which files are staged, and which errors stop an upload. test_round_trip.py covers the verification process."""

import ast
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load

import grt
from grt.cli import main
from grt.engine import SHIPPED
from grt.publishing import cards, uploads, verification
from grt.sunstone_head import SideMap, SunstoneHead
from grt.training.cards import create_model_card

from .fake_hub import TOKEN, Repo


@pytest.fixture(scope="module")
def saved_model_directory(tmp_path_factory):
    """Save the shipped model with one changed weight."""
    model = grt.load()
    model_directory = tmp_path_factory.mktemp("saved")
    with torch.no_grad():
        model[0].auto_model.final_norm.scale[0] += 1
    model.save(str(model_directory))
    return model_directory


@pytest.fixture
def model_directory(saved_model_directory, tmp_path):
    return shutil.copytree(saved_model_directory, tmp_path / "model")


@pytest.fixture
def skip_verification(monkeypatch):
    monkeypatch.setattr(uploads, "check_in_clean_process", lambda *_: None)
    monkeypatch.setattr(uploads, "_compute_reference_vectors", lambda _: None)


def upload(*arguments):
    return main(["upload", *map(str, arguments)])


def get_card(hub, name="me/model"):
    return ModelCard(hub.repos["model", name].get_files()["README.md"].decode())


def test_uploads_only_allow_listed_files(hub, model_directory, skip_verification):
    excluded_files = [
        ".env",
        ".git/config",
        "optimizer.pt",
        "training_args.bin",
        "train.jsonl",
        "train.py",
        "tests/test_a.py",
    ]
    excluded_files += [
        "checkpoint-5/model.safetensors",
        "1_Pooling/notes.txt",
        "docs/unlinked.md",
        "trainer_state.json",
    ]
    for name in excluded_files:
        (model_directory / name).parent.mkdir(exist_ok=True)
        (model_directory / name).write_text("secret")
    assert upload("model", model_directory, "me/model") == 0
    repo = hub.repos["model", "me/model"]
    assert not repo.get_files().keys() & excluded_files
    assert repo.get_files().keys() >= {"model.safetensors", "modeling_grt.py", "pooling_circular.py", "ops_kernel.py"}
    assert repo.private and len(repo.commits) == 2


def test_dry_run_lists_shipped_model_without_requests(hub, skip_verification, capsys, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert upload("model", "me/model", "--dry-run", "--kernel-repo", "me/kernels") == 0
    listed = dict(line.split()[::-1] for line in capsys.readouterr().out.splitlines()[:-2])
    assert listed["model.safetensors"] == f"{(SHIPPED / 'model.safetensors').stat().st_size:,}"
    assert not [name for name in listed if name.startswith((".", "tests", "cli", "benchmarks", "upload", "loading"))]
    assert not hub.requests


@pytest.mark.parametrize("edit", ["", "A line that only an earlier release's card had."])
def test_changed_weights_do_not_inherit_the_shipped_cards_scores(hub, model_directory, skip_verification, edit):
    (model_directory / "README.md").write_text(
        (SHIPPED / "README.md").read_text(encoding="utf-8") + edit, encoding="utf-8"
    )
    assert upload("model", model_directory, "me/model") == 0
    card = get_card(hub)
    assert (card.data.library_name, card.data.eval_results) == ("sentence-transformers", None)
    assert card.text.strip().startswith("# `me/model`") and 'SentenceTransformer("me/model"' in card.text
    assert upload("model", "shipped", "me/shipped") == 0
    assert ModelCard.load(SHIPPED / "README.md").text.strip() in get_card(hub, "me/shipped").text


def test_published_card_is_kept_only_for_same_weights(hub, model_directory, skip_verification):
    (model_directory / "README.md").write_text("It scores 0.99. SentenceTransformer('model', trust_remote_code=True)")
    assert upload("model", model_directory, "me/model") == 0
    assert get_card(hub).text.strip() == 'It scores 0.99. SentenceTransformer("me/model", trust_remote_code=True)'
    (model_directory / "README.md").write_text(get_card(hub).content)
    assert upload("model", model_directory, "me/copy") == 0
    shutil.copy(SHIPPED / "model.safetensors", model_directory)
    assert upload("model", model_directory, "me/tuned") == 0
    assert "It scores" in get_card(hub, "me/copy").text and "It scores" not in get_card(hub, "me/tuned").text


def test_trained_model_card_uses_repo_id(hub, model_directory, skip_verification):
    (model_directory / "README.md").write_text(
        create_model_card("model", "finetune", {"data": ["<b>pairs</b>.csv"]}, [])
    )
    assert upload("model", model_directory, "me/model") == 0
    text = get_card(hub).text
    assert re.findall(r"SentenceTransformer\((.*?),", text) == ['"me/model"']
    assert "- data: `<b>pairs</b>.csv`" in text


@given(st.text(min_size=1))
def test_card_snippet_quotes_any_name(name):
    _, code, after = cards.create_card(cards.ENCODER, name).text.split("```")
    strings = [
        node.value for node in ast.walk(ast.parse(code.removeprefix("python"))) if isinstance(node, ast.Constant)
    ]
    assert name in strings and not after.strip()


def test_removes_training_data_from_generated_card(hub, model_directory, skip_verification):
    from datasets import Dataset
    from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments

    model = grt.load()
    texts = [f"my secret number {n}" for n in range(9)]
    data = Dataset.from_dict({"sentence1": texts, "sentence2": texts[::-1], "score": [0.5] * 9})
    SentenceTransformerTrainer(
        model, SentenceTransformerTrainingArguments(str(model_directory), report_to="none"), data
    )
    model.save(str(model_directory))
    assert "my secret" in (model_directory / "README.md").read_text()
    assert upload("model", model_directory, "me/model") == 0
    assert "my secret" not in get_card(hub).content


def test_keeps_custom_card_and_its_images(hub, model_directory, skip_verification):
    (model_directory / "docs").mkdir()
    (model_directory / "docs/plot.png").write_bytes(b"png")
    (model_directory / "README.md").write_text(
        "---\nlicense: mit\nbase_model: /home/me/run\n---\nMine. ![](docs/plot.png)\n"
    )
    assert upload("model", model_directory, "me/model") == 0
    card = get_card(hub)
    assert (card.data.license, card.data.base_model) == ("mit", None)
    assert "Mine." in card.text and "docs/plot.png" in hub.repos["model", "me/model"].get_files()


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda model_directory: (model_directory / "model.safetensors").unlink(), "no weights"),
        (lambda model_directory: (model_directory / "tokenizer.json").unlink(), "no tokenizer"),
        (
            lambda model_directory: (model_directory / "ops_kernel.py").unlink(),
            "is missing the code file ops_kernel.py",
        ),
        (
            lambda model_directory: edit_json(model_directory / "config.json", lambda config: config.pop("auto_map")),
            "grt convert",
        ),
        (
            lambda model_directory: edit_json(model_directory / "modules.json", lambda m: m[1].update(path="../x")),
            "outside that directory",
        ),
        (lambda model_directory: (model_directory / "README.md").write_text("---\ntags: [\n---\n"), "not valid YAML"),
        (shutil.rmtree, "is not a directory"),
    ],
)
def test_rejects_invalid_model_directory(hub, model_directory, capsys, corrupt, message):
    corrupt(model_directory)
    assert upload("model", model_directory, "me/model") == 1
    assert message in capsys.readouterr().err
    assert not hub.repos


@pytest.mark.slow
def test_rejects_remote_code_that_imports_the_package(hub, model_directory, capsys):
    with (model_directory / "configuration_grt.py").open("a") as code:
        code.write("\n__import__('grt')\n")
    assert upload("model", model_directory, "me/model") == 1
    assert "does not load without the grt package" in capsys.readouterr().err
    assert not hub.repos


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.eye(2) + 1e-3, np.eye(2), "different vectors"),
        (np.eye(2) * np.nan, np.eye(2), "NaN"),
        (np.ones((2, 2)), np.ones((2, 2)), "the same vector"),
    ],
)
def test_rejects_invalid_vectors(actual, expected, message):
    with pytest.raises(ValueError, match=message):
        verification.check_vectors_match("encoder", actual, expected)


def test_rejects_missing_or_private_kernel_repo(hub, skip_verification, capsys):
    assert upload("model", "me/model", "--kernel-repo", "me/kernels") == 1
    assert "run `grt upload kernels`" in capsys.readouterr().err
    hub.repos["kernel", "me/kernels"] = Repo(private=True)
    hub.repos["kernel", "me/kernels"].commit("main", {})
    hub.repos["kernel", "me/kernels"].commit("v1", {})
    assert upload("model", "me/model", "--kernel-repo", "me/kernels", "--public") == 1
    assert "me/kernels is private" in capsys.readouterr().err
    assert ("model", "me/model") not in hub.repos


def test_local_kernel_build_requires_explicit_flag(hub, cpu_build, capsys):
    assert upload("kernels", "me/kernels") == 1
    assert "--local-build cpu" in capsys.readouterr().err
    assert not hub.repos


def test_keeps_other_variants_and_rejects_modified_build(hub, cpu_build, tmp_path, capsys):
    variant = shutil.copytree(cpu_build, tmp_path / "result" / cpu_build.name)
    repo = hub.repos["kernel", "me/kernels"] = Repo(private=True)
    repo.commit("main", {".gitattributes": b""})
    repo.commit("v1", {"build/other/__init__.py": b"", f"build/{variant.name}/old.so": b""})
    assert upload("kernels", "me/kernels", "--build", variant.parent) == 0
    assert {"build/other/__init__.py", f"build/{variant.name}/metadata.json"} <= repo.get_files("v1").keys()
    assert f"build/{variant.name}/old.so" not in repo.get_files("v1")
    assert repo.get_files("main").keys() == {".gitattributes", "README.md"}
    assert b'get_kernel("me/kernels", version=1,' in repo.get_files("main")["README.md"]
    (variant / "__init__.py").write_text("altered = True")
    assert upload("kernels", "me/kernels", "--build", variant.parent) == 1
    assert "cannot be published" in capsys.readouterr().err


def test_keeps_kernels_when_card_upload_fails(hub, cpu_build, capsys):
    hub.injected_errors["/commit/main"] = 500
    assert upload("kernels", "me/kernels", "--local-build", "cpu") == 1
    error = capsys.readouterr().err
    assert "the kernels are published, but not their card" in error and "Nothing was published" not in error
    assert f"build/{cpu_build.name}/metadata.json" in hub.repos["kernel", "me/kernels"].get_files("v1")


@pytest.mark.parametrize("name", ["me/head", "head"])
def test_push_to_hub_uploads_code_and_card_in_one_private_commit(hub, skip_verification, monkeypatch, name):
    monkeypatch.delenv("HF_TOKEN")
    sides = (SideMap(torch.eye(2, width), torch.zeros(width)) for width in (3, 4))
    assert "/me/head/commit/" in SunstoneHead(*sides).push_to_hub(name, token=TOKEN)
    repo = hub.repos["model", "me/head"]
    assert repo.private and len(repo.commits) == 2
    assert "sunstone_head.py" in repo.get_files() and 'from_pretrained("me/head")' in get_card(hub, "me/head").text
    assert load(repo.get_files()["model.safetensors"])["text.weight"].equal(torch.eye(2, 4))


def test_upload_script_runs_upload_command(tmp_path):
    process = subprocess.run(
        [sys.executable, SHIPPED / "upload.py", "--help"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0 and "usage: grt upload" in process.stdout
