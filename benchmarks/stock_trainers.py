"""Accuracy after a short run of the stock trainers, at several learning rates.

python benchmarks/stock_trainers.py TRAIN_FILE [--model PATH_OR_ID]     # columns `text` and `label`, such as Banking77
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

import grt
from grt.engine import resolve_checkpoint_name
from grt.files.tables import open_table

LEARNING_RATES = (2e-5, 1e-3, 5e-3)
TRAIN_COUNT = 20  # for each class
VALIDATION_COUNT = 10
OPTIONS = {"num_train_epochs": 2, "per_device_train_batch_size": 32, "save_strategy": "no", "disable_tqdm": True}
Classes = list[list[str]]


def flatten_classes(classes: Classes) -> tuple[list[str], np.ndarray]:
    return [text for texts in classes for text in texts], np.repeat(range(len(classes)), [*map(len, classes)])


def score_classifier(name: str, train: Classes, validation: Classes, options: dict[str, Any]) -> float:
    """Train with transformers' `Trainer`, and return the classifier's accuracy."""
    model = grt.GRTForSequenceClassification.from_pretrained(name, num_labels=len(train))
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    train_rows, validation_rows = (
        [{**tokenizer(text), "label": label} for label, texts in enumerate(classes) for text in texts]
        for classes in (train, validation)
    )
    arguments = TrainingArguments(**options, per_device_eval_batch_size=128)
    trainer = Trainer(model, arguments, train_dataset=train_rows, processing_class=tokenizer)
    trainer.train()
    output = trainer.predict(validation_rows)
    return float((output.predictions.argmax(1) == output.label_ids).mean())


def score_encoder(name: str, train: Classes, validation: Classes, options: dict[str, Any] | None) -> float:
    """Train on same-class pairs unless `options` is None, and return the nearest neighbor's accuracy."""
    model = grt.load(name)
    if options is not None:
        pairs = [{"anchor": a, "positive": b} for texts in train for a, b in zip(texts[::2], texts[1::2], strict=False)]
        arguments = SentenceTransformerTrainingArguments(**options)
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, arguments, Dataset.from_list(pairs), loss=loss).train()
    train_texts, train_labels = flatten_classes(train)
    texts, labels = flatten_classes(validation)
    nearest = (model.encode(texts) @ model.encode(train_texts).T).argmax(1)
    return float((train_labels[nearest] == labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file", type=Path)
    parser.add_argument("--model", help="default: the shipped checkpoint")
    args = parser.parse_args()
    name = resolve_checkpoint_name(args.model)
    texts_by_label = defaultdict(list)
    for _, (text, label) in open_table(args.train_file, ["text", "label"]).iter_rows("text", "label"):
        texts_by_label[label].append(text)
    samples = [random.Random(0).sample(texts, TRAIN_COUNT + VALIDATION_COUNT) for texts in texts_by_label.values()]
    train = [texts[:TRAIN_COUNT] for texts in samples]
    validation = [texts[TRAIN_COUNT:] for texts in samples]

    print(f"accuracy: untrained encoder {score_encoder(name, train, validation, None):.3f}", flush=True)
    for score in (score_classifier, score_encoder):
        for learning_rate in LEARNING_RATES:
            set_seed(0)
            with TemporaryDirectory() as output_directory:
                options = OPTIONS | {"output_dir": output_directory, "learning_rate": learning_rate}
                accuracy = score(name, train, validation, options)
            print(f"accuracy: {score.__name__} at {learning_rate:g} {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    main()
