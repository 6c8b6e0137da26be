"""A finite feature map: the kernel's own, projected onto some landmarks, as Nyström did."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mmd_scale.kernels.kernel import Kernel
from mmd_scale.types import Array

_COUNT, _CANDIDATES = 100, 4096
# A point adds nothing once so little of it is left. Less would magnify errors in an embedding.
_EXPLAINED = 1e-4


@dataclass(frozen=True)
class Landmarks:
    """Features are ``whitening`` times the kernel at the ``points``, and are orthonormal."""

    kernel: Kernel
    points: Array
    whitening: Array

    @classmethod
    def among(cls, kernel: Kernel, x: Array, rng: np.random.Generator) -> Landmarks:
        """By a Cholesky factor whose pivots are drawn in proportion to what is left of each."""
        x = x[rng.permutation(len(x))[:_CANDIDATES]]
        factor, left, chosen = np.zeros((_COUNT, len(x))), np.ones(len(x)), list[int]()
        while len(chosen) < _COUNT and (chances := left * (left > _EXPLAINED)).any():
            k, pivot = len(chosen), int(rng.choice(len(x), p=chances / chances.sum()))
            column = _between(kernel, x, x[[pivot]])[:, 0] - factor[:k, pivot] @ factor[:k]
            factor[k] = column / np.sqrt(left[pivot])
            left = left - factor[k] ** 2
            chosen.append(pivot)
        return cls(kernel, x[chosen], np.linalg.inv(np.tril(factor[: len(chosen), chosen].T)))

    def of(self, x: Array) -> Array:
        """The features of each row."""
        return _between(self.kernel, x, self.points) @ self.whitening.T

    def total(self, x: Array, weights: Array | None = None) -> Array:
        """Their weighted sum; one for each row of the weights, if those have several."""
        batch = len(weights) if weights is not None and weights.ndim > 1 else 1
        queries = np.broadcast_to(self.points, (batch, *self.points.shape))
        sums = self.kernel.embedding(queries, x, weights, False)[..., 0] @ self.whitening.T
        return sums if weights is not None and weights.ndim > 1 else sums[0]

    def mean(self, x: Array) -> Array:
        return self.total(x) / len(x)


def _between(kernel: Kernel, x: Array, y: Array) -> Array:
    from scipy.spatial.distance import cdist

    return kernel(np.minimum(cdist(x, y, "sqeuclidean"), kernel.far))
