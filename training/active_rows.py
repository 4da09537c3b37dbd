"""AdamW for a large table with sparse gradients, of which fine-tuning data uses only a few rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

# Above this fraction of active rows, gathering and scattering them costs more than a dense update.
_MAX_ACTIVE_FRACTION = 0.25


class ActiveRowAdamW(torch.optim.AdamW):
    """Fused AdamW that also accepts sparse gradients, with the same updates and state as for their dense form.

    A row is active once it has had a gradient. Without weight decay, AdamW leaves every other row unchanged, so they
    are skipped. `SparseAdam` differs: it also skips active rows that the current batch does not use.
    """

    def __init__(self, params: ParamsT, lr: float, weight_decay: float) -> None:
        super().__init__(params, lr, weight_decay=weight_decay, fused=True)
        self._active_masks: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None and table.grad.is_sparse:
                    table.grad = self._update_active_rows(table, table.grad.coalesce(), group)
        return super().step(closure)

    def _update_active_rows(self, table: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor | None:
        """Update the table and return None, or return the dense gradient if the base class should update it."""
        state = self.state[table]
        if not state:
            step = torch.zeros((), device=table.device)
            state.update(step=step, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
        if table not in self._active_masks:  # the state may come from a checkpoint
            self._active_masks[table] = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
        used_rows = gradient.indices()[0]
        rows = self._active_masks[table].index_fill_(0, used_rows, True).nonzero()[:, 0]
        if group["weight_decay"] or len(rows) > _MAX_ACTIVE_FRACTION * len(table):
            return gradient.to_dense()

        tensors = table, state["exp_avg"], state["exp_avg_sq"]
        weights, exp_avg, exp_avg_sq = gathered = [tensor.index_select(0, rows) for tensor in tensors]
        row_gradients = torch.zeros_like(weights).index_copy_(0, torch.searchsorted(rows, used_rows), gradient.values())
        beta1, beta2 = group["betas"]
        options = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        adamw(
            [weights],
            [row_gradients],
            [exp_avg],
            [exp_avg_sq],
            [],
            [state["step"]],
            beta1=beta1,
            beta2=beta2,
            **options,
        )
        for tensor, values in zip(tensors, gathered, strict=True):
            tensor.index_copy_(0, rows, values)
        return None
