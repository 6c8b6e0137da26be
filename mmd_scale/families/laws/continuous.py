"""A continuous family as a plain law, whose points are its quantiles at a quadrature's nodes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.arrays import pick
from mmd_scale.families.from_scipy import ScipyFamily
from mmd_scale.families.laws import starts
from mmd_scale.families.laws.base import FamilyLaw
from mmd_scale.families.laws.shape_series import TERMS, Memory, along_one_shape
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.models.units import Standardization
from mmd_scale.types import Array

# These hold loc at 0 and scale at 1 by default, since they are on a fixed interval, or their shapes
# already are the ends of their support.
_STANDARD = ("beta", "ksone", "kstwo", "loguniform", "reciprocal")
# The relative error that a series in a shape may have, for quantiles from a formula and from a
# table. A table's own error is about 1e-5, so its series need not be as close.
_SERIES_ERROR, _SERIES_ERROR_OF_A_TABLE = 1e-10, 1e-7
# A second valley is followed if its loss, which is negative, has this share of the best one's size.
_NEARLY_AS_LOW = 0.99


class Continuous(FamilyLaw, QuantileModel):
    """A continuous plain law. It keeps the quantiles of shapes that it is asked for again."""

    def __init__(self, family: ScipyFamily, fixed: Mapping[str, Any], d: int) -> None:
        super().__init__(family, fixed, d)
        self._memory = Memory()
        self.is_expensive = family.is_inverted and len(self.shapes) > 1

    def held_by_default(self) -> dict[str, float]:
        if self.name in _STANDARD:
            return {"loc": 0.0, "scale": 1.0}
        low, high = self.family.ends
        is_on_a_half_line = math.isinf(low) != math.isinf(high)
        return {"loc": 0.0} if is_on_a_half_line else {}

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [*self.family.shape_parameters(), units.location(), units.scale()]

    def quantiles(self, values: Values, levels: Array) -> Array:
        return self.quantiles_at(values, levels, np.arange(len(levels)))

    def quantiles_at(self, values: Values, levels: Array, places: Array) -> Array:
        table, rows = self._standard_quantiles(values, levels)
        y = table.take(rows[:, None] * len(levels) + places) * values["scale"][:, None]
        y += values["loc"][:, None]
        return y

    def _standard_quantiles(self, values: Values, levels: Array) -> tuple[Array, Array]:
        """Return a table of the quantiles at loc 0 and scale 1, and each theta's row in it."""
        columns = [values[name] for name in self.shapes]
        shapes = np.column_stack(columns) if columns else np.empty((1, 0))
        free = [k for k, name in enumerate(self.shapes) if name not in self.fixed]
        if len(free) == 1 and len(shapes) >= TERMS and not self.space.integer.any():
            return self._by_series(shapes, free[0], levels)
        table = self._remembered(shapes if free else shapes[:1], levels)
        return table, np.arange(len(table))

    def _by_series(self, shapes: Array, free: int, levels: Array) -> tuple[Array, Array]:
        """Return ``_standard_quantiles`` for many sets of shapes that differ in column ``free``."""
        parameter = self.space.parameters[free]
        is_free = np.arange(shapes.shape[1]) == free

        def with_held_shapes(free_shape: Array) -> Array:
            return np.where(is_free, free_shape[:, None], shapes[0])

        def exact_quantiles(coordinates: Array) -> Array:
            all_shapes = with_held_shapes(parameter.decode(coordinates))
            return self.family.standard_quantiles(all_shapes, levels)

        distinct, rows = np.unique(shapes[:, free], return_inverse=True)
        table = np.empty((len(distinct), len(levels)))
        served = along_one_shape(
            exact_quantiles,
            parameter.encode(distinct)[:, 0],
            out=table,
            memory=self._memory,
            key=hash(levels.tobytes()),
            error=_SERIES_ERROR_OF_A_TABLE if self.family.is_inverted else _SERIES_ERROR,
        )
        if not served.all():
            table[~served] = self._remembered(with_held_shapes(distinct[~served]), levels)
        return table, rows

    def _remembered(self, shapes: Array, levels: Array) -> Array:
        """Return the family's standard quantiles, which a step in loc or scale asks for again."""
        levels_key = hash(levels.tobytes())
        keys = [(levels_key, row.tobytes()) for row in shapes]
        by_key = {key: self._memory.get(key) for key in keys}
        missing = {key: row for key, row in zip(keys, shapes, strict=True) if by_key[key] is None}
        if missing:
            computed = self.family.standard_quantiles(np.array(list(missing.values())), levels)
            by_key |= zip(missing, computed, strict=True)
            self._memory.keep(by_key)
        return np.array([by_key[key] for key in keys])

    def candidates_by_group(self, samples: Array) -> Array:
        """Return a grid of shapes three times over, each time with another loc and scale."""
        held = {
            p.name: np.reshape(p.held, (-1, 1)) for p in self.space.parameters if p.held is not None
        }
        x = np.sort(samples[..., 0])
        standard_x = (x - held.get("loc", 0.0)) / held.get("scale", 1.0)
        parameters = self.space.parameters[: len(self.shapes)]
        shapes = starts.shapes(self.name, parameters, standard_x, self.fixed, self.is_expensive)
        flat_shapes = {name: values.ravel() for name, values in shapes.items()}
        with np.errstate(all="ignore"):
            table, rows = self._standard_quantiles(flat_shapes, starts.QUARTILES)
        grid_shape = next(iter(shapes.values()), x[:, :1]).shape  # (groups, sets of shapes)
        quartiles = np.broadcast_to(table[rows], (math.prod(grid_shape), 3)).reshape(*grid_shape, 3)
        return self.space.encode_by_group(starts.matched(shapes, quartiles, x, held))

    def promising(self, thetas: Array, losses: Array) -> Array:
        """Return the places of the best candidates, with one more along a single free shape.

        That is the best of a second valley, if it is nearly as low, and otherwise -1.
        """
        best = super().promising(thetas, losses)
        if sum(name not in self.fixed for name in self.shapes) != 1:
            return best
        # The profile is each shape's least loss over its three locs and scales, in rising shapes.
        by_shape = losses.reshape(len(losses), 3, -1)
        shape_count = by_shape.shape[2]
        places = by_shape.argmin(axis=1) * shape_count + np.arange(shape_count)
        places = pick(places, np.argsort(pick(thetas[..., 0], places), axis=1, kind="stable"))
        profile = pick(losses, places)
        padded = np.pad(profile, ((0, 0), (1, 1)), constant_values=np.inf)
        valleys = (profile < padded[:, :-2]) & (profile < padded[:, 2:])
        valleys &= (places[..., None] != best[:, None]).all(axis=2)
        valleys &= profile < _NEARLY_AS_LOW * losses.min(axis=1, keepdims=True)
        second = pick(places, np.where(valleys, profile, np.inf).argmin(axis=1))
        return np.c_[best, np.where(valleys.any(axis=1), second, -1)]
