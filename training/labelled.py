"""Fine-tuning on labelled texts: class prototypes, their loss, and data augmentation."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..formulas import rotate_pairs
from .examples import Examples, join_examples
from .pair_losses import MatryoshkaLoss

_MAX_TEXTS_PER_PROTOTYPE = 200
_WORD_DROPOUT = 0.12
_PHASE_NOISE_STD = 0.5  # in radians
_LOGIT_SCALE = 12.0
_PROTOTYPE_WHITENING = 0.25  # 0 only centres the prototypes, and 1 makes them equidistant


class ClassLoss(MatryoshkaLoss):
    """Cross-entropy over each text's cosines with fixed class prototypes, plus its cosine distance to its own.

    The labels are class indices. The distance term makes each class compact, for nearest-neighbour classification.
    A text's loss depends on no other text, so batches can be sharded freely.
    A batch's `phase_noise` feature, [B, L, D/2], rotates the token vectors before the first block.
    """

    prototypes: Tensor

    def __init__(self, model: SentenceTransformer, prefix_weights: Mapping[int, float], prototypes: Tensor) -> None:
        super().__init__(model, prefix_weights)
        self.register_buffer("prototypes", prototypes)
        # The trainer may replace `self.model` with a wrapper, so keep the block's method.
        self._register_input_hook = model.transformers_model.blocks[0].register_forward_pre_hook

    def forward(self, features: Sequence[dict[str, Tensor]], labels: Tensor) -> Tensor:
        noise = features[0].pop("phase_noise")

        def add_noise(block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            x, layout, *other_arguments = arguments
            return rotate_pairs(x, layout.pack(noise)), layout, *other_arguments

        with self._register_input_hook(add_noise):
            return super().forward(features, labels)

    def compute_prefix_loss(self, vectors: Tensor, labels: Tensor) -> Tensor:
        cosines = F.normalize(vectors[:, 0], dim=1) @ F.normalize(self.prototypes[:, : vectors.shape[2]], dim=1).T
        distance = 1 - cosines.gather(1, labels[:, None]).mean()
        return F.cross_entropy(_LOGIT_SCALE * cosines, labels) + distance


def compute_class_prototypes(vectors: Tensor, classes: Tensor) -> Tensor:
    """Return the class means, centred and partly whitened: similar classes separate, but remain nearest neighbours."""
    means = F.normalize(vectors.new_zeros(int(classes.max()) + 1, vectors.shape[1]).index_add_(0, classes, vectors))
    left, singular_values, right = torch.linalg.svd(means - means.mean(0), full_matrices=False)
    return F.normalize(left * singular_values ** (1 - _PROTOTYPE_WHITENING) @ right)


def create_class_loss(
    model: SentenceTransformer, examples: Examples, prefix_weights: Mapping[int, float], seed: int
) -> ClassLoss:
    """Create the loss, with prototypes from the starting model's vectors for a sample of each class."""
    classes = examples.compute_targets()
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    by_class = np.split(shuffled[classes[shuffled].argsort(kind="stable")], np.bincount(classes).cumsum()[:-1])
    sample = np.concatenate([indices[:_MAX_TEXTS_PER_PROTOTYPE] for indices in by_class])
    vectors = torch.from_numpy(model.encode(examples.select(sample).get_texts(0), batch_size=128))
    prototypes = compute_class_prototypes(vectors, torch.from_numpy(classes[sample]))
    return ClassLoss(model, prefix_weights, prototypes.to(model.device))


def add_label_names(examples: Examples) -> Examples:
    """Add each label as one more example of its class, unless it looks like an id: a single letter, or with a digit."""
    assert examples.labels is not None
    names = {label: " ".join(re.findall(r"[^\s_/.-]+", label)) for label in sorted(set(examples.labels))}
    names = {label: name for label, name in names.items() if len(name) > 1 and not re.search(r"\d", name)}
    if not names:
        return examples
    rows = np.arange(len(names))[:, None]
    return join_examples([examples, Examples(list(names.values()), rows, labels=np.array(list(names), object))])


def apply_word_dropout(text: str, seed: Sequence[int]) -> str:
    """Drop random words to prevent memorization. Return `text` unchanged if none would remain."""
    words = text.split()
    remaining = list(compress(words, np.random.default_rng(seed).random(len(words)) >= _WORD_DROPOUT))
    return " ".join(remaining) if 0 < len(remaining) < len(words) else text


def sample_phase_noise(mask: Tensor, pair_count: int, seeds: Sequence[Sequence[int]]) -> Tensor:
    """Return Gaussian noise [B, L, pair_count]. A text's values depend only on its seed, and not on the padding."""
    noise = np.zeros((*mask.shape, pair_count), np.float32)
    for row, is_token, seed in zip(noise, mask.bool().numpy(), seeds, strict=True):
        row[is_token] = _PHASE_NOISE_STD * np.random.default_rng([*seed, 1]).standard_normal(
            (is_token.sum(), pair_count), np.float32
        )
    return torch.from_numpy(noise)
