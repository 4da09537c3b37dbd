"""Test the native library on ids, in each variant that this CPU supports."""

import numpy as np
import pytest
from hypothesis import example, given
from safetensors.numpy import load_file, save_file

from grt.engine.native import NativeModel, list_usable_variants

from .checkpoints import (
    BOUNDS,
    EXTENDED,
    SMALL,
    assert_close,
    generate_batches,
    generate_configs,
    load_conformance_case,
    load_weights,
    run_native_model,
    write_checkpoint,
)

for_each_variant = pytest.mark.parametrize("variant", list_usable_variants())


def compute_reference_vectors(directory, rows):
    """Evaluate formulas.py in float64."""
    torch = pytest.importorskip("torch")
    from grt import GRTModel, formulas

    model = GRTModel.from_pretrained(directory, dtype=torch.float64)
    tensors = {name: each.double() if each.is_floating_point() else each for name, each in model.state_dict().items()}
    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    return torch.stack([formulas.compute_sentence_vector(row, tensors, model.config) for row in ids]).numpy()


@for_each_variant
@pytest.mark.parametrize("name", BOUNDS)
def test_matches_conformance_outputs(name, variant):
    weights, rows, vectors, states = load_conformance_case(name)
    for actual, expected in zip(run_native_model(weights, variant, rows), (vectors, states), strict=True):
        assert_close(actual, expected, BOUNDS[name], variant)


@given(generate_configs(), generate_batches())
@example(EXTENDED | {"token_radii": True}, [[7], list(range(40))])
@example(EXTENDED, [[], [7], list(range(40)) * 2, [4, 4, 4, 9, 4]])
def test_matches_formulas_for_any_config(tmp_path_factory, config, rows):
    directory = write_checkpoint(tmp_path_factory.mktemp("model"), **config)
    expected = compute_reference_vectors(directory, rows)
    for variant in list_usable_variants():
        assert_close(run_native_model(load_weights(directory), variant, rows)[0], expected, 1e-4, variant)


@pytest.mark.parametrize(
    ("suffix", "scale", "offset"),
    [
        ("ffn.expand_scales", 1, -200),  # zero gains, which fast Givens rotations cannot represent
        ("ffn.contract_angles", 0, np.pi / 2),
        ("attention.v_scales", 1, -200),
        ("attention.v_scales", 20, 0),  # gains that differ widely within a head
        ("coupling", 0, 0),
        ("norm1.scale", 0, 0),
        ("norm1.scale", 1e-3, 0),
        ("norm_mixer.scale", 100, 0),
    ],
)
def test_matches_formulas_for_extreme_weights(tmp_path, suffix, scale, offset):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    changed = {name: tensor * scale + np.float32(offset) for name, tensor in tensors.items() if name.endswith(suffix)}
    assert changed
    save_file(tensors | changed, path)
    rows = [[7], list(range(40))]
    expected = compute_reference_vectors(tmp_path, rows)
    for variant in list_usable_variants():
        assert_close(run_native_model(load_weights(tmp_path), variant, rows)[0], expected, 1e-4, variant)


@given(generate_configs(), generate_batches())
def test_vector_does_not_depend_on_batch(tmp_path_factory, config, rows):
    weights = load_weights(write_checkpoint(tmp_path_factory.mktemp("model"), **config))
    for variant in list_usable_variants():
        batched = run_native_model(weights, variant, rows)[0]
        assert np.array_equal(batched, np.concatenate([run_native_model(weights, variant, [row])[0] for row in rows]))
        assert np.array_equal(batched, run_native_model(weights, variant, rows[::-1])[0][::-1])


@for_each_variant
def test_nan_affects_only_its_text(tmp_path, variant):
    weights = load_weights(write_checkpoint(tmp_path, **EXTENDED))
    rows = [[4] * 40, [5, 9] * 20, [6] * 41, [7] * 3, [9], [8] * 3]
    expected = run_native_model(weights, variant, rows)[0]
    weights.arrays["embedding.log_magnitude"][9] = np.nan
    vectors = run_native_model(weights, variant, rows)[0]
    assert np.isnan(vectors[[1, 4]]).all()
    assert np.array_equal(vectors[[0, 2, 3, 5]], expected[[0, 2, 3, 5]])


@pytest.mark.parametrize("invalid_id", [-1, SMALL["vocab_size"]])
def test_rejects_id_outside_vocabulary(tmp_path, invalid_id):
    with pytest.raises(ValueError, match=f"Token id {invalid_id} is outside 0 to 39"):
        run_native_model(load_weights(write_checkpoint(tmp_path)), "baseline", [[1], [2, invalid_id]])


def test_rejects_unsupported_variant(tmp_path):
    with pytest.raises(ValueError, match="got 'amx'"):
        NativeModel(load_weights(write_checkpoint(tmp_path)), "amx")
