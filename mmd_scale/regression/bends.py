"""Rows that lie off a fitted line only because the true relation bends.

A robust fit of a bent relation follows the part with most rows, and the rest then seem bad. But a
wrong covariate says nothing of its row's response, whereas the responses along a bend still follow
the covariates: they *continue* the trend, or *turn* steadily back. Both are judged by ranks, which
no row can sway by being far. Every array has a first axis of groups. The benchmark
``wrong_covariates`` shows the gain on clean tables and the cost on spoilt ones.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import TINY, histogram, pick, weighted_quantile
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.types import Array

# Rows continue a trend if this log likelihood ratio favours that over responses that follow no
# covariate. Such responses reach it less than one time in twenty, however many they are.
_CLEAR_EVIDENCE = 3.0
# A larger rank correlation counts as this, since a trend that levels off leaves its ranks in doubt.
_MOST_CORRELATION = 0.95
_CLEAR_TEST = 2.3  # a rank correlation of this many standard errors has a one-sided p of 0.01
# A turn needs this many rows for each that is kept. Fewer may have a covariate of the wrong sign.
_LEAST_TURN = 0.2
# Far rows fill an end of the fitted values by chance less often than this, or they are no bend.
_CHANCE = 1e-3


class Trend(NamedTuple):
    """The rows' ``fitted`` values, their ``responses`` which rise with those, and their scores.

    Each row stands for ``counts`` rows, and the fit is to those that are ``kept``. All the fields
    have the shape (groups, rows).
    """

    fitted: Array
    responses: Array
    scores: Array
    counts: Array
    kept: Array

    @classmethod
    def of(cls, compared: Comparison, counts: Array, kept: Array) -> Trend:
        """Return the trend of a fit. Successes are taken as a share of their trials."""
        responses = compared.rows.y + compared.origin
        if compared.model.family.takes_trials:
            responses = responses / np.maximum(compared.laws.nonzero.trials, 1)
        scores = compared.plain_scores.nearest
        return cls(*np.broadcast_arrays(compared.fitted, responses, scores, counts, kept))

    def bends_through(self, remote: Array) -> Array:
        """Return for each group whether its rows with ``remote`` covariates lie along a bend."""
        bends = self._is_continued_by(remote, self.kept | remote)
        for trend in (self, self._mirrored()):
            bends |= trend._is_turned_by(trend._short_of_the_upper_end(remote))
        return bends

    def rows_of_bends(self, far: Array) -> Array:
        """Return those of some rows with ``far`` responses that make a bend at an end of the fit.

        They must be too many to have come to that end by chance.
        """
        far_share = np.vecdot(far, self.counts) / (np.vecdot(far | self.kept, self.counts) + TINY)
        in_a_bend = np.zeros(far.shape, bool)
        for trend in (self, self._mirrored()):
            rows = trend._short_of_the_upper_end(far)
            too_many = far_share ** np.vecdot(rows, self.counts) < _CHANCE
            if too_many.any():
                bends = trend._is_continued_by(rows, self.kept | far) | trend._is_turned_by(rows)
                in_a_bend |= rows & (too_many & bends)[:, None]
        return in_a_bend

    def _mirrored(self) -> Trend:
        """Return the trend with its signs changed, so that its lower end is the upper."""
        return self._replace(fitted=-self.fitted, responses=-self.responses, scores=-self.scores)

    def _largest_kept(self, values: Array) -> Array:
        """Return each group's largest value among its kept rows, as (groups, 1)."""
        return values.max(axis=1, where=self.kept, initial=-np.inf, keepdims=True)

    def _short_of_the_upper_end(self, rows: Array) -> Array:
        """Return those of some rows that lie past the largest kept fitted value, under the fit.

        Their responses are not wild: none is further under the kept ones than those spread. There
        are none unless they are most of the rows past that end, since a bend takes all with it.
        """
        past_the_end = rows & (self.fitted > self._largest_kept(self.fitted))
        if not past_the_end.any():
            return past_the_end
        lowest, highest = -self._largest_kept(-self.responses), self._largest_kept(self.responses)
        short = past_the_end & (self.scores < 0) & (self.responses > lowest - (highest - lowest))
        are_most = 2 * np.vecdot(short, self.counts) > np.vecdot(past_the_end, self.counts)
        return short & are_most[:, None]

    def _is_continued_by(self, rows: Array, among: Array) -> Array:
        """Return for each group whether some ``rows`` carry the trend on.

        They must rank as the trend ranks them, ``among`` a larger set of rows. A tight cloud of bad
        rows may do that too, so the trend must also run on within them.
        """
        rise = _rank_test(self.fitted, self.responses, self.counts * rows) > _CLEAR_TEST
        return rise & self._rank_as_predicted(rows, among) if rise.any() else rise

    def _rank_as_predicted(self, rows: Array, among: Array) -> Array:
        """Return for each group whether the responses of some ``rows`` rank as the fit ranks them.

        The ranks are those ``among`` a larger set of rows. As normal scores, they are taken either
        to have that set's correlation or to be independent.
        """
        counts = self.counts * among
        fitted = _normal_scores_of_ranks(self.fitted, counts)
        responses = _normal_scores_of_ranks(self.responses, counts)
        correlation = np.maximum(_correlation(fitted, responses, counts), 0)[:, None]
        variance = 1 - correlation**2
        misfits = (responses - correlation * fitted) ** 2 / variance + np.log(variance)
        log_likelihood_ratios = (responses**2 - misfits) / 2
        return np.vecdot(log_likelihood_ratios, self.counts * rows) > _CLEAR_EVIDENCE

    def _is_turned_by(self, rows: Array) -> Array:
        """Return for each group whether the responses fall along some rows past the upper end.

        The rows must be many, and begin beside that end.
        """
        counts = self.counts * rows
        many = counts.sum(axis=1) >= _LEAST_TURN * np.vecdot(self.kept, self.counts)
        if not many.any():
            return many
        falls = _rank_test(self.fitted, self.responses, counts) < -_CLEAR_TEST
        distances = self.fitted - self._largest_kept(self.fitted)
        nearest = distances.min(axis=1, where=rows, initial=np.inf)
        return many & falls & (2 * nearest < weighted_quantile(distances, counts, 0.5))


