"""`grt export onnx`: the encoder and its pooling as one file of standard ONNX operators, with its tokenizer."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.passes.common import DeduplicateInitializersPass, LiftConstantsToInitializersPass
from onnxscript.optimizer import optimize_ir
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..files.atomic import StrPath, atomic_file
from .onnx_blocks import BlockBuilder
from .onnx_storage import narrow_initializers

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

    from ..configuration_grt import GRTConfig
    from ..ops_torch import TokenLayout

OPSET = 23  # the first with RotaryEmbedding and RMSNormalization
TOLERANCE = 1e-4
INPUT_NAMES = ("input_ids", "attention_mask")
OUTPUT_NAME = "sentence_embedding"
_PLACEHOLDER_DOMAIN = "grt"
_MAX_FOLDED_ELEMENT_COUNT = 2**20
_TRACED_SHAPE = (2, 9)
_VERIFIED_SHAPES = ((1, 1), (7, 20), (5, 300))
_MAX_CHUNK_SLOT_COUNT = 384

# The outer graph scans the batch in equal chunks of up to _MAX_CHUNK_SLOT_COUNT slots, or of one text. That bounds
# memory, and the cost of attention, which spans a chunk. Masked rows pad the last chunk. One masked column is added,
# because an empty tensor cannot be reshaped.
_OUTER_GRAPH = """
grt (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, {width}] sentence_embedding)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] max_slots = {{{slots}}}, int64[2] flat_shape = {{-1, {width}}}>
{{
    text_count = Shape <end = 1> (input_ids)
    slot_count = Shape <start = 1> (input_ids)
    column_count = Add (slot_count, one)
    nonzero_text_count = Max (text_count, one)
    last_text_index = Sub (nonzero_text_count, one)
    whole_row_count = Div (max_slots, column_count)
    max_row_count = Max (whole_row_count, one)
    last_chunk_index = Div (last_text_index, max_row_count)
    chunk_count = Add (last_chunk_index, one)
    last_row_index = Div (last_text_index, chunk_count)
    row_count = Add (last_row_index, one)
    padded_text_count = Mul (chunk_count, row_count)
    padding_row_count = Sub (padded_text_count, text_count)
    pads = Concat <axis = 0> (zero, zero, padding_row_count, one)
    chunked_shape = Concat <axis = 0> (chunk_count, row_count, column_count)
    padded_ids = Pad (input_ids, pads)
    padded_mask = Pad (attention_mask, pads)
    chunked_ids = Reshape (padded_ids, chunked_shape)
    chunked_mask = Reshape (padded_mask, chunked_shape)
    chunked_vectors = Scan <num_scan_inputs = 2> (chunked_ids, chunked_mask)
    padded_vectors = Reshape (chunked_vectors, flat_shape)
    sentence_embedding = Slice (padded_vectors, zero, text_count, zero)
}}
"""


class _Embedder(nn.Module):
    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.first_module = model[0]
        self.later_modules = nn.Sequential(*list(model)[1:])
        self.truncate_dim = model.truncate_dim

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # The graph removes padding and needs at least one token, so a fully masked chunk is unmasked until pooling.
        mask = attention_mask != 0
        features = self.first_module({"input_ids": input_ids * mask, "attention_mask": (mask | ~mask.any()).long()})
        features["attention_mask"] = attention_mask
        return self.later_modules(features)[OUTPUT_NAME][:, : self.truncate_dim]


class _BlocksPlaceholder(nn.Module):
    """A module that traces as one operator, which `_replace_placeholder` expands to all the blocks."""

    def forward(self, x: Tensor, layout: TokenLayout, *_: Any, **__: Any) -> tuple[Tensor, None]:
        assert layout.index is not None
        text_indices = layout.index // layout.mask.shape[1]
        op_name = f"{_PLACEHOLDER_DOMAIN}::Blocks"
        return torch.onnx.ops.symbolic(op_name, (x, text_indices), dtype=x.dtype, shape=x.shape, version=1), None


def get_tokenizer_path(path: StrPath) -> Path:
    """Return the path of the tokenizer for the export at `path`: grt.tokenizer.json for grt.onnx."""
    return Path(path).with_suffix(".tokenizer.json")


def export_onnx(model: SentenceTransformer, path: StrPath, *, overwrite: bool = False) -> float:
    """Write a float32 graph for any batch size and length. Return its largest absolute error against PyTorch."""
    embedder = copy.deepcopy(_Embedder(model)).to("cpu", torch.float32).eval().requires_grad_(False)
    with (
        atomic_file(get_tokenizer_path(path), overwrite) as temporary_tokenizer_path,
        atomic_file(path, overwrite) as temporary_path,
    ):
        temporary_tokenizer_path.write_text(_make_batch_tokenizer(model).to_str(), encoding="utf-8")
        batches = [_make_random_batch(*shape, embedder.first_module.config) for shape in _VERIFIED_SHAPES]
        expected = np.concatenate([embedder(*batch).numpy() for batch in batches])
        temporary_path.write_bytes(_wrap_in_scan(_convert_embedder(embedder), expected.shape[1]).SerializeToString())

        session = onnxruntime.InferenceSession(temporary_path, providers=["CPUExecutionProvider"])
        feeds = [dict(zip(INPUT_NAMES, map(Tensor.numpy, batch), strict=True)) for batch in batches]
        actual = np.concatenate([session.run([OUTPUT_NAME], feed)[0] for feed in feeds])
        max_error = float(np.abs(actual - expected).max())
        if not max_error <= TOLERANCE:
            raise FloatingPointError(
                f"The export differs from PyTorch by {max_error:.2g}, over the tolerance of {TOLERANCE:g}, "
                f"so {path} was not written"
            )
    return max_error


def _make_batch_tokenizer(model: SentenceTransformer) -> Tokenizer:
    """Copy the model's tokenizer, and configure it to pad and truncate as `encode` does."""
    tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    pad_id = model.tokenizer.pad_token_id or 0
    tokenizer.enable_padding(
        direction=model.tokenizer.padding_side, pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id)
    )
    tokenizer.enable_truncation(model.max_seq_length, direction=model.tokenizer.truncation_side)
    return tokenizer


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the exporter's warnings about absent libraries and unfolded nodes. The result is verified separately."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)


