"""Fine-tuning losses. Each takes a batch's texts as one row-major column, so the model runs once per step."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from sentence_transformers.sentence_transformer.losses import CoSENTLoss
from sentence_transformers.util import all_gather, get_rank, get_world_size
from torch import Tensor, nn

_LOGIT_SCALE = 20.0  # a temperature of 0.05


def _gather_rows(rows: Tensor) -> Tensor:
    return all_gather(rows, with_grad=rows.requires_grad) if get_world_size() > 1 else rows


class MatryoshkaLoss(nn.Module):
    """A weighted sum of losses on prefixes of the vectors. `prefix_weights` maps each width to its weight."""

    def __init__(self, model: nn.Module, prefix_weights: Mapping[int, float]) -> None:
        super().__init__()
        self.model = model
        self.prefix_weights = prefix_weights

    def forward(self, features: Sequence[dict[str, Tensor]], labels: Tensor) -> Tensor:
        vectors = self.model(features[0])["sentence_embedding"].unflatten(0, (len(labels), -1))
        losses = [
            weight * self.compute_prefix_loss(vectors[..., :width], labels)
            for width, weight in self.prefix_weights.items()
        ]
        return torch.stack(losses).sum()

    def compute_prefix_loss(self, vectors: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss for `vectors` of shape [examples, texts per example, width]."""
        raise NotImplementedError


class RankingLoss(MatryoshkaLoss):
    """InfoNCE from each anchor to its positive, with the positives and negatives of all processes as candidates.

    With `symmetric`, it averages that with the loss from positive to anchor, and anchors are candidates too.

    The labels are text ids. The texts of a pair that shares a text with the current pair are masked as false
    negatives, so data in which many questions have one answer needs no special batching.
    """

    def __init__(self, model: nn.Module, prefix_weights: Mapping[int, float], symmetric: bool = False) -> None:
        super().__init__(model, prefix_weights)
        self.symmetric = symmetric

    def compute_prefix_loss(self, vectors: Tensor, labels: Tensor) -> Tensor:
        vectors = F.normalize(vectors, dim=2)
        candidates = _gather_rows(vectors).flatten(0, 1)
        text_ids = _gather_rows(labels)
        candidate_indices = torch.arange(text_ids.numel(), device=text_ids.device).view_as(text_ids)
        local_indices = candidate_indices.split(len(labels))[get_rank()]
        pairs_overlap = (labels[:, None, :2, None] == text_ids[None, :, None, :2]).flatten(2).any(2)
        pair_contains = (text_ids[:, :2, None] == text_ids.flatten()).any(1)
        is_known_match = (pairs_overlap.float() @ pair_contains.float()).bool()

        def compute_info_nce(query_column: int, target_column: int) -> Tensor:
            targets = local_indices[:, target_column]
            is_masked = is_known_match.scatter(1, targets[:, None], False)
            if not self.symmetric:
                is_masked[:, candidate_indices[:, query_column]] = True
            logits = _LOGIT_SCALE * vectors[:, query_column] @ candidates.T
            return F.cross_entropy(logits.masked_fill(is_masked, -torch.inf), targets)

        return (compute_info_nce(0, 1) + compute_info_nce(1, 0)) / 2 if self.symmetric else compute_info_nce(0, 1)


class ScoreLoss(MatryoshkaLoss):
    """CoSENT, which uses only the order of the scores, plus `mse_weight` times the cosine's squared error."""

    def __init__(self, model: nn.Module, prefix_weights: Mapping[int, float], mse_weight: float = 0.0) -> None:
        super().__init__(model, prefix_weights)
        self.cosent = CoSENTLoss(model, scale=_LOGIT_SCALE)
        self.mse_weight = mse_weight

    def compute_prefix_loss(self, vectors: Tensor, labels: Tensor) -> Tensor:
        first, second = vectors.unbind(1)
        loss = self.cosent.compute_loss_from_embeddings([first, second], labels)
        if self.mse_weight:
            loss = loss + self.mse_weight * F.mse_loss(F.cosine_similarity(first, second), labels)
        return loss
