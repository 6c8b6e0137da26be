"""The loss for a model that gives P_theta as weighted points."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.base import PointModel
from mmd_scale.objectives.criterion import (
    NO_THETA,
    Criterion,
    cuts,
    differenced,
    own_weights,
    total_weight,
)
from mmd_scale.types import Array


class PointCriterion(Criterion):
    model: PointModel

    def __init__(self, model: PointModel) -> None:
        self.model, self.kernel, self.roughness = model, model.units.kernel, model.roughness()
        count = int(model.counts(np.zeros((1, model.space.size)))[0])
        self.cost = 0.1 if not self.kernel.smooth and model.d == 1 else count * (1 + model.d / 16)

    def against(self, thetas: Array, other: PointModel) -> Array:
        y, weights = other.points(NO_THETA, NO_THETA)
        return self.sums(thetas, y[0], weights[0], False)[1, :, 0]

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if gradient and self.model.discontinuous:
            return differenced(
                lambda at: self.sums(at, x, weights, False)[..., 0], thetas, self.model.steps
            )
        width = 1 + thetas.shape[1] * gradient
        out, counts = np.empty((2, len(thetas), width)), self.model.counts(thetas)
        sizes = np.ceil(np.log2(counts))  # thetas with few points do not pay for those with many
        for size in np.unique(sizes):
            group = np.flatnonzero(sizes == size)
            for cut in cuts(len(group), 2**size * self.model.d * width):
                some = group[cut]
                out[:, some] = self._sums(thetas[some], x, own_weights(weights, some), gradient)
        out[0] *= total_weight(x, weights)
        return out

    def _sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        y, p = self.model.points(thetas, thetas)
        invalid = np.isnan(y).any(axis=(1, 2)) | np.isnan(p).any(axis=1)
        if invalid.any():
            y, p = np.nan_to_num(y), np.nan_to_num(p)
        fields = np.stack(
            [self.model.own_embedding(y, p, gradient), self._data(y, x, weights, gradient)]
        )
        terms = (fields[..., 0] * p).sum(axis=-1)[..., None]
        if gradient:
            slopes = self.model.pullback(thetas, fields[..., 1:] * p[..., None], fields[..., 0])
            slopes[0] *= 2
            terms = np.concatenate([terms, slopes], axis=-1)
        terms[:, invalid] = np.nan
        return terms

    def _data(self, y: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if self.model.fixed_points and self.model.d == 1 and (weights is None or weights.ndim == 1):
            distinct, where = np.unique(y, return_inverse=True)
            field = self.kernel.embedding(distinct[None, :, None], x, weights, gradient)
            return field[0, where.reshape(y.shape[:2])]
        return self.kernel.embedding(y, x, weights, gradient)

    def gram(self, thetas: Array) -> Array | None:
        if not self.model.fixed_points or self.model.numerics.random:
            return None
        (y, own), w = self.model.points(thetas, thetas), self.model.around(thetas)[1]
        slopes = (w[0] - w[1]) / (2 * self.model.steps[:, None, None])
        signed = np.nan_to_num(np.concatenate([own[None], slopes]))
        fields = np.array([self.kernel.embedding(y, y, each, False)[..., 0] for each in signed])
        return np.einsum("ibm,jbm->bij", signed, fields)

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        def terms(at: Array) -> Array:
            y, p = self.model.points(at[None], theta[None])
            own = (self.model.own_embedding(y, p, False)[..., 0] * p).sum()
            cross = self.kernel.embedding(x[None], y[0], p[0], False)[0, :, 0]
            return np.stack([np.full(len(x), own), cross])

        return differenced(terms, theta, self.model.steps) if gradient else terms(theta)[..., None]
