"""The loss that pulls a student's vectors toward their targets."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Matryoshka terms: the weight of each prefix of the vector, so that `truncate_dim` stays useful.
PREFIX_WEIGHTS = {128: 0.15, 64: 0.1}
RANKING_WEIGHT = 0.3
RANKING_SCALE = 20.0


def get_prefix_weights(width: int) -> dict[int, float]:
    """Return weights that sum to one, for the whole vector and each shorter prefix."""
    weights = {width: 1.0} | {prefix: weight for prefix, weight in PREFIX_WEIGHTS.items() if prefix < width}
    return {prefix: weight / sum(weights.values()) for prefix, weight in weights.items()}


def _compute_log_probs(vectors: Tensor, memory_bank: Tensor) -> Tensor:
    """For each text, return the log softmax of its similarities to the batch's other texts and to `memory_bank`."""
    unit = F.normalize(vectors)
    scores = RANKING_SCALE * unit @ torch.cat((unit, F.normalize(memory_bank))).T
    # This excludes a text's own score. A far lower value would make `exp` underflow, which is slow on a CPU.
    scores.diagonal().fill_(-2 * RANKING_SCALE)
    return scores.log_softmax(1)


def compute_distillation_losses(
    vectors: Tensor, targets: Tensor, semantic_dim: int, memory_bank: tuple[Tensor, Tensor]
) -> Tensor:
    """Return each text's cosine distance to its target, plus the divergence of their rankings of the other texts.

    Only the first `semantic_dim` values have targets. The others match exact words, and learn from the ranking alone.
    `memory_bank` holds the vectors and targets of past batches, which give a small batch more texts to rank.
    """
    target_log_probs = _compute_log_probs(targets, memory_bank[1])
    target_probs = target_log_probs.exp()
    terms = []
    for width, weight in get_prefix_weights(vectors.shape[1]).items():
        target_width = min(width, semantic_dim)
        distances = 1 - F.cosine_similarity(vectors[:, :target_width], targets[:, :target_width])
        log_probs = _compute_log_probs(vectors[:, :width], memory_bank[0][:, :width])
        divergences = (target_probs * (target_log_probs - log_probs)).sum(1)
        terms.append(weight * (distances + RANKING_WEIGHT * divergences))
    return torch.stack(terms).sum(0)
