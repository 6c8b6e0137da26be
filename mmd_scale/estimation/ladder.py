"""The fixed points of a regression on normal scores at several widths, and the choice among them.

A narrow kernel resists near outliers and leverage, and a wide one is efficient. The kernels, from
narrow to wide, are the rungs of a ladder. Each rung starts from the one before. The fit climbs
while a rung agrees with every lower one, and takes the most precise of those that it reaches. Every
array has a first axis of groups.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from mmd_scale.arrays import (
    diagonal,
    inverse_of_positive,
    median,
    outer,
    pick,
    sandwiched,
    thinning,
    times_vector,
    whitening,
    without_nan,
)
from mmd_scale.families.links import IDENTITY
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.inference.fixed_point import (
    LEAST_SLOPE,
    Limits,
    Slopes,
    redundant,
    solve,
    stable_inverse,
)
from mmd_scale.regression.equations import Equations, Sums
from mmd_scale.regression.row_terms import RowTerms
from mmd_scale.regression.sandwich import Meat, Pooled
from mmd_scale.regression.scores_metric import LADDER, NARROW, Rung, ScoresRegression
from mmd_scale.types import Array

#: From some groups' thetas and their places, to their equations.
SlopesFunction = Callable[[Array, Array], Slopes]
_LEVEL = 0.01  # of the test whether two rungs agree
#: Two rungs may differ by this share of an estimate's variance, even where their rows do not.
SLACK = 0.02
# A constant ends this far from its start, on its link's scale: a factor of 1,100 in a logarithm.
_FURTHEST = 7.0
_INSIDE = 1e-6  # normal scores from a user's bound, at which a function may have no value
_LEAST_EXPLAINED = 0.02  # steps stop where the laws explain no more than this share of the rows
_SOUND_EXPLAINED = 0.3  # a rung counts only where they explain more than this share
# Leverage points are harmless if they move the other rows' laws by under so many normal scores,
# and keep this share of their closeness under the fit to those rows alone.
_HARMLESS_SHIFT, _KEPT_CLOSENESS = 0.12, 0.8
_COLLAPSED = 0.1  # of a robust start's spread, which is seldom off by a factor of 2
_TYPICAL_ROWS = 64  # whose laws give the median spread


class Solution(NamedTuple):
    """A rung's fixed point, with the means of its equations there.

    ``influence`` takes a row's scores and closeness to its effect on theta and on the share that
    is ``explained``. ``products`` are those of the rows' scores, as a variance of their mean,
    and each predictor's variance has so many degrees of ``freedom``. ``held`` marks the coordinates
    that stay at a bound, or of which the rows say nothing.
    """

    theta: Array
    converged: Array
    held: Array
    explained: Array
    information: Array
    influence: Array
    products: Array
    freedom: Array

    @property
    def covariance(self) -> Array:
        """The sandwich covariance of theta and, last, of the share that is explained."""
        return sandwiched(self.influence, self.products)

    @property
    def sound(self) -> Array:
        """Which groups have converged, and explain enough of their rows for the rung to count."""
        return self.converged & (self.explained > _SOUND_EXPLAINED)


def limits(model: ScoresRegression, sample: Array) -> Limits:
    """Return the bounds of the constant shapes, and which coordinates move laws on their own."""
    if model.specification.function:
        lower, upper = model.space.box(len(sample))
        return Limits(lower + _INSIDE, upper - _INSIDE, np.zeros(lower.shape, bool), curved=True)
    labels = np.array(model.space.labels)
    further_intercepts = [p.intercept for p in model.predictors[1:]]
    bounded = np.isin(labels, [p.intercept for p in model.predictors[1:] if not p.design])
    separate = np.isin(labels, [model.predictors[0].intercept, *further_intercepts])
    separate = np.tile(separate, (len(sample), 1))
    for predictor, moving in zip(model.predictors, model.moving, strict=True):
        ordered = np.sort(sample[:, :1024, predictor.columns][..., moving[1:]], axis=1)
        at_most_two_values = (np.diff(ordered, axis=1) > 0).sum(axis=1) < 2
        separate[:, labels == predictor.coef] = at_most_two_values
    unlinked = np.isin(labels, [p.intercept for p in model.predictors if p.link == IDENTITY])
    if model.binary:  # the cuts between ordered classes move with the covariates' means
        cuts = np.isin(labels, [p.intercept for p in model.predictors if not p.design]) & unlinked
        bounded, separate = bounded & ~cuts, separate & ~cuts
    reach = np.where(bounded, _FURTHEST * (1 + 6 * unlinked), np.inf)
    return Limits(-reach, reach, separate)


def slopes_of(sums: Sums, weight: Array | float) -> Slopes:
    """Return the means of some sums over rows of a total weight, as the solver takes them."""
    score, jacobian, information = (
        each / np.reshape(weight, (-1, *[1] * (each.ndim - 1))) for each in sums
    )
    explains_some = score[:, -1] > _LEAST_EXPLAINED
    finite = np.isfinite(score + jacobian.sum(axis=2)).all(axis=1)
    lost = ~(explains_some & finite)
    return Slopes(score[:, :-1], jacobian[:, :-1], information, lost)


def in_real_noise(slopes: Slopes, model: ScoresRegression, rung: Rung) -> Slopes:
    """Return the equations of a quasi-likelihood, where rows vary more than their family allows.

    They have the same root, but the solver measures its steps in standard errors.
    """
    if not rung.flat or model.fits_a_spread:
        return slopes
    assert model.attachment
    dispersion = model.attachment.spread[:, None] ** 2
    return slopes._replace(
        score=slopes.score / dispersion,
        jacobian=slopes.jacobian / dispersion[..., None],
        information=slopes.information / dispersion[..., None],
    )


def slopes_function(equations: Equations, rung: Rung) -> SlopesFunction:
    """Return the function from some groups' thetas to their mean equations on a rung."""

    def function(theta: Array, groups: Array) -> Slopes:
        at = equations.take(groups).at(theta)
        terms = at.terms(at.compared(theta), rung)
        slopes = slopes_of(at.sums(terms), at.weights.sum(axis=1))
        return in_real_noise(slopes, at.model, rung)._replace(bending=at.bending(terms))

    return function


