"""The Laplace kernel, which has a cusp at 0. In one column its sums are quicker by sorting."""

from __future__ import annotations

import math

import numpy as np

from mmd_scale.kernels.kernel import Kernel, contiguous
from mmd_scale.types import Array

# The kernel is the mean of exp(-s u^2) over rates s with a Lévy distribution. These are the nodes
# and weights of the trapezoid rule in log s, whose step and ends give an error of 1e-8.
_STEP = 0.45
_RATES = np.exp(np.arange(-4.5, 36, _STEP))
_SHARES = _STEP * np.exp(-0.25 / _RATES) / np.sqrt(4 * np.pi * _RATES)
_SORTING_PAYS = 64  # with fewer queries or sources than this, all pairs are summed directly


class Laplace(Kernel):
    """The Laplace kernel, k(u) = exp(-u), at a distance of u bandwidths."""

    name = "laplace"
    sixteenth_derivative = math.inf
    panel_ends = (2, 6, 18)
    far = 4e4  # a squared distance, at which the kernel is exp(-200)
    loop = 1

    def __call__(self, squared: Array) -> Array:
        return np.exp(-np.sqrt(squared))

    def as_gaussians(self) -> tuple[Array, Array]:
        """Return rates s and weights w with k(u) = sum of w exp(-s u^2), to within 1e-8."""
        return _RATES, _SHARES

    def embedding(
        self, queries: Array, sources: Array, weights: Array | None, gradient: bool
    ) -> Array:
        """Return the sums of ``Kernel.embedding``, by sorting for many points of one column."""
        shape = queries.shape
        if shape[2] > 1 or min(sources.shape[-2], queries.size) < _SORTING_PAYS:
            return super().embedding(queries, sources, weights, gradient)

        from mmd_scale.kernels.line_loops import laplace_line

        shared = sources.ndim == 2 and (weights is None or weights.ndim == 1)
        flat_queries = queries.reshape(1 if shared else shape[0], -1)
        x = np.atleast_2d(sources[..., 0])
        weights = np.ones(x.shape) if weights is None else np.atleast_2d(weights)
        order = np.argsort(x, axis=1)
        batched_shape = len(flat_queries), x.shape[1]
        sorted_x = np.broadcast_to(np.take_along_axis(x, order, 1), batched_shape)
        sorted_weights = np.broadcast_to(np.take_along_axis(weights, order, 1), batched_shape)
        out = np.empty((*flat_queries.shape, 2))
        laplace_line(
            contiguous(flat_queries), contiguous(sorted_x), contiguous(sorted_weights), out
        )
        return out.reshape(*shape[:2], 2)[..., : 2 if gradient else 1]
