"""Solves with the sparse precision matrix of many levels' effects, and its inverse's diagonal.

No two levels of a factor share a row, so the factor's own part of the matrix is made of small
blocks, and it can be eliminated at a cost that follows its levels. The largest factor goes first,
then any that it is nested in, and the rest is small and dense. That is exact.

A second large factor that is crossed with the first would fill the matrix. Its levels are then
taken as coupled with the first factor's alone. Conjugate gradients make the solves exact again,
and the diagonal is off by about one over the product of the two factors' rows to a level.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from mmd_scale.arrays import inverse_blocks
from mmd_scale.types import Array

#: So many unknowns are inverted as a dense matrix, in a third of a second.
MOST_DENSE = 2_000
_RESIDUAL = 1e-9  # where conjugate gradients stop, relative to the right side


class Shape(NamedTuple):
    """A factor's number of ``levels``, and the ``width`` of each level's block."""

    levels: int
    width: int

    @property
    def size(self) -> int:
        return self.levels * self.width


def block_diagonal(blocks: Array) -> Any:
    """Return the sparse matrix that has some square blocks on its diagonal."""
    places = np.arange(len(blocks) + 1)
    size = len(blocks) * blocks.shape[1]
    return sparse.bsr_array((blocks, places[:-1], places), (size, size)).tocsr()


class OneFactor:
    """The inverse of one factor's matrix, which is made of its levels' blocks alone."""

    def __init__(self, blocks: Array) -> None:
        self.conditional = {0: blocks}
        self.places = [slice(None)]
        self._inverses = inverse_blocks(blocks)

    def solve(self, right: Array) -> Array:
        """Return the inverse times some columns."""
        by_level = right.reshape(*self._inverses.shape[:2], -1)
        return np.einsum("jab,jbc->jac", self._inverses, by_level).reshape(right.shape)

    def diagonal(self) -> list[Array]:
        """Return a list of the inverse's blocks, of shape (levels, width, width)."""
        return [self._inverses]


