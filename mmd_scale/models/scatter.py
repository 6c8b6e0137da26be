"""The mean and covariance of the bulk of some rows, under a kernel in their own metric.

This is an M-estimator of location and scatter. A row at a squared Mahalanobis distance D gets the
weight exp(-D / (width^2 + 2)), and the weighted mean and covariance are iterated to their fixed
point, which is affine equivariant. Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import chdtr, chdtri

from mmd_scale import matrices
from mmd_scale.arrays import TINY, diagonal, median, put_each, quantiles, take_each
from mmd_scale.models.units import FAR_IN_DEVIATIONS, robust_sigma
from mmd_scale.types import Array

# The most directions of skewness that a start seeks, and likewise of kurtosis. More have not been
# seen to find another cluster.
_MOST_DIRECTIONS = 32
_LEAST_DIRECTION_STEPS = 6  # of FastICA: a rule of thumb, plus one step for each two columns
# Before it is inverted, each variance grows by this share of itself. That is just above its
# rounding error, so that columns may be nearly collinear.
_RIDGE = 1e-13
# It also grows by this amount, which any real variance dwarfs, so that a column may be constant.
_LEAST_VARIANCE = 1e-24
_LEAST_MAD = 1e-12  # added to a median absolute deviation, which is 0 where most rows tie
_MOST_STEPS = 200  # of the iteration towards a fixed point
# Trimming drops this share of normal rows, as the reweighted minimum covariance determinant does.
_TRIMMED = 0.025
#: A law that explains a smaller share of the rows has closed in on a minority of them. It is a
#: half, less some room for chance.
LEAST_SHARE = 0.45
_MINORITY_PENALTY = 1e6  # on such a law's merit, which is more than any other difference in merit
_LARGEST_EXPONENT = 600  # at which a weight, 1e-261, is still a positive float


class Scatter(NamedTuple):
    """A normal law, and the ``share`` of the rows that it explains."""

    mean: Array
    covariance: Array
    share: Array

    @property
    def whitening(self) -> Array:
        """Each group's matrix W for which ``(row - mean) @ W`` is the row's standard scores."""
        ridge = _RIDGE * diagonal(self.covariance) + _LEAST_VARIANCE
        identity = np.eye(self.mean.shape[-1])
        return matrices.whitening(self.covariance + ridge[..., None] * identity).mT


def efficient_width(d: int) -> float:
    """Return a kernel's width for d columns, in standard deviations.

    On normal rows, its standard errors are within a tenth of those of maximum likelihood.
    """
    return (2 * d) ** 0.5


class Weighting(NamedTuple):
    """A function from squared standard scores, (groups, rows, columns), to the rows' ``weights``.

    On normal rows, the weights average ``mean_weight``, and each score's weighted variance is its
    entry of ``consistency``. Dividing by these makes the share and the covariance consistent.
    """

    weights: Callable[[Array], Array]
    mean_weight: float
    consistency: Array


def by_kernel(widths: Array) -> Weighting:
    """Return the weights of the fixed point of a Gaussian kernel, with a width for each score."""
    smoothed_squares = widths**2 + 2  # the squared widths, once the normal law smooths the kernel
    consistency = smoothed_squares / (smoothed_squares + 2)

    def weights(squares: Array) -> Array:
        return np.exp(-np.minimum(squares @ (1 / smoothed_squares), _LARGEST_EXPONENT))

    return Weighting(weights, float(np.prod(consistency**0.5)), consistency)


def by_trimming(d: int) -> Weighting:
    """Return weights that are 1 up to a chi-squared quantile of the distance, and 0 beyond.

    They keep out a cluster that lies too near for a kernel of one width to do so.
    """
    cutoff, kept_share = chdtri(d, _TRIMMED), 1 - _TRIMMED
    consistency = np.full(d, chdtr(d + 2, cutoff) / kept_share)
    return Weighting(lambda squares: (squares.sum(axis=2) < cutoff) + TINY, kept_share, consistency)


def robust_scatter(x: Array, weighting: Weighting, tolerance: float) -> Scatter:
    """Return the better of the fixed points from two starts, for rows (groups, rows, columns).

    One start is the medians and the median deviations. The other is the half of the rows that is
    least outlying along the directions in which they are least like a normal law.
    """
    centre = median(x, axis=1)
    sigma = robust_sigma(x, centre)
    z = np.clip((x - centre[:, None]) / sigma[:, None], -FAR_IN_DEVIATIONS, FAR_IN_DEVIATIONS)
    medians = Scatter(0 * centre, np.tile(np.eye(x.shape[2]), (len(x), 1, 1)), np.ones(len(x)))
    from_medians = fixed_point(z, medians, weighting, tolerance)
    from_half = fixed_point(z, _least_outlying_half(z), weighting, tolerance)
    half_wins = _merit(from_half) > _merit(from_medians)
    mean, covariance, share = put_each(from_medians, half_wins, take_each(from_half, half_wins))
    return Scatter(centre + sigma * mean, covariance * sigma[:, None] * sigma[..., None], share)


def _merit(scatter: Scatter) -> Array:
    """Return the log of each law's squared share over its volume, where more is better.

    A law that explains under ``LEAST_SHARE`` of the rows ranks below all others.
    """
    log_volume = -np.linalg.slogdet(scatter.whitening)[1]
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
        shift, covariance, _ = _weighted_moments(scores, weights)
        covariance /= np.sqrt(np.outer(weighting.consistency, weighting.consistency))
        unwhitening = np.linalg.inv(whitening)
        mean = before.mean + (shift[:, None] @ unwhitening)[:, 0]
        share = weights.mean(axis=1) / weighting.mean_weight
        scatter = put_each(
            scatter, unsettled, Scatter(mean, unwhitening.mT @ covariance @ unwhitening, share)
        )
        change = np.abs(covariance - np.eye(d)).max(axis=(1, 2)) + np.abs(shift).max(axis=1)
        unsettled = unsettled[change > tolerance]
        if not len(unsettled):
            break
    return scatter


def _weighted_moments(x: Array, weights: Array) -> Scatter:
    """Return each group's weighted mean and covariance, with a share of 1."""
    weights = weights / weights.sum(axis=1, keepdims=True)
    mean = weights[:, None] @ x
    gaps = x - mean
    return Scatter(mean[:, 0], (gaps.mT * weights[:, None]) @ gaps, np.ones(len(x)))