@_suppress_warnings()
def _convert_embedder(embedder: _Embedder) -> onnx.ModelProto:
    """Trace `embedder`, except for a GRT's blocks, which are removed from it and built from their weights."""
    config = embedder.first_module.config
    encoder = embedder.first_module.model
    blocks = encoder.blocks if config.model_type == "grt" else []
    if blocks:
        encoder.blocks = nn.ModuleList([_BlocksPlaceholder()])
    axes = {0: "rows", 1: "columns"}
    example = _make_random_batch(*_TRACED_SHAPE, config)
    program = torch.onnx.export(
        embedder, example, dynamic_shapes=(axes, axes), opset_version=OPSET, optimize=False, verbose=False
    )
    assert program is not None
    model = program.model
    optimize_ir(model, input_size_limit=_MAX_FOLDED_ELEMENT_COUNT, output_size_limit=_MAX_FOLDED_ELEMENT_COUNT)
    if blocks:
        _replace_placeholder(model, [block.state_dict() for block in blocks], config)
    LiftConstantsToInitializersPass(size_limit=0)(model)
    DeduplicateInitializersPass(size_limit=_MAX_FOLDED_ELEMENT_COUNT)(model)
    narrow_initializers(model.graph)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # they hold stack traces with the exporting host's paths
    return ir.to_proto(model)


def _replace_placeholder(model: ir.Model, block_weights: list[dict[str, Tensor]], config: GRTConfig) -> None:
    (placeholder,) = (node for node in model.graph if node.domain == _PLACEHOLDER_DOMAIN)
    x, text_indices = placeholder.inputs
    assert x is not None and text_indices is not None
    tape = ir.tape.Tape()
    builder = BlockBuilder(tape, config)
    attention_bias = builder.emit_attention_bias(text_indices)
    for weights in block_weights:
        x = builder.emit_block(x, attention_bias, weights)
    ir.convenience.replace_nodes_and_values(
        model.graph, placeholder, [placeholder], tape.nodes, placeholder.outputs, [x]
    )
    del model.opset_imports[_PLACEHOLDER_DOMAIN]


def _wrap_in_scan(chunk_model: onnx.ModelProto, width: int) -> onnx.ModelProto:
    graph = onnx.parser.parse_graph(_OUTER_GRAPH.format(width=width, slots=_MAX_CHUNK_SLOT_COUNT))
    scan = next(node for node in graph.node if node.op_type == "Scan")
    body = onnx.compose.add_prefix_graph(chunk_model.graph, "chunk.", inplace=True)
    scan.attribute.append(onnx.helper.make_attribute("body", body))
    return onnx.helper.make_model_gen_version(graph, opset_imports=chunk_model.opset_import)


def _make_random_batch(row_count: int, length: int, config: GRTConfig) -> tuple[Tensor, Tensor]:
    length = min(length, config.max_position_embeddings)
    input_ids = torch.randint(config.vocab_size, (row_count, length), generator=torch.Generator().manual_seed(0))
    lengths = torch.linspace(length, 1, row_count).long()
    return input_ids, (torch.arange(length) < lengths[:, None]).long()