def best_start(equations: Equations, bounds: Limits) -> Array:
    """Return the best of the fixed points that the starts lead to on the lowest rung.

    They are compared under one metric, that of the narrowest which explains most rows. A law that
    explains a share w, and is r times as wide, has a closeness of w (width^2 + 4 r^2)^(-1/4).
    """
    starts = equations.model.starts
    function = slopes_function(equations, equations.model.blurred(LADDER[0]))
    if equations.model.binary and equations.model.family.vanishing:
        return _with_the_share_held(equations, function, bounds)
    if np.isnan(starts[:, 1:]).all():
        return starts[:, 0]
    ends = starts.copy()
    shares, spreads = np.full((2, *starts.shape[:2]), np.nan)
    for k in range(starts.shape[1]):
        theta, converged = solve(function, starts[:, k], bounds, equations.weights.shape[1] / 10)
        if converged.any():
            groups = np.flatnonzero(converged)
            group_equations = equations.take(groups)
            theta = theta[converged]
            closeness = group_equations.compared(theta).terms(NARROW, False).lines[-1]
            weights = group_equations.weights * group_equations.leverage_weights(LADDER[0])
            ends[groups, k] = theta
            shares[groups, k] = np.vecdot(closeness, weights) / weights.sum(axis=1)
            spreads[groups, k] = typical_spread(group_equations, theta, linked=True)
    with np.errstate(all="ignore"):
        unit = np.where(shares > 0.5, spreads, np.inf).min(axis=1, keepdims=True)
        ratios = without_nan(spreads / unit, nan=1.0)
        merits = np.minimum(shares, 1) * (NARROW**2 + 4 * ratios**2) ** -0.25 + (shares > 0.5)
    return pick(ends, without_nan(merits).argmax(axis=1))


def _with_the_share_held(equations: Equations, function: SlopesFunction, bounds: Limits) -> Array:
    """Return the fit of classes whose share of wrong labels stays at its start.

    Classes start without slopes, and the rows then say nothing of that share.
    """
    model = equations.model
    start = model.starts[:, 0]
    is_share = np.array(model.space.labels) == model.family.vanishing
    lower, upper = (np.where(is_share, start[0], end) for end in (bounds.lower, bounds.upper))
    held = bounds._replace(lower=lower, upper=upper)
    return solve(function, start, held, equations.weights.shape[1] / 10)[0]


def _typical_laws(equations: Equations, theta: Array) -> RowLaws:
    """Return the laws of a few of the rows, without any zeros or truncation."""
    model = equations.model
    x = equations.block.x
    rows = model.split(x[..., thinning(x.shape[-2], _TYPICAL_ROWS), :])
    return model.laws_at(model.etas(theta, rows), rows).nonzero.untruncated


