"""An optimizer for large tables, of which a step reads few rows."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_EMA_DECAY = 0.99  # for each use of a row


class RowRMSprop(torch.optim.Optimizer):
    """RMSprop on sparse gradients. A row's running mean moves only when it is used, so rare tokens learn as fast.

    `partition` [columns, groups] is one-hot. Each group of a row's columns has its own running mean, and its own
    learning-rate multiplier in `lr_scales`.
    """

    def __init__(self, tables: ParamsT, lr: float, partition: Tensor, lr_scales: Tensor) -> None:
        super().__init__(tables, {"lr": lr})
        first_table = self.param_groups[0]["params"][0]
        self.partition = partition.to(first_table)
        self.lr_scales = lr_scales.to(first_table)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for table in group["params"]:
                if table.grad is not None:
                    self._update_rows(table, table.grad.coalesce(), group["lr"])

    def _update_rows(self, table: Tensor, sparse_gradient: Tensor, lr: float) -> None:
        rows = sparse_gradient.indices()[0]
        gradient = sparse_gradient.values()
        if not (state := self.state[table]):
            state["squares"] = table.new_zeros(len(table), self.partition.shape[1])
            state["uses"] = table.new_zeros(len(table), 1)
        if not len(rows):
            return
        squares = gradient.square() @ (self.partition / self.partition.sum(0).clamp_min(1))
        state["squares"][rows] = means = state["squares"][rows].lerp(squares, 1 - _EMA_DECAY)
        state["uses"][rows] = bias_correction = state["uses"][rows] * _EMA_DECAY + (1 - _EMA_DECAY)
        # Add the batch median of the squared gradients to the denominator. Otherwise a row's first update has
        # magnitude `lr`, whatever its gradient.
        rms = (means / bias_correction + squares.median(0).values).sqrt() + 1e-20
        table.index_add_(0, rows, gradient * ((-lr * self.lr_scales / rms) @ self.partition.T))
