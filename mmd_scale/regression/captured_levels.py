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

    The designs x are (groups, rows, columns), and the responses y are (groups, rows).
    ``factors`` has the columns of each term. Only a level with half of its rows far is looked at.
    """
    x = np.clip(x, -FAR, FAR)
    is_indicator = ~graded(x)
    levels = _levels(is_indicator[:, None] & (x > x.min(axis=1, keepdims=True)), factors)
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
            coefficients = starts[group, start]
            residuals = y[group, members] - x[group, members] @ coefficients
            effects = x[group] @ (coefficients * is_indicator[group])
            effect = np.median(effects[members]) - np.median(effects)
            starts[group, start] += _best_shift(residuals, effect, widths[group, start]) * direction
    return starts


def _levels(indicators: Array, factors: Sequence[slice]) -> Array:
    """Return masks (groups, rows, levels): the ``indicators``, and then each term's baseline."""
    if not indicators.any():
        return indicators
    in_a_level = np.dstack([indicators[..., columns].any(axis=2) for columns in factors])
    return np.dstack([indicators, ~in_a_level & in_a_level.any(axis=1, keepdims=True)])


def _best_shift(residuals: Array, effect: float, width: float) -> float:
    """Return a level's best shift under Cauchy's loss, or 0 if that is within the loss's width.

    ``effect`` is how far the level lies from the median row's level. A weak prior draws it to 0.
    """
    shifts = np.r_[0.0, np.sort(residuals)[thinning(len(residuals), _MOST_TRIED)]]
    of_the_rows = np.log(np.hypot(width, residuals - shifts[:, None])).sum(axis=1)
    of_the_level = np.log(np.hypot(width, effect + shifts))
    best = shifts[np.argmin(of_the_rows + _PRIOR_ROWS * of_the_level)]
    return float(best) if abs(best) > width else 0.0
