"""Quantiles of the distances between sorted numbers, without listing the pairs."""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import helper, jit
from mmd_scale.types import Array


@helper
def _within(x: Array, limit: float) -> tuple[int, float, float]:
    """Return how many gaps are at most the limit, the largest of those, and the smallest other."""
    count, low, below, above = 0, 0, 0.0, np.inf
    for high in range(len(x)):
        while x[high] - x[low] > limit:
            low += 1
        count += high - low
        below = max(below, x[high] - x[low])
        if low:
            above = min(above, x[high] - x[low - 1])
    return count, below, above


@jit
def gap_quantile(x: Array, level: float) -> float:
    """Return ``np.quantile`` of the non-zero gaps between sorted numbers, found by bisection."""
    ties, _, low = _within(x, 0.0)
    position = level * (len(x) * (len(x) - 1) // 2 - ties - 1)
    rank = ties + int(position) + 1  # among all the gaps, of the one at or just below the quantile
    high = x[-1] - x[0]
    while low < high:
        middle = np.sqrt(low) * np.sqrt(high)
        count, below, above = _within(x, middle if low <= middle < high else low)
        low, high = (low, below) if count >= rank else (above, high)
    count, _, above = _within(x, low)
    share = position - int(position)
    return low if count > rank or share == 0 else low + share * (above - low)


@jit
def gap_quantiles(x: Array, levels: Array) -> Array:
    """Return ``gap_quantile`` of each set in x, (set, row), at its level.

    Every set must be sorted, and must not be constant.
    """
    out = np.empty(len(x))
    for k in range(len(x)):
        out[k] = gap_quantile(x[k], levels[k])
    return out
