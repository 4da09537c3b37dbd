"""In-memory states of captioned photos, and retrieval metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

_MAX_SCORES_PER_BLOCK = 1 << 24


@dataclass(frozen=True)
class Pairs:
    images: Tensor  # [photos, views, width]
    texts: Tensor  # [captions, views, width], grouped by photo, in photo order
    caption_counts: Tensor  # [photos]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def photo_indices(self) -> Tensor:
        """The index of each caption's photo."""
        return torch.repeat_interleave(self.caption_counts)

    @property
    def first_caption_indices(self) -> Tensor:
        """The index of each photo's first caption."""
        return self.caption_counts.cumsum(0) - self.caption_counts

    def select(self, mask: Tensor) -> Self:
        return type(self)(self.images[mask], self.texts[mask[self.photo_indices]], self.caption_counts[mask])

    def select_views(self, image_views: Sequence[int], text_views: Sequence[int]) -> Self:
        return type(self)(self.images[:, image_views], self.texts[:, text_views], self.caption_counts)


def compute_ranks(scores: Tensor, query_photos: Tensor, candidate_photos: Tensor) -> Tensor:
    """Count, for each row of `scores`, the irrelevant candidates that score at least as high as every relevant one."""
    is_relevant = query_photos[:, None] == candidate_photos
    best_relevant_scores = scores.where(is_relevant, -torch.inf).amax(1, keepdim=True)
    return (~(scores < best_relevant_scores) & ~is_relevant).sum(1)


def compute_mean_reciprocal_rank(scores: Tensor, photo_indices: Tensor) -> float:
    """Average the MRR of [photos, captions] `scores` over both directions. It has lower variance than R@1."""
    photos = torch.arange(len(scores))
    direction_ranks = compute_ranks(scores, photos, photo_indices), compute_ranks(scores.T, photo_indices, photos)
    return sum((1 / (1 + ranks)).mean().item() for ranks in direction_ranks) / 2


def compute_cosines(images: Tensor, texts: Tensor) -> Tensor:
    return normalize(images, dim=1) @ normalize(texts, dim=1).T


def compute_info_nce(images: Tensor, texts: Tensor, temperature: float) -> Tensor:
    """Compute the symmetric InfoNCE loss with in-batch negatives."""
    logits = compute_cosines(images, texts) / temperature
    targets = torch.arange(len(images))
    return (cross_entropy(logits, targets) + cross_entropy(logits.T, targets)) / 2


def compute_recalls(images: Tensor, texts: Tensor, caption_counts: Tensor) -> dict[str, dict[int, float]]:
    """Compute R@1, R@5 and R@10 for unit vectors. As published, `text_to_image` uses first captions only."""
    photos = torch.arange(len(images))
    photo_indices = torch.repeat_interleave(caption_counts)

    def rank_in_blocks(queries: Tensor, query_photos: Tensor, candidates: Tensor, candidate_photos: Tensor) -> Tensor:
        block_size = max(1, _MAX_SCORES_PER_BLOCK // len(candidates))
        blocks = zip(queries.split(block_size), query_photos.split(block_size), strict=True)
        return torch.cat([compute_ranks(block @ candidates.T, ids, candidate_photos) for block, ids in blocks])

    text_ranks = rank_in_blocks(texts, photo_indices, images, photos)
    directions = {
        "image_to_text": rank_in_blocks(images, photos, texts, photo_indices),
        "text_to_image": text_ranks[caption_counts.cumsum(0) - caption_counts],
        "text_to_image_all_captions": text_ranks,
    }
    return {name: {k: (rank < k).double().mean().item() for k in (1, 5, 10)} for name, rank in directions.items()}
