"""Notes on rows of a regression whose covariates are unusual.

A *remote* row has unusual covariates, and a *far* row has a response far from its fitted law. As in
``objectives/criterion.py``, a row's loss is a - 2 g, and g / a is its closeness to its law.
"""

from __future__ import annotations

import numpy as np
from scipy.special import chdtri

from mmd_scale.data.rows import Block
from mmd_scale.diagnostics.adequacy import CHANCE, design_effect, mean_score_test
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.newton import polish
from mmd_scale.notes import NotesByGroup, note
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

# A value is remote beyond this many lengths of its column's shortest half, from that half's middle.
# That is 4 standard deviations of a normal column. The shortest half lies among the good rows even
# where two in five are bad, as the quartiles do not.
_REMOTE = 3.0
_LEAST_SHARE = 0.02  # of remote rows, under which their effect is not tested
_LEAST_FAR = 0.005  # the same for far outliers
_ROWS_TO_A_COEFFICIENT = 5  # the fewest ordinary rows for each, by which to judge the remote ones
_FAR = 1e-3  # the closeness under which a row is far. A law's own rows have a mean of 1
_LARGE_MOVE = 1.5  # standard errors, beyond which a move of the estimate deserves a note
_CLEAR_PULL = 4  # standard errors of the mean pull, within which it is put down to chance
_LARGE_SHIFT = 0.15  # the tilt that alone earns a note, in standard errors of one row's estimate
# The other rows reject the remote ones if, under their own fit, those keep under this share of
# their closeness. Tails of a skewed covariate hardly ever lose so much.
_CLOSENESS_LEFT = 0.25
_SLIGHT_CHANCE = 0.1  # the p-value of a tilt under which that refit is made. It only screens


def leverage(estimate: Estimate) -> NotesByGroup:
    """Yield a note where far outliers with covariates of their own move the estimate.

    Where a law's spread follows its mean, even a far outlier pulls on the estimates.
    The clean rows beside it make up for that, unless the outliers have covariates of their own.
    """
    problem = estimate.problem
    if not (problem.model.coefficient_count and problem.contamination.estimated):
        return
    a, g = problem.objective().row_terms(estimate.theta, problem.sample, gradient=False)[..., 0]
    far = g < _FAR * a
    share = far.mean(axis=1)
    spread_varies = np.ptp(a, axis=1) > 1e-9  # between rows, by more than rounding
    for k in np.flatnonzero((share >= _LEAST_FAR) & (share < 1) & spread_varies).tolist():
        of_group = estimate.take(k)
        if _far_rows_pull(of_group, far[k]) or _far_rows_hold_the_fit(of_group, far[k]):
            yield k, note("leverage", model=problem.model.name)


def _far_rows_pull(estimate: Estimate, far: Array) -> bool:
    """Return whether one group's far rows pull its estimate more than typical rows would."""
    sample = estimate.problem.rows.subsample
    a, _ = estimate.problem.objective().row_terms(
        estimate.theta, sample, gradient=True
    )  # then its slopes
    slopes = np.c_[a[:, 1:], -2 * a[:, 0] / (1 - far.mean())]  # the last is the contamination's
    pulls = (far - far.mean())[:, None] * (slopes - slopes.mean(axis=0))
    shifts = pulls @ estimate.local.inverse
    mean = shifts.mean(axis=0)
    least_clear = _CLEAR_PULL * shifts.std(axis=0) * (design_effect(estimate) / len(sample)) ** 0.5
    clear = np.abs(mean) > least_clear
    return bool(estimate.in_errors(mean * clear) > _LARGE_MOVE)


def _far_rows_hold_the_fit(estimate: Estimate, far: Array) -> bool:
    """Return whether one group's far rows are mostly remote, and move its coefficients.

    Remote outliers can pull the fit all the way, until they pull no more.
    """
    if (far & _remote_in(estimate)).sum() <= max(far.sum() / 2, 1):
        return False
    without = _fitted_to(estimate, ~far)
    of_all_rows = _fitted_to(estimate, np.ones_like(far))
    if without is None or of_all_rows is None:
        return False
    # Both fits are of the subsample, whose standard errors are larger than the estimate's.
    ratio_of_errors = min(len(far) / estimate.local.n, 1) ** 0.5
    return _is_large_move(estimate, (without - of_all_rows) * ratio_of_errors)


