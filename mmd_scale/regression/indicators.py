"""The indicators among some covariates, and how the other columns differ between their levels.

An indicator is a column with two values, such as a factor's dummy. Every array has a first axis of
groups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import median
from mmd_scale.regression.starts import FAR, graded, least_absolute
from mmd_scale.types import Array

_LEAST_ROWS = 3  # at each value of an indicator, so that two good rows can outvote a wild one
_ROUNDING = 1e-12  # a variance under this share of the mean square is that of equal numbers


class Indicators(NamedTuple):
    """Some rows' ``gaps`` (groups, rows, columns) from their ``medians`` (groups, 1, columns).

    ``is_indicator`` (groups, columns) marks the columns that are indicators.
    """

    medians: Array
    gaps: Array
    is_indicator: Array

    @classmethod
    def among(cls, x: Array) -> Indicators:
        """Return the indicators among covariates of shape (groups, rows, columns)."""
        at_the_lowest = (x == x.min(axis=1, keepdims=True)).sum(axis=1)
        are_common = np.minimum(at_the_lowest, x.shape[1] - at_the_lowest) >= _LEAST_ROWS
        medians = median(x, axis=1, keepdims=True)
        return cls(medians, np.clip(x - medians, -FAR, FAR), ~graded(x) & are_common)

    @property
    def constant_within_a_level(self) -> Array:
        """A mask of the columns that are constant at a value of an indicator, as x:f[b] is."""
        if not self.is_indicator.any():
            return self.is_indicator
        is_lowest = self.gaps == self.gaps.min(axis=1, keepdims=True)
        levels = (np.dstack([is_lowest, ~is_lowest]) & np.tile(self.is_indicator, 2)[:, None]).mT
        counts = levels.sum(axis=2, keepdims=True)
        shares = levels / np.maximum(counts, 1)
        means, mean_squares = shares @ self.gaps, shares @ self.gaps**2
        is_constant = mean_squares - means**2 <= _ROUNDING * mean_squares
        return (is_constant & (counts > 0)).any(axis=1)

    def effects(self, columns: Array) -> Array:
        """Return the slopes of the ``columns`` in a mask on the indicators, by least deviations.

        Entry [g, i, c] of the result is the slope of column c on indicator i in group g, or 0.
        """
        groups, _, d = self.gaps.shape
        effects = np.zeros((groups, d, d))
        group, column = np.nonzero(columns & self.is_indicator.any(axis=1, keepdims=True))
        if len(group):
            y = self.gaps[group, :, column]
            used = np.flatnonzero(self.is_indicator.any(axis=0))
            indicators = (self.gaps * self.is_indicator[:, None])[..., used]
            design = np.dstack([np.ones(y.shape), indicators[group]])
            coefficients = least_absolute(design, y, np.ones(y.shape)[:, None])
            effects[group[:, None], used, column[:, None]] = coefficients[:, 0, 1:]
        return effects
