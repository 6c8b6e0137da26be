"""The quantiles of a continuous SciPy distribution, for many sets of shapes at once.

A regression's family and a plain law both take their quantiles from here.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import stats

from mmd_scale.families import inversion
from mmd_scale.families.distributions import guarded
from mmd_scale.families.slow_laws import DISTRIBUTION_FUNCTIONS, LOG_DENSITIES
from mmd_scale.types import Array

# These have a quantile function of their own, which for some shapes takes very long or fails.
_UNRELIABLE = ("ncf", "ncx2", "rice", "skewnorm", "invgauss")
_TOGETHER = 256  # sets of shapes, whose tables for an inversion then take under a megabyte


def defines(law: Any, *methods: str) -> bool:
    """Return whether a distribution has its own version of any of some methods."""
    return any(getattr(type(law), m) is not getattr(stats.rv_continuous, m) for m in methods)


def is_inverted(law: Any) -> bool:
    """Return whether a distribution's quantiles come from a table, and not from SciPy."""
    return not defines(law, "_ppf") or law.name in (*_UNRELIABLE, *DISTRIBUTION_FUNCTIONS)


def unit_quantiles(law: Any, shapes: Array, levels: Array) -> Array:
    """Return the quantiles at loc 0 and scale 1, of shape (sets of shapes, levels).

    They are NaN for a set of shapes that is invalid, or at which SciPy fails.
    """
    function = functools.partial(_by_inversion if is_inverted(law) else _by_formula, law, levels)
    batches = (shapes[i : i + _TOGETHER] for i in range(0, len(shapes), _TOGETHER))
    return np.vstack([guarded(function, list(b.T[..., None]), len(levels)) for b in batches])


def _by_formula(law: Any, levels: Array, *shapes: Array) -> Array:
    """Return SciPy's own quantiles, for columns of shapes.

    Its public method takes several times as long as the formula, to sort out the invalid shapes
    and the ends of the support. So it is called only where there are any.
    """
    if not (np.all(law._argcheck(*shapes)) and np.all((levels > 0) & (levels < 1))):
        return law.ppf(levels, *shapes)
    count = len(shapes[0]) if shapes else 1
    by_node = [np.repeat(shape, len(levels)) for shape in shapes]
    return law._ppf(np.tile(levels, count), *by_node).reshape(count, len(levels))


def _by_inversion(law: Any, levels: Array, *shapes: Array) -> Array:
    """Return the quantiles for columns of shapes, by inverting a table of each law."""
    low, high = np.broadcast_arrays(*map(np.ravel, law.support(*shapes)))
    out = np.full((len(low), len(levels)), np.nan)
    valid = ~np.isnan(low)
    distribution_function = DISTRIBUTION_FUNCTIONS.get(law.name)
    by_density = distribution_function is None and defines(law, "_pdf", "_logpdf")
    function: Any = distribution_function or (
        LOG_DENSITIES.get(law.name, law.logpdf) if by_density else law.cdf
    )
    if valid.any():
        chosen = [shape[valid] for shape in shapes]
        ends = low[valid], high[valid]
        out[valid] = inversion.quantiles(lambda z: function(z, *chosen), by_density, *ends, levels)
    return out
