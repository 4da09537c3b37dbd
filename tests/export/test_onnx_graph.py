"""The directly built blocks against formulas.py, and the lossless narrowing of constants."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import grt

torch = pytest.importorskip("torch")
ir = pytest.importorskip("onnx_ir")
onnxruntime = pytest.importorskip("onnxruntime")

from grt import formulas  # noqa: E402
from grt.checkpoints.onnx_blocks import BlockBuilder  # noqa: E402
from grt.checkpoints.onnx_export import OPSET  # noqa: E402
from grt.checkpoints.onnx_storage import narrow_initializers  # noqa: E402


def make_graph(tape, inputs, output):
    output.type = ir.TensorType(ir.DataType.FLOAT)
    return ir.Graph(inputs, [output], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": OPSET})


def run_graph(graph, **inputs):
    model = ir.to_proto(ir.Model(graph, ir_version=11))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)[0]


def make_options(head_size, head_count, extra_levels, qkv_stages, mixer_stages, ffn_stages, **options):
    hidden_size = head_size * head_count
    # A cascade's width must be a multiple of twice its largest stride.
    return options | {
        "hidden_size": hidden_size,
        "num_attention_heads": head_count,
        "intermediate_size": 2 ** ((hidden_size - 1).bit_length() + extra_levels),
        "n_qkv_rotations": min(qkv_stages, 3) if head_size == 24 else qkv_stages,
        "n_mixer_rotations": mixer_stages if hidden_size.bit_count() == 1 else min(mixer_stages, 1),
        "ffn_n_rotations": ffn_stages,
    }


@settings(max_examples=15)
@given(
    options=st.builds(
        make_options,
        head_size=st.sampled_from([2, 8, 24, 32, 64]),
        head_count=st.integers(1, 4),
        extra_levels=st.integers(0, 4),
        qkv_stages=st.integers(1, 6),
        mixer_stages=st.integers(0, 8),
        ffn_stages=st.integers(1, 13),
        is_causal=st.booleans(),
        peri_ln=st.booleans(),
        residual_gate_mode=st.sampled_from(["bounded_depth", "bounded", "free", "none"]),
        residual_norm_mode=st.sampled_from(["none", "pearlnorm"]),
    ),
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=3),
)
@example(options=make_options(64, 4, 2, 11, 8, 21), lengths=[5, 2])  # mixer strides across groups
@example(options=make_options(32, 12, 3, 2, 1, 12), lengths=[1])  # three feed-forward factors
def test_block_matches_float64_formula(options, lengths):
    torch.manual_seed(0)
    config = grt.GRTConfig(vocab_size=2, num_hidden_layers=1, **options)
    initial_weights = grt.GRTModel(config).blocks[0].state_dict()
    weights = {name: weight + 0.2 * torch.randn_like(weight) for name, weight in initial_weights.items()}
    x = torch.randn(sum(lengths), config.hidden_size)
    float64_weights = {name: weight.double() for name, weight in weights.items()}
    expected = torch.cat([formulas.block(text, float64_weights, config) for text in x.double().split(lengths)]).numpy()

    inputs = [ir.val("x", ir.DataType.FLOAT, ["N", config.hidden_size]), ir.val("texts", ir.DataType.INT64, ["N"])]
    builder = BlockBuilder(ir.tape.Tape(), config)
    output = builder.emit_block(inputs[0], builder.emit_attention_bias(inputs[1]), weights)
    text_indices = np.repeat(np.arange(len(lengths)), lengths)
    actual = run_graph(make_graph(builder.tape, inputs, output), x=x.numpy(), texts=text_indices)
    assert np.linalg.norm(actual - expected) <= 2e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("is_table", [True, False])
@pytest.mark.parametrize(
    ("quantize", "expected_dtype"),
    [
        (lambda values: values, "FLOAT"),
        (lambda values: values.half(), "FLOAT16"),
        (lambda values: (values * 1e9).bfloat16(), "BFLOAT16"),
        (lambda values: (values * 40).round().clamp(-128, 127) * 0.0247, "INT8"),
        (lambda values: (values * 80).round() * 0.0247, "FLOAT"),
        (lambda values: values * 0, "FLOAT16"),
    ],
    ids=["float32", "float16", "bfloat16", "int8", "over int8", "zeros"],
)
def test_narrowing_preserves_every_value(quantize, expected_dtype, is_table):
    values = quantize(torch.randn(64, 32, generator=torch.Generator().manual_seed(0))).float().numpy()
    tape = ir.tape.Tape()
    indices = ir.val("indices", ir.DataType.INT64, ["N"])
    table = tape.initializer(ir.tensor(values), "table")
    graph = make_graph(tape, [indices], tape.op("Neg", [tape.op("Gather", [table, indices]) if is_table else table]))
    narrow_initializers(graph)
    assert table.const_value.dtype.name == expected_dtype
    assert not is_table or [node.op_type for node in table.consumers()] == ["Gather"]
    np.testing.assert_array_equal(run_graph(graph, indices=np.arange(64)), -values)
