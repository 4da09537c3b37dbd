"""`grt info`: describe a checkpoint and its runtime."""

import argparse
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from .arguments import add_device_option, add_model_option
from .terminal import escape_unprintable

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

    from ..engine import Encoder

_TOKEN_TABLES = ("phase_angles", "radius_codes")


def register(commands: argparse._SubParsersAction) -> None:
    info = commands.add_parser("info", help="describe the checkpoint and its runtime")
    add_model_option(info)
    add_device_option(info)
    info.add_argument("--torch", action="store_true", help="show the PyTorch path and its kernel, even on a CPU")
    info.set_defaults(run=_run_info)


def _run_info(args: argparse.Namespace) -> None:
    from ..corpus.encoders import open_encoder
    from ..corpus.torch_encoder import TorchEncoder

    encoder: Any
    if args.torch:
        from ..checkpoints.loading import load_grt

        encoder = TorchEncoder(load_grt(args.model, device=args.device))
    else:
        encoder = open_encoder(args.model, args.device)
    runtime = (
        _describe_torch_runtime(encoder.model, args.model)
        if isinstance(encoder, TorchEncoder)
        else _describe_engine_runtime(encoder)
    )
    config = runtime.config
    pair_rows = config.get("pair_rows")
    fields = {
        "checkpoint": runtime.checkpoint,
        "parameters": f"{runtime.parameter_count:,}"
        + (f", and {pair_rows:,} pair rows in 4 bits" if pair_rows else ""),
        "shape": "{num_hidden_layers} blocks, {hidden_size} wide, {num_attention_heads} heads".format_map(config),
        "attention": "causal" if config["is_causal"] else "bidirectional",
        "longest text": f"{encoder.max_seq_length} tokens",
        "vector": f"{encoder.dimension} values",
        "device": runtime.device,
        "ops": runtime.ops,
    }
    for name, value in fields.items():
        print(f"{name:14}{escape_unprintable(value)}")


class _RuntimeInfo(NamedTuple):
    checkpoint: str
    config: dict[str, Any]
    parameter_count: int  # floating-point values, and those of the 8-bit token tables
    device: str
    ops: str


def _describe_engine_runtime(encoder: Encoder) -> _RuntimeInfo:
    from safetensors import safe_open

    parameter_count = 0
    for file in encoder.folder.glob("model*.safetensors"):
        with safe_open(file, "np") as weights:
            for name in weights.keys():  # noqa: SIM118 (not a mapping)
                if "F" in (tensor := weights.get_slice(name)).get_dtype() or name.endswith(_TOKEN_TABLES):
                    parameter_count += math.prod(tensor.get_shape())
    return _RuntimeInfo(str(encoder.folder), encoder.config, parameter_count, "cpu", encoder.status())


def _describe_torch_runtime(model: SentenceTransformer, name: str | None) -> _RuntimeInfo:
    import torch

    backbone = model.transformers_model
    if not hasattr(backbone, "kernel_status"):
        raise ValueError(f"{name} is not a GRT checkpoint")
    device = f"{model.device} (torch {torch.__version__}, {torch.get_num_threads()} threads)"
    parameter_count = sum(
        tensor.numel()
        for key, tensor in backbone.state_dict().items()
        if tensor.is_floating_point() or key.endswith(_TOKEN_TABLES)
    )
    return _RuntimeInfo(
        backbone.name_or_path, backbone.config.to_dict(), parameter_count, device, backbone.kernel_status()
    )
