"""Parameter groups for every training loop. Stored optimizer state depends on the order of groups and parameters."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import nn

PARAMETER_KINDS = ("angles", "coupling", "other")


def get_parameter_kind(name: str) -> str:
    """Return the entry of `PARAMETER_KINDS` that selects PairAdam's update rule for a parameter."""
    return next((kind for kind in PARAMETER_KINDS if name.endswith(kind)), "other")


def group_parameters(
    model: nn.Module, get_options: Callable[[str], Mapping[str, Hashable] | None]
) -> list[dict[str, Any]]:
    """Group the trainable parameters by kind and by `get_options(name)`, in order of first appearance.

    `get_options` returns a parameter's group options, such as `lr`, or None to exclude the parameter. Weight decay is
    disabled for all kinds except couplings.
    """
    groups: dict[Hashable, dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and (options := get_options(name)) is not None:
            kind = get_parameter_kind(name)
            weight_decay = {} if kind == "coupling" else {"weight_decay": 0.0}
            new_group: dict[str, Any] = {"params": [], "kind": kind, **weight_decay, **options}
            groups.setdefault((kind, *options.items()), new_group)["params"].append(parameter)
    return list(groups.values())