def remote_rows(estimate: Estimate) -> NotesByGroup:
    """Yield a note where rows with remote covariates tilt the fit.

    A tilted fit can pass through a cloud of bad rows and still reach most of the good ones.
    It is then the loss's true minimum, and only the good rows' own gradient shows the tilt.
    """
    coefficients = estimate.problem.model.coefficient_count
    if not coefficients:
        return
    remote = _remote_in(estimate)
    other_rows = (~remote.reshape(len(estimate.theta), -1)).sum(axis=1)
    enough_remote = remote.mean(axis=-1) >= _LEAST_SHARE
    testable = enough_remote & (
        other_rows >= max(_ROWS_TO_A_COEFFICIENT * coefficients, remote.shape[-1] / 2)
    )
    groups = np.flatnonzero(testable)
    if not len(groups):
        return
    estimate = estimate.take(groups)
    remote = np.atleast_2d(remote)[groups]
    problem = estimate.problem
    terms = problem.objective().row_terms(estimate.theta, problem.sample, gradient=True)
    terms = terms[..., : 1 + coefficients]  # each term, and its slopes in the coefficients
    a, g = np.where(remote[..., None], 0.0, terms)
    # The other rows' share of outliers is not that of all the rows, so it is estimated anew.
    clean_share = g[..., :1].sum(axis=1, keepdims=True) / a[..., :1].sum(axis=1, keepdims=True)
    clean_share = clean_share if problem.contamination.estimated else 1.0
    size, evidence = mean_score_test(clean_share * a[..., 1:] - 2 * g[..., 1:], other_rows[groups])
    evidence /= design_effect(estimate)
    clear = (size > _LARGE_SHIFT) & (evidence > 1)
    slight_evidence = chdtri(coefficients, _SLIGHT_CHANCE) / chdtri(coefficients, CHANCE)
    for j in np.flatnonzero(evidence > slight_evidence):
        if clear[j] or _refit_rejects_remote_rows(estimate.take(j), remote[j]):
            yield groups[j], note("remote-rows", share=remote[j].mean())


def _refit_rejects_remote_rows(estimate: Estimate, remote: Array) -> bool:
    """Return whether a fit without the remote rows differs, and takes them for outliers."""
    problem = estimate.problem
    theta = _fitted_to(estimate, ~remote)
    if theta is None or not _is_large_move(estimate, theta - estimate.theta):
        return False
    criterion = problem.objective().criterion
    rows = problem.rows.subsample[remote]
    terms = (
        criterion.rows(problem.contamination.without_share(each), rows, gradient=False)
        for each in (estimate.theta, theta)
    )
    before, after = (np.mean(g / a) for a, g in terms)
    were_counted = before > 10 * _FAR  # the estimate did not already take them for outliers
    return bool(were_counted and after < _CLOSENESS_LEFT * before)


def _fitted_to(estimate: Estimate, kept: Array) -> Array | None:
    """Return the nearby minimiser on the subsample's ``kept`` rows, or None if undetermined."""
    problem = estimate.problem
    rows = estimate.problem.rows.subsample[kept]
    objective = problem.objective().on(Block(rows[None]))
    contamination = problem.contamination
    model_theta = contamination.without_share(estimate.theta)
    terms = objective.criterion.sums(model_theta[None], rows, None, gradient=False)[..., 0]
    start = contamination.joined(model_theta, contamination.best_share(*terms)[0])
    theta, local, _ = polish(objective, start, estimate.local.movable)
    return None if local.undetermined[: problem.model.coefficient_count].any() else theta


def _is_large_move(estimate: Estimate, move: Array) -> bool:
    """Return whether a move in theta takes a coefficient over ``_LARGE_MOVE`` errors away."""
    coefficients = np.arange(len(move)) < estimate.problem.model.coefficient_count
    return bool(estimate.in_errors(move * coefficients) > _LARGE_MOVE)


def _remote_in(estimate: Estimate) -> Array:
    """Return which rows of the subsample have remote covariates."""
    model = estimate.problem.model
    sample = estimate.problem.rows.subsample
    assert isinstance(model, Regression)
    return remote_among(sample[..., model.covariate_columns])


def remote_among(x: Array) -> Array:
    """Return a mask of the rows of x (..., row, column) that are remote in any column.

    A column that has one value in over half of its rows, as an indicator does, makes no row remote.
    """
    ordered = np.sort(x, axis=-2)
    n = x.shape[-2]
    spans = ordered[..., n // 2 :, :] - ordered[..., : n - n // 2, :]
    first = spans.argmin(axis=-2, keepdims=True)
    low, high = (np.take_along_axis(ordered, first + step, -2) for step in (0, n // 2))
    return ((np.abs(x - (low + high) / 2) > _REMOTE * (high - low)) & (high > low)).any(axis=-1)
