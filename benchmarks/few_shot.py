"""Compare few-shot `grt finetune` with untuned all-MiniLM-L6-v2, by nearest-neighbour accuracy on the test split.

python benchmarks/few_shot.py DATA/eval/banking77 [--examples 8] [--samples 3]

Each sample draws `--examples` training texts per class. They are the training data and the only neighbours.
"""

import argparse
import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np

import grt
from grt.corpus.encoders import open_encoder
from grt.training.evaluation import Classification
from grt.training.finetune import finetune
from grt.training.tasks import read_task

PEER = "sentence-transformers/all-MiniLM-L6-v2"


def sample_task(task: Classification, examples_per_class: int, seed: int) -> Classification:
    labels = np.array(task.train_labels)
    order = np.random.default_rng(seed).permutation(len(labels))
    indices = np.concatenate([order[labels[order] == label][:examples_per_class] for label in np.unique(labels)])
    texts = [task.train_texts[index] for index in indices]
    return replace(task, train_texts=texts, train_labels=labels[indices].tolist(), with_regression=False)


def open_cached_encoder(name: str | None) -> SimpleNamespace:
    """Open a model that encodes the test split only once."""
    encoder = open_encoder(name)
    encode = cache(lambda texts: encoder.encode(list(texts)))
    return SimpleNamespace(encode=lambda texts: encode(tuple(texts)))


def finetune_encoder(task: Classification, model_name: str | None) -> grt.Encoder:
    with TemporaryDirectory() as directory:
        data = Path(directory, "train.jsonl")
        rows = zip(task.train_texts, task.train_labels, strict=True)
        data.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
        finetune([str(data)], Path(directory, "tuned"), model_name=model_name)
        return grt.Encoder(Path(directory, "tuned"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a directory with train.* and test.*")
    parser.add_argument("--examples", type=int, default=8, help="per class")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--model", help="default: the shipped checkpoint")
    args = parser.parse_args()
    full_task = read_task(args.data)
    assert isinstance(full_task, Classification)
    baselines = {"untuned": open_cached_encoder(args.model), "untuned MiniLM": open_cached_encoder(PEER)}
    accuracies = []
    for seed in range(args.samples):
        task = sample_task(full_task, args.examples, seed)
        models = {"fine-tuned": finetune_encoder(task, args.model), **baselines}
        scores = {name: task.score(model)["1nn_accuracy"] for name, model in models.items()}
        accuracies.append(list(scores.values()))
        print(f"sample {seed}:", ", ".join(f"{name} {value:.4f}" for name, value in scores.items()), flush=True)
    print("mean:", ", ".join(f"{name} {value:.4f}" for name, value in zip(scores, np.mean(accuracies, 0), strict=True)))


if __name__ == "__main__":
    main()
