"""Continuous models of one column, as Gauss-Legendre nodes moved by the quantile function.

The nodes move with theta and their weights stay. So the loss is smooth in theta even where the
support moves or the density is infinite, which is where the score gradient fails.

In a long tail the nodes lie many bandwidths apart, and as they passed single rows the loss would
ripple. So a node far from the median is blurred: its kernel is wider, and lower by as much.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.polynomial import legendre

from mmd_scale.arrays import pick
from mmd_scale.models.base import Numerics
from mmd_scale.models.parameters import Values
from mmd_scale.models.points import PointModel
from mmd_scale.types import Array

_NODES, _WEIGHTS = legendre.leggauss(6)  # the rule for one panel, on [-1, 1]
_BLUR = 0.1  # which misplaces about 1% of the far tail's mass; each level of refinement halves that


class Rule(NamedTuple):
    """The nodes in panels of probability, which may differ by group.

    ``places`` say which of the distinct ``levels`` each node has. A panel of no width only fills
    a place, and its nodes have no weight.
    """

    edges: Array
    levels: Array
    places: Array
    weights: Array

    @classmethod
    def on(cls, edges: Array) -> Rule:
        """Return the rule whose panels have these edges, in probability."""
        levels, weights = _gauss_legendre(edges[..., :-1], edges[..., 1:])
        distinct, places = np.unique(levels, return_inverse=True)
        shape = (*edges.shape[:-1], -1)
        return cls(edges, distinct, places.reshape(shape), weights.reshape(shape))

    @property
    def panels(self) -> Any:
        """The number of panels that have any width, for each group."""
        return (self.edges < 1).sum(axis=-1)

    def take(self, which: Any) -> Rule:
        """Return the rule of some groups, without the places that none of them needs."""
        if self.edges.ndim == 1:
            return self
        panels = self.panels[which].max()
        nodes = which, slice(len(_NODES) * panels)
        return Rule(
            self.edges[which, : panels + 1], self.levels, self.places[nodes], self.weights[nodes]
        )

    def halved(self) -> Rule:
        """Return the rule with every panel cut in two."""
        middles = (self.edges[..., 1:] + self.edges[..., :-1]) / 2
        return Rule.on(np.sort(np.concatenate([self.edges, middles], axis=-1)))


def blurred(shares: Array) -> tuple[Array, Array]:
    """Return how many times wider a node's kernel is, and the slope of that.

    ``shares`` are the nodes' distances from the median, times the blur.
    """
    t = np.maximum(np.abs(shares), 1)
    widths = np.sqrt(1 + (t - 1) ** 2 * (1 - 1 / t))
    return widths, np.sign(shares) * (1 - 1 / t) ** 2 * (t + 0.5) / widths


def _gauss_legendre(low: Array, high: Array) -> tuple[Array, Array]:
    """Return the levels and the weights of each panel's nodes, on a new last axis."""
    half = (high - low)[..., None] / 2
    return np.where(half > 0, low[..., None] + half * (_NODES + 1), 0.5), half * _WEIGHTS


def _graded(least: float) -> Array:
    """Return panel edges that close in on 0 and 1, down to a probability of about ``least``."""
    tail = 0.5 * 8.0 ** -np.arange(1, max(2, math.ceil(math.log(0.5 / least, 8))))
    return np.unique([0, 0.5, 1, *tail, *(1 - tail)])


