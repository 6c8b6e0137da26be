"""The fixed points of a regression on normal scores at several widths, and the choice among them.

A narrow kernel resists near outliers and leverage, and a wide one is efficient. The kernels, from
narrow to wide, are the rungs of a ladder. Each rung starts from the one before. The fit climbs
while a rung agrees with every lower one, and takes the most precise of those that it reaches. Every
array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from mmd_scale.arrays import nan_to_num, outer, times_vector
from mmd_scale.estimation.roots import RungFit, Solution, fit_on_rung
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.matrices import inverse_of_positive, whitening
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, Rung
from mmd_scale.types import Array

_LEVEL = 0.01  # of the test whether two rungs agree
#: This share of an estimate's variance is added to that of the gap between two rungs, so that a
#: gap that is tiny beside the standard error never counts as a disagreement.
SLACK = 0.02
# Leverage points are harmless only if they move the other rows' laws by under this many normal
# scores, as a root mean square.
_HARMLESS_SHIFT = 0.12
# Their closeness under the fit without them must also be this share of that under the fit with
# them, or else they fit only because they have drawn the line to themselves.
_KEPT_CLOSENESS = 0.8
_CLASS_INFORMATION = 0.1  # about the information of a row of classes, over that of a normal row


class Climb(NamedTuple):
    """Each rung's solution, and what is needed to compare them.

    ``products[a, b]``, for rungs a <= b, is the covariance between their equations' means.
    In a group whose leverage points are ``harmless``, the rung that leaves them out does not count.
    """

    solutions: list[Solution]
    products: Mapping[tuple[int, int], Array]
    harmless: Array


def climb(equations: Equations, start: Array, rungs: Sequence[Rung], bounds: Limits) -> Climb:
    """Return the solutions on the ``rungs``, each found from the last sound one or ``start``."""
    fits = list[RungFit]()
    for rung in rungs:
        fits.append(fit_on_rung(equations, start, rung, bounds))
        solution = fits[-1].solution
        start = np.where(solution.sound[:, None], solution.theta, start)
    scale = equations.weights.sum(axis=1)[:, None, None] ** -2.0
    contributions = [
        each.equations.left_out_contributions(each.terms, each.information) for each in fits
    ]
    products = {
        (a, b): low.equations.products(contributions[a], contributions[b], high.equations) * scale
        for b, high in enumerate(fits)
        for a, low in enumerate(fits[: b + 1])
    }
    solutions = [each.solution for each in fits]
    return Climb(solutions, products, _harmless(equations, solutions, contributions))


def climb_and_choose(
    equations: Equations, start: Array, bounds: Limits
) -> tuple[Sequence[Rung], Climb, Array]:
    """Return the model's kernels, the climb through them, and each group's place among them."""
    model = equations.model
    rungs = equations.model.ladder
    if rungs == LADDER:
        rungs = tuple(map(model.blurred, LADDER[: 2 if model.categorical else None]))
    climbed = climb(equations, start, rungs, bounds)
    thetas = [each.theta for each in climbed.solutions]
    return rungs, climbed, chosen_rungs(climbed, thetas, equations.size, 1.0, SLACK)


def _harmless(
    equations: Equations, solutions: Sequence[Solution], contributions: Sequence[Array]
) -> Array:
    """Return a mask of the groups whose leverage points agree with the fit and hardly move it.

    No model is exactly right, so with enough rows the long tail of a covariate always differs
    clearly from its bulk. Leaving it out for that would cost most of the precision.
    """
    if len(solutions) < 2:
        return np.zeros(len(equations.weights), bool)
    without_remote, with_remote = solutions[:2]
    remote_weights = equations.weights * (
        equations.leverage_weights(LADDER[1]) - equations.leverage_weights(LADDER[0])
    )
    gap = with_remote.theta - without_remote.theta
    squared_shift = np.vecdot(gap, times_vector(without_remote.information, gap))
    if equations.model.categorical:  # every row of classes has the same closeness
        return squared_shift < _CLASS_INFORMATION * _HARMLESS_SHIFT**2
    closeness_without, closeness_with = (
        np.vecdot(each[-1], remote_weights) for each in contributions[:2]
    )
    stay_close = closeness_without >= _KEPT_CLOSENESS * closeness_with
    return (squared_shift < _HARMLESS_SHIFT**2) & stay_close


def chosen_rungs(
    climb: Climb, thetas: Sequence[Array], rows: float, variance_factor: float, slack: float
) -> Array:
    """Return the index of each group's rung, by Hausman's test on the rungs' ``thetas``.

    Of the sound rungs below the first that disagrees with a lower one, it is the most precise. Rung
    0, which leaves out leverage points, is taken only if rung 1 is not among them.

    ``rows`` is the number of rows that the climb was on. Its variances are multiplied by a
    ``variance_factor``, which is under 1 if the ``thetas`` come from more rows. ``slack`` is as for
    ``SLACK``.
    """
    solutions = climb.solutions
    test = _Hausman(climb, thetas, rows, variance_factor, slack)
    never_held = ~np.any([each.held & each.sound[:, None] for each in solutions], axis=0)
    climbing = np.ones(len(thetas[0]), bool)
    log_volumes = []
    for high, solution in enumerate(solutions):
        for low in range(high):
            excused = climb.harmless & (low == 0)
            climbing &= excused | ~test.disagree(low, high)
        reached = climbing & solution.sound
        log_volumes.append(np.where(reached, _log_volume(solution, never_held), np.inf))
    if len(log_volumes) > 1:  # no row is left out for its covariates without cause
        log_volumes[0] = np.where(log_volumes[1] < np.inf, np.inf, log_volumes[0])
    # Where no rung is sound, the one that explains most says best what went wrong.
    fallback = np.argmax([each.explained + each.converged for each in solutions], axis=0)
    return np.where(np.isposinf(log_volumes).all(axis=0), fallback, np.argmin(log_volumes, axis=0))


def _log_volume(solution: Solution, used: Array) -> Array:
    """Return the log determinant of the covariance of each group's ``used`` coordinates."""
    covariance = solution.covariance[:, :-1, :-1] * outer(used, used)
    ones_where_unused = ~used[..., None] * np.eye(used.shape[1])
    return np.linalg.slogdet(covariance + ones_where_unused)[1]


