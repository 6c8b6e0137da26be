"""Which rows are attached to the bulk of a fit, and which stand apart from it.

Each row is scored against the other rows that are kept, as by an externally studentised residual:
its residual had it been left out, over the spread of the others. ``tails`` then seeks a valley in
those scores. Every array has a first axis of groups. Constants without another reason were chosen
with the benchmarks ``real_data`` and ``tails``.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, ndtr

from mmd_scale.arrays import TINY, times_vector, weighted_quantile, without_nan
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.regression import basis, bulk, neighbours, tails
from mmd_scale.regression.bends import Trend
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.noise_by_weight import NoiseByWeight
from mmd_scale.regression.observations import (
    FURTHEST,
    Scores,
    cut_off,
    right_censored,
    seen_exactly,
)
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import NARROW, WIDEST, Attachment
from mmd_scale.regression.tails import Points
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

#: At the start, the rows within this many robust standard deviations of the fit are kept.
FIRST_REACH = 3.0
#: The median size of a standard normal score. Where half of the rows are far, that is the lower
#: quartile of all the sizes, so the quartile over this number estimates the good rows' spread.
MEDIAN_SCORE_SIZE = 0.6745
# The fractions of an interval of scores, on a log scale, at which four points stand for all of it.
_INTERVAL_PLACES = (np.arange(4) + 0.5) / 4
# The largest variance of a left-out row's prediction, over that of its noise. Without a limit, a
# level whose rows are all left out would take any of them back.
_MOST_PREDICTION_VARIANCE = 100.0
# Where this share of the rows may lie anywhere in the bulk, as censored rows and the zeros of a
# rare count may, nothing shows that the bulk has the model's shape.
_MOST_UNSEEN = 0.5
# A bulk of counts is coarse if its counts have on average this chance under their laws, as under a
# Poisson mean of 0.9. Its two or three values then fit that law however overdispersed the rest is.
_COARSE_CHANCE = 1 / 3
# That holds under this many rows beside the commonest count. More of them can show a misfit.
_SHOWING_A_SHAPE = 200
# Laws show a skew if they put one row and this share of the others past zero, where there is none.
# A normal law puts that share there if its mean is two standard deviations.
_SHARE_PAST_ZERO = 0.02
_MOST_SCORES = 0.9  # the share of the scores that times past the end of a follow-up must exceed
_TEST_LEVEL = 0.01  # of the test for scores that follow the covariates
# Rows with remote covariates are left out if they differ from the other rows' fit at this level,
_DISAGREEMENT_LEVEL = 0.05
# and by at least this many normal scores in root mean square. No model is exactly right, so with
# enough rows they always differ a little.
_LARGE_DISAGREEMENT = 1.5
_MOST_LEVERAGE = 0.9  # on average, which leaves a tenth of the noise to estimate a scale
_LEAST_LEVERAGE = 1e-12  # is added to each, so that rows count alike if none has any leverage
_LEAST_INFORMATION = 1e-16  # stands for that of a class whose probability rounds to 0 or 1
# Where the law sets the spread, as for counts, ties may raise the scores' spread from 1 up to this.
_MOST_SPREAD_FLOOR = 2.0
# A smaller score is only an error of arithmetic. Noise gives one to a row in a billion.
_ON_THE_FIT = 1e-9
#: A lone row whose score against the other rows is larger than this lies beyond a valley.
FAR_BY_ITSELF = 12.0


class Eligibility(NamedTuple):
    """Each group's limits on the covariates and on the responses, beyond which no row is kept."""

    squared_radius: Array
    lowest: Array
    highest: Array

    def rows(self, equations: Equations) -> Array:
        """Return which rows lie within the limits, as (groups, rows)."""
        return equations.within(*self)


def points_of(scores: Scores, units: Array, masses: Array, heap: Array) -> Points:
    """Return the rows' scores over their ``units``, as points among which to seek a valley.

    If any row is an interval, every row gives four points that share its mass. Those of an interval
    that is finite and excludes 0 are spread along it, and the others lie at the row's score nearest
    to 0. ``heap`` marks the rows that share the commonest response.
    """
    nearest = scores.nearest
    points = (nearest / units)[..., None]
    if scores.high is not None:
        with np.errstate(all="ignore"):
            ratios = np.where(nearest > 0, scores.high, scores.low) / nearest
        points = points * np.where(np.isfinite(ratios), ratios, 1.0)[..., None] ** _INTERVAL_PLACES
    masses = (masses * np.isfinite(nearest) / points.shape[2])[..., None]
    arrays = np.broadcast_arrays(points, masses, masses * ~heap[..., None])
    return Points(*(each.reshape(len(points), -1) for each in arrays))


