"""Train the shipped checkpoint into WORK/TEACHERS/NAME/model, on a GPU if there is one. Run it again to resume.

docs/checkpoint.md explains each stage, and the layout of DATA.
"""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from batches import BatchSampler
from dataset import TRAINING_SHARD_COUNT, ShardTokenizer, TargetBuilder
from export import write_checkpoint
from teachers import MINILM, create_teachers, write_tuned_teacher
from texts import SHARD_COUNT, read_rows, read_shard, write_shards
from transfer import transfer_weights
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from grt.files.atomic import atomic_directory
from grt.modeling_grt import GRTModel
from grt.training.distill_loop import DistillationTrainer, run_training
from grt.training.settings import DISTILL
from grt.training.student import SHAPE, create_student, create_student_config
from grt.training.student_model import StudentModel
from grt.training.student_vocabulary import create_student_tokenizer, list_single_token_texts
from grt.training.token_store import TokenStore

_HELD_OUT_STRIDE = 10  # every tenth record of the held-out shard is used


def iter_items(dataset: torch.utils.data.Dataset, indices: range, worker_count: int) -> Iterator[Any]:
    """Prepare the items in worker processes if a GPU consumes them. On a CPU, workers would compete for its cores."""
    has_gpu = torch.cuda.is_available()
    options: dict[str, Any] = {"num_workers": worker_count * has_gpu, "collate_fn": _return_item}
    return iter(torch.utils.data.DataLoader(dataset, batch_size=None, sampler=indices, **options))


def _return_item(item: Any) -> Any:
    return item


def run_stage(directory: Path, write: Callable[[Path], None]) -> Path:
    """Create `directory` atomically with `write`, unless it exists."""
    if not directory.exists():
        with atomic_directory(directory) as temporary_directory:
            write(temporary_directory)
    return directory


