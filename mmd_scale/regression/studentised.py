"""Each row's score against a fit to the other rows, as by an externally studentised residual.

That is its residual had it been left out, over the spread of the rows that are kept. Every array
has a first axis of groups. Constants without another reason were chosen with the benchmarks
``real_data`` and ``tails``.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, nan_to_num, weighted_quantile
from mmd_scale.regression import basis, exact_fits, tails
from mmd_scale.regression.bends import Trend
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import (
    Scores,
    cut_off,
    seen_exactly,
)
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import WIDEST
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

# The largest variance of a left-out row's prediction, over that of its noise. Without a limit, a
# level whose rows are all left out would take any of them back.
_MOST_PREDICTION_VARIANCE = 100.0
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
    def terms(self) -> RowTerms:
        """Each row's terms in the likelihood."""
        terms = self.compared.likelihood_terms(np.zeros(len(self.kept)))
        assert terms.information is not None
        if self.equations.model.categorical:  # or a row whose class is certain could never disagree
            terms.information[0, 0] = np.maximum(terms.information[0, 0], _LEAST_INFORMATION)
        return terms

    @property
    def row_information(self) -> Array:
        """Each row's information in the predictors, as (predictors, predictors, groups, rows)."""
        assert self.terms.information is not None
        return self.terms.information

    @cached_property
    def scores(self) -> Scores:
        """Each row's normal score under the fit, before it is studentised."""
        return self.compared.plain_scores

    @cached_property
    def kept_count(self) -> Array:
        """Each group's number of kept rows."""
        return (self.equations.counts * self.kept).sum(axis=1)

    @cached_property
    def _freedom(self) -> Array:
        """The kept rows' residual degrees of freedom, at least 1, of shape (groups, 1)."""
        leverages = np.clip(self._leverages, 0, 1) + np.minimum(self.effects_leverages, 1)
        spent = (self.equations.counts * self.kept * leverages).sum(axis=1)
        return np.maximum(self.kept_count - spent, 1)[:, None]

    @cached_property
    def effects_leverages(self) -> Array:
        """Each row's leverage on its own effects, or 0 if it has none."""
        pairs = zip(self.equations.rows.members, self.equations.model.effects, strict=True)
        variances = sum(members.variance(effects.variances) for members, effects in pairs)
        return nan_to_num(variances * self.row_information[0, 0])

    def information(self, rows: Array, weights: Array) -> Array:
        """Return the weighted information in theta of the rows in a mask, as (groups, p, p)."""
        return self.equations.matrix(np.where(rows, self.row_information, 0.0) * weights)

    @cached_property
    def fit_information(self) -> Array:
        """The information behind the fit: that of the kept rows, and of any smooths' penalty."""
        model = self.equations.model
        penalty = model.penalty * np.eye(model.space.size)
        of_the_rows = self.information(self.kept, self.equations.weights)
        return of_the_rows + penalty * self.equations.mean_weight[..., None]

    @cached_property
    def predictor_variances(self) -> Array:
        """The variance of each row's first predictor under the fit, times the row's own weight."""
        return self.equations.variance(0, self.fit_information)

    @cached_property
    def _leverages(self) -> Array:
        """Each row's leverage on the first predictor's coefficients."""
        with np.errstate(over="ignore"):  # as for a code under a log link
            return nan_to_num(self.predictor_variances * self.row_information[0, 0])

    def spent_share(self, kept: Array) -> Array:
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
    def residual_variances(self) -> Array:
        """Each score's variance over that of the noise: under 1 if its row is kept, else over."""
        leverages = np.clip(self._leverages + self.effects_leverages, 0, 1 / TINY)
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
        linear_scores = gaps * np.sqrt(self.row_information[0, 0])
        with np.errstate(all="ignore"):
            return np.fmin(np.abs(self.scores.nearest) / linear_scores, 1.0)

    @cached_property
    def _squares(self) -> Array:
        """Each kept row's expected squared score, and 0 for the others."""
        low, high = self.scores
        squares = np.where(self.kept, self.scores.nearest, 0.0) ** 2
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
        sizes = np.abs(self.scores.nearest)
        off_the_fit = self.eligible & (sizes > _ON_THE_FIT) & np.isfinite(sizes)
        floor = self.ties.nearest_others(sizes, self.equations.counts * off_the_fit) / tails.NEAREST
        if not (model.continuous and model.fits_a_spread):
            return np.clip(floor, 1.0, _MOST_SPREAD_FLOOR)[:, None]
        low, high = self.unrounded_scores
        if high is not None and self.ties.step.any():  # at least half a step of rounding
            widths = np.subtract(
                high, low, out=np.zeros(low.shape), where=np.isfinite(low) & np.isfinite(high)
            )
            rounded = self.equations.counts * self.kept * seen_exactly(self.equations.rows)
            floor = np.maximum(floor, weighted_quantile(widths, rounded, 0.5) / 2)
        floor = np.maximum(floor, 1e-100 if self.scores.high is None else 1.0)
        exact = model.noiseless
        if (floor > 1).any() and self.scores.high is None:  # the floor may rest on outliers alone
            exact = exact | self._has_become_exact()
        return np.where(exact, 1.0, floor)[:, None]

    def _has_become_exact(self) -> Array:
        """Return which groups are exact fits now, although their starts were only near that."""
        gaps = nan_to_num(self.compared.gaps_in_predictor())
        responses = self.compared.fitted + gaps
        error = exact_fits.rounding_error(responses)
        residuals = np.where(np.abs(gaps) > error[:, None], gaps, 0.0)
        coefficient_count = self.equations.model.coefficient_count
        return exact_fits.is_exact(residuals, responses, self.ties.heap, coefficient_count)

    @cached_property
    def _sum_of_squares(self) -> Array:
        return (self._squares * self.equations.counts).sum(axis=1, keepdims=True)

    @cached_property
    def spread(self) -> Array:
        """The deviation of the kept rows' scores, of shape (groups, 1)."""
        return np.maximum(np.sqrt(self._sum_of_squares / self._freedom), self._least_spread)

    @cached_property
    def studentising_divisors(self) -> Array:
        """What each row's score is divided by, to score it against the other rows."""
        freedom = np.maximum(self._freedom - self.kept, 1)
        of_others = np.maximum(self._sum_of_squares - self._squares / self.residual_variances, 0)
        spreads = np.maximum(np.sqrt(of_others / freedom), self._least_spread)
        return spreads * np.sqrt(self.residual_variances) * self.widening

    @cached_property
    def widening(self) -> Array:
        """The factor by which limits widen, since a spread from few rows is itself in doubt."""
        return tails.widening(self._freedom - 1)

    @cached_property
    def unrounded_scores(self) -> Scores:
        """Return the scores, with the intervals that any exact rows were rounded from."""
        if not (self.equations.model.continuous and self.ties.step.any()):
            return self.scores
        rows = self.compared.rows
        (low, high) = self.scores
        with np.errstate(all="ignore"):
            half = self.ties.step[:, None] / 2
            below, above = (self.compared.laws.nonzero.score(rows.y + h) for h in (-half, half))
        below, above = below / self.compared.noise, above / self.compared.noise
        high = low if high is None else high
        rounded = seen_exactly(rows) & (low == high) & np.isfinite(below) & np.isfinite(above)
        return Scores(np.where(rounded, below, low), np.where(rounded, above, high))

    def trend(self, kept: Array) -> Trend:
        """Return the fitted values beside the responses, where the fit is to the ``kept`` rows."""
        return Trend.of(self.compared, self.equations.counts, kept, self.equations.bulk_covariates)
