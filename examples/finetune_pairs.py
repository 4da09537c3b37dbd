"""Fine-tune on your own pairs with the stock trainer. `grt finetune` does the same without code.

python examples/finetune_pairs.py pairs.csv my-model     # columns: query, answer
"""

import argparse
from collections.abc import Sequence
from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import grt
from grt.files.atomic import atomic_directory
from grt.files.tables import open_table


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    parser.add_argument("output")
    args = parser.parse_args(argv)

    rows = open_table(args.pairs, expected_columns=["query", "answer"]).iter_rows("query", "answer")
    pairs = Dataset.from_list([{"query": query, "answer": answer} for _, (query, answer) in rows])
    model = grt.load()
    with atomic_directory(args.output) as output_directory, TemporaryDirectory() as trainer_directory:
        training_arguments = SentenceTransformerTrainingArguments(
            trainer_directory,
            num_train_epochs=3,
            per_device_train_batch_size=64,
            batch_sampler="no_duplicates",  # the other answers in a batch are the negatives
            save_strategy="no",
            report_to="none",
        )
        # Most weights are angles, which need a much higher learning rate than the dense head.
        optimizer = torch.optim.AdamW(grt.parameter_groups(model, table_lr=1e-2, head_lr=1e-4), lr=1e-3)
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, training_arguments, pairs, loss=loss, optimizers=(optimizer, None)).train()
        model.save(str(output_directory), create_model_card=False)  # the default card would contain training examples


if __name__ == "__main__":
    main()
