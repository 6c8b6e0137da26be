"""Whether the fitted law is like the rows that it reaches.

No model is exactly right, and with enough rows that always shows. So a misfit is a warning only
where it is large as well as clear, and otherwise a remark.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import chdtri

from mmd_scale.arrays import first_places, pick, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.diagnostics.convergence import UNEXPLAINED
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.kernels.rescaled import Rescaled
from mmd_scale.notes import Note, NotesByGroup, Severity, note
from mmd_scale.types import Array

# Rows, quantiles of the law and draws from it, which each give a density to a few per cent.
_ROWS, _PLACES, _DRAWS = 2048, 256, 8192
CHANCE = 1e-4  # of a false alarm from each check
_LARGE_MISFIT = 0.15  # the relative error of the smoothed density
_LARGE_SHIFT = 0.4  # in standard deviations of the estimate from one row
OVERDISPERSED = 1.2  # a ratio of variances
_ROOM = 2.0  # a variance of counts, under which the lower side has only one or two values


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
    if not model.coefficients:
        model_theta = problem.contamination.without_share(estimate.theta)
        problem = estimate.problem
        law = problem.loss_model.quadrature_points(model_theta, problem.sample[:, :1])
        if law is None:
            return
        misfits = _misfit(estimate, law)
    shifts = _shift(estimate)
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


def noisiness(estimate: Estimate) -> float:
    """Return how much noisier the subsample is than independent rows, at the most."""
    return max(float(estimate.effects.max()), 1.0)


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
    expected = problem.objective().row_terms(estimate.theta, places, False)[1, ..., 0]
    # The kernel at twice the rate is its square, or for the others at least that.
    observed, squares = (
        kernel.field(places, sample, rates=rate)[..., 0] / n for rate in (1.0, 2.0)
    )
    scale = np.vecdot(counts, observed * expected) / np.vecdot(counts, expected**2)
    expected = expected * scale[:, None]
    squared_gap = np.vecdot(counts, (observed - expected) ** 2)
    noise = np.vecdot(counts, squares - observed**2) / n
    size = np.sqrt(np.abs(squared_gap - noise) / np.vecdot(counts, expected**2))
    evidence = squared_gap / (chdtri(1, CHANCE) / 2 * noise)
    return np.where(evidence > noisiness(estimate), size, 0.0)


def _place_counts(weights: Array) -> Array:
    """Return how many of some evenly spaced quantiles fall on each of a law's points."""
    totals = np.floor(weights.cumsum(axis=1) / weights.sum(axis=1, keepdims=True) * _PLACES + 0.5)
    return np.diff(totals, prepend=0)


def _shift(estimate: Estimate) -> Array:
    """Return how far the estimate would move at half the bandwidth, or 0 if by chance."""
    problem = estimate.problem
    sample = estimate.problem.sample[:, : _ROWS // 2]
    movable = estimate.local.movable
    if sample.shape[1] < 10 * movable.sum() or not movable.any():
        return np.zeros(len(sample))
    model = problem.loss_model.with_kernel(Rescaled(problem.model.units.kernel, 0.5))
    scores = replace(problem, model=model).objective().scores(estimate.theta, sample)
    size, evidence = shift(scores[..., movable], sample.shape[1])
    return np.where(evidence > noisiness(estimate), size, 0.0)


def shift(scores: Array, count: Any) -> tuple[Array, Array]:
    """Return how far from 0 the mean of scores (groups, rows, p) is, and the evidence for that.

    Each group has ``count`` rows, and any others are 0. Chance seldom takes the evidence past 1.
    """
    scores = scores / (np.linalg.norm(scores, axis=1, keepdims=True) + 1e-300)
    total = scores.sum(axis=1)
    inverse = np.linalg.pinv(scores.mT @ scores, 1e-8, hermitian=True)
    statistic = np.vecdot(total, times_vector(inverse, total))
    return np.sqrt(statistic / count), statistic / chdtri(scores.shape[2], CHANCE)


def overdispersion(estimate: Estimate) -> NotesByGroup:
    """Yield a note where counts vary more than the fitted law allows.

    The counts within six deviations of their means are compared with counts from that law.
    """
    model = estimate.problem.loss_model
    sample = estimate.problem.sample
    model_theta = estimate.problem.contamination.without_share(estimate.theta)
    if model.count_moments(model_theta, sample) is None:
        return
    law = None if model.slopes else model.quadrature_points(model_theta, sample)
    if law is None:
        many = np.resize(sample, (_DRAWS, sample.shape[2]))
        law = Block(model.simulated(model_theta[0], many, np.random.default_rng(0))[None])

    def squares(rows: Block, below: bool) -> tuple[Array, Array, Array]:
        """Return the mean and the deviation of the capped squared residuals, and their weight.

        With ``below``, only the counts under about one deviation over their means are used.
        """
        mean, deviation = model.count_moments(model_theta, rows.x)  # type: ignore[misc]
        # With the unit added, one event where few are expected is not far out.
        unit = model.units.bandwidth[..., :1] ** -2.0
        squared_residuals = (rows.x[..., 0] - mean) ** 2 / (deviation**2 + unit)
        weights = rows.weights * (squared_residuals < 36)
        capped = np.fmin(squared_residuals, 9)
        if below:
            weights = weights * (rows.x[..., 0] < mean + np.sqrt(deviation**2 + unit))
        total = weights.sum(axis=1)
        first_moment, second_moment = (np.vecdot(weights, capped**k) / total for k in (1, 2))
        return first_moment, np.sqrt(np.abs(second_moment - first_moment**2)), total

    def excess(below: bool, errors: float, ratio: float) -> Array:
        """Return where the mean square passes the law's by both a ratio and so many errors."""
        observed, _, count = squares(Block(sample), below)
        expected, deviation, _ = squares(law, below)
        error = deviation * np.sqrt(noisiness(estimate) / count + 1 / _DRAWS)
        return observed > np.maximum(ratio * expected, expected + errors * error)

    # Outliers lie over the counts. A larger spread shows under them too, if they have room there.
    deviations = model.count_moments(model_theta, sample)[1] * model.units.bandwidth[..., :1]  # type: ignore[index]
    wider_below = excess(below=True, errors=1.5, ratio=1.0)
    no_room_below = np.median(deviations, axis=-1) ** 2 < _ROOM
    both_sides = wider_below | no_room_below
    wider = excess(below=False, errors=4.5, ratio=OVERDISPERSED)
    for k in np.flatnonzero(wider & both_sides).tolist():
        yield k, overdispersed(model.name)


def overdispersed(family: str) -> Note:
    """Return the note on counts that vary too much, with the family that allows for that."""
    wider = "betabinom" if family in ("binom", "bernoulli") else "nbinom"
    advice = "a family with a longer tail" if family in ("nbinom", "betabinom") else wider
    return note("overdispersed", model=family, advice=advice)
