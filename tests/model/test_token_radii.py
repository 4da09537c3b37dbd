"""`token_radii`: a radius for each pair of each token, and phases that are stored as int8."""

import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import grt
from grt import GRTModel
from grt.checkpoints.fingerprint import compute_fingerprint

from .small_model import IDS, MASK, SMALL_CONFIG, compute_expected, remove_padding

PHASE_STEP = 2 * math.pi / 256


@pytest.fixture
def quantized_model(model, checkpoint_directory):
    """Return `model` with integer phases in units of `PHASE_STEP`, and store them as int8 in its checkpoint."""
    model.embedding.phase_angles.data.random_(-128, 128)
    model.embedding.phase_step.fill_(PHASE_STEP)
    tensors = model.state_dict() | {"embedding.phase_angles": model.embedding.phase_angles.data.to(torch.int8)}
    save_file(tensors, checkpoint_directory / "model.safetensors")
    return model


def test_token_vector_matches_explicit_values(tiny_model):
    embedding = tiny_model(**SMALL_CONFIG, token_radii=True).embedding
    assert (embedding.radius_codes == 64).all() and embedding.phase_step == 1
    embedding.phase_step.fill_(PHASE_STEP)
    embedding.phase_angles.data[3, :2] = torch.tensor([64, -128])
    embedding.radius_codes[3, :2] = torch.tensor([32, 255])
    embedding.log_magnitude.data[3] = math.log(2)
    assert_close(embedding(torch.tensor(3))[:4], torch.tensor([0, 1, -255 / 32, 0]))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_int8_phases_load_as_trainable_radians(quantized_model, checkpoint_directory, kernel_mode, grad_mode):
    loaded = GRTModel.from_pretrained(checkpoint_directory)
    assert loaded.embedding.phase_angles.requires_grad and loaded.embedding.phase_step == 1
    assert_close(loaded.embedding.phase_angles, quantized_model.embedding.phase_angles * PHASE_STEP)
    expected = compute_expected(quantized_model, remove_padding(IDS, MASK)).float()
    for model in (loaded, quantized_model):
        assert_close(grad_mode()(model)(IDS, MASK).pooler_output, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_int8_phases_load_in_half_precision(quantized_model, checkpoint_directory, kernel_mode, dtype):
    loaded = GRTModel.from_pretrained(checkpoint_directory, dtype=dtype)
    assert_close(loaded.embedding.phase_angles, (quantized_model.embedding.phase_angles * PHASE_STEP).to(dtype))
    actual = loaded(IDS, MASK).pooler_output
    assert actual.dtype == dtype
    assert F.cosine_similarity(actual.float(), quantized_model(IDS, MASK).pooler_output).min() > 0.999


def test_fine_tuned_phases_are_saved_without_rounding(quantized_model, checkpoint_directory, tmp_path):
    encoder = grt.load(checkpoint_directory, device="cpu")
    model = encoder.transformers_model
    original_fingerprint = compute_fingerprint(encoder)
    model(IDS, MASK).pooler_output[:, 0].sum().backward()
    torch.optim.Adam(model.embedding.parameters(), 1e-3).step()
    encoder.save(tmp_path / "tuned", create_model_card=False)
    assert_close(load_file(tmp_path / "tuned" / "model.safetensors"), model.state_dict(), atol=0, rtol=0)
    assert torch.equal(model.embedding.radius_codes, quantized_model.embedding.radius_codes)
    assert compute_fingerprint(grt.load(tmp_path / "tuned")) == compute_fingerprint(encoder) != original_fingerprint


@pytest.mark.parametrize("mean_resizing", [False, True])
def test_resize_keeps_old_rows_and_initializes_new_radii(quantized_model, mean_resizing):
    expected = quantized_model(IDS, MASK).pooler_output
    mean_codes = quantized_model.embedding.radius_codes.float().mean(0).round()
    embedding = quantized_model.resize_token_embeddings(14, mean_resizing=mean_resizing)
    assert_close(quantized_model(IDS, MASK).pooler_output, expected)
    assert embedding.radius_codes.shape == (14, 16) and embedding.radius_codes.dtype == torch.uint8
    assert (embedding.radius_codes[12:] == (mean_codes if mean_resizing else 64)).all()
    assert quantized_model.resize_token_embeddings(5).radius_codes.shape == (5, 16)


def test_sparse_gradient_equals_dense_gradient(model):
    gradients = []
    for sparse in (False, True):
        model.embedding.sparse = sparse
        gradients += torch.autograd.grad(model(IDS, MASK).pooler_output[:, 0].sum(), model.embedding.phase_angles)
    assert gradients[1].is_sparse
    assert_close(gradients[1].to_dense(), gradients[0])
