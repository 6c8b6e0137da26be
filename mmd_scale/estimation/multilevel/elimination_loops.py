"""Compiled loops over the rows of sparse matrices, whose few entries index a dense matrix.

A sparse matrix comes as its ``starts``, ``columns`` and ``values``, which are SciPy's ``indptr``,
``indices`` and ``data`` of a matrix that is compressed by row. Both products here are
symmetric, so each pair of entries in the rows of one block is visited only once.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import jit
from mmd_scale.types import Array

Compressed = tuple[Array, Array, Array]


@jit
def around_blocks(outside: Compressed, blocks: Array, size: int) -> Array:
    """Return the dense A' B A, for a sparse A of ``size`` columns and the symmetric blocks of B."""
    starts, columns, values = outside
    width = blocks.shape[1]
    half = np.zeros((size, size))
    for row in range(len(starts) - 1):
        level, term = divmod(row, width)
        for other_term in range(term + 1):
            other = level * width + other_term
            for i in range(starts[row], starts[row + 1]):
                target = half[columns[i]]
                factor = blocks[level, term, other_term] * values[i]
                end = starts[other + 1]
                if other == row:
                    target[columns[i]] += factor * values[i] / 2
                    end = i
                for j in range(starts[other], end):
                    target[columns[j]] += factor * values[j]
    return half + half.T


@jit
def diagonal_blocks(outside: Compressed, inside: Array, width: int) -> Array:
    """Return the blocks on the diagonal of A M A', for a sparse A and a dense symmetric M."""
    starts, columns, values = outside
    blocks = np.zeros(((len(starts) - 1) // width, width, width))
    for row in range(len(starts) - 1):
        level, term = divmod(row, width)
        for other_term in range(term + 1):
            other = level * width + other_term
            total = 0.0
            for i in range(starts[row], starts[row + 1]):
                source = inside[columns[i]]
                inner, end = 0.0, starts[other + 1]
                if other == row:
                    inner, end = source[columns[i]] * values[i] / 2, i
                for j in range(starts[other], end):
                    inner += source[columns[j]] * values[j]
                total += values[i] * inner
            blocks[level, term, other_term] += total
            blocks[level, other_term, term] += total
    return blocks
