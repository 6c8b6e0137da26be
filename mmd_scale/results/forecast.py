"""The laws of some new rows under a fitted regression, and the intervals of what they give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.arrays import TINY, times_vector
from mmd_scale.families.links import IDENTITY
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.regression.model import Regression
from mmd_scale.regression.specification import Split
from mmd_scale.results.entries import Entries
from mmd_scale.types import Array

# The step of central differences in a predictor, in its standard errors. It leaves a relative error
# of about its square.
_STEP = 1e-4
# The step is at most this share of 1 + the predictor's size, so a huge error cannot make it long.
_LONGEST_STEP = 1e-3
# The step of the mean's slope, as a share of 1 + the predictor's size. Near the cube root of a
# double's precision, 6e-6, central differences lose as much to rounding as to curvature.
_MEAN_STEP = 1e-6


def split(model: Regression, part: Array) -> Split:
    """Return rows without a response, split into the model's parts, with 0 in its place."""
    return model.split(np.column_stack([np.zeros(len(part)), part]).astype(float))


class Uncertainty(NamedTuple):
    """What a forecast's intervals rest on.

    ``root`` is the fit's ``Entries.entry_root``. ``shifted`` has the parameters' values by name,
    with the entries that the data does not determine moved aside.
    """

    root: Array
    shifted: Mapping[str, Any]

    @classmethod
    def of(cls, entries: Entries, undetermined: Array) -> Uncertainty:
        """Return the uncertainty of some entries, given a mask of the undetermined ones."""
        return cls(entries.entry_root(undetermined), entries.by_name(entries.shifted(undetermined)))


