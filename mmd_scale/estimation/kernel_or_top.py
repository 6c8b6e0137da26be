"""Whether a kernel should replace the top rung, judged at the lowest rung's robust fit.

It does so where outliers overlap the attached rows, and where it is clearly more precise or
steadier. Every array has a first axis of groups. The constants were chosen with the benchmark
``tails``.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc, chdtri, ndtr, pdtrc

from mmd_scale.arrays import histogram
from mmd_scale.estimation.roots import Solution
from mmd_scale.matrices import chi_squared
from mmd_scale.regression import bulk_shape, neighbours
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.regression.scores_metric import LADDER, Attachment
from mmd_scale.regression.studentised import FAR_BY_ITSELF, Eligibility, Scoring
from mmd_scale.regression.thin_designs import FEW
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

# A kernel replaces the likelihood where its errors are smaller by this factor, as for t(3) noise.
_CLEAR_GAIN = 1.15
# The edges of the bins of absolute normal scores in which the two sides of a fit are compared.
_BIN_EDGES = np.array([1.0, 2.0, 3.0, 6.0])
_FIRST_TAIL_BIN = 3  # the index of the bin that starts at a normal score of 3
_NEAR = 6.0  # standard deviations from the fit, within which bad rows overlap the good ones
_SIGNIFICANCE = 0.01  # the level of the tests for skew, and for too many rows in a tail
# The test for a slow tail has a level of this number over the number of rows, and at most 0.1. It
# falls with the rows, since a kernel that wrongly takes over biases the mean by ever more errors.
_SLOW_TAIL_LEVEL = 10.0
# An overlap counts only if the p-value that the bulk is like the model's own is at least this,
# since a small sample of overdispersed counts often passes 0.02.
_SURELY_ALIKE = 0.2
# A tenth of the rows at ``_NEAR`` deviations raises the top rung's spread of scores to about this.
# Counts that spread wider are overdispersed throughout.
_MOST_OVERLAP_SPREAD = 2.0
# A kernel is tried only if Kish's effective sample size is at least this share of the rows, as it
# is under most surveys' weights.
_LEAST_EFFECTIVE = 0.5


def kernel_may_be_better(equations: Equations) -> bool:
    """Return whether a kernel is worth trying, which it never is for classes.

    With few rows to a coefficient or an effect, a kernel too often seems precise by chance. Under
    very unequal weights it follows the few heaviest rows.
    """
    model = equations.model
    squared_weights = np.vdot(equations.weights, equations.own_weights)
    effective_count = equations.weights.sum() ** 2 / squared_weights  # Kish's
    if effective_count < _LEAST_EFFECTIVE * equations.counts.sum():
        return False
    effects = sum((len(each.levels) - 1) * len(each.terms) for each in model.groupings)
    columns = 0 if model.plain else max(model.coefficient_count, int(model.moving[0].sum()))
    return not model.categorical and model.units.n >= FEW * (columns + effects)


@dataclass(frozen=True)
class KernelFit:
    """The narrowest kernel's ``solution``, beside the equations of the ``attached`` rows."""

    attached: Equations
    solution: Solution

    @cached_property
    def _at(self) -> Equations:
        """The attached rows' equations, as they hold at the kernel's theta."""
        return self.attached.at(self.solution.theta)

    @cached_property
    def _compared(self) -> Comparison:
        """All the rows beside their laws at the kernel's theta."""
        return self._at.compared(self.solution.theta)

    @property
    def _limits(self) -> Attachment:
        assert self.attached.model.attachment
        return self.attached.model.attachment

    @property
    def _no_groups(self) -> Array:
        return np.zeros(len(self.solution.theta), bool)

    def shows_an_overlap(self) -> Array:
        """Return a mask of the groups whose top rung keeps the near end of a clump of outliers.

        Their bulk is like the model's own, but one tail falls more slowly than that of any law
        with a variance. Those of its rows that are kept pull the top rung's fit, which then draws
        in further ones. A kernel gives them little weight. That bulk must be most of the attached
        rows, unlike the small counts among overdispersed ones of every size.
        """
        if not kernel_may_be_better(self.attached):
            return self._no_groups
        at, limits = self._at, self._limits
        scores = self._compared.plain_scores.nearest
        is_attached = at.attached(self._compared)
        keeps_too_many = _too_many_in_a_tail(counts_by_side(scores, at.counts * is_attached))
        keeps_too_many &= limits.spread[:, None] < _MOST_OVERLAP_SPREAD
        if not keeps_too_many.any():
            return self._no_groups
        eligibility = Eligibility(limits.squared_radius, limits.lowest, limits.highest)
        ties = Ties.of(np.atleast_2d(at.rows.y), at.counts)
        not_far = np.abs(scores) < FAR_BY_ITSELF
        scoring = Scoring(at, self._compared, not_far & is_attached, eligibility, ties)
        alike = bulk_shape.likeness(scoring).min(axis=0) >= _SURELY_ALIKE
        slow = _falls_slowly(counts_by_side(scores, at.counts * (scoring.eligible & not_far)))
        attached_share = np.vecdot(is_attached, at.weights) / at.weights.sum(axis=1)
        is_the_bulk = self.solution.sound & (2 * self.solution.explained > attached_share)
        return is_the_bulk & alike & (keeps_too_many & slow).any(axis=1)

    def beats(self, top: Solution) -> Array:
        """Return a mask of the groups where the kernel estimates what ``top`` does, and better.

        The two must agree, and the noise must have two tails that are alike and follow no
        covariate. The kernel is then better if it is clearly more precise, or if the top rung's
        limits are near, since they then cut through rows that a kernel weighs more steadily.
        """
        model, limits = self.attached.model, self._limits
        if not (model.family.symmetric and kernel_may_be_better(self.attached)):
            return self._no_groups
        in_bulk = self._at.leverage_weights(LADDER[0]) == 1
        gram = self._at.first_gram(in_bulk)
        first = self._at.gradients[0].places
        # These are the mean variances of the fitted values, but for a factor.
        kernel_variance, top_variance = (
            (each.covariance[:, first, first] * gram).sum(axis=(1, 2))
            for each in (self.solution, top)
        )
        more_precise = top_variance > _CLEAR_GAIN**2 * kernel_variance
        near_limits = np.maximum(-limits.low, limits.high) < _NEAR * limits.spread
        better = self.solution.sound & (more_precise | near_limits) & self._agrees_with(top)
        return better & self._has_symmetric_tails(in_bulk) if better.any() else better

    def _agrees_with(self, top: Solution) -> Array:
        """Return a mask of the groups whose coefficients differ from the top rung's only by chance.

        Otherwise the kernel follows a part of the rows, such as the straight part of a bend.
        """
        first = self._at.gradients[0].places
        gap = (self.solution.theta - top.theta)[:, first]
        variance = (self.solution.covariance + top.covariance)[:, first, first]
        statistic = chi_squared(gap, variance)
        return statistic <= chdtri(max(gap.shape[1], 1), _SIGNIFICANCE)

    def _has_symmetric_tails(self, in_bulk: Array) -> Array:
        """Return a mask of the groups whose rows ``in_bulk`` have two tails that are alike.

        The spread must show no trend, and the rows in the tails must lie at random among the rest.
        """
        scores = self._compared.plain_scores
        counts = self._at.counts * in_bulk
        sizes = np.minimum(np.abs(scores.nearest), _NEAR)
        orders = neighbours.orders(self._at, self._compared)
        trends = [neighbours.trend_of(sizes, counts, order)[1] for order in orders]
        no_trend = np.abs(trends).max(axis=0) < neighbours.CLEAR_TREND
        sides = counts_by_side(scores.nearest, counts)
        both_tails = sides[..., _FIRST_TAIL_BIN:].sum(axis=2).min(axis=1) > 0
        return (
            no_trend
            & both_tails
            & ~skewed(sides)
            & bulk_shape.lies_at_random(self._at, scores, in_bulk)
        )


