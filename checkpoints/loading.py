"""`grt.load`: a `SentenceTransformer` that runs this package's code, never a checkpoint's."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import AutoConfig, AutoModel, PreTrainedConfig
from transformers.utils.logging import set_tqdm_hook

from ..configuration_grt import GRTConfig
from ..engine import resolve_checkpoint_name
from ..engine.hub import HubUnavailableError, update_snapshot
from ..files.atomic import StrPath, atomic_directory
from ..layers_grt import has_forward_hooks
from ..modeling_grt import GRTModel
from ..pooling_circular import CircularPooling
from ..transformer_grt import GRTTransformer

_HUB_OPTIONS = ("token", "cache_folder", "revision", "local_files_only")
# Each call to the kernel's whole encoder checks and streams all weights, and needs little memory for each text.
_MIN_NATIVE_BATCH_SIZE = 256

# The auto classes then use this package's code, and not the checkpoint's.
AutoConfig.register("grt", GRTConfig, exist_ok=True)
AutoModel.register(GRTConfig, GRTModel, exist_ok=True)


@contextmanager
def _disable_weight_progress_bars() -> Iterator[None]:
    """Hide the bars that transformers shows while it reads or writes weights. Download bars are not affected."""
    previous_hook = set_tqdm_hook(lambda create_bar, args, kwargs: create_bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


class _PublishedPooling:
    """Loads the pooling of the published checkpoints, which name the stock class with a mode that it rejects."""

    @staticmethod
    def load(model_name_or_path: str, subfolder: str = "", **kwargs: Any) -> Pooling | CircularPooling:
        config = Pooling.load_config(model_name_or_path, subfolder, **{key: kwargs[key] for key in _HUB_OPTIONS})
        if config.get("pooling_mode") != "circular":
            return Pooling.load(model_name_or_path, subfolder, **kwargs)
        dimension = config.get("embedding_dimension") or config["word_embedding_dimension"]
        return CircularPooling(dimension, include_prompt=config.get("include_prompt", True))


class GRTEncoder(SentenceTransformer):
    """Loads GRT checkpoints with this package's modules, and saves checkpoints that load without the package."""

    # sentence-transformers has no public hook to select a module's class, or the modules when modules.json is absent.
    def _load_module_class_from_ref(self, class_ref: str, *args: Any, **kwargs: Any) -> type:
        for module_class in (GRTTransformer, CircularPooling):
            if class_ref.endswith(f".{module_class.__name__}"):
                return module_class
        module_class = super()._load_module_class_from_ref(class_ref, *args, **kwargs)
        return {Transformer: GRTTransformer, Pooling: _PublishedPooling}.get(module_class, module_class)

    def _load_default_modules(self, model_name_or_path: str, **kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
        transformer = GRTTransformer.load(model_name_or_path, backend=self.backend, **kwargs)
        return [transformer, CircularPooling(transformer.config.hidden_size)], {}

    def _resolve_inference_device(self, device: Any) -> torch.device:
        # The base method checks every tensor's device, which takes a seventh of the time to encode one sentence.
        if device is None and not self._placement_is_delegated:
            devices = {weight.device for module in self for weight in islice(module.parameters(), 1)}
            if len(devices) == 1:
                return devices.pop()
        return super()._resolve_inference_device(device)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        """Encode as `SentenceTransformer` does. The CPU kernel gets larger batches, which changes no vector."""
        is_batch = len(args) <= 1 and not any(isinstance(inputs, str) for inputs in args)
        if is_batch and 0 < kwargs.get("batch_size", 32) < _MIN_NATIVE_BATCH_SIZE and self._is_native_call(kwargs):
            kwargs["batch_size"] = _MIN_NATIVE_BATCH_SIZE
        return super().encode(*args, **kwargs)

    @torch.no_grad()
    def _is_native_call(self, options: dict[str, Any]) -> bool:
        """Return whether the kernel computes the vectors for these `encode` options, and nothing observes a batch."""
        return (
            options.get("output_value", "sentence_embedding") == "sentence_embedding"
            and all(options.get(key) is None for key in ("device", "pool", "processing_kwargs"))
            and [*map(type, self)] == [GRTTransformer, CircularPooling]
            and not any(map(has_forward_hooks, (self, *self)))
            and not self[0].processing_kwargs
            and self[0].model.get_native_encoder() is not None
        )

    def save(self, path: StrPath, *args: Any, **kwargs: Any) -> None:
        """Save atomically: after a failure, a previous checkpoint in `path` is intact. Other files are not modified."""
        with atomic_directory(path, overwrite=True) as temporary_path:
            with _disable_weight_progress_bars():
                super().save(os.fspath(temporary_path), *args, **kwargs)
            _remove_package_prefix(temporary_path / "modules.json")


def _remove_package_prefix(modules_path: Path) -> None:
    """Make modules.json name the code that was saved beside the weights, so that loading needs no package."""
    modules = json.loads(modules_path.read_text())
    for module in modules:
        module["type"] = module["type"].removeprefix("grt.")
    modules_path.write_text(json.dumps(modules, indent=2))


@_disable_weight_progress_bars()
def load(
    path_or_id: StrPath | None = None, *, precision: Literal["auto", "float32"] | None = None, **kwargs: Any
) -> SentenceTransformer:
    """Load a directory, a Hub repo, or by default "shipped", the package's checkpoint. No downloaded code runs.

    It reads this project's checkpoints, the published ones and causal ones, and loads any other model as
    `SentenceTransformer` does. `precision="float32"` disables the CPU kernel's integer products in a GRT's `encode`.
    `kwargs` go to `SentenceTransformer`.
    """
    if precision not in (None, "auto", "float32"):
        raise ValueError(f"precision must be 'auto' or 'float32', got {precision!r}")
    name = resolve_checkpoint_name(path_or_id)
    is_local = Path(name).is_dir()
    kwargs.setdefault("cache_folder", os.getenv("SENTENCE_TRANSFORMERS_HOME"))
    hub_error = None if is_local or kwargs.get("local_files_only") else _try_update_cache(name, kwargs)
    if hub_error is not None:
        kwargs["local_files_only"] = True
    options = {key.replace("_folder", "_dir"): kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    try:
        config, _ = PreTrainedConfig.get_config_dict(name, **options)
    except OSError:  # not every model has a config.json, and SentenceTransformer reports any other cause
        config = {}
    is_grt = config.get("model_type") == "grt"
    if is_grt and is_local:  # sentence-transformers would send the directory's name to the Hub, for the model card
        kwargs.setdefault("local_files_only", True)
    try:
        model = (GRTEncoder if is_grt else SentenceTransformer)(name, **kwargs)
    except OSError as error:
        if is_local or (config and hub_error is None):
            raise
        raise OSError(
            f"{name} is not a local directory, and did not load from the Hub: {hub_error or error}"
        ) from error
    for module in model.modules():
        if isinstance(module, GRTTransformer):
            module.precision = precision
    return model


def _try_update_cache(repo_id: str, options: dict[str, Any]) -> HubUnavailableError | None:
    """Update the cached snapshot, with a timeout. Return the error if only the cache can be used."""
    try:
        update_snapshot(repo_id, options.get("revision"), token=options.get("token"), cache_dir=options["cache_folder"])
    except HubUnavailableError as error:
        return error
    except OSError:  # the Hub rejected the name: sentence-transformers may resolve it, or reports the error
        pass
    return None


def load_grt(path_or_id: StrPath | None = None, **kwargs: Any) -> GRTEncoder:
    """Call `load`, and raise if the model is not a GRT."""
    model = load(path_or_id, **kwargs)
    if not isinstance(model, GRTEncoder):
        raise ValueError(f"{path_or_id} is not a GRT checkpoint")
    return model
