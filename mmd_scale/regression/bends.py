"""Rows that lie off a fitted line only because the true relation bends.

A robust fit of a bent relation follows the part with most rows, and the rest then seem bad. But a
wrong covariate says nothing of its row's response, whereas the responses along a bend still follow
the covariates: they *continue* the trend, or *turn* steadily back. Both are judged by ranks, which
no row can sway by being far. Every array has a first axis of groups. The benchmark
``wrong_covariates`` shows the gain on clean tables and the cost on spoilt ones, and constants
without another reason were chosen with it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import TINY, distinct_counts, histogram, pick, weighted_quantile
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.types import Array

# Rows continue a trend if this log likelihood ratio favours that over responses that follow no
# covariate. Such responses reach it less than one time in twenty, however many they are.
_CLEAR_EVIDENCE = 3.0
# A larger rank correlation counts as this, since a trend that levels off leaves its ranks in doubt.
_MOST_CORRELATION = 0.95
_CLEAR_TEST = 2.3  # a rank correlation of this many standard errors has a one-sided p of 0.01
# A cluster of this many rows for each that is kept is more often a second population than a fault.
# So a weaker rise, with a p of 0.1, shows that it continues the trend, unless it is clearly
# flatter than the fit. And only so large a cluster can make a turn, since a smaller one may have a
# covariate of the wrong sign.
_MANY, _WEAK_TEST = 0.2, 1.28
# Far rows fill an end of the fitted values by chance less often than this, or they are no bend.
_CHANCE = 1e-3
# A bend leaves the kept rows at about their limit, which is 3 or 4 normal scores. Rows that are at
# once further off than this have been shifted.
_LARGEST_STEP = 6.0
_UNBALANCED = 2.0  # the levels of an experiment seldom differ in size by this factor
_HUGE = 1e100  # stands for infinity, which would make differences NaN


class Trend(NamedTuple):
    """The rows' ``fitted`` values, their ``responses`` which rise with those, and their scores.

    The ``scores`` are normal scores, which are negative for a response under the fit. Each row
    stands for ``counts`` rows, and the fit is to those that are ``kept``. Those fields have the
    shape (groups, rows), and the ``covariates`` (groups, columns, rows). The private methods look
    only at the upper end of the fitted values, and the lower is judged on the ``_mirrored`` trend.
    """

    fitted: Array
    responses: Array
    scores: Array
    counts: Array
    kept: Array
    covariates: Array

    @classmethod
    def of(cls, compared: Comparison, counts: Array, kept: Array, x: Array) -> Trend:
        """Return the trend of a fit in covariates x. Successes count as a share of their trials."""
        responses = compared.rows.y + compared.origin
        if compared.model.family.takes_trials:
            responses = responses / np.maximum(compared.laws.nonzero.trials, 1)
        scores = compared.plain_scores.nearest
        by_row = np.broadcast_arrays(compared.fitted, responses, scores, counts, kept)
        return cls._make([*by_row, x.reshape(len(kept), *x.shape[-2:]).mT])

    def bends_through(self, remote: Array) -> Array:
        """Return for each group whether its rows with ``remote`` covariates lie along a bend."""
        bends = np.zeros(len(remote), bool)
        for trend in (self, self._mirrored()):
            rows = remote & (trend._distances > 0)
            bends |= trend._is_bent_by(rows, among=self.kept | remote)
            bends |= trend._planned_level(rows, among=self.kept | remote).any(axis=1)
        return bends

    def rows_of_bends(self, far: Array) -> Array:
        """Return a mask of those rows with ``far`` responses that make a bend at an end of the fit.

        They fall short of the fit, more and more from that end on. They must be most of the far
        rows past it, and too many to have come there by chance.
        """
        far_share = np.vecdot(far, self.counts) / (np.vecdot(far | self.kept, self.counts) + TINY)
        in_a_bend = np.zeros(far.shape, bool)
        for trend in (self, self._mirrored()):
            past_the_end = far & (trend._distances > 0)
            rows = past_the_end & (trend.scores < 0) & ~trend._wildly_low
            count = np.vecdot(rows, self.counts)
            are_most = 2 * count > np.vecdot(past_the_end, self.counts)
            chance = far_share**count  # that so many rows at an end would all be far ones
            bends = are_most & (chance < _CHANCE)
            if bends.any():
                bends &= trend._step_before(rows) < _LARGEST_STEP
                bends &= trend._is_bent_by(rows, among=self.kept | far)
                in_a_bend |= rows & bends[:, None]
            in_a_bend |= trend._planned_level(rows, among=self.kept | far)
        return in_a_bend

    def _mirrored(self) -> Trend:
        """Return the trend with its signs changed, so that its lower end is the upper."""
        return self._replace(fitted=-self.fitted, responses=-self.responses, scores=-self.scores)

    def _largest_kept(self, values: Array) -> Array:
        """Return each group's largest value among its kept rows, as (groups, 1)."""
        return values.max(axis=1, where=self.kept, initial=-_HUGE, keepdims=True)

    def _smallest_kept(self, values: Array) -> Array:
        """Return each group's smallest value among its kept rows, as (groups, 1)."""
        return -self._largest_kept(-values)

    @property
    def _distances(self) -> Array:
        """How far each fitted value lies past the upper end of the kept rows' fitted values."""
        return self.fitted - self._largest_kept(self.fitted)

    @property
    def _wildly_low(self) -> Array:
        """Which responses lie under the lowest kept one by more than the kept ones' range."""
        lowest, highest = self._smallest_kept(self.responses), self._largest_kept(self.responses)
        return self.responses <= lowest - (highest - lowest)

    def _step_before(self, rows: Array) -> Array:
        """Return by how many normal scores some rows past the upper end are under the fit at once.

        A line of shortfall against distance goes through the medians of their nearer and their
        further part. The step is its height at the end itself, where the distance is 0.
        """
        counts, distances = self.counts * rows, self._distances
        shortfalls = np.clip(-self.scores, 0, _HUGE)
        # The mean parts the rows even where most of them share one distance.
        total = np.vecdot(np.where(rows, distances, 0), counts)
        is_near = distances <= (total / (counts.sum(axis=1) + TINY))[:, None]
        parts = counts * is_near, counts * ~is_near
        near_distance, far_distance = (weighted_quantile(distances, part, 0.5) for part in parts)
        near_shortfall, far_shortfall = (weighted_quantile(shortfalls, part, 0.5) for part in parts)
        with np.errstate(all="ignore"):
            slope = (far_shortfall - near_shortfall) / (far_distance - near_distance)
            return near_shortfall - slope * near_distance

    def _is_bent_by(self, rows: Array, among: Array) -> Array:
        """Return for each group whether some rows past the upper end continue the trend or turn it.

        They must begin beside that end, unlike rows whose every column is in a wrong unit. To
        continue the trend, they must rank as it ranks them ``among`` a larger set of rows. A tight
        cloud may do that too, so their responses must also rise along them.
        """
        counts = self.counts * rows
        nearest = self._distances.min(axis=1, where=rows, initial=np.inf)
        kept_range = (self._largest_kept(self.fitted) - self._smallest_kept(self.fitted))[:, 0]
        median_distance = weighted_quantile(self._distances, counts, 0.5)
        beside_the_end = nearest < np.maximum(kept_range, median_distance / 2)
        if not beside_the_end.any():
            return beside_the_end
        rise = _rank_test(self.fitted, self.responses, counts)
        many = counts.sum(axis=1) >= _MANY * np.vecdot(self.kept, self.counts)
        has_the_fits_slope = _rank_test(self.fitted, self.scores, counts) > -_CLEAR_TEST
        rises = rise > np.where(many & has_the_fits_slope, _WEAK_TEST, _CLEAR_TEST)
        continues = rises & self._rank_as_predicted(rows, among)
        turns = (rise < -_CLEAR_TEST) & many
        return beside_the_end & (continues | turns)

    def _planned_level(self, rows: Array, among: Array) -> Array:
        """Return those of some rows past the upper end that are a planned level along the trend.

        Such rows, as of the highest dose, share one value and so cannot rise with it. It suffices
        that they rank as the trend ranks them ``among`` a larger set. Wild ones do not count.
        """
        wildly_high = self._mirrored()._wildly_low & (self.scores > 0)
        tame = rows & ~wildly_high & ~self._wildly_low
        planned = np.vecdot(tame, self.counts) > 1
        if planned.any():
            planned &= self._are_a_level(tame)
        if planned.any():
            planned &= self._rank_as_predicted(tame, among)
        return tame & planned[:, None]

    def _are_a_level(self, rows: Array) -> Array:
        """Return for each group whether some rows alone have one value of a covariate.

        They must be about as many as the kept rows at each of its other values.
        """
        own_values, kept_values, all_values = (
            distinct_counts(self.covariates, each[:, None])
            for each in (rows, self.kept, rows | self.kept)
        )
        size = np.vecdot(self.counts, rows)[:, None]
        usual_size = np.vecdot(self.counts, self.kept)[:, None] / np.maximum(kept_values, 1)
        as_many = (size < _UNBALANCED * usual_size) & (usual_size < _UNBALANCED * size)
        are_several = kept_values > 1  # or else the kept rows show no trend
        return ((own_values == 1) & (all_values > kept_values) & are_several & as_many).any(axis=1)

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
        # Minus twice a response's log density is its misfit if it has that correlation, and its
        # square if it is independent, apart from a constant that the two share.
        misfits = (responses - correlation * fitted) ** 2 / variance + np.log(variance)
        log_likelihood_ratios = (responses**2 - misfits) / 2
        return np.vecdot(log_likelihood_ratios, self.counts * rows) > _CLEAR_EVIDENCE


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
    # The first value is compared with the last, so places start at 1 unless all values are equal.
    is_new = ordered != np.roll(ordered, 1, axis=1)
    places = np.empty(values.shape, int)  # among the distinct values
    np.put_along_axis(places, order, is_new.cumsum(axis=1), axis=1)
    count_by_place = histogram(places, counts, values.shape[1] + 1)
    middle_ranks = count_by_place.cumsum(axis=1) - (count_by_place - 1) / 2
    return ndtri(pick(middle_ranks, places) / (counts.sum(axis=1, keepdims=True) + 1))
