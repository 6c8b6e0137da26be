"""The sandwich covariance of a loss's minimiser, with ``few_rows``' correction.

J is the covariance of the rows' gradients, and H is the loss's Hessian. The rows' own J is noisy
where they are few, or have few events, and is low just when the estimate is far off. The sandwich
that the fitted law implies has no such noise, so a share of it is added.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale import differences
from mmd_scale.arrays import TINY, diagonal, outer
from mmd_scale.data.rows import Block
from mmd_scale.few_rows import LEAST_FREEDOM, restored_share, t_widening
from mmd_scale.inference.newton import QuadraticApproximation, measure
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import ScoreCovariance
from mmd_scale.problems.problem import Problem
from mmd_scale.types import Array

_STEP = 0.05  # of differences in theta: wide, since what they act on is itself made of differences
# From this many effective rows the plain sandwich covers 94%, and is not corrected. The correction
# has its full strength at half as many.
_MANY_ROWS = 250
# With more rows than this times the squared number of coefficients, the scale's bias is under 4% of
# its standard error, and is ignored.
_BIAS_MATTERS = 1000
_ROWS_PER_COEFFICIENT = 100  # with this many, a subsample gives that bias to about 1%
_COVARIATE_ROWS = 512  # this many rows' covariates stand for all, in the fitted law's sandwich


class SmallSampleCorrection(NamedTuple):
    """How each group's covariance was corrected for few rows.

    ``rows`` is the effective number of rows: how many a normal law would need for as steady a J,
    the covariance of the scores. ``strength`` runs from 0, for many rows, to 1. ``widening`` is the
    largest factor by which a standard error grew.

    A fit on normal scores has its count of events in ``rows``, and a ``strength`` of 0.
    """

    rows: Array
    strength: Array
    widening: Array


def corrected(
    problem: Problem, local: QuadraticApproximation, given: ScoreCovariance | None
) -> tuple[Array, SmallSampleCorrection]:
    """Return each group's covariance and its correction, from the rows' J or a ``given`` one.

    Dependent rows have their errors widened by as much as independent ones would, less what the t
    quantiles of their intervals do already.
    """
    if given is None:
        return _for_independent_rows(problem, local, local.n)
    dependent = local.with_score_covariance(given.covariance[None])
    if not given.groups:
        return _for_independent_rows(problem, dependent, given.rows)
    independent = local.with_score_covariance(given.independent[None])
    wider, correction = _for_independent_rows(problem, independent, given.rows)
    before, after = (np.abs(diagonal(each)) + TINY for each in (independent.covariance, wider))
    factors = np.maximum(np.sqrt(after / before) / given.widening, 1.0)
    covariance = dependent.covariance * outer(factors, factors)
    return covariance, correction._replace(widening=factors.max(axis=1))


def _for_independent_rows(
    problem: Problem, plain: QuadraticApproximation, row_count: float
) -> tuple[Array, SmallSampleCorrection]:
    """Return the corrected covariance and its correction, for independent rows.

    The rows are worth ``row_count`` rows of equal weight. A flat loss is left as it is.
    """
    theta = plain.at.theta
    model = problem.loss_model
    contamination = problem.contamination
    usable = plain.determined & plain.movable.any()
    ones = np.ones(len(theta))
    if not usable.any():
        return plain.covariance, SmallSampleCorrection(np.inf * ones, 0 * ones, ones)
    bad_share = contamination.share(contamination.clipped(theta))
    free = plain.movable & ~contamination.coordinate(theta.shape[1])
    bulk_rows = row_count * (1 - bad_share) * model.least_share(contamination.without_share(theta))
    effective_rows = bulk_rows
    parameters = free.sum() / model.responses
    one_column = model.responses == 1
    local = _with_the_scales_bias(problem, plain)
    fitted_loss = None
    if one_column or (bulk_rows < _MANY_ROWS).any():
        fitted_loss = _loss_under_the_fitted_law(problem, theta, bad_share)
    if fitted_loss and free.any() and one_column:
        influence = fitted_loss.scores(theta, fitted_loss.rows.samples) @ local.inverse[..., free]
        effective_rows = np.minimum(
            effective_rows,
            row_count * _normal_rows_per_row(influence, fitted_loss.rows.parts[0].weights),
        )
    effective_rows = np.where(usable, np.maximum(effective_rows, 1e-9), np.inf)
    strength = np.clip(_MANY_ROWS / effective_rows - 1, 0, 1)
    if not strength.any():
        return local.covariance, SmallSampleCorrection(effective_rows, strength, ones)
    expected = local.covariance
    if fitted_loss:
        under_the_law = measure(fitted_loss, theta, local.movable, local)
        law_covariance = np.nan_to_num(under_the_law.covariance) * local.n / row_count
        expected = np.where(under_the_law.determined[:, None, None], law_covariance, expected)
    restored = strength * restored_share(
        np.maximum(1 / effective_rows, (parameters - 1) / bulk_rows)
    )
    t_factors = 1 + strength * (t_widening(np.maximum(bulk_rows - parameters, LEAST_FREEDOM)) - 1)
    covariance = local.covariance + restored[:, None, None] * expected
    covariance = covariance * t_factors[:, None, None] ** 2
    widening = np.where(strength > 0, plain.in_errors(np.sqrt(np.abs(diagonal(covariance)))), 1.0)
    return covariance, SmallSampleCorrection(effective_rows, strength, widening)


def _normal_rows_per_row(influence: Array, weights: Array) -> Array:
    """Return how many rows of a normal law one row is worth, for estimating J.

    That follows from the largest kurtosis of the ``influence``, of shape (..., rows, p).
    """
    squares = influence**2
    weights = weights[..., None]
    second, fourth = ((weights * squares**k).sum(axis=-2) for k in (1, 2))
    return 2 / np.maximum((fourth / np.maximum(second**2, TINY)).max(axis=-1) - 1, 1e-9)


def _loss_under_the_fitted_law(
    problem: Problem, theta: Array, bad_share: Array
) -> Objective | None:
    """Return the loss on stand-ins for rows from the fitted law, with a share of them far away.

    It is None if the model has no quadrature points to stand for its law.
    """
    model_theta = problem.contamination.without_share(theta)
    law = problem.loss_model.quadrature_points(model_theta, problem.sample[:, :_COVARIATE_ROWS])
    if law is None:
        return None
    far = law.x[:, :1].copy()
    far[..., 0] = 1e100  # a response at which every kernel is 0
    weights = np.c_[(1 - bad_share[:, None]) * law.weights, bad_share]
    used = weights.any(axis=0)
    return problem.objective().on(Block(np.hstack([law.x, far])[:, used], weights[:, used]))


def _with_the_scales_bias(
    problem: Problem, local: QuadraticApproximation
) -> QuadraticApproximation:
    """Return the loss of a regression whose J allows for the coefficients and the scale's bias.

    Fitting the coefficients lowers the loss by tr(H^-1 J) / 2n, over their block. That gain
    depends on the scale and the contamination, and its slope in them is what biases them.
    """
    if not problem.model.slope_count:
        return local
    k = problem.model.coefficient_count
    theta = local.at.theta
    n = local.n
    objective = problem.small_objective()
    slope = np.zeros(theta.shape)
    if objective.rows.size < _ROWS_PER_COEFFICIENT * k:
        objective = problem.pilot_objective() or problem.objective()
    steps = np.broadcast_to(np.eye(theta.shape[1]), local.at.hessian.shape)

    def gain(others: Array) -> Array:
        near = objective.curvature(np.hstack([theta[:, :k], others]), steps)
        inverse = np.linalg.pinv(np.nan_to_num(near.hessian[:, :k, :k]), hermitian=True)
        return (inverse * near.score_covariance[:, :k, :k]).sum(axis=(1, 2)) / 2

    if k < theta.shape[1] and n < _BIAS_MATTERS * k * k:
        gains = [gain(others) for others in differences.stencil(theta[:, k:], _STEP)[1:]]
        slope[:, k:] = differences.slopes(np.array(gains), _STEP).T
    widened = local.at.score_covariance * n / (n - k) + outer(slope, slope) / n
    score_covariance = np.where(local.determined[:, None, None], widened, local.at.score_covariance)
    return local.with_score_covariance(score_covariance)
