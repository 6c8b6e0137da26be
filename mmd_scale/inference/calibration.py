"""Choosing alpha, and the linear correction that gives every parameter its sandwich variance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from mmd_scale.types import Array


class Calibration(NamedTuple):
    """The posterior is exp(-alpha L(centre + correction (theta - centre))) times the prior."""

    alpha: float
    correction: Array | None = None


def calibrate(hessian: Array, score_covariance: Array, n: int, used: Array) -> Calibration | None:
    """alpha and C with alpha C'HC = n H J^-1 H and det C = 1; None if H or J is singular.

    C is the solution nearest to the identity. Neither depends on how theta is scaled.
    """
    block = np.ix_(used, used)
    try:
        ratios, axes = eigh(score_covariance[block], hessian[block])
    except np.linalg.LinAlgError:
        return None
    # A ratio this far under the largest, or under 1e-15, is rounding.
    if not used.any() or ratios[0] <= 1e-10 * max(ratios[-1], 1e-5):
        return None
    alpha = n / np.exp(np.log(ratios).mean())
    correction = np.eye(len(used))
    correction[block] = (axes * np.sqrt(n / ratios / alpha)) @ axes.T @ hessian[block]
    return Calibration(float(alpha), correction if used.sum() > 1 else None)