def with_noise_by_weight(equations: Equations, theta: Array) -> Equations:
    """Return the equations whose model knows how the noise about a robust fit follows the weights.

    Groups with weights are never stacked.
    """
    if not equations.unequally_weighted:
        return equations
    sizes = np.abs(equations.at(theta).compared(theta).plain_scores.nearest)
    rule = NoiseByWeight.of(sizes[0], equations.own_weights[0], equations.counts[0])
    return equations.with_same_rows(model=equations.model.changed(noise_by_weight=rule))


def ties_of(equations: Equations, theta: Array) -> Ties:
    """Return the ties of the responses, with any times past the end of a follow-up as codes.

    Such times are no codes if they follow a covariate, as where one level is followed for longer,
    or if their scores under the robust fit ``theta`` are like the other rows'.
    """
    y, counts = np.atleast_2d(equations.rows.y), equations.counts
    ties = Ties.of(y, counts)
    censored = right_censored(equations.rows)
    end = Ties.of(y, counts, censored).highest if np.any(censored) else ties.highest
    uncoded = y <= ties.highest[:, None]
    past_the_end = uncoded & (y > end[:, None])
    if not past_the_end.any():
        return ties
    at = equations.at(theta)
    scores = at.compared(theta).plain_scores.low
    of_those = weighted_quantile(scores, counts * past_the_end, 0.5)
    of_the_others = weighted_quantile(scores, counts * (uncoded & ~past_the_end), _MOST_SCORES)
    are_codes = (of_those > of_the_others) & _follows_no_covariate(at, past_the_end, uncoded)
    return ties._replace(highest=np.where(are_codes, end, ties.highest))


def first_kept(equations: Equations, theta: Array, eligible: Array) -> Array:
    """Return the ``eligible`` rows that lie near a robust fit."""
    sizes = np.abs(equations.compared(theta).plain_scores.nearest)
    lower_quartile = weighted_quantile(sizes, equations.counts * eligible, 0.25)
    spread = np.maximum(lower_quartile / MEDIAN_SCORE_SIZE, 1)
    return eligible & (sizes < FIRST_REACH * spread[:, None])


def lies_at_random(equations: Equations, scores: Scores, used: Array) -> Array:
    """Return for each group whether the sizes of the ``used`` rows' scores follow no covariate.

    It is a score test for heteroscedasticity, as Breusch and Pagan's is, but on the closeness.
    Every row counts alike, whatever its weight.
    """
    high = None if scores.high is None else cut_off(scores.high)
    closeness = basis.over_intervals(
        cut_off(scores.low), high, NARROW, 0, derivatives=False
    ).values[0]
    return _follows_no_covariate(equations, closeness, used)


def _follows_no_covariate(equations: Equations, values: Array, used: Array) -> Array:
    """Return for each group whether a score test finds no slope of the ``used`` rows' values."""
    counts = equations.counts * used
    total = np.maximum(counts.sum(axis=1, keepdims=True), TINY)
    deviations = (values - np.vecdot(values, counts)[:, None] / total) * used
    variance = np.vecdot(deviations**2, counts) / total[:, 0]
    gradients = equations.gradients[0]
    pull = gradients.total(deviations * counts)
    gram = gradients.gram(gradients, counts)
    statistic = np.vecdot(pull, times_vector(inverse_of_positive(gram), pull))
    return statistic <= variance * chdtri(max(equations.model.slope_count, 1), _TEST_LEVEL)


