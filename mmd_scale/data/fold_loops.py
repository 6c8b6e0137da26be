"""The numba loop that deals rows into folds by their positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.kernels.simd import inline, jit
from mmd_scale.types import Array

#: The rounds of a multiplication, an addition and a shift that shuffle positions. Each has 2 keys.
ROUNDS = 4
_TILE = 1024  # positions hashed at a time, which bounds the scratch arrays


@inline
def _permuted(z: np.uint64, keys: tuple[Any, ...], mask: np.uint64, half: np.uint64) -> np.uint64:
    """Return ``z`` under a one-to-one map of 0 to ``mask``. The multipliers must be odd."""
    for k in range(ROUNDS):
        z = (z * keys[2 * k] + keys[2 * k + 1]) & mask
        z ^= z >> half
    return z


@jit
def dealt(start: int, length: int, n: int, size: int, count: int, keys: tuple[Any, ...]) -> Array:
    """Return the fold of each of ``length`` rows, from position ``start`` among all n rows.

    The keys choose an order of all n rows, whose first ``count`` runs of ``size`` are the folds.
    Any rows after those get the number ``count``.
    """
    bits = 1
    while 1 << bits < n:
        bits += 1
    mask, half = np.uint64((1 << bits) - 1), np.uint64((bits + 1) // 2)
    folds, inverse_size = np.empty(length, np.int16), 1 / size
    # For the rows of a tile that are still ``waiting`` for a fold, their places in the new order.
    places, waiting = np.empty(_TILE, np.uint64), np.empty(_TILE, np.uint64)
    for first in range(0, length, _TILE):
        left = tile = min(_TILE, length - first)
        for i in range(tile):
            places[i], waiting[i] = start + first + i, first + i
        # A place that lands past n is permuted again until it does not, which is cycle walking. All
        # such places take each step together, which avoids a branch for each.
        while left:
            for i in range(left):
                places[i] = _permuted(places[i], keys, mask, half)
            past_n = np.uint64(0)
            for i in range(left):
                place, row = places[i], waiting[i]
                folds[row] = min(int((np.int64(place) + 0.5) * inverse_size), count)
                places[past_n], waiting[past_n] = place, row
                past_n += np.uint64(place >= np.uint64(n))
            left = np.int64(past_n)  # type: ignore[assignment]  # numba's int() would keep it unsigned
    return folds