def typical_spread(equations: Equations, theta: Array, linked: bool) -> Array:
    """Return the median change of the response, or of its link, over a unit of the normal score."""
    model = equations.model
    laws = _typical_laws(equations, theta)
    if model.binary:
        return np.ones(len(theta))
    with np.errstate(all="ignore"):
        ends = [laws.quantile(np.full((1, 1), side)) for side in (-0.5, 0.5)]
        if linked and model.family.discrete:  # rare counts have no spread at their middle
            ends = [laws.quantile(np.full((1, 1), side)) for side in (-2.5, 2.5)]
        low, high = (model.family.linked(each, laws.trials) if linked else each for each in ends)
        return without_nan(median(high - low, axis=1))


def collapsed(equations: Equations, start: Array, theta: Array) -> Array:
    """Return the groups whose laws have shrunk onto ties, such as zeros, since a robust start."""
    if equations.model.binary:
        return np.zeros(len(theta), bool)
    before, after = (_spread_of_ties(equations, each) for each in (start, theta))
    return after < _COLLAPSED * before


def _spread_of_ties(equations: Equations, theta: Array) -> Array:
    """Return ``typical_spread`` on the link's scale, or for counts their median variance."""
    if equations.model.continuous:
        return typical_spread(equations, theta, linked=True)
    laws = _typical_laws(equations, theta)
    with np.errstate(all="ignore"):
        return without_nan(median(laws.family.deviation(laws.values, laws.trials), axis=1)) ** 2


class Climb(NamedTuple):
    """Each rung's solution, and the products of the rows' scores on each two rungs.

    In a group whose leverage points are ``harmless``, the rung that leaves them out does not count.
    """

    solutions: list[Solution]
    products: Mapping[tuple[int, int], Array]
    harmless: Array


class Step(NamedTuple):
    """One rung's solution, the equations that hold there, their rows' terms and information."""

    solution: Solution
    equations: Equations
    terms: RowTerms
    information: Array


def step_to(equations: Equations, start: Array, rung: Rung, bounds: Limits) -> Step:
    """Return a rung's solution near a start."""
    function = slopes_function(equations, rung)
    theta, converged = solve(function, start, bounds, equations.weights.shape[1])
    at = equations.at(theta)
    compared = at.compared(theta)
    terms = at.terms(compared, rung)
    sums = at.sums(terms)
    pooled = Pooled.of(at, compared, terms, rung, sums.information / at.mean_weight[..., None])
    meat = Meat.of(at, terms, rung, pooled)
    solution = solution_at(theta, converged, sums, meat, at.weights.sum(axis=1), bounds)
    return Step(centred(solution, at), at, terms, pooled.information)


def climb(equations: Equations, start: Array, rungs: Sequence[Rung], bounds: Limits) -> Climb:
    """Return the solution on each rung. A rung that fails is not started from."""
    steps = list[Step]()
    for rung in rungs:
        steps.append(step_to(equations, start, rung, bounds))
        solution = steps[-1].solution
        start = np.where(solution.sound[:, None], solution.theta, start)
    scale = equations.weights.sum(axis=1)[:, None, None] ** -2.0
    lines = [each.equations.left_out_lines(each.terms, each.information) for each in steps]
    products = {
        (a, b): low.equations.products(lines[a], lines[b], high.equations) * scale
        for b, high in enumerate(steps)
        for a, low in enumerate(steps[: b + 1])
    }
    solutions = [each.solution for each in steps]
    return Climb(solutions, products, _harmless(equations, solutions, lines))


def choice(
    equations: Equations, start: Array, bounds: Limits
) -> tuple[Sequence[Rung], Climb, Array]:
    """Return the model's kernels, the climb through them, and each group's place among them."""
    model = equations.model
    rungs = equations.model.ladder
    if rungs == LADDER:
        rungs = tuple(map(model.blurred, LADDER[: 2 if model.binary else None]))
    climbed = climb(equations, start, rungs, bounds)
    thetas = [each.theta for each in climbed.solutions]
    return rungs, climbed, chosen_rungs(climbed, thetas, equations.weights.shape[1], 1.0, SLACK)


