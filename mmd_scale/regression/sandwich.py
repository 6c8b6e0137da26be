"""The meat of a regression's sandwich covariance, with ``few_rows``' correction for each row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import nan_to_num
from mmd_scale.few_rows import restored_share
from mmd_scale.regression import neighbours
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import Comparison, RowTerms, diagonals
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

# The floor under 1 - leverage, the share of a row's noise variance that is left in its residual.
# With less, the residual is mostly rounding.
_LEAST_LEFT = 0.2
#: A smaller leverage needs no correction, since the row's score would grow by under a thousandth.
NO_LEVERAGE = 1e-3
# Under this leverage at most 4% of a row's variance comes from the pooled noise, so no trend in
# that noise is sought.
_SLIGHT_LEVERAGE = 0.02


class Pooled(NamedTuple):
    """The information and the overdispersion of all the rows of each group.

    ``information`` (groups, p, p) is their weighted sum in theta. ``dispersions`` (predictors,
    groups, 1) are the variances of the scores over what the model expects. ``inverse_variances``
    marks the groups whose weights prove to be inverse variances. In those, the first predictor's
    dispersion is that of a row of weight 1.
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
        squares = terms.pulls**2
        left = np.maximum(1 - leverages, _LEAST_LEFT)
        expected = diagonals(_expected_products(terms, rung)) * left
        uncensored = not equations.model.specification.censored
        inverse_variances = uncensored & _light_rows_are_louder(
            equations, compared, squares[0], expected[0]
        )
        expected = _by_weight(expected, equations, inverse_variances)
        # The model's own noise is the least, unless the weights or the responses set another unit.
        has_fractions = (equations.rows.y % 1 > 0).any(axis=-1)
        fractional_counts = equations.model.family.discrete & has_fractions
        dispersions = np.ones(leverages.shape[:2])  # floors, which the estimates below may raise
        dispersions[0] = np.where(inverse_variances | fractional_counts, 0.0, 1.0)
        by_leverage = equations.weights * leverages**2
        weightings = [equations.weights, by_leverage] if uncensored else [equations.weights]
        with np.errstate(all="ignore"):
            for weights in weightings:
                observed, predicted = ((weights * each).sum(axis=2) for each in (squares, expected))
                ratios = np.where(predicted > 0, observed / predicted, 1.0)
                dispersions = np.fmax(dispersions, ratios)
            may_have_a_trend = uncensored and rung.is_top and equations.model.continuous
            if may_have_a_trend and leverages[0].max() > _SLIGHT_LEVERAGE:
                by_trend = _dispersion_by_trend(
                    equations, compared, squares[0], expected[0], by_leverage[0]
                )
                dispersions[0] = np.fmax(dispersions[0], by_trend)
        return cls(information, dispersions[..., None], inverse_variances)


