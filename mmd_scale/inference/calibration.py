"""Choosing alpha, and the linear correction that gives every parameter its sandwich variance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from mmd_scale.types import Array

# A ratio of variances is taken for rounding error if it is no more than either of these.
_LEAST_RELATIVE_RATIO = 1e-10  # of the largest ratio
_LEAST_RATIO = 1e-20  # the ratios fall as one over the number of rows, and no data has so many


class Calibration(NamedTuple):
    """The posterior is exp(-alpha L(centre + correction (theta - centre))) times the prior.

    ``correction`` is a (p, p) matrix, and None stands for the identity.
    """

    alpha: float
    correction: Array | None = None


def calibrate(hessian: Array, covariance: Array, used: Array) -> Calibration | None:
    """Return alpha and the correction C, for which alpha C' hessian C is the covariance's inverse.

    C has the determinant 1, and is the solution nearest to the identity. Neither depends on how
    theta is scaled. Only the coordinates in the mask ``used`` count, and C is None if there is just
    one. The result is None if there are none, or if either matrix is not positive definite in them.
    """
    block = np.ix_(used, used)
    try:
        # Along each axis, the ratio is the covariance over the inverse Hessian. The least is first.
        ratios, axes = eigh(covariance[block], hessian[block], type=2)
    except np.linalg.LinAlgError:
        return None
    if not used.any() or ratios[0] <= max(_LEAST_RELATIVE_RATIO * ratios[-1], _LEAST_RATIO):
        return None
    alpha = 1 / np.exp(np.log(ratios).mean())
    correction = np.eye(len(used))
    correction[block] = (axes / np.sqrt(ratios * alpha)) @ axes.T @ hessian[block]
    return Calibration(float(alpha), correction if used.sum() > 1 else None)
