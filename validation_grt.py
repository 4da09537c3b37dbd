"""Checks of a model's inputs, weights and outputs."""

import math
from itertools import chain

from torch import Tensor, nn

from .ops_torch import is_static_graph


def check_range(values: Tensor, limit: int, description: str, config_key: str) -> None:
    if values.numel():
        minimum, maximum = (int(bound) for bound in values.aminmax())
        if minimum < 0 or maximum >= limit:
            value = minimum if minimum < 0 else maximum
            raise ValueError(f"{description} {value} is outside 0 to {limit - 1} ({config_key} is {limit})")


def find_non_finite_tensor(module: nn.Module) -> str | None:
    """Return the name of a parameter or buffer that contains NaN or infinity, or None."""
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor.is_floating_point() and tensor.numel() and not tensor.is_meta and not _is_finite(tensor):
            return name
    return None


def _is_finite(tensor: Tensor) -> bool:
    return all(map(math.isfinite, tensor.detach().aminmax()))  # one pass, without the temporaries of `isfinite`


def check_finite_output(output: Tensor, module: nn.Module) -> None:
    """Raise if `module` gave NaN or infinity in eager evaluation. In training, loss scaling must see such values."""
    if module.training or is_static_graph(output) or not output.numel() or _is_finite(output):
        return
    name = find_non_finite_tensor(module)
    cause = f"{name} contains NaN or infinity" if name else f"an input is not finite, or {output.dtype} overflowed"
    raise FloatingPointError(f"The output of {type(module).__name__} is not finite: {cause}")
