"""The radius beyond which rows stand apart for their covariates, unless they agree with the fit.

A *cloud* is a cluster of rows outside the bulk of the covariates. Every array has a first axis of
groups. The constants were chosen on samples of 50 and 150 rows from the tables of the benchmark
``real_data``, beside simulated clouds.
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


def limits(equations: Equations, attached: float = 0.0) -> Array:
    """Return each group's squared radius beyond which covariates stand apart from the others.

    Those within the squared radius ``attached`` do not. A tight cloud beside a compact bulk needs
    only a valley before it. Otherwise a covariate may be merely skewed, and it takes a wide gap.
    """
    ellipsoid, counts = equations.model.bulk, equations.counts
    widening = tails.widening(equations.model.units.n / 2)  # the bulk rests on half of the rows
    scores = ellipsoid.scores(equations.squared_radii) / widening
    nearest = ellipsoid.scores(np.full((len(scores), 1), attached)).max() / widening

    def reach_at(likeness: float) -> Array:
        points = tails.Points(scores, counts, counts)
        return tails.reach(points, tails.COVARIATES, np.full(len(scores), likeness), nearest)

    # A likeness of 1 admits both rules of ``tails.COVARIATES``, and one of 0 only the wide gap.
    reach = valley = reach_at(1.0)
    if np.isfinite(valley).any():
        wide_gap = reach_at(0.0)
        in_the_bulk = counts * (scores <= valley[:, None])
        in_the_cloud = counts * (scores <= wide_gap[:, None]) - in_the_bulk
        whitened = ellipsoid.whitened(equations.bulk_covariates)
        distance, cloud_radius = _distance_and_radius(whitened, in_the_cloud)
        _, bulk_radius = _distance_and_radius(whitened, in_the_bulk)
        tight = cloud_radius < np.minimum(_TIGHT_SHARE * distance, _TIGHT_RADII * bulk_radius)
        reach = np.where(tight & _is_compact(scores, in_the_bulk), valley, wide_gap)
    return np.maximum(ellipsoid.squared_radii_at(widening * reach), 1.0)


def _is_compact(scores: Array, counts: Array) -> Array:
    """Return for each group whether the rows with some ``counts`` have a short tail of scores."""
    in_the_tail = np.round(np.vecdot(counts, scores > _TAIL_SCORE))
    total = np.round(counts.sum(axis=1)).astype(int)
    return bdtrc(in_the_tail - 1, total, _COMPACT_TAIL_SHARE) > _TEST_LEVEL


def _distance_and_radius(whitened: Array, counts: Array) -> tuple[Array, Array]:
    """Return how far some rows' mean is from the bulk's centre, and the rows' radius about it.

    ``counts`` says which rows those are, and ``whitened`` is as ``Bulk.whitened`` gives it.
    """
    whitened = np.where(counts[:, None] > 0, whitened, 0.0)
    mean = np.vecdot(whitened, counts[:, None]) / (counts.sum(axis=1, keepdims=True) + TINY)
    from_the_mean = np.linalg.norm(whitened - mean[..., None], axis=1)
    return np.linalg.norm(mean, axis=1), weighted_quantile(from_the_mean, counts, 0.5)
