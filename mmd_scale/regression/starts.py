"""High-breakdown linear fits on a subsample. The design's first column is any intercept.

Inside, designs (set, row, column) and responses (set, row) come in sets that are fitted apart.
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

# As in Rousseeuw and Van Driessen's FAST-LTS: many subsets, screened on few rows.
_SUBSETS, _SCREENING_ROWS = 500, 400
_KEPT = 10  # the best fits, which outlast the screening
_RIDGE = 1e-12  # of the normal equations' diagonal: well above its rounding
_SURVIVING = 0.35, 0.1  # shares of the fits that take the first and the second step of screening
_MISSED = 1e-3  # the chance that no random subset is clean, where half of the rows are bad
# Least absolute deviations are only a start, so their steps end once no fitted value moves by this
# share of the median residual.
_SETTLED, _MOST_REWEIGHTINGS = 0.1, 25
#: With the seed, it gives the random numbers of the starts.
STREAM = 0x175
# Halves of the rows are taken along so many columns, those in which the rows lie most to one side,
# and along so many principal axes of the rows' directions.
_MOST_DIRECTIONS, _AXES = 12, 3
_MANY_COLUMNS = 20  # from which the subsets thin out, so that their normal equations cost the same
_CONCENTRATIONS = 10  # steps of the best fits on all the rows, at full effort
_OTHER_FIT = 6.0  # median residuals, or four deviations, by which another fit's values differ
_LEAST_GAP = 0.05  # of the median residual, so that a row on the fit has a bounded weight
#: Standard units are cut off here, so that sums of squares keep the near rows' digits.
FAR = 1e8


_lower_triangle = functools.cache(np.tril_indices)


def without_leverage(x: Array, z: Array) -> Array:
    """Return three least-squares fits of each set: to the central rows, to fewer, and to all."""
    if z.ndim == 1:
        return without_leverage(x[None], z[None])[0]
    x = np.clip(x, -FAR, FAR)
    weights = np.stack([_central(x), _central(x, 0.5), np.ones(x.shape[:2])], axis=1)
    return _weighted(x, z, weights, np.zeros((len(x), 1, x.shape[2])))


def high_breakdown(x: Array, z: Array, rng: np.random.Generator, effort: float) -> Array:
    """Return the coefficients of four fits to each set, as (sets, 4, columns).

    The first is the best fit of least trimmed squares. The second is the best such fit that differs
    from it, or the first again if none does. The last two are fits of least absolute deviations, to
    the central rows and to all. ``effort`` is the share of the usual random subsets that is tried.
    """
    if z.ndim == 1:
        return high_breakdown(x[None], z[None], rng, effort)[0]
    x = np.clip(x, -FAR, FAR)
    sizes = np.sort(np.abs(z))
    unit = sorted_quantiles(sizes, 0.5, (sizes == 0).sum(axis=1))[:, None]
    unit[unit == 0] = 1.0
    z = np.clip(z / unit, -FAR, FAR)
    absolute = _least_absolute(x, z, np.stack([_central(x), np.ones(z.shape)], axis=1))
    return unit[..., None] * np.hstack([_least_trimmed(x, z, absolute, rng, effort), absolute])


def differs(changes: Array, residuals: Array, times: float = 1.0) -> Array:
    """Return whether over a fifth of the ``changes`` exceed ``times`` the median residual size."""
    return quantiles(np.abs(changes), 0.8) > times * median(np.abs(residuals))


def graded(x: Array) -> Array:
    """Return which columns of each set have more than two values."""
    return (np.diff(np.sort(x, axis=1), axis=1) > 0).sum(axis=1) > 1


def _central(x: Array, share: float = 0.75) -> Array:
    """Return weights of 0 for the rows of most leverage, and 1 for a ``share`` of the rows.

    An indicator gives no row leverage.
    """
    is_graded = graded(x)
    x = (x * is_graded[:, None])[..., is_graded.any(axis=0)]
    gaps = x - median(x, axis=1, keepdims=True)
    inner = gaps * _least((gaps**2).sum(axis=2), share)[..., None]
    return _least(np.vecdot(gaps @ np.linalg.pinv(inner.mT @ inner, hermitian=True), gaps), share)


def _least(values: Array, share: float) -> Array:
    """Return 1 for the smallest ``share`` of the values along the last axis, and 0 for the rest."""
    return (values <= quantiles(values, share)[..., None]).astype(float)


def _residuals(x: Array, z: Array, beta: Array) -> Array:
    """Return the residuals of each set's fits, of shape (sets, fits, rows)."""
    fitted = beta @ x.mT
    return np.subtract(z[:, None], fitted, out=fitted)


