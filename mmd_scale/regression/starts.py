"""High-breakdown linear fits on a subsample. The design's first column is any intercept.

Designs x (sets, rows, columns) and responses y (sets, rows) come in sets that are fitted apart,
such as the groups of a stack. Each set has several fits, with coefficients beta (sets, fits,
columns).
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mmd_scale.arrays import (
    TINY,
    cuts,
    diagonal,
    median,
    pick,
    quantiles,
    sorted_quantiles,
    times_vector,
)
from mmd_scale.types import Array

# Least trimmed squares (LTS) is sought as in Rousseeuw and Van Driessen's FAST-LTS. Exact fits to
# random subsets are screened on a few rows, and the best of them are then improved on all the rows.
_MOST_SUBSETS = 500  # as in FAST-LTS
_FINALISTS = 10  # the fits that go on from the screening, as in FAST-LTS
_SCREENING_ROWS = 400  # few enough to try every subset on
_SCREENING_ROWS_PER_COLUMN = 10  # a wide design gets more, so that half of them determine a fit
_SURVIVING_SHARES = 0.35, 0.1  # of the fits tried, in the first and the second step of screening
_FINAL_STEPS = 10  # the finalists' concentration steps on all the rows, at full effort
_MISS_CHANCE = 1e-3  # the accepted chance that no subset is clean, if half of the rows are bad
_MANY_COLUMNS = 20  # beyond this, the number of subsets falls as 1 / columns^2, to bound the cost
# The search also starts from halves of the rows, cut along at most this many of the most skewed
# columns. Each column costs three more fits.
_MOST_SKEWED_COLUMNS = 12
_PRINCIPAL_AXES = 3  # the leading ones, along which the rows are halved too
# A second LTS fit is distinct if over a fifth of its fitted values differ from the best fit's by
# more than this many median absolute residuals. That is four standard deviations of normal noise.
_DISTINCT_FIT = 6.0

# Least absolute deviations (LAD) are only a start, so reweighting ends once no fitted value moves
# by more than this share of the median absolute residual.
_SETTLED = 0.1
_MOST_REWEIGHTINGS = 25  # bounds the time, since a start need not have converged
# A smaller residual than this share of the median one is raised to it, which bounds its LAD weight.
_RESIDUAL_FLOOR = 0.05
# This is added to the median residual, so that the weights outweigh the ridge even in an exact fit.
_LEAST_MEDIAN = 1e-9

_RIDGE = 1e-12  # relative to the normal equations' diagonal, and well above its rounding error
#: With the user's seed, this picks a stream of random numbers that only the starts use.
STREAM = 0x175
#: Standard units are clipped here, so that sums of squares keep the near rows' digits.
FAR = 1e8


_lower_triangle = functools.cache(np.tril_indices)


def least_squares_fits(x: Array, y: Array) -> Array:
    """Return the coefficients of three least-squares fits to each set, as (sets, 3, columns).

    They use the three quarters of the rows with the least leverage, the half with the least, and
    all the rows. One set may be given without its first axis, and the result then has none.
    """
    if y.ndim == 1:
        return least_squares_fits(x[None], y[None])[0]
    x = np.clip(x, -FAR, FAR)
    weights = np.stack([_low_leverage(x), _low_leverage(x, 0.5), np.ones(x.shape[:2])], axis=1)
    return _weighted_least_squares(x, y, weights, np.zeros((len(x), 1, x.shape[2])))


def high_breakdown(x: Array, y: Array, rng: np.random.Generator, effort: float) -> Array:
    """Return the coefficients of four fits to each set, as (sets, 4, columns).

    The first is the best LTS fit. The second is the best LTS fit that is distinct from it, or the
    first again if none is. The last two are LAD fits, to the rows of low leverage and to all.
    ``effort`` is the share of the usual random subsets and final steps that is used.
    """
    if y.ndim == 1:
        return high_breakdown(x[None], y[None], rng, effort)[0]
    x = np.clip(x, -FAR, FAR)
    unit = median_nonzero_size(y)[:, None]
    unit[unit == 0] = 1.0
    y = np.clip(y / unit, -FAR, FAR)
    lad_fits = least_absolute(x, y, np.stack([_low_leverage(x), np.ones(y.shape)], axis=1))
    return unit[..., None] * np.hstack([_least_trimmed(x, y, lad_fits, rng, effort), lad_fits])


def median_nonzero_size(values: Array) -> Array:
    """Return the median absolute value along the last axis, without zeros, or 0 if all are 0."""
    sizes = np.sort(np.abs(values))
    return sorted_quantiles(sizes, 0.5, (sizes == 0).sum(axis=-1))


def differs(changes: Array, residuals: Array, times: float = 1.0) -> Array:
    """Return whether over a fifth of the ``changes`` exceed ``times`` the median residual size."""
    return quantiles(np.abs(changes), 0.8) > times * median(np.abs(residuals))


def graded(x: Array) -> Array:
    """Return which columns of each set have more than two values."""
    is_between = (x > x.min(axis=1, keepdims=True)) & (x < x.max(axis=1, keepdims=True))
    return is_between.any(axis=1)


def _low_leverage(x: Array, share: float = 0.75) -> Array:
    """Return weights (sets, rows): 1 for the ``share`` of the rows with least leverage, else 0.

    Leverage is a Mahalanobis distance from the medians, under the scatter of the rows nearest to
    them. Indicator columns are left out of it.
    """
    is_graded = graded(x)
    x = (x * is_graded[:, None])[..., is_graded.any(axis=0)]
    gaps = x - median(x, axis=1, keepdims=True)
    inner = gaps * _smallest((gaps**2).sum(axis=2), share)[..., None]
    inverse_scatter = np.linalg.pinv(inner.mT @ inner, hermitian=True)
    return _smallest(np.vecdot(gaps @ inverse_scatter, gaps), share)


def _smallest(values: Array, share: float) -> Array:
    """Return 1 for the smallest ``share`` of the values along the last axis, and 0 for the rest."""
    return (values <= quantiles(values, share)[..., None]).astype(float)


def _residuals(x: Array, y: Array, beta: Array) -> Array:
    """Return the residuals of each set's fits, of shape (sets, fits, rows)."""
    fitted = beta @ x.mT
    return np.subtract(y[:, None], fitted, out=fitted)


