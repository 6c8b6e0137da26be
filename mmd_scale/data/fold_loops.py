"""The numba loop that deals rows into folds by their positions."""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import inline, jit
from mmd_scale.types import Array


@inline
def _stirred(z: np.uint64, keys: Array, mask: np.uint64, half: np.uint64) -> np.uint64:
    """A one-to-one map of the numbers up to the mask. The multipliers are odd."""
    for k in range(4):
        z = (z * keys[2 * k] + keys[2 * k + 1]) & mask
        z ^= z >> half
    return z


@jit
def dealt(x: Array, start: int, n: int, size: int, count: int, keys: Array) -> tuple[Array, Array]:
    """Rows from position ``start`` of n, fold by fold, and where each fold begins.

    The keys choose an order of all n rows, whose first ``count`` runs of ``size`` are the folds.
    """
    bits = 1
    while 1 << bits < n:
        bits += 1
    mask, half = np.uint64((1 << bits) - 1), np.uint64((bits + 1) // 2)
    places, waiting = np.empty(len(x), np.uint64), np.arange(len(x))
    for i in range(len(x)):
        places[i] = start + i
    # A position that lands past n is stirred again. Rounds spare the processor a guess at each.
    left = len(x)
    while left:
        still = 0
        for j in range(left):
            i = waiting[j]
            places[i] = _stirred(places[i], keys, mask, half)
            waiting[still] = i
            still += places[i] >= np.uint64(n)
        left = still
    edges, inverse = np.zeros(count + 3, np.int64), 1 / size
    for i in range(len(x)):
        waiting[i] = min(int((np.int64(places[i]) + 0.5) * inverse), count)
        edges[waiting[i] + 2] += 1
    edges, out = np.cumsum(edges), np.empty(x.shape)
    for i in range(len(x)):
        at = edges[waiting[i] + 1]
        edges[waiting[i] + 1] = at + 1
        for k in range(x.shape[1]):
            out[at, k] = x[i, k]
    return out, edges[:-1]
