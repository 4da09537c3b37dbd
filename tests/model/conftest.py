"""A small checkpoint with every optional layer, and its expected vectors."""

import pytest

from .small_model import OPTIONS, SMALL_CONFIG, randomize_weights, save_checkpoint


@pytest.fixture
def model(tiny_model):
    return randomize_weights(tiny_model(**SMALL_CONFIG, **OPTIONS))


@pytest.fixture
def checkpoint_directory(model, tmp_path):
    return save_checkpoint(model, tmp_path / "model")
