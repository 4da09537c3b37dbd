"""A new student's token table with radii. It trains in Cartesian form, where a pair can pass through zero."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configuration_grt import GRTConfig
from ..embedding_grt import PhaseEmbedding
from ..formulas import from_polar
from .student_init import get_content_pair_mask, normalize_token_vectors, set_token_vectors


def _as_complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.contiguous().unflatten(1, (-1, 2)))


class TrainableEmbedding(nn.Module):
    """Replace a `PhaseEmbedding`: every phase is zero, and `apply_radii` multiplies by the token's whole vector."""

    is_content: Tensor

    def __init__(self, embedding: PhaseEmbedding, config: GRTConfig) -> None:
        super().__init__()
        self.num_embeddings = embedding.num_embeddings
        self.log_magnitude = embedding.log_magnitude
        ids = torch.arange(self.num_embeddings, device=self.log_magnitude.device)
        self.vectors = nn.Parameter(embedding.apply_radii(from_polar(embedding.phase_angles.data, 1.0), ids))
        self.register_buffer("is_content", get_content_pair_mask(config).to(ids.device), persistent=False)

    def look_up(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return self.vectors.new_zeros(len(ids), len(self.is_content)), self.log_magnitude.index_select(0, ids)

    def apply_radii(self, x: Tensor, ids: Tensor) -> Tensor:
        unique_ids, inverse = ids.unique(return_inverse=True)
        vectors = normalize_token_vectors(F.embedding(unique_ids, self.vectors, sparse=True), self.is_content)
        return torch.view_as_real(_as_complex(x) * _as_complex(vectors.index_select(0, inverse))).flatten(1)

    @torch.no_grad()
    def quantize(self) -> PhaseEmbedding:
        embedding = PhaseEmbedding(self.num_embeddings, self.vectors.shape[1], has_radii=True).to(self.vectors.device)
        embedding.log_magnitude = self.log_magnitude
        set_token_vectors(embedding, self.vectors, self.is_content)
        return embedding
