"""The chain rule from a row's predictor to theta: each row's gradient, and sums over the rows.

The rows lie along the last axis, so every product runs over numbers that are side by side in
memory. Every array has a first axis of groups.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import cuts, sums_by_code
from mmd_scale.types import Array, SparseArray


class Gradients(NamedTuple):
    """Each row's derivatives of one predictor, in the coordinates of theta at some ``places``.

    The ``values`` have the shape (groups, coordinates, rows). Those of a factor with many levels
    are a sparse matrix (coordinates, rows) instead, and are for one group.
    """

    places: slice
    values: Any

    @classmethod
    def of_a_line(
        cls, first: int, x: Array | SparseArray, moving: Array, steps: Array
    ) -> Gradients:
        """Return the gradients of a line in covariates x, whose coordinates start at ``first``.

        ``moving`` marks its intercept and its coefficients that are free. Each group's line rises
        by one of the ``steps`` for a unit of its intercept.
        """
        places = slice(first, first + np.count_nonzero(moving))
        if sparse.issparse(x):
            design = sparse.hstack([np.ones((x.shape[0], 1)), x], "csr")
            return cls(places, (design[:, moving] * steps[0]).T)
        values = np.empty((len(steps), len(moving), x.shape[-2]))
        values[:, 0] = steps[:, None]
        np.multiply(x.mT, steps[:, None, None], out=values[:, 1:])
        return cls(places, values if moving.all() else values[:, moving])

    @property
    def dense(self) -> bool:
        return isinstance(self.values, np.ndarray)

    def times(self, weights: Array) -> Any:
        """Return the ``values`` with each row's multiplied by its weight."""
        return self.values * (weights[:, None] if self.dense else weights[0])

    def total(self, weights: Array) -> Array:
        """Return the weighted sum of the rows' gradients, as (groups, coordinates)."""
        return _product(self.values, weights[:, None])[..., 0]

    def totals_by_code(self, codes: Array, size: int, weights: Array) -> Array:
        """Return one group's ``total`` over the rows of each code, as (size, coordinates)."""
        weighted = self.times(weights)
        if self.dense:
            return sums_by_code(codes, size, weighted[0])
        rows = np.arange(len(codes))
        indicators = sparse.csr_array((np.ones(len(codes)), (codes, rows)), (size, len(codes)))
        return _product(indicators, weighted)[0]

    def gram(self, other: Gradients, weights: Array) -> Array:
        """Return the weighted sum of the outer products of each row's gradient and the other's."""
        if self.values.shape[-2] <= other.values.shape[-2]:  # the fewer numbers are multiplied
            return _product(self.times(weights), other.values)
        return _product(self.values, other.times(weights))

    def mapped(self, matrices: Array) -> Array:
        """Return matrices (groups, any, coordinates) times the gradients: (groups, any, rows)."""
        return matrices @ self.values if self.dense else (matrices[0] @ self.values)[None]

    def variances(self, covariance: Array) -> Array:
        """Return the variance of each row's predictor, given that of its coordinates."""
        if self.dense:
            return np.einsum("gcr,gcr->gr", covariance @ self.values, self.values)
        by_row = self.values.T
        tiles = (by_row[cut] for cut in cuts(*by_row.shape))
        return np.hstack([(tile * (tile @ covariance[0])).sum(axis=1) for tile in tiles])[None]


def _product(left: Any, right: Any) -> Array:
    """Return left @ right.T over the rows, as a dense (groups, a, b). Either may be sparse."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right.mT
    left, right = (each[0] if each.ndim == 3 else each for each in (left, right))
    product = left @ right.T
    return (product.toarray() if sparse.issparse(product) else product)[None]
