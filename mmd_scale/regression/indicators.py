"""The indicators among some covariates, and how the other columns differ between their levels.

An indicator is a column with two values, such as a factor's dummy. Every array has a first axis of
groups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import median
from mmd_scale.regression.starts import FAR, least_absolute
from mmd_scale.types import Array

_LEAST_ROWS = 3  # at each value of an indicator, so that two good rows can outvote a wild one
_ROUNDING = 1e-12  # a variance under this share of the mean square is that of equal numbers


class Indicators(NamedTuple):
    """Some rows' ``gaps`` (groups, rows, columns) from their ``medians`` (groups, 1, columns).

    ``mask`` (groups, columns) marks the columns that are indicators.
    """

    medians: Array
    gaps: Array
    mask: Array

    @classmethod
    def among(cls, x: Array) -> Indicators:
        """Return the indicators among covariates of shape (groups, rows, columns)."""
        at_the_lowest = (x == x.min(axis=1, keepdims=True)).sum(axis=1)
        at_the_highest = (x == x.max(axis=1, keepdims=True)).sum(axis=1)
        has_two_values = at_the_lowest + at_the_highest == x.shape[1]
        are_common = np.minimum(at_the_lowest, at_the_highest) >= _LEAST_ROWS
        medians = median(x, axis=1, keepdims=True)
        return cls(medians, np.clip(x - medians, -FAR, FAR), has_two_values & are_common)

    @property
    def products(self) -> Array:
        """A mask of the columns that are constant at a value of an indicator, as x:f[b] is."""
        if not self.mask.any():
            return self.mask
        is_lowest = self.gaps == self.gaps.min(axis=1, keepdims=True)
        levels = (np.dstack([is_lowest, ~is_lowest]) & np.tile(self.mask, 2)[:, None]).mT
        counts = levels.sum(axis=2, keepdims=True)
        shares = levels / np.maximum(counts, 1)
        means, mean_squares = shares @ self.gaps, shares @ self.gaps**2
        is_constant = mean_squares - means**2 <= _ROUNDING * mean_squares
        return (is_constant & (counts > 0)).any(axis=1)

    def effects(self, columns: Array) -> Array:
        """Return the slopes of the ``columns`` in a mask on the indicators, by least deviations.

        The result has the shape (groups, columns, columns), with an indicator's slopes in its row.
        """
        groups, _, d = self.gaps.shape
        effects = np.zeros((groups, d, d))
        group, column = np.nonzero(columns & self.mask.any(axis=1, keepdims=True))
        if len(group):
            y = self.gaps[group, :, column]
            design = np.dstack([np.ones(y.shape), (self.gaps * self.mask[:, None])[group]])
            coefficients = least_absolute(design, y, np.ones(y.shape)[:, None])
            effects[group, :, column] = coefficients[:, 0, 1:]
        return effects
