"""Outliers with large sampling weights, as where a code such as 9999 fills a row, weight and all.

A fit resists outliers only while they hold a minority of the weight. A few such rows would hold
most of it, so they are given an ordinary weight. So is a row whose weight alone is such a code.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.data.codes import are_nines
from mmd_scale.types import Array

# A heavy outlier is both far and heavy. Tails of real data and of real weights are seldom both.
_FURTHER = 5.0  # it lies over this many times as far from the median as the bulk's furthest row
_HEAVIER = 2.0  # it weighs over this many times the bulk's mean weight
_LEAST_BULK = 0.75  # the least share of the rows in the bulk, so that outliers are a clear minority
# If the mean weight of all rows is this many times that of the sample's bulk, or more, the sample
# is taken to have missed some heavy outliers. It is a rule of thumb, to be above sampling noise.
_MISSED = 1.2


class HeavyOutliers(NamedTuple):
    """The rule that finds heavy outliers, from a sample.

    They lie further than ``reach`` from ``centre`` in some column, and far outweigh the bulk's
    mean, ``usual_weight``. Or else their weight is a code over the other weights' ``weight_reach``.
    ``row_share`` and ``weight_share`` are the far ones' shares of that sample, and ``code`` is the
    largest code among its weights, or 0.
    """

    centre: Array
    reach: Array
    usual_weight: float
    weight_reach: float
    row_share: float = 0.0
    weight_share: float = 0.0
    code: float = 0.0

    @classmethod
    def of(cls, x: Array | None, weights: Array, mean_weight: float) -> HeavyOutliers | None:
        """Return the rule from a sample, or None if there is no sign of heavy outliers.

        ``mean_weight`` is that of all the rows of the data. Without the rows ``x``, none is far.
        """
        x = np.zeros((len(weights), 1)) if x is None else x  # whose reach is infinite
        centre = np.median(x, axis=0)
        distances = np.abs(x - centre)
        reach = np.array([_reach(column) for column in distances.T])
        weight_reach = _reach(weights)
        coded = _are_codes(weights, weight_reach)
        near = (distances <= reach).all(axis=1) & ~coded
        if near.mean() < _LEAST_BULK:
            return None
        outliers = cls(centre, reach, float(weights[near].mean()), weight_reach)
        heavy = outliers.among(x, weights)
        if not heavy.any() and mean_weight < _MISSED * outliers.usual_weight:
            return None
        far = heavy & (distances > reach).any(axis=1)
        weight_share = weights[far].sum() / weights.sum()
        code = weights.max(where=coded, initial=0)
        return outliers._replace(row_share=far.mean(), weight_share=weight_share, code=code)

    def among(self, x: Array, weights: Array) -> Array:
        """Return a mask of the heavy outliers among rows in the user's units, of shape (rows,)."""
        far = (np.abs(x - self.centre) > self.reach).any(axis=1)
        far_and_heavy = far & (weights > _HEAVIER * self.usual_weight)
        return far_and_heavy | _are_codes(weights, self.weight_reach)


def _are_codes(weights: Array, reach: float) -> Array:
    """Return a mask of the weights that are all nines, and lie beyond the others' ``reach``."""
    are_codes = weights > reach
    are_codes[are_codes] = are_nines(weights[are_codes])
    return are_codes


def _reach(distances: Array) -> float:
    """Return ``_FURTHER`` times the distance of the bulk's furthest row.

    That is the first row, past the nearest ``_LEAST_BULK``, whose successor lies so much further.
    """
    outer = np.sort(distances)[int(_LEAST_BULK * len(distances)) :]
    outer = outer[outer > 0]
    before_a_gap = np.r_[outer, np.inf][1:] > _FURTHER * outer
    return float(_FURTHER * outer[before_a_gap].min(initial=np.inf))
