"""Rows whose weights may be as wrong as their values, as where one code fills a whole row.

A law allows for outliers by their share of the weight. A few such rows would be most of it, so they
are given an ordinary weight.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.types import Array

# Such a row lies so many times further out than the bulk's furthest row, and weighs so many times
# the bulk's mean. Tails of real data and of real weights seldom do both at once.
_FURTHER, _HEAVIER = 5.0, 2.0
_LEAST_BULK = 0.75  # of the rows
_MISSED = 1.2  # all the rows' mean weight over a sample's, from which it has missed some heavy rows


class HeavyOutliers(NamedTuple):
    """Rows that lie beyond the ``reach`` of the ``centre``, and far outweigh the ``usual`` row.

    ``row_share`` and ``weight_share`` are what they held of the sample in which they were sought.
    """

    centre: Array
    reach: Array
    usual: float
    row_share: float = 0.0
    weight_share: float = 0.0

    @classmethod
    def of(cls, x: Array, weights: Array, mean_weight: float) -> HeavyOutliers | None:
        """Return those of a sample, or None. ``mean_weight`` is that of all the rows."""
        centre = np.median(x, axis=0)
        distances = np.abs(x - centre)
        reach = np.array([_reach(column) for column in distances.T])
        near = (distances <= reach).all(axis=1)
        if near.mean() < _LEAST_BULK:
            return None
        outliers = cls(centre, reach, float(weights[near].mean()))
        heavy = outliers.among(x, weights)
        if not heavy.any() and mean_weight < _MISSED * outliers.usual:
            return None
        weight_share = weights[heavy].sum() / weights.sum()
        return outliers._replace(row_share=heavy.mean(), weight_share=weight_share)

    def among(self, x: Array, weights: Array) -> Array:
        """Return a mask of them, among rows in the user's units."""
        far = (np.abs(x - self.centre) > self.reach).any(axis=1)
        return far & (weights > _HEAVIER * self.usual)


def _reach(distances: Array) -> float:
    """Return a distance within the first wide gap beyond the bulk, or else beyond all the rows."""
    outer = np.sort(distances)[int(_LEAST_BULK * len(distances)) :]
    outer = outer[outer > 0]
    before_a_gap = np.r_[outer, np.inf][1:] > _FURTHER * outer
    return float(_FURTHER * outer[before_a_gap].min(initial=np.inf))
