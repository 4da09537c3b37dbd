"""The layers of a GRT block. Parameter names are those of the published checkpoints.

Each layer takes one row for each unmasked token, [N, D]. formulas.py has the reference implementations.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import Cache
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_grt import GRTConfig
from .formulas import compute_gate, pearl_norm
from .ops_kernel import dispatch_op, has_kernel, try_kernel_op
from .ops_torch import TokenLayout, coupled_cascade, feed_forward
from .shared_grt import GATE_BOUNDS


def create_parameter(*shape: int) -> nn.Parameter:
    """Allocate an uninitialized parameter. The `reset` method of its layer initializes it."""
    return nn.Parameter(torch.empty(shape))


def invert_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))


def _reset_cascades(layer: nn.Module, config: GRTConfig) -> None:
    for name, weight in layer.named_parameters():
        if name.endswith("angles"):
            init.normal_(weight, std=config.angle_init_scale)
        elif name.endswith("scales"):
            init.normal_(weight, mean=invert_softplus(1), std=0.01)
        else:
            coupling = torch.randn_like(weight)
            if config.coupling_init_mode == "diagonal":
                coupling.diagonal(dim1=-2, dim2=-1).add_(10)
            init.copy_(weight, coupling * config.coupling_init_scale)


class PearlNorm(nn.Module):
    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        self.scale = create_parameter(config.hidden_size)

    def reset(self, config: GRTConfig) -> None:
        init.ones_(self.scale)

    def forward(self, x: Tensor) -> Tensor:
        return dispatch_op(pearl_norm, x, self.scale)


class Attention(nn.Module):
    """Self-attention whose q, k, v and o projections are coupled cascades within each head."""

    reset = _reset_cascades

    def __init__(self, config: GRTConfig, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.head_count = config.num_attention_heads
        self.dropout = config.attention_dropout
        shape = config.n_qkv_rotations, self.head_count
        head_size = config.head_size
        for name in "qkvo":
            self.register_parameter(f"{name}_angles", create_parameter(*shape, head_size // 2))
            self.register_parameter(f"{name}_scales", create_parameter(*shape, head_size))
            self.register_parameter(f"{name}_coupling", create_parameter(*shape, 2 * head_size, head_size // 2))

    @property
    def active_dropout(self) -> float:
        return self.dropout if self.training else 0.0

    def _project(self, x: Tensor, names: str) -> Tensor:
        weights = ([getattr(self, f"{name}_{kind}") for name in names] for kind in ("angles", "scales", "coupling"))
        return dispatch_op(coupled_cascade, x, *weights, False)

    def forward(
        self, x: Tensor, layout: TokenLayout, cache: Cache | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        qkv = self._project(x, "qkv")
        dropout = self.active_dropout
        context = weights = None
        if not (layout.is_static or dropout or output_attentions) and cache is None:
            context = try_kernel_op("packed_attention", qkv, layout.offsets, self.head_count, layout.causal)
            if context is None:
                context = layout.try_packed_attention(qkv, self.head_count)
        if context is None:
            q, k, v = (layout.unpack(rows).unflatten(2, (self.head_count, -1)).transpose(1, 2) for rows in qkv)
            if cache is not None:
                k, v = cache.update(k, v, self.layer_index)
            padded, weights = layout.compute_attention(q, k, v, dropout, output_attentions)
            context = layout.pack(padded.transpose(1, 2).flatten(2))
        return self._project(context, "o").squeeze(0), weights


class Mixer(nn.Module):
    """A coupled cascade across the heads."""

    reset = _reset_cascades

    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        stage_count = config.n_mixer_rotations
        pair_count = config.hidden_size // 2
        group_size = config.mixer_group_size
        self.angles = create_parameter(stage_count, pair_count)
        self.scales = create_parameter(stage_count, 2 * pair_count)
        self.coupling = create_parameter(stage_count, pair_count // group_size, 4 * group_size, group_size)

    def forward(self, x: Tensor) -> Tensor:
        return dispatch_op(coupled_cascade, x, [self.angles], [self.scales], [self.coupling], True).squeeze(0)


class FeedForward(nn.Module):
    reset = _reset_cascades

    def __init__(self, config: GRTConfig) -> None:
        super().__init__()
        stage_count = config.ffn_n_rotations
        width = config.intermediate_size
        self.expand_angles = create_parameter(stage_count, width // 2)
        self.expand_scales = create_parameter(stage_count, width)
        self.contract_angles = create_parameter(stage_count, width // 2)
        self.contract_scales = create_parameter(stage_count, width)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.expand_angles, self.expand_scales, self.contract_angles, self.contract_scales
        return dispatch_op(feed_forward, x, *weights)


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether a hook or a replaced `forward` observes the module. torch has no public query for hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)


_FUSED_LAYER_TYPES = (PearlNorm, Attention, PearlNorm, Mixer, PearlNorm, FeedForward)


class Block(GradientCheckpointingLayer):
    def __init__(self, config: GRTConfig, layer_index: int) -> None:
        super().__init__()
        self.gate_mode = config.gate_mode
        for name in ("res_gate_attn", "res_gate_mixer", "res_gate_ffn"):
            self.register_parameter(name, None if self.gate_mode == "none" else create_parameter())
        self.norm1 = PearlNorm(config)
        self.attention = Attention(config, layer_index)
        self.post_norm_attn = PearlNorm(config) if config.peri_ln else None
        self.norm_mixer = PearlNorm(config) if config.n_mixer_rotations else None
        self.mixer = Mixer(config) if config.n_mixer_rotations else None
        self.norm_ffn = PearlNorm(config)
        self.ffn = FeedForward(config)
        self.post_norm_ffn = PearlNorm(config) if config.peri_ln else None
        self.res_norm_block = PearlNorm(config) if config.residual_norm_mode == "pearlnorm" else None

    def reset(self, config: GRTConfig) -> None:
        value = config.num_hidden_layers**-0.5 if self.gate_mode == "bounded_depth" else 1.0
        if self.gate_mode in GATE_BOUNDS:
            center, half_range = GATE_BOUNDS[self.gate_mode]
            value = math.atanh(max(-0.9999, min(0.9999, (value - center) / half_range)))
        for raw_gate in self.parameters(recurse=False):
            init.constant_(raw_gate, value)

    def _add_residual(
        self, x: Tensor, branch: Tensor, raw_gate: Tensor | None, post_norm: PearlNorm | None = None
    ) -> Tensor:
        if post_norm is not None:
            branch = post_norm(branch)
        if raw_gate is None:
            return x + branch
        gate = compute_gate(raw_gate, self.gate_mode)
        # addcmul is faster in the forward pass, but slower in forward and backward together.
        return x + gate * branch if torch.is_grad_enabled() or is_compiling() else torch.addcmul(x, branch, gate)

    def _try_fused_block(self, x: Tensor, layout: TokenLayout) -> Tensor | None:
        """Run the kernel's `block` op. Return None if a layer is added, missing, replaced, hooked or has dropout."""
        layers: list[Any] = list(self.children())
        if tuple(map(type, layers)) != _FUSED_LAYER_TYPES or any(map(has_forward_hooks, layers)):
            return None
        attention, mixer, ffn = layers[1::2]
        if attention.active_dropout or self.gate_mode == "none":
            return None
        cascades = [(attention, f"{name}_") for name in "qkvo"] + [(mixer, ""), (ffn, "expand_"), (ffn, "contract_")]
        angles = [getattr(layer, f"{prefix}angles") for layer, prefix in cascades]
        scales = [getattr(layer, f"{prefix}scales") for layer, prefix in cascades]
        couplings = [getattr(layer, f"{prefix}coupling") for layer, prefix in cascades[:5]]
        norms = [norm.scale for norm in layers[::2]]
        raw_gates = self.res_gate_attn, self.res_gate_mixer, self.res_gate_ffn
        gates = [compute_gate(raw_gate, self.gate_mode) for raw_gate in raw_gates]
        return try_kernel_op("block", x, layout.offsets, norms, gates, angles, scales, couplings, layout.causal)

    def forward(
        self, x: Tensor, layout: TokenLayout, cache: Cache | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        is_inference = cache is None and not (torch.is_grad_enabled() or layout.is_static or output_attentions)
        if is_inference and x.is_cpu and has_kernel("cpu") and (result := self._try_fused_block(x, layout)) is not None:
            return result, None
        attended, weights = self.attention(self.norm1(x), layout, cache, output_attentions)
        x = self._add_residual(x, attended, self.res_gate_attn, self.post_norm_attn)
        if self.mixer is not None and self.norm_mixer is not None:
            x = self._add_residual(x, self.mixer(self.norm_mixer(x)), self.res_gate_mixer)
        x = self._add_residual(x, self.ffn(self.norm_ffn(x)), self.res_gate_ffn, self.post_norm_ffn)
        return (x if self.res_norm_block is None else self.res_norm_block(x)), weights
