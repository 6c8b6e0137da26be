"""Inverses of the precision matrix of some factors' effects, for each form that it may have.

The matrix has the factors one after another, and each factor's effects level by level. Its inverse
is dense, so it is never formed unless it is small.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from mmd_scale.matrices import inverse_blocks
from mmd_scale.types import Array, SparseArray


class Shape(NamedTuple):
    """A factor's number of ``levels``, and the ``width`` of each level's block."""

    levels: int
    width: int

    @property
    def size(self) -> int:
        return self.levels * self.width


class Inverse(Protocol):
    """What is asked of an inverse V whose ``size`` is its number of rows.

    Lists have an array of shape (levels, width, width) for each factor. Those in ``conditional``
    are blocks of precision, were the later factors' effects known.
    """

    size: int
    conditional: list[Array]

    def times(self, columns: Array) -> Array:
        """Return V times a dense matrix."""

    def diagonal(self) -> list[Array]:
        """Return the blocks on V's diagonal."""

    def diagonal_between(self, outside: Any, width: int) -> Array:
        """Return the blocks of some width on the diagonal of A V A', for a sparse A ``outside``."""


class Blocks:
    """The inverse of one factor's matrix, which is made of its levels' blocks alone."""

    def __init__(self, blocks: Array) -> None:
        self.size = len(blocks) * blocks.shape[1]
        self.conditional = [blocks]
        self._inverses = inverse_blocks(blocks)

    @cached_property
    def _sparse(self) -> SparseArray:
        return block_diagonal(self._inverses)

    def times(self, columns: Array) -> Array:
        by_level = columns.reshape(*self._inverses.shape[:2], -1)
        return np.einsum("jab,jbc->jac", self._inverses, by_level).reshape(columns.shape)

    def times_sparse(self, matrix: SparseArray) -> SparseArray:
        """Return the inverse times a sparse matrix."""
        return self._sparse @ matrix

    def between(self, outside: SparseArray) -> Array:
        """Return the dense matrix A' V A, for this inverse V and a sparse A ``outside``."""
        from mmd_scale.estimation.multilevel.elimination_loops import around_blocks

        return around_blocks(compressed(outside), _symmetric(self._inverses), outside.shape[1])

    def diagonal(self) -> list[Array]:
        return [self._inverses]

    def diagonal_between(self, outside: SparseArray, width: int) -> Array:
        return row_products(outside @ self._sparse, outside, width)


class Dense:
    """The inverse of a small dense matrix, for factors of some shapes."""

    def __init__(self, matrix: Array, shapes: Sequence[Shape]) -> None:
        self.size = len(matrix)
        self._inverse = np.linalg.inv(matrix)
        self._shapes = shapes
        self.conditional = []
        for shape in shapes:
            self.conditional.append(_leading_blocks(matrix, shape))
            first, rest = slice(shape.size), slice(shape.size, None)
            if shape.size < len(matrix):
                multipliers = np.linalg.solve(matrix[first, first], matrix[first, rest])
                matrix = matrix[rest, rest] - matrix[rest, first] @ multipliers

    def times(self, columns: Array) -> Array:
        return self._inverse @ columns

    def diagonal(self) -> list[Array]:
        starts = np.cumsum([0, *(shape.size for shape in self._shapes)])
        pairs = zip(starts, self._shapes, strict=False)
        return [_leading_blocks(self._inverse[start:, start:], shape) for start, shape in pairs]

    def diagonal_between(self, outside: SparseArray, width: int) -> Array:
        from mmd_scale.estimation.multilevel.elimination_loops import diagonal_blocks

        return diagonal_blocks(compressed(outside), _symmetric(self._inverse), width)


class Eliminated:
    """The inverse of [[A, B], [B', C]], in which A is one factor's.

    ``first`` is A's inverse, and ``multipliers`` is that times B. ``rest`` is the inverse of the
    Schur complement, C - B' A^-1 B.
    """

    def __init__(self, first: Blocks, multipliers: SparseArray, rest: Inverse) -> None:
        self.size = first.size + rest.size
        self.conditional = first.conditional + rest.conditional
        self._first = first
        self._multipliers = multipliers
        self._rest = rest

    def times(self, columns: Array) -> Array:
        upper, lower = np.split(columns, [self._first.size])
        of_the_rest = self._rest.times(lower - self._multipliers.T @ upper)
        return np.vstack([self._first.times(upper) - self._multipliers @ of_the_rest, of_the_rest])

    def diagonal(self) -> list[Array]:
        (alone,) = self._first.diagonal()
        from_the_rest = self._rest.diagonal_between(self._multipliers, alone.shape[1])
        return [alone + from_the_rest, *self._rest.diagonal()]

    def diagonal_between(self, outside: SparseArray, width: int) -> Array:
        left, right = outside[:, : self._first.size], outside[:, self._first.size :]
        from_the_rest = self._rest.diagonal_between(right - left @ self._multipliers, width)
        return self._first.diagonal_between(left, width) + from_the_rest


def block_diagonal(blocks: Array) -> SparseArray:
    """Return the sparse matrix that has some square blocks on its diagonal."""
    places = np.arange(len(blocks) + 1)
    size = len(blocks) * blocks.shape[1]
    return sparse.bsr_array((blocks, places[:-1], places), (size, size)).tocsr()


def compressed(matrix: SparseArray) -> tuple[Array, Array, Array]:
    """Return the arrays of a sparse matrix by row, in the types that the loops are compiled for."""
    matrix = matrix.tocsr()
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data


def row_products(left: SparseArray, right: SparseArray, width: int) -> Array:
    """Return the diagonal blocks of one sparse matrix times another's transpose."""
    firsts, seconds = ([each[k::width] for k in range(width)] for each in (left, right))
    products = [[first.multiply(second).sum(axis=1) for second in seconds] for first in firsts]
    return np.moveaxis(np.array(products), 2, 0)


def _symmetric(matrices: Array) -> Array:
    """Return matrices without the asymmetry of their rounding, for loops that read half of each."""
    return np.ascontiguousarray((matrices + matrices.mT) / 2)


def _leading_blocks(matrix: Array, shape: Shape) -> Array:
    """Return the diagonal blocks of the factor that comes first in a dense matrix."""
    places = np.arange(shape.size).reshape(shape)
    return matrix[places[:, :, None], places[:, None]]
