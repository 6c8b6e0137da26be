"""The loss for quadrature nodes on a line, of which those in the far tails are blurred."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.objectives.points import PointCriterion
from mmd_scale.types import Array


class BlurredCriterion(PointCriterion):
    """A node of width w meets a row, or another node, by k(distance / w) / w.

    It is for smooth kernels. Under one with a cusp, no node is blurred.
    """

    model: QuantileModel

    def _sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        y, invalid = self._nodes(thetas)
        p, widths = self.model.rule.weights, self.model.widths(y)
        if x.ndim == 3:
            field = self.kernel.field(
                y[..., None], x, weights, rates=widths**-2.0, gradient=gradient
            )
        else:
            by_theta = weights is not None and weights.ndim > 1
            owners = np.arange(y.size) // y.shape[1] if by_theta else None
            options: Any = {"rates": widths.ravel() ** -2.0, "owners": owners, "gradient": gradient}
            field = self.kernel.field(y.reshape(-1, 1), x, weights, **options).reshape(*y.shape, -1)
        terms = np.stack([self._between(y, y, widths), np.vecdot(field[..., 0] / widths, p)])
        terms = terms[..., None]
        if gradient:
            moved = self._around(thetas, y)
            changed = self.model.widths(moved)
            # Against the rows, the field's own slopes carry it to the moved nodes.
            carried = field[..., 0] + field[..., 1] * (changed**-2.0 - widths**-2.0)
            carried += field[..., 2] * (moved - y)
            both = np.stack([self._between(moved, moved, changed), np.vecdot(carried / changed, p)])
            slopes = (both[:, 0] - both[:, 1]).mT / (2 * self.model.steps)
            terms = np.concatenate([terms, slopes], axis=-1)
        terms[:, invalid] = np.nan
        return terms

    def _nodes(self, thetas: Array) -> tuple[Array, Array]:
        """Return the nodes, of shape (thetas, nodes), and which thetas are invalid."""
        y = self.model.points(thetas, thetas)[0][..., 0]
        invalid = np.isnan(y.sum(axis=1))
        return np.nan_to_num(y) if invalid.any() else y, invalid

    def _around(self, thetas: Array, y: Array) -> Array:
        """Return the nodes a step up and down, (2, p, thetas, nodes). An invalid step stays put."""
        moved = self.model.around(thetas)[0][..., 0]
        return np.where(np.isnan(moved).any(axis=-1, keepdims=True), y, moved)

    def _between(self, y: Array, others: Array, widths: Array) -> Array:
        """Return E k(Y, Y') for sets of nodes (..., thetas, nodes). The ``widths`` are y's."""
        y, others, widths = np.broadcast_arrays(y, others, widths)
        p, flat = self.model.rule.weights, (-1, y.shape[-1])
        weights = p if p.ndim == 1 else np.broadcast_to(p, y.shape).reshape(flat)
        queries, sources = (each.reshape(*flat, 1) for each in (y, others))
        field = self.kernel.field(queries, sources, weights, rates=widths.reshape(flat) ** -2.0)
        return np.vecdot(field.reshape(y.shape) / widths, p)

    def _gram(self, thetas: Array) -> Array | None:
        y = self._nodes(thetas)[0]
        sets = np.concatenate([y[None], self._around(thetas, y)[0]])
        products = self._between(sets[:, None], sets, self.model.widths(sets)[:, None]).T
        differences = np.diag(np.r_[1, 1 / self.model.steps])
        differences[1:, 0] = -1 / self.model.steps
        return differences @ (products + products.mT) @ differences.T / 2

    def _rows(self, thetas: Array, x: Array, gradient: bool) -> Array:
        """Each node is a Gaussian bump, or several under a kernel that is a mixture of them."""
        from mmd_scale.kernels.bump_loops import bump_sums

        y, invalid = self._nodes(thetas)
        moved = self._around(thetas, y) if gradient else np.empty((2, 0, *y.shape))
        steps = 2 * self.model.steps[: moved.shape[1], None, None]

        def with_slopes(here: Array, there: Array) -> Array:
            return np.concatenate([here[None], (there[0] - there[1]) / steps]).swapaxes(0, 1)

        widths, changed, p = self.model.widths(y), self.model.widths(moved), self.model.rule.weights
        centres, rates = with_slopes(y, moved), with_slopes(widths**-2.0, changed**-2.0)
        heights = with_slopes(p / widths, p / changed)
        cross = sum(
            bump_sums(x[..., 0], centres, rate * rates, share * heights)
            for rate, share in zip(*self.kernel.as_gaussians(), strict=True)
        )
        there = self._between(moved, moved, changed)[..., None] if gradient else moved[..., :1]
        own = with_slopes(self._between(y, y, widths)[:, None], there)
        terms = np.stack(np.broadcast_arrays(own, cross)).mT
        terms[:, invalid] = np.nan
        return terms
