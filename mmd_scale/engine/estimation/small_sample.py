"""What the sandwich misses with few rows, few rows to a coefficient, or few events.

The rows' own J is then noisy, and is low just when the estimate is far off. So it is averaged
with the fitted law's own sandwich, which has no such noise, and widened as a t interval is.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, outer
from mmd_scale.data.rows import Block
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.newton import QuadraticApproximation, measure
from mmd_scale.models.base import Model
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import ScoreCovariance, t_over_normal
from mmd_scale.types import Array

_STEP = 0.05  # in theta: wide, since the gain is itself made of differences
# From this many effective rows the plain sandwich covers 94%. The corrections are whole at half.
_MANY = 250
_BIAS_MATTERS = 1000  # rows over the coefficients squared, past which the bias is 4% of an error
_GAIN_ROWS = 100  # to a coefficient, at which a subsample gives that bias to about 1%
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

    rows: Array
    strength: Array
    widening: Array


def corrected(
    problem: Problem, local: QuadraticApproximation, given: ScoreCovariance | None
) -> tuple[QuadraticApproximation, SmallSampleCorrection]:
    """Return each group's loss with a corrected J, from that of its rows or one that is ``given``.

    Dependent rows have their errors widened by as much as independent ones would, less what the t
    quantiles of their intervals do already.
    """
    if given is None:
        return _for_independent_rows(problem, local, local.n)
    own = local.with_score_covariance(given.covariance[None])
    if not given.groups:
        return _for_independent_rows(problem, own, given.rows)
    independent = local.with_score_covariance(given.independent[None])
    wider, correction = _for_independent_rows(problem, independent, given.rows)
    before, after = (np.abs(diagonal(each.covariance)) + 1e-300 for each in (independent, wider))
    factors = np.maximum(np.sqrt(after / before) / given.widening, 1.0)
    if (factors == 1).all():
        return own, correction._replace(widening=np.ones(1))
    covariance = own.covariance * outer(factors, factors)
    return _with_covariance(own, covariance), correction._replace(widening=factors.max(axis=1))


def _for_independent_rows(
    problem: Problem, plain: QuadraticApproximation, worth: float
) -> tuple[QuadraticApproximation, SmallSampleCorrection]:
    """The rows are ``worth`` so many of equal weight. A flat loss is left as it is."""
    theta, model, contamination = plain.at.theta, problem.model, problem.contamination
    usable, ones = plain.determined & plain.movable.any(), np.ones(len(theta))
    if not usable.any():
        return plain, SmallSampleCorrection(np.inf * ones, 0 * ones, ones)
    share = contamination.share(contamination.clipped(theta))
    own = plain.movable & ~contamination.coordinate(theta.shape[1])
    rows = bulk = worth * (1 - share) * model.least_share(contamination.own(theta))
    local, one_column = _for_coefficients(problem, plain), model.responses == 1
    law = _fitted_law(problem, theta, share) if one_column or (rows < _MANY).any() else None
    if law and own.any() and one_column:
        block = law.rows.parts[0]
        influence = law.scores(theta, law.rows.samples) @ local.inverse[..., own]
        rows = np.minimum(rows, worth * _steadiness(influence, block.weights))
    rows = np.where(usable, rows, np.inf)
    strength = np.clip(_MANY / np.maximum(rows, 1e-9) - 1, 0, 1)
    if not strength.any():
        return local, SmallSampleCorrection(rows, strength, ones)

    covariance = local.covariance
    if law:
        ideal = measure(law, theta, local.movable, local)
        # Counts are often all alike, and then their own J is far too small.
        trust = (0.5 if model.continuous else 0.7) * strength * ideal.determined
        gap = np.nan_to_num(ideal.covariance) * local.n / worth - covariance
        covariance = covariance + trust[:, None, None] * gap
    factor = _inflation(model, np.maximum(bulk, 1e-9), own.sum(), law is not None)
    covariance = covariance * (1 + strength * (factor - 1))[:, None, None]
    widening = np.where(strength > 0, plain.in_errors(np.sqrt(np.abs(diagonal(covariance)))), 1.0)
    local = _with_covariance(local, covariance, strength > 0)
    return local, SmallSampleCorrection(rows, strength, widening)


def _with_covariance(
    local: QuadraticApproximation, covariance: Array, groups: Any = True
) -> QuadraticApproximation:
    """Return the loss with the J whose sandwich is a covariance, in some of the groups."""
    changed = np.expand_dims(groups, (-1, -2)) & np.outer(local.movable, local.movable)
    wanted = local.n * local.at.hessian @ covariance @ local.at.hessian
    return local.with_score_covariance(np.where(changed, wanted, local.at.score_covariance))


def _steadiness(influence: Array, weights: Array) -> Array:
    """Return how many rows of a normal law one row is worth for J, from (..., rows, p) of them."""
    squares, weights = influence**2, weights[..., None]
    second, fourth = ((weights * squares**k).sum(axis=-2) for k in (1, 2))
    return 2 / np.maximum((fourth / np.maximum(second**2, 1e-300)).max(axis=-1) - 1, 1e-9)


def _inflation(model: Model, bulk: Array, parameters: int, averaged: bool) -> Any:
    """Return the variances' factor for the t quantile and the bias of a ``bulk`` of few rows.

    ``averaged`` says whether the sandwich has been averaged with the fitted law's own.
    """
    if model.slopes and not averaged:
        return t_over_normal(np.maximum(_FREEDOM * (bulk - parameters), 2)) ** 2
    if not model.continuous and model.responses == 1:
        return 1.0
    freedom = np.minimum(bulk * model.responses - parameters, bulk - 1)
    return t_over_normal(np.maximum(freedom, 2)) ** 2 * (1 + _BIAS / bulk)


def _fitted_law(problem: Problem, theta: Array, share: Array) -> Objective | None:
    """Return the loss on stand-ins for rows from the fitted law, with a share of them far away."""
    own = problem.contamination.own(theta)
    if (law := problem.model.quadrature_points(own, problem.sample[:, :_ROWS])) is None:
        return None
    far = law.x[:, :1].copy()
    far[..., 0] = 1e100
    weights = np.c_[(1 - share[:, None]) * law.weights, share]
    used = weights.any(axis=0)
    return problem.objective().on(Block(np.hstack([law.x, far])[:, used], weights[:, used]))


def _for_coefficients(problem: Problem, local: QuadraticApproximation) -> QuadraticApproximation:
    """Return J with the coefficients' degrees of freedom, and with the square of the scale's bias.

    Fitting the coefficients lowers the loss by tr(H^-1 J) / 2n, over their block. That gain
    depends on the scale and the contamination, and its slope in them is what biases them.
    """
    if not problem.model.slopes:
        return local
    k, theta, n = problem.model.coefficients, local.at.theta, local.n
    small, slope = problem.small_objective(), np.zeros(theta.shape)
    if small.rows.size < _GAIN_ROWS * k:
        small = problem.pilot_objective() or problem.objective()
    steps = np.broadcast_to(np.eye(theta.shape[1]), local.at.hessian.shape)

    def gain(at: Array) -> Array:
        near = small.curvature(at, steps)
        inverse = np.linalg.pinv(np.nan_to_num(near.hessian[:, :k, :k]), hermitian=True)
        return (inverse * near.score_covariance[:, :k, :k]).sum(axis=(1, 2)) / 2

    for j in range(k, theta.shape[1]) if n < _BIAS_MATTERS * k * k else ():
        step = _STEP * steps[:, j]
        slope[:, j] = (gain(theta + step) - gain(theta - step)) / (2 * _STEP)
    spread = local.at.score_covariance * n / (n - k) + outer(slope, slope) / n
    changed = np.where(local.determined[:, None, None], spread, local.at.score_covariance)
    return local.with_score_covariance(changed)
