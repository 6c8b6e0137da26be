"""The root of a regression's equations on one rung, with its sandwich covariance.

Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, nan_to_num, outer, times_vector
from mmd_scale.families.links import IDENTITY
from mmd_scale.inference.fixed_point import (
    LEAST_SLOPE,
    Limits,
    Slopes,
    redundant,
    solve,
    stable_inverse,
)
from mmd_scale.matrices import sandwiched
from mmd_scale.regression.equations import Equations, Sums
from mmd_scale.regression.row_terms import RowTerms
from mmd_scale.regression.sandwich import Meat, Pooled
from mmd_scale.regression.scores_metric import Rung, ScoresRegression
from mmd_scale.regression.starts import graded
from mmd_scale.types import Array

#: From some groups' thetas and those groups' indices, to their mean equations and derivatives.
SlopesFunction = Callable[[Array, Array], Slopes]
# A constant may move at most this far from its start, on its link's scale: a factor of 1,100 in a
# logarithm. One without a link has the square of that room, since its unit is only a guess.
_FURTHEST = 7.0
# Theta stays this many normal scores inside a user's bound, on which a function may have no value.
_INSIDE = 1e-6
_LEAST_EXPLAINED = 0.02  # steps stop where the laws explain no more than this share of the rows
_SOUND_EXPLAINED = 0.3  # a rung counts only where they explain more than this share
_SORTED_ROWS = 1024  # this many rows are looked at to tell whether a column has only two values


class Solution(NamedTuple):
    """A rung's fixed point, with the means of its equations there.

    ``explained`` is the rows' mean closeness, which is the share of them that the laws explain.
    ``information`` (groups, p, p) is that of a mean row. ``held`` (groups, p) marks the coordinates
    that stay at a bound, or of which the rows say nothing.

    ``influence`` and ``products``, both (groups, p + 1, p + 1), are the sandwich's bread and meat.
    The first takes the means of the equations and of the closeness to their effect on theta and on
    ``explained``, and the second is the covariance of those means. ``freedom`` has the degrees of
    freedom of each predictor's variance.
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
    """Return the bounds on theta, and which coordinates are intercepts or belong to indicators.

    Only parameters after the first that have no formula are bounded. A user's function has the
    user's own bounds instead, and no coordinate is marked.
    """
    if model.specification.function:
        lower, upper = model.space.box(len(sample))
        return Limits(lower + _INSIDE, upper - _INSIDE, np.zeros(lower.shape, bool), curved=True)
    labels = np.array(model.space.labels)
    is_constant = np.isin(labels, [p.intercept for p in model.predictors if not p.design])
    unlinked = np.isin(labels, [p.intercept for p in model.predictors if p.link == IDENTITY])
    # The cuts between ordered classes move with the covariates' means, however far that is.
    is_cut = is_constant & unlinked & model.categorical
    bounded = is_constant & (labels != model.predictors[0].intercept) & ~is_cut
    if model.specification.zeros == "hurdle":  # whose share of zeros is seen, however small it is
        bounded &= labels != model.predictors[-1].intercept
    reach = np.where(bounded, np.where(unlinked, _FURTHEST**2, _FURTHEST), np.inf)
    # Levels make up for the mean of a column such as the year, which may be many times the noise.
    located = (model.owners == 0) & (model.family.moves == "loc")
    separate = _intercepts_and_indicators(model, sample) & ~is_cut & ~located
    return Limits(-reach, reach, separate, saturating=model.categorical)


def _intercepts_and_indicators(model: ScoresRegression, sample: Array) -> Array:
    """Return which coordinates are intercepts, or coefficients of columns with two values."""
    labels = np.array(model.space.labels)
    is_intercept = np.isin(labels, [p.intercept for p in model.predictors])
    chosen = np.tile(is_intercept, (len(sample), 1))
    for predictor, moving in zip(model.predictors, model.moving, strict=True):
        columns = sample[:, :_SORTED_ROWS, predictor.columns][..., moving[1:]]
        chosen[:, labels == predictor.coef] = ~graded(columns)
    return chosen


