"""Compiled loops over the rows of sparse matrices, whose few entries index a dense matrix.

A sparse matrix comes as its ``starts``, ``columns`` and ``values``, which are SciPy's ``indptr``,
``indices`` and ``data`` of a matrix that is compressed by row.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import jit
from mmd_scale.types import Array

Compressed = tuple[Array, Array, Array]


@jit
def subtract_product(dense: Array, left: Compressed, right: Compressed) -> None:
    """Subtract the transpose of ``left`` times ``right`` from a dense matrix, in place."""
    left_starts, left_columns, left_values = left
    right_starts, right_columns, right_values = right
    for row in range(len(left_starts) - 1):
        for i in range(left_starts[row], left_starts[row + 1]):
            target = dense[left_columns[i]]
            factor = left_values[i]
            for j in range(right_starts[row], right_starts[row + 1]):
                target[right_columns[j]] -= factor * right_values[j]


@jit
def diagonal_blocks(outside: Compressed, inside: Array, width: int) -> Array:
    """Return the blocks on the diagonal of A M A', for a sparse A and a dense M."""
    starts, columns, values = outside
    blocks = np.zeros(((len(starts) - 1) // width, width, width))
    for row in range(len(starts) - 1):
        level = row // width
        for term in range(width):
            other = level * width + term
            total = 0.0
            for i in range(starts[row], starts[row + 1]):
                source = inside[columns[i]]
                inner = 0.0
                for j in range(starts[other], starts[other + 1]):
                    inner += source[columns[j]] * values[j]
                total += values[i] * inner
            blocks[level, row % width, term] = total
    return blocks
