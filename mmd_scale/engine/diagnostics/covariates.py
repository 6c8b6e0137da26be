"""Rows of a regression whose covariates are unusual."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import chdtri

from mmd_scale.data.rows import Block
from mmd_scale.engine.diagnostics.adequacy import CHANCE, noisiness, shift
from mmd_scale.engine.estimation.solving import Estimate
from mmd_scale.inference.newton import polish
from mmd_scale.notes import Note, note
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

# In lengths of a column's shortest half, from its middle: 4 deviations of a normal column. That
# half lies among the good rows even where two in five are bad, as the quartiles do not.
_REMOTE = 3.0
_LEAST_SHARE = 0.02
_FAR = 1e-3  # an outlier is this much less close to its law than the law's own rows are
_MOVED = 1.5  # standard errors
_LARGE_SHIFT = 0.15  # in standard deviations of the estimate from one row
# The other rows disown the remote ones if, under their own fit, those keep only this share of
# their closeness. Tails of a skewed covariate hardly ever lose so much, so that slight evidence
# against the estimate is then enough.
_DISOWNED, _SLIGHT_CHANCE = 0.25, 0.1


def leverage(found: Estimate) -> Iterator[Note]:
    """Where a law's spread follows its mean, even a far outlier pulls on the estimates.

    The clean rows beside it make up for that, unless the outliers have covariates of their own.
    """
    problem, sample = found.problem, found.problem.rows.subsample
    if not (problem.model.coefficients and problem.contamination.estimated):
        return
    a, g = problem.objective().criterion.rows(problem.contamination.own(found.theta), sample, True)
    far = g[:, 0] < _FAR * a[:, 0]
    if not 0.005 <= far.mean() < 1 or not np.ptp(a[:, 0]) > 1e-9:
        return
    slopes = np.c_[a[:, 1:], -2 * a[:, 0] / (1 - far.mean())]  # the last is the contamination's
    pulls = (far - far.mean())[:, None] * (slopes - slopes.mean(axis=0))
    shifts = pulls @ found.local.inverse
    mean = shifts.mean(axis=0)
    clear = np.abs(mean) > 4 * shifts.std(axis=0) * (noisiness(found) / len(sample)) ** 0.5
    if found.local.in_errors(mean * clear) > _MOVED or _held_by(found, far):
        yield note("leverage", model=problem.model.name)


def _held_by(found: Estimate, far: Array) -> bool:
    """Among few rows, remote outliers can pull the fit all the way, until they pull no more."""
    if not found.problem.rows.all_sampled:
        return False
    if (far & _remote_in(found)).sum() <= max(far.sum() / 2, 1):
        return False
    theta = _fitted_to(found, ~far)
    return theta is not None and _moved(found, theta)


def remote_rows(found: Estimate) -> Iterator[Note]:
    """A tilted fit can pass through a cloud of bad rows and still reach most of the good ones.

    It is then the loss's true minimum, and only the good rows' own gradient shows the tilt.
    """
    problem, sample = found.problem, found.problem.rows.subsample
    if not (k := problem.model.coefficients) or not testable(remote := _remote_in(found), k):
        return
    own = problem.contamination.own(found.theta)
    a, g = problem.objective().criterion.rows(own, sample[~remote], True)[..., : 1 + k]
    # Their share of outliers is not that of all the rows.
    clean = g[:, 0].mean() / a[:, 0].mean() if problem.contamination.estimated else 1.0
    size, evidence = shift(clean * a[:, 1:] - 2 * g[:, 1:])
    evidence /= noisiness(found)
    if (size > _LARGE_SHIFT and evidence > 1) or (
        evidence > slight(k) and _disowned(found, remote)
    ):
        yield note("remote-rows", share=remote.mean())


def testable(remote: Array, coefficients: int) -> Any:
    """Whether there are remote rows, and enough others to judge them. Rows are the last axis."""
    least = max(5 * coefficients, remote.shape[-1] / 2)
    return (remote.mean(axis=-1) >= _LEAST_SHARE) & ((~remote).sum(axis=-1) >= least)


def slight(coefficients: int) -> float:
    """The evidence that is enough where the remote rows are disowned."""
    return float(chdtri(coefficients, _SLIGHT_CHANCE) / chdtri(coefficients, CHANCE))


def _disowned(found: Estimate, remote: Array) -> bool:
    problem = found.problem
    if (theta := _fitted_to(found, ~remote)) is None or not _moved(found, theta):
        return False
    criterion, rows = problem.objective().criterion, problem.rows.subsample[remote]
    terms = (
        criterion.rows(problem.contamination.own(each), rows, False)
        for each in (found.theta, theta)
    )
    before, after = (np.mean(g / a) for a, g in terms)
    return bool(before > 10 * _FAR and after < _DISOWNED * before)


def _fitted_to(found: Estimate, kept: Array) -> Array | None:
    """The nearby minimiser on some rows of the subsample. None if they do not determine one."""
    problem, rows = found.problem, found.problem.rows.subsample[kept]
    objective, share = problem.objective().on(Block(rows)), problem.contamination
    own = share.own(found.theta)
    terms = objective.criterion.sums(own[None], rows, None, False)[..., 0]
    start = share.joined(own, share.best_share(*terms)[0])
    theta, local, _ = polish(objective, start, found.local.movable)
    return None if local.undetermined[: problem.model.coefficients].any() else theta


def _moved(found: Estimate, theta: Array) -> bool:
    coefficients = np.arange(len(theta)) < found.problem.model.coefficients
    return found.local.in_errors((theta - found.theta) * coefficients) > _MOVED


def _remote_in(found: Estimate) -> Array:
    model, sample = found.problem.model, found.problem.rows.subsample
    assert isinstance(model, Regression)
    return remote_among(sample[:, model.covariate_columns])


def remote_among(x: Array) -> Array:
    """Which rows of x (..., row, column) are remote. An indicator makes none so."""
    ordered, n = np.sort(x, axis=-2), x.shape[-2]
    spans = ordered[..., n // 2 :, :] - ordered[..., : n - n // 2, :]
    first = spans.argmin(axis=-2, keepdims=True)
    low, high = (np.take_along_axis(ordered, first + step, -2) for step in (0, n // 2))
    return ((np.abs(x - (low + high) / 2) > _REMOTE * (high - low)) & (high > low)).any(axis=-1)
