"""Measure the gain from fine-tuning on Banking77's labels or pairs, and compare PairAdam with AdamW.

python benchmarks/training_quality.py DATA labels|pairs|optimizers

DATA contains eval/banking77/{train,test}.*, nli/triplets.jsonl.gz and stsb/{train,validation,test}.*.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import measure_seconds

import grt
from grt.training.evaluation import Classification, Task, score_tasks
from grt.training.tasks import read_task


def write_pairs(texts: Sequence[str], labels: Sequence[str], path: Path) -> None:
    """Write each text once as an anchor, with another text of its label as the positive."""
    by_label = defaultdict(list)
    rng = random.Random(0)
    for text, label in zip(texts, labels, strict=True):
        by_label[label].append(text)
    with path.open("w") as file:
        for group in by_label.values():
            rng.shuffle(group)
            for anchor, positive in zip(group, [*group[1:], group[0]], strict=True):
                print(json.dumps({"anchor": anchor, "positive": positive}), file=file)


def print_scores(name: str, model: Path | None, tasks: dict[str, Task]) -> None:
    scores = score_tasks(grt.load(model), tasks)
    print(f"{name}: " + ", ".join(f"{key} {value:.4f}" for key, value in scores.items()), flush=True)


def run_finetune(model: Path | None, *arguments: object) -> float:
    """Run `grt finetune`, and return the wall time of its process in seconds."""
    command = [sys.executable, "-m", "grt", "finetune", *map(str, arguments), *([f"--model={model}"] if model else [])]
    return measure_seconds(lambda: subprocess.run(command, check=True))


def measure_banking77(data: Path, model: Path | None, work_directory: Path, as_pairs: bool) -> None:
    task = read_task(data / "eval/banking77")
    assert isinstance(task, Classification)
    tasks = {"Banking77 test": task, "STS-B validation": read_task(data / "stsb", "validation")}
    training = data / "eval/banking77"
    if as_pairs:
        write_pairs(task.train_texts, task.train_labels, training := work_directory / "pairs.jsonl")
    print_scores("before", model, tasks)
    elapsed = run_finetune(model, training, "-o", work_directory / "tuned")
    print_scores(f"after {elapsed:.0f} s", work_directory / "tuned", tasks)


def compare_optimizers(data: Path, model: Path | None, work_directory: Path) -> None:
    tasks = {f"STS-B {split}": read_task(data / "stsb", split) for split in ("validation", "test")}
    print_scores("before", model, tasks)
    recipe = ["--recipe", "published", data / "nli/triplets.jsonl.gz", data / "stsb", "--checkpoint-steps", 1000]
    for optimizer in ("pairadam", "adamw"):
        run_finetune(model, *recipe, "--optimizer", optimizer, "-o", work_directory / optimizer)
        print_scores(optimizer, work_directory / optimizer, tasks)


def main() -> None:
    experiments: dict[str, Callable[..., None]] = {
        "labels": partial(measure_banking77, as_pairs=False),
        "pairs": partial(measure_banking77, as_pairs=True),
        "optimizers": compare_optimizers,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("experiments", nargs="+", choices=experiments)
    parser.add_argument("--model", type=Path, help="default: the shipped checkpoint")
    args = parser.parse_args()
    for name in args.experiments:
        with TemporaryDirectory() as work_directory:
            experiments[name](args.data, args.model, Path(work_directory))


if __name__ == "__main__":
    main()
