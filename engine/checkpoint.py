"""Locates a checkpoint, and reads the settings that transformers and sentence-transformers would read from it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..shared_grt import resolve_config

SHIPPED = Path(__file__).parents[1]

# Options of the first module that change how sentence-transformers tokenizes or loads.
_TORCH_ONLY_OPTIONS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs"),
)
_GRT_MODULES = ("GRTTransformer", "CircularPooling")


class Unsupported(ValueError):
    """The engine cannot run this model or option. `grt.load` may be able to."""


def resolve_checkpoint_name(path_or_id: str | os.PathLike[str] | None) -> str:
    """Return a checkpoint directory, or a name that can only be a Hub id. None and "shipped" select `SHIPPED`."""
    name = os.fspath(SHIPPED if path_or_id in (None, "shipped") else path_or_id)
    path = Path(name)
    if not path.is_dir() and (name.count("/") > 1 or name.startswith(".") or path.anchor or path.exists()):
        raise FileNotFoundError(f"{name} is not a checkpoint directory")
    if path.is_dir() and not any(path.glob("*.json")):
        raise FileNotFoundError(f"{name} contains no checkpoint: it has neither config.json nor modules.json")
    return name


def find_checkpoint_directory(path_or_id: str | os.PathLike[str] | None, revision: str | None = None) -> Path:
    """Return the checkpoint's directory. For a Hub id, download it first."""
    name = resolve_checkpoint_name(path_or_id)
    if Path(name).is_dir():
        return Path(name).resolve()
    from .hub import get_snapshot  # importing huggingface_hub takes longer than loading a local checkpoint

    if (directory := get_snapshot(name, revision)) is None:
        raise _create_not_grt_error(name)
    return directory


def _create_not_grt_error(name: str | Path) -> Unsupported:
    return Unsupported(f"{name} is not a GRT checkpoint, and the engine runs no other model")


def read_json[T](path: Path, default: T) -> T:
    """Return the file's content, which must have the type of `default`, or `default` if the file does not exist."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return default
    except ValueError as error:
        raise OSError(f"{path} is truncated or damaged: {error}") from error
    if not isinstance(content, type(default)):
        raise OSError(f"{path} is damaged: expected a {type(default).__name__}, got a {type(content).__name__}")
    return content


def read_config(directory: Path) -> dict[str, Any]:
    """Return the validated config.json, with the defaults filled in."""
    path = directory / "config.json"
    stored: dict[str, Any] = read_json(path, {})
    if stored.get("model_type") != "grt":
        raise _create_not_grt_error(directory)
    try:
        return resolve_config(stored)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


@dataclass(frozen=True)
class Pipeline:
    """A checkpoint's settings for the steps before and after the model."""

    max_seq_length: int
    truncate_left: bool
    lower_case: bool
    special_tokens: frozenset[str]  # transformers' `all_special_tokens`
    prompts: dict[str, str]
    default_prompt_name: str | None
    mean_pooling: bool
    include_prompt: bool
    is_normalized: bool  # whether sentence-transformers' vectors have unit length before `truncate_dim`
    truncate_dim: int | None
    similarity_fn_name: str


def read_pipeline(directory: Path, config: dict[str, Any]) -> Pipeline:
    modules: list[dict[str, str]] = read_json(directory / "modules.json", [])
    transformer: dict[str, Any] = read_json(directory / "sentence_bert_config.json", {})
    tokenizer: dict[str, Any] = read_json(directory / "tokenizer_config.json", {})
    model: dict[str, Any] = read_json(directory / "config_sentence_transformers.json", {}) if modules else {}
    pooling = _read_pooling(directory, modules) if modules else {"pooling_mode": "circular"}
    if options := [key for key in _TORCH_ONLY_OPTIONS if transformer.get(key)]:
        raise Unsupported(f"{directory} sets {options[0]} in sentence_bert_config.json, which requires grt.load")
    if tokenizer.get("split_special_tokens"):
        raise Unsupported(f"{directory} sets split_special_tokens in tokenizer_config.json, which requires grt.load")
    mean_pooling = pooling["pooling_mode"] == "mean"
    is_stock_mean = mean_pooling and _get_class_name(modules[1]) == "Pooling"
    if is_stock_mean and config["head_width"]:
        raise Unsupported(f"{directory} uses the stock Pooling module, which omits the model's head")
    position_count = config["max_position_embeddings"]
    max_seq_length = transformer.get("max_seq_length") or tokenizer.get("model_max_length") or position_count
    special_token_map: dict[str, Any] = read_json(directory / "special_tokens_map.json", {})
    return Pipeline(
        max_seq_length=int(min(max_seq_length, position_count)),
        truncate_left=tokenizer.get("truncation_side") == "left",
        lower_case=bool(transformer.get("do_lower_case")),
        special_tokens=frozenset(_iter_special_tokens(tokenizer | special_token_map)),
        prompts={name: text or "" for name, text in model.get("prompts", {}).items()},
        default_prompt_name=model.get("default_prompt_name"),
        mean_pooling=mean_pooling,
        include_prompt=bool(pooling.get("include_prompt", True)),
        is_normalized=not is_stock_mean or len(modules) > 2,
        truncate_dim=model.get("truncate_dim"),
        similarity_fn_name=model.get("similarity_fn_name") or "cosine",
    )


def _iter_special_tokens(tokenizer_config: dict[str, Any]) -> Iterator[str]:
    """Yield the tokens under keys such as `eos_token` and `extra_special_tokens`."""
    for key, value in tokenizer_config.items():
        if key.endswith("_special_tokens") and isinstance(value, list | dict):
            tokens = list(value.values()) if isinstance(value, dict) else value
        else:
            tokens = [value] if key.endswith("_token") else []
        for token in tokens:
            content = token.get("content") if isinstance(token, dict) else token
            if isinstance(content, str):
                yield content


def _get_class_name(module: dict[str, str]) -> str:
    return module["type"].rpartition(".")[2]


def _read_pooling(directory: Path, modules: list[dict[str, str]]) -> dict[str, Any]:
    """Return the pooling config. Raise unless `modules` are the model, one pooling, and optional normalization."""
    class_names = [_get_class_name(module) for module in modules]
    allowed = [("GRTTransformer", "Transformer"), ("CircularPooling", "Pooling"), *[("Normalize",)] * len(modules)]
    for module, name, allowed_names in zip(modules, class_names, allowed, strict=False):
        is_stock = module["type"].startswith("sentence_transformers.")
        if name not in allowed_names or not (is_stock or name in _GRT_MODULES):
            raise Unsupported(f"{directory} has the module {module['type']}, which requires grt.load")
    if len(modules) < 2 or modules[0]["path"]:
        raise Unsupported(f"{directory} is not a GRT in the root followed by a pooling module, so it requires grt.load")
    path = directory / modules[1]["path"] / "config.json"
    if not path.exists():
        raise FileNotFoundError(f"The checkpoint lacks {path}")
    pooling: dict[str, Any] = read_json(path, {})
    flags = [key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]]
    stock_mode = "mean" if flags in ([], ["mean_tokens"]) else flags
    mode = pooling.setdefault("pooling_mode", "circular" if class_names[1] == "CircularPooling" else stock_mode)
    if mode not in ("circular", "mean"):
        raise Unsupported(f"{directory} has pooling_mode {mode}, which requires grt.load")
    return pooling
