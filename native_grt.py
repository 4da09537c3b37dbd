"""Runs a whole `GRTModel` in one call to the CPU kernel, which has the engine's encoder.

The kernel's encoder references the model's tensors, and itself detects changes to their values. This module detects the
other changes: a replaced tensor, layer or config value, a hook, or active dropout.
"""

import copy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .ops_kernel import has_kernel, loaded_kernels
from .validation_grt import check_finite_output


@dataclass(frozen=True)
class _CacheEntry:
    members: list[Any]  # keeps the objects alive, so that their ids stay unique
    member_ids: list[int]
    config_values: dict[str, Any]
    encoder: Any  # None if the kernel does not support the model


# Entries are outside the model, so pickling, copying and saving a model never include them.
_cache: WeakKeyDictionary[nn.Module, _CacheEntry] = WeakKeyDictionary()


@dataclass(frozen=True)
class NativeEncoder:
    """The kernel's encoder for one model, valid until the model's layers or config change."""

    model: Any
    kernel_encoder: Any

    def try_encode(self, ids: Tensor, mask: Tensor, **options: Any) -> tuple[Any, Any] | None:
        """Return (vectors, states), or None if the layers must run. `options` are those of the kernel's `encode`."""
        if not ids.numel() or ids.shape[1] > self.model.config.max_position_embeddings:
            return None
        try:
            vectors, states = self.kernel_encoder.encode(ids.long(), mask, **options)
        except RuntimeError:  # a tensor's dtype or shape has changed, or an id is invalid, which the layers report
            _cache.pop(self.model, None)
            return None
        check_finite_output(states if vectors is None else vectors, self.model)
        return vectors, states


def _is_native_inference(model: Any) -> bool:
    """Return whether this call is eager float32 inference on a CPU, with a kernel that has the whole encoder."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    weight = getattr(model.embedding, "log_magnitude", None)
    is_supported = weight is not None and weight.is_cpu and weight.dtype == torch.float32
    return is_supported and has_kernel("cpu") and _get_encoder_class() is not None


def _get_encoder_class() -> Any:
    return getattr(loaded_kernels["cpu"], "Encoder", None)  # a checkpoint's code may be newer than the kernel


def _list_members(model: nn.Module) -> list[Any] | None:
    """List the model's submodules, their types and tensors. Return None if a hook or dropout needs the layers to run.

    This reads torch's private registries: hooks have no public query, and `parameters()` takes as long as encoding.
    """
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return None
    modules: list[Any] = [model]
    members: list[Any] = []
    for module in modules:
        if module is None:
            continue
        state = vars(module)
        if state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
            return None
        if state["training"] and state.get("dropout"):
            return None
        modules += state["_modules"].values()
        members += (type(module), *state["_parameters"].values(), *state["_buffers"].values())
    return members + modules[1:]


def _list_layer_types(model: nn.Module) -> list[tuple[str, type]]:
    return [(name, type(module)) for name, module in model.named_modules(remove_duplicate=False)]


def _create_encoder(model: Any, model_class: Any) -> Any:
    """Return the kernel's encoder, or None unless `model` has exactly the layers that its config describes."""
    tensors = model.state_dict(keep_vars=True)
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors.values()):
        return None
    try:
        with torch.device("meta"):
            reference = model_class(copy.copy(model.config))
        if _list_layer_types(model) != _list_layer_types(reference):
            return None
        encoder = _get_encoder_class()(model.config.to_dict(), tensors)
    except ValueError:  # an invalid config value, or a tensor of an unsupported dtype, device or layout
        return None
    # An older kernel ignores the tensors of a newer option. The mixer's gate exists even in a block with no mixer.
    unread_names = tensors.keys() - encoder.tensor_names
    return encoder if all(name.endswith("res_gate_mixer") for name in unread_names) else None


def get_native_encoder(model: Any, model_class: type) -> NativeEncoder | None:
    """Return the kernel's encoder for `model`, or None if it would not compute what the model's layers do."""
    if not _is_native_inference(model) or (members := _list_members(model)) is None:
        return None
    member_ids = [*map(id, members)]
    entry = _cache.get(model)
    if entry is None or entry.member_ids != member_ids or entry.config_values != vars(model.config):
        entry = _CacheEntry(members, member_ids, dict(vars(model.config)), _create_encoder(model, model_class))
        _cache[model] = entry
    return None if entry.encoder is None else NativeEncoder(model, entry.encoder)
