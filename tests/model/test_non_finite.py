"""NaN and infinity in weights and outputs."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

import grt

from .small_model import IDS, MASK, TEXTS

TENSOR_NAMES = ["embedding.phase_angles", "blocks.0.attention.q_coupling", "pair_turns.row_steps", "head.direct.weight"]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf], ids=str)
@pytest.mark.parametrize("name", TENSOR_NAMES)
def test_load_names_the_non_finite_tensor(checkpoint_directory, name, value):
    path = checkpoint_directory / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[5] = value
    save_file(tensors, path)
    for load in (grt.load, grt.GRTModel.from_pretrained):
        with pytest.raises(ValueError, match=f"{name} in .* contains NaN or infinity"):
            load(checkpoint_directory)
    with pytest.raises(ValueError, match=name):
        AutoModelForSequenceClassification.from_pretrained(checkpoint_directory, trust_remote_code=True)


@pytest.mark.parametrize("name", [*TENSOR_NAMES, "final_norm.scale", "head.expand.weight", "blocks.0.mixer.angles"])
def test_evaluation_names_a_tensor_that_became_nan(checkpoint_directory, kernel_mode, name):
    encoder = grt.load(checkpoint_directory, device="cpu")
    encoder.encode(TEXTS)
    encoder.transformers_model.state_dict()[name].fill_(torch.nan)
    for run in (lambda: encoder.encode(TEXTS), lambda: encoder.transformers_model(IDS, MASK)):
        with pytest.raises(FloatingPointError, match=f"{name.removeprefix('head.')} contains NaN"):
            run()


def test_overflow_from_finite_weights_raises(tiny_model, kernel_mode):
    model = tiny_model().half()
    model.final_norm.scale.data.fill_(65_000)
    with pytest.raises(FloatingPointError, match="float16 overflowed"):
        model(IDS)


def test_training_passes_nan_to_the_loss(model):
    model.final_norm.scale.data[0] = torch.nan
    assert model.train()(IDS, MASK).pooler_output.isnan().any()