def _weighted(x: Array, z: Array, weights: Array, anchor: Array) -> Array:
    """Return a least-squares fit for each row of weights, as (sets, fits, columns).

    What the weights leave open stays at the anchor.
    """
    weighted = x.mT[:, None] * weights[:, :, None]
    moment = times_vector(weighted, _residuals(x, z, anchor))
    return solved_with_ridge(weighted @ x[:, None], moment) + anchor


def solved_with_ridge(gram: Array, moment: Array) -> Array:
    """Return the solutions of normal equations, with a slight ridge."""
    ridge = _RIDGE * (diagonal(gram) + 1)
    gram = gram + ridge[..., None] * np.eye(gram.shape[-1])
    return np.linalg.solve(gram, moment[..., None])[..., 0]


def _least_absolute(x: Array, z: Array, weights: Array) -> Array:
    """Return a fit of least absolute deviations for each row of weights, by reweighting."""
    clipped = np.clip(z, *quantiles(z, [0.1, 0.9])[..., None])
    beta = _weighted(x, clipped, weights, np.zeros((len(x), 1, x.shape[2])))
    moving = np.arange(len(x))
    for _ in range(_MOST_REWEIGHTINGS):
        before = beta[moving]
        gaps = np.abs(_residuals(x, z, before))
        typical = median(gaps, keepdims=True) + TINY
        reweighted = weights / np.maximum(gaps / typical, _LEAST_GAP)
        beta[moving] = _weighted(x, z, reweighted, before)
        change = np.abs((beta[moving] - before) @ x.mT).max(axis=2, keepdims=True)
        unsettled = (change > _SETTLED * typical).any(axis=(1, 2))
        if not unsettled.any():
            break
        if not unsettled.all():
            moving, x, z, weights = (each[unsettled] for each in (moving, x, z, weights))
    return beta


