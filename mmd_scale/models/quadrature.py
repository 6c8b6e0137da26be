"""Continuous models of one column, as Gauss-Legendre nodes moved by the quantile function.

The nodes move with theta and their weights stay. So the loss is smooth in theta even where the
support moves or the density is infinite, which is where the score gradient fails.

In a long tail the nodes lie many bandwidths apart, and as they passed single rows the loss would
ripple. So a node far from the median is blurred: its kernel is wider, and lower by as much.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.polynomial import chebyshev, legendre

from mmd_scale.models.base import Numerics, PointModel
from mmd_scale.models.parameters import Values
from mmd_scale.types import Array

_NODES, _WEIGHTS = legendre.leggauss(6)
_BLUR = 0.1  # which misplaces about 1% of the far tail's mass; each level of refinement halves that
_TERMS = 14
_ANGLES = chebyshev.chebpts1(_TERMS)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_ANGLES, _TERMS - 1))


def rule_on(edges: Array) -> tuple[Array, Array]:
    """The levels and the weights of the nodes in some panels."""
    levels, weights = _rule(edges[:-1], edges[1:])
    return levels.ravel(), weights.ravel()


def halved(edges: Array) -> Array:
    return np.unique(np.r_[edges, (edges[1:] + edges[:-1]) / 2])


def blurred(shares: Array) -> Array:
    """How many times wider a node's kernel is, from its distance times the blur."""
    t = np.maximum(np.abs(shares), 1)
    return np.sqrt(1 + (t - 1) ** 2 * (1 - 1 / t))


def _rule(low: Array, high: Array) -> tuple[Array, Array]:
    """Levels and weights, (panels, 6)."""
    half = (high - low)[:, None] / 2
    return low[:, None] + half * (_NODES + 1), half * _WEIGHTS


def _graded(least: float) -> Array:
    """Panel edges that close in on 0 and 1, down to about that much probability."""
    tail = 0.5 * 8.0 ** -np.arange(1, max(2, math.ceil(math.log(0.5 / least, 8))))
    return np.unique([0, 0.5, 1, *tail, *(1 - tail)])


class QuantileModel(PointModel):
    numerics = Numerics(4)
    continuous = True
    edges = _graded(1e-3)
    #: A far node's kernel is this share of its distance wide. Within 1 / blur nothing is blurred.
    blur = _BLUR

    @abstractmethod
    def quantiles(self, values: Values, levels: Array) -> Array:
        """In standard units, (batch, levels)."""

    def quantile(self, theta: Array, levels: Array) -> Array:
        standard = self.quantiles(self.space.decode(theta[None]), levels)[0]
        return self.units.centre + self.units.bandwidth * standard

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        from scipy.special import ndtr

        scores = np.linspace(-6, 6, 4001)
        own = {p.name: p.from_user(np.full(1, values[p.name])) for p in self.space.parameters}
        places = self.units.centre + self.units.bandwidth * self.quantiles(own, ndtr(scores))[0]
        return ndtr(np.interp(x, places, scores))

    def state(self) -> dict[str, Any]:
        return {"edges": self.edges.tolist(), "blur": self.blur}

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        return self.changed(edges=np.array(state["edges"]), blur=state["blur"])

    def counts(self, thetas: Array) -> Array:
        return np.full(len(thetas), len(_NODES) * (len(self.edges) - 1))

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        levels, weights = rule_on(self.edges)
        y = self._placed(self.space.decode(thetas), levels)
        return y[..., None], np.broadcast_to(weights, y.shape)

    def widths(self, y: Array) -> Array:
        """How many times wider each node's kernel is, for nodes of shape (..., m)."""
        above = len(_NODES) * int(np.searchsorted(self.edges, 0.5))
        return self._widths(y - (y[..., above - 1, None] + y[..., above, None]) / 2)

    def _widths(self, distances: Array) -> Array:
        kernel = self.units.kernel
        # A kernel with a cusp is differenced over wide steps, which evens out the ripple too.
        return blurred(distances * (self.blur * math.sqrt(kernel.rate) * kernel.smooth))

    def _placed(self, values: Values, levels: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.clip(self.quantiles(values, levels), -1e100, 1e100)

    def tuned(self, thetas: Array, level: int) -> Self:
        """Halve the panels that move furthest, in MMD, when they are halved."""
        if not self.numerics.levels:
            return self
        tolerance = max(0.01 / math.sqrt(self.units.n) / 4**level, 1e-8)
        most = int(48 * 2.0**level)
        values, edges = self.space.decode(thetas), _graded(10 * tolerance)
        low, high = edges[:-1], edges[1:]
        self = self.changed(blur=_BLUR * 0.5 ** (max(level, 0) / 2))
        errors = self._errors(values, low, high)
        while len(low) < most and errors.max() > tolerance:
            worst = np.argsort(-errors)[: most - len(low)]
            worst = worst[errors[worst] > max(tolerance, errors.max() / 8)]
            middle = (low[worst] + high[worst]) / 2
            new = np.r_[low[worst], middle], np.r_[middle, high[worst]]
            low, high, errors = (
                np.r_[np.delete(old, worst), more]
                for old, more in zip(
                    (low, high, errors), (*new, self._errors(values, *new)), strict=True
                )
            )
        return self.changed(edges=np.unique(np.r_[low, high]))

    def _errors(self, values: Values, low: Array, high: Array) -> Array:
        middle = (low + high) / 2
        rules = _rule(low, high), _rule(low, middle), _rule(middle, high)
        levels = np.hstack([rule[0] for rule in rules])
        signed = np.hstack([-rules[0][1], rules[1][1], rules[2][1]])
        placed = np.nan_to_num(self._placed(values, np.r_[0.5, levels.ravel()]))
        y = (placed[:, 1:] - placed[:, :1]).reshape(-1, *levels.shape)
        widths = self._widths(np.abs(y).min(axis=-1))
        y = y / widths[..., None]
        gram = self.units.kernel((y[..., None] - y[..., None, :]) ** 2)
        squares = np.abs(np.einsum("pi,bpij,pj->bp", signed, gram, signed))
        return np.sqrt(squares / widths).max(axis=0)

    def replicates(self) -> list[Self]:
        finer = self.changed(edges=halved(self.edges), blur=self.blur / 2)
        return [finer] if self.numerics.levels else []


def along_one_shape(quantiles: Callable[[Array], Array], shapes: Array, tolerance: float) -> Array:
    """Quantiles for many sorted values of one shape, interpolated wherever that is close enough.

    SciPy's quantile functions solve an equation for each node, and a sampler asks for thousands
    of shapes that lie close together.
    """
    if len(shapes) <= 3 * _TERMS:
        return quantiles(shapes)
    middle, half = (shapes[-1] + shapes[0]) / 2, (shapes[-1] - shapes[0]) / 2
    if half < 0.75 * max(abs(middle), 0.2):
        series = _TO_SERIES @ quantiles(middle + half * _ANGLES)
        size = np.abs(series[0]) + np.ptp(np.quantile(series[0], [0.3, 0.7]))
        if (np.abs(series[-1]) + np.abs(series[-2]) < tolerance * size).all():
            return chebyshev.chebvander((shapes - middle) / half, _TERMS - 1) @ series
    cut = int(np.clip(np.searchsorted(shapes, middle), len(shapes) // 8, len(shapes) * 7 // 8))
    return np.vstack(
        [along_one_shape(quantiles, part, tolerance) for part in (shapes[:cut], shapes[cut:])]
    )
