"""The loss of a black box, whose mean features are a plane in theta."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.black_box import BlackBox
from mmd_scale.objectives.criterion import Criterion, total_weight
from mmd_scale.types import Array


class LinearisedCriterion(Criterion):
    model: BlackBox
    cost = 100.0

    def __init__(self, model: BlackBox) -> None:
        self.model, self.plane, self.landmarks = model, model.plane, model.landmarks

    def _law(self, thetas: Array, gradient: bool) -> tuple[Array, Array]:
        """A, (batch, 1 + p); and the mean features, (batch, 1 + p, feature)."""
        plane, width = self.plane, 1 + thetas.shape[1] * gradient
        means, noise = plane.mean + thetas @ plane.slopes.T, thetas @ plane.excess
        a = np.vecdot(means, means) - np.vecdot(noise, thetas)
        slopes = np.broadcast_to(plane.slopes.T, (len(thetas), *plane.slopes.T.shape))
        both = np.concatenate([means[:, None], slopes[:, : width - 1]], axis=1)
        return np.column_stack([a, 2 * (means @ plane.slopes - noise)])[:, :width], both

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        (a, features), seen = self._law(thetas, gradient), self.landmarks.total(x, weights)
        return np.stack([a * total_weight(x, weights), np.vecdot(features, seen[..., None, :])])

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        a, features = self._law(theta[None], gradient)
        g = self.landmarks.of(x) @ features[0].T
        return np.stack([np.broadcast_to(a, g.shape), g])

    def own_spread(self, theta: Array, mass: float, kept: float) -> tuple[Array, Array] | None:
        if not self.model.dependent:
            return None
        plane, (mean, *slopes) = self.plane, self._law(theta[None], True)[1][0]
        pulls = 2 * np.vstack([mass * np.array(slopes), -mean])
        replaced = kept * (1 - kept) * plane.moments
        together = self.model.length * np.atleast_2d(np.cov(plane.calls.T))
        apart = plane.moments - np.outer(plane.mean, plane.mean)
        own, plain = (pulls @ (kept**2 * each + replaced) @ pulls.T for each in (together, apart))
        return own, plain
