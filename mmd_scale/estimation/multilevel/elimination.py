"""Solves with the sparse precision matrix of many levels' effects, and its inverse's diagonal.

No two levels of a factor share a row, so the factor's own part of the matrix is made of small
blocks, and it can be eliminated at a cost that follows its levels. The largest factor goes first,
then any that it is nested in, and the rest is small and dense. That is exact.

A second large factor that is crossed with the first would fill the matrix. It is called loose, and
its levels are taken to meet only the first factor's and those that they are largely nested in.
Conjugate gradients make the solves exact again, and the diagonal is off by about one over the
product of the two factors' rows to a level.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from mmd_scale.arrays import TINY
from mmd_scale.estimation.multilevel.inverses import (
    Blocks,
    Dense,
    Eliminated,
    Inverse,
    Shape,
    block_diagonal,
    row_products,
)
from mmd_scale.types import Array, SparseArray

#: So many unknowns are inverted as a dense matrix, in a third of a second.
MOST_DENSE = 2_000
_RESIDUAL = 1e-9  # where conjugate gradients stop, relative to the right side
_MOST_ITERATIONS = 500  # of conjugate gradients, a limit on the time where levels hardly connect
# A level is largely nested in one that has this share of its rows, so in at most ten of a factor.
_LARGE_SHARE = 0.1
# This share of a level's information is added to it, lest fewer rows than effects make it singular.
_RIDGE = 1e-10


class Elimination:
    """The inverse of the effects' precision matrix, which is symmetric and positive definite.

    Each factor has its rows' ``information`` and its ``priors``, as blocks of shape (levels, width,
    width). ``between`` has the sparse information for each pair of factors' places, of which the
    lower comes first.
    """

    def __init__(
        self,
        information: Sequence[Array],
        priors: Sequence[Array],
        between: Mapping[tuple[int, int], Any],
    ) -> None:
        self._information = information
        self._priors = priors
        self._between = {pair: matrix.tocsr() for pair, matrix in between.items()}
        self._shapes = [Shape(*each.shape[:2]) for each in information]
        #: The factors' places, in the order in which they are eliminated.
        self._order = sorted(range(len(priors)), key=lambda k: -self._shapes[k].levels)
        self._has_a_loose_factor = False
        first, *later = self._order
        blocks = Blocks(information[first] + priors[first])
        self._inverse: Inverse = blocks
        if later:
            coupling, rest = self._matrix([first], later), self._matrix(later, later)
            self._inverse = self._eliminated(blocks, coupling, rest, later)

    def _part(self, rows: int, columns: int) -> SparseArray:
        """Return the sparse information in one factor's rows and another's columns."""
        if rows == columns:
            return block_diagonal(self._information[rows])
        if rows < columns:
            return self._between[rows, columns]
        return self._between[columns, rows].T.tocsr()

    def _matrix(self, rows: Sequence[int], columns: Sequence[int]) -> SparseArray:
        """Return the sparse information in some factors' rows and some factors' columns."""
        if len(rows) == len(columns) == 1:  # which spares a copy
            return self._part(rows[0], columns[0])
        return sparse.block_array([[self._part(a, b) for b in columns] for a in rows], format="csr")

    def _prior(self, factors: Sequence[int]) -> SparseArray:
        """Return the sparse precision of some factors' priors."""
        return sparse.block_diag([block_diagonal(self._priors[k]) for k in factors], "csr")

    def _eliminated(
        self, first: Blocks, coupling: SparseArray, rest: SparseArray, factors: list[int]
    ) -> Inverse:
        """Return the inverse for a ``first`` factor and the later ``factors``.

        ``rest`` is the information among the later ones, and ``coupling`` the first's with them.
        """
        multipliers = first.times_sparse(coupling)
        if rest.shape[0] > MOST_DENSE:
            return Eliminated(
                first, multipliers, self._large_complement(coupling, multipliers, rest, factors)
            )
        complement = (rest + self._prior(factors)).toarray() - first.between(coupling)
        return Eliminated(first, multipliers, Dense(complement, [self._shapes[k] for k in factors]))

    def _large_complement(
        self, coupling: SparseArray, multipliers: SparseArray, rest: SparseArray, factors: list[int]
    ) -> Inverse:
        """Return the inverse of a Schur complement that is too large to be a dense matrix.

        The ``factors`` have the information ``rest - coupling.T @ multipliers``. Of the first one's
        own part only the diagonal blocks are formed, and it is loose if that drops any entries.
        """
        k, *later = factors
        size, width = self._shapes[k].size, self._shapes[k].width
        own_information, own_coupling = rest[:size, :size], coupling[:, :size]
        longest_row = max(np.diff(each.indptr).max() for each in (own_information, own_coupling))
        is_loose = longest_row > width
        self._has_a_loose_factor |= is_loose
        explained = row_products(own_coupling.T.tocsr(), multipliers[:, :size].T.tocsr(), width)
        information = _diagonal_blocks(own_information, width) - explained
        blocks = Blocks(information + self._priors[k])
        if not later:
            return blocks
        if not is_loose:
            with_later = (rest[:, size:] - coupling.T @ multipliers[:, size:]).tocsr()
            return self._eliminated(blocks, with_later[:size], with_later[size:], later)
        # The later factors' columns are this one's times the nesting, plus a residual. What is
        # nested must share this factor's approximation, since nearly all its information cancels.
        nesting = sparse.hstack([self._nesting(k, other) for other in later], "csr")
        residual = sparse.vstack([-nesting, sparse.eye_array(nesting.shape[1])], "csr")
        through_the_first = (coupling @ residual).T @ (multipliers @ residual)
        of_residual = residual.T @ rest @ residual - through_the_first
        with_later = block_diagonal(information) @ nesting
        among_later = (nesting.T @ with_later + of_residual).tocsr()
        return self._eliminated(blocks, with_later, among_later, later)

    def _nesting(self, k: int, other: int) -> SparseArray:
        """Return the regression of the ``other`` factor's columns on factor k's, level by level.

        It is 0 for each pair of levels unless that of k is largely nested in the other.
        """
        information = self._information[k]
        sizes = np.einsum("jaa->j", information) + TINY
        ridges = _RIDGE * sizes[:, None, None] * np.eye(information.shape[1])
        between = self._part(k, other)
        slopes = Blocks(information + ridges).times_sparse(between)
        to_levels, to_others = (_adding_by_level(self._shapes[each]) for each in (k, other))
        explained = to_levels @ slopes.multiply(between) @ to_others.T
        squared_shares = sparse.diags_array(1 / sizes) @ explained
        is_large = (squared_shares > _LARGE_SHARE**2).astype(float)
        return slopes.multiply(to_levels.T @ is_large @ to_others).tocsr()

    def solve(self, sides: Sequence[Array]) -> list[Array]:
        """Return the inverse times some columns, of which each factor has (levels, width, any)."""
        right = np.vstack([sides[k].reshape(self._shapes[k].size, -1) for k in self._order])
        solved = (
            self._by_conjugate_gradients(right)
            if self._has_a_loose_factor
            else self._inverse.times(right)
        )
        ends = np.cumsum([self._shapes[k].size for k in self._order])
        by_factor = self._by_factor(np.split(solved, ends[:-1]))
        return [each.reshape(side.shape) for each, side in zip(by_factor, sides, strict=True)]

    def _by_conjugate_gradients(self, right: Array) -> Array:
        """Return the exact inverse times some columns, by conjugate gradients."""
        matrix = self._matrix(self._order, self._order) + self._prior(self._order)
        preconditioner = LinearOperator(
            matrix.shape, lambda column: self._inverse.times(column.reshape(-1, 1)), dtype=float
        )
        solutions = [
            cg(matrix, column, rtol=_RESIDUAL, maxiter=_MOST_ITERATIONS, M=preconditioner)[0]
            for column in right.T
        ]
        return np.column_stack(solutions)

    def diagonal(self) -> list[Array]:
        """Return each factor's blocks of the inverse, of shape (levels, width, width)."""
        return self._by_factor(self._inverse.diagonal())

    def conditional(self, k: int) -> Array:
        """Return factor k's blocks of precision, were the effects eliminated after it known."""
        return self._by_factor(self._inverse.conditional)[k]

    def _by_factor(self, in_order: Sequence[Array]) -> list[Array]:
        """Return an array for each factor by its place, from those in the order of elimination."""
        return [in_order[self._order.index(k)] for k in range(len(in_order))]


def _adding_by_level(shape: Shape) -> SparseArray:
    """Return the sparse matrix that adds up each level's effects, of shape (levels, size)."""
    return sparse.kron(sparse.eye_array(shape.levels), np.ones((1, shape.width)), "csr")


def _diagonal_blocks(matrix: SparseArray, width: int) -> Array:
    """Return a sparse matrix's diagonal blocks, of shape (levels, width, width)."""
    blocks = np.empty((matrix.shape[0] // width, width, width))
    for a, b in itertools.product(range(width), repeat=2):
        blocks[:, a, b] = matrix.diagonal(b - a)[min(a, b) :: width]
    return blocks
