"""Sums of Gaussian bumps at the rows of many small data sets, each of which has its own bumps."""

from __future__ import annotations

import math

import numpy as np

from mmd_scale.kernels.simd import LANES, fma, jit, load, small_exp2, splat, split_exp2, store
from mmd_scale.kernels.smoothing import LARGEST_GAP
from mmd_scale.types import Array

_TO_BASE_2 = -1 / math.log(2)  # exp(-t) is 2 to the power of t times this
#: The loop keeps this many derivatives in registers.
MOST_PARAMETERS = 3


def bump_sums(x: Array, centres: Array, rates: Array, heights: Array) -> Array:
    """Return the sum of height * exp(-rate (x - centre)^2) at each row of x, (sets, rows).

    The others have the shape (sets, 1 + p, bumps): values, and then their derivatives in p
    parameters. The result has the shape (sets, 1 + p, rows) likewise.
    """
    count, n = x.shape
    width = centres.shape[1]
    rows = np.zeros((count, math.ceil(n / LANES) * LANES))
    out = np.empty((count, width, n))
    np.clip(x, -LARGEST_GAP, LARGEST_GAP, out=rows[:, :n])
    for first in range(1, max(width, 2), MOST_PARAMETERS):
        value_and_derivatives = [0, *range(first, min(first + MOST_PARAMETERS, width))]
        bumps = (
            np.array(each[:, value_and_derivatives], order="C")
            for each in (centres, rates, heights)
        )
        out[:, value_and_derivatives] = _sums(rows, *bumps)[:, : len(value_and_derivatives), :n]
    return out


@jit
def _sums(x: Array, centres: Array, rates: Array, heights: Array) -> Array:
    """Return ``bump_sums`` for up to three parameters, and rows that are padded to whole lanes."""
    count, n = x.shape
    _, width, bump_count = centres.shape
    out = np.empty((count, MOST_PARAMETERS + 1, n))
    # For bump j, c[j, 0] holds its centre, its rate in base 2 and its height. Its k-th derivative
    # is its exponential times a quadratic in the distance, whose coefficients are c[j, k].
    c = np.zeros((bump_count, MOST_PARAMETERS + 1, 4))
    for b in range(count):
        for j in range(bump_count):
            rate, height = rates[b, 0, j], heights[b, 0, j]
            c[j, 0, 0], c[j, 0, 1] = centres[b, 0, j], rate * _TO_BASE_2
            c[j, 0, 2] = height
            for k in range(1, width):
                c[j, k, 0], c[j, k, 1] = heights[b, k, j], 2 * rate * height * centres[b, k, j]
                c[j, k, 2] = -height * rates[b, k, j]
        for i in range(0, n, LANES):
            rows = load(x, b * n + i)
            value = first = second = third = splat(0.0)
            for j in range(bump_count):
                distance = rows - c[j, 0, 0]
                fraction, power = split_exp2(distance * distance * c[j, 0, 1])
                exponential = small_exp2(fraction) * power
                value = fma(exponential, c[j, 0, 2], value)
                first = fma(
                    exponential,
                    fma(fma(distance, c[j, 1, 2], c[j, 1, 1]), distance, c[j, 1, 0]),
                    first,
                )
                second = fma(
                    exponential,
                    fma(fma(distance, c[j, 2, 2], c[j, 2, 1]), distance, c[j, 2, 0]),
                    second,
                )
                third = fma(
                    exponential,
                    fma(fma(distance, c[j, 3, 2], c[j, 3, 1]), distance, c[j, 3, 0]),
                    third,
                )
            place = b * (MOST_PARAMETERS + 1) * n + i
            store(out, place, value)
            store(out, place + n, first)
            store(out, place + 2 * n, second)
            store(out, place + 3 * n, third)
    return out
