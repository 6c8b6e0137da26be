"""Laplace kernel sums in one column, in n log n time.

exp(-|q - x|) factors at every source between q and x, so running sums over sorted sources suffice.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import helper, jit
from mmd_scale.types import Array


@helper
def _rank(x: Array, q: float, inclusive: bool) -> int:
    """Return how many of the sorted ``x`` are below ``q``, or at most ``q`` if ``inclusive``."""
    low, high = 0, len(x)
    while low < high:
        middle = (low + high) >> 1
        if x[middle] < q or (inclusive and x[middle] == q):
            low = middle + 1
        else:
            high = middle
    return low


@jit
def laplace_line(queries: Array, sources: Array, weights: Array, out: Array) -> None:
    """Fill ``out``, of shape (batch, queries, 2), with kernel sums and their slopes in the query.

    The sources must be sorted. A source that equals the query adds nothing to the slope.
    """
    n = sources.shape[1]
    # At each source: the kernel sum of the sources up to it, and that of the sources from it on.
    left, right = np.empty(n), np.empty(n)
    decay = np.empty(n)  # the kernel between each source and the one before
    for batch in range(len(queries)):
        x, w = sources[batch], weights[batch]
        left[0], right[n - 1] = w[0], w[n - 1]
        for j in range(1, n):
            decay[j] = np.exp(x[j - 1] - x[j])
            left[j] = w[j] + decay[j] * left[j - 1]
        for j in range(n - 2, -1, -1):
            right[j] = w[j] + decay[j + 1] * right[j + 1]
        for i in range(queries.shape[1]):
            q = queries[batch, i]
            high = _rank(x, q, inclusive=True)
            above = right[high] * np.exp(q - x[high]) if high < n else 0.0
            below = at_or_below = left[high - 1] * np.exp(x[high - 1] - q) if high else 0.0
            if high and x[high - 1] == q:
                low = _rank(x, q, inclusive=False)
                below = left[low - 1] * np.exp(x[low - 1] - q) if low else 0.0
            out[batch, i, 0], out[batch, i, 1] = at_or_below + above, above - below
