"""The root of a regression's equations on one rung, with its sandwich covariance.

Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, outer, times_vector, without_nan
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

#: From some groups' thetas and their places, to their equations.
SlopesFunction = Callable[[Array, Array], Slopes]
# A constant may move at most this far from its start, on its link's scale: a factor of 1,100 in a
# logarithm. One without a link has the square of that room, since its unit is only a guess.
_FURTHEST = 7.0
_INSIDE = 1e-6  # normal scores from a user's bound, at which a function may have no value
_LEAST_EXPLAINED = 0.02  # steps stop where the laws explain no more than this share of the rows
_SOUND_EXPLAINED = 0.3  # a rung counts only where they explain more than this share
_SORTED_ROWS = 1024  # which show whether a column is an indicator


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
    is_cut = is_constant & unlinked & model.binary
    bounded = is_constant & (labels != model.predictors[0].intercept) & ~is_cut
    if model.specification.zeros == "hurdle":  # whose share of zeros is seen, however small it is
        bounded &= labels != model.predictors[-1].intercept
    reach = np.where(bounded, np.where(unlinked, _FURTHEST**2, _FURTHEST), np.inf)
    # Levels make up for the mean of a column such as the year, which may be many times the noise.
    located = (model.owners == 0) & (model.family.moves == "loc")
    separate = _intercepts_and_indicators(model, sample) & ~is_cut & ~located
    return Limits(-reach, reach, separate, saturating=model.binary)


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

    They are divided by the dispersion. That leaves the root as it is, and matters because the
    solver measures its steps in standard errors. Under a kernel, or where the model fits a spread,
    they are returned unchanged.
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


class Step(NamedTuple):
    """One rung's solution, with the equations that hold there.

    ``terms`` are those of their rows, and ``information`` is that of all the rows in theta.
    """

    solution: Solution
    equations: Equations
    terms: RowTerms
    information: Array


def step_to(equations: Equations, start: Array, rung: Rung, bounds: Limits) -> Step:
    """Return a rung's solution near a start."""
    function = slopes_function(equations, rung)
    theta, converged = solve(function, start, bounds, equations.size)
    at = equations.at(theta)
    compared = at.compared(theta)
    terms = at.terms(compared, rung)
    sums = at.sums(terms)
    pooled = Pooled.of(at, compared, terms, rung, sums.information)
    meat = Meat.of(at, terms, rung, pooled)
    solution = solution_at(theta, converged, sums, meat, at.weights.sum(axis=1), bounds)
    return Step(_centred(solution, at), at, terms, pooled.information)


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
    # Where it holds the fit away from the rows, their own slopes are those of no root.
    is_root = (held == without_error).all(axis=1)
    jacobian = np.where(is_root[:, None, None], slopes.jacobian, slopes.information)
    inverse = stable_inverse(slopes._replace(jacobian=jacobian), without_error, LEAST_SLOPE / 10)
    influence = np.zeros(meat.products.shape)
    influence[:, :-1, :-1] = inverse
    influence[:, -1, -1] = 1.0
    influence[:, -1:, :-1] = -without_nan(sums.jacobian[:, -1:]) / total @ inverse
    means = without_nan(sums.scores) / weight[:, None]
    moved = times_vector(influence, means)
    takes_step = converged & is_root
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


def _centred(solution: Solution, equations: Equations) -> Solution:
    """Return the solution with the closeness centred on its mean in the ``products``."""
    weights = equations.weights
    products = solution.products.copy()
    squares = (weights**2 / equations.counts).sum(axis=1)
    products[:, -1, -1] -= solution.explained**2 * squares / weights.sum(axis=1) ** 2
    return solution._replace(products=products)
