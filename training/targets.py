"""Project teachers' vectors into the student's space, where they are its targets."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Each principal component is divided by its standard deviation to this power: the minor ones separate similar texts.
WHITENING = 0.3


def _to_float_tensor(vectors: np.ndarray | Tensor) -> Tensor:
    return (vectors if isinstance(vectors, Tensor) else torch.tensor(vectors)).float()


class Projection(NamedTuple):
    """An affine map from the teachers' space, followed by normalization."""

    mean: Tensor
    rotation: Tensor  # [teachers' width, student's width]
    offset: Tensor | float = 0.0

    def __call__(self, vectors: np.ndarray | Tensor) -> Tensor:
        return F.normalize((_to_float_tensor(vectors) - self.mean) @ self.rotation + self.offset, dim=1)

    def to(self, device: torch.device) -> Projection:
        return Projection(*(torch.as_tensor(field).to(device) for field in self))

    def project_tokens(self, vectors: np.ndarray | Tensor) -> Tensor:
        """Project the vectors of single-token texts, centred on their own mean, which differs from the corpus's."""
        return self._replace(mean=_to_float_tensor(vectors).mean(0))(vectors)

    @classmethod
    def from_pca(cls, vectors: np.ndarray | Tensor, width: int) -> Projection:
        """Keep the `width` principal components, partly whitened. Pad with zeros if `vectors` are narrower."""
        sample = _to_float_tensor(vectors)
        variances, axes = (result.flip(-1).float() for result in torch.linalg.eigh(sample.T.cov().double()))
        axes *= axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # the same signs from every solver
        # The lower bound keeps whitening from amplifying components with almost no variance.
        axes *= (variances / variances[0].clamp_min(1e-30)).clamp_min(1e-3) ** (-WHITENING / 2)
        return cls(sample.mean(0), F.pad(axes, (0, width - axes.shape[1])).contiguous())

    @classmethod
    def from_alignment(cls, vectors: np.ndarray | Tensor, reference_vectors: Tensor) -> Projection:
        """Rotate (Procrustes), scale and shift the PCA of `vectors` onto `reference_vectors` of the same texts."""
        pca = cls.from_pca(vectors, vectors.shape[1])
        sample = (_to_float_tensor(vectors) - pca.mean) @ pca.rotation
        offset = reference_vectors.mean(0)
        centred = reference_vectors - offset
        u, _, vh = torch.linalg.svd((sample.T @ centred).double(), full_matrices=False)
        rotation = (u @ vh).float()
        scale = centred.norm() / (sample @ rotation).norm().clamp_min(1e-30)
        return cls(pca.mean, pca.rotation @ rotation * scale, offset)
