import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from grt import SunstoneHead
from grt.sunstone import Backbone, Store, TrainOptions, evaluate, published_recipe, train
from grt.sunstone.default_recipe import (
    TrainingStates,
    fit_default,
    make_validation_folds,
    select_hyperparameters,
    select_views,
)
from grt.sunstone.pairs import Pairs, compute_recalls
from grt.sunstone.published_recipe import (
    compute_jitter_length,
    fit_centered_cosine,
    fit_published,
    make_drift_augmentation,
    make_jitter_augmentation,
)
from grt.sunstone_head import View


def make_synthetic_pairs(photo_count, aligned, noise=1.0):
    """Embed the same 12 factors in both modalities, with noise and a large offset; on the same axes if `aligned`."""
    torch.manual_seed(0)
    factors = torch.randn(photo_count, 12)
    axes = torch.randn(2, 12, 48) / 12**0.5
    sides = factors @ axes[0], factors.repeat_interleave(3, 0) @ axes[0 if aligned else 1]
    images, texts = ((side + noise * torch.randn_like(side) + 20 * torch.randn(48))[:, None] for side in sides)
    return Pairs(images, texts, torch.full((photo_count,), 3))


def compute_text_recall(sides, pairs):
    vectors = sides[0](pairs.images.flatten(1)), sides[1](pairs.texts.flatten(1))
    return compute_recalls(*vectors, pairs.caption_counts)["text_to_image_all_captions"][1]


@given(st.lists(st.integers(1, 4), min_size=2, max_size=15), st.integers(0, 99))
def test_recalls_match_sorting(counts, seed):
    torch.manual_seed(seed)
    photo_indices = [photo for photo, count in enumerate(counts) for _ in range(count)]
    images, texts = (normalize(torch.randn(rows, 5), dim=1) for rows in (len(counts), len(photo_indices)))
    recalls = compute_recalls(images, texts, torch.tensor(counts))
    scores = images @ texts.T
    for k in (1, 5, 10):
        by_image = [n in [photo_indices[t] for t in row.argsort(descending=True)[:k]] for n, row in enumerate(scores)]
        by_text = [n in scores[:, photo_indices.index(n)].argsort(descending=True)[:k] for n in range(len(counts))]
        assert recalls["image_to_text"][k] == pytest.approx(sum(by_image) / len(counts))
        assert recalls["text_to_image"][k] == pytest.approx(sum(by_text) / len(counts))


def test_collapsed_head_has_zero_recall():
    recalls = compute_recalls(torch.ones(20, 1), torch.ones(20, 1), torch.ones(20, dtype=torch.long))
    assert not any(value for by_rank in recalls.values() for value in by_rank.values())


@given(st.integers(20, 20_000))
def test_folds_are_disjoint_and_leave_most_for_training(count):
    folds = torch.stack(make_validation_folds(count))
    assert folds.sum(0).max() == 1
    assert all(2 <= fold.sum() <= count / 5 for fold in folds)


@pytest.mark.parametrize("aligned", [True, False])
def test_default_beats_v1_with_few_pairs(aligned):
    pairs = make_synthetic_pairs(260, aligned)
    row = torch.arange(260)
    examples = TrainingStates(pairs.select(row < 60))
    test = pairs.select(row >= 60)
    hyperparameters = select_hyperparameters(examples)
    default_recall = compute_text_recall(fit_default(examples, hyperparameters), test)
    assert (
        default_recall
        > 1.5 * compute_text_recall(fit_published(pairs.select(row < 48), pairs.select((row >= 48) & (row < 60))), test)
        > 0.03
    )
    assert (hyperparameters.aligned_weight >= 0.5) == aligned
    assert (compute_text_recall(fit_centered_cosine(examples.pairs), test) > 0.2) == aligned


def test_validation_finds_the_informative_view():
    pairs = make_synthetic_pairs(100, aligned=False, noise=0.5)
    images = torch.cat([torch.randn_like(pairs.images), pairs.images], 1)
    texts = torch.cat([torch.randn_like(pairs.texts).repeat(1, 3, 1), pairs.texts], 1)
    views = [View(1, "mean"), View(2, "mean")], [View(n, pooling) for n in (1, 2) for pooling in ("mean", "last")]
    assert select_views(Pairs(images, texts, pairs.caption_counts), *views) == ((View(2, "mean"),), (View(2, "last"),))


