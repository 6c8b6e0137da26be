"""Nyström features: the kernel's feature map, projected onto a few landmark points."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mmd_scale.kernels.kernel import Kernel
from mmd_scale.types import Array

# This limits the cost, since each landmark takes one value of the kernel for each row.
_MOST_LANDMARKS = 100
_CANDIDATES = 4096  # the most rows that they are chosen from, which limits the cost of choosing
# A row is not chosen once the landmarks leave this little of k(x, x) = 1 unexplained. A smaller
# limit would magnify errors in an embedding.
_LEAST_RESIDUAL = 1e-4


@dataclass(frozen=True)
class Landmarks:
    """A map to orthonormal features: ``whitening`` times the kernel at the landmark ``points``."""

    kernel: Kernel
    points: Array
    whitening: Array

    @classmethod
    def among(cls, kernel: Kernel, x: Array, rng: np.random.Generator) -> Landmarks:
        """Return landmarks chosen among the rows of ``x`` by a randomly pivoted Cholesky factor.

        Each pivot is drawn in proportion to how much of its row is still unexplained.
        """
        x = x[rng.permutation(len(x))[:_CANDIDATES]]
        factor = np.zeros((_MOST_LANDMARKS, len(x)))
        residual = np.ones(len(x))
        chosen: list[int] = []
        for k in range(_MOST_LANDMARKS):
            chances = np.where(residual > _LEAST_RESIDUAL, residual, 0.0)
            if not chances.any():
                break
            pivot = int(rng.choice(len(x), p=chances / chances.sum()))
            at_pivot = _kernel_matrix(kernel, x, x[[pivot]])[:, 0]
            explained = factor[:k, pivot] @ factor[:k]
            factor[k] = (at_pivot - explained) / np.sqrt(residual[pivot])
            residual = residual - factor[k] ** 2
            chosen.append(pivot)
        # This is the Cholesky factor of the kernel's matrix among the landmarks themselves.
        cholesky = np.tril(factor[: len(chosen), chosen].T)
        return cls(kernel, x[chosen], whitening=np.linalg.inv(cholesky))

    def of(self, x: Array) -> Array:
        """Return the features of each row, of shape (rows, landmarks)."""
        return _kernel_matrix(self.kernel, x, self.points) @ self.whitening.T

    def total(self, x: Array, weights: Array | None = None) -> Array:
        """Return the weighted sum of the rows' features, or one for each row of 2-D weights."""
        batch = len(weights) if weights is not None and weights.ndim > 1 else 1
        queries = np.broadcast_to(self.points, (batch, *self.points.shape))
        sums = self.kernel.embedding(queries, x, weights, gradient=False)[..., 0] @ self.whitening.T
        return sums if weights is not None and weights.ndim > 1 else sums[0]

    def mean(self, x: Array) -> Array:
        """Return the mean of the rows' features, of shape (landmarks,)."""
        return self.total(x) / len(x)


def _kernel_matrix(kernel: Kernel, x: Array, y: Array) -> Array:
    """Return the kernel between each row of x and each row of y, as (rows of x, rows of y)."""
    from scipy.spatial.distance import cdist

    return kernel(np.minimum(cdist(x, y, "sqeuclidean"), kernel.far))