def _harmless(equations: Equations, solutions: Sequence[Solution], lines: Sequence[Array]) -> Array:
    """Return where the leverage points neither move the other rows' laws nor are disowned by them.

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
    if equations.model.binary:  # whose rows are all as close, and say less
        return squared_shift < _HARMLESS_SHIFT**2 / 10
    before, after = (np.vecdot(each[-1], remote_weights) for each in lines[:2])
    return (squared_shift < _HARMLESS_SHIFT**2) & (before >= _KEPT_CLOSENESS * after)


def solution_at(
    theta: Array, converged: Array, sums: Sums, meat: Meat, weight: Array, bounds: Limits
) -> Solution:
    """Return the solution after one more Newton step, from sums over rows of a total weight."""
    slopes = slopes_of(sums, weight)
    total = weight[:, None, None]
    uninformed = ~(diagonal(slopes.information) > 0)
    held = bounds.held(theta, slopes) | uninformed
    # A user's bound may be the truth, or just beside it. So a value there keeps its error.
    without_error = redundant(slopes.information) | uninformed if bounds.curved else held
    inverse = stable_inverse(slopes, without_error, LEAST_SLOPE / 10)
    influence = np.zeros(meat.products.shape)
    influence[:, :-1, :-1] = inverse
    influence[:, -1, -1] = 1.0
    influence[:, -1:, :-1] = -without_nan(sums.jacobian[:, -1:]) / total @ inverse
    means = without_nan(sums.scores) / weight[:, None]
    moved = times_vector(influence, means)
    takes_step = converged & (held == without_error).all(axis=1)
    theta = np.where(takes_step[:, None], theta + moved[:, :-1], theta)
    theta = np.clip(theta, bounds.lower, bounds.upper) if bounds.curved else theta
    explained = np.where(takes_step, moved[:, -1], means[:, -1])
    information = without_nan(slopes.information) * (outer(~held, ~held) | bounds.curved)
    return Solution(
        theta,
        converged,
        held,
        explained,
        information,
        influence,
        without_nan(meat.products) / total**2,
        meat.freedom,
    )


def centred(solution: Solution, equations: Equations) -> Solution:
    """Return the solution with the closeness centred on its mean in the ``products``."""
    weights = equations.weights
    products = solution.products.copy()
    squares = (weights**2 / equations.counts).sum(axis=1)
    products[:, -1, -1] -= solution.explained**2 * squares / weights.sum(axis=1) ** 2
    return solution._replace(products=products)


def chosen_rungs(
    climb: Climb, thetas: Sequence[Array], rows: float, shrink: float, slack: float
) -> Array:
    """Return each group's rung, by Hausman's test on the rungs' ``thetas``.

    The variances are those of so many ``rows``, times ``shrink``. ``slack`` is as for ``SLACK``.
    """
    solutions = climb.solutions
    inverses = [each.influence[:, :-1] for each in solutions]

    @functools.cache
    def covariance(a: int, b: int) -> Array:
        return inverses[a] @ without_nan(climb.products[a, b]) @ inverses[b].mT

    climbing = np.ones(len(thetas[0]), bool)
    log_volumes = []
    for high, upper in enumerate(solutions):
        for low, lower in enumerate(solutions[:high]):
            free = ~(lower.held | upper.held)
            lower_covariance = covariance(low, low)
            gap_covariance = (
                lower_covariance
                + covariance(high, high)
                - covariance(low, high)
                - covariance(low, high).mT
            )
            # The mean of the lower rung's sandwich and of the covariance that its model implies.
            blended = (lower_covariance + inverse_of_positive(lower.information) / rows) / 2
            gap = (thetas[high] - thetas[low]) * free
            # A leap to another root inflates the first variance. The second bounds it: no width
            # is twice as efficient as another, but leverage points can add any precision.
            bound = (slack + (0.5 if low else 1.0)) * blended
            variances = shrink * np.array([gap_covariance + slack * blended, bound])
            whitened_gaps = times_vector(whitening(variances * outer(free, free)), gap)
            statistic = np.vecdot(whitened_gaps, whitened_gaps).max(axis=0)
            differ = statistic > chdtri(np.maximum(free.sum(axis=1), 1), _LEVEL)
            disagree = differ & lower.sound & upper.sound
            excused = climb.harmless & (low == 0)
            climbing &= ~disagree | excused
        never_held = ~np.any([each.held & each.sound[:, None] for each in solutions], axis=0)
        upper_covariance = upper.covariance[:, :-1, :-1] * outer(never_held, never_held)
        ones_where_held = ~never_held[..., None] * np.eye(never_held.shape[1])
        log_volume = np.linalg.slogdet(upper_covariance + ones_where_held)[1]
        log_volumes.append(np.where(climbing & upper.sound, log_volume, np.inf))
    if len(log_volumes) > 1:  # no row is left out for its covariates without cause
        log_volumes[0] = np.where(log_volumes[1] < np.inf, np.inf, log_volumes[0])
    # Where no rung is sound, the one that explains most says best what went wrong.
    fallback = np.argmax([each.explained + each.converged for each in solutions], axis=0)
    return np.where(np.isposinf(log_volumes).all(axis=0), fallback, np.argmin(log_volumes, axis=0))
