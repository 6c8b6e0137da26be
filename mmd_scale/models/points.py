"""The base of the laws that give their loss as weighted points, which stand for draws."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from mmd_scale import differences
from mmd_scale.data.rows import Block
from mmd_scale.models.base import Law
from mmd_scale.models.units import FAR
from mmd_scale.types import Array

#: From gradients in a law's points (terms, batch, m, d) and in their weights to those in theta.
Pullback = Callable[[Array, Array], Array]
_LEAST_WEIGHT = 1e-14  # under which a weight is rounding, beside a total of 1
# Widths in theta over which a rough loss is differenced. They are rules of thumb: wide enough to
# span many jumps or kinks, and narrow beside the step of 1 that moves a law by its spread.
_ACROSS_JUMPS, _ACROSS_KINKS = 0.2, 0.05


class PointModel(Law):
    """A model that gives P_theta as weighted points."""

    #: The points do not move with theta, so that many thetas share them.
    fixed_points = False
    #: The points jump with theta, so that only the loss itself can be differenced.
    discontinuous = False
    #: The step of central differences in theta.
    step = differences.STEP

    @abstractmethod
    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        """Return standardised points (batch, m, d) and their weights (batch, m).

        An invalid theta gives NaN. Thetas with the same anchor get corresponding points, so that
        they can be differenced.
        """

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        y, weights = self.points(theta, theta)
        # The mass that the points leave out lies far away.
        rest = np.maximum(1 - weights.sum(axis=1, keepdims=True), 0)
        y, weights = np.hstack([y, np.full_like(y[:, :1], FAR)]), np.hstack([weights, rest])
        weights = np.where(weights > _LEAST_WEIGHT, weights, 0.0)
        used = weights.any(axis=0)
        return Block(y[:, used], weights[:, used])

    def self_embedding(self, y: Array, weights: Array, gradient: bool) -> Array:
        """Return E k(y, Y) at each of the points, and its gradient in y if asked for."""
        return self.units.kernel.embedding(y, y, weights, gradient)

    def roughness(self) -> float:
        """Return the width in theta over which the loss's kinks and jumps average out, or 0."""
        if self.discontinuous:
            return _ACROSS_JUMPS
        if self.units.kernel.smooth or self.fixed_points:
            return 0.0
        # A kink wherever a point crosses a row. The curvature of a single point's loss is the
        # rows' density there, so its width shrinks as a density estimate's does.
        is_one_point = self.counts(np.zeros((1, self.space.size)))[0] == 1
        return 0.5 * self.units.n**-0.2 if is_one_point else _ACROSS_KINKS

    def counts(self, thetas: Array) -> Array:
        """Return how many points each theta gets."""
        return np.full(len(thetas), self.points(thetas[:1], thetas[:1])[1].shape[1])

    @property
    def steps(self) -> Array:
        """The step of central differences in each coordinate of theta."""
        return np.where(self.space.integer, 1.0, self.step)

    def around(self, thetas: Array) -> tuple[Array, Array]:
        """Return points and weights at each theta, and a step each way in each of p coordinates.

        The points have the shape (1 + 2p, batch, m, d), and the weights (1 + 2p, batch, m).
        """
        stencil = differences.stencil(thetas, self.steps)
        size, count, p = stencil.shape
        model = self.take(np.arange(size * count) % count)
        y, weights = model.points(stencil.reshape(-1, p), np.tile(thetas, (size, 1)))
        return y.reshape(size, count, -1, self.d), weights.reshape(size, count, -1)

    def points_and_pullback(self, thetas: Array) -> tuple[Array, Array, Pullback]:
        """Return the ``points`` and their weights, and the chain rule through them."""
        y, weights = (differences.with_slopes(each, self.steps) for each in self.around(thetas))

        def pullback(by_point: Array, by_weight: Array) -> Array:
            through_points = np.einsum("pbmd,tbmd->tbp", y[1:], by_point)
            through_weights = np.einsum("pbm,tbm->tbp", weights[1:], by_weight)
            return np.nan_to_num(through_points + through_weights)

        return y[0], weights[0], pullback
