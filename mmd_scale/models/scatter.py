"""The mean and covariance of the bulk of some rows, under a kernel in their own metric.

With D a row's squared Mahalanobis distance, the fixed point of the Gaussian kernel of some width
is a mean and a covariance with the weights exp(-D / (width^2 + 2)). It is affine equivariant.
Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtr, chdtri

from mmd_scale.arrays import TINY, diagonal, median, put_each, quantiles, take_each
from mmd_scale.models.units import robust_sigma
from mmd_scale.types import Array

_DIRECTIONS = 32  # of each kind, at the most. More have not been seen to find another cluster.
_FAR = 1e6  # deviations, at which a row is as good as infinitely far and its powers are finite
_RIDGE = 1e-13  # of a variance: just above its rounding, so that columns may be nearly collinear
_MOST_STEPS = 200  # of the iteration towards a fixed point
_TRIMMED = 0.025  # of clean rows, as in the reweighted minimum covariance determinant
#: A law that explains a smaller share of the rows has closed in on a minority of them. It is a
#: half, less some room for chance.
LEAST_SHARE = 0.45
_MINORITY_PENALTY = 1e6  # on such a law's merit, which is more than any other difference in merit
_LARGEST_EXPONENT = 600  # at which a weight, 1e-261, is still a positive float
_LEAST_DIRECTION_STEPS = 6  # a rule of thumb, to which one is added for each two columns


class Scatter(NamedTuple):
    """A normal law, and the ``share`` of the rows that it explains."""

    mean: Array
    covariance: Array
    share: Array

    @property
    def whitening(self) -> Array:
        """Each group's matrix W for which ``(row - mean) @ W`` is the row's standard scores."""
        variances = diagonal(self.covariance)[..., None] * np.eye(self.mean.shape[-1])
        ridge = _RIDGE * variances + 1e-24 * np.eye(self.mean.shape[-1])
        return np.linalg.inv(np.linalg.cholesky(self.covariance + ridge)).mT


def efficient_width(d: int) -> float:
    """Return the width at which clean rows of d columns lose under a tenth in their errors."""
    return (2 * d) ** 0.5


class Weighting(NamedTuple):
    """A function from rows' squared standard scores to their ``weights``.

    On clean rows the weights have this ``mean``, and multiply each score's variance by
    ``shrinking``.
    """

    weights: Callable[[Array], Array]
    mean: float
    shrinking: Array


def by_kernel(widths: Array) -> Weighting:
    """Return the weights of the fixed point of a Gaussian kernel, with a width for each score."""
    reach = widths**2 + 2
    shrinking = reach / (reach + 2)

    def weights(squares: Array) -> Array:
        return np.exp(-np.minimum(squares @ (1 / reach), _LARGEST_EXPONENT))

    return Weighting(weights, float(np.prod(shrinking**0.5)), shrinking)


def by_trimming(d: int) -> Weighting:
    """Return weights of 1 or 0, which keep out a nearer cluster than a round kernel does."""
    cut, kept = chdtri(d, _TRIMMED), 1 - _TRIMMED
    shrinking = np.full(d, chdtr(d + 2, cut) / kept)
    return Weighting(lambda squares: (squares.sum(axis=2) < cut) + TINY, kept, shrinking)


def robust_scatter(x: Array, weighting: Weighting, tolerance: float) -> Scatter:
    """Return the better of the fixed points from two starts, for rows (groups, rows, columns).

    One start is the medians and the median deviations. The other is the half of the rows that is
    least outlying along the directions in which they are least like a normal law.
    """
    centre = median(x, axis=1)
    sigma = robust_sigma(x, centre)
    z = np.clip((x - centre[:, None]) / sigma[:, None], -_FAR, _FAR)
    medians = Scatter(0 * centre, np.tile(np.eye(x.shape[2]), (len(x), 1, 1)), np.ones(len(x)))
    first, second = (
        fixed_point(z, start, weighting, tolerance) for start in (medians, _inner_half(z))
    )
    better = _merit(second) > _merit(first)
    mean, covariance, share = put_each(first, better, take_each(second, better))
    return Scatter(centre + sigma * mean, covariance * sigma[:, None] * sigma[..., None], share)


def _merit(scatter: Scatter) -> Array:
    """Return the log of each law's squared share over its volume, where more is better.

    A law that explains under ``LEAST_SHARE`` of the rows ranks below all others.
    """
    log_volume = -np.log(diagonal(scatter.whitening)).sum(axis=1)
    minority_penalty = np.where(scatter.share < LEAST_SHARE, _MINORITY_PENALTY, 0.0)
    return 2 * np.log(np.clip(scatter.share, TINY, 1)) - log_volume - minority_penalty


def fixed_point(x: Array, start: Scatter, weighting: Weighting, tolerance: float) -> Scatter:
    """Return the fixed point that steps from a start lead to.

    Each group stops once a step changes its law by at most ``tolerance``, in standard scores, or
    else after ``_MOST_STEPS`` steps.
    """
    scatter = start
    unsettled = np.arange(len(x))
    d = x.shape[2]
    for _ in range(_MOST_STEPS):
        before = take_each(scatter, unsettled)
        whitening = before.whitening
        scores = (x[unsettled] - before.mean[:, None]) @ whitening
        weights = weighting.weights(scores * scores)
        shift, covariance, _ = _weighted(scores, weights)
        covariance /= np.sqrt(np.outer(weighting.shrinking, weighting.shrinking))
        unwhitening = np.linalg.inv(whitening)
        mean = before.mean + (shift[:, None] @ unwhitening)[:, 0]
        share = weights.mean(axis=1) / weighting.mean
        scatter = put_each(
            scatter, unsettled, Scatter(mean, unwhitening.mT @ covariance @ unwhitening, share)
        )
        change = np.abs(covariance - np.eye(d)).max(axis=(1, 2)) + np.abs(shift).max(axis=1)
        unsettled = unsettled[change > tolerance]
        if not len(unsettled):
            break
    return scatter


def _weighted(x: Array, weights: Array) -> Scatter:
    """Return each group's weighted mean and covariance, with a share of 1."""
    weights = weights / weights.sum(axis=1, keepdims=True)
    mean = weights[:, None] @ x
    gaps = x - mean
    return Scatter(mean[:, 0], (gaps.mT * weights[:, None]) @ gaps, np.ones(len(x)))


def _inner_half(x: Array) -> Scatter:
    """Return the law of the least outlying half, along directions from steps as in FastICA."""
    n, d = x.shape[1:]
    of_all_rows = _weighted(x, np.ones(x.shape[:2]))
    z = (x - of_all_rows.mean[:, None]) @ of_all_rows.whitening
    skewed = peaked = z[:, : min(_DIRECTIONS, d + 2)]
    for _ in range(_LEAST_DIRECTION_STEPS + d // 2):
        skewed = _unit_vectors((skewed @ z.mT) ** 2 @ z)
        peaked = _unit_vectors(peaked)
        along = peaked @ z.mT
        peaked = (along * along * along) @ z / n - 3 * peaked
    # A row's outlyingness is Stahel and Donoho's, along those directions and the columns.
    along = np.hstack([np.hstack([skewed, _unit_vectors(peaked)]) @ z.mT, x.mT])
    gaps = np.abs(along - median(along, axis=2, keepdims=True))
    outlying = (gaps / (median(gaps, axis=2, keepdims=True) + 1e-12)).max(axis=1)
    limit = quantiles(outlying, min((n + d + 1) / (2 * n), 1))[:, None]
    return _weighted(x, 1.0 * (outlying <= limit))


def _unit_vectors(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + TINY)
