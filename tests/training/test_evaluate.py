import json
import math
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt.training import evaluation
from grt.training.tasks import read_task


class AngleEncoder:
    """A model whose texts end in their vector's angle, in degrees."""

    def encode(self, texts, **_):
        angles = np.radians([float(text.split()[-1]) for text in texts])
        return np.stack([np.cos(angles), np.sin(angles)], 1) * 3

    encode_query = encode_document = encode


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


CORPUS = [{"_id": f"d{n}", "title": "Title", "text": str(10 * n)} for n in range(15)]
QUERIES = [{"_id": "q0", "text": "1"}, {"_id": "q1", "text": "139"}, {"_id": "unjudged", "text": "50"}]
JUDGEMENTS = [("q0", "d1", 2), ("q0", "d12", 1), ("q0", "d0", 0), ("q1", "d14", 1), ("q1", "gone", 1)]
# q0 finds d1 second and misses d12. q1 finds d14 first, and the corpus lacks its other document.
RANK_2_DISCOUNT = 1 / math.log2(3)
EXPECTED_NDCG = (2 * RANK_2_DISCOUNT / (2 + RANK_2_DISCOUNT) + 1 / (1 + RANK_2_DISCOUNT)) / 2
BEIR = {
    "corpus.jsonl": "\n".join(map(json.dumps, CORPUS)),
    "queries.jsonl": "\n".join(map(json.dumps, QUERIES)),
    "qrels/test.tsv": "query-id\tcorpus-id\tscore\n" + "".join(f"{q}\t{d}\t{s}\n" for q, d, s in JUDGEMENTS),
}


@pytest.mark.parametrize("chunk_size", [4, 100])
def test_ndcg_matches_reference_value(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(evaluation, "_DOCUMENT_CHUNK_SIZE", chunk_size)
    assert read_task(write_files(tmp_path, BEIR)).score(AngleEncoder()) == {"ndcg@10": pytest.approx(EXPECTED_NDCG)}


def test_hub_retrieval_set_scores_like_local_one(monkeypatch):
    judgements = [dict(zip(("query-id", "corpus-id", "score"), row, strict=True)) for row in JUDGEMENTS]
    parts = {(None, "test"): judgements, ("corpus", "corpus"): CORPUS, ("queries", "queries"): QUERIES}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, config, split: datasets.Dataset.from_list(parts[config, split])
    )
    assert read_task("me/set").score(AngleEncoder()) == {"ndcg@10": pytest.approx(EXPECTED_NDCG)}


def test_ranking_excludes_query_found_in_corpus():
    assert evaluation.Retrieval(["5"], ["5", "10", "90"], [{1: 1.0}]).score(AngleEncoder()) == {"ndcg@10": 1.0}


def test_spearman_matches_reference_value(tmp_path):
    write_files(tmp_path, {"test.csv": "sentence1,sentence2,score\n0,10,5\n0,20,3\n0,30,4\n0,40,1\n"})
    assert read_task(tmp_path).score(AngleEncoder()) == {"spearman": pytest.approx(1 - 6 * 2 / (4 * 15))}


def test_classification_fits_on_train_and_scores_requested_split(tmp_path):
    train = "text,label\n" + "0,east\n10,east\n170,west\n180,west\n" * 5 + "30,west\n"
    write_files(tmp_path, {"train.csv": train, "dev.csv": "text,label\n1,east\n29,east\n175,west\n179,new\n"})
    assert read_task(f"{tmp_path}@dev").score(AngleEncoder()) == {"accuracy": 0.75, "1nn_accuracy": 0.5}
    for name in (tmp_path / "dev.csv", f"{tmp_path}@train"):
        with pytest.raises(ValueError, match="another split"):
            read_task(name)


