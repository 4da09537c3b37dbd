"""Closed-form linear projections into a shared space.

The default recipe concatenates two kinds. Canonical maps are fitted on image-caption pairs by CCA. Aligned maps need no
pairs, because a vision-language model's image and text states are already aligned within a layer.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .pairs import Pairs

_MAX_AXES = 512
_DAMPED_AXIS_COUNT = 64
_DAMPING_THRESHOLD = 10.0  # aligned maps damp axes whose variance exceeds this multiple of the mean
_MAX_ROWS = 20_000  # sample size for estimating principal axes


class Projections(NamedTuple):
    """The [state width, shared width] matrices that are applied to centered states."""

    image: Tensor
    text: Tensor

    def concatenate(self, other: Projections, other_weight: float) -> Projections:
        """Concatenate both projections, so that `other` contributes the fraction `other_weight` of the score."""
        return Projections(
            *(
                torch.cat([(1 - other_weight) ** 0.5 * a, other_weight**0.5 * b], 1)
                for a, b in zip(self, other, strict=True)
            )
        )


def compute_principal_axes(rows: Tensor, axis_count: int) -> tuple[Tensor, Tensor]:
    """Return the top `axis_count` principal axes of centered `rows`, as columns, and their variances."""
    rows = _subsample_rows(rows)
    if rows.shape[1] <= min(len(rows), 4 * axis_count):
        variances, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
        return axes.flip(1)[:, :axis_count], variances.flip(0)[:axis_count].clamp(min=0)
    _, values, axes = torch.svd_lowrank(rows, q=min(axis_count, *rows.shape), niter=1)
    return axes, values.square() / len(rows)


def _subsample_rows(rows: Tensor) -> Tensor:
    return rows[:: -(-len(rows) // _MAX_ROWS)]


class ModalityStatistics:
    """One modality's training states, [rows, views, width], with their mean and principal axes."""

    def __init__(self, states: Tensor, max_axes: int = _MAX_AXES) -> None:
        self.view_count = states.shape[1]
        self.max_axes = max_axes
        self.mean = states.flatten(1).mean(0)
        self.centered = self.center(states)

    def center(self, states: Tensor) -> Tensor:
        return states.flatten(1) - self.mean

    def normalize_output_scale(self, matrix: Tensor) -> Tensor:
        """Scale `matrix` so that its outputs on the training states have a mean squared norm of 1."""
        rms_norm = (_subsample_rows(self.centered) @ matrix).square().sum(1).mean().sqrt()
        return matrix / rms_norm if rms_norm > 0 else matrix

    @cached_property
    def standardized_axes(self) -> tuple[Tensor, Tensor]:
        """The projection onto the principal axes of the standardized states, and the variance along each."""
        std = self.centered.square().mean(0).sqrt()
        scale = torch.where(std > 1e-5 * self.mean.abs(), 1 / std, 0)  # ignore constant features
        axes, variances = compute_principal_axes(_subsample_rows(self.centered) * scale, self.max_axes)
        return axes * scale[:, None], variances

    def compute_whitening(self, ridge: float) -> Tensor:
        axes, variances = self.standardized_axes
        return axes * (variances + ridge).rsqrt()

    @cached_property
    def _damping_factors(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        factors = []
        for view in _subsample_rows(self.centered).chunk(self.view_count, 1):
            axes, variances = compute_principal_axes(view, _DAMPED_AXIS_COUNT)
            total_variance = view.square().sum(1).mean().clamp(min=1e-20)
            gains = (1 + variances * view.shape[1] / (_DAMPING_THRESHOLD * total_variance)).rsqrt()
            rms_norm = (total_variance - (variances * (1 - gains.square())).sum()).clamp(min=1e-20).sqrt()
            factors.append((axes, 1 - gains, rms_norm))
        return factors

    def damp_principal_axes(self, rows: Tensor) -> Tensor:
        """Damp each view's dominant axes and scale the view to unit RMS norm. The map is linear and symmetric."""
        views = zip(rows.chunk(self.view_count, 1), self._damping_factors, strict=True)
        return torch.cat(
            [
                (view - (view @ axes * attenuations) @ axes.T) / rms_norm
                for view, (axes, attenuations, rms_norm) in views
            ],
            1,
        )


def fit_canonical_maps(
    image: ModalityStatistics, text: ModalityStatistics, pairs: Pairs, ridge: float, width: int
) -> Projections:
    """Fit ridge CCA on all captions, weighting each direction by its correlation. `text` may end in unpaired rows."""
    mean_captions = torch.zeros(len(pairs), len(text.mean)).index_add(
        0, pairs.photo_indices, text.centered[: len(pairs.texts)]
    )
    mean_captions /= pairs.caption_counts[:, None]
    whitenings = image.compute_whitening(ridge), text.compute_whitening(ridge)
    covariance = (image.centered @ whitenings[0]).T @ (mean_captions @ whitenings[1]) / len(pairs)
    left, correlations, right = torch.svd_lowrank(covariance, q=min(width, *covariance.shape), niter=3)
    return Projections(
        image.normalize_output_scale(whitenings[0] @ left * correlations),
        text.normalize_output_scale(whitenings[1] @ right * correlations),
    )


def fit_aligned_maps(image: ModalityStatistics, text: ModalityStatistics, width: int) -> Projections:
    """Approximate the damped cosine between same-layer image and text views, in their top `width` principal axes."""
    sides = [side.damp_principal_axes(_subsample_rows(side.centered)) for side in (image, text)]
    axes, _ = compute_principal_axes(torch.cat([rows / len(rows) ** 0.5 for rows in sides]), width)
    return Projections(*(side.normalize_output_scale(side.damp_principal_axes(axes.T).T) for side in (image, text)))


def fit_ridge_regression(source: ModalityStatistics, targets: Tensor, ridge: float) -> Tensor:
    """Return the ridge regression matrix from the centered states of `source` to `targets`."""
    whitening = source.compute_whitening(ridge)
    return source.normalize_output_scale(whitening @ ((source.centered @ whitening).T @ targets))