def _too_many_in_a_tail(sides: Array) -> Array:
    """Return the tails of ``counts_by_side`` that are too full for a normal law: (groups, 2)."""
    in_tail = sides[..., _FIRST_TAIL_BIN:].sum(axis=2)
    expected = ndtr(-_BIN_EDGES[_FIRST_TAIL_BIN - 1]) * sides.sum(axis=(1, 2))
    return pdtrc(np.maximum(in_tail - 1, 0), expected[:, None]) < _SIGNIFICANCE


def _falls_slowly(sides: Array) -> Array:
    """Return which tails of ``counts_by_side`` fall more slowly than 1/z^2, as (groups, 2).

    It is a binomial test of how many of the rows beyond a normal score of 2 are also beyond 3.
    """
    counts = np.round(sides).astype(int)
    entering = counts[..., _FIRST_TAIL_BIN - 1 :].sum(axis=2)
    surviving = counts[..., _FIRST_TAIL_BIN:].sum(axis=2)
    surviving_share = (_BIN_EDGES[_FIRST_TAIL_BIN - 2] / _BIN_EDGES[_FIRST_TAIL_BIN - 1]) ** 2
    level = _SLOW_TAIL_LEVEL / np.maximum(counts.sum(axis=(1, 2)), 10 * _SLOW_TAIL_LEVEL)
    return bdtrc(surviving - 1, entering, surviving_share) < level[:, None]


def counts_by_side(scores: Array, counts: Array) -> Array:
    """Return counts of the rows by the sign and size of their normal scores: (groups, 2, bins).

    The side under the fit comes first. The bins have the ``_BIN_EDGES``, and each row adds its
    entry in ``counts``.
    """
    bin_count = len(_BIN_EDGES) + 1
    bins = np.searchsorted(_BIN_EDGES, np.abs(scores)) + bin_count * (scores > 0)
    return histogram(bins, counts, 2 * bin_count).reshape(len(scores), 2, bin_count)


def skewed(sides: Array) -> Array:
    """Return a mask of the groups whose ``counts_by_side`` fail a chi-squared test of symmetry."""
    under, over = sides[:, 0], sides[:, 1]
    statistic = ((over - under) ** 2 / np.maximum(over + under, 1)).sum(axis=1)
    return statistic > chdtri(sides.shape[2] - 1, _SIGNIFICANCE)
