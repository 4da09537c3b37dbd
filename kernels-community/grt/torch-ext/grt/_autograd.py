"""Register fake tensors for tracing, and gradients. A backward op recomputes from the saved forward inputs."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops


def _make_empty_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _make_empty_grad(weight: Tensor | list[Tensor]) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.new_empty(weight.shape, dtype=torch.float32)
    return weight[0].new_empty((len(weight), *weight[0].shape), dtype=torch.float32)


class _CallSignature:
    """The structure of an op's arguments: tensors, then equally long lists of tensors, then settings."""

    def __init__(self, name: str, arguments: Sequence[Any]) -> None:
        self.name = name
        self.tensor_count = sum(isinstance(x, Tensor) for x in arguments)
        self.list_count = sum(isinstance(x, list) for x in arguments)
        self.settings = arguments[self.tensor_count + self.list_count :]

    def flatten_arguments(self, arguments: Sequence[Any]) -> list[Tensor]:
        rows = zip(*arguments[self.tensor_count : self.tensor_count + self.list_count], strict=True)
        return [*arguments[: self.tensor_count], *chain.from_iterable(rows)]

    def nest_arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        lists = (list(tensors[self.tensor_count + i :: self.list_count]) for i in range(self.list_count))
        return [*tensors[: self.tensor_count], *lists, *self.settings]

    def compute_gradients(self, grad: Tensor, tensors: Sequence[Tensor]) -> list[Any]:
        """Run the backward op, and return one gradient or None for each argument."""
        arguments = self.nest_arguments(tensors)
        results = getattr(ops, f"{self.name}_backward")(grad, *arguments)
        results = [results] if isinstance(results, Tensor) else results
        grads = [list(g.unbind()) if isinstance(x, list) else g for g, x in zip(results, arguments, strict=False)]
        return grads + [None] * (len(arguments) - len(grads))


class _EagerFunction(torch.autograd.Function):
    """The same gradient without `torch.library`'s wrappers, whose overhead exceeds the time of a small op."""

    @staticmethod
    def forward(ctx: Any, call: _CallSignature, *tensors: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*tensors)
        return getattr(ops, call.name)(*call.nest_arguments(tensors))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return None, *ctx.call.flatten_arguments(ctx.call.compute_gradients(grad, ctx.saved_tensors))


def run_op(name: str, *arguments: Any) -> Tensor:
    """Run the op `name` with autograd support."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return getattr(ops, name)(*arguments)
    call = _CallSignature(name, arguments)
    return _EagerFunction.apply(call, *call.flatten_arguments(arguments))


def _register_op(name: str, fake: Callable[..., Tensor], fake_backward: Callable[..., Any]) -> None:
    def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.call = _CallSignature(name, inputs)
        ctx.save_for_backward(*ctx.call.flatten_arguments(inputs))

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return tuple(ctx.call.compute_gradients(grad, ctx.saved_tensors))

    def reject_second_derivative(ctx: Any, *grads: Tensor) -> None:
        raise NotImplementedError(f"The fused {name} has no second derivative. Set GRT_KERNELS=off to get one.")

    forward_name, backward_name = add_op_namespace_prefix(name), add_op_namespace_prefix(f"{name}_backward")
    torch.library.register_fake(forward_name, fake)
    torch.library.register_fake(backward_name, lambda grad, *inputs: fake_backward(*inputs))
    torch.library.register_autograd(forward_name, backward, setup_context=save_inputs)
    torch.library.register_autograd(backward_name, reject_second_derivative)


_register_op(
    "polar_embedding",
    lambda phases, *_: phases.new_empty(phases.shape[0], 2 * phases.shape[1]),
    lambda phases, log_magnitudes, log_freqs, _: (
        _make_empty_like(phases),
        _make_empty_like(log_magnitudes),
        _make_empty_grad(log_freqs),
    ),
)
_register_op(
    "pearl_norm", lambda x, _: _make_empty_like(x), lambda x, scale: (_make_empty_like(x), _make_empty_grad(scale))
)
_FAKE_CASCADE = (
    lambda x, angles, *_: x.new_empty(len(angles), *x.shape),
    lambda x, angles, scales, couplings, _: (_make_empty_like(x), *map(_make_empty_grad, (angles, scales, couplings))),
)
_register_op("coupled_cascade", *_FAKE_CASCADE)
_register_op(
    "feed_forward",
    lambda x, *_: _make_empty_like(x),
    lambda x, *weights: (_make_empty_like(x), *map(_make_empty_grad, weights)),
)
_register_op(
    "circular_pool",
    lambda hidden, _: hidden.new_empty(hidden.shape[0], hidden.shape[2]),
    lambda hidden, _: _make_empty_like(hidden),
)
if hasattr(ops, "packed_attention"):
    _register_op("coupled_cascade_bfloat16", *_FAKE_CASCADE)
    _register_op(
        "packed_attention", lambda qkv, *_: qkv.new_empty(qkv.shape[1:]), lambda qkv, *_: _make_empty_like(qkv)
    )
    torch.library.register_fake(add_op_namespace_prefix("block"), lambda x, *_: _make_empty_like(x))
