"""What the sandwich misses in a regression with few rows to a coefficient."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.engine.problem import Problem
from mmd_scale.inference.newton import Local
from mmd_scale.types import Array

_STEP = 0.05  # in theta: wide, since the gain is itself made of differences


def widened(problem: Problem, local: Local) -> Local:
    """J with the coefficients' degrees of freedom, and with the square of the scale's bias.

    Fitting the coefficients lowers the loss by tr(H^-1 J) / 2n, over their block. That gain
    depends on the scale and the contamination, and its slope in them is what biases them.
    """
    k, at = problem.model.coefficients, local.at
    if not k or local.undetermined.any():
        return local
    small, size = problem.small_objective(), len(at.theta)

    def gain(theta: Array) -> float:
        near = small.curvature(theta, np.eye(size))
        inverse = np.linalg.pinv(near.hessian[:k, :k], hermitian=True)
        return float(np.trace(inverse @ near.score_covariance[:k, :k])) / 2

    slope = np.zeros(size)
    for j, step in enumerate(_STEP * np.eye(size)):
        if j >= k:
            slope[j] = (gain(at.theta + step) - gain(at.theta - step)) / (2 * _STEP)
    spread = at.score_covariance * local.n / (local.n - k) + np.outer(slope, slope) / local.n
    return replace(local, at=at._replace(score_covariance=spread))
