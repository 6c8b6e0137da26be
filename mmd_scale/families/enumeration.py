"""Counts whose distribution function SciPy would add up one row at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtr

from mmd_scale.arrays import BUDGET
from mmd_scale.families.family import Family, PartValues
from mmd_scale.types import Array

#: Masses are added up to this count, at a millisecond for each row. Larger ones are outliers.
MOST_COUNTS = 2**13
_FOR_QUANTILES = 2**9  # counts, where no trials end them. They only place the kernel's bins.


class Enumerated(Family):
    """Adds up the masses of many rows at once."""

    def below(self, y: Array, values: PartValues, trials: Any) -> Array:
        def total(counts: Array, totals: Array, at: Array) -> Array:
            return (totals * (counts == np.floor(at))).sum(axis=1)

        beyond = y >= (MOST_COUNTS if trials is None else np.minimum(trials, MOST_COUNTS))
        ends = np.where(beyond, 0, y)
        return np.where(beyond, 1.0, self._by_row(total, y, ends, values, trials))

    def above(self, y: Array, values: PartValues, trials: Any) -> Array:
        return 1 - self.below(y, values, trials)

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        def first(counts: Array, totals: Array, at: Array) -> Array:
            return (totals < at - 1e-12).sum(axis=1)

        ends = _FOR_QUANTILES if trials is None else trials
        return self._by_row(first, ndtr(scores), ends, values, trials)

    def _by_row(
        self, reduce: Callable[..., Array], at: Array, ends: Any, values: PartValues, trials: Any
    ) -> Array:
        """Return ``reduce`` of the counts up to ``ends``, their running masses, and ``at``."""
        given = np.broadcast_arrays(at, ends, *values, 0 if trials is None else trials)
        at, ends, *values, each = (np.ravel(column)[:, None] for column in given)
        # Rows whose ends have as many binary digits are added up together.
        lengths = 2 ** np.ceil(np.log2(np.clip(np.nan_to_num(ends[:, 0]), 0, MOST_COUNTS) + 1))
        out = np.empty(len(at))
        for length in np.unique(lengths):
            rows, counts = np.flatnonzero(lengths == length), np.arange(length)
            for some in np.array_split(rows, -(-len(rows) * int(length) // BUDGET)):
                own = [value[some] for value in values], None if trials is None else each[some]
                totals = np.exp(self.log_density(counts, *own)).cumsum(axis=1)
                out[some] = reduce(counts, np.minimum(totals, 1.0), at[some])
        return out.reshape(given[0].shape)
