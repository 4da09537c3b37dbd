import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import grt
from grt.cli import main

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference_encoder():
    """Load the shipped model with float32 arithmetic."""
    return grt.load(device="cpu", precision="float32")


@pytest.fixture(scope="module")
def export_path(tmp_path_factory, encoder):
    encoder.encode("Build the kernel first, so that its progress bar is not in the command's output.")
    directory = tmp_path_factory.mktemp("onnx")
    command = [sys.executable, "-m", "grt", "export", "onnx", "--model", "shipped", "-o", "grt.onnx"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return directory / "grt.onnx"


@pytest.fixture(scope="module")
def run_export(export_path):
    session = onnxruntime.InferenceSession(export_path)
    return lambda batch: session.run(["sentence_embedding"], {i.name: batch[i.name] for i in session.get_inputs()})[0]


def iter_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from iter_nodes(attribute.g)


def test_export_has_standard_operators_and_dynamic_shapes(export_path):
    model = onnx.load(export_path)
    onnx.checker.check_model(model)
    assert {node.domain for node in iter_nodes(model.graph)} == {""} and not model.functions
    sizes = {value.name: [axis.dim_param for axis in value.type.tensor_type.shape.dim] for value in model.graph.input}
    assert sizes == {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}
    assert {file.name for file in export_path.parent.iterdir()} == {"grt.onnx", "grt.tokenizer.json"}
    assert torch.__file__.removesuffix("__init__.py").encode() not in export_path.read_bytes()


def test_file_is_barely_larger_than_the_checkpoint(export_path, root):
    assert export_path.stat().st_size < min(50e6, (root / "model.safetensors").stat().st_size + 1e6)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "texts",
    [
        ["word"],
        ["A man plays the guitar.", "", "Hi"],
        ["Rain fell on the old town. " * 90, "short", "", "", "last"],
        [f"text {n} " * (n % 9) for n in range(131)],
    ],
    ids=["one token", "an empty text", "the longest, and an empty chunk", "uneven chunks"],
)
def test_matches_encode_at_untraced_shapes(encoder, reference_encoder, run_export, texts, side):
    options = {"padding": True, "padding_side": side, "truncation": True, "max_length": encoder.max_seq_length}
    batch = encoder.tokenizer(texts, return_tensors="np", **options)
    np.testing.assert_allclose(run_export(batch), reference_encoder.encode(texts), atol=1e-4, rtol=0)


@pytest.mark.parametrize("shape", [(2, 0), (0, 0), (0, 3), (2, 3)], ids=str)
def test_batch_without_tokens_returns_zeros(encoder, run_export, shape):
    vectors = run_export({"input_ids": np.full(shape, 10**9), "attention_mask": np.zeros(shape, np.int64)})
    np.testing.assert_array_equal(vectors, np.zeros((shape[0], encoder.get_embedding_dimension())))


def test_documented_example_matches_encode(export_path, reference_encoder, root, monkeypatch):
    (snippet,) = re.findall(r"```python\n(import numpy.*?)```", (root / "docs/onnx.md").read_text(), re.DOTALL)
    monkeypatch.chdir(export_path.parent)
    exec(snippet, names := {})
    for texts in ([""], ["It rains.", ""], ["word " * 600, "Hi"]):
        np.testing.assert_allclose(names["encode"](texts), reference_encoder.encode(texts), atol=1e-4, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_is_bounded(export_path):
    code = """import sys, numpy as np, onnxruntime
ids = np.ones((32, 512), np.int64)
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"input_ids": ids, "attention_mask": ids})
print(open("/proc/self/status").read())
"""
    status = subprocess.check_output([sys.executable, "-c", code, export_path], text=True)
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 < 800e6


def test_graph_removes_padding_and_avoids_slow_operators(export_path, encoder):
    """If the exporter falls back to another way of tracing, the result is correct but twice as slow."""
    operators = Counter(node.op_type for node in iter_nodes(onnx.load(export_path).graph))
    assert operators["NonZero"] == 1 and not operators["IsNaN"]
    assert operators["Sin"] == 1 + bool(encoder.config.exact_word_size)  # the tokens' phases and the words'


def test_exports_causal_model_with_short_context(tiny_model, encoder, tmp_path):
    sizes = {"num_hidden_layers": 1, "n_qkv_rotations": 1, "n_mixer_rotations": 0, "ffn_n_rotations": 2}
    tiny_model(max_position_embeddings=8, **sizes).save_pretrained(tmp_path)
    encoder.tokenizer.save_pretrained(tmp_path)
    assert grt.export_onnx(grt.load(tmp_path, device="cpu"), tmp_path / "model.onnx") < 1e-5
    assert len(Tokenizer.from_file(str(tmp_path / "model.tokenizer.json")).encode("word " * 20)) == 8


def test_token_radii_tables_stay_8_bit(tiny_model, encoder, tmp_path):
    extensions = {"pair_rows": 8, "repeat_rows": 2, "place_rows": 3, "head_width": 16, "exact_word_size": 8}
    model = tiny_model(vocab_size=100, is_causal=False, token_radii=True, **extensions).requires_grad_(False)
    model.embedding.phase_angles.random_(-127, 128)
    model.embedding.phase_step.fill_(0.0247)
    model.embedding.radius_codes.random_(256)
    model.save_pretrained(tmp_path)
    encoder.tokenizer.save_pretrained(tmp_path)
    assert grt.export_onnx(grt.load(tmp_path, device="cpu"), tmp_path / "model.onnx") < 1e-5
    (scan,) = (node for node in onnx.load(tmp_path / "model.onnx").graph.node if node.op_type == "Scan")
    initializers = onnx.helper.get_node_attr_value(scan, "body").initializer
    table_types = [tensor.data_type for tensor in initializers if tensor.dims == [100, 16]]
    assert sorted(table_types) == [onnx.TensorProto.UINT8, onnx.TensorProto.INT8]


@pytest.mark.parametrize("name", ["grt.onnx", "grt.tokenizer.json"])
def test_does_not_overwrite_existing_file(tmp_path, name, capsys):
    (tmp_path / name).write_text("existing content")
    assert main(["export", "onnx", "-o", str(tmp_path / "grt.onnx")]) == 1
    assert f"{name} already exists" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["existing content"]
