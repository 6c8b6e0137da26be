"""The radii beyond which rows stand apart for their covariates, unless they agree with the fit.

A *cloud* is a cluster of rows outside the bulk of the covariates. Every array has a first axis of
groups. The constants were chosen with the benchmark ``wrong_covariates``, and on samples of 50 and
150 rows from the tables of ``real_data``.
"""

from __future__ import annotations

import numpy as np
from scipy.special import bdtrc

from mmd_scale.arrays import TINY, weighted_quantile
from mmd_scale.regression import tails
from mmd_scale.regression.equations import Equations
from mmd_scale.types import Array

# The covariates' tail begins at this score, as ``Bulk.scores`` gives it.
_TAIL_SCORE = 2.5
# A bulk is compact unless a test at this level shows that its tail has over this share of it, which
# is twice a normal law's.
_TEST_LEVEL, _COMPACT_TAIL_SHARE = 0.01, 0.04
# A cloud is tight if half of its rows lie within this share of its distance from the bulk, and
# within this many of the bulk's own radii. The tail of a skewed covariate reaches further.
_TIGHT_SHARE, _TIGHT_RADII = 0.4, 3.0


def limits(equations: Equations, least_squared_radii: Array | None = None) -> Array:
    """Return the squared radii beyond which covariates stand apart, as (groups, views).

    The views are those of ``Bulk``, and rows within any ``least_squared_radii`` do not stand
    apart. A tight cloud beside a compact bulk needs only a valley before it. Otherwise a covariate
    may be merely skewed, and it takes a wide gap.
    """
    bulk = equations.model.bulk
    widening = tails.widening(equations.model.units.n / 2)  # the bulk rests on half of the rows
    scores = bulk.scores(equations.squared_radii_by_view) / widening
    nearest = np.zeros(scores.shape[:2])
    if least_squared_radii is not None:
        nearest = bulk.scores(least_squared_radii[..., None])[..., 0] / widening
    reach = np.full(nearest.shape, np.inf)
    for view in np.flatnonzero((scores > _TAIL_SCORE).any(axis=(0, 2))).tolist():
        reach[:, view] = _reach(equations, view, scores[:, view], nearest[:, view].max())
    return np.maximum(bulk.squared_radii_at(widening * reach), 1.0)


def _reach(equations: Equations, view: int, scores: Array, nearest: float) -> Array:
    """Return the score in one view beyond which each group's rows stand apart, or infinity."""
    bulk, counts = equations.model.bulk, equations.counts
    is_one_column = view > 0
    rules = tails.COLUMN if is_one_column else tails.COVARIATES

    def reach_at(likeness: float) -> Array:
        points = tails.Points(scores, counts, counts)
        return tails.reach(points, rules, np.full(len(scores), likeness), nearest)

    # A likeness of 1 admits both rules, and one of 0 only the wide gap.
    valley = reach_at(1.0)
    if np.isinf(valley).all():
        return valley
    wide_gap = reach_at(0.0)
    in_the_bulk = counts * (scores <= valley[:, None])
    in_the_cloud = counts * (scores <= wide_gap[:, None]) - in_the_bulk
    x = equations.bulk_covariates
    whitened = bulk.signed_column_radii(x)[:, [view - 1]] if is_one_column else bulk.whitened(x)
    distance, cloud_radius = _distance_and_radius(whitened, in_the_cloud)
    _, bulk_radius = _distance_and_radius(whitened, in_the_bulk)
    tight = cloud_radius < np.minimum(_TIGHT_SHARE * distance, _TIGHT_RADII * bulk_radius)
    return np.where(tight & _is_compact(scores, in_the_bulk), valley, wide_gap)


def _is_compact(scores: Array, counts: Array) -> Array:
    """Return for each group whether the rows with some ``counts`` have a short tail of scores."""
    in_the_tail = np.round(np.vecdot(counts, scores > _TAIL_SCORE))
    total = np.round(counts.sum(axis=1)).astype(int)
    return bdtrc(in_the_tail - 1, total, _COMPACT_TAIL_SHARE) > _TEST_LEVEL


def _distance_and_radius(whitened: Array, counts: Array) -> tuple[Array, Array]:
    """Return how far some rows' mean is from the bulk's centre, and the rows' radius about it.

    ``counts`` says which rows those are, and ``whitened`` has their gaps: (groups, columns, rows).
    """
    whitened = np.where(counts[:, None] > 0, whitened, 0.0)
    mean = np.vecdot(whitened, counts[:, None]) / (counts.sum(axis=1, keepdims=True) + TINY)
    from_the_mean = np.linalg.norm(whitened - mean[..., None], axis=1)
    return np.linalg.norm(mean, axis=1), weighted_quantile(from_the_mean, counts, 0.5)
