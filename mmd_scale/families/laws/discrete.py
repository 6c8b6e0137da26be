"""SciPy's discrete families, by enumeration.

Where a law spans too many integers, runs of them share a point. The runs are laid out from the
data and never from theta, so the loss is smooth.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.families.distributions import guarded, shape_parameters
from mmd_scale.families.laws import starts
from mmd_scale.families.laws.base import ScipyLaw
from mmd_scale.models.base import Numerics
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.units import Standardization
from mmd_scale.types import Array

_FURTHEST = 1e6  # spreads from the centre. Mass beyond that is too thin to count in the loss.
# In these the mean alone sets the spread, and real counts often vary more.
_NO_DISPERSION = ("poisson", "binom", "geom")


@functools.lru_cache(maxsize=64)
def _run_starts(centre: float, bandwidth: float, spread: float, origin: float, level: int) -> Array:
    """Return the first integer of each run.

    A run is 1/32 of a bandwidth in the bulk, and 1/24 of its distance in the tails. It is also
    short near the ``origin``, where a skewed law has its spike. Each level halves them all.
    """
    steps = np.expm1(np.linspace(0, np.log(_FURTHEST * spread), 1500))
    y = np.unique(np.r_[centre - steps, centre + steps, origin - steps, origin + steps])
    y = y[np.abs(y - centre) <= _FURTHEST * spread]
    u = np.abs(y - centre) / (2 * spread)
    lengths = max(bandwidth / 32, spread / 128) * (1 + np.minimum(u, 3) ** 2)
    lengths = np.minimum(lengths + np.maximum(u - 3, 0) * spread / 12, np.abs(y - origin) / 8)
    density = 1 / np.maximum(lengths / 2**level, 0.9)  # rounding then leaves out no integer
    place = np.r_[0, np.cumsum(np.diff(y) * (density[1:] + density[:-1]) / 2)]
    return np.unique(np.round(np.interp(np.arange(place[-1]), place, y)))


class Discrete(ScipyLaw):
    numerics = Numerics(4)
    fixed_points = True
    level = 0

    @property
    def is_expensive(self) -> bool:  # type: ignore[override]
        return bool(self.space.integer.any())

    def parameters(self, units: Standardization) -> list[Parameter]:
        reach = np.maximum(units.reach * units.bandwidth, 1.0)[..., 0]
        return [
            *shape_parameters(self.law, reach),
            Parameter("loc", integer=True, width=10 * reach),
        ]

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        return bandwidths.by_rule(rule, sample, counts=True)

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(level=max(level, 0)) if self.numerics.levels else self

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        return self.law.cdf(np.floor(x), **values)

    def state(self) -> dict[str, Any]:
        return {"level": self.level}

    def replicates(self) -> list[Self]:
        return [self.changed(level=self.level + 1)] if self.numerics.levels else []

    def _runs(self) -> Iterator[tuple[Any, Array]]:
        """Yield some of the thetas, and where their runs start.

        The units are rounded, so that groups which are alike share their runs.
        """
        units = self.units
        width = units.bandwidth * units.kernel.rate**-0.5
        spread = np.maximum(np.maximum(width, units.bandwidth * np.minimum(units.sigma, 1e3)), 1.0)
        width, spread = 2 ** np.floor(np.log2(width) + 1e-9), 2 ** np.round(np.log2(spread))
        keys = np.hstack([spread * np.round(units.centre / spread), width, spread]).reshape(-1, 3)
        origin = float(self.fixed.get("loc", 0))
        left = np.ones(len(keys), bool)
        while left.any():
            key = keys[left.argmax()]
            alike = (keys == key).all(axis=1)
            yield alike if self.stacked else slice(None), _run_starts(*key, origin, self.level)
            left &= ~alike

    def _moments(self, thetas: Array) -> Array:
        """Return the support's two ends, the mean and the variance, of shape (4, thetas)."""
        values = self.space.decode(thetas)

        def moments(loc: Array, *shapes: Array) -> Array:
            both = *self.law.support(*shapes, loc=loc), *self.law.stats(*shapes, loc=loc)
            return np.column_stack(both)

        return guarded(moments, [values[name] for name in ("loc", *self.shapes)], 4).T

    def _window(self, thetas: Array) -> tuple[Array, Array]:
        """Return each theta's first run that has any mass to speak of, and how many do."""
        first, last, mean, variance = self._moments(thetas)
        with np.errstate(all="ignore"):
            # variance / mean is the length of an exponential tail, as in nbinom.
            margin = (1 + self.level / 2) * (7 * np.sqrt(variance) + 2)
            tail = 16 * variance / np.maximum(mean - first, 1e-9)
            ends = np.fmax(first - 2, mean - margin), np.fmin(last + 2, mean + margin + tail)
        low, high = places = np.empty((2, len(thetas)), int)
        for some, edges in self._runs():
            places[:, some] = np.searchsorted(edges, np.nan_to_num(ends)[:, some], "right")
        return np.maximum(low - 1, 0), 16 * ((high - low + 2) // 16 + 1)

    def counts(self, thetas: Array) -> Array:
        return self._window(thetas)[1]

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        first, count = self._window(anchors)
        places = first[:, None] + np.minimum(np.arange(count.max() + 1), count[:, None])
        edges = np.empty(places.shape)
        for some, run_starts in self._runs():
            edges[some] = run_starts.take(places[some], mode="clip")
        values = self.space.decode(thetas)
        columns = [edges, *(values[name][:, None] for name in (*self.shapes, "loc"))]
        weights = guarded(self._masses, columns, count.max())
        y = ((edges[:, :-1] + edges[:, 1:] - 1) / 2 - self.units.centre) / self.units.bandwidth
        return y[..., None], weights

    def _masses(self, edges: Array, *arguments: Array) -> Array:
        """Return the mass of each run of integers, from one edge to just before the next."""
        lengths = np.diff(edges)
        if lengths.max() <= 1:
            return lengths * self.law.pmf(edges[:, :-1], *arguments)
        from scipy import stats

        if type(self.law)._cdf is not stats.rv_discrete._cdf:
            return np.diff(self.law.cdf(edges - 1, *arguments))
        middle = edges[:, :-1] + (lengths - 1) / 2  # SciPy's own cdf would add up every integer
        sides = np.floor(middle), np.ceil(middle)
        return lengths * sum(self.law.pmf(side, *arguments) for side in sides) / 2

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        if self.name not in _NO_DISPERSION:
            return None
        mean, variance = self._moments(theta)[2:, :, None]
        centre, bandwidth = self.units.centre, self.units.bandwidth
        return (mean - centre) / bandwidth, variance**0.5 / bandwidth

    def candidates_by_group(self, samples: Array) -> Array:
        counts = np.sort(np.round(samples[..., 0] * self.units.bandwidth + self.units.centre))
        loc = self.fixed.get("loc", counts[:, [(counts.shape[1] - 1) // 100]])
        parameters = self.space.parameters[:-1]
        shapes = starts.shapes(self.name, parameters, counts - loc, self.fixed, self.is_expensive)
        return self.space.encode_by_group({**shapes, "loc": loc})
