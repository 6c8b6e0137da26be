"""Whether the fitted law is like the rows that it reaches.

No model is exactly right, and with enough rows that always shows. So a misfit is a warning only
where it is large as well as clear, and otherwise a remark.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from mmd_scale.arrays import TINY, first_places, pick, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.diagnostics.convergence import UNEXPLAINED
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.kernels.rescaled import Rescaled
from mmd_scale.notes import NotesByGroup, Severity, note
from mmd_scale.types import Array

_ROWS = 2048  # of the subsample, which give a smoothed density to a few per cent
_PLACES = 256  # quantiles of the law, enough to average a gap in density to a few per cent
CHANCE = 1e-4  # of a false alarm from each check
_LARGE_MISFIT = 0.15  # the relative error of the smoothed density, beyond which a misfit warns
_ROWS_TO_A_PARAMETER = 10  # under which a statistic of the scores is far from chi-squared
# Dependence on the bandwidth warns if halving it moves the estimate by more than this many standard
# errors of an estimate from one row. That unit does not shrink as the rows grow.
_LARGE_SHIFT = 0.4


def notes(estimate: Estimate) -> NotesByGroup:
    """Yield a note where the law misfits the rows, or the estimate depends on the bandwidth."""
    problem = estimate.problem
    model = problem.loss_model
    # That outliers have inflated a fit is known, and has its own remark.
    wanted = problem.contamination.estimated | (estimate.explained >= 1 - UNEXPLAINED)
    groups = np.flatnonzero(wanted)
    if not len(groups):
        return
    estimate = estimate if wanted.all() else estimate.take(groups)
    misfits = np.zeros(len(groups))
    if not model.coefficient_count:
        model_theta = problem.contamination.without_share(estimate.theta)
        sample = estimate.problem.sample
        law = estimate.problem.loss_model.quadrature_points(model_theta, sample[:, :1])
        if law is None:
            return
        misfits = _misfit(estimate, law)
    shifts = _shift_at_half_bandwidth(estimate)
    for k in np.flatnonzero((misfits > 0) | (shifts > 0)).tolist():
        if misfits[k] > _LARGE_MISFIT or (misfits[k] and shifts[k] <= _LARGE_SHIFT):
            large = misfits[k] > _LARGE_MISFIT
            finding = note("misfit", model=model.name, size=misfits[k])
        else:
            large = shifts[k] > _LARGE_SHIFT
            finding = note("bandwidth-dependent")
        # Values that the user has fixed are an assumption, and may well be meant as a rough one.
        grave = large and not model.constrained
        yield groups[k], finding if grave else finding._replace(severity=Severity.REMARK)


def design_effect(estimate: Estimate) -> float:
    """Return the largest design effect, at least 1, by which checks scale a chance variance."""
    return max(float(estimate.design_effects.max()), 1.0)


def _misfit(estimate: Estimate, law: Block) -> Array:
    """Return the relative gap between the rows' smoothed density and the law's, where it has mass.

    It is 0 where chance explains it. The law is scaled to fit best, so far outliers do not count.
    """
    problem = estimate.problem
    sample = estimate.problem.sample[:, :_ROWS]
    counts = _place_counts(law.weights)
    n = sample.shape[1]
    kernel = problem.model.units.kernel
    used = first_places(counts > 0, _PLACES)[0]
    places = pick(law.x, used)
    counts = pick(counts, used)
    expected = problem.objective().row_terms(estimate.theta, places, gradient=False)[1, ..., 0]
    # The Gaussian kernel at twice the rate is its square. For other kernels it is at least that.
    observed, squares = (
        kernel.field(places, sample, rates=rate)[..., 0] / n for rate in (1.0, 2.0)
    )
    scale = np.vecdot(counts, observed * expected) / np.vecdot(counts, expected**2)
    expected = expected * scale[:, None]
    squared_gap = np.vecdot(counts, (observed - expected) ** 2)
    noise = np.vecdot(counts, squares - observed**2) / n  # the squared gap's mean under the law
    size = np.sqrt(np.abs(squared_gap - noise) / np.vecdot(counts, expected**2))
    evidence = squared_gap / (chdtri(1, CHANCE) / 2 * noise)
    return np.where(evidence > design_effect(estimate), size, 0.0)


def _place_counts(weights: Array) -> Array:
    """Return how many of some evenly spaced quantiles fall on each of a law's points."""
    totals = np.floor(weights.cumsum(axis=1) / weights.sum(axis=1, keepdims=True) * _PLACES + 0.5)
    return np.diff(totals, prepend=0)


def _shift_at_half_bandwidth(estimate: Estimate) -> Array:
    """Return how far each group's estimate would move at half the bandwidth.

    The unit is that of ``mean_score_test``. The result is 0 where chance explains the move, or
    where the rows are too few to tell.
    """
    problem = estimate.problem
    sample = estimate.problem.sample[:, : _ROWS // 2]
    movable = estimate.local.movable
    if sample.shape[1] < _ROWS_TO_A_PARAMETER * movable.sum() or not movable.any():
        return np.zeros(len(sample))
    model = problem.loss_model.with_kernel(Rescaled(problem.model.units.kernel, 0.5))
    scores = replace(problem, model=model).objective().scores(estimate.theta, sample)
    size, evidence = mean_score_test(scores[..., movable], sample.shape[1])
    return np.where(evidence > design_effect(estimate), size, 0.0)


def mean_score_test(scores: Array, count: Array | int) -> tuple[Array, Array]:
    """Return how far from 0 the mean of scores (groups, rows, p) is, and the evidence for that.

    The distance is in standard deviations of one row's scores, by Mahalanobis' measure. The
    evidence is the chi-squared statistic over its critical value at ``CHANCE``, so it seldom passes
    1 by chance. Each group has ``count`` rows, and any further rows of ``scores`` are 0.
    """
    scores = scores / (np.linalg.norm(scores, axis=1, keepdims=True) + TINY)
    total = scores.sum(axis=1)
    inverse = np.linalg.pinv(scores.mT @ scores, 1e-8, hermitian=True)
    statistic = np.vecdot(total, times_vector(inverse, total))
    return np.sqrt(statistic / count), statistic / chdtri(scores.shape[2], CHANCE)
