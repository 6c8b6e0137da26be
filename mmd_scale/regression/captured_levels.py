"""Levels of a factor whose start has followed their outliers, and not their good rows.

A level's own coefficient can fit any one of its rows exactly. So in a level of two or three rows,
trimmed squares gain as much from a wild value as from the good ones. Cauchy's loss tells them
apart, since it still grows with the distance of the rows that are left out.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmd_scale.arrays import thinning
from mmd_scale.regression.starts import FAR, graded, median_nonzero_size
from mmd_scale.types import Array

_FAR_RESIDUAL = 6.0  # median absolute residuals, which are four deviations of normal noise
# That a level is like the others counts as this many rows: enough to decide between two rows, and
# too little to outvote any.
_PRIOR_ROWS = 0.5
_MOST_TRIED = 32  # of a level's rows, evenly spread, through which it is tried
_ROUNDING = 1e-6  # by which a move of the coefficients may miss a level's indicator


def released(x: Array, y: Array, starts: Array, factors: Sequence[slice]) -> Array:
    """Return the starts (groups, starts, columns), with each captured level moved to its good rows.

    The designs x are (groups, rows, columns), and the responses y (groups, rows) are centred.
    ``factors`` has the columns of each term. Only a level with half of its rows far is looked at.
    """
    x = np.clip(x, -FAR, FAR)
    levels = _levels(x, factors)
    if not levels.any():
        return starts
    sizes = np.abs(y[:, None] - starts @ x.mT)
    widths = _FAR_RESIDUAL * median_nonzero_size(sizes)
    far_counts = (1.0 * (sizes > widths[..., None])) @ levels
    suspects = (far_counts > 0) & (2 * far_counts >= levels.sum(axis=1)[:, None])
    starts = starts.copy()
    for group, start, level in np.argwhere(suspects):
        members = levels[group, :, level]
        direction = np.linalg.lstsq(x[group], 1.0 * members)[0]
        if np.abs(x[group] @ direction - members).max() < _ROUNDING:
            fitted = x[group, members] @ starts[group, start]
            shift = _best_shift(y[group, members], fitted, widths[group, start])
            starts[group, start] += shift * direction
    return starts


def _levels(x: Array, factors: Sequence[slice]) -> Array:
    """Return masks (groups, rows, levels) of each indicator's rows, and of each term's baseline."""
    is_indicator = ~graded(x)[:, None]
    if not (is_indicator & (x != x[:, :1])).any():
        return np.zeros((*x.shape[:2], 0), bool)
    members = is_indicator & (x > x.min(axis=1, keepdims=True))
    baselines = [
        members[..., columns].any(axis=(1, 2))[:, None] & ~members[..., columns].any(axis=2)
        for columns in factors
    ]
    return np.dstack([members, *baselines])


def _best_shift(y: Array, fitted: Array, width: float) -> float:
    """Return the shift of one level's fitted values that is best under Cauchy's loss of a width."""
    residuals = y - fitted
    shifts = np.r_[0.0, np.sort(residuals)[thinning(len(y), _MOST_TRIED)]]
    of_the_rows = np.log(np.hypot(width, residuals - shifts[:, None])).sum(axis=1)
    of_the_level = np.log(np.hypot(width, np.median(fitted) + shifts))
    best = shifts[np.argmin(of_the_rows + _PRIOR_ROWS * of_the_level)]
    return float(best) if abs(best) > width else 0.0
