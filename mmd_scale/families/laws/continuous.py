"""SciPy's continuous families, by quadrature through the quantile function."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.arrays import pick
from mmd_scale.families.distributions import shape_parameters
from mmd_scale.families.laws import starts
from mmd_scale.families.laws.base import ScipyLaw
from mmd_scale.families.laws.shape_series import TERMS, Memory, along_one_shape
from mmd_scale.families.quantiles import defines, is_inverted, unit_quantiles
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.models.units import Standardization
from mmd_scale.types import Array

# These are on a fixed interval, or their shapes already are the ends of their support.
_STANDARD = ("beta", "ksone", "kstwo", "loguniform", "reciprocal")
_REMEMBERED = 4096  # sets of shapes
_NEARLY = 0.99  # of a loss, which is negative


class Continuous(ScipyLaw, QuantileModel):
    def __init__(self, law: Any, fixed: Mapping[str, Any], d: int) -> None:
        super().__init__(law, fixed, d)
        self._memory = Memory()
        self.inverted = is_inverted(law)
        self.is_expensive = self.inverted and len(self.shapes) > 1

    def held_by_default(self) -> dict[str, float]:
        if self.name in _STANDARD:
            return {"loc": 0.0, "scale": 1.0}
        return {"loc": 0.0} if math.isinf(self.law.a) != math.isinf(self.law.b) else {}

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [*shape_parameters(self.law, 1.0), units.location(), units.scale()]

    def quantiles(self, values: Values, levels: Array) -> Array:
        return self.quantiles_at(values, levels, np.arange(len(levels)))

    def quantiles_at(self, values: Values, levels: Array, places: Array) -> Array:
        table, rows = self._unit(values, levels)
        y = table.take(rows[:, None] * len(levels) + places) * values["scale"][:, None]
        y += values["loc"][:, None]
        return y

    def _unit(self, values: Values, levels: Array) -> tuple[Array, Array]:
        """Return a table of the quantiles at loc 0 and scale 1, and each theta's row in it."""
        columns = [values[name] for name in self.shapes]
        shapes = np.column_stack(columns) if columns else np.empty((1, 0))
        free = [k for k, name in enumerate(self.shapes) if name not in self.fixed]
        if len(free) != 1 or len(shapes) < TERMS or self.space.integer.any():
            table = self._remembered(shapes if free else shapes[:1], levels)
            return table, np.arange(len(table))
        parameter = self.space.parameters[free[0]]

        def with_free(shape: Array) -> Array:
            return np.where(np.arange(len(columns)) == free[0], shape[:, None], shapes[0])

        distinct, rows = np.unique(shapes[:, free[0]], return_inverse=True)
        table = np.empty((len(distinct), len(levels)))
        served = along_one_shape(
            lambda coordinates: unit_quantiles(
                self.law, with_free(parameter.decode(coordinates)), levels
            ),
            parameter.encode(distinct)[:, 0],
            table,
            self._memory,
            hash(levels.tobytes()),
            1e-7 if self.inverted else 1e-10,
        )
        if not served.all():
            table[~served] = self._remembered(with_free(distinct[~served]), levels)
        return table, rows

    def _remembered(self, shapes: Array, levels: Array) -> Array:
        """Return ``unit_quantiles``, which a difference in loc or scale asks for again."""
        grid = hash(levels.tobytes())
        keys = [(grid, row.tobytes()) for row in shapes]
        by_key = {key: self._memory.get(key) for key in keys}
        new = {key: row for key, row in zip(keys, shapes, strict=True) if by_key[key] is None}
        if new:
            fresh = unit_quantiles(self.law, np.array(list(new.values())), levels)
            by_key |= zip(new, fresh, strict=True)
            if len(self._memory) > _REMEMBERED:
                self._memory.clear()
            self._memory.update(by_key)
        return np.array([by_key[key] for key in keys])

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        if defines(self.law, "_rvs") or not self.inverted:
            return super().draw(values, size, rng)
        shapes = np.array([[values[name] for name in self.shapes]], float)
        return (
            values["loc"] + values["scale"] * unit_quantiles(self.law, shapes, rng.random(size)).T
        )

    def candidates_by_group(self, samples: Array) -> Array:
        """Return a grid of shapes three times over, each time with another loc and scale."""
        held = {
            p.name: np.reshape(p.held, (-1, 1)) for p in self.space.parameters if p.held is not None
        }
        x = np.sort(samples[..., 0])
        plain = (x - held.get("loc", 0.0)) / held.get("scale", 1.0)
        parameters = self.space.parameters[:-2]
        shapes = starts.shapes(self.name, parameters, plain, self.fixed, self.is_expensive)
        with np.errstate(all="ignore"):
            table, rows = self._unit({k: each.ravel() for k, each in shapes.items()}, starts.LEVELS)
        shape = next(iter(shapes.values()), x[:, :1]).shape
        unit = np.broadcast_to(table[rows], (math.prod(shape), 3)).reshape(*shape, 3)
        return self.space.encode_by_group(starts.matched(shapes, unit, x, held))

    def promising(self, thetas: Array, losses: Array) -> Array:
        """Return the places of the best candidates, with one more along a single free shape.

        That is the best of a second valley, if it is nearly as low, and otherwise -1.
        """
        best = super().promising(thetas, losses)
        if sum(name not in self.fixed for name in self.shapes) != 1:
            return best
        by_shape = losses.reshape(len(losses), 3, -1)
        places = by_shape.argmin(axis=1) * by_shape.shape[2] + np.arange(by_shape.shape[2])
        places = pick(places, np.argsort(pick(thetas[..., 0], places), axis=1, kind="stable"))
        profile = pick(losses, places)
        beside = np.pad(profile, ((0, 0), (1, 1)), constant_values=np.inf)
        valleys = (profile < beside[:, :-2]) & (profile < beside[:, 2:])
        valleys &= (places[..., None] != best[:, None]).all(axis=2)
        valleys &= profile < _NEARLY * losses.min(axis=1, keepdims=True)
        second = pick(places, np.where(valleys, profile, np.inf).argmin(axis=1))
        return np.c_[best, np.where(valleys.any(axis=1), second, -1)]
