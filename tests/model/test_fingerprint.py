import tarfile

import pytest
import torch

import grt
from grt.checkpoints.fingerprint import compute_fingerprint


@pytest.fixture(scope="module")
def original_fingerprint(encoder):
    return compute_fingerprint(encoder)


def test_fingerprint_is_stable_across_encode_and_save(original_fingerprint, tmp_path):
    model = grt.load()
    model.encode(["a text", "another, longer text"])
    assert compute_fingerprint(model) == original_fingerprint
    model.save(str(tmp_path), create_model_card=False)
    assert compute_fingerprint(grt.load(tmp_path)) == original_fingerprint


@pytest.mark.parametrize(
    "change",
    [
        lambda model: list(model.parameters())[-1].view(-1)[0].add_(1e-3),
        lambda model: model.tokenizer.add_tokens(["grtgrt"]),
        lambda model: setattr(model, "max_seq_length", 7),
        lambda model: setattr(model, "truncate_dim", 8),
        lambda model: model[0].auto_model.config.update({"is_causal": not model[0].auto_model.config.is_causal}),
    ],
    ids=["weight", "tokenizer", "max_seq_length", "truncate_dim", "config"],
)
def test_fingerprint_changes_with_output_settings(original_fingerprint, change):
    model = grt.load()
    with torch.no_grad():
        change(model)
    assert compute_fingerprint(model) != original_fingerprint


def test_checkpoint_of_0_2_0_keeps_its_fingerprint(root, tmp_path):
    """Compare with the name of 0.2.0's search cache directory. Resuming a training run needs the same value."""
    with tarfile.open(root / "tests/stored/0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (stored,) = (tmp_path / "cache").glob("*/*/*")
    assert compute_fingerprint(grt.load(tmp_path / "encoder")) == stored.name
