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
from mmd_scale.models.units import FAR
from mmd_scale.types import Array

_NODES, _WEIGHTS = legendre.leggauss(6)  # the rule for one panel, on [-1, 1]
_BLUR = 0.1  # which misplaces about 1% of the far tail's mass; each level of refinement halves that
# A panel's error in MMD may be this share of the sampling error, 1 / sqrt(n), and a quarter as much
# at each further level. It need never be under the root of rounding.
_PANEL_ERROR, _LEAST_PANEL_ERROR = 0.01, 1e-8
# Rules of thumb, whose error a fit checks against the halved rule. A law has at most this many
# panels at level 0. The first ones shrink by the factor towards each end, and one round halves
# those whose error is within the last factor of the worst.
_MOST_PANELS, _GRADING, _NEAR_THE_WORST = 48, 8, 8
# The normal scores at which a plot's distribution function is interpolated. They leave out 2e-9.
_PLOTTED_SCORES = np.linspace(-6, 6, 4001)


class Rule(NamedTuple):
    """The nodes in panels of probability, which may differ by group.

    ``edges`` are the panels' ends, from 0 to 1. ``places`` say which of the distinct probabilities
    in ``levels`` each node has, and each group's ``weights`` add up to 1. A panel of no width only
    fills a place, and its nodes have no weight.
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
    def panels(self) -> Array:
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

    ``shares`` are the nodes' distances from the median, times the blur. The width is 1 up to a
    share of 1, and then rises smoothly towards the share itself.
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
    count = max(2, math.ceil(math.log(0.5 / least, _GRADING)))
    tail = 0.5 * float(_GRADING) ** -np.arange(1, count)
    return np.unique([0, 0.5, 1, *tail, *(1 - tail)])


class QuantileModel(PointModel):
    """A continuous law of one column that is given by its quantile function."""

    numerics = Numerics(levels=4)
    continuous = True
    #: Until ``tuned`` has fitted one to the law, a coarse rule serves.
    rule = Rule.on(_graded(1e-3))
    #: A far node's kernel is as wide as this share of its distance from the median. Within
    #: 1 / blur bandwidths of the median, nothing is blurred.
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

        standard_values = {
            p.name: p.from_user(np.full(1, values[p.name])) for p in self.space.parameters
        }
        (standard,) = self.quantiles(standard_values, ndtr(_PLOTTED_SCORES))
        quantiles = self.units.centre + self.units.bandwidth * standard
        return ndtr(np.interp(x, quantiles, _PLOTTED_SCORES))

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
            return np.clip(y, -FAR, FAR, out=y)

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
        """The blur in units of the kernel's own width, or 0 where no node is blurred."""
        kernel = self.units.kernel
        # A kernel with a cusp is differenced over wide steps, which evens out the ripple too.
        return self.blur * math.sqrt(kernel.rate) if kernel.smooth else 0.0

    def tuned(self, thetas: Array, level: int) -> Self:
        """Return the model with each group's panels halved where that matters most, in MMD."""
        thetas = thetas if thetas.ndim == 3 else thetas[None]
        tolerance = max(_PANEL_ERROR / math.sqrt(self.units.n) / 4**level, _LEAST_PANEL_ERROR)
        model = self.changed(blur=_BLUR * 0.5 ** (max(level, 0) / 2))
        edges = model._adapted_edges(thetas, tolerance, int(_MOST_PANELS * 2.0**level))
        return model.changed(rule=Rule.on(edges if self.stacked else edges[0]))

    def _adapted_edges(self, thetas: Array, tolerance: float, most_panels: int) -> Array:
        """Return each group's edges, after halving its worst panels until all are good enough.

        Each panel runs from ``low`` to ``high``, in no order. One from 1 to 1 only fills a place.
        """
        first_edges = np.tile(_graded(10 * tolerance), (len(thetas), 1))
        low, high = first_edges[:, :-1].copy(), first_edges[:, 1:].copy()
        errors = self._errors(thetas, low, high)
        while True:
            worst = np.argsort(-errors, axis=1, kind="stable")
            limit = np.maximum(tolerance, errors.max(axis=1)[:, None] / _NEAR_THE_WORST)
            room = most_panels - (low < 1).sum(axis=1, keepdims=True)
            to_halve = (pick(errors, worst) > limit) & (np.arange(worst.shape[1]) < room)
            groups = np.flatnonzero(to_halve.any(axis=1))
            if not len(groups):
                break
            count = to_halve.sum(axis=1).max()
            worst, to_halve = worst[:, :count], to_halve[:, :count]
            start, end = (np.where(to_halve, pick(ends, worst), 1.0) for ends in (low, high))
            middle = (start + end) / 2
            new_low, new_high = np.hstack([start, middle]), np.hstack([middle, end])
            new_errors = np.zeros(new_low.shape)
            new_errors[groups] = self.take(groups)._errors(
                thetas[groups], new_low[groups], new_high[groups]
            )
            halved = np.nonzero(to_halve)[0], worst[to_halve]
            low[halved], high[halved], errors[halved] = 1.0, 1.0, 0.0
            low, high = np.hstack([low, new_low]), np.hstack([high, new_high])
            errors = np.hstack([errors, new_errors])
        most_used = (low < 1).sum(axis=1).max()
        return np.c_[np.sort(low)[:, :most_used], np.ones(len(low))]

    def _errors(self, thetas: Array, low: Array, high: Array) -> Array:
        """Return the MMD between each group's panels and their halves, at its worst theta."""
        middle = (low + high) / 2
        panel_levels, panel_weights = _gauss_legendre(low, high)
        left_levels, left_weights = _gauss_legendre(low, middle)
        right_levels, right_weights = _gauss_legendre(middle, high)
        levels = np.dstack([panel_levels, left_levels, right_levels]).reshape(len(low), -1)
        signed_weights = np.dstack([-panel_weights, left_weights, right_weights])

        # The median comes first, since a node's blur depends on its distance from it.
        levels, places = np.unique(np.c_[np.full(len(low), 0.5), levels], return_inverse=True)
        groups, tried = np.nonzero(~np.isnan(thetas).any(axis=2))
        places = places.reshape(len(low), -1)[groups]
        y = np.nan_to_num(self.take(groups)._at(thetas[groups, tried], levels, places))
        from_median = (y[:, 1:] - y[:, :1]).reshape(len(y), *signed_weights.shape[1:])

        # From here on, each row is one panel of one law.
        law, panel = np.nonzero((high > low)[groups])
        nodes, weights = from_median[law, panel], signed_weights[groups[law], panel]
        widths = blurred(np.abs(nodes).min(axis=1) * self._blur)[0]
        nodes = (nodes / widths[:, None])[..., None]
        embedding = self.units.kernel.field(nodes, nodes, weights)[..., 0]
        squares = np.abs(np.vecdot(embedding, weights))
        errors = np.zeros(low.shape)
        np.maximum.at(errors, (groups[law], panel), np.sqrt(squares / widths))
        return errors

    def replicates(self) -> list[Self]:
        return [self.changed(rule=self.rule.halved(), blur=self.blur / 2)]