class Recipe:
    """The stages of the recipe. Results that depend on the choice of teachers are under `run_directory`."""

    def __init__(self, data_directory: Path, work_directory: Path, use_granite: bool) -> None:
        self.teachers = create_teachers(work_directory / "teachers")
        self.general_teachers = ["minilm", "granite"] if use_granite else ["minilm"]
        self.run_directory = work_directory / "-".join(self.general_teachers)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.pairs = read_rows(data_directory / "stsb/train.jsonl.gz")
        self.triplets = read_rows(data_directory / "nli/triplets.jsonl.gz")
        self.shard_directory = run_stage(work_directory / "shards", partial(write_shards, data_directory))
        self.tokenizer_directory = run_stage(work_directory / "tokenizer", self._write_tokenizer)
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(self.tokenizer_directory)

    def _write_tokenizer(self, directory: Path) -> None:
        records = (record for index in range(SHARD_COUNT) for record in read_shard(self.shard_directory, index))
        texts = (text for record in records for text in (record.title, record.text))
        tokenizer = create_student_tokenizer(
            AutoTokenizer.from_pretrained(MINILM), texts, SHAPE["max_position_embeddings"]
        )
        tokenizer.save_pretrained(directory)

    @cached_property
    def shards(self) -> ShardTokenizer:
        teachers = {name: self.teachers[name] for name in self.general_teachers}
        return ShardTokenizer(self.shard_directory, self.tokenizer_directory / "tokenizer.json", teachers)

    @cached_property
    def targets(self) -> TargetBuilder:
        run_stage(Path(self.teachers["tuned"].path_or_id), partial(write_tuned_teacher, self.pairs))
        return TargetBuilder(self.teachers, self.shards[0], SHAPE["hidden_size"])

    def _write_token_targets(self, directory: Path) -> None:
        texts = list_single_token_texts(self.tokenizer)
        np.save(
            directory / "targets.npy", self.targets.compute_token_targets(self.shards.tokenize_texts(texts, texts, []))
        )

    def _write_held_out(self, directory: Path) -> None:
        texts = self.shards.tokenize_shard(TRAINING_SHARD_COUNT, 0, _HELD_OUT_STRIDE)
        TokenStore(directory).append(texts.student_ids, self.targets.compute_targets(texts))

    def label_shards(self, shard_count: int) -> None:
        """Extend the training store to `shard_count` shards. It starts with the supervised texts, with zero targets."""
        run_stage(self.run_directory / "tokens", self._write_token_targets)
        run_stage(self.run_directory / "held-out", self._write_held_out)
        store = TokenStore(self.run_directory / "training")
        if not store.shard_count:
            texts = [pair[key] for pair in self.pairs for key in ("sentence1", "sentence2")]
            texts += [triplet[key] for triplet in self.triplets for key in ("anchor", "positive", "negative")]
            store.append(self.shards.tokenize_for_student(texts), np.zeros((len(texts), SHAPE["hidden_size"])))
        if indices := range(store.shard_count - 1, shard_count):
            for shard in iter_items(self.shards, indices, max(1, (os.cpu_count() or 1) - 4)):
                np.save(store.directory / f"everyday-{store.shard_count}.npy", len(store) + shard.everyday_rows)
                store.append(shard.student_ids, self.targets.compute_targets(shard))
                print(
                    f"labelled {store.shard_count - 1} of {shard_count} shards: {len(store.ids):,} tokens", flush=True
                )

    def load_new_student(self, options: dict[str, Any], name: str, source_path: Path | None) -> StudentModel:
        """Return the student at step 0. Save its initial values, since they depend on the growing store."""
        store = TokenStore(self.run_directory / "training")

        def write_model(directory: Path) -> None:
            torch.manual_seed(0)
            token_targets = torch.from_numpy(np.load(self.run_directory / "tokens/targets.npy")).float()
            model = create_student(create_student_config(options), self.tokenizer, token_targets, store)
            model.save_pretrained(directory)

        student = StudentModel(
            GRTModel.from_pretrained(run_stage(self.run_directory / name / "start", write_model)), is_new=True
        )
        if source_path is not None:
            vocabulary = PreTrainedTokenizerFast.from_pretrained(source_path).get_vocab()
            tokens = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
            source_ids = torch.tensor([vocabulary.get(token, -1) for token in tokens])
            transfer_weights(student, GRTModel.from_pretrained(source_path), source_ids, store)
        return student.to(self.device)

    @torch.no_grad()
    def measure_fit(self, trainer: DistillationTrainer) -> dict[str, float]:
        """Return the mean cosine between the student's vectors and the targets, on held-out texts."""
        store = TokenStore(self.run_directory / "held-out")
        width = trainer.student.semantic_dim
        cosines = []
        for rows in np.array_split(store.lengths.argsort(), 8):
            inputs = (tensor.to(self.device) for tensor in store.get_batch(rows).values())
            vectors = trainer.student(*inputs, trainer.global_step > trainer.table_steps)
            cosines.append(
                F.cosine_similarity(vectors[:, :width].cpu(), torch.tensor(store.vectors[rows, :width]).float())
            )
        return {"held-out cosine": torch.cat(cosines).mean().item()}

    def train_student(self, args: argparse.Namespace) -> StudentModel:
        directory = self.run_directory / args.name
        student = self.load_new_student(args.options, args.name, args.start)
        scores = [pair["score"] for pair in self.pairs]
        sampler = BatchSampler(
            self.run_directory / "training", scores, len(self.triplets), args.batch_size, args.table_steps
        )
        settings = replace(DISTILL, learning_rate=args.learning_rate, table_learning_rate=args.table_learning_rate)
        trainer = DistillationTrainer(student, settings, args.table_steps, args.block_steps)
        run_training(
            trainer,
            lambda step: iter_items(sampler, range(step, trainer.total_steps), 2),
            directory / "checkpoints",
            lambda: self.measure_fit(trainer),
        )
        student.quantize()
        write_checkpoint(student.model, self.tokenizer_directory / "tokenizer.json", directory / "model")
        return student


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument(
        "--name", default="shipped", help="a run with other options needs another name; the labels are shared"
    )
    parser.add_argument("--start", type=Path, help="a checkpoint whose weights initialize the student")
    parser.add_argument("--shards", type=int, default=24, help="how many shards to label")
    parser.add_argument("--table-steps", type=int, default=1500)
    parser.add_argument("--block-steps", type=int, default=1600)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=4e-3)
    parser.add_argument("--table-learning-rate", type=float, default=DISTILL.table_learning_rate)
    parser.add_argument("--granite", action="store_true", help="add granite as a teacher")
    parser.add_argument("--options", type=json.loads, default={}, help="keys of GRTConfig to override, as JSON")
    return parser


def main() -> None:
    args = create_parser().parse_args()
    torch.set_flush_denormal(True)  # sharp softmaxes produce many subnormals, which are slow
    torch.set_float32_matmul_precision("medium")  # bfloat16 products, where the hardware has them
    recipe = Recipe(args.data, args.work, args.granite)
    recipe.label_shards(args.shards)
    recipe.train_student(args)


if __name__ == "__main__":
    main()
