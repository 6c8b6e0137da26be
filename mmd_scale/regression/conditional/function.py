"""A user's function as a map from a flat vector of entries to each row's predictors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.arrays import diagonal
from mmd_scale.design.decoding import Decoder
from mmd_scale.families.family import Family
from mmd_scale.families.of_a_law import coordinates_of
from mmd_scale.models.conditional import Conditional
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: What a function may raise at values that a search tries, which then count as impossible.
FAILURES = (ArithmeticError, ValueError, RuntimeError)
# From this many rows the arithmetic costs as much as a call, so one call for a batch saves little.
_MANY_ROWS = 2048
_ROUNDING = 2e-15  # a smaller relative change in a value is only rounding error


@contextmanager
def quietly() -> Iterator[None]:
    """Silence NumPy's floating-point errors and all warnings, while a user's function runs."""
    with np.errstate(all="ignore"), ignoring_warnings():
        yield


@dataclass(frozen=True)
class LawFunction:
    """A user's function, from flat entries and covariates to each row's predictors.

    The entries are all the numbers of the user's parameters, in one vector. A predictor is one of
    the law's parameters, on its link's scale.

    Entries have the shape (batch, entries), and covariates (rows, d) or (batch, rows, d).

    If the function ``broadcasts``, a whole batch takes one call, with parameters for each row.
    ``typical_row`` has each covariate's median, which the function is sure to know, once rows have
    been read. ``first_law`` has the law's arguments for the first row at values near the start, by
    which a store can tell that the function has changed.
    """

    definition: Conditional
    family: Family
    decoder: Decoder
    broadcasts: bool
    typical_row: tuple[float, ...] = ()
    first_law: tuple[float, ...] = ()

    @cached_property
    def start(self) -> Array:
        """The user's starting values, as one vector of entries."""
        return np.concatenate([np.ravel(value) for value in self.definition.start.values()])

    @cached_property
    def ends(self) -> Array:
        """The entries' lower and upper bounds, of shape (2, entries)."""
        parameters = self.definition.parameters()
        return np.array([p.range(()) for p in parameters for _ in range(math.prod(p.shape))]).T

    def named(self, entries: Array) -> dict[str, Any]:
        """Return one vector of entries by name."""
        by_name = {}
        first = 0
        for name, value in self.definition.start.items():
            flat = entries[first : first + value.size]
            first += value.size
            by_name[name] = flat.reshape(value.shape).copy()[()]
        return by_name

    def trials(self, x: Array) -> Array:
        """Return each row's number of trials, which cannot depend on the parameters."""
        with quietly():
            law = self.definition(self.named(self.start), self._table(x))
        trials = np.asarray(law.arguments["n"], float)
        return np.broadcast_to(trials, math.prod(x.shape[:-1])).reshape(x.shape[:-1])

    def predictors(self, entries: Array, x: Array) -> Array:
        """Return the predictors as (predictors, batch, rows), NaN where the function has none."""
        entries = np.clip(entries, *self.ends)
        count, n = len(entries), x.shape[-2]
        predictors = np.full((len(self.family.parts), count, n), np.nan)
        with quietly():
            if self.broadcasts and count > 1 and n < _MANY_ROWS:
                params = dict(zip(self.definition.start, entries.T.repeat(n, axis=1), strict=True))
                table = self._table(np.broadcast_to(x, (count, *x.shape[-2:])))
                if self._fill(predictors.reshape(len(predictors), -1), params, table):
                    return predictors
            for k, values in enumerate(entries):
                params = self.named(values)
                table = self._table(x[k] if x.ndim > 2 else x)
                self._fill(predictors[:, k], params, table)
        return predictors

    def _table(self, x: Array) -> Array | pd.DataFrame:
        """Return the covariates of all the rows, in the form that the user's function takes."""
        return self.decoder(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))

    def _fill(self, out: Array, params: dict[str, Any], table: Array | pd.DataFrame) -> bool:
        """Write the predictors of one call, and return whether it gave any."""
        try:
            arguments = self.definition(params, table).arguments
        except FAILURES:
            return False
        for k, predictor in enumerate(self._linked(arguments)):
            out[k] = predictor
        return True

    def _linked(self, arguments: dict[str, Any]) -> list[Array]:
        """Return a law's parameters on their links' scales, from SciPy's arguments.

        A complex value, as a root of a negative number is, counts as none.
        """
        arrays = {name: np.asarray(value) for name, value in arguments.items()}
        for name, array in arrays.items():
            real = (
                np.where(array.imag == 0, array.real, np.nan) if array.dtype.kind == "c" else array
            )
            arrays[name] = real.astype(float, copy=False)
        return coordinates_of(self.family, arrays)

    def slopes(
        self,
        entries: Array,
        steps: Array,
        x: Array,
        view: Callable[[Array], Array] | None = None,
        at: Array | None = None,
    ) -> Array:
        """Return the derivatives of the predictors, or of a ``view`` of them, on a last axis.

        They are differences over the ``steps`` (batch, entries, entries), of which each moves its
        own entry and perhaps earlier ones. They are central, or one-sided from the value ``at`` the
        entries. An entry whose steps are all 0 is left out, and its derivative is 0.
        """
        used = np.flatnonzero(diagonal(steps).any(axis=0))
        low, high = self.ends
        moves = steps[:, used].swapaxes(0, 1)
        if at is None:
            points = np.clip([entries + moves, entries - moves], low, high)
        else:
            inside = (entries + moves <= high).all(axis=2, keepdims=True)
            points = np.clip(np.where(inside, entries + moves, entries - moves), low, high)[None]
        values = self._predictors_near(entries, points, x)
        origins = points[1] if at is None else entries
        widths = (points[0] - origins)[..., used].swapaxes(0, 1)
        lengths = np.where(diagonal(widths) == 0, 1.0, diagonal(widths))
        # How far each step moves the earlier entries, for a unit of its own.
        dragged = np.tril(widths / lengths[..., None], -1)
        with np.errstate(all="ignore"):
            values = np.moveaxis(view(values) if view else values, (-4, -3), (0, -1))
            first, second = values[0], values[1] if at is None else at[..., None]
            change = first - second
            changed = np.isfinite(change) & (np.abs(change) > _ROUNDING * np.abs(first))
            change = np.where(changed, change, 0.0) / lengths[:, None]
            for j in np.flatnonzero(dragged.any(axis=(0, 2))):
                change[..., j] -= np.vecdot(change, dragged[:, None, j])
        slopes = np.zeros((*change.shape[:-1], entries.shape[1]))
        slopes[..., used] = np.where(np.isfinite(change), change, 0.0)
        return slopes

    def _predictors_near(self, entries: Array, points: Array, x: Array) -> Array:
        """Return the predictors at ``points`` (sides, moves, batch, entries), near the entries.

        The shape is (predictors, sides, moves, batch, rows). A function that gives its own
        derivatives is linearised at the entries, and not called at the points.
        """
        shape = (len(self.family.parts), *points.shape[:-1], x.shape[-2])
        if not self.definition.differentiable:
            x = np.tile(x, (math.prod(points.shape[:2]), 1, 1)) if x.ndim > 2 else x
            return self.predictors(points.reshape(-1, points.shape[-1]), x).reshape(shape)
        predictors = np.empty(shape)
        with quietly():
            for j, values in enumerate(entries):
                table = self._table(x[j] if x.ndim > 2 else x)
                law, slopes = self.definition.linearised(self.named(values), table)
                moves = points[:, :, j] - values
                moved = {name: law.arguments[name] + moves @ each for name, each in slopes.items()}
                for k, predictor in enumerate(self._linked(moved)):
                    predictors[k, :, :, j] = predictor
        return predictors
