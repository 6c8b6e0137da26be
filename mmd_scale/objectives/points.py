"""The loss for a model that gives P_theta as weighted points."""

from __future__ import annotations

import numpy as np

from mmd_scale.kernels import Kernel
from mmd_scale.models.base import PointModel
from mmd_scale.objectives.criterion import (
    Criterion,
    cuts,
    differenced,
    own_weights,
    total_weight,
)
from mmd_scale.types import Array


class PointCriterion(Criterion):
    model: PointModel

    def __init__(self, model: PointModel, kernel: Kernel) -> None:
        self.model, self.kernel = model, kernel
        count = int(model.counts(np.zeros((1, model.space.size)))[0])
        self.cost = 0.1 if not kernel.smooth and model.d == 1 else count * (1 + model.d / 16)
        if model.jumpy:
            self.roughness = 0.2
        elif not (kernel.smooth or model.still):  # a kink wherever a point crosses a row
            self.roughness = 0.05 if count > 1 else 0.5 * model.frame.n**-0.2

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if gradient and self.model.jumpy:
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
        fields = np.stack([self._own(y, p, gradient), self._data(y, x, weights, gradient)])
        terms = (fields[..., 0] * p).sum(axis=-1)[..., None]
        if gradient:
            slopes = self.model.pull(thetas, fields[..., 1:] * p[..., None], fields[..., 0])
            slopes[0] *= 2
            terms = np.concatenate([terms, slopes], axis=-1)
        terms[:, invalid] = np.nan
        return terms

    def _own(self, y: Array, p: Array, gradient: bool) -> Array:
        if not self.model.paired:
            return self.kernel.embedding(y, y, p, gradient)
        # Each half meets only the other, which leaves A without the bias of a point's own pair.
        halves = y.reshape(len(y), 2, -1, y.shape[2])
        others = halves[:, ::-1].reshape(2 * len(y), -1, y.shape[2])
        weights = 2 * p.reshape(len(y), 2, -1)[:, ::-1].reshape(2 * len(y), -1)
        field = self.kernel.embedding(halves.reshape(others.shape), others, weights, gradient)
        return field.reshape(*p.shape, -1)

    def _data(self, y: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if self.model.still and self.model.d == 1 and (weights is None or weights.ndim == 1):
            distinct, where = np.unique(y, return_inverse=True)
            field = self.kernel.embedding(distinct[None, :, None], x, weights, gradient)
            return field[0, where.reshape(y.shape[:2])]
        return self.kernel.embedding(y, x, weights, gradient)

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        def terms(at: Array) -> Array:
            y, p = self.model.points(at[None], theta[None])
            own = (self._own(y, p, False)[..., 0] * p).sum()
            cross = self.kernel.embedding(x[None], y[0], p[0], False)[0, :, 0]
            return np.stack([np.full(len(x), own), cross])

        return differenced(terms, theta, self.model.steps) if gradient else terms(theta)[..., None]
