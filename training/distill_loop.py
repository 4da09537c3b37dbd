"""The training loop of `grt distill` and of the shipped weights' recipe.

The libraries' trainers do not serve: they take no sparse gradients, and they checkpoint only the model, whose tables
are quantized.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from ..files.atomic import atomic_file
from .checkpointing import MAX_CHECKPOINTS, list_checkpoints, load_latest_checkpoint
from .distill_loss import compute_distillation_losses
from .divergence import check_weights, clip_gradients, explain_divergence
from .reporting import ProgressReporter, Report
from .settings import Settings
from .student_model import StudentModel

CHECKPOINT_SUFFIX = ".pt"
TABLE_BATCH_MULTIPLIER = 3  # a step without the blocks is cheap, so it takes a larger batch
_MEMORY_BANK_SIZE = 600  # texts of past batches fill a smaller batch up to this count
_DECAY_FRACTION = 0.7  # of a stage: over its last steps, the learning rates fall linearly to zero


class DistillationBatch(NamedTuple):
    """Texts in chunks of similar length, each as `TokenStore.get_batch` returns it.

    `order` indexes the concatenated chunks. In that order, the first texts have one target each, and `auxiliary_loss`
    takes the vectors of the others.
    """

    chunks: Sequence[dict[str, Tensor]]
    targets: Tensor
    order: Tensor | None = None
    auxiliary_loss: Callable[[Tensor], Tensor] | None = None


def _gather_rows(rows: Tensor) -> Tensor:
    """Concatenate all processes' rows. Only the local ones carry a gradient, so the gradients must be summed."""
    if not distributed.is_initialized():
        return rows
    shards = [torch.empty_like(rows) for _ in range(distributed.get_world_size())]
    distributed.all_gather(shards, rows.detach().contiguous())
    shards[distributed.get_rank()] = rows
    return torch.cat(shards)


def _sum_gradients(weight: Tensor, gradient: Tensor) -> None:
    if gradient.is_sparse:  # not every backend can reduce these
        shards: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(shards, gradient.coalesce().cpu())
        weight.grad = sum(shards[1:], shards[0]).to(weight.device)
    else:
        distributed.all_reduce(gradient)


