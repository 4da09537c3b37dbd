"""Gradient clipping, and the checks that stop every training loop at a non-finite value."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

MAX_GRADIENT_NORM = 1.0


def check_loss(loss: Tensor) -> None:
    if not loss.isfinite():
        raise FloatingPointError(f"The loss is {loss.item()}")


@torch.no_grad()
def clip_gradients(parameters: Iterable[Tensor]) -> None:
    """Clip the joint norm of the dense and sparse gradients. Raise `FloatingPointError` if it is not finite."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            gradients.append(parameter.grad.values())
        elif parameter.grad is not None:
            gradients.append(parameter.grad)
    norm = nn.utils.get_total_norm(gradients).item()
    if not norm < torch.inf:
        raise FloatingPointError("The gradient is not finite")
    if norm > MAX_GRADIENT_NORM:
        for gradient in gradients:
            gradient.mul_(MAX_GRADIENT_NORM / norm)


def check_weights(model: nn.Module) -> None:
    """Call this before saving a checkpoint: a non-finite weight that no batch reads does not affect the loss."""
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise FloatingPointError("The weights are not finite")


@contextmanager
def explain_divergence(get_step: Callable[[], int], find_checkpoint: Callable[[], Path | None]) -> Iterator[None]:
    """Add the step and the last good checkpoint to a `FloatingPointError` from the training loop."""
    try:
        yield
    except FloatingPointError as error:
        checkpoint = find_checkpoint()
        recovery = f"The last good checkpoint is {checkpoint}" if checkpoint else "No checkpoint had been saved yet"
        raise FloatingPointError(
            f"{error} after step {get_step()}, so training stopped: try a lower learning rate. {recovery}"
        ) from None
