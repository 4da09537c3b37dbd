"""GRT's blocks as ONNX operators, arranged for onnxruntime's CPU kernels. formulas.py has the reference mathematics.

A trace of ops_torch.py spends its time on shape operators, and on broadcasts along a short innermost axis. Here every
shape is a constant, and every permutation, fixed rotation and gain is a matrix product.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..configuration_grt import GRTConfig
from ..formulas import compute_gate
from ..ops_torch import SINE_COEFFICIENTS, build_pair_matrices, factorize_cascades
from ..shared_grt import compute_strides


class BlockBuilder:
    """Appends the operators of a GRT's blocks to `tape`. Activations are [N, D]: one row per unmasked token."""

    def __init__(self, tape: ir.tape.Tape, config: GRTConfig) -> None:
        self.tape = tape
        self.config = config

    def _to_value(self, operand: Any) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand, np.float32 if isinstance(operand, float) else None)
        return self.tape.op("Constant", [], {"value": ir.tensor(array.copy(order="C"))})

    def emit(self, op_type: str, *operands: Any, **attributes: Any) -> ir.Value:
        """Append one operator. Operands that are not graph values become constants."""
        return self.tape.op(op_type, [self._to_value(operand) for operand in operands], attributes)

    def emit_split(self, x: ir.Value, count: int, axis: int) -> Sequence[ir.Value]:
        return self.tape.op_multi_out("Split", [x], {"axis": axis, "num_outputs": count}, num_outputs=count)

    def emit_attention_bias(self, text_indices: ir.Value) -> ir.Value:
        """Return [N, N]: 0 where a query attends to a key, and -inf elsewhere. `text_indices` is each token's text."""
        emit = self.emit
        is_attended = emit("Equal", emit("Unsqueeze", text_indices, [1]), text_indices)
        if self.config.is_causal:
            is_attended = emit("Trilu", is_attended, upper=0)
        return emit("Where", is_attended, 0.0, -math.inf)

    def emit_block(self, x: ir.Value, attention_bias: ir.Value, weights: Mapping[str, Tensor]) -> ir.Value:
        """Apply the block whose state dict is `weights`. A norm, gate or mixer with no weights is skipped."""
        emit = self.emit

        def normalize(name: str, x: ir.Value) -> ir.Value:
            if (scale := weights.get(f"{name}.scale")) is None:
                return x
            # The mean over pairs is twice the mean over coordinates.
            return emit("RMSNormalization", x, scale * math.sqrt(0.5), epsilon=0.5e-8)

        def add_residual(x: ir.Value, gate_name: str, branch: ir.Value) -> ir.Value:
            if gate_name in weights:
                branch = emit("Mul", branch, compute_gate(weights[gate_name], self.config.gate_mode))
            return emit("Add", x, branch)

        attended = self._emit_attention(normalize("norm1", x), attention_bias, weights)
        x = add_residual(x, "res_gate_attn", normalize("post_norm_attn", attended))
        if "mixer.angles" in weights:
            x = add_residual(x, "res_gate_mixer", self._emit_mixer(normalize("norm_mixer", x), weights))
        branch = self._emit_feed_forward(normalize("norm_ffn", x), weights)
        x = add_residual(x, "res_gate_ffn", normalize("post_norm_ffn", branch))
        return normalize("res_norm_block", x)

    def _emit_grouping(self, x: ir.Value, width: int) -> ir.Value:
        """Convert [N, D] to [D / width, N, width]."""
        grouped = self.emit("Reshape", x, [-1, self.config.hidden_size // width, width])
        return self.emit("Transpose", grouped, perm=[1, 0, 2])

    def _emit_ungrouping(self, state: ir.Value) -> ir.Value:
        return self.emit("Reshape", self.emit("Transpose", state, perm=[1, 0, 2]), [-1, self.config.hidden_size])

    def _emit_attention(self, x: ir.Value, bias: ir.Value, weights: Mapping[str, Tensor]) -> ir.Value:
        emit = self.emit
        head_size = self.config.head_size
        strides = compute_strides(head_size, self.config.n_qkv_rotations)

        def project(state: ir.Value, names: str) -> ir.Value:
            angles, scales, couplings = (
                torch.stack([weights[f"attention.{name}_{kind}"] for name in names], 1)
                for kind in ("angles", "scales", "coupling")
            )
            return self._emit_cascades(state, angles, scales, couplings, strides, is_mixer=False)

        q, k, v = self.emit_split(project(self._emit_grouping(x, head_size), "qkv"), 3, axis=0)
        scores = emit("Mul", emit("MatMul", q, emit("Transpose", k, perm=[0, 2, 1])), head_size**-0.5)
        attended = emit("MatMul", emit("Softmax", emit("Add", scores, bias)), v)
        return self._emit_ungrouping(project(attended, "o"))

    def _emit_mixer(self, x: ir.Value, weights: Mapping[str, Tensor]) -> ir.Value:
        hidden_size = self.config.hidden_size
        group_size = self.config.mixer_group_size
        for stage, stride in enumerate(compute_strides(hidden_size, self.config.n_mixer_rotations)):
            # If stride > group_size, a group's coordinates are not contiguous: permute them around the stage.
            order = None
            if stride > group_size:
                order = (
                    torch.arange(hidden_size).view(-1, 2, stride // group_size, group_size).transpose(1, 2).flatten()
                )
                x = self.emit("Gather", x, order, axis=1)
            angles, scales, couplings = (
                weights[f"mixer.{kind}"][stage].unflatten(0, (1, 1, hidden_size // 2 // group_size, -1))
                for kind in ("angles", "scales", "coupling")
            )
            state = self._emit_grouping(x, 2 * group_size)
            strides = [min(stride, group_size)]
            x = self._emit_ungrouping(
                self._emit_cascades(state, angles, scales, couplings.squeeze(3), strides, is_mixer=True)
            )
            if order is not None:
                x = self.emit("Gather", x, order.argsort(), axis=1)
        return x

    def _emit_cascades(
        self, state: ir.Value, angles: Tensor, scales: Tensor, couplings: Tensor, strides: list[int], is_mixer: bool
    ) -> ir.Value:
        """Apply P coupled cascades to [G, N, 2g], and return [P * G, N, 2g]. The weights are [stages, P, G, ...]."""
        emit = self.emit
        _, cascade_count, group_count, group_size = angles.shape
        coordinates = torch.arange(2 * group_size)
        # A stage takes its coordinates as [a | b]. The last order is the natural one.
        orders = [*(coordinates.view(-1, 2, stride).transpose(0, 1).flatten() for stride in strides), coordinates]
        # The fixed rotations undo the scaling by `_emit_scaled_cos_sin`.
        matrices = build_pair_matrices(angles, scales).flatten(2, 3) * abs(SINE_COEFFICIENTS[0])
        state = emit("MatMul", state, torch.eye(2 * group_size)[:, orders[0]])
        for stage in range(len(strides)):
            # The couplings are negated, because the polynomial's leading coefficient is negative.
            if stage == 0 and cascade_count > 1:  # the cascades have the same input, and so the same features
                offsets = self._emit_angle_offsets(state, -couplings[stage], is_mixer)
                offsets = emit("Reshape", offsets, [cascade_count * group_count, -1, group_size])
                state = emit("Concat", *[state] * cascade_count, axis=0)
            else:
                offsets = self._emit_angle_offsets(state, -couplings[stage].flatten(0, 1), is_mixer)
            state = emit("RotaryEmbedding", state, *self._emit_scaled_cos_sin(offsets), num_heads=1)
            permutation = orders[stage].argsort()[orders[stage + 1]]
            state = emit("MatMul", state, self._emit_fixed_rotations(matrices[:, stage], permutation))
        return state

    def _emit_angle_offsets(self, state: ir.Value, couplings: Tensor, is_mixer: bool) -> ir.Value:
        """Return tanh((f / (|f| + eps)) @ couplings) for the features f = [a^2 + b^2 | a | b | cross] of [a | b]."""
        emit = self.emit
        group_size = couplings.shape[-1]
        identity = torch.eye(group_size)
        to_next_pair = torch.block_diag(*[identity.roll(-1, 1)] * 2)
        # The cross feature is a a' - b b' in the mixer, and a b' - b a' in a projection.
        next_pairs = emit("MatMul", state, to_next_pair if is_mixer else to_next_pair.roll(group_size, 1))
        square = emit("MatMul", emit("Mul", state, state), torch.cat((identity, identity)))
        cross = emit("MatMul", emit("Mul", state, next_pairs), torch.cat((identity, -identity)))
        terms = emit("Add", emit("Add", emit("Mul", square, square), emit("Mul", cross, cross)), square)
        # A product with ones is a sum that needs no broadcast afterwards.
        norm = emit("Sqrt", emit("MatMul", terms, torch.ones(group_size, group_size)))
        products = emit("MatMul", emit("Concat", square, state, cross, axis=2), couplings)
        return emit("Tanh", emit("Div", products, emit("Add", norm, 1e-2 if is_mixer else 1e-6)))

    def _emit_scaled_cos_sin(self, angles: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return cos(angles) / |c| and sin(angles) / c, for the leading coefficient c. `Sin` and `Cos` are slower."""
        emit = self.emit
        leading, *others = SINE_COEFFICIENTS
        square = emit("Mul", angles, angles)
        sin = square
        for coefficient, factor in zip(others, (square, square, angles), strict=True):
            sin = emit("Mul", emit("Add", sin, coefficient / leading), factor)
        return emit("Sqrt", emit("Sub", leading**-2, emit("Mul", sin, sin))), sin

    def _emit_fixed_rotations(self, matrices: Tensor, permutation: Tensor) -> ir.Value:
        """Expand pair matrices [4, G, g] to [G, 2g, 2g], with permuted columns.

        The file stores only the nonzero entries. A runtime folds the `Gather` when it loads the model.
        """
        group_size = matrices.shape[2]
        entries = torch.cat((matrices.new_zeros(matrices.shape[1], 1), *matrices), 1)
        aa, ab, ba, bb = torch.arange(1, 4 * group_size + 1, dtype=torch.int32).view(4, -1).diag_embed()
        indices = torch.cat((torch.cat((aa, ba), 1), torch.cat((ab, bb), 1)))
        return self.emit("Gather", entries, indices[:, permutation], axis=1)

    def _emit_feed_forward(self, x: ir.Value, weights: Mapping[str, Tensor]) -> ir.Value:
        emit = self.emit
        hidden_size = self.config.hidden_size
        strides = compute_strides(self.config.intermediate_size, self.config.ffn_n_rotations)
        active_size = hidden_size + -hidden_size % (2 * max(strides))  # the other coordinates stay zero
        angles, scales = (
            torch.stack((weights[f"ffn.expand_{kind}"], weights[f"ffn.contract_{kind}"]), 1)
            for kind in ("angles", "scales")
        )
        matrices = build_pair_matrices(angles[..., : active_size // 2], scales[..., :active_size])
        factors = factorize_cascades(matrices, strides)

        x = emit("Pad", x, [0, 0, 0, active_size - hidden_size])
        for factor in factors:
            x = self._emit_factor(x, factor[0])
        x = self._emit_radial_gelu(x)
        for factor in factors:
            x = self._emit_factor(x, factor[1])
        return emit("Slice", emit("Reshape", x, [-1, active_size]), [0], [hidden_size], [1])

    def _emit_factor(self, x: ir.Value, factor: Tensor) -> ir.Value:
        """Multiply each token by `factor`, [blocks, sets, size, size]. The result still needs a `Reshape`."""
        emit = self.emit
        block_count, set_count, set_size, _ = factor.shape
        # onnxruntime transposes three axes much faster than four.
        if set_count == 1:
            shape, axes, matrices = [-1, block_count, set_size], [1, 0, 2], factor[:, 0]
        elif block_count == 1:
            shape, axes, matrices = [-1, set_size, set_count], [2, 0, 1], factor[0]
        else:
            shape, axes, matrices = [-1, block_count, set_size, set_count], [1, 3, 0, 2], factor
        product = emit("MatMul", emit("Transpose", emit("Reshape", x, shape), perm=axes), matrices.mT)
        return emit("Transpose", product, perm=np.argsort(axes).tolist())

    def _emit_radial_gelu(self, x: ir.Value) -> ir.Value:
        emit = self.emit
        pairs = emit("Transpose", emit("Reshape", x, [-1, 2]))
        radius = emit("Sqrt", emit("Add", *self.emit_split(emit("Mul", pairs, pairs), 2, axis=0)))
        return emit("Transpose", emit("Mul", pairs, emit("Div", emit("Gelu", radius), emit("Add", radius, 1e-8))))
