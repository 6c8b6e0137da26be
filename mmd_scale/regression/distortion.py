"""Whether points that are far out in a covariate draw a curve away from all the other points.

A far covariate may be planned, as a high dose is. The other points often cannot say where the curve
lies out there, so the far ones are judged by what they do to its fit to the others. The test is
Cook's distance, taken in the fitted values so that it holds for any curve. Every array has a first
axis of groups.
"""

from __future__ import annotations

import numpy as np
from scipy.special import fdtri

from mmd_scale.arrays import distinct_counts
from mmd_scale.regression import bulk
from mmd_scale.regression.equations import Equations
from mmd_scale.types import Array

_LEVEL = 0.01  # of the test
# The fitted values must also move by this share of their own standard deviation. A planned point
# moves them less under a curve that is only roughly right, and a wrong one all but flattens them.
_LARGE_SHIFT = 0.3


def like_codes(equations: Equations, far: Array) -> Array:
    """Return for each group whether its ``far`` covariates are codes of nines, or look like slips.

    Only such a code has a joint radius, as ``Bulk.of_a_design`` says. A slip lies further out than
    the other rows can check, and is not repeated as a planned value is.
    """
    squared_radii = equations.squared_radii_by_view
    largest = squared_radii.max(axis=1)
    are_nines = (squared_radii[:, 0] > 1).all(axis=1, where=far)
    are_unchecked = (largest > bulk.UNCHECKED**2).all(axis=1, where=far)
    all_differ = distinct_counts(largest, far) >= np.vecdot(equations.counts, far)
    return are_nines | (are_unchecked & all_differ)


def is_clear(near: Equations, near_theta: Array, theta_of_all: Array, like_codes: Array) -> Array:
    """Return for each group whether the fit to all rows lies clearly off that to the near ones.

    ``near`` holds the top rung's equations without the far rows, and ``near_theta`` is their root.
    In the groups whose far covariates look ``like_codes``, the shift need not be large.
    """
    limits, kept = near.model.attachment, near.kept
    assert limits and kept is not None
    of_near, of_all = (near.at(theta).compared(theta) for theta in (near_theta, theta_of_all))
    information = of_near.likelihood_terms(limits.leverage).information
    assert information is not None
    noise = near.noise * limits.spread[:, None]
    precisions = np.where(kept, near.counts * information[0, 0] / noise**2, 0.0)
    values_of_near, values_of_all = (np.where(kept, each.fitted, 0.0) for each in (of_near, of_all))
    with np.errstate(all="ignore"):
        mean = np.vecdot(precisions, values_of_near) / precisions.sum(axis=1)
        explained = np.vecdot(precisions, (values_of_near - mean[:, None]) ** 2)
        squared_shift = np.vecdot(precisions, (values_of_all - values_of_near) ** 2)
    coefficients = max(near.model.coefficient_count, 1)
    freedom = np.vecdot(near.counts, kept) - coefficients
    critical_value = coefficients * fdtri(coefficients, freedom, 1 - _LEVEL)
    is_large = squared_shift > _LARGE_SHIFT**2 * explained
    return (squared_shift > critical_value) & (is_large | like_codes)