class DistillationTrainer:
    """Train for `table_steps` without the blocks, then for `block_steps` with them. Each stage has its own schedule."""

    def __init__(self, student: StudentModel, settings: Settings, table_steps: int, block_steps: int) -> None:
        self.student = student
        self.settings = settings
        self.optimizers = student.create_optimizers(settings)
        self.table_steps = table_steps
        self.total_steps = table_steps + block_steps
        self.global_step = 0
        self.reports: list[Report] = []
        self._memory_bank: list[Tensor] = []
        self._base_rates = [(group["lr"], group["late_share"]) for group in self._get_groups()]

    def _get_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _set_learning_rates(self, use_blocks: bool) -> None:
        first, end = (self.table_steps, self.total_steps) if use_blocks else (0, self.table_steps)
        scale = 1.0
        if self.settings.warmup is not None:
            warmup_scale = (self.global_step - first + 1) / (self.settings.warmup * (end - first) + 1)
            scale = min(warmup_scale, 1.0, (end - self.global_step) / (end - first) / _DECAY_FRACTION)
        for group, (lr, stage2_scale) in zip(self._get_groups(), self._base_rates, strict=True):
            group["lr"] = lr * scale * (stage2_scale if use_blocks else 1.0)

    def _compute_loss(self, batch: DistillationBatch, use_blocks: bool) -> Tensor:
        def to_device(tensor: Tensor) -> Tensor:
            return tensor.to(self.student.model.final_norm.scale.device, non_blocking=tensor.is_pinned())

        inputs = [(to_device(chunk["input_ids"]), to_device(chunk["attention_mask"])) for chunk in batch.chunks]
        vectors = torch.cat([self.student(ids, mask, use_blocks) for ids, mask in inputs])
        lengths = torch.cat([mask.sum(1) for _, mask in inputs])
        if batch.order is not None:
            vectors, lengths = (rows.index_select(0, to_device(batch.order)) for rows in (vectors, lengths))
        count = len(batch.targets)
        gathered = _gather_rows(vectors[:count]), _gather_rows(to_device(batch.targets).float())
        bank = [to_device(rows) for rows in self._memory_bank] or [rows.detach()[:0] for rows in gathered]
        capacity = max(0, _MEMORY_BANK_SIZE - len(gathered[0]))
        self._memory_bank = [torch.cat((new.detach(), old))[:capacity] for new, old in zip(gathered, bank, strict=True)]
        losses = compute_distillation_losses(*gathered, self.student.semantic_dim, (bank[0], bank[1]))
        weights = _gather_rows(lengths[:count].sqrt())  # or the many short texts would outweigh the passages
        loss = (losses * weights).sum() / weights.sum()
        return loss if batch.auxiliary_loss is None else loss + batch.auxiliary_loss(vectors[count:])

    def train_step(self, batch: DistillationBatch) -> Tensor:
        use_blocks = self.global_step >= self.table_steps
        self.student.train()
        loss = self._compute_loss(batch, use_blocks)
        loss.backward()
        gradients = {weight: weight.grad for weight in self.student.parameters() if weight.grad is not None}
        for weight, gradient in gradients.items() if distributed.is_initialized() else ():
            _sum_gradients(weight, gradient)
        clip_gradients(weight for weight, gradient in gradients.items() if not gradient.is_sparse)
        self._set_learning_rates(use_blocks)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.global_step += 1
        return loss.detach()

    def save_checkpoint(self, directory: Path) -> None:
        check_weights(self.student)
        state = {
            "learner": self.student.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "done": self.global_step,
            "reports": self.reports,
            "earlier": self._memory_bank,
        }
        with atomic_file(
            directory / f"checkpoint-{self.global_step}{CHECKPOINT_SUFFIX}", overwrite=True
        ) as temporary_path:
            torch.save(state, temporary_path)
        for path in list_checkpoints(directory, CHECKPOINT_SUFFIX)[MAX_CHECKPOINTS:]:
            path.unlink()

    def load_checkpoint(self, directory: Path) -> None:
        """Resume from the newest readable checkpoint, if there is one."""
        if checkpoint := load_latest_checkpoint(directory, partial(torch.load, map_location="cpu"), CHECKPOINT_SUFFIX):
            _, state = checkpoint
            self.student.load_state_dict(state["learner"])
            for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer_state)
            self.global_step = state["done"]
            self.reports = state["reports"]
            self._memory_bank = state["earlier"]


def run_training(
    trainer: DistillationTrainer,
    iter_batches: Callable[[int], Iterator[DistillationBatch]],
    checkpoint_directory: Path,
    validate: Callable[[], Report],
    log: Callable[[str], None] = print,
) -> list[Report]:
    """Train to the last step, from a checkpoint if there is one. `iter_batches(n)` starts after step n."""
    is_main = not distributed.is_initialized() or distributed.get_rank() == 0
    interval = trainer.settings.get_checkpoint_interval(trainer.total_steps)
    reporter = ProgressReporter("distill", trainer.total_steps, validate, log)
    trainer.load_checkpoint(checkpoint_directory)
    if is_main:
        trainer.reports += reporter.report_start(trainer.global_step)
    batches = iter_batches(trainer.global_step)
    losses = []
    progress = {"initial": trainer.global_step, "total": trainer.total_steps, "unit": "step", "leave": False}

    def find_checkpoint() -> Path | None:
        return next(iter(list_checkpoints(checkpoint_directory, CHECKPOINT_SUFFIX)), None)

    with explain_divergence(lambda: trainer.global_step, find_checkpoint):
        for _ in tqdm(range(trainer.global_step, trainer.total_steps), disable=None if is_main else True, **progress):
            losses.append(trainer.train_step(next(batches)))
            if (step := trainer.global_step) % interval == 0 or step in (trainer.table_steps, trainer.total_steps):
                if is_main:
                    trainer.reports.append(reporter.report_step(step, torch.stack(losses).mean().item()))
                    trainer.save_checkpoint(checkpoint_directory)
                losses.clear()
    return trainer.reports