class Elimination:
    """The inverse as a sum over stages, each of which is a map T and a matrix C, in T C T'.

    ``matrix`` is symmetric and positive definite, and has the factors' effects level by level.
    """

    def __init__(self, matrix: Any, shapes: Sequence[Shape]) -> None:
        self.matrix, self.shapes = matrix, shapes
        ends = np.cumsum([0, *(shape.size for shape in shapes)])
        self.places = list(map(slice, ends, ends[1:]))
        chain, dense, self.loose = self._plan()
        self.stages: list[tuple[Any, Any]] = []
        #: Each factor's blocks of precision, were the effects that are eliminated later known.
        self.conditional: dict[int, Array] = {}
        factor_order = [*chain, *dense, *self.loose]
        order = np.concatenate([np.arange(ends[k], ends[k + 1]) for k in factor_order])
        carry = sparse.eye_array(len(order), format="csr")[:, order]
        rest = matrix if factor_order == sorted(factor_order) else matrix[order][:, order]
        for k in chain:
            carry, rest = self._eliminate(carry, rest, k, self.loose * (k == chain[0]))
        if dense:
            self._add_dense(carry, rest.toarray() if sparse.issparse(rest) else rest, dense)

    def _add_dense(self, carry: Any, rest: Array, factors: list[int]) -> None:
        """Add the stage that inverts the remaining factors together, as one dense matrix."""
        self.stages.append((carry, np.linalg.inv(rest)))
        for k in factors:
            n, width = self.shapes[k].size, self.shapes[k].width
            places = np.arange(n).reshape(-1, width)
            self.conditional[k] = rest[places[:, :, None], places[:, None]]
            if n < len(rest):
                rest = rest[n:, n:] - rest[n:, :n] @ np.linalg.solve(rest[:n, :n], rest[:n, n:])

    def _plan(self) -> tuple[list[int], list[int], list[int]]:
        """Return the factors that are eliminated in turn, the dense ones, and the loose ones."""
        first, *remaining = sorted(range(len(self.shapes)), key=lambda k: -self.shapes[k].levels)
        chain, loose = [first], list[int]()
        while sum(self.shapes[k].size for k in remaining) > MOST_DENSE:
            k = remaining.pop(0)
            touched = np.diff(self.matrix[self.places[chain[-1]], self.places[k]].indptr)
            (chain if touched.max() <= self.shapes[k].width else loose).append(k)
        return chain, remaining, loose

    def _eliminate(self, carry: Any, rest: Any, first: int, loose: list[int]) -> tuple[Any, Any]:
        """Add the stage of the first factor that is left, and those of any loose ones."""
        n = self.shapes[first].size
        self.conditional[first] = _diagonal_blocks(rest[:n, :n], self.shapes[first].width)
        inverse = block_diagonal(inverse_blocks(self.conditional[first]))
        self.stages.append((carry[:, :n], inverse))
        coupling, rest = rest[:n, n:], rest[n:, n:]
        pulled = inverse @ coupling
        carry = carry[:, n:] - carry[:, :n] @ pulled
        kept = rest.shape[0]
        for k in loose[::-1]:
            columns = slice(kept - self.shapes[k].size, kept)
            kept = columns.start
            width = self.shapes[k].width
            blocks = _diagonal_blocks(rest[columns, columns], width)
            blocks -= _row_products(
                coupling[:, columns].T.tocsr(), pulled[:, columns].T.tocsr(), width
            )
            self.conditional[k] = blocks
            self.stages.append((carry[:, columns], block_diagonal(inverse_blocks(blocks))))
        if not kept:
            return carry, rest
        if loose:
            carry, rest = carry[:, :kept], rest[:kept, :kept]
            coupling, pulled = coupling[:, :kept], pulled[:, :kept]
        if kept > MOST_DENSE:
            return carry, (rest - coupling.T @ pulled).tocsr()

        from mmd_scale.estimation.multilevel.elimination_loops import subtract_product

        rest = rest.toarray()
        subtract_product(rest, _compressed(coupling), _compressed(pulled))
        return carry, rest

    def _staged(self, right: Array) -> Array:
        """Return the stages' sum times ``right``: the exact solve, unless a factor is loose."""
        return sum(carry @ (inverse @ (carry.T @ right)) for carry, inverse in self.stages)  # type: ignore[no-any-return,return-value]

    def solve(self, right: Array) -> Array:
        """Return the inverse times some columns."""
        if not self.loose:
            return self._staged(right)
        preconditioner = LinearOperator(self.matrix.shape, self._staged, dtype=float)
        solutions = [
            cg(self.matrix, each, rtol=_RESIDUAL, maxiter=500, M=preconditioner)[0]
            for each in right.T
        ]
        return np.column_stack(solutions)

    def diagonal(self) -> list[Array]:
        """Return each factor's blocks of the inverse, of shape (levels, width, width)."""
        from mmd_scale.estimation.multilevel.elimination_loops import diagonal_blocks

        by_factor = []
        for (levels, width), place in zip(self.shapes, self.places, strict=True):
            blocks = np.zeros((levels, width, width))
            by_factor.append(blocks)
            for carry, inverse in self.stages:
                factor_carry = carry[place]
                if not sparse.issparse(inverse):
                    blocks += diagonal_blocks(_compressed(factor_carry), inverse, width)
                elif factor_carry.nnz:
                    blocks += _row_products(factor_carry @ inverse, factor_carry, width)
        return by_factor


def _compressed(matrix: Any) -> tuple[Array, Array, Array]:
    """Return the arrays of a sparse matrix by row, in the types that the loops are compiled for."""
    matrix = matrix.tocsr()
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32), matrix.data


def _diagonal_blocks(matrix: Any, width: int) -> Array:
    """Return a sparse matrix's diagonal blocks, of shape (levels, width, width)."""
    blocks = np.empty((matrix.shape[0] // width, width, width))
    for a, b in itertools.product(range(width), repeat=2):
        blocks[:, a, b] = matrix.diagonal(b - a)[min(a, b) :: width]
    return blocks


def _row_products(left: Any, right: Any, width: int) -> Array:
    """Return the diagonal blocks of one sparse matrix times another's transpose."""
    if width == 1:
        return left.multiply(right).sum(axis=1)[:, None, None]
    firsts, seconds = ([each[k::width] for k in range(width)] for each in (left, right))
    products = [[first.multiply(second).sum(axis=1) for second in seconds] for first in firsts]
    return np.moveaxis(np.array(products), 2, 0)
