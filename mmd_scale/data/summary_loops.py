"""The numba loop that bins rows into sparse cells and adds up their power sums."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.data.hashing import GOLDEN
from mmd_scale.kernels.simd import LANES, fma, inline, item, jit, load, store
from mmd_scale.types import Array

# Six vectors of 0 and 1, end to end. Lane j of vector r is bit r of j, and vector r + 3 is 1 minus
# that. So t times vector r, plus vector r + 3, is t in the lanes with bit r set, and 1 elsewhere.
_BITS = (np.arange(LANES) >> np.arange(3)[:, None] & 1).astype(float)
_MASKS = np.concatenate([_BITS, 1 - _BITS]).ravel()
_LAST_CELL = 1e300  # cells' indices are clipped to this, so that none overflows to infinity
# Marks in the hash table: an unused entry, and a cell with too few rows for power sums.
_EMPTY, _THIN = -2, -1


@inline
def _powers(t: float) -> Any:
    """Return the vector 1, t, ..., t**7, as a product with a factor for each bit of the power."""
    t2 = t * t
    low = fma(load(_MASKS, 0), t, load(_MASKS, 24)) * fma(load(_MASKS, 8), t2, load(_MASKS, 32))
    return low * fma(load(_MASKS, 16), t2 * t2, load(_MASKS, 40))


@inline
def _place(
    x: Array, i: int, k: int, d: int, inverse_widths: Array, far_cell: float
) -> tuple[float, float]:
    """Return the cell of row i in column k, and its place in that cell on [-1, 1].

    A column beyond the d that there are gives zeros, so that one loop serves up to three columns.
    """
    if k >= d:
        return 0.0, 0.0
    u = item(x, i * d + k) * item(inverse_widths, k)
    cell = np.floor(u) + 0.0  # -0.0 must hash as 0.0
    if abs(cell) < far_cell:
        return cell, 2 * (u - cell) - 1
    return min(max(u, -_LAST_CELL), _LAST_CELL), 0.0


@inline
def _find(keys: Array, slots: Array, a: float, b: float, c: float, d: int, bits: int) -> Any:
    """Return the entry of the cell (a, b, c) in a hash table, or the empty one meant for it."""
    mixed = np.float64(a).view(np.uint64)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * GOLDEN
    if d > 1:
        mixed = (mixed ^ (mixed >> np.uint64(32)) ^ np.float64(b).view(np.uint64)) * GOLDEN
    if d > 2:
        mixed = (mixed ^ (mixed >> np.uint64(32)) ^ np.float64(c).view(np.uint64)) * GOLDEN
    at = mixed >> np.uint64(64 - bits)
    while slots[at] != _EMPTY and not (
        keys[at, 0] == a and (d < 2 or keys[at, 1] == b) and (d < 3 or keys[at, 2] == c)
    ):
        at = (at + np.uint64(1)) & np.uint64((1 << bits) - 1)
    return at


@inline
def _accumulate(sums: Array, slot: int, s: float, t: float, u: float, w: float, d: int) -> None:
    """Add a row of weight ``w``, at the place (s, t, u) in its cell, to the cell's power sums."""
    last = _powers(s if d == 1 else t if d == 2 else u)
    at, outer = slot * LANES**d, w
    for _ in range(LANES if d > 2 else 1):
        factor = outer
        for _ in range(LANES if d > 1 else 1):
            store(sums, at, fma(last, factor, load(sums, at)))
            at += LANES
            factor *= s if d == 2 else t
        outer *= s


@functools.cache
def bin_loop(d: int) -> Any:
    """Return the compiled loop for d columns. An empty ``weights`` gives each row a weight of 1.

    With ``folds``, one for each row, a cell has power sums for each fold, side by side.

    The loop returns whether its table and its cells sufficed, the full cells, their power sums,
    and the indices of the rows in all other cells.

    It starts from the full ``cells`` and their ``sums`` so far. A cell is thin until it has more
    rows than nodes, and then full. The hash table has 2**``bits`` entries, and from ``far_cell``
    out each value is a cell of its own.
    """
    nodes = LANES**d

    def bins(
        x: Array,
        weights: Array,
        folds: Array,
        inverse_widths: Array,
        cells: Array,
        sums: Array,
        bits: int,
        most_points: int,
        far_cell: float,
    ) -> tuple[bool, Array, Array, Array]:
        # Each entry of the table has a cell's coordinates, its place among the full cells (or a
        # mark), and its count of rows while it is thin.
        keys = np.empty((1 << bits, 3))
        slots = np.full(1 << bits, _EMPTY, np.int32)
        counts = np.zeros(1 << bits, np.int32)
        room = min(most_points // nodes + 1, len(x) // nodes + 1, 1 << bits) + len(cells)
        full_cells, full_sums = np.empty((room, d)), np.zeros((room, sums.shape[1]))
        waiting = np.empty(min(len(x), most_points + 1), np.int64)
        used_entries = full_count = len(cells)
        waiting_count = 0
        weighted = len(weights) > 0
        fold_count = sums.shape[1] // nodes
        for j in range(full_count):
            a, b, c = cells[j, 0], cells[j, min(1, d - 1)], cells[j, d - 1]
            at = _find(keys, slots, a, b, c, d, bits)
            keys[at, 0], keys[at, 1], keys[at, 2], slots[at] = a, b, c, j
            for k in range(d):
                full_cells[j, k] = cells[j, k]
            for k in range(sums.shape[1]):
                full_sums[j, k] = sums[j, k]

        # A cell's first rows wait. Once it has more rows than nodes it gets power sums, and a
        # second round adds the rows that waited.
        sparse_count = 0  # the waiting rows whose cells stay thin
        for is_second_round in (False, True):
            for position in range(waiting_count if is_second_round else len(x)):
                i = waiting[position] if is_second_round else position
                a, s = _place(x, i, 0, d, inverse_widths, far_cell)
                b, t = _place(x, i, 1, d, inverse_widths, far_cell)
                c, u = _place(x, i, 2, d, inverse_widths, far_cell)
                at = _find(keys, slots, a, b, c, d, bits)
                if slots[at] < 0:
                    if is_second_round:
                        waiting[sparse_count] = i
                        sparse_count += 1
                        continue
                    if slots[at] == _EMPTY:
                        keys[at, 0], keys[at, 1], keys[at, 2], slots[at] = a, b, c, _THIN
                        used_entries += 1
                    over_half_used = used_entries > 1 << (bits - 1)
                    if over_half_used or waiting_count > most_points or full_count == room:
                        return False, full_cells, full_sums, waiting
                    counts[at] += 1
                    if counts[at] <= nodes:
                        waiting[waiting_count] = i
                        waiting_count += 1
                        continue
                    slots[at] = full_count
                    for k in range(d):
                        full_cells[full_count, k] = keys[at, k]
                    full_count += 1
                slot = slots[at] * fold_count + folds[i] if fold_count > 1 else slots[at]
                _accumulate(full_sums, slot, s, t, u, item(weights, i) if weighted else 1.0, d)
        sparse_rows = waiting[:sparse_count].copy()
        return True, full_cells[:full_count].copy(), full_sums[:full_count].copy(), sparse_rows

    return jit(bins, str(d))