@pytest.mark.parametrize(
    ("change", "split", "message"),
    [
        ({}, "validation", "one file named validation"),
        ({"queries.jsonl": '{"_id": "q0", "text": "1"}'}, "test", "line 5: the query 'q1'"),
        ({"corpus.jsonl": '{"_id": 1, "text": "1"}\n' * 2}, "test", "line 2: the id '1' is used twice"),
        ({"corpus.jsonl": '{"_id": 1, "text": "1"}'}, "test", "marks no document"),
    ],
)
def test_rejects_invalid_retrieval_directory(tmp_path, change, split, message):
    with pytest.raises(ValueError, match=message):
        read_task(write_files(tmp_path, BEIR | change), split)


def test_command_compares_models(run_cli, training_data):
    names = [f"{training_data}/encoder", f"{training_data}/teacher"]
    line = f"evaluate {training_data}/sts@validation {training_data}/pairs.jsonl"
    line += f" --model {names[0]} --model {names[1]} --truncate-dim 8"
    results = json.loads(run_cli(f"{line} --json").out)
    table = run_cli(line).out.splitlines()
    expected = [read_task(training_data / "sts", "validation").score(grt.load(name, truncate_dim=8)) for name in names]
    assert [results[name]["sts@validation"] for name in names] == [pytest.approx(e, abs=2e-3) for e in expected]
    expected = [results[name]["sts@validation"] for name in names]
    assert table[0].split() == ["data", "metric", *names]
    assert table[1].split() == ["sts@validation", "spearman", *(f"{score['spearman']:.4f}" for score in expected)]
    assert table[2].split()[:2] == ["pairs.jsonl", "ndcg@10"]
    assert "999 is more than the 32 values" in run_cli(f"{line} --truncate-dim 999", 1).err
    Path("labels.csv").write_text("a,b\nx,y\n")
    assert "--columns" in run_cli("evaluate labels.csv", 1).err


def test_relative_scores_sum_each_kind_and_average_kinds():
    tasks = {"r1": evaluation.Retrieval, "r2": evaluation.Retrieval, "c": evaluation.Classification}
    scores = {"r1": {"ndcg@10": 0.1}, "r2": {"ndcg@10": 0.7}, "c": {"accuracy": 0.1, "1nn_accuracy": 0.9}}
    reference_scores = {"r1": {"ndcg@10": 0.2}, "r2": {"ndcg@10": 0.8}, "c": {"accuracy": 0.9, "1nn_accuracy": 0.75}}
    assert evaluation.compute_relative_scores(tasks, scores, reference_scores) == pytest.approx(
        {"retrieval": 0.8, "classification": 1.2, "overall": 1}
    )
    with pytest.raises(ValueError, match="needs a positive one"):
        evaluation.compute_relative_scores(
            {"p": evaluation.Similarity}, {"p": {"spearman": 0.5}}, {"p": {"spearman": -0.1}}
        )


def test_command_reports_scores_relative_to_reference(run_cli, training_data):
    names = [f"{training_data}/encoder", f"{training_data}/teacher"]
    line = f"evaluate {training_data}/topics {training_data}/pairs.jsonl --model {names[0]} --reference {names[1]}"
    scores, reference_scores = json.loads(run_cli(f"{line} --json").out).values()
    retrieval = scores["pairs.jsonl"]["ndcg@10"] / reference_scores["pairs.jsonl"]["ndcg@10"]
    classification = scores["topics"]["1nn_accuracy"] / reference_scores["topics"]["1nn_accuracy"]
    expected = {"retrieval": retrieval, "classification": classification, "overall": (retrieval + classification) / 2}
    assert scores["share of reference"] == pytest.approx(expected)
    assert run_cli(line).out.splitlines()[-1].split()[-3:] == ["overall", f"{expected['overall']:.4f}", "1.0000"]


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 9))
def test_nearest_documents_match_full_sort(document_count, count, chunk_count):
    rng = np.random.default_rng(document_count)
    queries = rng.normal(size=(3, 4))
    vectors = rng.normal(size=(document_count, 4))
    actual = evaluation._find_nearest(queries, np.array_split(vectors, min(chunk_count, document_count)), count)
    np.testing.assert_array_equal(actual, np.argsort(-queries @ vectors.T)[:, :count])
