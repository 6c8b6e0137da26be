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
    """The ``counts`` at each law's nodes, and their ``masses``, both of shape (laws, nodes)."""

    counts: Array
    masses: Array

    @property
    def jumps(self) -> Array:
        """The rise of the distribution function to each node from the node before."""
        before = np.pad(self.masses[:, :-1], [(0, 0), (1, 0)])
        widths = np.diff(self.counts, prepend=-1)
        # The sum of a linear mass over the counts after one node, up to and including the next.
        return (widths * (self.masses + before) + self.masses - before) / 2

    def _from_last_node(self, y: Array) -> tuple[Array, Array]:
        """Return the index of the last node up to y, and the mass of the counts after it to y."""
        place = np.clip((self.counts <= y[:, None]).sum(axis=1) - 1, 0, self.counts.shape[1] - 2)
        low, high = pick(self.counts, place), pick(self.counts, place + 1)
        low_mass, high_mass = pick(self.masses, place), pick(self.masses, place + 1)
        distance = np.clip(y, low, high) - low
        slope = (high_mass - low_mass) / np.maximum(high - low, 1)
        return place, distance * low_mass + slope * distance * (distance + 1) / 2

    def cdf(self, y: Array) -> Array:
        """Return each law's chance of a count of at most its y."""
        place, past_the_node = self._from_last_node(y)
        return pick(self.jumps.cumsum(axis=1), place) + past_the_node

    def sf(self, y: Array) -> Array:
        """Return each law's chance of a count over its y."""
        place, past_the_node = self._from_last_node(y)
        upper_tails = self.jumps[:, ::-1].cumsum(axis=1)[:, ::-1]
        return pick(upper_tails, place + 1) - past_the_node

    def quantile(self, chances: Array) -> Array:
        """Return the least count with each chance, or NaN where the nodes do not reach it."""
        jumps = self.jumps
        chances = chances - ROUNDING
        totals = jumps.cumsum(axis=1)
        place = np.minimum((totals < chances[:, None]).sum(axis=1), totals.shape[1] - 1)
        width = pick(np.diff(self.counts, prepend=-1), place)
        # The first node to reach the chance may overshoot it. Its jump is taken as evenly spread.
        excess = pick(totals, place) - chances
        counts_back = np.floor(width * excess / np.maximum(pick(jumps, place), TINY))
        quantiles = pick(self.counts, place) - np.minimum(counts_back, width - 1)
        return np.where(excess >= 0, quantiles, np.nan)


class Enumerated(Family):
    """A family of counts whose distribution function adds up the masses of many rows at once."""

    def cdf(self, y: Array, values: PartValues, trials: Array | float | None) -> Array:
        chances = self._by_row(_Masses.cdf, np.floor(y), y, values, trials)
        last = LARGEST_COUNT if trials is None else trials
        return np.select([y < 0, y >= last], [0.0, 1.0], np.minimum(chances, 1.0))

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        chances = self._by_row(_Masses.sf, np.floor(y), LARGEST_COUNT, values, trials)
        return np.where(y < 0, 1.0, np.clip(chances, 0.0, 1.0))

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        """Return the least count whose distribution function reaches Φ(score).

        Most quantiles are small, so the masses are added up further only where they must be.
        """
        chances, largest_counts, *values = np.broadcast_arrays(
            ndtr(scores), LARGEST_COUNT if trials is None else trials, *values
        )
        quantiles = np.full(chances.shape, np.nan)
        finite = np.isfinite(chances + sum(values))
        for end in _SEARCH_ENDS:
            unsolved = finite & np.isnan(quantiles)
            their_values = [value[unsolved] for value in values]
            their_trials = None if trials is None else largest_counts[unsolved]
            quantiles[unsolved] = self._by_row(
                _Masses.quantile, chances[unsolved], end, their_values, their_trials
            )
        return np.where(finite & np.isnan(quantiles), largest_counts, quantiles)

    def _by_row(
        self,
        method: Callable[..., Array],
        at: Array,
        ends: Array | float,
        values: PartValues,
        trials: Array | float | None,
    ) -> Array:
        """Return ``method(masses, at)`` for each row, where ``method`` is one of ``_Masses``.

        A row's masses are computed for the counts from 0 to at least its entry of ``ends``.
        """
        given = np.broadcast_arrays(at, ends, LARGEST_COUNT if trials is None else trials, *values)
        at, ends, largest_counts, *values = map(np.ravel, given)
        ends = np.clip(np.nan_to_num(ends), 1, np.maximum(largest_counts, 1))
        # Ends are rounded up to a power of two, so that many rows share their nodes.
        ends = 2 ** np.ceil(np.log2(ends))
        results = np.empty(len(at))
        for end in np.unique(ends):
            rows = np.flatnonzero(ends == end)
            for cut in cuts(len(rows), 2 * len(_nodes_up_to(end))):  # trials may double the nodes
                piece = rows[cut]
                their_trials = None if trials is None else largest_counts[piece, None]
                masses = self._masses(end, [value[piece, None] for value in values], their_trials)
                results[piece] = method(masses, at[piece])
        return results.reshape(given[0].shape)

    def _masses(self, end: float, values: PartValues, trials: Array | None) -> _Masses:
        """Return each law's masses at the nodes from 0 to ``end``.

        With many trials the mass may pile up at either end, so the nodes of the upper half mirror
        those of the lower half.
        """
        counts = _nodes_up_to(end)[None]
        if trials is not None and counts[0, -1] > 2 * _FINENESS:
            ends = np.minimum(trials, end)
            nodes, middle = _nodes_up_to(end / 2), ends // 2
            counts = np.hstack([np.minimum(nodes, middle), np.maximum(ends - nodes[::-1], middle)])
        masses = np.exp(self.log_density(counts, values, trials))
        return _Masses(np.broadcast_to(counts, masses.shape), masses)
