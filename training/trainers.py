"""One training stage on the Hugging Face trainers, with a fixed batch order, divergence checks and reports."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState, TrainingArguments

from ..checkpoints.loading import GRTEncoder, load_grt
from .active_rows import ActiveRowAdamW
from .batches import EpochOffsetBatchSampler
from .checkpointing import MAX_CHECKPOINTS, load_latest_checkpoint
from .divergence import check_loss, check_weights, clip_gradients, explain_divergence
from .pair_adam import PairAdam, parameter_groups
from .reporting import ProgressReporter, Report
from .runs import TrainingRun
from .settings import HEAD_LR_SCALE, Settings


@dataclass(kw_only=True)
class Stage:
    name: str
    settings: Settings
    example_count: int
    collate: Callable[[np.ndarray, int], dict[str, Any]]  # maps example indices and the epoch to the trainer's inputs
    validate: Callable[[], Report]
    loss: nn.Module | None = None  # a sentence-transformers loss, or None if the model computes its own
    head_lr_scale: float = HEAD_LR_SCALE


class _StageCallback(TrainerCallback):
    """Checks and clips gradients, updates the progress bar, and stores a report in each checkpoint's log history."""

    def __init__(self, stage: Stage, run: TrainingRun) -> None:
        self._stage = stage
        self._run = run
        self.progress_bar: Any = None

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._reporter = ProgressReporter(self._stage.name, state.max_steps, self._stage.validate, self._run.log)
        if self._run.is_main:
            state.log_history += [{"report": report} for report in self._reporter.report_start(state.global_step)]
        self.progress_bar = tqdm(
            total=state.max_steps, initial=state.global_step, unit="step", leave=False, disable=self._run.hide_bars
        )

    def on_pre_optimizer_step(self, args: Any, state: TrainerState, control: Any, model: nn.Module, **_: Any) -> None:
        clip_gradients(model.parameters())

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self.progress_bar.update()
        control.should_log |= control.should_save

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Report, model: nn.Module, **_: Any) -> None:
        if "loss" in logs:  # the trainer logs before it saves, so no checkpoint has non-finite weights
            check_weights(model)
            if self._run.is_main:
                state.log_history.append({"report": self._reporter.report_step(state.global_step, logs["loss"])})


class _StageTrainer(Trainer):
    train_loader: DataLoader

    def get_train_dataloader(self) -> DataLoader:
        return self.train_loader  # already sharded for this process

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        check_loss(loss)
        return loss

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> None:
        """Skip the norm that the trainer only logs: it rejects sparse gradients, and no option disables it."""


class _EncoderTrainer(_StageTrainer, SentenceTransformerTrainer):
    # The default model card quotes training rows, which may be private. cards.py writes the card instead.
    def add_model_card_callback(self, *_: Any) -> None:
        pass

    def save_model(self, output_dir: str, **_: Any) -> None:
        if self.args.should_save:
            self.model.save(output_dir, create_model_card=False)


class _Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)  # one process per GPU, never nn.DataParallel


class _EncoderArguments(_Arguments, SentenceTransformerTrainingArguments):
    pass


def load_for_training(name: str | Path | None, run: TrainingRun) -> GRTEncoder:
    return load_grt(name, device=str(run.device), model_kwargs={"dtype": torch.float32})


def _load_trainer_state(checkpoint: Path) -> TrainerState:
    """Read the file that the trainer writes last, which fails for a checkpoint that was interrupted."""
    return TrainerState.load_from_json(str(checkpoint / "trainer_state.json"))


def _create_optimizer(model: nn.Module, stage: Stage) -> torch.optim.Optimizer:
    settings = stage.settings
    groups = parameter_groups(model, settings.table_learning_rate, stage.head_lr_scale * settings.learning_rate)
    if settings.optimizer == "pairadam":
        return PairAdam(groups, settings.learning_rate, weight_decay=settings.weight_decay)
    return ActiveRowAdamW(groups, settings.learning_rate, settings.weight_decay)


def _create_trainer(
    model: Any, stage: Stage, run: TrainingRun, tokenizer: Any, callback: _StageCallback
) -> _StageTrainer:
    settings = stage.settings
    sampler = EpochOffsetBatchSampler(
        stage.example_count, settings, run.processes.process_index, run.processes.num_processes
    )
    checkpoint_interval = settings.get_checkpoint_interval(sampler.steps)
    arguments = (_Arguments if stage.loss is None else _EncoderArguments)(
        output_dir=str(run.directory / stage.name),
        max_steps=sampler.steps,
        gradient_accumulation_steps=settings.accumulation,
        lr_scheduler_type="constant" if settings.warmup is None else "linear",
        warmup_steps=int((settings.warmup or 0) * sampler.steps),
        max_grad_norm=0,  # _StageCallback clips
        logging_steps=checkpoint_interval,
        save_steps=checkpoint_interval,
        save_total_limit=MAX_CHECKPOINTS,
        seed=settings.seed,
        use_cpu=run.device.type == "cpu",
        use_cache=stage.loss is None,  # the trainer writes this into the model's config
        dataloader_drop_last=True,
        ddp_find_unused_parameters=any(getattr(module, "mixer", True) is None for module in model.modules()),
        disable_tqdm=True,
        report_to="none",
    )
    model.to(run.device)
    if stage.loss is not None:  # a causal model's tied output layer gives every row a gradient
        is_single_cpu_process = run.device.type == "cpu" and run.processes.num_processes == 1
        model.transformers_model.embedding.sparse = is_single_cpu_process and settings.optimizer == "adamw"
    options = {"callbacks": [callback], "optimizers": (_create_optimizer(model, stage), None)}
    if stage.loss is None:
        trainer = _StageTrainer(model, arguments, processing_class=tokenizer, **options)
    else:
        trainer = _EncoderTrainer(model, arguments, loss=stage.loss, **options)
    trainer.remove_callback(PrinterCallback)

    def collate_batch(offset_indices: list[int]) -> dict[str, Any]:
        epochs, indices = np.divmod(offset_indices, stage.example_count)
        return stage.collate(indices, int(epochs[0]))

    dataset: Any = range(stage.example_count * sampler.steps)  # large enough, as an epoch has at least one step
    trainer.train_loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_batch)
    return trainer


def train_stage(model: Any, stage: Stage, run: TrainingRun, tokenizer: Any = None) -> list[Report]:
    """Run or resume a stage. In the main process, return all its reports since step 0."""

    def find_checkpoint() -> tuple[Path, TrainerState] | tuple[None, None]:
        return load_latest_checkpoint(run.directory / stage.name, _load_trainer_state) or (None, None)

    callback = _StageCallback(stage, run)
    trainer = _create_trainer(model, stage, run, tokenizer, callback)
    checkpoint, state = find_checkpoint()
    if state and state.global_step >= state.max_steps:
        saved = type(model).from_pretrained(checkpoint) if stage.loss is None else load_for_training(checkpoint, run)
        model.load_state_dict(saved.state_dict())
    else:
        try:
            with explain_divergence(lambda: trainer.state.global_step, lambda: find_checkpoint()[0]):
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        finally:
            if callback.progress_bar is not None:
                callback.progress_bar.close()
        state = trainer.state
    return [entry["report"] for entry in state.log_history if "report" in entry]


def to_trainer_inputs(features: dict[str, Any], label: Tensor) -> dict[str, Any]:
    """Convert a tokenized batch to `SentenceTransformerTrainer`'s format, with all texts in one column."""
    return {f"text_{key}": value for key, value in features.items()} | {"label": label}
