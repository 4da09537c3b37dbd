import csv
import runpy
from pathlib import Path

import pytest
from scipy.stats import spearmanr

import grt

EXAMPLES = Path(__file__).parents[2] / "examples"
QUERIES = ["where is my parcel", "the app keeps crashing", "can I pay by card", "I want my money back"]
ANSWERS = ["Ask the blue team.", "See the green book.", "Ring extension nine.", "Fill in form twelve."]


def load_main(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def write_csv(path, *rows):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    return str(path)


@pytest.mark.slow
def test_finetuning_increases_pair_margin(tmp_path):
    def compute_margin(model):
        scores = model.similarity(model.encode(QUERIES), model.encode(ANSWERS))
        return scores.diagonal().mean() - scores.mean()

    pairs = write_csv(tmp_path / "pairs.csv", ("Query", "Answer"), *zip(QUERIES, ANSWERS, strict=True))
    load_main("finetune_pairs.py")([pairs, str(tmp_path / "tuned")])
    assert compute_margin(grt.load(tmp_path / "tuned")) > compute_margin(grt.load()) + 0.005


@pytest.mark.slow
def test_mteb_reports_spearman_of_cosines(tmp_path, capsys):
    pytest.importorskip("mteb")
    first_sentences = QUERIES * 2
    second_sentences = ANSWERS + QUERIES[1:] + ["my money, please"]
    scores = [0, 1, 2, 3, 4, 5, 2, 1]
    rows = zip(first_sentences, second_sentences, scores, strict=True)
    load_main("mteb_local.py")([write_csv(tmp_path / "sts.csv", ("sentence1", "sentence2", "score"), *rows)])
    model = grt.load()
    expected = spearmanr(
        model.similarity_pairwise(model.encode(first_sentences), model.encode(second_sentences)), scores
    ).statistic
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, abs=1e-4)
