"""`grt distill`: train a student to reproduce its teachers' vectors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor
from tqdm import tqdm
from transformers import set_seed

from ..checkpoints.fingerprint import compute_fingerprint
from ..configuration_grt import GRTConfig
from ..files.outputs import StrPath
from ..files.parameters import format_parameter
from ..shared_grt import CHARACTERS_PER_TOKEN
from .batches import DistributedBatchSampler, split_validation
from .cards import create_model_card, format_model_label, format_stage_section
from .checkpointing import list_checkpoints
from .distill_loop import (
    CHECKPOINT_SUFFIX,
    TABLE_BATCH_MULTIPLIER,
    DistillationBatch,
    DistillationTrainer,
    run_training,
)
from .evaluation import Task, score_tasks
from .reporting import Report
from .runs import TrainingRun
from .settings import ADAPT, DISTILL, Settings
from .sources import Source, TextStream
from .student import SHAPE, create_student, create_student_config
from .student_init import has_weight_pairs
from .student_model import StudentModel
from .student_vocabulary import create_student_tokenizer, list_single_token_texts, tokenize_texts
from .targets import Projection
from .tasks import read_tasks
from .teachers import TeacherEnsemble
from .token_store import TokenStore, compute_digest
from .trainers import load_for_training

_MAX_VALIDATION_COUNT = 1000
_PCA_SAMPLE_SIZE = 100_000
_ALIGNMENT_SAMPLE_SIZE = 10_000


@torch.no_grad()
def _compute_semantic_vectors(student: SentenceTransformer, store: TokenStore, rows: np.ndarray) -> Tensor:
    """Return the student's vectors, normalized after setting their exact-word values to zero."""
    student.eval()
    order = store.lengths[rows].argsort()
    batches = []
    for batch_rows in np.array_split(rows[order], len(rows) // 64 + 1):
        features = {key: value.to(student.device) for key, value in store.get_batch(batch_rows).items()}
        batches.append(student(features)["sentence_embedding"].cpu())
    vectors = torch.cat(batches)[order.argsort()]
    vectors[:, vectors.shape[1] - student.transformers_model.config.exact_word_size :] = 0
    return F.normalize(vectors)


def _sample_evenly(store: TokenStore, max_count: int) -> np.ndarray:
    return np.linspace(0, len(store) - 1, min(max_count, len(store))).round().astype(np.int64)


def train_student(
    student: SentenceTransformer,
    store: TokenStore,
    projection: Projection,
    run: TrainingRun,
    settings: Settings = DISTILL,
    tasks: Mapping[str, Task] | None = None,
    is_new: bool = False,
) -> list[Report]:
    """Train on the texts and teacher vectors of `store`. Call it inside `run.open_run`.

    `is_new` says that `student` has the values of `create_student`. Its first stage then skips the blocks.
    """
    rows, validation_rows = split_validation(len(store), _MAX_VALIDATION_COUNT, settings.seed)
    model = StudentModel(student.to(run.device).transformers_model, is_new)
    rank = run.processes.process_index
    table_settings = replace(settings, batch_size=TABLE_BATCH_MULTIPLIER * settings.batch_size)
    table_sampler, block_sampler = (
        DistributedBatchSampler(len(rows), stage_settings, rank, run.processes.num_processes, store.lengths[rows])
        for stage_settings in (table_settings, settings)
    )
    table_sampler.steps = block_sampler.steps if is_new and has_weight_pairs(model.model.config) else 0

    def iter_batches(first_step: int) -> Iterator[DistillationBatch]:
        for indices in islice(chain(table_sampler, block_sampler), first_step, None):
            yield DistillationBatch([store.get_batch(rows[indices])], projection(store.vectors[rows[indices]]))

    def validate() -> Report:
        report = {}
        if len(validation_rows):
            targets = F.normalize(projection(store.vectors[validation_rows])[:, : model.semantic_dim])
            vectors = _compute_semantic_vectors(student, store, validation_rows)[:, : model.semantic_dim]
            report["held-out cosine"] = (vectors * targets).sum(1).mean().item()
        return report | score_tasks(student, tasks or {})

    trainer = DistillationTrainer(model, settings, table_sampler.steps, block_sampler.steps)
    reports = run_training(trainer, iter_batches, run.directory / "distill", validate, run.log)
    model.quantize()
    return reports


def _build_store(
    texts: TextStream, shard_count: int, teachers: TeacherEnsemble, tokenizer: Any, run: TrainingRun
) -> TokenStore:
    """Distribute the labelling of the shards over the processes. The main one then stores them in order."""
    directory = run.directory / "corpus"
    processes = run.processes
    stored_count = TokenStore(directory).shard_count
    if stored_count < shard_count:
        run.log("Embedding the texts with the teachers")
        with tqdm(texts.iter_shards(), total=shard_count, unit="shard", leave=False, disable=run.hide_bars) as shards:
            for index, shard in enumerate(shards):
                if index >= stored_count and index % processes.num_processes == processes.process_index:
                    teachers.label_texts(shard)
    processes.wait_for_everyone()
    if run.is_main and stored_count < shard_count:
        run.log("Tokenizing")
        store = TokenStore(directory)
        for shard in islice(texts.iter_shards(), stored_count, None):
            store.append(tokenize_texts(tokenizer, shard), teachers.label_texts(shard))
    processes.wait_for_everyone()
    store = TokenStore(directory)
    if len(store) < 2:
        raise ValueError(f"{', '.join(texts.labels)}: distillation needs at least two texts")
    return store


class _DistillRun(TrainingRun):
    def has_progress(self) -> bool:
        """Count only the distillation loop's own checkpoints. Anything else in the work directory is recomputed."""
        return bool(list_checkpoints(self.directory / "distill", CHECKPOINT_SUFFIX))

    def _read_record(self) -> dict[str, Any]:
        """Migrate a record that identifies a new student by its whole config, which has `model_type`, to its shape."""
        record = super()._read_record()
        if isinstance(config := record.get("student"), dict) and "model_type" in config:
            record["student"] = {key: config.get(key) for key in SHAPE}
        return record


def _load_new_student(
    config: GRTConfig, tokenizer: Any, teachers: TeacherEnsemble, projection: Projection, run: TrainingRun
) -> SentenceTransformer:
    """Create the student in the work directory. A resumed run keeps the one that its checkpoints belong to."""
    directory = run.directory / "start"
    if run.is_main and not (run.has_progress() and directory.exists()):
        run.log("Initializing the student from the teachers' vector for each token")
        token_targets = projection.project_tokens(teachers.label_texts(list_single_token_texts(tokenizer)))
        create_student(config, tokenizer, token_targets, TokenStore(run.directory / "corpus")).save_pretrained(
            directory
        )
        tokenizer.save_pretrained(directory)
    run.processes.wait_for_everyone()
    return load_for_training(directory, run)


def distill(
    data: Sequence[str],
    teacher_names: Sequence[str],
    output: StrPath,
    *,
    settings: Settings | None = None,
    shape: Mapping[str, Any] | None = None,
    student_name: str | None = None,
    column: str | None = None,
    validation: Sequence[str] = (),
    cache: StrPath | None = None,
    overwrite: bool = False,
) -> None:
    """Train a new student with `shape` (keys of `GRTConfig`), or continue to train the model `student_name`."""
    if student_name and shape:
        raise ValueError(
            f"An existing student keeps its shape: omit the shape options, or {format_parameter('student_name')}"
        )
    settings = settings or (ADAPT if student_name else DISTILL)
    config = create_student_config(shape := shape or {})
    inputs = [*(Source.parse(name).path_or_id for name in (*data, *validation)), *teacher_names]
    run = _DistillRun(output, overwrite, [*inputs, student_name] if student_name else inputs)
    student = load_for_training(student_name, run) if student_name else None
    max_length = config.max_position_embeddings if student is None else student.max_seq_length
    texts = TextStream(data, column, max_length * CHARACTERS_PER_TOKEN)
    tasks = read_tasks(validation, "validation")
    shard_digests = [compute_digest(shard) for shard in texts.iter_shards()]  # this pass also rejects any invalid row
    teachers = TeacherEnsemble(teacher_names, max_length, cache, run.device)
    if student is None:
        corpus = chain.from_iterable(texts.iter_shards())
        tokenizer = create_student_tokenizer(teachers.models[0].tokenizer, corpus, max_length)
    else:
        tokenizer = student.tokenizer
    identity = {
        "command": "distill",
        "data": compute_digest(shard_digests),
        "teachers": teachers.fingerprints,
        "student": {**SHAPE, **shape} if student is None else compute_fingerprint(student),
    }
    with run.open_run(identity | asdict(settings)):
        store = _build_store(texts, len(shard_digests), teachers, tokenizer, run)
        run.log(f"{len(store):,} texts, {len(store.ids):,} tokens")
        if student is None:
            projection = Projection.from_pca(store.vectors[_sample_evenly(store, _PCA_SAMPLE_SIZE)], config.hidden_size)
            set_seed(settings.seed)
            student = _load_new_student(config, tokenizer, teachers, projection, run)
        else:  # targets in another basis would undo the student's training
            rows = _sample_evenly(store, _ALIGNMENT_SAMPLE_SIZE)
            projection = Projection.from_alignment(store.vectors[rows], _compute_semantic_vectors(student, store, rows))
        del teachers
        reports = train_student(student, store, projection, run, settings, tasks, is_new=not student_name)
        metadata = {
            "Teachers": [format_model_label(name) for name in teacher_names],
            "Started from": [format_model_label(student_name)] if student_name else [],
            f"Data ({len(store):,} texts)": texts.labels,
        }
        sections = [format_stage_section("Training", settings, reports)]
        run.publish(student, create_model_card(run.output.name, "distill", metadata, sections))