def slopes_of(sums: Sums, weight: Array | float) -> Slopes:
    """Return the equations as the solver takes them: their ``sums`` over the rows' ``weight``."""
    score, jacobian, information = (
        each / np.reshape(weight, (-1, *[1] * (each.ndim - 1))) for each in sums
    )
    explains_some = score[:, -1] > _LEAST_EXPLAINED
    finite = np.isfinite(score + jacobian.sum(axis=2)).all(axis=1)
    lost = ~(explains_some & finite)
    return Slopes(score[:, :-1], jacobian[:, :-1], information, lost)


def over_the_dispersion(slopes: Slopes, model: ScoresRegression, rung: Rung) -> Slopes:
    """Return the equations of a quasi-likelihood, where rows vary more than their family allows.

    They are divided by the dispersion. That leaves the root as it is, and matters because the
    solver measures its steps in standard errors. Under a kernel, or where the model fits a spread,
    they are returned unchanged.
    """
    if not rung.is_top or model.fits_a_spread:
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
        return over_the_dispersion(slopes, at.model, rung)._replace(
            curvature_correction=at.curvature_correction(terms)
        )

    return function


class RungFit(NamedTuple):
    """One rung's solution, with the equations that hold there.

    ``terms`` are those of their rows, and ``information`` is that of all the rows in theta.
    """

    solution: Solution
    equations: Equations
    terms: RowTerms
    information: Array


def fit_on_rung(equations: Equations, start: Array, rung: Rung, bounds: Limits) -> RungFit:
    """Return the root of a rung's equations that is reached from a start, with its sandwich."""
    function = slopes_function(equations, rung)
    theta, converged = solve(function, start, bounds, equations.size)
    at = equations.at(theta)
    compared = at.compared(theta)
    terms = at.terms(compared, rung)
    sums = at.sums(terms)
    pooled = Pooled.of(at, compared, terms, rung, sums.information)
    meat = Meat.of(at, terms, rung, pooled)
    solution = solution_at(theta, converged, sums, meat, at.weights.sum(axis=1), bounds)
    return RungFit(_centred(solution, at), at, terms, pooled.information)


def solution_at(
    theta: Array, converged: Array, sums: Sums, meat: Meat, weight: Array, bounds: Limits
) -> Solution:
    """Return the solution after one more Newton step, from sums over rows of a total weight."""
    slopes = slopes_of(sums, weight)
    total_weight = weight[:, None, None]
    uninformed = ~(diagonal(slopes.information) > 0)
    held = bounds.held(theta, slopes) | uninformed
    # The rows that are left out may be all that told two coordinates apart.
    without_error = redundant(slopes.information) | uninformed
    if not bounds.curved:  # a user's bound may be the truth, so a value there keeps its error
        without_error |= held
    # Where such a bound holds the fit, the equations are not 0, and the information is a safer
    # bread than their Jacobian.
    is_root = np.all(without_error | ~held, axis=1)
    jacobian = np.where(is_root[:, None, None], slopes.jacobian, slopes.information)
    # The floor on the Jacobian is lower than for a step, since raising it understates the errors.
    inverse = stable_inverse(slopes._replace(jacobian=jacobian), without_error, LEAST_SLOPE / 10)
    influence = np.zeros(meat.products.shape)
    influence[:, :-1, :-1] = inverse
    influence[:, -1, -1] = 1.0
    influence[:, -1:, :-1] = -nan_to_num(sums.jacobian[:, -1:]) / total_weight @ inverse
    means = nan_to_num(sums.pulls) / weight[:, None]
    changes = times_vector(influence, means)
    takes_step = converged & is_root
    theta = np.where(takes_step[:, None], theta + changes[:, :-1], theta)
    theta = np.clip(theta, bounds.lower, bounds.upper) if bounds.curved else theta
    explained = np.where(takes_step, changes[:, -1], means[:, -1])
    information = nan_to_num(slopes.information) * (outer(~held, ~held) | bounds.curved)
    return Solution(
        theta,
        converged,
        held,
        explained,
        information,
        influence,
        nan_to_num(meat.products) / total_weight**2,
        meat.freedom,
    )


def _centred(solution: Solution, equations: Equations) -> Solution:
    """Return the solution with the closeness centred on its mean in the ``products``."""
    weights = equations.weights
    products = solution.products.copy()
    squared_weights = (weights**2 / equations.counts).sum(axis=1)
    products[:, -1, -1] -= solution.explained**2 * squared_weights / weights.sum(axis=1) ** 2
    return solution._replace(products=products)