def _rank_test(first: Array, second: Array, counts: Array) -> Array:
    """Return each group's rank correlation of two values in standard errors, as Fisher's z."""
    first, second = _normal_scores_of_ranks(first, counts), _normal_scores_of_ranks(second, counts)
    freedom = np.maximum(counts.sum(axis=1) - 3, 0)
    return np.arctanh(_correlation(first, second, counts)) * np.sqrt(freedom)


def _correlation(first: Array, second: Array, counts: Array) -> Array:
    """Return each group's correlation of two centred values, within ``_MOST_CORRELATION``."""
    squares = np.vecdot(first**2, counts) * np.vecdot(second**2, counts)
    correlation = np.vecdot(first * second, counts) / np.sqrt(squares + TINY)
    return np.clip(correlation, -_MOST_CORRELATION, _MOST_CORRELATION)


def _normal_scores_of_ranks(values: Array, counts: Array) -> Array:
    """Return the normal quantile of each value's rank among the rows with counts. Ties share it."""
    order = np.argsort(values, axis=1)
    ordered = pick(values, order)
    is_new = ordered != np.roll(ordered, 1, axis=1)
    places = np.empty(values.shape, int)  # among the distinct values
    np.put_along_axis(places, order, is_new.cumsum(axis=1), axis=1)
    count_by_place = histogram(places, counts, values.shape[1] + 1)
    middle_ranks = count_by_place.cumsum(axis=1) - (count_by_place - 1) / 2
    return ndtri(pick(middle_ranks, places) / (counts.sum(axis=1, keepdims=True) + 1))
