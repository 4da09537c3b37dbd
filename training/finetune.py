"""Fine-tuning an encoder on pairs, triplets, scored pairs or labelled texts, or with the published recipe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from ..checkpoints.fingerprint import compute_fingerprint
from ..files.atomic import StrPath
from ..files.parameters import format_parameter
from .batches import split_validation
from .cards import create_model_card, format_model_label, format_scores_section, format_stage_section
from .columns import Columns
from .distill_loss import get_prefix_weights
from .evaluation import Classification, Task, score_tasks
from .examples import Examples, join_examples, read_examples
from .labelled import (
    add_label_names,
    apply_word_dropout,
    create_class_loss,
    sample_phase_noise,
)
from .pair_losses import RankingLoss, ScoreLoss
from .reporting import format_metrics
from .runs import TrainingRun
from .settings import (
    FEW_SHOT_CLASS_SIZE,
    FINETUNE,
    FINETUNE_FEW_SHOT,
    FINETUNE_LABELLED,
    HEAD_LR_SCALE,
    KEEP,
    LABELLED_HEAD_LR_SCALE,
    PUBLISHED_DATA,
    PUBLISHED_NLI,
    PUBLISHED_STS,
    Settings,
)
from .sources import Source, has_split
from .tasks import create_task, read_tasks
from .token_store import compute_digest
from .trainers import Stage, load_for_training, to_trainer_inputs, train_stage

_MAX_VALIDATION_COUNT = 1000
_MAX_REFERENCE_COUNT = 20_000  # training texts that the nearest-neighbour validation searches


def _read_source(source: Source, columns: Columns, unit_scores: bool = False) -> Examples:
    return read_examples(source.open("train", columns.expected), columns, unit_scores)


def _compute_digest(examples: Examples) -> str:
    targets = examples.scores if examples.labels is None else examples.labels
    return compute_digest(examples.texts, examples.rows.tolist(), None if targets is None else targets.tolist())


def _check_classes(examples: Examples, data: Sequence[str]) -> None:
    class_sizes = np.bincount(examples.compute_targets())
    if len(class_sizes) < 2:
        raise ValueError(f"{', '.join(data)}: all texts have one label, and training needs at least two classes")
    if (class_sizes == 1).sum() > len(examples) / 2:
        raise ValueError(f"{', '.join(data)}: most texts have a unique label, so the labels are not classes")


def _create_loss(model: SentenceTransformer, examples: Examples, seed: int) -> torch.nn.Module:
    weights = get_prefix_weights(model.get_embedding_dimension())
    if examples.labels is not None:
        return create_class_loss(model, examples, weights, seed)
    return RankingLoss(model, weights, symmetric=True) if examples.scores is None else ScoreLoss(model, weights)


def _split_examples(
    examples: Examples, validation: Sequence[str], columns: Columns, seed: int, is_few_shot: bool
) -> tuple[Examples, dict[str, Task]]:
    """Return the training examples and the validation tasks. No automatic task has fewer rows than classes."""
    class_count = examples.class_count
    max_held_out_count = 0 if validation or is_few_shot else max(_MAX_VALIDATION_COUNT, class_count)
    train_indices, held_out_indices = split_validation(len(examples), max_held_out_count, seed)
    reference = examples.select(np.random.default_rng(seed).permutation(train_indices)[:_MAX_REFERENCE_COUNT])
    tasks = {}
    if validation:
        tasks = read_tasks(validation, "validation", columns, reference)
    elif len(held_out_indices) >= max(class_count, 1):
        tasks = {"held-out": create_task(examples.select(held_out_indices), reference)}
    elif examples.labels is None:
        tasks = {"training": create_task(examples)}
    elif len(reference) // 2 >= class_count:  # use disjoint halves, or each text would be its own nearest neighbour
        is_query = np.arange(len(reference)) % 2 == 0
        tasks = {"training": create_task(reference.select(is_query), reference.select(~is_query))}
    for name, task in tasks.items():
        if isinstance(task, Classification):  # a logistic regression at each checkpoint would outlast the training
            tasks[name] = replace(task, with_regression=False)
    return examples.select(train_indices), tasks


def _list_input_paths(names: Sequence[str], model_name: str | None) -> list[StrPath | None]:
    return [*(Source.parse(name).path_or_id for name in names), model_name]


def _create_stage(
    name: str,
    model: SentenceTransformer,
    examples: Examples,
    settings: Settings,
    tasks: Mapping[str, Task],
    loss: torch.nn.Module,
    max_length: int | None = None,
) -> Stage:
    full_length = model.max_seq_length
    prompt = model.prompts.get(model.default_prompt_name)
    targets = examples.compute_targets()

    def collate_batch(indices: np.ndarray, epoch: int) -> dict[str, Any]:
        texts = [examples.texts[text_id] for text_id in examples.rows[indices].flat]
        seeds = [[settings.seed, epoch, index] for index in indices]  # independent of resuming and of the process count
        if examples.labels is not None:
            texts = [apply_word_dropout(text, seed) for text, seed in zip(texts, seeds, strict=True)]
        model.max_seq_length = min(max_length or full_length, full_length)
        features = model.preprocess(texts, prompt=prompt)
        model.max_seq_length = full_length  # checkpoints store this value
        if examples.labels is not None:
            pair_count = model.transformers_model.config.hidden_size // 2
            mask = features["attention_mask"]
            features["phase_noise"] = sample_phase_noise(mask, pair_count, seeds)
        return to_trainer_inputs(features, torch.from_numpy(targets[indices]))

    return Stage(
        name=name,
        settings=settings,
        example_count=len(examples),
        collate=collate_batch,
        validate=lambda: score_tasks(model, tasks),
        loss=loss,
        head_lr_scale=HEAD_LR_SCALE if examples.labels is None else LABELLED_HEAD_LR_SCALE,
    )


@torch.no_grad()
def interpolate_weights(model: torch.nn.Module, initial_weights: Sequence[torch.Tensor], fraction: float) -> None:
    """Move each weight `fraction` of the way back to its initial value, which reduces forgetting."""
    for (name, weight), initial_weight in zip(model.named_parameters(), initial_weights, strict=True):
        delta = weight - initial_weight
        if name.endswith("angles"):  # take the shorter arc, since PairAdam wraps angles
            delta -= math.tau * (delta / math.tau).round()
        weight.sub_(delta, alpha=fraction)


def finetune(
    data: Sequence[str],
    output: StrPath,
    *,
    model_name: str | None = None,
    settings: Settings = FINETUNE,
    labelled_settings: Settings = FINETUNE_LABELLED,
    few_shot_settings: Settings = FINETUNE_FEW_SHOT,
    keep: float = KEEP,
    columns: Columns | None = None,
    validation: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Run `grt finetune`. Without `validation`, part of `data` is held out, if it is large enough.

    Labelled texts use `labelled_settings`, or `few_shot_settings` if there are few per class.
    """
    if not 0 <= keep < 1:
        raise ValueError(f"keep must be at least 0 and less than 1, got {keep}")
    run = TrainingRun(output, overwrite, _list_input_paths([*data, *validation], model_name))
    sources = [Source.parse(name) for name in data]
    columns = columns or Columns()
    datasets = [_read_source(source, columns) for source in sources]
    if len({dataset.kind for dataset in datasets}) > 1:
        kinds = ", ".join(f"{name} has {dataset.kind}" for name, dataset in zip(data, datasets, strict=True))
        raise ValueError(f"A run takes one kind of data, but {kinds}: fine-tune on them in separate runs")
    examples = join_examples(datasets)
    is_few_shot = len(examples) < FEW_SHOT_CLASS_SIZE * examples.class_count
    if unfinished := run.get_unfinished_identity():  # an interrupted run keeps its split and its default settings
        is_few_shot &= "few_shot" in unfinished
    if examples.labels is not None:
        _check_classes(examples, data)
        settings = few_shot_settings if is_few_shot else labelled_settings
    data_digest = _compute_digest(examples)
    examples, tasks = _split_examples(examples, validation, columns, settings.seed, is_few_shot)

    model = load_for_training(model_name, run)
    fingerprint = compute_fingerprint(model)
    identity = {"command": "finetune", "data": data_digest, "examples": len(examples), "model": fingerprint}
    identity |= {"few_shot": True} if is_few_shot else {}
    with run.open_run(identity | asdict(settings)):
        summary = f"{len(examples):,} {examples.kind}"
        summary += "" if examples.labels is None else f" in {examples.class_count:,} classes"
        run.log(f"Training on {summary}")
        if "training" in tasks or not tasks:
            run.log(f"Too few rows to hold any out: for a score on unseen data, pass {format_parameter('validation')}")
        if is_few_shot:
            examples = add_label_names(examples)
        loss = _create_loss(model, examples, settings.seed)
        initial_weights = [weight.detach().clone() for weight in model.parameters()]
        stage = _create_stage("finetune", model, examples, settings, tasks, loss)
        reports = train_stage(model, stage, run)
        sections = [format_stage_section("Training", settings, reports)]
        if keep and run.is_main:
            interpolate_weights(model, initial_weights, keep)
            scores = score_tasks(model, tasks)
            run.log(f"Keeping {keep:.0%} of the starting weights{format_metrics(scores)}")
            title = f"Final scores, with {keep:.0%} of the starting weights kept"
            sections.append(format_scores_section(title, scores))
        metadata = {
            "Started from": [format_model_label(model_name)],
            f"Data ({summary})": [source.label for source in sources],
        }
        run.publish(model, create_model_card(run.output.name, "finetune", metadata, sections))


