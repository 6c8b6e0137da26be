"""Many small systems of normal equations, solved side by side in the lanes of a vector."""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels.simd import jit
from mmd_scale.types import Array


@jit
def solve_packed(sums: Array, p: int, ridge: float) -> Array:
    """Return least-squares coefficients, of shape (sets, p, fits), by Cholesky's method.

    ``sums`` has the shape (sets, entries, fits), and is overwritten. Its entries are the lower
    triangle, row by row, of the cross products of p columns and then the response.
    """
    fits = sums.shape[2]
    out, ridges = np.empty((len(sums), p, fits)), np.empty(fits)
    for s in range(len(sums)):
        triangle, beta = sums[s], out[s]
        for j in range(p):
            row_start = j * (j + 1) // 2
            pivot = triangle[row_start + j]
            for f in range(fits):
                ridges[f] = ridge * (pivot[f] + 1)
            for i in range(j, p + 1):
                entry = triangle[i * (i + 1) // 2 + j]
                for k in range(j):
                    left, right = triangle[i * (i + 1) // 2 + k], triangle[row_start + k]
                    for f in range(fits):
                        entry[f] -= left[f] * right[f]
                if i == j:  # the diagonal keeps its reciprocal
                    for f in range(fits):
                        entry[f] = 1 / np.sqrt(max(entry[f], 0.0) + ridges[f])
                else:
                    for f in range(fits):
                        entry[f] *= pivot[f]
        for j in range(p - 1, -1, -1):
            right_side, pivot = triangle[p * (p + 1) // 2 + j], triangle[j * (j + 1) // 2 + j]
            for i in range(j + 1, p):
                entry, solved = triangle[i * (i + 1) // 2 + j], beta[i]
                for f in range(fits):
                    right_side[f] -= entry[f] * solved[f]
            for f in range(fits):
                beta[j, f] = right_side[f] * pivot[f]
    return out