@dataclass(frozen=True)
class Forecast:
    """The laws of some new rows, under the parameters' ``values`` in the user's units.

    ``uncertainty`` is the fit's, or None if no standard error is needed. An interval is three
    columns: the estimate, the lower end and the upper end.
    """

    model: Regression
    values: Mapping[str, Any]
    uncertainty: Uncertainty | None
    rows: Split

    @cached_property
    def etas(self) -> Array:
        """The linear predictors, of shape (predictors, rows). An incomplete row is NaN in all."""
        _, *by_row = np.broadcast_arrays(self.rows.y, *self.model.etas_from(self.values, self.rows))
        etas = np.array(by_row)
        has_a_gap = np.isnan(etas).any(axis=0)
        if self.rows.trials is not None:
            has_a_gap |= np.isnan(self.rows.trials)
        return np.where(has_a_gap, np.nan, etas)

    def laws(self, change: Array | float = 0.0) -> RowLaws:
        """Return the rows' laws, with ``change`` added to their predictors.

        They are laws of the responses divided by ``fitted_unit``, which is 1 but for some counts.
        """
        first, *others = self.etas + change
        return self.model.laws_at([first - np.log(self.model.fitted_unit), *others], self.rows)

    @cached_property
    def eta_covariance(self) -> Array:
        """The covariance of each row's predictors, of shape (rows, predictors, predictors)."""
        assert self.uncertainty is not None
        return self.model.eta_covariance(self.values, self.uncertainty.root, self.rows)

    @cached_property
    def undetermined(self) -> Array:
        """A mask of the complete rows whose laws depend on an entry that the data leaves open."""
        assert self.uncertainty is not None
        shifted = replace(self, values=self.uncertainty.shifted)
        return (shifted.etas != self.etas).any(axis=0) & ~np.isnan(self.etas[0])

    def _interval(self, estimate: Array, lower: Array, upper: Array) -> Array:
        """Return the columns of an interval, which has no ends in an ``undetermined`` row."""
        lower = np.where(self.undetermined, -np.inf, lower)
        upper = np.where(self.undetermined, np.inf, upper)
        return np.column_stack([estimate, lower, upper])

    def _gradient(self, function: Callable[[RowLaws], Array]) -> Array:
        """Return a function's slopes in the predictors, of shape (rows, predictors)."""
        steps = _STEP * np.sqrt(np.abs(np.einsum("rkk->kr", self.eta_covariance)))
        steps = np.minimum(steps, _LONGEST_STEP * (1 + np.abs(self.etas)))
        moves = steps * np.eye(len(steps))[..., None]
        differences = np.array([function(self.laws(h)) - function(self.laws(-h)) for h in moves])
        return np.nan_to_num(differences / (2 * steps), posinf=0, neginf=0).T

    def _standard_error(self, function: Callable[[RowLaws], Array]) -> Array:
        """Return the standard error of a function of each row's law, by the delta method."""
        slopes = self._gradient(function)
        return np.sqrt(np.abs(np.vecdot(slopes, times_vector(self.eta_covariance, slopes))))

    def in_first_predictor(self, change: Array) -> Array:
        """Return an array (predictors, rows) with ``change`` in its first line, and 0 elsewhere."""
        return np.eye(len(self.etas))[:, :1] * change

    def mean(self) -> Array:
        """Return each row's mean response."""
        return self.laws().mean() * self.model.fitted_unit

    def chances(self) -> Array:
        """Return each class's probability, of shape (rows, classes)."""
        return self.laws().outcomes().T

    def survival(self, times: Array, critical_value: float) -> Array:
        """Return each row's survival probability at each time, with its interval.

        The shape is (rows x times, 3), with each row's times together. An interval is symmetric in
        the time's normal score.
        """
        chances = []
        for time in times[:, None] / self.model.fitted_unit:
            score = functools.partial(RowLaws.score, y=time)
            margin = critical_value * self._standard_error(score)
            probit = -score(self.laws())
            chances.append(ndtr(self._interval(probit, probit - margin, probit + margin)))
        return np.stack(chances, axis=1).reshape(-1, 3)

    def mean_interval(self, critical_value: float) -> Array:
        """Return each row's mean and its interval, symmetric on the link's scale, as (rows, 3)."""
        link = self.model.predictors[0].link if self.model.family.central else IDENTITY
        trials = 1 if self.rows.trials is None else self.rows.trials
        error = self._standard_error(lambda laws: link.apply(laws.mean() / trials))
        mean = self.mean()
        linked = link.apply(mean / trials)
        lower = trials * link.inverse(linked - critical_value * error)
        upper = trials * link.inverse(linked + critical_value * error)
        return self._interval(mean, lower, upper)

    def response_interval(self, critical_value: float, level: float) -> Array:
        """Return each row's mean and the ends of its prediction interval, of shape (rows, 3).

        The ends are the law's quantiles, moved out to allow for the fit's error. On the first
        predictor's scale, the law's margin and the fit's are added in quadrature.
        """
        score = -ndtri((1 - level) / 2)
        law_margin = self.spread() * score
        fit_margin = critical_value * np.sqrt(np.abs(self.eta_covariance[:, 0, 0]))
        further = np.nan_to_num(np.hypot(law_margin, fit_margin) - law_margin)
        move = self.in_first_predictor(further * self.direction())
        ends = (self.laws(side * move).quantile(np.full(1, side * score)) for side in (-1, 1))
        return self._interval(self.mean(), *(end * self.model.fitted_unit for end in ends))

    def direction(self) -> Array:
        """Return 1 where the first predictor moves the law up, and -1 where it moves it down."""
        if self.model.family.central:
            return np.ones(1)
        median = self.laws().quantile(np.zeros(1))
        return np.where(self._gradient(lambda laws: laws.score(median))[:, 0] > 0, -1.0, 1.0)

    def spread(self) -> Array:
        """Return each law's standard deviation on the first predictor's scale, of shape (rows,).

        That is the change of the predictor that moves the law's mean by one standard deviation.
        """
        laws = self.laws()
        step = _MEAN_STEP * (1 + np.abs(self.etas[0]))
        up = self.laws(self.in_first_predictor(step)).nonzero.untruncated
        down = self.laws(self.in_first_predictor(-step)).nonzero.untruncated
        rise = up.mean() - down.mean()
        deviation = self.model.family.standard_deviation(laws.values, laws.trials)
        if not np.isfinite(deviation).all():  # quantiles stand in for moments that do not exist
            middle = np.zeros(1)
            rise = np.where(np.isfinite(rise), rise, up.quantile(middle) - down.quantile(middle))
            one_score_up = laws.quantile(np.ones(1)) - laws.quantile(middle)
            deviation = np.where(np.isfinite(deviation), deviation, one_score_up)
        return deviation * 2 * step / np.maximum(np.abs(rise), TINY)

    def quantiles(self, levels: Array, critical_value: float) -> Array:
        """Return the interval of each row's quantile at each level, of shape (rows x levels, 3).

        ``levels`` are probabilities. An interval's ends are the quantile at the two points of the
        predictors' confidence ellipsoid that move it furthest, to first order.
        """
        by_level = []
        for score in ndtri(levels)[:, None]:
            quantile = self.laws().quantile(score)
            slopes = self._gradient(functools.partial(_chance_of_more, quantile))
            direction = times_vector(self.eta_covariance, slopes)
            error = np.sqrt(np.abs(np.vecdot(slopes, direction)) + TINY)
            move = critical_value * direction.T / error
            lower, upper = self.laws(-move).quantile(score), self.laws(move).quantile(score)
            by_level.append(self._interval(quantile, lower, upper))
        return np.stack(by_level, axis=1).reshape(-1, 3) * self.model.fitted_unit


def _chance_of_more(y: Array, laws: RowLaws) -> Array:
    """Return P(Y > y), whose gradient says which way the law's quantile at y rises.

    For counts P(Y >= y) is added, since P(Y > y) is always 0 if y is the greatest possible count.
    """
    above = ndtr(-laws.score(y))
    return above + ndtr(-laws.score(y - 1)) if laws.family.discrete else above
