"""The per-row criterion of a regression: the kernel is on the response alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import Criterion, cuts, own_weights
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

_TILE = 4096  # rows, whose terms then stay in the cache
_MANY_ROWS, _MANY_THETAS = 3000, 64
_NEAR = 1.0  # in theta. Those further off would each need tiles of their own.


class RegressionCriterion(Criterion):
    model: Regression

    def __init__(self, model: Regression) -> None:
        self.model = model
        self.cost = max(model.family.cost, 5.0 * len(model.frame.kernel.as_gaussians()[0]))

    def _tabulated(self, thetas: Array) -> Array:
        """For which thetas a table pays. That must not depend on how the rows are chunked."""
        anchor, many = (
            self.model.anchor,
            self.model.frame.n > _MANY_ROWS or len(thetas) > _MANY_THETAS,
        )
        if anchor is None or not many:
            return np.zeros(len(thetas), bool)
        return np.abs(thetas - anchor).max(axis=1) < _NEAR

    def _terms(self, whole: Array, x: Array, order: int, tabulated: bool) -> Any:
        t = whole[:, 1:-1] @ x[:, 1:].T
        t += whole[:, :1]
        scales = self.model.scales._replace(tabulated=tabulated)
        return self.model.family.terms(scales, x[:, 0], t, whole[:, -1:], order)

    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        out, near = (
            np.empty((2, len(thetas), 1 + thetas.shape[1] * gradient)),
            self._tabulated(thetas),
        )
        for tabulated in np.unique(near):
            some = near == tabulated
            out[:, some] = self._sums(
                thetas[some], x, own_weights(weights, some), gradient, tabulated
            )
        return out

    def _sums(
        self, thetas: Array, x: Array, weights: Array | None, gradient: bool, tabulated: bool
    ) -> Array:
        whole, free = self.model.whole(thetas), self.model.free
        out = np.zeros((2, len(thetas), 1 + whole.shape[1] * gradient))
        for tile in (slice(i, i + _TILE) for i in range(0, len(x), _TILE)):
            rows = x[tile]
            for cut in cuts(len(thetas), 16 * len(rows)):
                shape = len(whole[cut]), len(rows)
                w = np.ones(len(rows)) if weights is None else weights[..., tile]
                w = w[cut] if w.ndim > 1 else w
                for total, parts in zip(
                    out, self._terms(whole[cut], rows, gradient, tabulated), strict=True
                ):
                    total[cut, 0] += _total(parts[0], w)
                    if gradient:
                        slope = np.broadcast_to(parts[1] * w, shape)
                        total[cut, 1] += slope.sum(axis=1)
                        total[cut, 2:-1] += slope @ rows[:, 1:]
                        total[cut, -1] += _total(parts[2], w)
        return out[..., np.r_[True, free]] if gradient else out

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        return self._by_row(self._at(theta, x, gradient), x)

    def _at(self, theta: Array, x: Array, order: int) -> Any:
        return self._terms(self.model.whole(theta[None]), x, order, self._tabulated(theta[None])[0])

    def _by_row(self, both: Any, x: Array) -> Array:
        gradient = len(both[0]) > 1
        out = np.empty((2, 1 + (self.model.d + 1) * gradient, len(x)))
        for each, parts in zip(out, both, strict=True):
            each[:1] = parts[0]
            if gradient:
                each[1:2], each[-1:] = parts[1], parts[2]
                np.multiply(each[1], x[:, 1:].T, out=each[2:-1])
        return (out[:, np.r_[True, self.model.free]] if gradient else out).mT

    def hessians(self, theta: Array, x: Array, weights: Array | None) -> tuple[Array, Array]:
        both, free = self._at(theta, x, 2), self.model.free
        design, w = x.copy(), np.ones((1, len(x))) if weights is None else weights[None]
        design[:, 0] = 1.0
        out = np.empty((2, len(free), len(free)))
        for hessian, parts in zip(out, both, strict=True):
            hessian[:-1, :-1] = (design.T * (parts[3] * w)) @ design
            hessian[-1, :-1] = hessian[:-1, -1] = (parts[4] * w)[0] @ design
            hessian[-1, -1] = (parts[5] * w).sum()
        return self._by_row(both, x), out[:, free][:, :, free]


criterion_for.register(Regression, RegressionCriterion)


def _total(values: Any, weights: Array) -> Array:
    """For values that may be the same in every row."""
    if np.ndim(values) and values.shape[-1] == weights.shape[-1]:
        return np.vecdot(values, weights)
    return np.ravel(values) * weights.sum(axis=-1)
