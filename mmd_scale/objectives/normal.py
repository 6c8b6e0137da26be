"""The loss of one normal column: a regression's terms, with one mean for all of a group's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.arrays import outer
from mmd_scale.data.rows import Block
from mmd_scale.kernels.smoothing import normal_terms
from mmd_scale.objectives.criterion import Moments
from mmd_scale.objectives.gaussian import GaussianCriterion
from mmd_scale.types import Array


class NormalCriterion(GaussianCriterion):
    """Rows that many thetas share are summed by the pair loops, as for any number of columns."""

    closed = True

    def _parts(self, thetas: Array, x: Array, order: int) -> tuple[list[Any], list[Any]]:
        """Return a and g, each as a list of its value and its derivatives up to ``order``."""
        values = self.model.space.decode(thetas)
        gaps = x[..., 0] - values["loc"][:, None]
        variance = values["scale"][:, None] ** 2
        return normal_terms(self.model.units.kernel, gaps, variance, order)

    def _chain(self, count: int) -> tuple[list[int], Array]:
        """Return which of the mean and the log deviation are free, and their slopes in theta."""
        free = [k for k, p in enumerate(self.model.space.parameters) if p.held is None]
        slopes = np.ones((count, 2))
        slopes[:, 0] = self.model.space.parameters[0].spread
        return free, slopes[:, free]

    def _by_row(self, parts: tuple[list[Any], list[Any]]) -> Array:
        """Return the terms and their slopes in theta, of shape (2, groups, 1 + p, rows)."""
        count, n = parts[1][0].shape
        free, slopes = self._chain(count) if len(parts[1]) > 1 else ([], np.empty((count, 0)))
        out = np.empty((2, count, 1 + len(free), n))
        for term, part in zip(out, parts, strict=True):
            term[:, 0] = part[0]
            for place, k in enumerate(free):
                np.multiply(part[1 + k], slopes[:, place, None], out=term[:, 1 + place])
        return out

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if x.ndim == 2:
            return super().sums(thetas, x, weights, gradient)
        weights = np.ones(x.shape[1]) if weights is None else weights
        a, g = self._parts(thetas, x, gradient)
        total = weights.sum(axis=-1, keepdims=True)
        sums = [each * total for each in a], [np.vecdot(each, weights)[:, None] for each in g]
        return self._by_row(sums)[..., 0]

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        return self.rows_by_group(theta[None], x[None], gradient)[:, 0]

    def rows_by_group(self, thetas: Array, x: Array, gradient: bool) -> Array:
        return self._by_row(self._parts(thetas, x, gradient)).mT

    def moments_by_group(self, thetas: Array, block: Block, masses: Array) -> Moments:
        parts = self._parts(thetas, block.x, 2)
        weights, mass = block.weights, masses[:, None]
        row_terms = self._by_row(parts)
        a, g = row_terms
        free, slopes = self._chain(len(thetas))
        by_mass = 2 * (g[:, :1] - mass[..., None] * a[:, :1])
        scores = np.hstack([mass[..., None] * (mass[..., None] * a[:, 1:] - 2 * g[:, 1:]), by_mass])
        bends = (mass * (mass * parts[0][k] - 2 * parts[1][k]) for k in (3, 4, 5))
        entries = np.stack([np.vecdot(bend, weights) for bend in bends], axis=1)
        hessian = entries[:, [[0, 1], [1, 2]]]
        return Moments(
            np.vecdot(row_terms, weights[..., None, :]).swapaxes(0, 1),
            (scores * weights[..., None, :]) @ scores.mT,
            hessian[:, free][..., free] * outer(slopes, slopes),
        )
