"""Quantiles as Chebyshev series in one shape, which many thetas share.

SciPy's quantile functions solve an equation for each node. A sampler, or a stack of groups, asks
for thousands of shapes that lie close together.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from mmd_scale.types import Array

#: On cells of this width in the shape's coordinate, so many terms give 1e-10 for usual shapes.
_CELL, TERMS = 0.125, 12
_MOST_SERIES = 4096  # kept at a time, which take some megabytes
# Chebyshev's points on [-1, 1], and the matrix from values there to a series' coefficients.
_NODES = chebyshev.chebpts1(TERMS)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, TERMS - 1))


class Memory(dict[Any, Any]):
    """Results that the copies of a model share. They do not travel to workers."""

    def __reduce__(self) -> Any:
        return Memory, ()


def along_one_shape(
    quantiles: Callable[[Array], Array],
    coordinates: Array,
    out: Array,
    memory: Memory,
    key: Any,
    error: float,
) -> Array:
    """Return which sorted coordinates of a shape a series serves, and fill their rows of ``out``.

    A series is made for a cell that holds as many coordinates as it has terms, and is used if its
    last terms are under the relative ``error``. ``memory`` keeps it under the levels' ``key``.
    """
    places = coordinates / _CELL
    cells, firsts, counts = np.unique(np.floor(places), return_index=True, return_counts=True)
    served = np.zeros(len(places), bool)
    polynomials = None
    crowded = counts >= TERMS
    for cell, first, count in zip(cells[crowded], firsts[crowded], counts[crowded], strict=True):
        series = memory.get((key, cell))
        if series is None:
            series = _TO_SERIES @ quantiles((cell + (1 + _NODES) / 2) * _CELL)
            size = np.abs(series[0]) + np.ptp(np.quantile(series[0], [0.3, 0.7]))
            converged = (np.abs(series[-2:]).sum(axis=0) < error * size).all()
            series = series if converged else series[:0]  # an empty one marks a failure
            if len(memory) > _MOST_SERIES:
                memory.clear()
            memory[key, cell] = series
        if len(series):
            window = slice(first, first + count)
            served[window] = True
            if polynomials is None:
                polynomials = chebyshev.chebvander(2 * (places % 1) - 1, TERMS - 1)
            np.matmul(polynomials[window], series, out=out[window])
    return served