class _Hausman(NamedTuple):
    """The test whether two rungs agree. The fields are the arguments of ``chosen_rungs``."""

    climb: Climb
    thetas: Sequence[Array]
    rows: float
    variance_factor: float
    slack: float

    def _covariance(self, low: int, high: int) -> Array:
        """Return the covariance between two rungs' estimates."""
        left, right = (self.climb.solutions[k].influence[:, :-1] for k in (low, high))
        return left @ nan_to_num(self.climb.products[low, high]) @ right.mT

    def disagree(self, low: int, high: int) -> Array:
        """Return a mask of the groups in which two sound rungs differ by more than chance."""
        lower, upper = self.climb.solutions[low], self.climb.solutions[high]
        of_lower, between = self._covariance(low, low), self._covariance(low, high)
        of_the_gap = of_lower + self._covariance(high, high) - between - between.mT
        # The mean of the lower rung's sandwich and of the covariance that its model implies.
        blended = (of_lower + inverse_of_positive(lower.information) / self.rows) / 2
        # A leap to another root inflates the gap's variance, so the gap is also tested against a
        # bound on it. That is half the lower rung's variance, since no width is twice as efficient
        # as another. For rung 0 it is the whole, since leverage points can add any precision.
        bound = (self.slack + (0.5 if low else 1.0)) * blended
        variances = self.variance_factor * np.array([of_the_gap + self.slack * blended, bound])
        free = ~(lower.held | upper.held)
        gap = (self.thetas[high] - self.thetas[low]) * free
        whitened_gaps = times_vector(whitening(variances * outer(free, free)), gap)
        statistic = np.vecdot(whitened_gaps, whitened_gaps).max(axis=0)
        differ = statistic > chdtri(np.maximum(free.sum(axis=1), 1), _LEVEL)
        return differ & lower.sound & upper.sound
