"""Laws whose kernel embedding is a sum of Gaussian bumps, each set with a theta of its own.

Units are those of the bandwidth's rule, and a set's kernel is ``wide`` times as wide. An array
with an axis of 1 + p holds a value and then its derivatives in theta.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import gammaln

from mmd_scale.kernels.bump_loops import bump_sums
from mmd_scale.models.base import Model, Numerics
from mmd_scale.models.gaussian import GRID
from mmd_scale.models.quadrature import QuantileModel, blurred, halved, rule_on
from mmd_scale.types import Array

# Panels of probability, finer on the side of the long tail.
_EDGES = np.array([0, 2**-8, 2**-4, 0.5, 0.8, 1 - 2**-4, 1 - 2**-6, 1 - 2**-8, 1 - 2**-11, 1])
# Quantiles are Chebyshev series in the shape's coordinate, on cells over which 10 terms give 1e-9.
_CELL, _TERMS = 0.125, 10
_SPARE = 0.5  # how far in that coordinate a descent may stray past the shapes that are served


class Sets(NamedTuple):
    """Rows (set, row); their weights, which add up to 1; and a regression's design."""

    x: Array
    weights: Array
    wide: Array
    design: Array | None = None

    def cut(self, which: Any) -> Sets:
        return Sets(*(None if each is None else each[which] for each in self))  # type: ignore[arg-type]


class Law(ABC):
    #: Whether the law has no sharp features that the rule could mistake for all of it.
    suits_the_rule = False
    #: Whether a set's rows are measured from their median, since the location is free.
    centred = True
    coefficients = 0

    def __init__(self, model: Model) -> None:
        self.model = _plain(model.name)

    @abstractmethod
    def start(self, ordered: Array) -> Array:
        """Thetas, from sorted rows."""

    @abstractmethod
    def terms(self, thetas: Array, sets: Sets) -> tuple[Array, Array]:
        """E k(Y, Y'), (set, 1 + p); and E k(x, Y) at each row, (set, 1 + p, row)."""

    @abstractmethod
    def quadrature_points(self, thetas: Array, sets: Sets) -> Sets | None:
        """Weighted points that stand for rows drawn from each law."""

    def in_user_units(self, thetas: Array, centre: Array, unit: Array) -> dict[str, Array]:
        values = self.model.space.decode(thetas)
        lengths = {name: unit * values[name] for name in ("loc", "scale") if name in values}
        return values | lengths | {"loc": centre + unit * values["loc"]}

    def unit(self, rule: Array) -> Array:
        """What the rows are divided by."""
        return rule

    def serves(self, thetas: Array) -> Array:
        return np.isfinite(thetas.sum(axis=1))

    def finer(self) -> Law | None:
        """A better approximation, where this is one."""
        return None

    def pinned(self, model: Model) -> Model:
        """The general engine's model, with this law's own approximation."""
        return model


class Normal(Law):
    suits_the_rule = True

    def start(self, ordered: Array) -> Array:
        return np.tile([0.0, -math.log(2) / 2], (len(ordered), 1))

    def terms(self, thetas: Array, sets: Sets) -> tuple[Array, Array]:
        ratio = np.exp(2 * np.clip(thetas[:, 1], -50, 50)) / sets.wide**2
        one, zero = np.ones(len(ratio)), np.zeros(len(ratio))
        kept, own = 1 / (1 + 2 * ratio), (1 + 4 * ratio) ** -0.5
        change = -4 * ratio * kept
        centres, shrunk = np.column_stack([thetas[:, 0], one, zero]), kept / sets.wide**2
        rates = np.column_stack([one, zero, change]) * shrunk[:, None]
        heights = np.column_stack([one, zero, change / 2]) * np.sqrt(kept)[:, None]
        g = bump_sums(sets.x, centres[..., None], rates[..., None], heights[..., None])[0]
        return np.column_stack([own, zero, -4 * ratio * own**3]), g

    def quadrature_points(self, thetas: Array, sets: Sets) -> Sets | None:
        y, shares = thetas[:, :1] + np.exp(thetas[:, 1:]) * GRID.T, np.exp(-(GRID.T**2) / 2)
        return Sets(y, np.broadcast_to(shares / shares.sum(), y.shape), sets.wide)