def _least_outlying_half(x: Array) -> Scatter:
    """Return the mean and covariance of the half of the rows that is least outlying.

    A row's outlyingness is Stahel and Donoho's: its greatest distance from the median along any
    direction, in median absolute deviations. The directions are the columns and FastICA's.
    """
    n, d = x.shape[1:]
    of_all_rows = _weighted_moments(x, np.ones(x.shape[:2]))
    whitened = (x - of_all_rows.mean[:, None]) @ of_all_rows.whitening
    projections = np.hstack([_fastica_directions(whitened) @ whitened.mT, x.mT])
    gaps = np.abs(projections - median(projections, axis=2, keepdims=True))
    outlyingness = (gaps / (median(gaps, axis=2, keepdims=True) + _LEAST_MAD)).max(axis=1)
    half = min((n + d + 1) / (2 * n), 1)  # the share that gives the highest breakdown point
    return _weighted_moments(x, 1.0 * (outlyingness <= quantiles(outlyingness, half)[:, None]))


def _fastica_directions(z: Array) -> Array:
    """Return unit vectors along which whitened rows are far from normal: (groups, vectors, d).

    They start at the first rows, and take FastICA's fixed-point steps: half of them towards an
    extreme of the skewness, and half towards one of the kurtosis. They are not made orthogonal.
    """
    n, d = z.shape[1:]
    by_skewness = by_kurtosis = z[:, : min(_MOST_DIRECTIONS, d + 2)]
    for _ in range(_LEAST_DIRECTION_STEPS + d // 2):
        by_skewness = _unit_vectors((by_skewness @ z.mT) ** 2 @ z)
        by_kurtosis = _unit_vectors(by_kurtosis)
        projections = by_kurtosis @ z.mT
        by_kurtosis = (projections * projections * projections) @ z / n - 3 * by_kurtosis
    return np.hstack([by_skewness, _unit_vectors(by_kurtosis)])


def _unit_vectors(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + TINY)
