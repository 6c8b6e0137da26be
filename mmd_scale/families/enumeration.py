"""Counts whose distribution function SciPy would add up one row at a time.

The masses are computed at nodes. Those are every count up to 2,048, and then counts a thousandth
apart, between which a mass is taken as linear. That is right to a millionth of the tail.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from mmd_scale.arrays import TINY, cuts, pick
from mmd_scale.families.family import LARGEST_COUNT, ROUNDING, Family, PartValues
from mmd_scale.types import Array

# The gap from a node to the next is its count over this, rounded down, and at least 1.
_FINENESS = 1024
# The counts up to which a quantile is looked for, in turn. They affect only the time.
_SEARCH_ENDS = (2**6, 2**9, 2**13, 2**20, LARGEST_COUNT)


@functools.cache
def _nodes() -> Array:
    """Return the counts at which masses are computed, from 0 to past ``LARGEST_COUNT``."""
    nodes = [0]
    while nodes[-1] < LARGEST_COUNT:
        nodes.append(nodes[-1] + max(nodes[-1] // _FINENESS, 1))
    return np.array(nodes, float)


def _nodes_up_to(end: float) -> Array:
    """Return the nodes from 0 to just past ``end``."""
    return _nodes()[: np.searchsorted(_nodes(), end) + 2]


class _Masses(NamedTuple):
    """Each law's ``counts`` and their ``masses``, of shape (laws, nodes)."""

    counts: Array
    masses: Array

    @property
    def steps(self) -> Array:
        """The mass of each node's count and of those since the node before."""
        before = np.pad(self.masses[:, :-1], [(0, 0), (1, 0)])
        widths = np.diff(self.counts, prepend=-1)
        return (widths * (self.masses + before) + self.masses - before) / 2

    def _from_last_node(self, y: Array) -> tuple[Array, Array]:
        """Return the place of the last node up to each y, and the mass from there to y."""
        place = np.clip((self.counts <= y[:, None]).sum(axis=1) - 1, 0, self.counts.shape[1] - 2)
        low, high = (pick(self.counts, place + k) for k in (0, 1))
        first, second = (pick(self.masses, place + k) for k in (0, 1))
        steps = np.clip(y, low, high) - low
        slope = (second - first) / np.maximum(high - low, 1)
        return place, steps * first + slope * steps * (steps + 1) / 2

    def below(self, y: Array) -> Array:
        """Return each law's chance of a count of at most its y."""
        place, part = self._from_last_node(y)
        return pick(self.steps.cumsum(axis=1), place) + part

    def above(self, y: Array) -> Array:
        """Return each law's chance of a count over its y."""
        place, part = self._from_last_node(y)
        return pick(self.steps[:, ::-1].cumsum(axis=1)[:, ::-1], place + 1) - part

    def quantile(self, chances: Array) -> Array:
        """Return the least count with each chance, or NaN where the nodes do not reach it."""
        steps = self.steps
        chances = chances - ROUNDING
        totals = steps.cumsum(axis=1)
        place = np.minimum((totals < chances[:, None]).sum(axis=1), totals.shape[1] - 1)
        width = pick(np.diff(self.counts, prepend=-1), place)
        excess = pick(totals, place) - chances
        back = np.floor(width * excess / np.maximum(pick(steps, place), TINY))
        return np.where(excess >= 0, pick(self.counts, place) - np.minimum(back, width - 1), np.nan)


class Enumerated(Family):
    """A family of counts whose distribution function adds up the masses of many rows at once."""

    def below(self, y: Array, values: PartValues, trials: Any) -> Array:
        chances = self._by_row(_Masses.below, np.floor(y), y, values, trials)
        last = LARGEST_COUNT if trials is None else trials
        return np.select([y < 0, y >= last], [0.0, 1.0], np.minimum(chances, 1.0))

    def above(self, y: Array, values: PartValues, trials: Any) -> Array:
        chances = self._by_row(_Masses.above, np.floor(y), LARGEST_COUNT, values, trials)
        return np.where(y < 0, 1.0, np.clip(chances, 0.0, 1.0))

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        """Return the counts that have some normal scores.

        Most quantiles are small, so the masses are added up further only where they must be.
        """
        chances, limits, *values = np.broadcast_arrays(
            ndtr(scores), LARGEST_COUNT if trials is None else trials, *values
        )
        quantiles = np.full(chances.shape, np.nan)
        finite = np.isfinite(chances + sum(values))
        for end in _SEARCH_ENDS:
            unsolved = finite & np.isnan(quantiles)
            laws = [each[unsolved] for each in values], None if trials is None else limits[unsolved]
            quantiles[unsolved] = self._by_row(_Masses.quantile, chances[unsolved], end, *laws)
        return np.where(finite & np.isnan(quantiles), limits, quantiles)

    def _by_row(
        self, method: Callable[..., Array], at: Array, ends: Any, values: PartValues, trials: Any
    ) -> Array:
        """Return ``method(masses, at)`` for each row, where ``method`` is one of ``_Masses``.

        A row's masses are computed for the counts from 0 to at least its entry of ``ends``.
        """
        given = np.broadcast_arrays(at, ends, LARGEST_COUNT if trials is None else trials, *values)
        at, ends, limits, *values = map(np.ravel, given)
        # Rows whose ends have as many binary digits are added up together.
        ends = 2 ** np.ceil(np.log2(np.clip(np.nan_to_num(ends), 1, np.maximum(limits, 1))))
        results = np.empty(len(at))
        for end in np.unique(ends):
            rows = np.flatnonzero(ends == end)
            for cut in cuts(len(rows), 2 * len(_nodes_up_to(end))):
                some = rows[cut]
                their_trials = None if trials is None else limits[some, None]
                masses = self._masses(end, [each[some, None] for each in values], their_trials)
                results[some] = method(masses, at[some])
        return results.reshape(given[0].shape)

    def _masses(self, end: float, values: PartValues, trials: Any) -> _Masses:
        """Return the masses up to an end. Nodes are as close near the trials as near 0."""
        counts = _nodes_up_to(end)[None]
        if trials is not None and counts[0, -1] > 2 * _FINENESS:
            ends = np.minimum(trials, end)
            nodes, middle = _nodes_up_to(end / 2), ends // 2
            counts = np.hstack([np.minimum(nodes, middle), np.maximum(ends - nodes[::-1], middle)])
        masses = np.exp(self.log_density(counts, values, trials))
        return _Masses(np.broadcast_to(counts, masses.shape), masses)