class Linear(Normal):
    """Theta is the coefficients of the design, and the logarithm of the scale."""

    def __init__(self, model: Model) -> None:
        self.model, self.coefficients = model, model.coefficients

    def terms(self, thetas: Array, sets: Sets) -> tuple[Array, Array]:
        assert sets.design is not None
        residuals = sets.x - (sets.design @ thetas[:, :-1, None])[..., 0]
        own = np.column_stack([np.zeros(len(thetas)), thetas[:, -1]])
        a, g = super().terms(own, sets._replace(x=residuals))
        each = [0, *[1] * self.coefficients, 2]
        g = g[:, each]
        g[:, 1:-1] *= sets.design.mT
        return a[:, each], g

    def quadrature_points(self, thetas: Array, sets: Sets) -> None:
        return None


class Nodes(Law):
    """A law as weighted nodes, which a kernel turns into bumps."""

    @abstractmethod
    def nodes(self, thetas: Array) -> tuple[Array, Array]:
        """Places and masses, each (set, 1 + p, node)."""

    @abstractmethod
    def widths(self, y: Array, wide: Array) -> Array:
        """How many times wider each node's kernel is, (set, 1 + p, node)."""

    def terms(self, thetas: Array, sets: Sets) -> tuple[Array, Array]:
        (y, masses), n = self.nodes(thetas), sets.x.shape[1]
        widths = self.widths(y, sets.wide)
        growth, width = widths / widths[:, :1], widths[:, :1]
        growth[:, 0] = 0
        rates = -2 * growth
        rates[:, 0] = 1
        rates /= (width * sets.wide[:, None, None]) ** 2
        heights = (masses - masses[:, :1] * growth) / width
        g, slopes = bump_sums(np.hstack([sets.x, y[:, 0]]), y, rates, heights)
        a = np.vecdot(g[..., n:], masses[:, :1])
        a[:, 1:] += np.vecdot(y[:, 1:], (slopes[:, n:] * masses[:, 0])[:, None])
        a[:, 1:] += np.vecdot(masses[:, 1:], g[:, :1, n:])
        return a, g[..., :n]

    def quadrature_points(self, thetas: Array, sets: Sets) -> Sets:
        y, masses = self.nodes(thetas)
        return Sets(y[:, 0], masses[:, 0], sets.wide)


@functools.cache
def _series(name: str, edges: tuple[float, ...], cell: int) -> Array:
    """The standard quantiles and their slopes, as series on one cell, (2, term, node)."""
    model, angles = _plain(name), chebyshev.chebpts1(_TERMS)
    shapes = model.space.parameters[0].decode((cell + (1 + angles) / 2) * _CELL)
    quantiles = model.law.ppf(rule_on(np.array(edges))[0], shapes[:, None])
    series = chebyshev.chebfit(angles, quantiles, _TERMS - 1)
    slopes = np.vstack([chebyshev.chebder(series, scl=2 / _CELL), 0 * series[0]])
    return np.stack([series, slopes])


@functools.cache
def _plain(name: str) -> Model:
    from mmd_scale.models.catalogue import resolve

    return resolve(name, None, 1)


