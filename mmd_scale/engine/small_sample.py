"""What the sandwich misses with few rows, few rows to a coefficient, or few events.

The rows' own J is then noisy, and is low just when the estimate is far off. So it is averaged
with the fitted law's own sandwich, which has no such noise, and widened as a t interval is.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from mmd_scale.data.rows import Block
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.newton import Local, measure
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import Spread
from mmd_scale.types import Array

_STEP = 0.05  # in theta: wide, since the gain is itself made of differences
# From this many effective rows the plain sandwich covers 94%. The corrections are whole at half.
_MANY = 250
_MOST_PARAMETERS = 60  # with more, the fitted law's own Hessian costs more than the fit
_BIAS_MATTERS = 1000  # rows over the coefficients squared, past which the bias is 4% of an error
_ROWS = 512  # of covariates, which stand for all of them
# The variance is this much more, over the rows: a scale is biased low, and so are its errors.
_BIAS = 2.5


class Smallness(NamedTuple):
    """How many ``rows`` a normal law would need for as steady a J, and what was done about it.

    ``strength`` runs from 0, for no correction, to 1. ``widening`` is of the standard errors.
    """

    rows: float = np.inf
    strength: float = 0.0
    widening: float = 1.0


def corrected(problem: Problem, local: Local, given: Spread | None) -> tuple[Local, Smallness]:
    """With the J of weighted or dependent rows, if that is ``given``."""
    if given:
        local = replace(local, at=local.at._replace(score_covariance=given.covariance))
    if given and given.groups:  # their few degrees of freedom are in the intervals' t quantiles
        return local, Smallness()
    if local.undetermined.any() or not local.movable.any():
        return local, Smallness()
    plain, theta, contamination = local, local.at.theta, problem.contamination
    share = float(contamination.share(contamination.clipped(theta)))
    own = local.movable & ~contamination.coordinate(len(theta))
    worth = given.rows if given else local.n
    rows = bulk = worth * (1 - share) * problem.model.least_share(contamination.own(theta))
    local, law = _for_coefficients(problem, local), _fitted_law(problem, theta, share)
    if law and own.any() and problem.model.bandwidth.size == 1:
        block = law.rows.whole()
        squares = (law.scores(theta, block.x) @ local.inverse[:, own]) ** 2
        kurtosis = block.weights @ squares**2 / np.maximum((block.weights @ squares) ** 2, 1e-300)
        rows = min(rows, 2 * worth / max(kurtosis.max() - 1, 1e-9))
    if not (strength := float(np.clip(_MANY / max(rows, 1e-9) - 1, 0, 1))):
        return local, Smallness(rows)

    covariance = local.covariance
    if law and not (ideal := measure(law, theta, local.movable, local)).undetermined.any():
        covariance = covariance + strength * (0.5 if problem.model.continuous else 0.7) * (
            ideal.covariance * local.n / worth - covariance
        )
    if problem.model.continuous or problem.model.bandwidth.size > 1:
        freedom = max(bulk * problem.model.bandwidth.size - own.sum(), 2)
        freedom = max(min(freedom, bulk - 1), 2)
        factor = (stdtrit(freedom, 0.975) / ndtri(0.975)) ** 2
        factor *= 1 + _BIAS / bulk * (not problem.model.coefficients)
        covariance = covariance * (1 + strength * (factor - 1))
    hessian, block_of = local.at.hessian, np.outer(local.movable, local.movable)
    spread = np.where(block_of, local.n * hessian @ covariance @ hessian, local.at.score_covariance)
    local = replace(local, at=local.at._replace(score_covariance=spread))
    return local, Smallness(rows, strength, plain.in_errors(np.sqrt(np.diag(covariance))))


def _fitted_law(problem: Problem, theta: Array, share: float) -> Objective | None:
    """The loss on stand-ins for rows from the fitted law, with its share of them far away."""
    if len(theta) > _MOST_PARAMETERS:
        return None
    own = problem.contamination.own(theta)
    if (law := problem.model.replica(own, problem.rows.subsample[:_ROWS])) is None:
        return None
    far = law.x[:1].copy()
    far[0, 0] = 1e100
    block = Block(np.vstack([law.x, far]), np.r_[(1 - share) * law.weights, share])
    return problem.objective().on(block.cut(block.weights > 0))


def _for_coefficients(problem: Problem, local: Local) -> Local:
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

    slope = np.zeros(size)
    for j, step in enumerate(_STEP * np.eye(size)):
        if j >= k and local.n < _BIAS_MATTERS * k * k:
            slope[j] = (gain(at.theta + step) - gain(at.theta - step)) / (2 * _STEP)
    spread = at.score_covariance * local.n / (local.n - k) + np.outer(slope, slope) / local.n
    return replace(local, at=at._replace(score_covariance=spread))
