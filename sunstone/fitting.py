"""Training, evaluation and recalibration of a head on a store of states."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from ..files.parameters import format_parameter
from ..sunstone_head import SideMap, SunstoneHead, View
from .default_recipe import (
    FEW_SHOT_HYPERPARAMETERS,
    MIN_PHOTOS,
    TrainingStates,
    fit_default,
    make_validation_folds,
    select_hyperparameters,
    select_views,
)
from .embedder import compute_encoder_states, load_text_encoder
from .pairs import Pairs, compute_recalls
from .progress import log_message
from .published_recipe import (
    compute_jitter_length,
    fit_centered_cosine,
    fit_published,
    make_drift_augmentation,
    make_jitter_augmentation,
)
from .store import CaptionedPhoto, Store
from .text_side import distill_text_encoder

RECIPES = ("default", "v1", "v2", "v3", "cosine")
_VIEW_SELECTION_SAMPLE_SIZE = 1500
_MAX_CALIBRATION_STATES = 5000
_RECOMMENDED_CALIBRATION_STATES = 150

Views = tuple[tuple[View, ...], tuple[View, ...]]


@dataclass(frozen=True)
class TrainOptions:
    recipe: str = "default"
    text_encoder: Any = None  # a SentenceTransformer that replaces the backbone for texts
    drift: Store | None = None  # v3: states of the same photos and captions from another runtime
    jitter: float | None = None  # v2: the maximum shift norm; by default, scaled from the published 30
    views: Views | None = None  # by default, selected on validation photos
    extra_texts: Sequence[str] = ()  # unpaired texts that have a state in the store
    seed: int = 0

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise ValueError(f"recipe must be one of {', '.join(RECIPES)}, got {self.recipe!r}")
        if (self.recipe == "v3") != (self.drift is not None):
            raise ValueError(
                f"{format_parameter('drift')}, the states of the same photos from another runtime, is required by "
                f"recipe v3 and invalid with the others; got recipe {self.recipe}"
            )
        if self.jitter is not None and not (self.recipe == "v2" and 0 <= self.jitter < torch.inf):
            raise ValueError(
                f"{format_parameter('jitter')} must be finite and >= 0, and requires recipe v2; "
                f"got {self.jitter} with recipe {self.recipe}"
            )
        if self.text_encoder is not None and self.recipe != "default":
            raise ValueError(f"{format_parameter('text_encoder')} requires the default recipe, got {self.recipe}")


def load_pairs(store: Store, photos: Sequence[CaptionedPhoto], views: Views) -> Pairs:
    images = store.get_states("image", [photo.digest for photo in photos], views[0])
    return Pairs(images, store.get_states("text", _list_captions(photos), views[1]), _count_captions(photos))


def select_training_photos(store: Store, descriptions: bool = False) -> list[CaptionedPhoto]:
    return [photo for photo in store.list_captioned_photos(descriptions) if not photo.is_test]


@torch.no_grad()
def train(
    store: Store, options: TrainOptions | None = None, photos: Sequence[CaptionedPhoto] | None = None
) -> SunstoneHead:
    """Fit a head on `photos`, by default all captioned photos outside the test split. Validation uses a subset."""
    options = options or TrainOptions()
    if photos is None:
        photos = select_training_photos(store, descriptions=True)
    if len(photos) < (1 if options.extra_texts else MIN_PHOTOS):
        raise ValueError(
            f"training needs {MIN_PHOTOS} captioned photos outside the test split, "
            f"but {store.directory} has {len(photos)}"
        )
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(options.seed)
        views = options.views or _select_views(store, photos, options.recipe)
        torch.random.default_generator.manual_seed(options.seed)
        pairs = load_pairs(store, photos, views)
        encoder = options.text_encoder
        if options.recipe == "default":
            image, text = _fit_default(store, pairs, views, options)
        else:
            image, text = _fit_published(store, photos, pairs, views, options)
        if encoder is not None:
            targets = text(pairs.texts.flatten(1))
            images = image(pairs.images.flatten(1))
            encoder, text = distill_text_encoder(encoder, _list_captions(photos), targets, images[pairs.photo_indices])
    config = replace(store.config, image_views=views[0], text_views=views[1] if encoder is None else ())
    head = SunstoneHead(image, text, config, encoder)
    head.trained_on = torch.tensor(
        [_get_photo_id(photo) for photo in photos if not photo.is_generated], dtype=torch.int64
    )
    return head


def _select_views(store: Store, photos: Sequence[CaptionedPhoto], recipe: str) -> Views:
    image_views = store.config.image_views
    text_views = store.config.text_views
    if recipe in ("v1", "v2", "v3"):
        image_views = tuple(view for view in image_views if view.pooling == "mean")
        text_views = tuple(view for view in text_views if view.pooling == "last")
    if len(photos) < MIN_PHOTOS:  # an early, a middle and a late layer
        common_views = sorted(set(image_views) & set(text_views))
        selected = tuple(sorted({common_views[0], common_views[(len(common_views) - 1) // 2], common_views[-1]}))
        return selected, selected
    sample = [photos[row] for row in torch.randperm(len(photos))[:_VIEW_SELECTION_SAMPLE_SIZE].tolist()]
    pairs = load_pairs(store, sample, (image_views, text_views))
    return select_views(
        pairs, image_views, text_views, max_views=3 if recipe == "default" else 1, trained=recipe != "cosine"
    )


def _fit_default(store: Store, pairs: Pairs, views: Views, options: TrainOptions) -> tuple[SideMap, SideMap]:
    examples = TrainingStates(
        pairs, store.get_states("text", options.extra_texts, views[1]) if options.extra_texts else None
    )
    return fit_default(
        examples, select_hyperparameters(examples) if len(pairs) >= MIN_PHOTOS else FEW_SHOT_HYPERPARAMETERS
    )


def _fit_published(
    store: Store, photos: Sequence[CaptionedPhoto], pairs: Pairs, views: Views, options: TrainOptions
) -> tuple[SideMap, SideMap]:
    if options.recipe == "cosine":
        return fit_centered_cosine(pairs)
    is_validation = make_validation_folds(len(pairs))[0]
    training = pairs.select(~is_validation)
    augmentations = None
    if options.recipe == "v2":
        means = training.images.mean(0), training.texts[training.first_caption_indices].mean(0)
        image, text = (
            make_jitter_augmentation(compute_jitter_length(mean) if options.jitter is None else options.jitter)
            for mean in means
        )
        augmentations = image, text
    elif options.drift:
        training_photos = [
            photo for photo, is_held_out in zip(photos, is_validation.tolist(), strict=True) if not is_held_out
        ]
        image, text = map(make_drift_augmentation, _compute_residuals(store, options.drift, training_photos, views))
        augmentations = image, text
    return fit_published(training, pairs.select(is_validation), augmentations)


def _compute_residuals(reference: Store, other: Store, photos: Sequence[CaptionedPhoto], views: Views) -> list[Tensor]:
    other.check_config(replace(reference.config, image_views=views[0], text_views=views[1]), any_build=True)
    residuals = []
    for side, keys, side_views in (
        ("image", [photo.digest for photo in photos], views[0]),
        ("text", _list_captions(photos), views[1]),
    ):
        common_keys = sorted(other.get_keys(side).intersection(keys))
        if not common_keys:
            raise ValueError(f"{other.directory} has no {side} state for any of the training photos")
        drifted_states, reference_states = (
            store.get_states(side, common_keys, side_views).flatten(1) for store in (other, reference)
        )
        if drifted_states.shape != reference_states.shape:
            raise ValueError(
                f"{other.directory} has states of width {drifted_states.shape[1]}, not {reference_states.shape[1]}"
            )
        residuals.append(drifted_states - reference_states)
    return residuals


def select_evaluation_photos(store: Store, head: SunstoneHead) -> list[CaptionedPhoto]:
    """Return the test split or, if there is none, all captioned photos, excluding those that `head` was trained on."""
    photos = store.list_captioned_photos()
    trained_ids = set(head.trained_on.tolist())
    held_out_photos = [
        photo
        for photo in [photo for photo in photos if photo.is_test] or photos
        if _get_photo_id(photo) not in trained_ids
    ]
    if len(held_out_photos) < 2:
        raise ValueError(
            f"{store.directory} has {len(held_out_photos)} captioned photos that this head was not trained on: "
            "at least 2 are required. Assign photos to the split `test` before training, or extract another directory"
        )
    return held_out_photos


def evaluate(
    head: SunstoneHead, store: Store, photos: Sequence[CaptionedPhoto] | None = None, any_build: bool = False
) -> dict[str, dict[int, float]]:
    """Compute R@1, R@5 and R@10 in each retrieval direction."""
    store.check_config(head.config, any_build)
    photos = select_evaluation_photos(store, head) if photos is None else photos
    if head.text_encoder is None:
        texts = store.get_states("text", _list_captions(photos), head.config.text_views).flatten(1)
    else:
        texts = compute_encoder_states(load_text_encoder(head), _list_captions(photos))
    images = compute_image_vectors(head, store, [photo.digest for photo in photos])
    return compute_recalls(images, head.encode_texts(texts), _count_captions(photos))


def compute_image_vectors(head: SunstoneHead, store: Store, digests: Sequence[str]) -> Tensor:
    vectors = torch.empty(len(digests), head.image.out_features)
    for block, batch in zip(vectors.split(4096), batched(digests, 4096, strict=False), strict=True):
        block.copy_(head.encode_images(store.get_states("image", batch, head.config.image_views).flatten(1)))
    return vectors


def recalibrate(head: SunstoneHead, store: Store, images_only: bool = False, any_build: bool = False) -> SunstoneHead:
    """Set the means of `head`, in place, to those of the store's photos and captions outside the test split."""
    store.check_config(head.config, any_build)
    test_digests = {photo.digest for photo in store.list_captioned_photos() if photo.is_test}
    keys = {"image": sorted({photo.digest for photo in store.list_photos()} - test_digests)}
    if head.config.text_views and not images_only and (texts := _list_captions(select_training_photos(store))):
        keys["text"] = texts
    states = {}
    for side, side_keys in keys.items():
        if len(side_keys) < _RECOMMENDED_CALIBRATION_STATES:
            log_message(
                f"the {side} mean is estimated from only {len(side_keys)} states: "
                f"{_RECOMMENDED_CALIBRATION_STATES} are recommended"
            )
        sample = side_keys[:: len(side_keys) // _MAX_CALIBRATION_STATES + 1]
        states[f"{side}_states"] = store.get_states(side, sample, getattr(head.config, f"{side}_views")).flatten(1)
    head.recalibrate(**states)
    head.config = replace(head.config, backbone=store.config.backbone)
    return head


def _list_captions(photos: Sequence[CaptionedPhoto]) -> list[str]:
    return [text for photo in photos for text in photo.texts]


def _count_captions(photos: Sequence[CaptionedPhoto]) -> Tensor:
    return torch.tensor([len(photo.texts) for photo in photos])


def _get_photo_id(photo: CaptionedPhoto) -> int:
    return int(photo.digest[:15], 16)
