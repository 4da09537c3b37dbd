import json
import math
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt.training import finetune
from grt.training.batches import DistributedBatchSampler
from grt.training.examples import Examples
from grt.training.labelled import add_label_names, apply_word_dropout, compute_class_prototypes, sample_phase_noise
from grt.training.pair_losses import RankingLoss, ScoreLoss
from grt.training.runs import TrainingRun
from grt.training.settings import LABELLED_HEAD_LR_SCALE, PUBLISHED_NLI, PUBLISHED_STS
from grt.training.tasks import read_task
from grt.transformer_grt import GRTTransformer


@pytest.mark.parametrize(
    ("data", "metric"),
    [("pairs.jsonl", "held-out ndcg@10"), ("triplets.jsonl", "training ndcg@10"), ("sts", "training spearman")],
)
def test_improves_validation_score_for_each_data_kind(run_cli, training_data, read_reports, data, metric):
    rates = "--learning-rate 0.01 --table-learning-rate 0.05"  # for a randomly initialized model
    run_cli(
        f"finetune {training_data / data} --model {training_data}/encoder -o out --steps 40 --batch-size 16 {rates}"
    )
    first, *_, last = read_reports("out")
    assert last[metric] > first[metric] + 0.2


def test_labelled_training_separates_classes(run_cli, training_data, read_reports, monkeypatch):
    rows = [(f"{side}{topic}x", f"{side}{topic}y of", topic // 2) for side in "qa" for topic in range(12)]
    Path("a.csv").write_text("message,queue\n" + "".join(f"{x} {y},team {label}\n" for x, y, label in rows) * 2)
    Path("b.csv").write_text("text,label\n" + "".join(f"{x} is,Team {label}.\n" for x, _, label in rows))
    tokenized_texts = set()
    preprocess = GRTTransformer.preprocess
    monkeypatch.setattr(
        GRTTransformer,
        "preprocess",
        lambda self, texts, **k: tokenized_texts.update(texts) or preprocess(self, texts, **k),
    )
    rates = "--learning-rate 0.01 --table-learning-rate 0.1 --keep 0"
    output = run_cli(f"finetune a.csv --validation b.csv --model {training_data}/encoder -o out --steps 40 {rates}").err
    assert "48 labelled texts in 6 classes" in output
    assert tokenized_texts and not any("team" in text.lower() for text in tokenized_texts)
    assert {"q0x q0y of", "q0x q0y", "q0x of", "q0y of"} <= tokenized_texts  # each epoch drops different words
    assert read_reports("out")[-1]["b.csv 1nn_accuracy"] > 0.9  # chance is 0.17

    def measure_separation(directory):
        vectors = grt.load(directory).encode([row[0] for row in rows])
        labels = np.array([row[2] for row in rows])
        cosines = vectors @ vectors.T
        is_same_class = labels[:, None] == labels
        return cosines[is_same_class & ~np.eye(len(rows), dtype=bool)].mean() - cosines[~is_same_class].mean()

    assert measure_separation("out") > measure_separation(training_data / "encoder") + 0.3


@pytest.mark.parametrize(
    ("data", "metric"), [("topics", "held-out 1nn_accuracy"), ("topics/test.jsonl", "training 1nn_accuracy")]
)
def test_labelled_run_resumes_to_identical_weights(
    run_cli, training_data, call_before_step, read_weights, read_reports, data, metric
):
    line = f"finetune {training_data / data} --model {training_data}/encoder"
    line += " --steps 4 --checkpoint-steps 2 --batch-size 16"
    run_cli(f"{line} -o uninterrupted")
    call_before_step(4, Mock(side_effect=KeyboardInterrupt))
    run_cli(f"{line} -o out", 130)
    assert "resuming after step 2" in run_cli(f"{line} -o out").err
    torch.testing.assert_close(read_weights("out"), read_weights("uninterrupted"), rtol=0, atol=0)
    assert metric in read_reports("out")[0]


@pytest.mark.parametrize(
    ("class_count", "row_count", "expected_metrics"),
    [(12, 240, ["held-out 1nn_accuracy"]), (30, 240, ["training 1nn_accuracy"]), (160, 240, [])],
)
def test_reports_no_score_from_fewer_rows_than_classes(
    run_cli, training_data, read_reports, class_count, row_count, expected_metrics
):
    rows = (f"q{row % 12}x a{row // 12 % 12}y,{row % class_count}\n" for row in range(row_count))
    Path("data.csv").write_text("text,label\n" + "".join(rows))
    output = run_cli(f"finetune data.csv --model {training_data}/encoder --steps 1 -o out").err
    assert list(read_reports("out")[-1]) == ["step", "loss", *expected_metrics]
    is_held_out = expected_metrics == ["held-out 1nn_accuracy"]
    assert f"Training on {row_count - class_count * is_held_out} labelled texts" in output
    assert ("pass --validation" in output) != is_held_out


def test_interrupted_run_keeps_its_defaults(run_cli, training_data, read_weights, monkeypatch):
    line = f"finetune {training_data}/topics/test.jsonl --model {training_data}/encoder --steps 2 --checkpoint-steps 2"
    with monkeypatch.context() as patch:
        patch.setattr(finetune, "FEW_SHOT_CLASS_SIZE", 0)
        run_cli(f"{line} -o uninterrupted")
        patch.setattr(TrainingRun, "publish", Mock(side_effect=KeyboardInterrupt))
        run_cli(f"{line} -o out", 130)
    run_cli(f"{line} -o out")
    torch.testing.assert_close(read_weights("out"), read_weights("uninterrupted"), rtol=0, atol=0)


def test_adds_label_names_but_not_ids():
    labels = np.array(["card_arrival", "top-up/failed", "team 3", "7", "b", "card_arrival"], object)
    examples = add_label_names(Examples(list("uvwxyz"), np.arange(6)[:, None], labels=labels))
    assert examples.get_texts(0) == [*"uvwxyz", "card arrival", "top up failed"]
    assert list(examples.labels) == [*labels, "card_arrival", "top-up/failed"]


def test_phase_noise_is_independent_of_padding_and_batch():
    mask = torch.tensor([[1] * 40, [0] * 10 + [1] * 30])
    noise = sample_phase_noise(mask, 64, [[1], [2]])
    assert torch.equal(noise[1:, 10:], sample_phase_noise(torch.ones(1, 30), 64, [[2]]))
    assert noise[mask.bool()].std() == pytest.approx(0.5, rel=0.05)


def test_each_parameter_group_uses_its_learning_rate(run_cli, training_data, read_weights):
    config = grt.GRTConfig.from_pretrained(
        training_data / "encoder", head_width=8, exact_word_size=8, pair_rows=8, place_rows=2
    )
    model = grt.GRTModel(config)
    model.save_pretrained(shutil.copytree(training_data / "encoder", "start"))
    options = "--steps 1 --keep 0 --learning-rate 0.01 --table-learning-rate 0.1"
    run_cli(f"finetune {training_data}/topics --model start -o out {options}")
    before, after = read_weights("start"), read_weights("out")
    rates = {
        "head.direct.weight": 0.01 * LABELLED_HEAD_LR_SCALE,
        "head.words.log_weights": 0.1,
        "place_turns.angles": 0.01,
    }
    for name, rate in rates.items():  # Adam's first step is as large as its rate
        assert (after[name] - before[name]).abs().max() == pytest.approx(rate, rel=0.01)
    assert all(torch.equal(after[name], buffer) for name, buffer in model.named_buffers())


@given(st.text("ab \n"), st.integers(0, 99))
def test_word_dropout_drops_whole_words_and_never_all(text, seed):
    remaining = apply_word_dropout(text, [seed]).split()
    words = iter(text.split())
    assert all(word in words for word in remaining) and bool(remaining) == bool(text.split())


@given(st.integers(2, 20), st.integers(0, 9))
def test_prototypes_separate_similar_classes(count, seed):
    vectors = F.normalize(torch.randn(count, 8, generator=torch.Generator().manual_seed(seed)) + 9)
    prototypes = compute_class_prototypes(vectors.repeat(2, 1), torch.arange(count).repeat(2))
    torch.testing.assert_close(prototypes.norm(dim=1), torch.ones(count))
    assert (prototypes @ prototypes.T).mean() < 0.1 < 0.9 < (vectors @ vectors.T).mean()


@pytest.mark.slow
def test_output_loads_without_package_and_card_quotes_no_data(run_cli, commands, training_data, run_without_package):
    run_cli(f"{commands['finetune']} --steps 2 -o out")
    code = "from sentence_transformers import SentenceTransformer as S\n"
    code += "print(S('out', trust_remote_code=True).encode('q1x the').tolist())"
    standalone_vector = json.loads(run_without_package(code).stdout)
    assert standalone_vector == pytest.approx(grt.load("out").encode("q1x the").tolist(), abs=1e-5)
    card = Path("out/README.md").read_text()
    assert "pairs.jsonl" in card and "q1x" not in card and str(training_data) not in card


def test_published_recipe_matches_specification(run_cli, commands, training_data, read_weights, monkeypatch):
    assert (
        DistributedBatchSampler(557_850, PUBLISHED_NLI).steps,
        DistributedBatchSampler(5_749, PUBLISHED_STS).steps,
    ) == (150, 358)
    long_text = " ".join(["the"] * 150)
    Path("nli.csv").write_text("anchor,positive,negative\n" + f"{long_text},a1x,a2x\nq3x,a3x,{long_text}\n")
    Path("sts.csv").write_text("sentence1,sentence2,score\n" + f"{long_text},a1x,0.2\nq3x,a3x,1\n")
    stage_options = []
    train_stage = finetune.train_stage

    def record_stage(model, stage, run):
        length = stage.collate([0, 1], 0)["text_input_ids"].shape[1]
        stage_options.append(
            (length, stage.settings.learning_rate, stage.settings.optimizer, getattr(stage.loss, "mse_weight", 0))
        )
        return train_stage(model, stage, run)

    monkeypatch.setattr(finetune, "train_stage", record_stage)
    run_cli(f"finetune --recipe published nli.csv sts.csv --model {training_data}/encoder --steps 2 -o out")
    assert stage_options == [(96, 1.5e-4, "pairadam", 0), (128, 8e-5, "pairadam", 2)]
    before, after = read_weights(training_data / "encoder"), read_weights("out")
    assert [name for name in before if torch.equal(before[name], after[name])] == ["embedding.phase_angles"]
    assert grt.load("out").max_seq_length == 160
    assert "sts spearman" in run_cli(f"{commands['published']} --steps 1 --optimizer adamw -o adamw").err


def test_saves_and_scores_interpolated_weights(run_cli, commands, training_data, read_weights):
    line = f"{commands['finetune']} --steps 5 --validation {training_data}/sts"
    run_cli(f"{line} --keep 0 -o plain")
    output = run_cli(f"{line} --keep 0.25 -o blended").err
    start, plain = read_weights(training_data / "encoder"), read_weights("plain")
    torch.testing.assert_close(
        read_weights("blended"), {name: 0.25 * start[name] + 0.75 * plain[name] for name in start}
    )
    score = read_task(training_data / "sts", "validation").score(grt.load("blended"))["spearman"]
    assert f"weights, sts spearman {score:.4f}" in output and f"{score:.4f}" in Path("blended/README.md").read_text()


def test_interpolates_angles_along_shorter_arc():
    model = torch.nn.ParameterDict({"angles": torch.tensor([-3.0])})
    finetune.interpolate_weights(model, [torch.tensor([3.0])], 0.5)
    assert model["angles"].item() == pytest.approx(-math.pi)


def return_features(features):
    return features


def test_ranking_loss_matches_cross_entropy():
    vectors = F.normalize(torch.randn(4, 3, 8, generator=torch.Generator().manual_seed(0)), dim=2)
    loss = RankingLoss(return_features, {8: 1.0})(
        [{"sentence_embedding": vectors.flatten(0, 1)}], torch.arange(12).view(4, 3)
    )
    logits = vectors[:, 0] @ torch.cat((vectors[:, 1], vectors[:, 2])).T / 0.05
    torch.testing.assert_close(loss, F.cross_entropy(logits, torch.arange(4)))


def test_symmetric_ranking_loss_uses_all_other_texts():
    vectors = F.normalize(torch.randn(6, 8, generator=torch.Generator().manual_seed(0)), dim=1)
    loss = RankingLoss(return_features, {8: 1.0}, True)([{"sentence_embedding": vectors}], torch.arange(6).view(3, 2))
    logits = (vectors @ vectors.T / 0.05).fill_diagonal_(-torch.inf)
    torch.testing.assert_close(loss, F.cross_entropy(logits, torch.tensor([1, 0, 3, 2, 5, 4])))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("texts", [[[0, 2], [1, 2]], [[0, 1], [0, 2]], [[0, 1], [1, 0]]])
def test_ranking_loss_masks_known_matches(texts, symmetric):
    features = [{"sentence_embedding": torch.ones(4, 8)}]
    assert RankingLoss(return_features, {8: 1.0}, symmetric)(features, torch.tensor(texts)) == 0


def test_score_loss_matches_cosent_plus_squared_error():
    vectors = torch.tensor([[1.0, 0], [0.6, 0.8], [1, 0], [0.8, 0.6]])
    loss = ScoreLoss(return_features, {2: 1.0}, 2.0)([{"sentence_embedding": vectors}], torch.tensor([1.0, 0.5]))
    torch.testing.assert_close(loss, torch.tensor(20 * (0.8 - 0.6)).exp().log1p() + 2 * (0.4**2 + 0.3**2) / 2)


def test_rejects_unsuitable_models_and_data(run_cli, training_data):
    Path("fives.csv").write_text("sentence1,sentence2,score\na,b,1\nc,d,4.5\n")
    Path("one.csv").write_text("text,label\na,x\nb,x\n")
    Path("ids.csv").write_text("text,label\na,1\nb,2\nc,3\n")
    for arguments, message in {
        "one.csv": "all texts have one label",
        "ids.csv": "labels are not classes",
        f"{training_data}/topics --validation one.csv": "labels such as 'x'",
        f"{training_data}/pairs.jsonl --model {training_data}/teacher": "not a GRT checkpoint",
        f"{training_data}/pairs.jsonl {training_data}/sts": "one kind of data",
        f"--recipe published {training_data}/sts {training_data}/triplets.jsonl": "needs triplets",
        f"--recipe published {training_data}/triplets.jsonl fives.csv": "fives.csv, line 3",
        f"--recipe published {training_data}/sts": "two data sets",
        "": "Specify the data",
    }.items():
        assert message in run_cli(f"finetune {arguments} -o out", 1).err
    assert not list(Path().glob("out*"))
