"""Confidence intervals: of a bounded parameter, and of any function of theta."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, logit, stdtrit

from mmd_scale.arrays import TINY
from mmd_scale.types import Array

#: The columns of a table of estimates. The last two are the ends of the interval.
COLUMNS = ("estimate", "stderr", "lower", "upper")
#: The customary level, which printed reports use.
USUAL_LEVEL = 0.95
#: The customary p-value, up to which reports and pictures call a test significant.
SIGNIFICANCE = 0.05
# The step of central differences, in standard errors. Their relative error is of the order of its
# square, for a function that bends within one standard error.
_STEP = 0.01


def check_level(level: float) -> None:
    """Refuse a confidence level that is no float between 0 and 1."""
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level!r}")


def critical_t(level: float, freedom: Array | float) -> Any:
    """Return Student's two-sided critical value, for a number or an array of degrees of freedom."""
    check_level(level)
    return stdtrit(freedom, (1 + level) / 2)


def within_bounds(
    values: Array, errors: Array, lower: float, upper: float, critical_value: float, closed: bool
) -> Array:
    """Return the ends, on a first axis, of intervals of ``critical_value`` standard errors a side.

    They are symmetric on the scale of a logarithm or a logit, and so stay within the bounds.

    A value may lie at a ``closed`` bound, where that scale is infinite. So such a bound is first
    moved out to at least two errors from the value, and the caller must clip the ends.
    """
    margins = critical_value * np.multiply.outer([-1, 1], errors)
    bounded_below, bounded_above = np.isfinite([lower, upper])
    with np.errstate(all="ignore"):
        if closed:
            two_errors = 2 * np.nan_to_num(errors, posinf=0)
            lower = np.minimum(lower, values - two_errors)
            upper = np.maximum(upper, values + two_errors)
        if bounded_below and bounded_above:
            share = (values - lower) / (upper - lower)
            logit_ends = logit(share) + margins / (share * (1 - share) * (upper - lower))
            ends = lower + (upper - lower) * expit(logit_ends)
        elif bounded_below or bounded_above:
            bound = lower if bounded_below else upper
            ends = bound + (values - bound) * np.exp(margins / (values - bound))
        else:
            ends = values + margins
    return np.where(errors == 0, values, ends)


def of_functions(
    function: Callable[[Array], Array],
    theta: Array,
    covariance: Array,
    critical_value: float,
    stepped: bool = False,
) -> Array:
    """Return the ``COLUMNS`` of each value of a function of theta, on a last axis.

    The errors are the delta method's. An interval's ends are the function's values at the two
    points of theta's confidence ellipsoid where its linear approximation is least and greatest. A
    ``stepped`` function has jumps, so its slopes are taken over the whole interval. ``theta`` and
    ``covariance`` may have leading axes, and then so has the result.
    """
    p = theta.shape[-1]
    step = critical_value if stepped else _STEP
    eigenvalues, eigenvectors = np.linalg.eigh(covariance[..., :p, :p])
    axes = eigenvectors * np.sqrt(np.abs(eigenvalues))[..., None, :]  # each is one error long
    steps = np.moveaxis(step * axes, -1, 0)
    rises = np.stack([function(theta + each) - function(theta - each) for each in steps], axis=-1)
    slopes = np.nan_to_num(rises) / (2 * step)
    errors = np.linalg.norm(slopes, axis=-1)
    directions = slopes / np.maximum(errors, TINY)[..., None]
    moves = np.moveaxis(critical_value * directions @ axes.mT, -2, 0)  # one for each value
    lower = np.stack([function(theta - move)[..., k] for k, move in enumerate(moves)], axis=-1)
    upper = np.stack([function(theta + move)[..., k] for k, move in enumerate(moves)], axis=-1)
    return np.stack([function(theta), errors, lower, upper], axis=-1)