def _dispersion_by_trend(
    equations: Equations, compared: Comparison, squares: Array, expected: Array, weights: Array
) -> Array:
    """Return each group's weighted mean dispersion on a trend along the fitted values.

    It is 0 for a group whose trend is not clear.
    """
    sizes = np.sqrt(squares / expected)
    order = neighbours.by_fitted_value(compared, sizes.shape)
    spreads, statistic = neighbours.trend_of(sizes, equations.counts * (expected > 0), order)
    clear = np.abs(statistic) > neighbours.CLEAR_TREND
    return np.vecdot(spreads**2, weights) / weights.sum(axis=1) * clear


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
    closeness. ``shares`` adds up each row's contribution to the variance of each predictor, and
    ``squared_shares`` the squares of those. Both have the shape (groups, predictors), and give
    ``freedom``.
    """

    products: Array
    shares: Array
    squared_shares: Array

    @classmethod
    def of(cls, equations: Equations, terms: RowTerms, rung: Rung, pooled: Pooled | None) -> Meat:
        """Return the sums over some rows. Without ``pooled``, no row has any leverage."""
        entries = terms.contributions[:, None] * terms.contributions
        squares = terms.pulls**2
        variances = np.ones(squares.shape)
        if pooled is not None:
            assert terms.information is not None
            variances = equations.variances(pooled.information)
            leverages = variances * diagonals(terms.information)
            squares = squares / np.maximum(1 - leverages, _LEAST_LEFT)
            restored = _restored_shares(equations, terms, leverages)
            if rung.is_top and equations.model.specification.censored:
                # Theta's leverage falls on the events, whose curvature is negative without that of
                # the censored rows. So their own products are stretched instead.
                by_effects = equations.random_leverages(terms)
                entries[:-1, :-1] /= np.maximum(1 - restored[0] + by_effects, _LEAST_LEFT)
                restored = np.broadcast_to(by_effects, restored.shape)
            roots = np.sqrt(restored * pooled.noise(equations))
            entries[:-1, :-1] += roots[:, None] * roots * _expected_products(terms, rung)
        counts = equations.counts
        weighted = nan_to_num(variances) * equations.weights
        row_shares = squares * weighted
        return cls(
            products=equations.matrix(entries * (equations.weights**2 / counts)),
            shares=row_shares.sum(axis=2).T,
            squared_shares=(row_shares**2 / counts).sum(axis=2).T,
        )

    @property
    def freedom(self) -> Array:
        """Satterthwaite's degrees of freedom for each predictor's variance."""
        with np.errstate(all="ignore"):
            freedom = 2 * self.shares**2 / self.squared_shares
            return nan_to_num(freedom, nan=np.inf, posinf=np.inf)


def restored_contributions(
    equations: Equations, terms: RowTerms, rung: Rung, pooled: Pooled, counted: float, usual: float
) -> Array:
    """Return the contributions of weighted or dependent rows, with the noise that fitting took.

    Such rows need not be equally noisy, and noise that is added to each would add up in a cluster's
    sum. So their scores are scaled up, as in HC3, and the model's variance is added only for those
    that nearly fit themselves. Each leverage is first multiplied by ``counted``. The ``usual``
    leverage, which every row of a short panel has, is made up for only once, as in HC2.
    """
    leverages = equations.leverages(terms, pooled.information)
    shares = _restored_shares(equations, terms, leverages, counted, usual)
    contributions = terms.contributions.copy()
    left = np.maximum(1 - shares, _LEAST_LEFT)
    expected_squares = pooled.noise(equations) * diagonals(_expected_products(terms, rung))
    from_the_model = (1 - (1 - shares) / left) * expected_squares
    squares = np.maximum(terms.pulls**2 / left + from_the_model, 0)
    contributions[:-1] = np.copysign(np.sqrt(squares), terms.pulls)
    return contributions


def _restored_shares(
    equations: Equations, terms: RowTerms, leverages: Array, counted: float = 1.0, usual: float = 0
) -> Array:
    """Return the share of the model's variance that each row's scores get back.

    The leverage on a row's random effects is given back as it is, and that on the coefficients
    goes through ``restored_share``. ``counted`` and ``usual`` are as in ``restored_contributions``.
    """
    leverages = leverages.copy()
    leverages[1:] += leverages[0]  # a residual that is too small shrinks a scale too
    by_effects = equations.random_leverages(terms)
    by_coefficients = counted * (leverages - by_effects)
    usual_part = np.clip(by_coefficients, 0, min(usual, 1 - _LEAST_LEFT))
    shares = 1 - (1 - restored_share(by_coefficients)) / (1 - usual_part)
    return np.minimum(counted * by_effects + shares, 1)


def _expected_products(terms: RowTerms, rung: Rung) -> Array:
    """Return what the model expects of each row's products of scores.

    For a likelihood that is its own curvature, which holds however the row was seen.
    """
    assert terms.slopes is not None and terms.information is not None
    return terms.slopes[:-1] if rung.is_top else terms.information
