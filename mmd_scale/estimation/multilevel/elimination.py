"""Solves with the sparse precision matrix of many levels' effects, and its inverse's diagonal.

No two levels of a factor share a row, so the factor's own part of the matrix is made of small
blocks, and it can be eliminated at a cost that follows its levels. The largest factor goes first,
then any that it is nested in, and the rest is small and dense. That is exact.

A second large factor that is crossed with the first would fill the matrix. It is called loose, and
its levels are taken as coupled with the first factor's alone. Conjugate gradients make the solves
exact again, and the diagonal is off by about one over the product of the two factors' rows to a
level.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from mmd_scale.estimation.multilevel.inverses import (
    Apart,
    Blocks,
    Dense,
    Eliminated,
    Inverse,
    Shape,
    block_diagonal,
    compressed,
    row_products,
)
from mmd_scale.types import Array

#: So many unknowns are inverted as a dense matrix, in a third of a second.
MOST_DENSE = 2_000
_RESIDUAL = 1e-9  # where conjugate gradients stop, relative to the right side
_MOST_ITERATIONS = 500  # of conjugate gradients, of which about ten are usual


class Elimination:
    """The inverse of the effects' precision matrix, which is symmetric and positive definite.

    ``within`` has each factor's blocks, of shape (levels, width, width). ``between`` has the sparse
    part of the matrix for each pair of factors' places, of which the lower comes first.
    """

    def __init__(self, within: Sequence[Array], between: Mapping[tuple[int, int], Any]) -> None:
        self._within = within
        self._between = between
        self._shapes = [Shape(*each.shape[:2]) for each in within]
        exact, self._loose = self._plan()
        #: The factors' places, in the order in which they are eliminated.
        self._order = exact + self._loose
        self._inverse = self._eliminated()

    def _part(self, rows: int, columns: int) -> Any:
        """Return the sparse part of the matrix that lies in two factors' rows and columns."""
        if rows == columns:
            return block_diagonal(self._within[rows])
        return self._between[rows, columns] if rows < columns else self._between[columns, rows].T

    def _matrix(self, rows: Sequence[int], columns: Sequence[int]) -> Any:
        """Return the sparse matrix of some factors' rows and some factors' columns."""
        parts = [[self._part(a, b).tocsr() for b in columns] for a in rows]
        return (
            parts[0][0]
            if len(rows) == len(columns) == 1
            else sparse.block_array(parts, format="csr")
        )

    def _plan(self) -> tuple[list[int], list[int]]:
        """Return the factors that are eliminated exactly, in their order, and the loose ones."""
        first, *remaining = sorted(range(len(self._shapes)), key=lambda k: -self._shapes[k].levels)
        nested, loose = [first], list[int]()
        while sum(self._shapes[k].size for k in remaining) > MOST_DENSE:
            k = remaining.pop(0)
            columns_met = np.diff(self._matrix(nested[-1:], [k]).indptr)
            (nested if columns_met.max() <= self._shapes[k].width else loose).append(k)
        return nested + remaining, loose

    def _eliminated(self) -> Inverse:
        """Return the inverse of the matrix in ``_order``, which is exact if no factor is loose.

        Once the first factor is eliminated, a loose factor's level is taken to meet no other level.
        """
        first, *others = self._order
        blocks = Blocks(self._within[first])
        if not others:
            return blocks
        exact = [k for k in others if k not in self._loose]
        parts: list[Inverse] = []
        pulls = []
        if exact:
            coupling = self._matrix([first], exact)
            pulls.append(blocks.times_sparse(coupling))
            shapes = [self._shapes[k] for k in exact]
            parts.append(
                _complement_inverse(self._matrix(exact, exact), coupling, pulls[0], shapes)
            )
        for k in self._loose:
            coupling = self._matrix([first], [k])
            pulls.append(blocks.times_sparse(coupling))
            explained = row_products(coupling.T.tocsr(), pulls[-1].T.tocsr(), self._shapes[k].width)
            parts.append(Blocks(self._within[k] - explained))
        if not self._loose:
            return Eliminated(blocks, pulls[0], parts[0])
        return Eliminated(blocks, sparse.hstack(pulls, "csr"), Apart(parts))

    def solve(self, sides: Sequence[Array]) -> list[Array]:
        """Return the inverse times some right-hand ``sides``, in the same shapes.

        Each factor has one array of them, of shape (levels, width, columns).
        """
        right = np.vstack([sides[k].reshape(self._shapes[k].size, -1) for k in self._order])
        solved = self._iterated(right) if self._loose else self._inverse.times(right)
        ends = np.cumsum([self._shapes[k].size for k in self._order])
        by_factor = self._in_place(np.split(solved, ends[:-1]))
        return [each.reshape(side.shape) for each, side in zip(by_factor, sides, strict=True)]

    def _iterated(self, right: Array) -> Array:
        """Return the exact inverse times some columns, by conjugate gradients."""
        matrix = self._matrix(self._order, self._order)
        nearly_inverse = LinearOperator(
            matrix.shape, lambda column: self._inverse.times(column.reshape(-1, 1)), dtype=float
        )
        solutions = [
            cg(matrix, column, rtol=_RESIDUAL, maxiter=_MOST_ITERATIONS, M=nearly_inverse)[0]
            for column in right.T
        ]
        return np.column_stack(solutions)

    def diagonal(self) -> list[Array]:
        """Return each factor's blocks of the inverse, of shape (levels, width, width)."""
        return self._in_place(self._inverse.diagonal())

    def conditional(self, k: int) -> Array:
        """Return factor k's blocks of precision, were the effects eliminated after it known."""
        return self._in_place(self._inverse.conditional)[k]

    def _in_place(self, in_order: Sequence[Array]) -> list[Array]:
        """Return an array for each factor by its place, from those in the order of elimination."""
        return [in_order[self._order.index(k)] for k in range(len(in_order))]


def _complement_inverse(
    matrix: Any, coupling: Any, pulled: Any, shapes: Sequence[Shape]
) -> Inverse:
    """Return the inverse of a Schur complement: a sparse matrix less ``coupling.T @ pulled``.

    Its factors have some ``shapes``. If it is large, its first factor's part is made of blocks.
    """
    if matrix.shape[0] <= MOST_DENSE:
        from mmd_scale.estimation.multilevel.elimination_loops import subtract_product

        dense = matrix.toarray()
        subtract_product(dense, compressed(coupling), compressed(pulled))
        return Dense(dense, shapes)
    complement = (matrix - coupling.T @ pulled).tocsr()
    first, *others = shapes
    size = first.size
    blocks = Blocks(_diagonal_blocks(complement[:size, :size], first.width))
    if not others:
        return blocks
    coupling = complement[:size, size:]
    pulled = blocks.times_sparse(coupling)
    rest = _complement_inverse(complement[size:, size:], coupling, pulled, others)
    return Eliminated(blocks, pulled, rest)


def _diagonal_blocks(matrix: Any, width: int) -> Array:
    """Return a sparse matrix's diagonal blocks, of shape (levels, width, width)."""
    blocks = np.empty((matrix.shape[0] // width, width, width))
    for a, b in itertools.product(range(width), repeat=2):
        blocks[:, a, b] = matrix.diagonal(b - a)[min(a, b) :: width]
    return blocks