def test_published_recipe_uses_first_captions_and_stops_early(monkeypatch):
    pairs = make_synthetic_pairs(40, aligned=False)
    row = torch.arange(40)
    training = pairs.select(row < 30)
    training.texts[torch.arange(90) % 3 > 0] = torch.nan
    batches = []
    monkeypatch.setattr(published_recipe, "compute_ranks", lambda *_: torch.zeros(1))  # validation never improves
    image, text = fit_published(training, pairs.select(row >= 30), (lambda x: batches.append(x) or x, lambda x: x))
    assert len(batches) == 26
    assert batches[0].mean(0).abs().max() < 1e-4
    assert (image.out_features, bool(text.weight.isfinite().all())) == (1024, True)


def test_augmentations():
    torch.manual_seed(0)
    shifts = torch.stack([make_jitter_augmentation(30)(torch.zeros(2, 16)) for _ in range(400)])
    assert torch.equal(shifts[:, 0], shifts[:, 1])
    lengths = shifts[:, 0].norm(dim=1)
    assert 29 < lengths.max() <= 30 and lengths.mean() == pytest.approx(15, abs=1.5)
    assert [compute_jitter_length(torch.tensor([norm])) for norm in (57.5, 120.0, 274.0)] == pytest.approx([15, 30, 60])
    offsets = torch.stack([make_drift_augmentation(torch.eye(4))(torch.zeros(8, 4)) for _ in range(400)])
    nonzero_offsets = offsets[offsets.sum((1, 2)) > 0]
    assert len(nonzero_offsets) == pytest.approx(200, abs=30)
    assert ((nonzero_offsets > 0).sum(2) == 1).all() and 1.49 < nonzero_offsets.max() <= 1.5
    assert nonzero_offsets.sum(2).std(1).min() > 0.1


def test_train_and_evaluate(run_sunstone, head_directory, states):
    scores = json.loads(run_sunstone("evaluate", head_directory, states, "--json").out)
    assert scores["photos"] == 12
    assert scores["text_to_image"]["1"] >= 0.5  # chance is 0.08
    head = SunstoneHead.from_pretrained(head_directory)
    assert len(head.trained_on) == 72
    assert torch.equal(train(Store(states)).image.weight, head.image.weight)


def test_training_photos_are_never_scored(states):
    store = Store(states)
    head = train(store, TrainOptions("cosine"), store.list_captioned_photos())
    with pytest.raises(ValueError, match="0 captioned photos that this head was not trained on"):
        evaluate(head, store)


@pytest.mark.slow
def test_drift_and_recalibration(
    run_sunstone, tmp_path, captioned_directory, states, head_directory, tiny_backbone, monkeypatch
):
    compute_states = Backbone.compute_image_states
    shift = 300 * torch.arange(96.0).cos()
    monkeypatch.setattr(Backbone, "compute_image_states", lambda self, images: compute_states(self, images) + shift)
    run_sunstone(
        "extract", captioned_directory, other := tmp_path / "other", "--backbone", tiny_backbone, "--dtype", "float32"
    )
    run_sunstone("recalibrate", head_directory, other, tmp_path / "moved")
    original_recall, drifted_recall, recalibrated_recall = (
        evaluate(SunstoneHead.from_pretrained(head), Store(store))["image_to_text"][1]
        for head, store in ((head_directory, states), (head_directory, other), (tmp_path / "moved", other))
    )
    assert drifted_recall < recalibrated_recall == original_recall
    monkeypatch.setattr(published_recipe, "MAX_EPOCHS", 30)
    weights = set()
    for recipe, *options in (["v1"], ["v2"], ["v3", "--drift", other]):
        run_sunstone("train", states, tmp_path / recipe, "--recipe", recipe, *options)
        head = SunstoneHead.from_pretrained(tmp_path / recipe)
        assert [view.pooling for view in (*head.config.image_views, *head.config.text_views)] == ["mean", "last"]
        weights.add(head.image.weight.sum().item())
    assert len(weights) == 3
    run_sunstone("train", states, tmp_path / "new", "--recipe", "v3", expected_error="--drift")


def test_outputs_overwrite_only_when_requested(run_sunstone, states, head_directory, captioned_directory, tmp_path):
    run_sunstone("train", states, head_directory, expected_error="already exists")
    run_sunstone("train", states, captioned_directory, "--overwrite", expected_error="not a Sunstone head")
    head = shutil.copytree(head_directory, tmp_path / "head")
    run_sunstone("recalibrate", head, states, head, "--overwrite", expected_error="is the input")
    run_sunstone(
        "train", shutil.copytree(states, head / "states"), head, "--overwrite", expected_error="contains the input"
    )
    (notes := head / "text_encoder/notes.txt").parent.mkdir()
    notes.write_text("mine")
    run_sunstone("train", states, head, "--recipe", "cosine", "--overwrite")
    SunstoneHead.from_pretrained(head_directory).save_pretrained(head)
    assert notes.read_text() == "mine" and Store(head / "states").list_photos()
