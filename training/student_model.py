"""A student during distillation: its trainable tables, its two stages, and the learning rate of each parameter."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..extensions_grt import pool_states
from ..formulas import pearl_norm
from ..modeling_grt import GRTModel
from ..ops_kernel import dispatch_op
from ..ops_torch import TokenLayout
from .grouping import group_parameters
from .pair_adam import PairAdam
from .row_optimizer import RowRMSprop
from .settings import Settings
from .student_embedding import TrainableEmbedding
from .student_init import LOG_WEIGHT_SCALE, compute_weighted_means, get_weight_pair_mask
from .student_pairs import TrainableBigramOffsets

# Learning-rate multipliers. The first key that is a substring of a parameter's name applies.
_LR_MULTIPLIERS = {"coupling": 3.0, "log_weights": 1.0, "head.": 0.12, "_turns.": 0.1}
# Learning-rate multiplier for non-block parameters in stage 2. Stage 1 has already trained them.
STAGE2_LR_SCALE = 0.3
_SPARSE_TABLES = ("phase_angles", "pair_turns.angles", "embedding.vectors")
_KIND_ORDER = ("angles", "other", "coupling")


class StudentModel(nn.Module):
    """Wrap a `GRTModel` for training.

    With `is_new`, the quantized tables (pair rows and token radii) train as floats until `quantize` is called.
    Otherwise they are frozen.
    """

    def __init__(self, model: GRTModel, is_new: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.semantic_dim = model.config.hidden_size - model.config.exact_word_size
        model.embedding.sparse = True
        if is_new and model.config.token_radii:
            model.add_module("embedding", TrainableEmbedding(model.embedding, model.config))
        if model.pair_turns is not None:
            model.pair_turns.requires_grad_(False)
            if is_new:
                model.add_module("pair_turns", TrainableBigramOffsets(model.pair_turns))

    def quantize(self) -> None:
        """End training: give the model back its own table modules."""
        for name, table in list(self.model.named_children()):
            if isinstance(table, TrainableEmbedding | TrainableBigramOffsets):
                self.model.add_module(name, table.quantize())
        self.model.embedding.sparse = False

    def forward(self, ids: Tensor, mask: Tensor, use_blocks: bool = True) -> Tensor:
        """Return unit vectors. Without `use_blocks`, compute the weighted mean that a new student's blocks compute."""
        model = self.model
        model.embedding.log_magnitude.requires_grad_(use_blocks)  # the norm below cancels it
        if use_blocks:
            with torch.autocast("cuda", torch.bfloat16, enabled=ids.is_cuda):  # for flash attention
                return pool_states(model(ids, mask, output_pooled=False).last_hidden_state, mask, ids, model.head)
        layout = TokenLayout(mask, mask.shape[1], causal=False)
        x = model.compute_block_input(ids, None, torch.zeros_like(ids[:1]), layout)
        x = dispatch_op(pearl_norm, x, x.new_ones(x.shape[1]))
        pooled = F.normalize(compute_weighted_means(x, mask.sum(1), model.config) * model.final_norm.scale)
        return pooled if model.head is None else model.head(pooled, ids, mask)

    def _group_dense_parameters(self, settings: Settings) -> list[dict[str, Any]]:
        def get_options(name: str) -> dict[str, Any] | None:
            if name.endswith(_SPARSE_TABLES):
                return None
            multiplier = next((value for key, value in _LR_MULTIPLIERS.items() if key in name), 1.0)
            if settings.optimizer == "pairadam" and name.endswith("coupling"):
                multiplier = 1.0  # PairAdam applies its own
            return {
                "lr": multiplier * settings.learning_rate,
                "late_share": 1.0 if ".blocks." in name else STAGE2_LR_SCALE,
            }

        # Stored optimizer state has its groups in this order.
        return sorted(group_parameters(self, get_options), key=lambda group: _KIND_ORDER.index(group["kind"]))

    def create_optimizers(self, settings: Settings) -> list[torch.optim.Optimizer]:
        """Each parameter group has its learning-rate multiplier for stage 2 under the key `late_share`."""
        groups = self._group_dense_parameters(settings)
        optimizers: list[torch.optim.Optimizer] = [
            PairAdam(groups, weight_decay=settings.weight_decay)
            if settings.optimizer == "pairadam"
            else torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=settings.weight_decay, fused=True)
        ]
        tables = [weight for name, weight in self.named_parameters() if name.endswith(_SPARSE_TABLES)]
        is_weight = get_weight_pair_mask(self.model.config)
        for width in sorted({table.shape[1] for table in tables}):  # one column a pair, or two
            partition = F.one_hot(is_weight.repeat_interleave(width // len(is_weight)).long(), 2).float()
            group = {"params": [table for table in tables if table.shape[1] == width], "late_share": STAGE2_LR_SCALE}
            # A token's log weight moves LOG_WEIGHT_SCALE times as far as the angle that encodes it.
            lr_scales = torch.tensor([1, 1 / LOG_WEIGHT_SCALE])
            optimizers.append(RowRMSprop([group], settings.table_learning_rate, partition, lr_scales))
        return optimizers
