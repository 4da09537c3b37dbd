"""The default recipe: closed-form maps on up to three views, refined by InfoNCE and tuned by cross-validation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout
from tqdm.auto import tqdm

from ..sunstone_head import SideMap, View
from .closed_form import ModalityStatistics, Projections, fit_aligned_maps, fit_canonical_maps
from .pairs import Pairs, compute_cosines, compute_info_nce, compute_mean_reciprocal_rank

WIDTH = 256
MIN_PHOTOS = 20  # the minimum for cross-validation
_FOLD_COUNT = 5
_TARGET_VALIDATION_SIZE = 300
_MAX_FOLD_SIZE = 1000  # in photos
_RIDGES = (0.1, 1.0, 3.0, 10.0)
_ALIGNED_WEIGHTS = (0.0, 0.3, 0.5, 0.7, 0.85)
_BATCH_SIZE = 512
_LEARNING_RATE = 1e-3
_TEMPERATURE = 0.1
_DROPOUT = 0.3
_STEPS_PER_ROUND = 10
_MAX_ROUNDS = 500
_PATIENCE = 3


@dataclass(frozen=True)
class Hyperparameters:
    ridge: float = 3.0
    aligned_weight: float = 0.7
    rounds: int = 0  # of refinement


FEW_SHOT_HYPERPARAMETERS = Hyperparameters(aligned_weight=0.95)  # CCA is unreliable below MIN_PHOTOS pairs


def make_validation_folds(photo_count: int) -> list[Tensor]:
    """Return the masks of disjoint validation folds that together cover `_TARGET_VALIDATION_SIZE` photos."""
    fold_size = min(max(photo_count // _FOLD_COUNT, 2), _MAX_FOLD_SIZE)
    fold_indices = torch.randperm(photo_count) // fold_size
    fold_count = min(photo_count // fold_size, math.ceil(_TARGET_VALIDATION_SIZE / fold_size))
    return [fold_indices == fold for fold in range(fold_count)]


def select_views(
    pairs: Pairs, image_views: Sequence[View], text_views: Sequence[View], max_views: int = 3, trained: bool = True
) -> tuple[tuple[View, ...], tuple[View, ...]]:
    """Select up to `max_views` same-layer pairs of image and text views, greedily, while validation improves.

    Candidates are scored with a small closed-form head or, if `trained` is false, with centered cosine.
    """
    candidates = [(image, text) for image, text in product(image_views, text_views) if image.layer == text.layer]
    if not candidates:
        raise ValueError("the states have no layer with the image and text poolings that this recipe needs")
    scores: dict[tuple[View, View], list[Tensor]] = {candidate: [] for candidate in candidates}
    folds = make_validation_folds(len(pairs))
    for candidate in tqdm(candidates, desc="Selecting layers", disable=None, leave=False):
        candidate_pairs = pairs.select_views([image_views.index(candidate[0])], [text_views.index(candidate[1])])
        scores[candidate] = [
            _compute_proxy_scores(candidate_pairs.select(~fold), candidate_pairs.select(fold), trained)
            for fold in folds
        ]
    photo_indices = [torch.repeat_interleave(pairs.caption_counts[fold]) for fold in folds]

    def score_candidate(group: list[tuple[View, View]]) -> float:
        summed_scores = (
            torch.stack(by_candidate).sum(0)
            for by_candidate in zip(*(scores[candidate] for candidate in group), strict=True)
        )
        return fmean(map(compute_mean_reciprocal_rank, summed_scores, photo_indices, strict=True))

    selected: list[tuple[View, View]] = []
    for _ in range(max_views):
        best = max(
            ([*selected, candidate] for candidate in candidates if candidate not in selected),
            key=score_candidate,
            default=[],
        )
        if not best or (selected and score_candidate(best) <= score_candidate(selected)):
            break
        selected = best
    return tuple(image for image, _ in sorted(selected)), tuple(text for _, text in sorted(selected))


def _compute_proxy_scores(training: Pairs, validation: Pairs, trained: bool) -> Tensor:
    image = ModalityStatistics(training.images, max_axes=128)
    text = ModalityStatistics(training.texts, max_axes=128)
    images = image.center(validation.images)
    texts = text.center(validation.texts)
    if not trained:
        return compute_cosines(images, texts)
    maps = fit_canonical_maps(image, text, training, Hyperparameters.ridge, width=64)
    aligned_scores = compute_cosines(image.damp_principal_axes(images), text.damp_principal_axes(texts))
    return compute_cosines(images @ maps.image, texts @ maps.text) + aligned_scores


class TrainingStates(NamedTuple):
    pairs: Pairs
    extra_texts: Tensor | None = None  # unpaired states that regularize the text statistics

    def select(self, mask: Tensor) -> TrainingStates:
        return TrainingStates(self.pairs.select(mask), self.extra_texts)


class _ProjectionFitter:
    """Fits projections on one set of examples, and caches what different hyperparameters share."""

    def __init__(self, examples: TrainingStates, width: int) -> None:
        self.pairs, extra_texts = examples
        self.image = ModalityStatistics(self.pairs.images)
        self.text = ModalityStatistics(
            self.pairs.texts if extra_texts is None else torch.cat([self.pairs.texts, extra_texts])
        )
        self.canonical_width = max(width * 3 // 8, 1)
        self.aligned = fit_aligned_maps(self.image, self.text, width - self.canonical_width)
        self._canonical: dict[float, Projections] = {}

    def initialize(self, hyperparameters: Hyperparameters) -> Projections:
        if (ridge := hyperparameters.ridge) not in self._canonical:
            self._canonical[ridge] = fit_canonical_maps(self.image, self.text, self.pairs, ridge, self.canonical_width)
        return self._canonical[ridge].concatenate(self.aligned, hyperparameters.aligned_weight)

    def iter_refinements(self, hyperparameters: Hyperparameters) -> Iterator[Projections]:
        """Yield the closed-form maps, then the maps after each InfoNCE round. Corrections act on whitened states."""
        initial_maps = self.initialize(hyperparameters)
        sides = (self.image, self.text)
        yield initial_maps
        whitenings = [side.normalize_output_scale(side.compute_whitening(hyperparameters.ridge)) for side in sides]
        inputs = [side.centered @ whitening for side, whitening in zip(sides, whitenings, strict=True)]
        outputs = [side.centered @ matrix for side, matrix in zip(sides, initial_maps, strict=True)]
        corrections = [torch.zeros(w.shape[1], initial_maps.image.shape[1], requires_grad=True) for w in whitenings]
        optimizer = torch.optim.Adam(corrections, lr=_LEARNING_RATE)
        caption_counts = self.pairs.caption_counts
        first_caption_indices = self.pairs.first_caption_indices
        while True:
            for _ in range(_STEPS_PER_ROUND * max(1, len(caption_counts) // (_STEPS_PER_ROUND * _BATCH_SIZE))):
                photo_indices = torch.randperm(len(caption_counts))[:_BATCH_SIZE]
                caption_indices = (
                    first_caption_indices[photo_indices]
                    + (torch.rand(len(photo_indices)) * caption_counts[photo_indices]).long()
                )
                with torch.enable_grad():
                    images, texts = (
                        outputs[side][rows] + dropout(inputs[side][rows], _DROPOUT) @ corrections[side]
                        for side, rows in enumerate((photo_indices, caption_indices))
                    )
                    optimizer.zero_grad()
                    compute_info_nce(images, texts, _TEMPERATURE).backward()
                optimizer.step()
            yield Projections(*(initial_maps[side] + whitenings[side] @ corrections[side].detach() for side in (0, 1)))

    def evaluate(self, maps: Projections, validation: Pairs) -> float:
        scores = compute_cosines(
            self.image.center(validation.images) @ maps.image, self.text.center(validation.texts) @ maps.text
        )
        return compute_mean_reciprocal_rank(scores, validation.photo_indices)


def select_hyperparameters(examples: TrainingStates, width: int = WIDTH) -> Hyperparameters:
    masks = make_validation_folds(len(examples.pairs))
    folds = [(_ProjectionFitter(examples.select(~mask), width), examples.pairs.select(mask)) for mask in masks]
    options = [Hyperparameters(*option) for option in product(_RIDGES, _ALIGNED_WEIGHTS)]
    hyperparameters = max(
        tqdm(options, desc="Selecting hyperparameters", disable=None, leave=False),
        key=lambda option: fmean(
            fitter.evaluate(fitter.initialize(option), validation) for fitter, validation in folds
        ),
    )
    validation_scores: list[float] = []
    rounds = islice(zip(*(fitter.iter_refinements(hyperparameters) for fitter, _ in folds), strict=True), _MAX_ROUNDS)
    for all_maps in tqdm(rounds, desc="Refining", unit="round", disable=None, leave=False):
        validation_scores.append(
            fmean(fitter.evaluate(maps, validation) for maps, (fitter, validation) in zip(all_maps, folds, strict=True))
        )
        best_score = max(validation_scores)
        if max(validation_scores[-_PATIENCE:]) < best_score or validation_scores.count(best_score) > _PATIENCE:
            break
    return replace(hyperparameters, rounds=validation_scores.index(max(validation_scores)))


def fit_default(
    examples: TrainingStates, hyperparameters: Hyperparameters, width: int = WIDTH
) -> tuple[SideMap, SideMap]:
    fitter = _ProjectionFitter(examples, width)
    maps = next(islice(fitter.iter_refinements(hyperparameters), hyperparameters.rounds, None))
    return SideMap(maps.image.T, fitter.image.mean), SideMap(maps.text.T, fitter.text.mean)
