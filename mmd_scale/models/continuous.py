"""SciPy's continuous families, by quadrature through the quantile function."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import stats

from mmd_scale.models import inversion, starts
from mmd_scale.models.base import Standardization
from mmd_scale.models.families import Family, guarded, shape_parameters
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.quadrature import QuantileModel, along_one_shape
from mmd_scale.models.slow_laws import DISTRIBUTION_FUNCTIONS, LOG_DENSITIES
from mmd_scale.types import Array

# These have a quantile function of their own, which for some shapes takes very long or fails.
_UNRELIABLE = ("ncf", "ncx2", "rice", "skewnorm", "invgauss")
# These are on a fixed interval, or their shapes already are the ends of their support.
_STANDARD = ("beta", "ksone", "kstwo", "loguniform", "reciprocal")
_REMEMBERED, _TOGETHER = 4096, 256  # sets of shapes
_NEARLY = 0.99  # of a loss, which is negative


class _Memory(dict[Any, Array]):
    """Copies of a model share it, and it does not travel to workers."""

    def __reduce__(self) -> Any:
        return _Memory, ()


class Continuous(Family, QuantileModel):
    def __init__(self, law: Any, fixed: Mapping[str, Any], d: int) -> None:
        super().__init__(law, fixed, d)
        self._memory, self.is_expensive = _Memory(), self._inverted and len(self.shapes) > 1

    def held_by_default(self) -> dict[str, float]:
        if self.name in _STANDARD:
            return {"loc": 0.0, "scale": 1.0}
        return {"loc": 0.0} if math.isinf(self.law.a) != math.isinf(self.law.b) else {}

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [*shape_parameters(self.law, 1.0), units.location(), units.scale()]

    def quantiles(self, values: Values, levels: Array) -> Array:
        return values["loc"][:, None] + values["scale"][:, None] * self._unit(values, levels)

    def _unit(self, values: Values, levels: Array) -> Array:
        """Quantiles at loc 0 and scale 1, computed once for each distinct set of shapes."""
        columns = [values[name] for name in self.shapes]
        shapes = np.column_stack(columns) if columns else np.empty((1, 0))
        varying = np.flatnonzero((shapes != shapes[0]).any(axis=0))
        if len(shapes) > _TOGETHER and len(varying) == 1 and not self.space.integer.any():

            def at(chosen: Array) -> Array:
                some = np.tile(shapes[0], (len(chosen), 1))
                some[:, varying[0]] = chosen
                return self._computed(some, levels)

            distinct, where = np.unique(shapes[:, varying[0]], return_inverse=True)
            return along_one_shape(at, distinct, 1e-7 if self._inverted else 1e-11)[where]
        grid, shapes = hash(levels.tobytes()), shapes if len(varying) else shapes[:1]
        keys = [(grid, row.tobytes()) for row in shapes]
        found = {key: self._memory.get(key) for key in keys}
        if new := {key: row for key, row in zip(keys, shapes, strict=True) if found[key] is None}:
            fresh = dict(
                zip(new, self._computed(np.array(list(new.values())), levels), strict=True)
            )
            if len(self._memory) > _REMEMBERED:
                self._memory.clear()
            self._memory.update(fresh)
            found |= fresh
        return np.array([found[key] for key in keys])

    @property
    def _inverted(self) -> bool:
        """Whether the quantiles are ours, and not SciPy's."""
        generic = type(self.law)._ppf is stats.rv_continuous._ppf
        return generic or self.name in (*_UNRELIABLE, *DISTRIBUTION_FUNCTIONS)

    def _computed(self, shapes: Array, levels: Array) -> Array:
        function = functools.partial(self._invert if self._inverted else self.law.ppf, levels)
        batches = (shapes[i : i + _TOGETHER] for i in range(0, len(shapes), _TOGETHER))
        return np.vstack([guarded(function, list(b.T[..., None]), len(levels)) for b in batches])

    def _invert(self, levels: Array, *shapes: Array) -> Array:
        low, high = np.broadcast_arrays(*map(np.ravel, self.law.support(*shapes)))
        out, valid = np.full((len(low), len(levels)), np.nan), ~np.isnan(low)
        own = DISTRIBUTION_FUNCTIONS.get(self.name)
        by_density = own is None and self._defines("_pdf", "_logpdf")
        function: Any = own or (
            LOG_DENSITIES.get(self.name, self.law.logpdf) if by_density else self.law.cdf
        )
        if valid.any():
            chosen = [shape[valid] for shape in shapes]
            ends = low[valid], high[valid]
            out[valid] = inversion.quantiles(
                lambda z: function(z, *chosen), by_density, *ends, levels
            )
        return out

    def _defines(self, *methods: str) -> bool:
        return any(
            getattr(type(self.law), m) is not getattr(stats.rv_continuous, m) for m in methods
        )

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        if self._defines("_rvs") or not self._inverted:
            return super().draw(values, size, rng)
        shapes = np.array([[values[name] for name in self.shapes]], float)
        return values["loc"] + values["scale"] * self._computed(shapes, rng.random(size)).T

    def candidates(self, rows: Array) -> Array:
        held = {p.name: p.held for p in self.space.parameters if p.held is not None}
        plain = (rows[:, 0] - held.get("loc", 0.0)) / held.get("scale", 1.0)
        shapes = starts.shapes(
            self.name, self.space.parameters[:-2], plain, self.fixed, self.is_expensive
        )
        unit = self._unit(shapes, starts.LEVELS)
        return self._encoded(starts.matched(shapes, unit, rows[:, 0], held))

    def promising(self, thetas: Array, losses: Array) -> Array:
        """Along a single shape, also the best of a second valley, if that is nearly as low."""
        best = super().promising(thetas, losses)
        if sum(name not in self.fixed for name in self.shapes) != 1 or not len(best):
            return best
        order = np.lexsort([losses, thetas[:, 0]])
        order = order[np.unique(thetas[order, 0], return_index=True)[1]]
        profile = np.r_[np.inf, losses[order], np.inf]
        lows = order[(profile[1:-1] < profile[:-2]) & (profile[1:-1] < profile[2:])]
        lows = lows[~np.isin(lows, best) & (losses[lows] < _NEARLY * losses[best[0]])]
        return np.r_[best, lows[np.argsort(losses[lows])[:1]]]
