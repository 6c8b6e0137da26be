"""Far rows that are no outliers, because their neighbours are nearly as far.

Neighbours are rows with similar fitted values, or similar weights. The flanks of a peak that a
curve fits badly rise step by step from the rows beside them, and so does a *loud* stretch, one of
larger variance. Bad rows lie among quiet neighbours, or begin with a leap. Every array has a first
axis of groups.
"""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmd_scale.arrays import TINY, pick, thinning
from mmd_scale.data.hashing import hash_numbers
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.types import Array

_NEIGHBOURS = 4  # on each side of a row
# A far row joins its neighbours if its score is under this multiple of the second largest of
# theirs. By chance that holds for one in ten rows that lie five deviations out.
_GROWTH = 2.5
# The rows that joined count only if chance cannot explain them: they are over half of the far rows,
# or one of them has a score of this many times the limit.
_BEYOND_CHANCE = 6.0
_MOST_STEPS = 32  # rounds of joining, which bounds the time
_MOST_ROWS = 1024  # more rows are thinned, so that those rounds suffice to climb a flank
#: The t statistic of a trend in the spread that chance gives one time in a hundred.
CLEAR_TREND = 2.6
# This share of the mean size is added to each, lest a residual of 0 dominate the logarithms.
_FLOOR = 0.1
# A score is ordinary within this many local spreads. That is wide, since the trend is only rough.
_ORDINARY = 4.0
_PROPORTIONATE = 3.0  # the same where the spread is in proportion to the mean, and so less rough
_LARGEST_RELATIVE_GAP = 0.5  # a row with a wrong covariate may miss its mean by nearly all of it
_CLEAR_RATIO = 3.0  # a log likelihood ratio that the wrong one of two laws reaches under 1 in 20


def by_fitted_value(compared: Comparison, shape: tuple[int, ...]) -> Array:
    """Return the order of the rows' fitted values."""
    return in_order_of(np.broadcast_to(compared.fitted, shape), compared)


def orders(equations: Equations, compared: Comparison) -> list[Array]:
    """Return the orders along which the rows' spread may change: by fitted value and by weight.

    Weights are often inverse variances, and the light rows are then the loud ones.
    """
    weights = equations.own_weights
    by_weight = [in_order_of(weights, compared)] if equations.unequally_weighted else []
    return [by_fitted_value(compared, weights.shape), *by_weight]


def in_order_of(values: Array, compared: Comparison) -> Array:
    """Return the order of a value for each row, with ties in a random order."""
    y = np.ascontiguousarray(np.broadcast_to(compared.rows.y, values.shape))
    return np.lexsort([hash_numbers(y), values])


def continued_to(sizes: Array, kept: Array, order: Array, limits: Array) -> Array:
    """Return the largest score that each group's rows reach step by step, or 0 if only by chance.

    ``sizes`` are those of the scores, and ``order`` puts neighbours side by side. Rows beyond the
    ``limits`` are not ``kept``, and those of an infinite size never can be.
    """
    order = order[:, thinning(order.shape[1], _MOST_ROWS)]
    sizes, kept = pick(sizes, order), pick(kept, order)
    far = ~kept & np.isfinite(sizes)
    joined = np.zeros(kept.shape, bool)
    groups = np.flatnonzero(far.any(axis=1))
    for _ in range(_MOST_STEPS):
        if not len(groups):
            break
        inside = kept[groups] | joined[groups]
        padded = np.pad(np.where(inside, sizes[groups], 0), ((0, 0), (_NEIGHBOURS,) * 2), "reflect")
        windows = sliding_window_view(padded, 2 * _NEIGHBOURS + 1, axis=1)
        which, rows = np.nonzero(far[groups] & ~inside)
        second_largest = np.sort(windows[which, rows], axis=1)[:, -2]
        joins = sizes[groups[which], rows] < _GROWTH * second_largest
        joined[groups[which[joins]], rows[joins]] = True
        groups = np.unique(groups[which[joins]])
    furthest = np.where(joined, sizes, 0).max(axis=1)
    clear = (2 * joined.sum(axis=1) > far.sum(axis=1)) | (furthest > _BEYOND_CHANCE * limits)
    return np.where(clear, furthest, 0.0)


def trend_of(sizes: Array, masses: Array, order: Array) -> tuple[Array, Array]:
    """Return each row's spread by a trend in the scores' sizes along an order, and its t statistic.

    The trend is a line in the logarithms of the sizes, through the rows that have mass.
    """
    ranks = np.empty(order.shape)
    np.put_along_axis(ranks, order, np.linspace(0, 1, order.shape[1]), axis=1)
    total = np.maximum(masses.sum(axis=1, keepdims=True), TINY)

    def mean(values: Array) -> Array:
        return np.vecdot(values, masses)[:, None] / total

    sizes = np.where(masses > 0, sizes, 0.0)
    logs = np.log(sizes + _FLOOR * mean(sizes) + TINY)
    logs, ranks = logs - mean(logs), ranks - mean(ranks)
    slope = mean(logs * ranks) / (mean(ranks**2) + TINY)
    squared_error = mean((logs - slope * ranks) ** 2) / np.maximum(total - 2, 1)
    trend = np.exp(slope * ranks)
    statistic = slope * np.sqrt(mean(ranks**2) / (squared_error + TINY))
    return trend * np.sqrt(mean((sizes / trend) ** 2)), statistic[:, 0]


def loudest(sizes: Array, masses: Array, order: Array) -> Array:
    """Return the largest score that is ordinary for its place, where the spread has a clear trend.

    That is 0 for the other groups. The trend is that of the rows which have mass.
    """
    spreads, statistic = trend_of(sizes, masses, order)
    ordinary = (sizes < _ORDINARY * spreads) & (np.abs(statistic) > CLEAR_TREND)[:, None]
    return np.where(ordinary, sizes, 0).max(axis=1)


def loudest_in_proportion(sizes: Array, masses: Array, compared: Comparison) -> Array:
    """Return the largest score that is ordinary for its mean, where the spread follows the mean.

    That is the noise of most assays. Having no slope to estimate, it shows in fewer rows than a
    trend does. The result is 0 for the groups whose rows with mass do not clearly favour it. It is
    for a law with a location.
    """
    means = np.abs(compared.fitted + compared.model.units.centre[..., :1])  # in the user's units
    gaps = np.abs(compared.gaps_in_predictor())
    total = masses.sum(axis=1, keepdims=True)

    def average(values: Array) -> Array:
        return (values * masses).sum(axis=1, where=masses > 0, keepdims=True) / total

    with np.errstate(all="ignore"):
        relative_gaps = gaps / means
        spread, relative_spread = (average(each**2) ** 0.5 for each in (gaps, relative_gaps))
        log_ratio = total * average(np.log(spread / (relative_spread * means)))
    reach = np.minimum(_PROPORTIONATE * relative_spread, _LARGEST_RELATIVE_GAP)
    ordinary = (gaps > 0) & (relative_gaps < reach) & (log_ratio > _CLEAR_RATIO)
    return np.where(ordinary & np.isfinite(sizes), sizes, 0).max(axis=1)
