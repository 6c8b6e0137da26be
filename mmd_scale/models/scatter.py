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

from mmd_scale.arrays import diagonal, put_each, take_each
from mmd_scale.models.base import robust_sigma
from mmd_scale.types import Array

_DIRECTIONS = 32  # of each kind, at the most. More have not been seen to find another cluster.
_FAR = 1e6  # deviations, at which a row is as good as infinitely far and its powers are finite
_RIDGE = 1e-13  # of a variance: just above its rounding, so that columns may be nearly collinear
_MOST_STEPS = 200
_TRIMMED = 0.025  # of clean rows, as in the reweighted minimum covariance determinant


class Scatter(NamedTuple):
    """A normal law, and the ``share`` of the rows that it explains."""

    mean: Array
    covariance: Array
    share: Array

    @property
    def whitening(self) -> Array:
        """The matrices that take a row's gap from the mean, on their left, to standard scores."""
        variances = diagonal(self.covariance)[..., None] * np.eye(self.mean.shape[-1])
        ridge = _RIDGE * variances + 1e-24 * np.eye(self.mean.shape[-1])
        return np.linalg.inv(np.linalg.cholesky(self.covariance + ridge)).mT

    def squared_distances(self, x: Array) -> Array:
        scores = (x - self.mean[:, None]) @ self.whitening
        return np.vecdot(scores, scores)


def efficient_width(d: int) -> float:
    """Return the width at which clean rows of d columns lose under a tenth in their errors."""
    return (2 * d) ** 0.5


def narrow_width(n: int, d: int) -> float:
    """Return a width that keeps out a cluster at about five deviations, if the rows allow it.

    Clean rows' squared distances vary by the root of 2d, which sets the first term. The second
    keeps the kernel from closing in on some of a few rows.
    """
    return min((1.5 * d**0.5 + 20 * d * d / n) ** 0.5, efficient_width(d))


class Weighting(NamedTuple):
    """Weights by the squared distance; their mean and a variance's shrinking on clean rows."""

    weights: Callable[[Array], Array]
    mean: float
    shrinking: float


def by_kernel(width: float, d: int) -> Weighting:
    """Return the weights of the Gaussian kernel's fixed point."""
    reach = width**2 + 2
    shrinking = reach / (reach + 2)
    return Weighting(
        lambda squares: np.exp(-np.minimum(squares / reach, 600)), shrinking ** (d / 2), shrinking
    )


def by_trimming(d: int) -> Weighting:
    """Return weights of 1 or 0, which keep out a nearer cluster than a kernel does."""
    cut = chdtri(d, _TRIMMED)
    return Weighting(
        lambda squares: (squares < cut) + 1e-300, 1 - _TRIMMED, chdtr(d + 2, cut) / (1 - _TRIMMED)
    )


def robust_scatter(x: Array, weighting: Weighting, tolerance: float) -> Scatter:
    """Return the better of the fixed points from two starts, for rows (groups, rows, columns).

    One start is the medians and the median deviations. The other is the half of the rows that is
    least outlying along the directions in which they are least like a normal law.
    """
    centre = np.median(x, axis=1)
    sigma = robust_sigma(x, centre)
    z = np.clip((x - centre[:, None]) / sigma[:, None], -_FAR, _FAR)
    axes = Scatter(0 * centre, np.tile(np.eye(x.shape[2]), (len(x), 1, 1)), np.ones(len(x)))
    first, second = (settled(z, start, weighting, tolerance) for start in (axes, _inner_half(z)))
    better = _merit(second) > _merit(first)
    mean, covariance, share = put_each(first, better, take_each(second, better))
    return Scatter(centre + sigma * mean, covariance * sigma[:, None] * sigma[..., None], share)


def _merit(found: Scatter) -> Array:
    """Return the logarithm of how closely a law fits, which is least for under half of the rows."""
    volume = -np.log(diagonal(found.whitening)).sum(axis=1)
    return 2 * np.log(np.clip(found.share, 1e-300, 1)) - volume - 1e6 * (found.share < 0.45)


def settled(x: Array, start: Scatter, weighting: Weighting, tolerance: float) -> Scatter:
    """Return the fixed point that steps from a start lead to. Each group stops on its own."""
    found, groups, d = start, np.arange(len(x)), x.shape[2]
    for _ in range(_MOST_STEPS):
        before, rows = take_each(found, groups), x[groups]
        weights = weighting.weights(before.squared_distances(rows))
        mean, covariance, _ = _weighted(rows, weights)
        after = Scatter(
            mean, covariance / weighting.shrinking, weights.mean(axis=1) / weighting.mean
        )
        found, white = put_each(found, groups, after), before.whitening
        change = np.abs(white.mT @ after.covariance @ white - np.eye(d)).max(axis=(1, 2))
        change += np.abs((mean - before.mean)[:, None] @ white).max(axis=(1, 2))
        if not len(groups := groups[change > tolerance]):
            break
    return found


def _weighted(x: Array, weights: Array) -> Scatter:
    weights = weights / weights.sum(axis=1, keepdims=True)
    gaps = x - (mean := weights[:, None] @ x)
    return Scatter(mean[:, 0], (gaps.mT * weights[:, None]) @ gaps, np.ones(len(x)))


def _inner_half(x: Array) -> Scatter:
    """Return the law of the least outlying half, along directions from steps as in FastICA."""
    n, d = x.shape[1:]
    whole = _weighted(x, np.ones(x.shape[:2]))
    z = (x - whole.mean[:, None]) @ whole.whitening
    skewed = peaked = z[:, : min(_DIRECTIONS, 2 * d)]
    for _ in range(6 + d // 2):
        skewed = _unit((skewed @ z.mT) ** 2 @ z)
        along = (peaked := _unit(peaked)) @ z.mT
        peaked = (along * along * along) @ z / n - 3 * peaked
    along = np.hstack([np.hstack([skewed, _unit(peaked)]) @ z.mT, x.mT])
    gaps = np.abs(along - np.median(along, axis=2, keepdims=True))
    outlying = (gaps / (np.median(gaps, axis=2, keepdims=True) + 1e-12)).max(axis=1)
    limit = np.quantile(outlying, min((n + d + 1) / (2 * n), 1), axis=1, keepdims=True)
    return _weighted(x, 1.0 * (outlying <= limit))


def _unit(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-300)
