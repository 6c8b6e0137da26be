"""The loss of one round normal law, whose Hessian has a closed form too.

A round law has one standard deviation for all columns, whose logarithm is phi. The terms a and g
are those of ``criterion.py``.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import outer, times_vector
from mmd_scale.data.rows import Block
from mmd_scale.kernels.smoothing import Radial, radial
from mmd_scale.models.gaussian import GaussianModel
from mmd_scale.objectives.criterion import Moments
from mmd_scale.objectives.gaussian import GaussianCriterion
from mmd_scale.types import Array

# A tile of this many numbers takes 1 MB. That fits in a core's cache, and dwarfs the cost of the
# calls for it.
_NUMBERS_IN_A_TILE = 2**17


class NormalCriterion(GaussianCriterion):
    """The terms of the loss for one round normal law, with their Hessian in closed form.

    Rows that many thetas share are summed by the pair loops, as for a mixture. Derivatives are
    taken in the mean, unless it is fixed, and in phi. That in phi is dropped later if phi is fixed.
    """

    closed = True

    def __init__(self, model: GaussianModel) -> None:
        super().__init__(model)
        self.tile = max(_NUMBERS_IN_A_TILE // model.d, 1)

    def _smoothed(self, thetas: Array, x: Array, order: int) -> tuple[Radial, Radial, Array]:
        """Return a and g with their derivatives up to an ``order``, and the rows less the mean.

        The last has the shape (groups, columns, rows), with no columns if the mean is fixed.
        """
        space, kernel, d = self.model.space, self.model.units.kernel, self.model.d
        values = space.decode(thetas)
        gaps = np.subtract(x.mT, values["loc"].reshape(-1, d, 1), order="C")
        squares = np.einsum("gdn,gdn->gn", gaps, gaps)
        variance = values["scale"][:, None] ** 2
        between_draws = radial(kernel, np.zeros_like(variance), 2 * variance, d, order)
        with_rows = radial(kernel, squares, variance, d, order)
        return between_draws, with_rows, gaps[:, : space.parameters[0].size]

    def _slopes(self, count: int) -> Array:
        """Return the slopes of the mean and the log deviation in theta, of shape (groups, p)."""
        loc = self.model.space.parameters[0]
        slopes = np.ones((count, self.model.space.size))
        if loc.size:
            slopes[:, : loc.size] = np.reshape(loc.spread, (-1, loc.size))
        return slopes

    def _in_theta(self, values: list[Array], by_mean: Array, by_phi: list[Array]) -> Array:
        """Return a and g with their slopes in theta, of shape (2, groups, 1 + p, rows).

        The lists have a's part and then g's. Only g depends on the mean.
        """
        count, d, n = by_mean.shape
        terms = np.zeros((2, count, d + 2, n))
        terms[1, :, 1:-1] = by_mean
        for term, value, slope in zip(terms, values, by_phi, strict=True):
            term[:, 0], term[:, -1] = value, slope
        terms = terms[:, :, : 1 + self.model.space.size]
        terms[:, :, 1:] *= self._slopes(count)[..., None]
        return terms

    def _summed(self, a: Radial, g: Radial, gaps: Array, weights: Array, gradient: bool) -> Array:
        """Return the terms' weighted sums over the rows, of shape (2, groups, 1 + p)."""
        total = weights.sum(axis=-1, keepdims=True)
        values = [a.value * total, np.vecdot(g.value, weights)[:, None]]
        if not gradient:
            return np.array(values)
        by_mean = gaps @ (g.pull * weights)[..., None]
        by_phi = [a.by_phi * total, np.vecdot(g.by_phi, weights)[:, None]]
        return self._in_theta(values, by_mean, by_phi)[..., 0]

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if x.ndim == 2:
            return super().sums(thetas, x, weights, gradient)
        weights = np.ones(x.shape[1]) if weights is None else weights
        return self._summed(*self._smoothed(thetas, x, gradient), weights, gradient)

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        return self.rows_by_group(theta[None], x[None], gradient)[:, 0]

    def rows_by_group(self, thetas: Array, x: Array, gradient: bool) -> Array:
        a, g, gaps = self._smoothed(thetas, x, gradient)
        if not gradient:
            return np.stack(np.broadcast_arrays(a.value, g.value))[..., None]
        return self._in_theta([a.value, g.value], gaps * g.pull[:, None], [a.by_phi, g.by_phi]).mT

    def moments_by_group(self, thetas: Array, block: Block, masses: Array) -> Moments:
        x, weights, mass = block.x, block.weights, masses[:, None]
        a, g, gaps = self._smoothed(thetas, x, 2)
        count, d, n = gaps.shape
        p, slopes = self.model.space.size, self._slopes(count)

        scores = np.empty((count, d + 2, n))
        np.multiply(gaps, (-2 * mass * g.pull)[:, None], out=scores[:, :d])
        scores[:, d] = mass * (mass * a.by_phi - 2 * g.by_phi)
        scores[:, d + 1] = 2 * (g.value - mass * a.value)  # in the contamination
        products = (scores * weights[..., None, :]) @ scores.mT

        by_g = -2 * mass * weights  # the derivative of the loss in each row's g
        hessian = np.empty((count, d + 1, d + 1))
        hessian[:, :d, :d] = (gaps * (by_g * g.curvature)[:, None]) @ gaps.mT
        hessian[:, :d, :d] -= np.vecdot(by_g, g.pull)[:, None, None] * np.eye(d)
        hessian[:, d, :d] = hessian[:, :d, d] = times_vector(gaps, by_g * g.pull_by_phi)
        hessian[:, d, d] = np.vecdot(mass * (mass * a.by_phi_twice - 2 * g.by_phi_twice), weights)

        scored = [*range(p), d + 1]  # the free coordinates, and the contamination
        score_slopes = np.c_[slopes, np.ones(count)]
        return Moments(
            self._summed(a, g, gaps, weights, gradient=True).swapaxes(0, 1),
            products[:, scored][..., scored] * outer(score_slopes, score_slopes),
            hessian[:, :p, :p] * outer(slopes, slopes),
        )
