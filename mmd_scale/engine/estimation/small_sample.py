"""What the sandwich misses with few rows, few rows to a coefficient, or few events.

The rows' own J is then noisy, and is low just when the estimate is far off. So it is averaged
with the fitted law's own sandwich, which has no such noise, and widened as a t interval is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from mmd_scale.data.rows import Block
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.newton import QuadraticApproximation, measure
from mmd_scale.models.base import Model
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import ScoreCovariance
from mmd_scale.types import Array

_STEP = 0.05  # in theta: wide, since the gain is itself made of differences
# From this many effective rows the plain sandwich covers 94%. The corrections are whole at half.
_MANY = 250
_MOST_PARAMETERS = 60  # with more, the fitted law's own Hessian costs more than the fit
_BIAS_MATTERS = 1000  # rows over the coefficients squared, past which the bias is 4% of an error
_ROWS = 512  # of covariates, which stand for all of them
# The variance is this much more, over the rows: a scale is biased low, and so are its errors.
_BIAS = 2.5
# Degrees of freedom from one row of a regression. A slope's J is a mean of squares of covariate
# times score, whose kurtosis is about 6. That gives 2 / (6 - 1), and the noise of H takes the rest.
_FREEDOM = 1 / 3


class SmallSampleCorrection(NamedTuple):
    """How many ``rows`` a normal law would need for as steady a J, and what was done about it.

    ``strength`` runs from 0, for no correction, to 1. ``widening`` is of the standard errors.
    """

    rows: float = np.inf
    strength: float = 0.0
    widening: float = 1.0


def strength_for(rows: Any) -> Array:
    return np.clip(_MANY / np.maximum(rows, 1e-9) - 1, 0, 1)


def steadiness(influence: Array, weights: Array) -> Array:
    """How many rows of a normal law one row is worth for J, from influences (..., row, p)."""
    squares, weights = influence**2, weights[..., None]
    second, fourth = ((weights * squares**k).sum(axis=-2) for k in (1, 2))
    return 2 / np.maximum((fourth / np.maximum(second**2, 1e-300)).max(axis=-1) - 1, 1e-9)


def trust_in_law(model: Model) -> float:
    """The share of the fitted law's own sandwich."""
    return 0.5 if model.continuous else 0.7


def inflation(model: Model, bulk: Any, parameters: int, averaged: bool) -> Any:
    """Of the variances, for the t quantile and the bias that a ``bulk`` of few rows has.

    ``averaged`` says whether the sandwich has been averaged with the fitted law's own.
    """
    if model.coefficients and not averaged:
        return _as_wide_as_t(_FREEDOM * (bulk - parameters))
    if not model.continuous and model.bandwidth.size == 1:
        return 1.0
    freedom = np.minimum(bulk * model.bandwidth.size - parameters, bulk - 1)
    return _as_wide_as_t(freedom) * (1 + _BIAS / bulk)


def _as_wide_as_t(freedom: Any) -> Any:
    return (stdtrit(np.maximum(freedom, 2), 0.975) / ndtri(0.975)) ** 2


def bias_slope(gain: Callable[[Array], Any], theta: Array, k: int, n: int) -> Array:
    """The slope of the coefficients' gain in the other coordinates, where it matters."""
    slope = np.zeros(theta.shape)
    for j, step in enumerate(_STEP * np.eye(theta.shape[-1])):
        if j >= k and n < _BIAS_MATTERS * k * k:
            slope[..., j] = (gain(theta + step) - gain(theta - step)) / (2 * _STEP)
    return slope


def corrected(
    problem: Problem, local: QuadraticApproximation, given: ScoreCovariance | None
) -> tuple[QuadraticApproximation, SmallSampleCorrection]:
    """With the J of weighted or dependent rows, if that is ``given``."""
    if given:
        local = replace(local, at=local.at._replace(score_covariance=given.covariance))
    if given and given.groups:  # their few degrees of freedom are in the intervals' t quantiles
        return local, SmallSampleCorrection()
    if local.undetermined.any() or not local.movable.any():
        return local, SmallSampleCorrection()
    plain, theta, contamination = local, local.at.theta, problem.contamination
    share = float(contamination.share(contamination.clipped(theta)))
    own = local.movable & ~contamination.coordinate(len(theta))
    worth = given.rows if given else local.n
    rows = bulk = worth * (1 - share) * problem.model.least_share(contamination.own(theta))
    local, law = _for_coefficients(problem, local), _fitted_law(problem, theta, share)
    if law and own.any() and problem.model.bandwidth.size == 1:
        block = law.rows.whole()
        influence = law.scores(theta, block.x) @ local.inverse[:, own]
        rows = min(rows, worth * float(steadiness(influence, block.weights)))
    if not (strength := float(strength_for(rows))):
        return local, SmallSampleCorrection(rows)

    covariance = local.covariance
    if law and not (ideal := measure(law, theta, local.movable, local)).undetermined.any():
        gap = ideal.covariance * local.n / worth - covariance
        covariance = covariance + strength * trust_in_law(problem.model) * gap
    factor = inflation(problem.model, bulk, own.sum(), law is not None)
    covariance = covariance * (1 + strength * (factor - 1))
    hessian, block_of = local.at.hessian, np.outer(local.movable, local.movable)
    spread = np.where(block_of, local.n * hessian @ covariance @ hessian, local.at.score_covariance)
    local = replace(local, at=local.at._replace(score_covariance=spread))
    return local, SmallSampleCorrection(
        rows, strength, plain.in_errors(np.sqrt(np.diag(covariance)))
    )


def _fitted_law(problem: Problem, theta: Array, share: float) -> Objective | None:
    """The loss on stand-ins for rows from the fitted law, with its share of them far away."""
    if len(theta) > _MOST_PARAMETERS:
        return None
    own = problem.contamination.own(theta)
    if (law := problem.model.quadrature_points(own, problem.rows.subsample[:_ROWS])) is None:
        return None
    far = law.x[:1].copy()
    far[0, 0] = 1e100
    block = Block(np.vstack([law.x, far]), np.r_[(1 - share) * law.weights, share])
    return problem.objective().on(block.cut(block.weights > 0))


def _for_coefficients(problem: Problem, local: QuadraticApproximation) -> QuadraticApproximation:
    """J with the coefficients' degrees of freedom, and with the square of the scale's bias.

    Fitting the coefficients lowers the loss by tr(H^-1 J) / 2n, over their block. That gain
    depends on the scale and the contamination, and its slope in them is what biases them.
    """
    k, at = problem.model.coefficients, local.at
    if not k:
        return local
    small, size = problem.small_objective(), len(at.theta)

    def gain(theta: Array) -> float:
        near = small.curvature(theta, np.eye(size))
        inverse = np.linalg.pinv(near.hessian[:k, :k], hermitian=True)
        return float(np.trace(inverse @ near.score_covariance[:k, :k])) / 2

    slope = bias_slope(gain, at.theta, k, local.n)
    spread = at.score_covariance * local.n / (local.n - k) + np.outer(slope, slope) / local.n
    return replace(local, at=at._replace(score_covariance=spread))
