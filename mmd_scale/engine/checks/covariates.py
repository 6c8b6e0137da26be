"""Rows of a regression whose covariates are unusual."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.engine.checks.adequacy import noisiness, shift
from mmd_scale.engine.estimation import Estimate
from mmd_scale.notes import Note, note
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

# In lengths of a column's shortest half, from its middle: 4 deviations of a normal column. That
# half lies among the good rows even where two in five are bad, as the quartiles do not.
_REMOTE = 3.0
_LEAST_SHARE = 0.02
_LARGE_SHIFT = 0.15  # in standard deviations of the estimate from one row


def leverage(found: Estimate) -> Iterator[Note]:
    """Where a law's spread follows its mean, even a far outlier pulls on the estimates.

    The clean rows beside it make up for that, unless the outliers have covariates of their own.
    """
    problem, sample = found.problem, found.problem.rows.subsample
    if not (problem.model.coefficients and problem.contamination.estimated):
        return
    a, g = problem.objective().criterion.rows(problem.contamination.own(found.theta), sample, True)
    far = g[:, 0] < 1e-3 * a[:, 0]
    if not 0.005 <= far.mean() < 1 or not np.ptp(a[:, 0]) > 1e-9:
        return
    slopes = np.c_[a[:, 1:], -2 * a[:, 0] / (1 - far.mean())]  # the last is the contamination's
    pulls = (far - far.mean())[:, None] * (slopes - slopes.mean(axis=0))
    shifts = pulls @ found.local.inverse
    mean = shifts.mean(axis=0)
    clear = np.abs(mean) > 4 * shifts.std(axis=0) * (noisiness(found) / len(sample)) ** 0.5
    if found.local.in_errors(mean * clear) > 1.5:
        yield note("leverage", model=problem.model.name)


def remote_rows(found: Estimate) -> Iterator[Note]:
    """A tilted fit can pass through a cloud of bad rows and still reach most of the good ones.

    It is then the loss's true minimum, and only the good rows' own gradient shows the tilt.
    """
    problem, sample = found.problem, found.problem.rows.subsample
    if not isinstance(problem.model, Regression) or not (k := problem.model.coefficients):
        return
    remote = _remote(sample[:, problem.model.covariate_columns])
    if remote.mean() < _LEAST_SHARE or (~remote).sum() < max(10 * k, len(sample) / 2):
        return
    own = problem.contamination.own(found.theta)
    a, g = problem.objective().criterion.rows(own, sample[~remote], True)[..., : 1 + k]
    # Their share of outliers is not that of all the rows.
    clean = g[:, 0].mean() / a[:, 0].mean() if problem.contamination.estimated else 1.0
    size, evidence = shift(clean * a[:, 1:] - 2 * g[:, 1:])
    if size > _LARGE_SHIFT and evidence > noisiness(found):
        yield note("remote-rows", share=remote.mean())


def _remote(x: Array) -> Array:
    """A column that is mostly one value, as an indicator is, makes no row remote."""
    ordered, half = np.sort(x, axis=0), len(x) // 2
    first = (ordered[half:] - ordered[: len(x) - half]).argmin(axis=0)
    low, high = (ordered[first + step, np.arange(x.shape[1])] for step in (0, half))
    return ((np.abs(x - (low + high) / 2) > _REMOTE * (high - low)) & (high > low)).any(axis=1)
