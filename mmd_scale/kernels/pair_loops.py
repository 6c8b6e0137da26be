"""The numba loops over pairs of points.

The kernel is summed over the sources, at each of the queries. Sources are packed, a tile at a time,
into column-major strips of eight. Four queries meet one strip at once, in registers, and leave
their squared distances in a buffer that stays in the L1 cache.
In the helpers, a, b, c and e are those four queries' running sums, since d counts the columns.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from mmd_scale.kernels.simd import (
    LANES,
    fence,
    fma,
    has_avx512,
    helper,
    inline,
    item,
    jit,
    load,
    minimum,
    small_exp2,
    splat,
    split_exp2,
    sqrt,
    store,
    total,
)
from mmd_scale.types import Array

# The values of ``Kernel.loop``.
GAUSSIAN, LAPLACE, CAUCHY = range(3)
STEP = 2 * LANES  # sources are padded to a multiple of this, as some loops take two strips a turn
_TILE = 512  # the most sources in a tile: four queries' squared distances then take 16 KB
# The offset of a buffer's second half. At a multiple of 4 KB, loads would wait on unrelated stores.
_HALF = _TILE + 9 * LANES
_TILE_NUMBERS = 16384  # the most in a tile of wide rows: 128 KB, which stays in a cache
_LOG2E = math.log2(math.e)
# Caps that keep infinity out of a product with 0, which would be NaN.
_STEEPEST = 1e150  # on the Laplace kernel's slope at its cusp, where the difference is 0
_LARGEST_SQUARE = 1e300  # on a squared distance, where the kernel's slope is 0


@inline
def _exponent(kernel: int, r2: Any, rate: float) -> Any:
    """Return log2 of the Gaussian or the Laplace kernel at the squared distances ``r2``."""
    if kernel == GAUSSIAN:
        return r2 * (-_LOG2E * rate)
    return sqrt(r2) * (-_LOG2E * math.sqrt(rate))


@inline
def _slope(kernel: int, weighted: Any, k: Any, r2: Any, rate: float) -> Any:
    """Return minus the weighted kernel's derivative in rate * r2. Only Cauchy's needs ``k``."""
    if kernel == GAUSSIAN:
        return weighted
    if kernel == LAPLACE:
        return weighted * minimum(0.5 / sqrt(r2 * rate), _STEEPEST)
    return weighted * k


@inline
def _square(one_column: bool, tile: Array, q: float, squares: Array, offset: int, j: int) -> Any:
    """Return eight squared distances. In one column they cost less to compute than to keep."""
    if one_column:
        gap = load(tile, j) - q
        return gap * gap
    return load(squares, offset + j)


@helper
def _pack(x: Array, start: int, count: int, strips: int, centre: Array, tile: Array) -> None:
    """Write ``count`` centred rows into ``tile`` as strips, padded by repeating the last row."""
    d = x.shape[1]
    for s in range(strips):
        for k in range(d):
            for lane in range(LANES):
                row = start + min(s * LANES + lane, count - 1)
                tile[np.uint64((s * d + k) * LANES + lane)] = item(x, row * d + k) - item(centre, k)


@helper
def _norms(tile: Array, strips: int, d: int, out: Array) -> None:
    """Write the squared norm of each source in the tile."""
    for s in range(strips):
        norm = splat(0.0)
        for k in range(d):
            x = load(tile, (s * d + k) * LANES)
            norm = fma(x, x, norm)
        store(out, s * LANES, norm)


@inline
def _store_squares(out: Array, s: int, a: Any, b: Any, c: Any, e: Any) -> None:
    """Write the squared distances from four queries to strip ``s``."""
    store(out, s * LANES, a)
    store(out, s * LANES + _TILE, b)
    store(out, s * LANES + 2 * _TILE, c)
    store(out, s * LANES + 3 * _TILE, e)


@helper
def _by_differences(tile: Array, strips: int, q: Array, out: Array) -> None:
    """Write the squared distances from four queries to the tile, as sums of (x - q)^2."""
    d = len(q) // 4
    for s in range(strips):
        a = b = c = e = splat(0.0)
        for k in range(d):
            x = load(tile, (s * d + k) * LANES)
            t = x - item(q, 4 * k)
            a = fma(t, t, a)
            fence()
            t = x - item(q, 4 * k + 1)
            b = fma(t, t, b)
            fence()
            t = x - item(q, 4 * k + 2)
            c = fma(t, t, c)
            fence()
            t = x - item(q, 4 * k + 3)
            e = fma(t, t, e)
            fence()
        _store_squares(out, s, a, b, c, e)


@helper
def _by_stretched_differences(
    tile: Array, strips: int, q: Array, stretch: Array, out: Array
) -> None:
    """Write the same as ``_by_differences``, with each column multiplied by its ``stretch``."""
    d = len(stretch)
    for i in range(4):
        for s in range(strips):
            a = splat(0.0)
            for k in range(d):
                t = (load(tile, (s * d + k) * LANES) - item(q, 4 * k + i)) * item(stretch, k)
                a = fma(t, t, a)
            store(out, i * _TILE + s * LANES, a)


@helper
def _by_products(tile: Array, norms: Array, strips: int, q: Array, out: Array) -> None:
    """Write the squared distances as |x|^2 + |q|^2 - 2 x.q, which is half the work.

    The argument ``q`` holds -2 q and then |q|^2.
    """
    d = len(q) // 4 - 1
    for s in range(strips):
        x = load(norms, s * LANES)
        a, b = x + item(q, 4 * d), x + item(q, 4 * d + 1)
        c, e = x + item(q, 4 * d + 2), x + item(q, 4 * d + 3)
        for k in range(d):
            x = load(tile, (s * d + k) * LANES)
            a, b = fma(x, item(q, 4 * k), a), fma(x, item(q, 4 * k + 1), b)
            c, e = fma(x, item(q, 4 * k + 2), c), fma(x, item(q, 4 * k + 3), e)
            fence()
        _store_squares(out, s, a, b, c, e)


@helper
def _by_wide_products(tile: Array, norms: Array, strips: int, q: Array, out: Array) -> None:
    """Write the same as ``_by_products``, for two strips at once.

    AVX-512 needs eight independent sums to keep its multipliers busy.
    """
    d = len(q) // 4 - 1
    for s in range(0, strips, 2):
        x, y = load(norms, s * LANES), load(norms, (s + 1) * LANES)
        t, u, v, w = item(q, 4 * d), item(q, 4 * d + 1), item(q, 4 * d + 2), item(q, 4 * d + 3)
        a, b, c, e = x + t, x + u, x + v, x + w
        f, g, h, i = y + t, y + u, y + v, y + w
        for k in range(d):
            x, y = load(tile, (s * d + k) * LANES), load(tile, (s * d + d + k) * LANES)
            t, u, v, w = item(q, 4 * k), item(q, 4 * k + 1), item(q, 4 * k + 2), item(q, 4 * k + 3)
            a, b, c, e = fma(x, t, a), fma(x, u, b), fma(x, v, c), fma(x, w, e)
            f, g, h, i = fma(y, t, f), fma(y, u, g), fma(y, v, h), fma(y, w, i)
        _store_squares(out, s, a, b, c, e)
        _store_squares(out, s + 1, f, g, h, i)


@helper
def _sum_gradients(
    tile: Array, strips: int, slopes: Array, offset: int, q: Array, out: Array
) -> None:
    """Write the sum of slope * (x - q) for each column, with the eight lanes kept apart."""
    d = len(q)
    for k in range(d):
        store(out, k * LANES, splat(0.0))
    for s in range(0, strips, 2):
        a, b = load(slopes, offset + s * LANES), load(slopes, offset + s * LANES + LANES)
        for k in range(d):
            ga = load(tile, (s * d + k) * LANES) - item(q, k)
            gb = load(tile, (s * d + d + k) * LANES) - item(q, k)
            store(out, k * LANES, load(out, k * LANES) + fma(a, ga, b * gb))


@helper
def _interleave(q: Array, centre: Array, out: Array, products: bool) -> None:
    """Lay queries out in fours, column by column, for the loops above."""
    count, d = q.shape
    for i in range(4 * len(out)):
        norm = 0.0
        for k in range(d):
            value = q[min(i, count - 1), k] - centre[k]
            norm += value * value
            out[i >> 2, 4 * k + (i & 3)] = -2 * value if products else value
        if products:
            out[i >> 2, 4 * d + (i & 3)] = norm


@jit
def _aligned_buffer(size: int) -> Array:
    """Return a buffer that starts on a cache line, so that no vector straddles two."""
    buffer = np.empty(size + LANES)
    skip = (LANES - (np.int64(buffer.ctypes.data) >> 3) % LANES) % LANES
    return buffer[skip : skip + size]


@functools.cache
def pair_loop(kernel: int, gradient: bool) -> Any:
    """Return the compiled loop for one kernel. ``Kernel.field`` prepares its arguments."""
    wide = has_avx512()
    # With narrow registers the processor cannot overlap the turns of one long chain, so exp is
    # quicker in two loops. Both ways give the same bits.
    staged = kernel != CAUCHY and not wide

    def pairs(
        queries: Array,
        rates: Array,
        owners: Array,
        sources: Array,
        weights: Array,
        stretch: Array,
        centre: Array,
        products: bool,
        out: Array,
    ) -> None:
        """Add the sums of ``Kernel.field`` to ``out``, of shape (batch, queries, 1 or 2 + d).

        ``owners`` gives each query its row of ``weights``. Distances are taken about the
        ``centre``, by ``products`` or else by differences.
        """
        count, d = queries.shape[1:]
        n = sources.shape[1]
        tile_rows = max(4 * STEP, min(_TILE, _TILE_NUMBERS // d // STEP * STEP))
        tile = _aligned_buffer(tile_rows * d)
        norms = _aligned_buffer(_TILE)
        squares = _aligned_buffer(4 * _TILE)
        exp_parts = _aligned_buffer(2 * _HALF)
        query_fours = np.empty(((count + 3) // 4, 4 * (d + products)))
        centred = np.empty((count if gradient else 0, d))
        gradient_lanes = _aligned_buffer(d * LANES)
        stretched = False
        for c in range(d):
            stretched |= stretch[c] != 1.0
        one_column = d == 1 and not stretched
        for batch in range(len(queries)):
            q = queries[batch]
            _interleave(q, centre, query_fours, products)
            for i in range(len(centred)):
                for c in range(d):
                    centred[i, c] = q[i, c] - centre[c]
            for start in range(0, n, tile_rows):
                rows = min(tile_rows, n - start)
                strips = 2 * ((rows + STEP - 1) // STEP)
                _pack(sources[batch], start, rows, strips, centre, tile)
                if products:
                    _norms(tile, strips, d, norms)
                for i in range(count):
                    if i & 3 == 0 and not one_column:
                        if products and wide:
                            _by_wide_products(tile, norms, strips, query_fours[i >> 2], squares)
                        elif products:
                            _by_products(tile, norms, strips, query_fours[i >> 2], squares)
                        elif stretched:
                            _by_stretched_differences(
                                tile, strips, query_fours[i >> 2], stretch, squares
                            )
                        else:
                            _by_differences(tile, strips, query_fours[i >> 2], squares)
                    # Query i is number i & 3 of the four with the number i >> 2.
                    rate = rates[batch, i]
                    offset = (i & 3) * _TILE
                    query = query_fours[i >> 2, i & 3]
                    weight_offset = owners[batch, i] * weights.shape[1] + start
                    value = rate_derivative = splat(0.0)
                    for j in range(0, strips * LANES if staged else 0, LANES):
                        r2 = _square(one_column, tile, query, squares, offset, j)
                        f, power = split_exp2(_exponent(kernel, r2, rate))
                        store(exp_parts, j, f)
                        store(exp_parts, _HALF + j, power * load(weights, weight_offset + j))
                    for j in range(0, strips * LANES, LANES):
                        r2 = _square(one_column, tile, query, squares, offset, j)
                        if kernel == CAUCHY:
                            k, w = 1.0 / fma(r2, rate, 1.0), load(weights, weight_offset + j)
                        elif staged:
                            k, w = small_exp2(load(exp_parts, j)), load(exp_parts, _HALF + j)
                        else:
                            f, power = split_exp2(_exponent(kernel, r2, rate))
                            k, w = small_exp2(f), power * load(weights, weight_offset + j)
                        value = fma(k, w, value)
                        if gradient:
                            slope = _slope(kernel, k * w, k, r2, rate)
                            capped = minimum(r2, _LARGEST_SQUARE)
                            rate_derivative = fma(slope, capped, rate_derivative)
                            store(squares, offset + j, slope)
                    out[batch, i, 0] += total(value)
                    if gradient:
                        out[batch, i, 1] -= total(rate_derivative)
                        _sum_gradients(tile, strips, squares, offset, centred[i], gradient_lanes)
                        for c in range(d):
                            gradient_sum = total(load(gradient_lanes, c * LANES))
                            out[batch, i, 2 + c] += (
                                2 * rate * stretch[c] * stretch[c] * gradient_sum
                            )

    return jit(pairs, f"{kernel}{gradient:d}")
