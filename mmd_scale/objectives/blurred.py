"""The loss for quadrature nodes on a line, of which those in the far tails are blurred."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.objectives.criterion import cuts, differenced
from mmd_scale.objectives.points import PointCriterion
from mmd_scale.types import Array


class BlurredCriterion(PointCriterion):
    """A node of width w meets a row, or another node, by k(distance / w) / w."""

    model: QuantileModel

    def _sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        if not self.kernel.smooth:
            return super()._sums(thetas, x, weights, gradient)
        points, p = self.model.points(thetas, thetas)
        y, invalid = np.nan_to_num(points[..., 0]), np.isnan(points).any(axis=(1, 2))
        widths = self.model.widths(y)
        owners = None
        if weights is not None and weights.ndim > 1:
            owners = np.arange(y.size) // y.shape[1]
        options = {"rates": widths.ravel() ** -2.0, "owners": owners, "gradient": gradient}
        field = self.kernel.field(y.reshape(-1, 1), x, weights, **options).reshape(*y.shape, -1)  # type: ignore[arg-type]
        terms = np.stack([self._between(y, y, p[0]), (field[..., 0] / widths) @ p[0]])[..., None]
        if gradient:
            moved = self._around(thetas, y)
            changed = self.model.widths(moved)
            # Against the rows, the field's own slopes carry it to the moved nodes.
            carried = field[..., 0] + field[..., 1] * (changed**-2.0 - widths**-2.0)
            carried += field[..., 2] * (moved - y)
            both = np.stack([self._between(moved, moved, p[0]), (carried / changed) @ p[0]])
            slopes = (both[:, 0] - both[:, 1]).mT / (2 * self.model.steps)
            terms = np.concatenate([terms, slopes], axis=-1)
        terms[:, invalid] = np.nan
        return terms

    def _around(self, thetas: Array, y: Array) -> Array:
        """A step that leaves the family's valid shapes moves nothing."""
        moved = self.model.around(thetas)[0][..., 0]
        return np.where(np.isnan(moved).any(axis=-1, keepdims=True), y, moved)

    def _between(self, y: Array, others: Array, p: Array) -> Array:
        """E k(Y, Y') for sets of nodes along the last axis."""
        y, others = np.broadcast_arrays(y, others)
        widths, shape = self.model.widths(y).reshape(-1, len(p)), (-1, len(p), 1)
        field = self.kernel.field(y.reshape(shape), others.reshape(shape), p, rates=widths**-2.0)
        return ((field[..., 0] / widths) @ p).reshape(y.shape[:-1])

    def gram(self, thetas: Array) -> Array | None:
        if not self.kernel.smooth:
            return None
        points, p = self.model.points(thetas, thetas)
        y = np.nan_to_num(points[..., 0])
        sets = np.concatenate([y[None], self._around(thetas, y)[0]]).swapaxes(0, 1)
        products = self._between(sets[:, :, None], sets[:, None], p[0])
        differences = np.diag(np.r_[1, 1 / self.model.steps])
        differences[1:, 0] = -1 / self.model.steps
        return differences @ (products + products.mT) @ differences.T / 2

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        def terms(at: Array) -> Array:
            points, (p,) = self.model.points(at[None], theta[None])
            y = points[0, :, 0]
            far = (widths := self.model.widths(y)) > 1
            cross = self.kernel.embedding(x[None], y[~far, None], p[~far], False)[0, :, 0]
            for cut in cuts(len(x) if far.any() else 0, 4 * max(far.sum(), 1)):
                squares = np.minimum(np.abs(x[cut] - y[far]) / widths[far], 1e50) ** 2
                values = self.kernel(np.minimum(squares, self.kernel.far))
                cross[cut] += values @ (p / widths)[far]
            return np.stack([np.full(len(x), self._between(y, y, p)), cross])

        if not self.kernel.smooth:
            return super().rows(theta, x, gradient)
        return differenced(terms, theta, self.model.steps) if gradient else terms(theta)[..., None]
