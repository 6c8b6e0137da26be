"""Chebyshev series in three variables, each row on a tile of its own."""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import inline, jit
from mmd_scale.types import Array


@inline
def _basis(x: float, out: Array) -> None:
    before, now = x, 1.0
    for k in range(len(out)):
        out[k] = now
        before, now = now, 2 * x * now - before


@jit
def evaluate(series: Array, tiles: Array, u: Array, v: Array, w: Array) -> Array:
    """``series`` is (tile, output, u, v, w). A tile's u seldom changes, so it is summed first."""
    count, outputs, us, vs, ws = series.shape
    out, held = np.empty((outputs, len(tiles))), np.full(count, np.nan)
    planes = np.empty((count, vs, ws * outputs))
    by_u, by_v, by_w, line = np.empty(us), np.empty(vs), np.empty(ws), np.empty(ws * outputs)
    for row, tile in enumerate(tiles):
        if held[tile] != u[row]:
            held[tile] = u[row]
            _basis(u[row], by_u)
            planes[tile] = 0.0
            for o in range(outputs):
                for i in range(us):
                    for j in range(vs):
                        for k in range(ws):
                            planes[tile, j, o * ws + k] += by_u[i] * series[tile, o, i, j, k]
        _basis(v[row], by_v)
        _basis(w[row], by_w)
        for k in range(len(line)):
            line[k] = planes[tile, 0, k]
        for j in range(1, vs):
            factor = by_v[j]
            for k in range(len(line)):
                line[k] += factor * planes[tile, j, k]
        for o in range(outputs):
            total = 0.0
            for k in range(ws):
                total += by_w[k] * line[o * ws + k]
            out[o, row] = total
    return out
