"""Run MTEB's sentence-similarity task on a local file, with no download. Requires `mteb`.

python examples/mteb_local.py pairs.csv     # columns: sentence1, sentence2, score
"""

import argparse
from collections.abc import Sequence

import mteb
from datasets import Dataset, DatasetDict
from mteb.abstasks import AbsTaskSTS

import grt
from grt.files.tables import open_table

COLUMNS = ("sentence1", "sentence2", "score")


class LocalSTS(AbsTaskSTS):
    metadata = mteb.TaskMetadata(
        name="LocalSTS",
        description="Sentence pairs from a local file, scored by similarity.",
        dataset={"path": "local", "revision": "1"},
        type="STS",
        eval_langs=["eng-Latn"],
        main_score="cosine_spearman",
    )

    def __init__(self, path: str) -> None:
        super().__init__()
        rows = open_table(path, expected_columns=COLUMNS).iter_rows(*COLUMNS)
        pairs = [
            {"sentence1": sentence1, "sentence2": sentence2, "score": float(score)}
            for _, (sentence1, sentence2, score) in rows
        ]
        self.dataset = DatasetDict(test=Dataset.from_list(pairs))
        self.data_loaded = True


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs")
    task = LocalSTS(parser.parse_args(argv).pairs)
    # MTEB caches results by task name, so its cache would return the score of a previous file.
    result = mteb.evaluate(grt.load(), task, cache=None, show_progress_bar=False)
    print(f"Spearman: {result.task_results[0].get_score():.4f}")


if __name__ == "__main__":
    main()
