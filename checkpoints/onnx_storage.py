"""Store an ONNX graph's large float32 constants in the narrowest type that represents them exactly."""

import numpy as np
import onnx_ir as ir

_MIN_ELEMENT_COUNT = 1024


def _encode_losslessly(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Return codes and a step whose float32 product is `values`. The step is None for a floating-point type."""
    step = np.abs(values).min(where=values != 0, initial=np.inf)
    with np.errstate(all="ignore"):  # a value that is out of range fails the comparison
        codes = np.rint(values / step).astype(np.int8)
        if np.array_equal(codes * step, values):
            return codes, np.asarray(step)
        for dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            codes = values.astype(dtype.numpy())
            if np.array_equal(codes.astype(np.float32), values):
                return codes, None
    return None


def _insert_decoding(encoded: ir.Value, step: np.ndarray | None) -> None:
    """Convert `encoded` to float32 before each of its uses."""
    consumers = list(encoded.uses())
    tape = ir.tape.Tape()
    decoded = tape.op("Cast", [encoded], {"to": ir.DataType.FLOAT})
    if step is not None:
        decoded = tape.op("Mul", [decoded, tape.op("Constant", [], {"value": ir.tensor(step)})])
    for node, index in consumers:
        node.replace_input_with(index, decoded)
    assert encoded.graph is not None
    encoded.graph.extend(tape.nodes)


def narrow_initializers(graph: ir.Graph) -> None:
    """Re-encode `graph`'s initializers in place. No output changes. A table's rows are decoded after the lookup."""
    for value in graph.initializers.values():
        tensor = value.const_value
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or tensor.size < _MIN_ELEMENT_COUNT:
            continue
        if (encoding := _encode_losslessly(tensor.numpy())) is None:
            continue
        codes, step = encoding
        value.const_value = ir.tensor(codes, name=value.name)
        is_table = all(node.op_type == "Gather" for node in value.consumers())
        lookups = [node.outputs[0] for node in value.consumers()] if is_table else []
        for encoded in (value, *lookups):
            encoded.type = ir.TensorType(value.const_value.dtype)
        for encoded in lookups or [value]:
            _insert_decoding(encoded, step)
    graph.sort()
