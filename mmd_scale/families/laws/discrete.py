"""A discrete family as a plain law, whose points are integers with their masses.

Where a law spans too many integers, runs of them share a point. The runs are laid out from the
data and never from theta, so the loss is smooth.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.families.laws import starts
from mmd_scale.families.laws.base import FamilyLaw
from mmd_scale.models.base import Numerics
from mmd_scale.models.parameters import PRIOR_WIDTH, Parameter, Values
from mmd_scale.models.units import Standardization
from mmd_scale.types import Array

# The values below are rules of thumb. A fit checks the error that they leave against the next
# level of refinement, whose runs are half as long and whose windows are wider.
_FURTHEST = 1e6  # spreads from the centre. Mass beyond that is too thin to count in the loss.
_WIDEST_SPREAD = 1e3  # in bandwidths
# A run at the centre is the longer of these shares of a bandwidth and of the spread. Runs grow
# tenfold to the end of the bulk, and from there by a share of the further distance.
_RUNS_IN_A_BANDWIDTH, _RUNS_IN_A_SPREAD, _RUNS_IN_A_TAIL = 32, 128, 24
_BULK = 3  # in units of two spreads
_RUNS_TO_THE_ORIGIN = 8  # no run is longer than this share of its distance from the origin
_KNOTS = 1500  # on each side of the centre and the origin, at which the lengths are computed
# A law's window reaches this many deviations each way, where a normal law has 1e-12 left, and this
# many lengths of an exponential tail further up, where such a tail has 1e-7 left.
_DEVIATIONS, _TAIL_LENGTHS = 7, 16
_SPARE_INTEGERS = 2  # at each end of a window
_RUNS_IN_A_BLOCK = 16  # a window holds whole blocks, so that like thetas have as many points
# In these the mean alone sets the spread, and real counts often vary more.
_NO_DISPERSION = ("poisson", "binom", "geom")


@functools.lru_cache(maxsize=64)
def _run_starts(centre: float, bandwidth: float, spread: float, origin: float, level: int) -> Array:
    """Return the first integer of each run.

    Runs are short in the bulk, and near the ``origin``, where a skewed law has its spike. Each
    level halves them all.
    """
    offsets = np.expm1(np.linspace(0, np.log(_FURTHEST * spread), _KNOTS))
    y = np.unique(np.r_[centre - offsets, centre + offsets, origin - offsets, origin + offsets])
    y = y[np.abs(y - centre) <= _FURTHEST * spread]
    distance = np.abs(y - centre) / (2 * spread)
    at_the_centre = max(bandwidth / _RUNS_IN_A_BANDWIDTH, spread / _RUNS_IN_A_SPREAD)
    lengths = at_the_centre * (1 + np.minimum(distance, _BULK) ** 2)
    lengths += np.maximum(distance - _BULK, 0) * (2 * spread) / _RUNS_IN_A_TAIL
    lengths = np.minimum(lengths, np.abs(y - origin) / _RUNS_TO_THE_ORIGIN)
    # With a least length just under 1, rounding leaves out no integer.
    density = 1 / np.maximum(lengths / 2**level, 0.9)
    runs_below = np.r_[0, np.cumsum(np.diff(y) * (density[1:] + density[:-1]) / 2)]
    return np.unique(np.round(np.interp(np.arange(runs_below[-1]), runs_below, y)))


class Discrete(FamilyLaw):
    """A discrete plain law, at a ``level`` of refinement of its runs."""

    numerics = Numerics(levels=4)
    fixed_points = True
    level = 0
    stepped = True

    @property
    def is_expensive(self) -> bool:  # type: ignore[override]
        return bool(self.space.integer.any())

    def parameters(self, units: Standardization) -> list[Parameter]:
        data_spread = np.maximum(units.reach * units.bandwidth, 1.0)[..., 0]
        loc = Parameter("loc", integer=True, width=PRIOR_WIDTH * data_spread)
        return [*self.family.shape_parameters(data_spread), loc]

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        return bandwidths.by_rule(rule, sample, counts=True)

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(level=max(level, 0))

    def cumulative(self, values: Values, column: int, x: Array) -> Array | None:
        return self.family.cdf(np.floor(x), self.in_order(values), None)

    def state(self) -> dict[str, Any]:
        return {"level": self.level}

    def replicates(self) -> list[Self]:
        return [self.changed(level=self.level + 1)]

    def _runs(self) -> Iterator[tuple[Any, Array]]:
        """Yield the index of each set of thetas that share their runs, and where those start.

        The units are rounded, so that groups which are alike share their runs.
        """
        units = self.units
        width = units.bandwidth * units.kernel.rate**-0.5
        deviation = units.bandwidth * np.minimum(units.sigma, _WIDEST_SPREAD)
        spread = np.maximum(np.maximum(width, deviation), 1.0)
        width = 2 ** np.floor(np.log2(width) + 1e-9)
        spread = 2 ** np.round(np.log2(spread))
        centre = spread * np.round(units.centre / spread)
        layouts = np.hstack([centre, width, spread]).reshape(-1, 3)
        origin = float(self.fixed.get("loc", 0))
        remaining = np.ones(len(layouts), bool)
        while remaining.any():
            layout = layouts[remaining.argmax()]
            alike = (layouts == layout).all(axis=1)
            yield alike if self.stacked else slice(None), _run_starts(*layout, origin, self.level)
            remaining &= ~alike

    def _ends_and_moments(self, thetas: Array) -> Array:
        """Return the support's two ends, the mean and the variance, of shape (4, thetas)."""
        return self.family.ends_and_moments(self.in_order(self.space.decode(thetas)))

    def _window(self, thetas: Array) -> tuple[Array, Array]:
        """Return each theta's first run whose mass is not negligible, and the number of such."""
        first, last, mean, variance = self._ends_and_moments(thetas)
        with np.errstate(all="ignore"):
            margin = (1 + self.level / 2) * (_DEVIATIONS * np.sqrt(variance) + _SPARE_INTEGERS)
            # A law that varies more than Poisson's may have an exponential tail. As in nbinom, its
            # masses then fall by the factor 1 - mean / variance from one integer to the next.
            dispersion = np.maximum(variance / np.maximum(mean - first, 1e-9), 1.0)
            tail = _TAIL_LENGTHS / -np.log1p(-1 / dispersion)
            lowest = np.fmax(first - _SPARE_INTEGERS, mean - margin)
            highest = np.fmin(last + _SPARE_INTEGERS, mean + margin + tail)
        ends = np.nan_to_num([lowest, highest])
        places = np.empty((2, len(thetas)), int)
        for some, run_starts in self._runs():
            places[:, some] = np.searchsorted(run_starts, ends[:, some], "right")
        low, high = places
        blocks = (high - low + 2) // _RUNS_IN_A_BLOCK + 1
        return np.maximum(low - 1, 0), _RUNS_IN_A_BLOCK * blocks

    def counts(self, thetas: Array) -> Array:
        return self._window(thetas)[1]

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        first, count = self._window(anchors)
        places = first[:, None] + np.minimum(np.arange(count.max() + 1), count[:, None])
        edges = np.empty(places.shape)
        for some, run_starts in self._runs():
            edges[some] = run_starts.take(places[some], mode="clip")
        weights = self.family.run_masses(edges, self.in_order(self.space.decode(thetas)))
        middles = (edges[:, :-1] + edges[:, 1:] - 1) / 2
        y = (middles - self.units.centre) / self.units.bandwidth
        return y[..., None], weights

    def count_moments(self, theta: Array, sample: Array) -> tuple[Array, Array] | None:
        if self.name not in _NO_DISPERSION:
            return None
        mean, variance = self._ends_and_moments(theta)[2:, :, None]
        centre, bandwidth = self.units.centre, self.units.bandwidth
        return (mean - centre) / bandwidth, variance**0.5 / bandwidth

    def candidates_by_group(self, samples: Array) -> Array:
        counts = np.sort(np.round(samples[..., 0] * self.units.bandwidth + self.units.centre))
        first_percentile = counts[:, [(counts.shape[1] - 1) // 100]]
        loc = self.fixed.get("loc", first_percentile)
        parameters = self.space.parameters[: len(self.shapes)]
        shapes = starts.shapes(self.name, parameters, counts - loc, self.fixed, self.is_expensive)
        return self.space.encode_by_group({**shapes, "loc": loc})
