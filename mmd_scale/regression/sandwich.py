"""The meat of a regression's sandwich covariance, with ``few_rows``' correction for each row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import without_nan
from mmd_scale.few_rows import restored_share
from mmd_scale.regression import neighbours
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

_LEAST_LEFT = 0.2  # of a row's noise in its residual, under which the residual is mostly rounding
#: A row's leverage under which its score would grow by a thousandth.
NO_LEVERAGE = 1e-3
_SLIGHT = 0.02  # a leverage under which the pooled noise is at most 4% of a row's


class Pooled(NamedTuple):
    """What all the rows of each group say together.

    That is the weighted sum of their ``information`` in theta; and for each predictor
    the ``dispersions``, by which the scores vary more than the model says, of shape (predictors,
    groups, 1). In the groups whose weights prove to be ``inverse_variances``, the first of those
    is that of a row of weight 1.
    """

    information: Array
    dispersions: Array
    inverse_variances: Array

    def noise(self, equations: Equations) -> Array:
        """Return each row's dispersions, as (predictors, groups, rows or 1)."""
        return _by_weight(self.dispersions, equations, self.inverse_variances)

    @classmethod
    def of(
        cls,
        equations: Equations,
        compared: Comparison,
        terms: RowTerms,
        rung: Rung,
        information: Array,
    ) -> Pooled:
        """Return the pooled noise from some rows' terms. ``information`` is that of all rows.

        The rows of most leverage may be louder than the others, and then their noise counts. It
        shows in their own residuals, or in a trend of the spread along the fitted values. Neither
        shows among censored rows, where it is being an event that gives a row its leverage.
        """
        leverages = equations.leverages(terms, information)
        squares = terms.scores**2
        expected = _diagonals(_typical(terms, rung)) * np.maximum(1 - leverages, _LEAST_LEFT)
        uncensored = not equations.model.specification.censored
        inverse_variances = uncensored & _light_rows_are_louder(
            equations, compared, squares[0], expected[0]
        )
        expected = _by_weight(expected, equations, inverse_variances)
        # The model's own noise is the least, unless the weights or the responses set another unit.
        fractions = equations.model.family.discrete & (equations.rows.y % 1 > 0).any(axis=-1)
        dispersions = np.ones(leverages.shape[:2])
        dispersions[0] = ~(inverse_variances | fractions)
        weightings = [equations.weights]
        if uncensored:
            weightings.append(equations.weights * leverages**2)
        with np.errstate(all="ignore"):
            for weights in weightings:
                observed, predicted = ((weights * each).sum(axis=2) for each in (squares, expected))
                ratios = np.where(predicted > 0, observed / predicted, 1.0)
                dispersions = np.fmax(dispersions, ratios)
            may_have_a_trend = uncensored and rung.flat and equations.model.continuous
            if may_have_a_trend and leverages[0].max() > _SLIGHT:
                sizes = np.sqrt(squares[0] / expected[0])
                masses = equations.counts * (expected[0] > 0)
                order = neighbours.by_fitted_value(compared, sizes.shape)
                spreads, statistic = neighbours.trend_of(sizes, masses, order)
                by_trend = np.vecdot(spreads**2, weights[0]) / weights[0].sum(axis=1)
                clear = np.abs(statistic) > neighbours.CLEAR_TREND
                dispersions[0] = np.fmax(dispersions[0], by_trend * clear)
        return cls(information, dispersions[..., None], inverse_variances)


def _light_rows_are_louder(
    equations: Equations, compared: Comparison, squares: Array, expected: Array
) -> Array:
    """Return the groups whose squared scores, over the ``expected``, clearly fall with weight."""
    if not equations.unequally_weighted:
        return np.zeros(len(squares), bool)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(squares / expected)
    order = neighbours.in_order_of(equations.own_weights, compared)
    _, statistic = neighbours.trend_of(sizes, equations.counts * (expected > 0), order)
    return statistic < -neighbours.CLEAR_TREND


def _by_weight(noise: Array, equations: Equations, inverse_variances: Array) -> Array:
    """Return each predictor's noise, with the first one's over the weights in some groups."""
    if not inverse_variances.any():
        return noise
    divisors = np.ones((len(noise), *equations.weights.shape))
    divisors[0, inverse_variances] = equations.own_weights[inverse_variances]
    return noise / divisors


