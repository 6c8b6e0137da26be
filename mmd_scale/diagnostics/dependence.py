"""Whether the rows look dependent, and whether the errors that allow for it can be trusted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.data.order import COORDINATES, clear_effect, runs_are_telling
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.notes import Note, NotesByGroup, note
from mmd_scale.objectives.variance import variance_ratios
from mmd_scale.types import Array

_FEW = 8  # degrees of freedom, under which t intervals cover less than 93% or are very wide
# The threshold for the correlation of neighbouring stretches of rows lies between these two.
_STILL_CORRELATED = 0.5  # the least that matters
_A_TREND = 0.85  # which chance hardly gives even to as few as nine stretches
_CLEAR = 3.6  # standard errors of such a correlation, which chance gives one time in 6,000
# The clusters' sums say nothing of a coefficient's error if they give it under these shares of the
# variance that independent rows would.
_WITHIN = 0.05  # for the variance of its estimate
_LONE = 0.01  # for the variance of its own score


def notes(estimate: Estimate) -> NotesByGroup:
    """Yield notes on rows that depend on their order, and on doubtful errors for dependence."""
    if estimate.problem.check_order:
        effects = _order_effects(estimate)
        for k in np.flatnonzero(effects > 1).tolist():
            yield k, note("dependent-rows", factor=effects[k] ** 0.5)
    if estimate.score_covariance and estimate.score_covariance.groups:
        yield from ((0, each) for each in _notes_on_the_errors(estimate.take(0)))


def _notes_on_the_errors(estimate: Estimate) -> Iterator[Note]:
    """Yield what is doubtful about one group's errors for clusters, or for rows in serial order."""
    problem = estimate.problem
    spread = estimate.score_covariance
    assert spread
    if spread.freedom < _FEW:
        what = "clusters" if problem.variance.clustered else "stretches of rows"
        yield note("few-clusters", count=spread.freedom + 1, what=what)
    elif problem.variance.clustered:
        inside = (
            variance_ratios(spread.covariance, spread.independent, estimate.local.inverse) < _WITHIN
        )
        doubtful = inside if inside.any() else _within_one_cluster(estimate)
        if doubtful.any():
            yield note("within-cluster", names=estimate.names(doubtful))
    stretches = problem.variance.stretches
    if stretches > _FEW:
        by_stretch = spread.groups[1 if problem.variance.clustered else 0]  # any clusters are first
        sums = by_stretch.sums[:, 2:] @ estimate.local.inverse  # two sums of weights come first
        # Von Neumann's estimate of the correlation, which a trend takes near 1 even in few sums.
        squared_differences = (np.diff(sums, axis=0) ** 2).sum(axis=0)
        correlations = 1 - squared_differences / (2 * (sums**2).sum(axis=0) + TINY)
        varying = (sums**2).any(axis=0)
        threshold = np.clip(_CLEAR / stretches**0.5, _STILL_CORRELATED, _A_TREND)
        if (correlations * varying).max() > threshold:
            yield note("long-memory", rows=problem.data.count // len(sums))


def _within_one_cluster(estimate: Estimate) -> Array:
    """Return which coordinates have next to none of independent rows' variance of the score.

    They are the coefficients of indicators that are hardly ever 1 outside one cluster.
    Their scores add up to 0 within it, so the clusters' sums say nothing of their errors.
    """
    assert estimate.score_covariance
    clustered = np.diag(estimate.score_covariance.covariance)
    independent = np.diag(estimate.score_covariance.independent)
    return (clustered < _LONE * independent) & estimate.local.movable


def _order_effects(estimate: Estimate) -> Array:
    """Return how much more the mean scores of runs of rows vary than independent rows' would.

    It is a ratio of variances for each group, and 1 where the runs show nothing clear.
    """
    problem = estimate.problem
    groups, p = estimate.theta.shape
    telling = runs_are_telling(problem.data, problem.model.responses)
    runs = problem.data.runs
    if runs is None or not telling.any():
        return np.ones(groups)
    x = problem.model.units.standardise(runs.reshape(groups, -1, runs.shape[-1]))
    eligible = estimate.local.movable & ~problem.contamination.coordinate(p)
    chosen = np.flatnonzero(eligible)[:COORDINATES]
    influence = problem.objective().scores(estimate.theta, x) @ estimate.local.inverse[..., chosen]
    return np.where(telling, clear_effect(influence.reshape(groups, *runs.shape[-3:-1], -1)), 1.0)
