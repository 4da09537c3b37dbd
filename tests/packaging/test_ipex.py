"""Tests the remote code with intel-extension-for-pytorch and without the package. `.ci/ipex` runs it."""

from pathlib import Path

import pytest

ipex = pytest.importorskip("intel_extension_for_pytorch", reason="run .ci/ipex")

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402
from transformers.dynamic_module_utils import get_class_from_dynamic_module  # noqa: E402

ROOT = Path(__file__).parents[2]
TEXTS = ["A man plays a guitar.", "Someone is making music.", "Stocks fell today."]


def optimize_model(model):
    return ipex.optimize(model.eval(), conv_bn_folding=False, linear_bn_folding=False)


@pytest.mark.parametrize("case", sorted((ROOT / "tests" / "conformance").iterdir()), ids=lambda case: case.name)
def test_conformance(case):
    model = get_class_from_dynamic_module("modeling_grt.GRTModel", ROOT).from_pretrained(case).eval()
    expected = load_file(case / "expected.safetensors")
    for variant in (model, optimize_model(model)):
        with torch.no_grad():
            hidden = variant(expected["input_ids"], attention_mask=expected["attention_mask"]).last_hidden_state
        error = (hidden - expected["last_hidden_state"]).norm() / expected["last_hidden_state"].norm()
        assert error < (5e-5 if case.name == "bidirectional" else 1e-5)


def test_shipped_encoder():
    model = SentenceTransformer(str(ROOT), trust_remote_code=True, device="cpu")
    vectors = model.encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2
    optimized_vectors = optimize_model(model).encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
    torch.testing.assert_close(optimized_vectors, vectors)


def test_sunstone_head_imports():
    assert issubclass(get_class_from_dynamic_module("sunstone_head.SunstoneHead", ROOT), torch.nn.Module)