@dataclass(frozen=True)
class Scoring:
    """The scores of all rows against a fit to those that are ``kept``, a mask (groups, rows).

    Only rows within ``limits`` may be kept next. The ``equations`` hold at the fit's theta, at
    which the rows are ``compared`` with their laws.
    """

    equations: Equations
    compared: Comparison
    kept: Array
    limits: Eligibility
    ties: Ties

    @cached_property
    def eligible(self) -> Array:
        """Which rows lie within the ``limits``, as (groups, rows)."""
        return self.limits.rows(self.equations)

    @cached_property
    def _terms(self) -> RowTerms:
        terms = self.compared.likelihood_terms(np.zeros(len(self.kept)))
        assert terms.information is not None
        if self.equations.model.categorical:  # or a row whose class is certain could never disagree
            terms.information[0, 0] = np.maximum(terms.information[0, 0], _LEAST_INFORMATION)
        return terms

    @property
    def _row_information(self) -> Array:
        """Each row's information in the predictors, as (predictors, predictors, groups, rows)."""
        assert self._terms.information is not None
        return self._terms.information

    @cached_property
    def _scores(self) -> Scores:
        return self.compared.plain_scores

    @cached_property
    def _kept_count(self) -> Array:
        return (self.equations.counts * self.kept).sum(axis=1)

    @cached_property
    def _freedom(self) -> Array:
        """The kept rows' residual degrees of freedom, at least 1, of shape (groups, 1)."""
        leverages = np.minimum(self._effects_leverages, 1)
        spent = (self.equations.counts * self.kept * leverages).sum(axis=1)
        return np.maximum(self._kept_count - self.equations.model.coefficient_count - spent, 1)[
            :, None
        ]

    @cached_property
    def _effects_leverages(self) -> Array:
        """Each row's leverage on its own effects, or 0 if it has none."""
        pairs = zip(self.equations.rows.members, self.equations.model.effects, strict=True)
        variances = sum(members.variance(effects.variances) for members, effects in pairs)
        return without_nan(variances * self._row_information[0, 0])

    def _information(self, rows: Array, weights: Array) -> Array:
        """Return the weighted information in theta of the rows in a mask, as (groups, p, p)."""
        return self.equations.matrix(np.where(rows, self._row_information, 0.0) * weights)

    @cached_property
    def _fit_information(self) -> Array:
        """The information behind the fit: that of the kept rows, and of any smooths' penalty."""
        model = self.equations.model
        penalty = model.penalty * np.eye(model.space.size)
        of_the_rows = self._information(self.kept, self.equations.weights)
        return of_the_rows + penalty * self.equations.mean_weight[..., None]

    @cached_property
    def _leverages(self) -> Array:
        """Each row's leverage on the first predictor's coefficients."""
        variances = self.equations.variance(0, self._fit_information)
        with np.errstate(over="ignore"):  # as for a code under a log link
            return without_nan(variances * self._row_information[0, 0])

    def _spent_share(self, kept: Array) -> Array:
        """Return the share of the kept rows' weighted noise that fitting the coefficients takes.

        Each coefficient takes the noise of one row, which is picked in proportion to its leverage.
        """
        equations = self.equations
        chances = equations.counts * kept * (np.clip(self._leverages, 0, 1) + _LEAST_LEVERAGE)
        lost_weight = np.vecdot(chances, equations.own_weights) / (chances.sum(axis=1) + TINY)
        kept_weight = np.vecdot(equations.weights, kept) + TINY
        return np.minimum(
            equations.model.coefficient_count * lost_weight / kept_weight, _MOST_LEVERAGE
        )

    @cached_property
    def _residual_variances(self) -> Array:
        """Each score's variance over that of the noise: under 1 if its row is kept, else over."""
        leverages = np.clip(self._leverages + self._effects_leverages, 0, 1 / TINY)
        fitted = np.maximum(1 - leverages, 1 / _MOST_PREDICTION_VARIANCE)
        if self.equations.model.family.discrete and (leverages > 1).any():
            leverages = np.maximum(leverages * self._levelling() ** 2, np.minimum(leverages, 1))
        return np.where(self.kept, fitted, 1 + np.minimum(leverages, _MOST_PREDICTION_VARIANCE))

    def _levelling(self) -> Array:
        """Return each score over what it would be if it grew in step with its gap, at most 1.

        A count far under a large mean, as beside a wrong covariate or a code for its trials, has a
        score that levels off. An error of the fit moves it less than the row's information
        suggests.
        """
        gaps = np.abs(self.compared.gaps_in_predictor())
        linear_scores = gaps * np.sqrt(self._row_information[0, 0])
        with np.errstate(all="ignore"):
            return np.fmin(np.abs(self._scores.nearest) / linear_scores, 1.0)

    @cached_property
    def _squares(self) -> Array:
        """Each kept row's expected squared score, and 0 for the others."""
        low, high = self._scores
        squares = np.where(self.kept, self._scores.nearest, 0.0) ** 2
        if high is None:
            return squares
        means = basis.over_intervals(
            cut_off(low), cut_off(high), WIDEST, 2, derivatives=False
        ).values[2]
        return np.where(self.kept, np.fmax(means, squares), 0.0)

    @cached_property
    def _least_spread(self) -> Array:
        """The floor under each group's spread of scores, of shape (groups, 1).

        A heap of ties has no spread, nor have rows that lie on the fit, so the floor is high enough
        to keep the nearest other rows attached. Where the law sets the spread, as for counts, a fit
        cannot collapse onto a heap, and the floor stays near 1. With censored rows it is at least
        1. It is 1 for an exact fit, whose errors of arithmetic must not count as noise.
        """
        model = self.equations.model
        sizes = np.abs(self._scores.nearest)
        off_the_fit = self.eligible & (sizes > _ON_THE_FIT) & np.isfinite(sizes)
        floor = self.ties.nearest_others(sizes, self.equations.counts * off_the_fit) / tails.NEAREST
        if not (model.continuous and model.fits_a_spread):
            return np.clip(floor, 1.0, _MOST_SPREAD_FLOOR)[:, None]
        low, high = self._unrounded_scores
        if high is not None and self.ties.step.any():  # at least half a step of rounding
            widths = np.subtract(
                high, low, out=np.zeros(low.shape), where=np.isfinite(low) & np.isfinite(high)
            )
            rounded = self.equations.counts * self.kept * seen_exactly(self.equations.rows)
            floor = np.maximum(floor, weighted_quantile(widths, rounded, 0.5) / 2)
        floor = np.maximum(floor, 1e-100 if self._scores.high is None else 1.0)
        return np.where(model.noiseless, 1.0, floor)[:, None]

    @cached_property
    def _sum_of_squares(self) -> Array:
        return (self._squares * self.equations.counts).sum(axis=1, keepdims=True)

    @cached_property
    def spread(self) -> Array:
        """The deviation of the kept rows' scores, of shape (groups, 1)."""
        return np.maximum(np.sqrt(self._sum_of_squares / self._freedom), self._least_spread)

    @cached_property
    def _studentising_divisors(self) -> Array:
        """What each row's score is divided by, to score it against the other rows."""
        freedom = np.maximum(self._freedom - self.kept, 1)
        of_others = np.maximum(self._sum_of_squares - self._squares / self._residual_variances, 0)
        spreads = np.maximum(np.sqrt(of_others / freedom), self._least_spread)
        return spreads * np.sqrt(self._residual_variances) * self._widening

    @cached_property
    def _widening(self) -> Array:
        """The factor by which limits widen, since a spread from few rows is itself in doubt."""
        return tails.widening(self._freedom - 1)

    @cached_property
    def _unrounded_scores(self) -> Scores:
        """Return the scores, with the intervals that any exact rows were rounded from."""
        if not (self.equations.model.continuous and self.ties.step.any()):
            return self._scores
        rows = self.compared.rows
        (low, high) = self._scores
        with np.errstate(all="ignore"):
            half = self.ties.step[:, None] / 2
            below, above = (self.compared.laws.nonzero.score(rows.y + h) for h in (-half, half))
        below, above = below / self.compared.noise, above / self.compared.noise
        high = low if high is None else high
        rounded = seen_exactly(rows) & (low == high) & np.isfinite(below) & np.isfinite(above)
        return Scores(np.where(rounded, below, low), np.where(rounded, above, high))

    @cached_property
    def likeness(self) -> Array:
        """P-values for the hypothesis that the bulk has the model's shape, as (sides, groups).

        The lower side comes first. A small one means that a long tail there may be genuine.
        """
        # A far row among few widens even a robust fit, so the other rows' spread may be the truer.
        units = np.minimum(
            np.sqrt(self._residual_variances), self._studentising_divisors / self._widening
        )
        scores = self._unrounded_scores.over(units)
        p_value = tails.bulk_likeness(scores, self.equations.counts * self.eligible)
        p_value = np.minimum(p_value, self._most_likeness())
        p_value[self._skewed_by_zero()] = 0.0
        # Far rows that follow a covariate may be only louder ones, so they need a real valley.
        at_random = lies_at_random(self.equations, scores, self.eligible)
        return np.where(at_random, p_value, np.minimum(p_value, tails.VALLEY.least_likeness))

    def _skewed_by_zero(self) -> Array:
        """Return the tails that may be long because zero bounds the responses, as (sides, groups).

        Amounts such as prices are never negative. If the fitted laws nevertheless reach well past
        zero, the noise must be skewed away from it. A few dozen rows can show that, where the
        bulk's own shape cannot.
        """
        model, compared = self.equations.model, self.compared
        specification = model.specification
        explains_zero = specification.censored or specification.truncated or specification.zeros
        if model.family.moves != "loc" or explains_zero:
            return np.zeros((2, len(self.kept)), bool)
        zero = -model.units.centre[..., :1] - compared.origin  # in the rows' standard units
        y = np.atleast_2d(compared.rows.y)
        # A long lower tail is that of negative amounts, and so has no rows above zero.
        none_beyond = ~(np.array([y > zero, y < zero]) & self.kept).any(axis=2)
        if not none_beyond.any():
            return none_beyond
        scores_of_zero = compared.laws.nonzero.score(zero) / (self.spread * compared.noise)
        expected_below = (ndtr(scores_of_zero) * self.equations.counts).sum(axis=1, where=self.kept)
        expected_beyond = np.array([self._kept_count - expected_below, expected_below])
        return none_beyond & (expected_beyond > 1 + _SHARE_PAST_ZERO * self._kept_count)

    def _most_likeness(self) -> Array:
        """Return each group's cap on the ``likeness``, since wide intervals show no shape."""
        low, high = self._unrounded_scores
        counts = self.equations.counts
        if high is None:
            return np.ones(len(counts))
        unseen_share = np.vecdot((low < -1) & (high > 1), counts) / counts.sum(axis=1)
        cap = np.where(unseen_share > _MOST_UNSEEN, 0.0, 1.0)
        if not self.equations.model.family.discrete:
            return cap
        chances = np.where(self.kept, ndtr(high) - ndtr(low), 0.0)
        coarse = np.vecdot(chances, counts) > _COARSE_CHANCE * self._kept_count
        few_others = np.vecdot(self.kept & ~self.ties.heap, counts) < _SHOWING_A_SHAPE
        return np.where(coarse & few_others, tails.STEEP_VALLEY.least_likeness, cap)

    def _rows_between(self, below: Array, above: Array) -> Array:
        """Return the eligible rows whose scores against the others lie from -below to above."""
        scores = self._scores.nearest / self._studentising_divisors
        return self.eligible & (scores > -below[:, None]) & (scores < above[:, None])

    def _past_continuing_rows(self, below: Array, above: Array) -> tuple[Array, Array]:
        """Return the limits, moved past far rows that ``neighbours`` or ``bends`` explain."""
        if np.isinf(below).all() and np.isinf(above).all():
            return below, above
        sizes = np.where(
            self.eligible, np.abs(self._scores.nearest) / self._studentising_divisors, np.inf
        )
        kept = self._rows_between(below, above)
        reached = []
        for order in neighbours.orders(self.equations, self.compared):
            reached.append(neighbours.continued_to(sizes, kept, order, np.minimum(below, above)))
            reached.append(neighbours.loudest(sizes, self.equations.counts * kept, order))
        in_a_bend = self._trend(kept).rows_of_bends(self.eligible & ~kept)
        reached.append(sizes.max(axis=1, where=in_a_bend, initial=0))
        just_beyond = 1.001 * np.max(reached, axis=0)
        return np.maximum(below, just_beyond), np.maximum(above, just_beyond)

    def next_kept(self) -> tuple[Array, Attachment]:
        """Return the rows that are attached, and the limits that tell them from the others."""
        masses = self.equations.counts * self.eligible
        points = points_of(
            self._unrounded_scores, self._studentising_divisors, masses, self.ties.heap
        )
        rules = tails.response_rules(self.equations.model.family)
        below, above = tails.reaches(points, rules, self.likeness)
        below, above = self._past_continuing_rows(below, above)
        kept = self._rows_between(below, above)
        unit = (self.spread * self._widening)[:, 0]
        return kept, Attachment(
            low=-below * unit,
            high=above * unit,
            **self.limits._asdict(),
            leverage=self._spent_share(kept),
            spread=self.spread[:, 0],
            likeness=self.likeness.min(axis=0),
            furthest=np.abs(self._scores.nearest).max(axis=1, where=kept, initial=0),
        )

    def with_agreeing_rows(self) -> Scoring:
        """Return the scoring with each of its ``limits`` lifted if the rows beyond it fit well.

        Covariates so remote that the other rows could not check them stay out. So do codes among
        censored rows, whose law past the last event is a guess.
        """
        limits = self.limits
        squared_radius = np.maximum(self.limits.squared_radius, bulk.UNCHECKED**2)
        lifts = {"squared_radius": squared_radius}
        if np.all(seen_exactly(self.equations.rows)):
            lifts |= {"lowest": np.array(-np.inf), "highest": np.array(np.inf)}
        for name, lifted in lifts.items():
            wider = limits._replace(**{name: np.broadcast_to(lifted, squared_radius.shape)})
            remote = wider.rows(self.equations) & ~limits.rows(self.equations)
            if not remote.any():
                continue
            disagree = self._disagree_with_the_fit(remote)
            if name == "squared_radius" and disagree.any():
                disagree &= ~self._trend(self.kept).bends_through(remote)
            limits = Eligibility(*np.where(remote.any(axis=1) & ~disagree, wider, limits))
        return self if np.array_equal(limits, self.limits) else replace(self, limits=limits)

    def _trend(self, kept: Array) -> Trend:
        return Trend.of(self.compared, self.equations.counts, kept)

    def _disagree_with_the_fit(self, remote: Array) -> Array:
        """Return for each group whether its ``remote`` rows disagree with the fit.

        That is judged by regressing their scores on their covariates. Those whose responses are far
        out by themselves stand apart anyway, so they have no say unless they are the majority.
        """
        equations = self.equations
        far = remote & (np.abs(self._scores.nearest) > FAR_BY_ITSELF * self._studentising_divisors)
        minority = 2 * np.vecdot(far, equations.counts) <= np.vecdot(remote, equations.counts)
        remote = remote & ~(far & minority[:, None])
        low, high = self.compared.scores
        means = basis.over_intervals(low, high, WIDEST, 1, derivatives=False).values[1]
        means = np.clip(means, low, low if high is None else high)  # far out, they underflow to 0
        noise = self.compared.noise
        nearest = self._scores.nearest * noise
        units = self.spread * np.sqrt(1 + self._effects_leverages)
        scores = np.where(np.abs(nearest) < FURTHEST, means, nearest) / units
        scores = cut_off(scores / noise) * noise
        # In this test a row counts by its precision, whatever its weight in the fit is.
        precisions = equations.counts / noise**2
        remote_information = self._information(remote, precisions)

        def squared_pull(pulls: Array, variance: Array) -> Array:
            """Return the chi-squared statistic of the sum of the remote rows' ``pulls``."""
            total = np.zeros(remote_information.shape[:2])
            gradients = equations.gradients[0]
            total[:, gradients.places] = gradients.total(np.where(remote, pulls, 0) * precisions)
            return np.vecdot(total, times_vector(inverse_of_positive(variance), total))

        pulls = scores * np.sqrt(self._row_information[0, 0])
        squared_shift = squared_pull(pulls, remote_information)
        if equations.model.family.discrete:  # whose normal scores are small even far from the mean
            squared_shift = np.fmax(
                squared_shift,
                squared_pull(without_nan(self._terms.scores[0]) / units, remote_information),
            )
        count = (equations.counts * remote).sum(axis=1)
        slight = squared_shift < _LARGE_DISAGREEMENT**2 * count
        if slight.all():
            return ~slight
        # The pull varies with the remote rows' own noise, and with the error of the fit.
        unit_weight = equations.weights.sum(axis=1) / precisions.sum(axis=1)
        of_theta = inverse_of_positive(self._fit_information) * unit_weight[:, None, None]
        from_the_fit = remote_information @ of_theta @ remote_information
        # Under a large mean a score levels off, so the gap in the predictor may show more.
        gap_pulls = self.compared.gaps_in_predictor() * self._row_information[0, 0] / units
        variance = remote_information + from_the_fit
        statistic = np.fmax(squared_pull(pulls, variance), squared_pull(gap_pulls, variance))
        freedom = np.clip(count, 1, max(equations.model.coefficient_count, 1))
        critical_value = chdtri(freedom, _DISAGREEMENT_LEVEL) * self._widening[:, 0] ** 2
        return ~(slight | (statistic < critical_value))