def finetune_published(
    data: Sequence[str],
    output: StrPath,
    *,
    model_name: str | None = None,
    settings: tuple[Settings, Settings] = (PUBLISHED_NLI, PUBLISHED_STS),
    validation: Sequence[str] = (),
    overwrite: bool = False,
) -> None:
    """Run `grt finetune --recipe published`. `data` names triplets and scored pairs; if empty, the authors' data."""
    data = data or PUBLISHED_DATA
    if len(data) != 2:
        raise ValueError(f"The published recipe takes two data sets (triplets, scored pairs) or none, got {len(data)}")
    run = TrainingRun(output, overwrite, _list_input_paths([*data, *validation], model_name))
    sources = [Source.parse(name) for name in data]
    triplets, scored_pairs = (_read_source(source, Columns(), unit_scores=True) for source in sources)
    for name, examples, kind in zip(data, (triplets, scored_pairs), ("triplets", "scored pairs"), strict=True):
        if examples.kind != kind:
            raise ValueError(f"{name} has {examples.kind}, but the published recipe needs {kind}")
    if not validation and has_split(sources[1], "validation"):
        path_or_id, config, _ = sources[1]
        validation = [str(path_or_id) if isinstance(path_or_id, Path) else Source(path_or_id, config).label]
    tasks = read_tasks(validation, "validation") or {
        "training": create_task(scored_pairs.select(np.arange(len(scored_pairs))[:_MAX_VALIDATION_COUNT]))
    }

    model = load_for_training(model_name, run)
    encoder = model.transformers_model
    encoder.embedding.phase_angles.requires_grad_(False)
    full_width = {encoder.config.hidden_size: 1.0}
    ranking_loss = RankingLoss(model, full_width)
    score_loss = ScoreLoss(model, full_width, mse_weight=2.0)
    stages = [
        _create_stage("nli", model, triplets, settings[0], tasks, ranking_loss, max_length=96),
        _create_stage("sts", model, scored_pairs, settings[1], tasks, score_loss, max_length=128),
    ]
    identity = {
        "command": "published",
        "data": [_compute_digest(triplets), _compute_digest(scored_pairs)],
        "model": compute_fingerprint(model),
    }
    identity |= {f"{stage.name} {key}": value for stage in stages for key, value in asdict(stage.settings).items()}
    with run.open_run(identity):
        sections = [
            format_stage_section(f"Stage {stage.name}", stage.settings, train_stage(model, stage, run))
            for stage in stages
        ]
        metadata = {"Started from": [format_model_label(model_name)], "Data": [source.label for source in sources]}
        run.publish(model, create_model_card(run.output.name, "finetune --recipe published", metadata, sections))