class Meat(NamedTuple):
    """Sums over rows, which add across blocks.

    ``products`` (groups, p + 1, p + 1) adds up the outer products of the rows' scores and
    closeness. Each row has a share in the variance of each predictor. ``shares`` adds those up, and
    ``noise`` adds up their squares. Both have the shape (groups, predictors).
    """

    products: Array
    shares: Array
    noise: Array

    @classmethod
    def of(cls, equations: Equations, terms: RowTerms, rung: Rung, pooled: Pooled | None) -> Meat:
        """Return the sums over some rows. Without ``pooled``, no row has any leverage."""
        entries = terms.contributions[:, None] * terms.contributions
        squares = terms.scores**2
        variances = np.ones(squares.shape)
        if pooled is not None:
            assert terms.information is not None
            variances = equations.variances(pooled.information)
            leverages = variances * _diagonals(terms.information)
            squares = squares / np.maximum(1 - leverages, _LEAST_LEFT)
            shares = _restored(equations, terms, leverages)
            if rung.flat and equations.model.specification.censored:
                # Theta's leverage falls on the events, whose curvature is negative without that of
                # the censored rows. So their own products are stretched instead.
                by_effects = equations.random_leverages(terms)
                entries[:-1, :-1] /= np.maximum(1 - shares[0] + by_effects, _LEAST_LEFT)
                shares = np.broadcast_to(by_effects, shares.shape)
            roots = np.sqrt(shares * pooled.noise(equations))
            entries[:-1, :-1] += roots[:, None] * roots * _typical(terms, rung)
        counts = equations.counts
        weighted = without_nan(variances) * equations.weights
        return cls(
            equations.matrix(entries * (equations.weights**2 / counts)),
            (squares * weighted).sum(axis=2).T,
            ((squares * weighted) ** 2 / counts).sum(axis=2).T,
        )

    @property
    def freedom(self) -> Array:
        """Satterthwaite's degrees of freedom for each predictor's variance."""
        with np.errstate(all="ignore"):
            return without_nan(2 * self.shares**2 / self.noise, nan=np.inf, posinf=np.inf)


def restored_contributions(
    equations: Equations, terms: RowTerms, rung: Rung, pooled: Pooled, counted: float, usual: float
) -> Array:
    """Return the contributions of weighted or dependent rows, with the fitted noise restored.

    Only a share of each leverage is ``counted``. Such rows need not be equally noisy, and noise
    that is added to each would add up in a cluster's sum. So they are stretched, as in HC3, and
    the model speaks only for those that nearly fit themselves. The ``usual`` leverage, which every
    row of a short panel has, is made up for only once, as in HC2.
    """
    leverages = equations.leverages(terms, pooled.information)
    shares = _restored(equations, terms, leverages, counted, usual)
    contributions = terms.contributions.copy()
    left = np.maximum(1 - shares, _LEAST_LEFT)
    typical_squares = pooled.noise(equations) * _diagonals(_typical(terms, rung))
    added = (1 - (1 - shares) / left) * typical_squares
    squares = np.maximum(terms.scores**2 / left + added, 0)
    contributions[:-1] = np.copysign(np.sqrt(squares), terms.scores)
    return contributions


def _restored(
    equations: Equations, terms: RowTerms, leverages: Array, counted: float = 1.0, usual: float = 0
) -> Array:
    """Return the share of the model's variance that each row's scores get back.

    The model says just how much of it a row's random effects take.
    """
    leverages = leverages.copy()
    leverages[1:] += leverages[0]  # a residual that is too small shrinks a scale too
    by_effects = equations.random_leverages(terms)
    fixed = counted * (leverages - by_effects)
    counted_twice = np.clip(fixed, 0, min(usual, 1 - _LEAST_LEFT))
    shares = 1 - (1 - restored_share(fixed)) / (1 - counted_twice)
    return np.minimum(counted * by_effects + shares, 1)


def _typical(terms: RowTerms, rung: Rung) -> Array:
    """Return what the model expects of each row's products of scores.

    For a likelihood that is its own curvature, which holds however the row was seen.
    """
    assert terms.slopes is not None and terms.information is not None
    return terms.slopes[:-1] if rung.flat else terms.information


def _diagonals(matrices: Array) -> Array:
    return np.einsum("kk...->k...", matrices)