def _weighted_least_squares(x: Array, y: Array, weights: Array, anchor: Array) -> Array:
    """Return coefficients (sets, fits, columns), for ``weights`` of shape (sets, fits, rows).

    In any direction that the weighted rows do not determine, they stay at those of ``anchor``.
    """
    weighted = x.mT[:, None] * weights[:, :, None]
    moment = times_vector(weighted, _residuals(x, y, anchor))
    return solved_with_ridge(weighted @ x[:, None], moment) + anchor


def solved_with_ridge(gram: Array, moment: Array) -> Array:
    """Return the solutions of normal equations, with a slight ridge."""
    ridge = _RIDGE * (diagonal(gram) + 1)
    gram = gram + ridge[..., None] * np.eye(gram.shape[-1])
    return np.linalg.solve(gram, moment[..., None])[..., 0]


def least_absolute(x: Array, y: Array, weights: Array) -> Array:
    """Return LAD coefficients (sets, fits, columns), for ``weights`` of shape (sets, fits, rows).

    They are found by reweighted least squares, from a fit to the winsorised responses.
    """
    winsorised = np.clip(y, *quantiles(y, [0.1, 0.9])[..., None])
    beta = _weighted_least_squares(x, winsorised, weights, np.zeros((len(x), 1, x.shape[2])))
    active_sets = np.arange(len(x))
    for _ in range(_MOST_REWEIGHTINGS):
        before = beta[active_sets]
        sizes = np.abs(_residuals(x, y, before))
        median_size = median(sizes, keepdims=True) + _LEAST_MEDIAN
        reweighted = weights / np.maximum(sizes / median_size, _RESIDUAL_FLOOR)
        beta[active_sets] = _weighted_least_squares(x, y, reweighted, before)
        change = np.abs((beta[active_sets] - before) @ x.mT).max(axis=2, keepdims=True)
        unsettled = (change > _SETTLED * median_size).any(axis=(1, 2))
        if not unsettled.any():
            break
        if not unsettled.all():
            active_sets, x, y, weights = (each[unsettled] for each in (active_sets, x, y, weights))
    return beta


