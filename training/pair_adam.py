"""PairAdam, the optimizer of GRT's authors (MatterWave AI)."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .grouping import PARAMETER_KINDS, group_parameters

_TOKEN_TABLE_SUFFIXES = ("phase_angles", "log_magnitude", "log_weights")
_DENSE_HEAD_PATTERN = re.compile(r"(^|\.)head\.\w+\.(weight|bias)$")


def parameter_groups(
    model: nn.Module, table_lr: float | None = None, head_lr: float | None = None
) -> list[dict[str, Any]]:
    """Group a model's trainable parameters for `PairAdam` or `AdamW`. Only the couplings have weight decay.

    `table_lr` is the learning rate of the per-token parameters. `head_lr` is that of the dense layers after pooling,
    which need much smaller steps than angles do.
    """

    def get_options(name: str) -> dict[str, Any]:
        if table_lr is not None and name.endswith(_TOKEN_TABLE_SUFFIXES):
            return {"name": "table", "lr": table_lr}
        if head_lr is not None and _DENSE_HEAD_PATTERN.search(name):
            return {"name": "head", "lr": head_lr}
        return {}

    return group_parameters(model, get_options)


class PairAdam(torch.optim.Optimizer):
    """AdamW with two changes, selected by each group's `kind`. Use `PairAdam(parameter_groups(model), lr)`.

    - "angles" never decay. Each step is clipped to `max_angular_step`, and the result is wrapped into [-pi, pi).
    - "coupling" weights learn at `lr * coupling_lr_mult`, with a rank-1 second moment.
    """

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        max_angular_step: float = 0.05,
        coupling_lr_mult: float = 3.0,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_angular_step": max_angular_step,
            "coupling_lr_mult": coupling_lr_mult,
        }
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be at least 0 and less than 1, got {betas}")
        super().__init__(params, {**defaults, "betas": betas})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if param_group.get("kind") not in PARAMETER_KINDS:  # without kinds, this optimizer would silently act as AdamW
            raise ValueError(f"Each group needs a 'kind' from {PARAMETER_KINDS}: pass grt.parameter_groups(model)")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update_parameter(weight, weight.grad, self.state[weight], group)
        return loss

    @staticmethod
    def _update_parameter(weight: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        is_coupling = group["kind"] == "coupling"
        beta1, beta2 = group["betas"]

        def update_average(name: str, value: Tensor, beta: float) -> Tensor:
            if name not in state:
                state[name] = torch.zeros_like(value)
            return state[name].lerp_(value, 1 - beta)

        state["step"] = step = state.get("step", 0) + 1
        first_moment = update_average("exp_avg", grad, beta1)
        squares = grad.square()
        if is_coupling:
            squares = squares.reshape(-1, weight.shape[-1])
            row_means = update_average("exp_avg_sq_row", squares.mean(1), beta2)
            column_means = update_average("exp_avg_sq_column", squares.mean(0), beta2)
            row_scales = row_means / row_means.mean().clamp_min(torch.finfo(row_means.dtype).tiny)
            denominator = torch.outer(row_scales.sqrt(), column_means.sqrt()).view(weight.shape)
        else:
            denominator = update_average("exp_avg_sq", squares, beta2).sqrt()

        lr = group["lr"] * (group["coupling_lr_mult"] if is_coupling else 1)
        denominator.div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
        update = torch.div(first_moment, denominator, out=denominator).mul_(lr / (1 - beta1**step))
        if group["kind"] == "angles":
            _wrap_angles(weight.sub_(update.clamp_(-group["max_angular_step"], group["max_angular_step"])))
        else:
            weight.mul_(1 - lr * group["weight_decay"]).sub_(update)


def _wrap_angles(angles: Tensor) -> None:
    """Subtract multiples of 2 pi in place. Unlike `remainder`, this does not round angles that are already in range."""
    angles.sub_(angles.add(math.pi).div_(math.tau).floor_(), alpha=math.tau)
    pi = torch.tensor(math.pi, dtype=angles.dtype)
    max_angle = pi.nextafter(pi - 1).item()
    angles.clamp_(-max_angle, max_angle)  # rounding can reach either bound