class Shaped(Nodes):
    """A SciPy family with one shape, between the ``least`` and the ``most``."""

    def __init__(self, least: float, most: float, model: Model) -> None:
        self.model, self.edges, self.blur = _plain(model.name), _EDGES, QuantileModel.blur
        self.centred = "loc" not in self.model.fixed
        self.low, self.high = self.model.space.parameters[0].encode(np.array([least, most]))[:, 0]

    def _standard(self, shapes: Array) -> Array:
        """Quantiles at loc 0 and scale 1, and their slopes in the shape, (set, 2, node)."""
        place = np.clip(np.nan_to_num(shapes), self.low - _SPARE, self.high + _SPARE) / _CELL
        cells, where = np.unique(np.floor(place).astype(int), return_inverse=True)
        tables = np.array([_series(self.model.name, tuple(self.edges), c) for c in cells.tolist()])
        terms = chebyshev.chebvander(2 * (place - cells[where]) - 1, _TERMS - 1)
        out = (terms[:, None, None] @ tables[where])[:, :, 0]
        out[~(np.abs(place * _CELL - shapes) < 1e-9)] = np.nan
        return out

    def nodes(self, thetas: Array) -> tuple[Array, Array]:
        scale = np.exp(np.clip(thetas[:, -1], -50, 50))
        standard = self._standard(thetas[:, 0]) * scale[:, None, None]
        y = standard[:, [0, 1, *[0] * self.centred, 0]]
        if self.centred:
            y[:, 0] += thetas[:, 1:2]
            y[:, 2] = 1
        masses = np.zeros(y.shape)
        masses[:, 0] = rule_on(self.edges)[1]
        return y, masses

    def widths(self, y: Array, wide: Array) -> Array:
        above = int(np.searchsorted(rule_on(self.edges)[0], 0.5))
        middle = (y[..., above - 1, None] + y[..., above, None]) / 2
        shares = (y - middle) * (self.blur / wide)[:, None, None]
        widths, far = np.zeros(y.shape), np.nonzero(np.abs(shares[:, 0]) > 1)
        widths[:, 0], own = 1, shares[far[0], :, far[1]]
        slopes = (blurred(own[:, :1] + 1e-5) - blurred(own[:, :1] - 1e-5)) / 2e-5
        widths[far[0], :, far[1]] = np.hstack([blurred(own[:, :1]), slopes * own[:, 1:]])
        return widths

    def start(self, ordered: Array) -> Array:
        """By the quartiles. They say little of a shape unless the law's lower end is known."""
        low, middle, high = np.quantile(ordered, [0.25, 0.5, 0.75], axis=1)
        shapes = np.zeros(len(low)) if self.centred else np.log(high / low)
        grid = np.linspace(self.low, self.high, 64)
        own = self.model.law.ppf(
            [[0.25], [0.5], [0.75]], self.model.space.parameters[0].decode(grid)
        )
        if not self.centred:
            order = np.argsort(ratios := np.log(own[2] / own[0]))
            shapes = np.interp(shapes, ratios[order], grid[order])
        first, second, third = (np.interp(shapes, grid, each) for each in own)
        scale = (high - low) / (third - first) if self.centred else middle / second
        return np.column_stack([shapes, *[middle - scale * second] * self.centred, np.log(scale)])

    def serves(self, thetas: Array) -> Array:
        return super().serves(thetas) & (thetas[:, 0] > self.low) & (thetas[:, 0] < self.high)

    def finer(self) -> Law:
        other = object.__new__(Shaped)
        vars(other).update(vars(self), edges=halved(self.edges), blur=self.blur / 2)
        return other

    def pinned(self, model: Model) -> Model:
        return model.changed(edges=self.edges, blur=self.blur, numerics=Numerics(0, stride=0.1))


class Poisson(Nodes):
    """Counts keep their own units."""

    centred = False
    _MOST = 400  # a mean up to which the general engine's finest rule lists every count

    def unit(self, rule: Array) -> Array:
        return np.ones(len(rule))

    def start(self, ordered: Array) -> Array:
        middle = ordered[:, ordered.shape[1] // 4 : -(ordered.shape[1] // 4)].mean(axis=1)
        return np.log(np.where(middle < self._MOST, middle + 0.1, np.nan))[:, None]

    def nodes(self, thetas: Array) -> tuple[Array, Array]:
        logs = np.where(thetas < math.log(2 * self._MOST), thetas, np.nan)
        mean = np.exp(logs)
        reach = np.nan_to_num(7 * np.sqrt(mean) + 6)
        first = np.floor(np.maximum(np.nan_to_num(mean) - reach, 0))
        k = first + np.arange((np.nan_to_num(mean) + reach - first).max(initial=1))
        factorials = gammaln(np.arange(k.max(initial=0) + 1) + 1)[k.astype(int)]
        masses = np.exp(k * logs - mean - factorials)
        return np.stack([k, 0 * k], axis=1), np.stack([masses, masses * (k - mean)], axis=1)

    def widths(self, y: Array, wide: Array) -> Array:
        return np.broadcast_to([[1.0], [0.0]], y.shape)

    def serves(self, thetas: Array) -> Array:
        return (thetas[:, 0] > math.log(0.3)) & (thetas[:, 0] < math.log(self._MOST))

    def pinned(self, model: Model) -> Model:
        return model.changed(level=model.numerics.levels, numerics=Numerics(0))


#: By the model's name. Past these shapes a law has a spike or a tail that needs its own nodes.
LAWS: dict[str, Callable[[Model], Law]] = {
    "normal": Normal,
    "poisson": Poisson,
    "gamma": functools.partial(Shaped, 0.3, 1000.0),
    "lognorm": functools.partial(Shaped, 0.01, 1.6),
    "weibull_min": functools.partial(Shaped, 0.6, 60.0),
    "genextreme": functools.partial(Shaped, -0.8, 0.8),
    "genpareto": functools.partial(Shaped, -0.8, 0.8),
}


def law_for(model: Model) -> Law | None:
    """For one column, with no values held but those that the family holds by default."""
    if model.coefficients:
        return Linear(model) if model.name == "normal" and not model.given else None
    if model.name not in LAWS or model.d != 1 or model.law is not _plain(model.name).law:
        return None
    return (
        LAWS[model.name](model) if model.fixed.keys() == _plain(model.name).fixed.keys() else None
    )
