"""The authors' training recipe: v1, v2 (jitter) and v3 (drift), and their untrained baseline."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from tqdm.auto import trange

from ..sunstone_head import SideMap
from .pairs import Pairs, compute_info_nce, compute_ranks

WIDTH = 1024
TEMPERATURE = 0.05
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 1e-4
BATCH_SIZE = 256
MAX_EPOCHS = 300
PATIENCE = 25

Augmentation = Callable[[Tensor], Tensor]


def fit_centered_cosine(pairs: Pairs) -> tuple[SideMap, SideMap]:
    identity = torch.eye(pairs.images.shape[-1])
    return SideMap(identity, pairs.images.flatten(1).mean(0)), SideMap(identity, pairs.texts.flatten(1).mean(0))


def compute_jitter_length(mean: Tensor) -> float:
    """Return the published 30 for a `mean` of norm 115 to 137, scaled linearly with the norm outside that range."""
    return (30 * mean.norm() / mean.norm().clamp(115, 137)).item()


def make_jitter_augmentation(max_norm: float) -> Augmentation:
    """Create the v2 augmentation: add one vector of random direction and norm U(0, `max_norm`) to all rows."""
    return lambda states: states + normalize(torch.randn(states.shape[1]), dim=0) * torch.rand(()) * max_norm


def make_drift_augmentation(residuals: Tensor) -> Augmentation:
    """Create the v3 augmentation: in half of the batches, add a random residual times U(0, 1.5) to each row."""

    def augment(states: Tensor) -> Tensor:
        if torch.rand(()) >= 0.5:
            return states
        return states + residuals[torch.randint(len(residuals), (len(states),))] * torch.rand(len(states), 1) * 1.5

    return augment


@torch.enable_grad()
def fit_published(
    training: Pairs,
    validation: Pairs,
    augmentations: tuple[Augmentation, Augmentation] | None = None,
    width: int = WIDTH,
) -> tuple[SideMap, SideMap]:
    """Train with InfoNCE on first captions from random weights. Return the epoch with the best image-to-text R@1."""
    states = training.images.flatten(1), training.texts[training.first_caption_indices].flatten(1)
    means = [side.mean(0) for side in states]
    centered = [side - mean for side, mean in zip(states, means, strict=True)]
    maps = nn.ModuleList(nn.Linear(side.shape[1], width) for side in states)
    optimizer = torch.optim.AdamW(maps.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    @torch.no_grad()
    def compute_validation_recall() -> float:
        images = normalize(maps[0](validation.images.flatten(1) - means[0]), dim=1)
        texts = normalize(maps[1](validation.texts.flatten(1) - means[1]), dim=1)
        return (
            (compute_ranks(images @ texts.T, torch.arange(len(images)), validation.photo_indices) == 0)
            .float()
            .mean()
            .item()
        )

    best_maps: Any
    best_maps = maps
    best_recall = -1.0
    best_epoch = 0
    for epoch in trange(MAX_EPOCHS, desc="Training", unit="epoch", disable=None, leave=False):
        for rows in torch.randperm(len(training)).split(BATCH_SIZE):
            images = centered[0][rows]
            texts = centered[1][rows]
            if augmentations:
                images = augmentations[0](images)
                texts = augmentations[1](texts)
            optimizer.zero_grad()
            compute_info_nce(maps[0](images), maps[1](texts), TEMPERATURE).backward()
            optimizer.step()
        if (recall := compute_validation_recall()) > best_recall:
            best_maps = deepcopy(maps)
            best_recall = recall
            best_epoch = epoch
        elif epoch - best_epoch >= PATIENCE:
            break
    image, text = (SideMap(linear.weight, mean, linear.bias) for linear, mean in zip(best_maps, means, strict=True))
    return image, text
