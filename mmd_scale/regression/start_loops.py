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
    out, least = np.empty((len(sums), p, fits)), np.empty(fits)
    for s in range(len(sums)):
        a, beta = sums[s], out[s]
        for j in range(p):
            first = j * (j + 1) // 2
            pivot = a[first + j]
            for f in range(fits):
                least[f] = ridge * (pivot[f] + 1)
            for i in range(j, p + 1):
                entry = a[i * (i + 1) // 2 + j]
                for k in range(j):
                    left, right = a[i * (i + 1) // 2 + k], a[first + k]
                    for f in range(fits):
                        entry[f] -= left[f] * right[f]
                if i == j:  # the diagonal keeps its reciprocal
                    for f in range(fits):
                        entry[f] = 1 / np.sqrt(max(entry[f], 0.0) + least[f])
                else:
                    for f in range(fits):
                        entry[f] *= pivot[f]
        for j in range(p - 1, -1, -1):
            entry_j, pivot = a[p * (p + 1) // 2 + j], a[j * (j + 1) // 2 + j]
            for i in range(j + 1, p):
                entry, known = a[i * (i + 1) // 2 + j], beta[i]
                for f in range(fits):
                    entry_j[f] -= entry[f] * known[f]
            for f in range(fits):
                beta[j, f] = entry_j[f] * pivot[f]
    return out
