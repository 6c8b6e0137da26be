"""Chebyshev series in three variables, each row on a tile of its own.

The series stand for a family's integrals, as ``tiles`` explains. A row's u comes from its law's
second parameter, its v from the linear predictor, and its w from the response.

Tiles are the unit cubes between whole numbers. Rows are sorted by tile, so that the lanes of a
vector share their coefficients.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import LANES, fma, helper, inline, item, jit, load, splat, store
from mmd_scale.types import Array

_BATCH = 2048  # rows that are sorted at a time, which then stay in the cache
_MOST = 2**20  # a larger place is taken as not finite. Callers clip theirs to some thousands.


@helper
def _extent(places: Array) -> tuple[int, int]:
    """Return the lowest tile along one axis, and how many there are from it to the highest."""
    low, high, finite = _MOST, -_MOST, True
    for row in range(len(places)):
        finite &= abs(places[row]) < _MOST
        floor = int(np.floor(places[row]))
        low, high = min(low, floor), max(high, floor)
    if not finite:  # no index is checked after this
        raise ValueError("a regression's terms were asked for where they are not finite")
    return low, high - low + 1


@jit
def find_tiles(u: Array, v: Array, w: Array) -> tuple[Array, Array]:
    """Return the lower corners of the tiles that hold a row, and which of them each row is on."""
    lows, shape = np.empty(3, np.intp), np.empty(3, np.intp)
    tiles = np.zeros(len(u), np.intp)
    for axis, places in enumerate((u, v, w)):
        low, size = _extent(places)
        lows[axis], shape[axis] = low, size
        if size == 1:
            continue
        for row in range(len(tiles)):
            tiles[row] = tiles[row] * size + int(np.floor(places[row])) - low
    index_of_key = np.full(shape[0] * shape[1] * shape[2], -1)
    corners, count = np.empty((min(len(index_of_key), len(tiles)), 3), np.intp), 0
    for row, key in enumerate(tiles):
        if index_of_key[key] < 0:
            index_of_key[key], rest = count, key
            for axis in range(2, -1, -1):
                corners[count, axis], rest = lows[axis] + rest % shape[axis], rest // shape[axis]
            count += 1
        tiles[row] = index_of_key[key]
    return corners[:count], tiles


@inline
def _inside(place: float) -> float:
    """Return a place within its tile, from -1 to 1."""
    return 2 * (place - np.floor(place)) - 1


@inline
def _bases(places: Array, rows: Array, out: Array) -> None:
    """Fill ``out`` (term, lane) with Chebyshev's polynomials at up to a vector of rows.

    Each is twice the place times the one before, less the one before that.
    """
    for lane in range(LANES):
        out[0, lane] = _inside(places[rows[min(lane, len(rows) - 1)]])
    previous, current = load(out, 0), splat(1.0)
    twice = previous + previous
    for k in range(len(out)):
        store(out, k * LANES, current)
        previous, current = current, fma(twice, current, previous * -1.0)


@helper
def _sum_over_u(series: Array, u: float, plane: Array) -> None:
    """Fill ``plane`` (output, v and w) with a series (output, u, v and w) summed at some u."""
    plane[:] = 0.0
    previous, current = u, 1.0
    for i in range(series.shape[1]):
        for o in range(len(series)):
            for k in range(series.shape[2]):
                plane[o, k] += current * series[o, i, k]
        previous, current = current, 2 * u * current - previous


@inline
def _sum_over_plane(plane: Array, start: int, by_v: Array, by_w: Array, out: Array) -> None:
    """Fill ``out`` with the series in v and w that begins at ``start``, for a vector of rows."""
    total = splat(0.0)
    for j in range(len(by_v)):
        line = splat(0.0)
        for k in range(len(by_w)):
            line = fma(item(plane, start + j * len(by_w) + k), load(by_w, k * LANES), line)
        total = fma(line, load(by_v, j * LANES), total)
    store(out, 0, total)


@helper
def _sort(tiles: Array, start: int, stop: int, ends: Array, order: Array) -> None:
    """Fill ``order`` with these rows by tile, and ``ends`` with where each tile's rows end."""
    ends[:] = 0
    for row in range(start, stop):
        ends[tiles[row]] += 1
    before = 0
    for tile in range(len(ends)):
        ends[tile], before = before, before + ends[tile]
    for row in range(start, stop):
        order[ends[tiles[row]]] = row
        ends[tiles[row]] += 1


@jit
def evaluate(series: Array, tiles: Array, u: Array, v: Array, w: Array) -> Array:
    """Return each series at each row, as (outputs, rows).

    ``series`` has the axes (tile, output, u, v, w). Neighbours share their u, which is summed
    first.
    """
    count, outputs, us, vs, ws = series.shape
    flat, out = series.reshape(count, outputs, us, vs * ws), np.empty((outputs, len(tiles)))
    plane, lanes = np.empty((outputs, vs * ws)), np.empty(LANES)
    by_v, by_w = np.empty((vs, LANES)), np.empty((ws, LANES))
    ends, order, stop = np.empty(count, np.intp), np.empty(_BATCH, np.intp), 0
    while stop < len(tiles):
        start = stop
        stop += 1
        while stop < min(start + _BATCH, len(tiles)) and u[stop] == u[start]:
            stop += 1
        _sort(tiles, start, stop, ends, order)
        for tile in range(count):
            begin = ends[tile - 1] if tile else 0
            if begin < ends[tile]:
                _sum_over_u(flat[tile], _inside(u[start]), plane)
            for first in range(begin, ends[tile], LANES):
                rows = order[first : min(first + LANES, ends[tile])]
                _bases(v, rows, by_v)
                _bases(w, rows, by_w)
                for o in range(outputs):
                    _sum_over_plane(plane, o * vs * ws, by_v, by_w, lanes)
                    for lane in range(len(rows)):
                        out[o, rows[lane]] = lanes[lane]
    return out