class _Trimming:
    """Least squares on many subsets of each set's rows, and the concentration steps of LTS.

    ``half`` is the number of rows that LTS keeps. What a subset does not determine stays at 0.
    """

    def __init__(self, x: Array, y: Array) -> None:
        self.x = x
        self.y = y
        self.half = min((y.shape[1] + x.shape[2] + 1) // 2, y.shape[1])

    @functools.cached_property
    def _products(self) -> Array:
        """Each row's products of pairs among its columns and response, as (sets, pairs, rows)."""
        both = np.hstack([self.x.mT, self.y[:, None]])
        rows, columns = _lower_triangle(both.shape[1])
        return both[:, rows] * both[:, columns]

    def fits(self, weights: Array) -> Array:
        """Return a least-squares fit for each row of weights, as (sets, fits, columns).

        Where the subsets are many, one product of matrices gives all their normal equations.
        """
        p = self.x.shape[2]
        if p > 2 * weights.shape[1]:
            return _weighted_least_squares(self.x, self.y, weights, np.zeros((len(self.x), 1, p)))
        sums = self._products @ weights.mT
        if len(sums) <= 2:  # for which loading the compiled loop would take longer than it saves
            return np.array([_solved_by_lapack(each, p) for each in sums])

        from mmd_scale.regression.start_loops import solve_packed

        return solve_packed(sums, p, _RIDGE).mT

    def concentrated(self, beta: Array, counts: Sequence[int]) -> Array:
        """Return the fits left after a concentration step for each of ``counts``, best first.

        A step keeps that many fits, those with the least trimmed sums of squares. It refits each
        to the ``half`` of the rows that lie nearest to it.
        """
        for count in counts:
            squares, cutoffs, ranking = self._trimmed(beta)
            squares, cutoffs = pick(squares, ranking[:, :count]), pick(cutoffs, ranking[:, :count])
            beta = self.fits(np.less_equal(squares, cutoffs, out=squares))
        _, _, ranking = self._trimmed(beta)
        return pick(beta, ranking)

    def _trimmed(self, beta: Array) -> tuple[Array, Array, Array]:
        """Return the squared residuals, each fit's largest untrimmed one, and the fits' ranking."""
        squares = _residuals(self.x, self.y, beta)
        np.square(squares, out=squares)
        untrimmed = np.partition(squares, self.half - 1, axis=2)[..., : self.half]
        return squares, untrimmed[..., -1:], np.argsort(untrimmed.sum(axis=2), kind="stable")


def _solved_by_lapack(sums: Array, p: int) -> Array:
    """Return what ``solve_packed`` gives for one set, as (fits, p)."""
    rows, columns = _lower_triangle(p + 1)
    products = np.empty((sums.shape[1], p + 1, p + 1))
    products[:, rows, columns] = products[:, columns, rows] = sums.T
    products[:, range(p), range(p)] += _RIDGE * (products[:, range(p), range(p)] + 1)
    return np.linalg.solve(products[:, :p, :p], products[:, :p, p:])[..., 0]


def _least_trimmed(
    x: Array, y: Array, lad_fits: Array, rng: np.random.Generator, effort: float
) -> Array:
    """Return two LTS fits to each set, as (sets, 2, columns): the best, and the best distinct one.

    The search fits the residuals of the first of the ``lad_fits``, so that a coefficient which a
    subset does not determine keeps its LAD value.
    """
    anchor = lad_fits[:, :1]
    screened = slice(max(_SCREENING_ROWS, _SCREENING_ROWS_PER_COLUMN * x.shape[2]))
    halves = _halves(x[:, screened], y[:, screened])
    unexplained = _residuals(x, y, anchor)[:, 0]
    finalists = _finalists(x[:, screened], unexplained[:, screened], halves, rng, effort)
    beta = _Trimming(x, unexplained).concentrated(
        np.hstack([finalists, lad_fits - anchor]),
        [_FINALISTS + lad_fits.shape[1]] * round(_FINAL_STEPS * effort),
    )
    # A tight cluster of bad rows can win by a little, so a fit that differs from it goes on too.
    residuals = _residuals(x, unexplained, beta)
    distinct = differs(residuals - residuals[:, :1], residuals[:, :1], _DISTINCT_FIT)
    return anchor + np.stack([beta[:, 0], pick(beta, distinct.argmax(axis=1))], axis=1)


def _finalists(x: Array, y: Array, halves: Array, rng: np.random.Generator, effort: float) -> Array:
    """Return the best fits (sets, fits, columns) from random subsets and from the ``halves``."""
    set_count, row_count, p = x.shape
    subsets = np.zeros((_subset_count(p, effort), row_count))
    np.put_along_axis(subsets, rng.random(subsets.shape).argsort(axis=1)[:, :p], 1.0, 1)
    fit_count = len(subsets) + halves.shape[1]
    survivor_counts = [max(round(share * fit_count), _FINALISTS) for share in _SURVIVING_SHARES]
    finalists = []
    # A step has several arrays (sets, fits, rows) at once, so each gets an eighth of the budget.
    for sets in cuts(set_count, 8 * fit_count * row_count):
        trimming = _Trimming(x[sets], y[sets])
        random_weights = np.broadcast_to(subsets, (len(trimming.x), *subsets.shape))
        fits = trimming.fits(np.hstack([random_weights, halves[sets]]))
        finalists.append(trimming.concentrated(fits, survivor_counts)[:, :_FINALISTS])
    return np.vstack(finalists)


def _subset_count(p: int, effort: float) -> int:
    """Return how many random subsets of p rows to try: enough for a clean one, if that is cheap."""
    clean_chance = 0.5 ** min(p, 20)  # capped against underflow, where millions are needed anyway
    enough = np.log(_MISS_CHANCE) / np.log1p(-clean_chance)
    affordable = min(_MOST_SUBSETS * (_MANY_COLUMNS / p) ** 2, _MOST_SUBSETS * effort)
    return max(int(min(enough, affordable)), _FINALISTS)


def _halves(x: Array, y: Array) -> Array:
    """Return 0/1 weights (sets, halves, rows) that each mark half of the rows.

    With many columns hardly any random subset is clean. But bad rows that can capture a fit lie
    together to one side, in some column or along a principal axis of the rows' spatial signs. So
    these are the lower, upper and middle half along each, and the half nearest to the medians.
    """
    columns = np.dstack([y, x])
    gaps = columns - median(columns, axis=1, keepdims=True)
    # The floor, small beside a standard unit, is for indicators, whose median deviation is 0.
    gaps = gaps / np.maximum(median(np.abs(gaps), axis=1, keepdims=True), 1e-3)
    lengths = np.linalg.norm(gaps, axis=2, keepdims=True)
    signs = gaps / np.maximum(lengths, TINY)
    axes = np.linalg.eigh(signs.mT @ signs).eigenvectors[..., -_PRINCIPAL_AXES:]
    skewed = np.argsort(-np.abs(signs.mean(axis=1, keepdims=True)))[..., :_MOST_SKEWED_COLUMNS]
    along = np.dstack([gaps @ axes, np.take_along_axis(gaps, skewed, 2)])
    return _smallest(np.dstack([along, -along, np.abs(along), lengths]).mT, 0.5)