class _Trimming:
    """Least squares on many subsets of each set's rows. What a subset leaves open stays at 0."""

    def __init__(self, x: Array, z: Array) -> None:
        self.x = x
        self.z = z
        self.half = min((z.shape[1] + x.shape[2] + 1) // 2, z.shape[1])

    @functools.cached_property
    def _products(self) -> Array:
        """Each row's products of pairs among its columns and response, as (sets, pairs, rows)."""
        both = np.hstack([self.x.mT, self.z[:, None]])
        rows, columns = _lower_triangle(both.shape[1])
        return both[:, rows] * both[:, columns]

    def fits(self, weights: Array) -> Array:
        """Return a least-squares fit for each row of weights, as (sets, fits, columns).

        Where the subsets are many, one product of matrices gives all their normal equations.
        """
        p = self.x.shape[2]
        if p > 2 * weights.shape[1]:
            return _weighted(self.x, self.z, weights, np.zeros((len(self.x), 1, p)))
        sums = self._products @ weights.mT
        if len(sums) <= 2:  # for which loading the compiled loop would take longer than it saves
            return np.array([_solved_by_lapack(each, p) for each in sums])

        from mmd_scale.regression.start_loops import solve_packed

        return solve_packed(sums, p, _RIDGE).mT

    def concentrated(self, beta: Array, counts: Sequence[int]) -> Array:
        """Return the fits, best first, after some steps.

        Each step keeps one of the ``counts`` of the best, and fits them to their best half.
        """
        for count in (*counts, None):
            squares = _residuals(self.x, self.z, beta)
            np.square(squares, out=squares)
            least = np.partition(squares, self.half - 1, axis=2)[..., : self.half]
            best = np.argsort(least.sum(axis=2), kind="stable")[:, :count]
            if count:
                squares, limits = pick(squares, best), pick(least[..., -1:], best)
                beta = self.fits(np.less_equal(squares, limits, out=squares))
        return pick(beta, best)


def _solved_by_lapack(sums: Array, p: int) -> Array:
    """Return what ``solve_packed`` gives for one set, as (fits, p)."""
    rows, columns = _lower_triangle(p + 1)
    products = np.empty((sums.shape[1], p + 1, p + 1))
    products[:, rows, columns] = products[:, columns, rows] = sums.T
    products[:, range(p), range(p)] += _RIDGE * (products[:, range(p), range(p)] + 1)
    return np.linalg.solve(products[:, :p, :p], products[:, :p, p:])[..., 0]


def _least_trimmed(
    x: Array, z: Array, others: Array, rng: np.random.Generator, effort: float
) -> Array:
    """Return two fits of least trimmed squares to each set: the best, and any that differs.

    They start from exact fits to many small random subsets and from the ``others``, and each is
    concentrated on its best half of the rows.
    """
    p = x.shape[2]
    anchor = others[:, :1]
    screened = max(_SCREENING_ROWS, 10 * p)
    halves = _halves(x[:, :screened], z[:, :screened])
    z = _residuals(x, z, anchor)[:, 0]
    subsets = np.zeros((_subset_count(p, effort), halves.shape[2]))
    np.put_along_axis(subsets, rng.random(subsets.shape).argsort(axis=1)[:, :p], 1.0, 1)
    tried = len(subsets) + halves.shape[1]
    survivors = [max(round(share * tried), _KEPT) for share in _SURVIVING]
    kept = []
    for some in cuts(len(x), 8 * tried * halves.shape[2]):
        trimming = _Trimming(x[some, :screened], z[some, :screened])
        random_weights = np.broadcast_to(subsets, (len(trimming.x), *subsets.shape))
        fits = trimming.fits(np.hstack([random_weights, halves[some]]))
        kept.append(trimming.concentrated(fits, survivors)[:, :_KEPT])
    beta = _Trimming(x, z).concentrated(
        np.hstack([np.vstack(kept), others - anchor]),
        [_KEPT + others.shape[1]] * round(_CONCENTRATIONS * effort),
    )
    # A tight cluster of bad rows can win by a little, so a fit that differs from it goes on too.
    residuals = _residuals(x, z, beta)
    apart = differs(residuals - residuals[:, :1], residuals[:, :1], _OTHER_FIT)
    return anchor + np.stack([beta[:, 0], pick(beta, apart.argmax(axis=1))], axis=1)


def _subset_count(p: int, effort: float) -> int:
    """Return how many random subsets of p rows to try: enough for a clean one, if that is cheap."""
    enough = np.log(_MISSED) / np.log1p(-(0.5 ** min(p, 20)))
    affordable = min(_SUBSETS * (_MANY_COLUMNS / p) ** 2, _SUBSETS * effort)
    return max(int(min(enough, affordable)), _KEPT)


def _halves(x: Array, z: Array) -> Array:
    """Return weights for the lower, upper and middle half of the rows, along many directions.

    With many columns hardly any random subset is clean. But bad rows that can capture a fit lie
    together to one side, in some column or along an axis of the rows' directions.
    """
    gaps = np.dstack([z, x])
    gaps = gaps - median(gaps, axis=1, keepdims=True)
    gaps = gaps / np.maximum(median(np.abs(gaps), axis=1, keepdims=True), 1e-3)
    lengths = np.linalg.norm(gaps, axis=2, keepdims=True)
    signs = gaps / np.maximum(lengths, TINY)
    axes = np.linalg.eigh(signs.mT @ signs)[1][..., -_AXES:]
    lopsided = np.argsort(-np.abs(signs.mean(axis=1, keepdims=True)))[..., :_MOST_DIRECTIONS]
    along = np.dstack([gaps @ axes, np.take_along_axis(gaps, lopsided, 2)])
    return _least(np.dstack([along, -along, np.abs(along), lengths]).mT, 0.5)