class QuantileModel(PointModel):
    """A continuous law of one column that is given by its quantile function."""

    numerics = Numerics(4)
    continuous = True
    rule = Rule.on(_graded(1e-3))
    #: A far node's kernel is this share of its distance wide. Within 1 / blur nothing is blurred.
    blur = _BLUR

    @abstractmethod
    def quantiles(self, values: Values, levels: Array) -> Array:
        """Return the quantiles in standard units, of shape (thetas, levels)."""

    def take(self, which: Any) -> Self:
        return super().take(which).changed(rule=self.rule.take(which)) if self.stacked else self

    def quantile(self, theta: Array, levels: Array) -> Array:
        standard = self.quantiles(self.space.decode(np.atleast_2d(theta)), levels)
        return self.units.centre + self.units.bandwidth * standard.reshape(*theta.shape[:-1], -1)

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        from scipy.special import ndtr

        scores = np.linspace(-6, 6, 4001)
        standard_values = {
            p.name: p.from_user(np.full(1, values[p.name])) for p in self.space.parameters
        }
        places = (
            self.units.centre
            + self.units.bandwidth * self.quantiles(standard_values, ndtr(scores))[0]
        )
        return ndtr(np.interp(x, places, scores))

    def state(self) -> dict[str, Any]:
        return {"edges": self.rule.edges.tolist(), "blur": self.blur}

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        return self.changed(rule=Rule.on(np.array(state["edges"])), blur=state["blur"])

    def counts(self, thetas: Array) -> Array:
        return np.full(len(thetas), len(_NODES) * self.rule.panels)

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        y = self._at(thetas, self.rule.levels, self.rule.places)
        return y[..., None], np.broadcast_to(self.rule.weights, y.shape)

    def _at(self, thetas: Array, levels: Array, places: Array) -> Array:
        """Return each theta's quantiles at its own ``places`` among some levels."""
        with np.errstate(all="ignore"):
            y = self.quantiles_at(self.space.decode(thetas), levels, places)
            return np.clip(y, -1e100, 1e100, out=y)

    def quantiles_at(self, values: Values, levels: Array, places: Array) -> Array:
        """Return ``quantiles`` at some places among the levels, which may differ by theta."""
        y = self.quantiles(values, levels)
        return y[np.arange(len(y))[:, None], places]

    def narrowing(self, nodes: Array) -> Array:
        """Return one over the widths of the nodes' kernels.

        Both have the shape (thetas, 1 + p, nodes): values, and then any derivatives in theta.
        """
        first_above = len(_NODES) * (self.rule.edges < 0.5).sum(axis=-1)
        batch = np.arange(len(nodes))
        median = (nodes[batch, :, first_above - 1] + nodes[batch, :, first_above]) / 2
        shares = (nodes[:, 0] - median[:, :1]) * self._blur
        out = np.zeros(nodes.shape)
        out[:, 0] = 1.0
        some, far = np.nonzero(np.abs(shares) > 1)
        if len(some):
            widths, slopes = blurred(shares[some, far])
            moves = (nodes[some, :, far] - median[some]) * self._blur
            out[some, :, far] = -moves / widths[:, None] * (slopes / widths)[:, None]
            out[some, 0, far] = 1 / widths
        return out

    @property
    def _blur(self) -> float:
        # A kernel with a cusp is differenced over wide steps, which evens out the ripple too.
        return self.blur * math.sqrt(self.units.kernel.rate) * self.units.kernel.smooth

    def tuned(self, thetas: Array, level: int) -> Self:
        """Return the model with each group's panels halved where that matters most, in MMD."""
        thetas = thetas if thetas.ndim == 3 else thetas[None]
        tolerance = max(0.01 / math.sqrt(self.units.n) / 4**level, 1e-8)
        model = self.changed(blur=_BLUR * 0.5 ** (max(level, 0) / 2))
        first_edges = _graded(10 * tolerance)
        low, high = (
            np.tile(ends, (len(thetas), 1)) for ends in (first_edges[:-1], first_edges[1:])
        )
        errors = model._errors(thetas, low, high)
        most_panels = int(48 * 2.0**level)
        while True:
            worst = np.argsort(-errors, axis=1, kind="stable")
            split = pick(errors, worst) > np.maximum(tolerance, errors.max(axis=1)[:, None] / 8)
            split &= np.arange(split.shape[1]) < most_panels - (low < 1).sum(axis=1, keepdims=True)
            some = np.flatnonzero(split.any(axis=1))
            if not len(some):
                break
            count = split.sum(axis=1).max()
            worst, split = worst[:, :count], split[:, :count]
            start, end = (np.where(split, pick(each, worst), 1.0) for each in (low, high))
            new_low = np.hstack([start, (start + end) / 2])
            new_high = np.hstack([(start + end) / 2, end])
            new_errors = np.zeros(new_low.shape)
            new_errors[some] = model.take(some)._errors(thetas[some], new_low[some], new_high[some])
            gone = np.nonzero(split)[0], worst[split]
            low[gone], high[gone], errors[gone] = 1.0, 1.0, 0.0
            low, high = np.hstack([low, new_low]), np.hstack([high, new_high])
            errors = np.hstack([errors, new_errors])
        edges = np.c_[np.sort(low)[:, : (low < 1).sum(axis=1).max()], np.ones(len(low))]
        return model.changed(rule=Rule.on(edges if self.stacked else edges[0]))

    def _errors(self, thetas: Array, low: Array, high: Array) -> Array:
        """Return the MMD between each group's panels and their halves, at its worst theta."""
        middle = (low + high) / 2
        out = np.zeros(low.shape)
        rules = [_gauss_legendre(*ends) for ends in ((low, high), (low, middle), (middle, high))]
        levels = np.dstack([rule[0] for rule in rules]).reshape(len(low), -1)
        signed = np.dstack([-rules[0][1], rules[1][1], rules[2][1]])
        levels, places = np.unique(np.c_[np.full(len(low), 0.5), levels], return_inverse=True)
        groups, tried = np.nonzero(~np.isnan(thetas).any(axis=2))
        y = self.take(groups)._at(
            thetas[groups, tried], levels, places.reshape(len(low), -1)[groups]
        )
        y = np.nan_to_num(y)
        pair, panel = np.nonzero((high > low)[groups])
        y = (y[:, 1:] - y[:, :1]).reshape(len(y), *signed.shape[1:])[pair, panel]
        widths = blurred(np.abs(y).min(axis=1) * self._blur)[0]
        weights = signed[groups[pair], panel]
        y = (y / widths[:, None])[..., None]
        squares = np.abs(np.vecdot(self.units.kernel.field(y, y, weights)[..., 0], weights))
        np.maximum.at(out, (groups[pair], panel), np.sqrt(squares / widths))
        return out

    def replicates(self) -> list[Self]:
        return [self.changed(rule=self.rule.halved(), blur=self.blur / 2)]
