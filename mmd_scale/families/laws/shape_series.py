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

#: On cells of this width in the shape's coordinate, this many terms give 1e-10 for usual shapes.
_CELL, TERMS = 0.125, 12
_MOST_KEPT = 4096  # series or rows of quantiles, which then take some megabytes
# Chebyshev's points on [-1, 1], and the matrix from values there to a series' coefficients.
_NODES = chebyshev.chebpts1(TERMS)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, TERMS - 1))


class Memory(dict[Any, Any]):
    """Results that the copies of a model share. They do not travel to workers."""

    def __reduce__(self) -> tuple[type[Memory], tuple[()]]:
        return Memory, ()

    def keep(self, results: dict[Any, Any]) -> None:
        """Add some results, after forgetting all others if they are too many."""
        if len(self) > _MOST_KEPT:
            self.clear()
        self.update(results)


def along_one_shape(
    quantiles: Callable[[Array], Array],
    coordinates: Array,
    out: Array,
    memory: Memory,
    key: int,
    error: float,
) -> Array:
    """Return which sorted coordinates of a shape a series serves, and fill their rows of ``out``.

    ``quantiles`` maps coordinates to their exact quantiles, of shape (coordinates, levels).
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
            series = _series_on(cell, quantiles, error)
            memory.keep({(key, cell): series})
        if len(series):
            window = slice(first, first + count)
            served[window] = True
            if polynomials is None:
                polynomials = chebyshev.chebvander(2 * (places % 1) - 1, TERMS - 1)
            np.matmul(polynomials[window], series, out=out[window])
    return served


def _series_on(cell: float, quantiles: Callable[[Array], Array], error: float) -> Array:
    """Return a cell's coefficients, (terms, levels), or no terms if they fall too slowly."""
    series = _TO_SERIES @ quantiles((cell + (1 + _NODES) / 2) * _CELL)
    # The law's spread is added, so that a quantile near 0 can pass too.
    size = np.abs(series[0]) + np.ptp(np.quantile(series[0], [0.3, 0.7]))
    converged = (np.abs(series[-2:]).sum(axis=0) < error * size).all()
    return series if converged else series[:0]
