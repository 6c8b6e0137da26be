"""Whether a kernel should replace the top rung, judged at the lowest rung's robust fit.

It does so where outliers overlap the attached rows, and where it is clearly more precise. Every
array has a first axis of groups. The constants were chosen with the benchmark ``tails``.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc, chdtri, ndtr, pdtrc

from mmd_scale.arrays import histogram
from mmd_scale.estimation.roots import Solution
from mmd_scale.regression import attachment, neighbours
from mmd_scale.regression.attachment import Eligibility, Scoring
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.row_terms import Comparison
from mmd_scale.regression.scores_metric import LADDER, Attachment
from mmd_scale.regression.thin_designs import FEW
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

# A kernel replaces the likelihood where its errors are smaller by this factor, as for t(3) noise.
_CLEAR_GAIN = 1.15
# The edges of the bins of absolute normal scores in which the two sides of a fit are compared, and
# the index of the first bin that counts as a tail, which starts at a score of 3.
_SIZES, _TAILS = np.array([1.0, 2.0, 3.0, 6.0]), 3
_NEAR = 6.0  # deviations, within which bad rows overlap the good ones
_CHANCE = 0.01  # of seeing skew, or too many rows in a tail, where there is neither
# A tail counts as too slow where its chance is under this many over the rows. A kernel that takes
# over from an honest tail moves the mean by more errors the more rows there are.
_HINT = 10.0
# An overlap counts only if the p-value that the bulk is like the model's own is at least this,
# since a small sample of overdispersed counts often passes 0.02.
_SURELY_ALIKE = 0.2
# A kernel is tried only if the weights leave this share of the rows effective. Most surveys' do.
_LEAST_EFFECTIVE = 0.5


def kernel_may_be_better(equations: Equations) -> bool:
    """Return whether a kernel is worth trying: there are rows enough, and they are not classes.

    With few rows to a coefficient or an effect, a kernel too often seems precise by chance. Under
    very unequal weights it follows the few heaviest rows.
    """
    model = equations.model
    squared_weights = np.vdot(equations.weights, equations.own_weights)
    effective_count = equations.weights.sum() ** 2 / squared_weights  # Kish's
    if effective_count < _LEAST_EFFECTIVE * equations.counts.sum():
        return False
    effects = sum((len(each.levels) - 1) * len(each.terms) for each in model.groupings)
    columns = 0 if model.plain else max(model.coefficients, int(model.moving[0].sum()))
    return not model.binary and model.units.n >= FEW * (columns + effects)


@dataclass(frozen=True)
class KernelFit:
    """The narrowest kernel's ``solution``, beside the equations of the ``attached`` rows."""

    attached: Equations
    solution: Solution

    @cached_property
    def _at(self) -> Equations:
        return self.attached.at(self.solution.theta)

    @cached_property
    def _compared(self) -> Comparison:
        return self._at.compared(self.solution.theta)

    @property
    def _limits(self) -> Attachment:
        assert self.attached.model.attachment
        return self.attached.model.attachment

    @property
    def _nowhere(self) -> Array:
        return np.zeros(len(self.solution.theta), bool)

    def shows_an_overlap(self) -> Array:
        """Return the groups whose top rung keeps the near end of a group of outliers.

        Their bulk is like the model's own, but one tail falls more slowly than that of any law
        with a variance. Those of its rows that are kept pull the top rung's fit, which then draws
        in further ones. A kernel gives them little weight. That bulk must be most of the attached
        rows, unlike the small counts among overdispersed ones of every size.
        """
        if not kernel_may_be_better(self.attached):
            return self._nowhere
        at, limits = self._at, self._limits
        scores = self._compared.plain_scores.nearest
        attached = at.attached(self._compared)
        keeps_too_many = _too_many_in_a_tail(counts_by_side(scores, at.counts * attached))
        if not keeps_too_many.any():
            return self._nowhere
        eligibility = Eligibility(limits.squared_radius, limits.lowest, limits.highest)
        ties = Ties.of(np.atleast_2d(at.rows.y), at.counts)
        not_far = np.abs(scores) < attachment.FAR_BY_ITSELF
        scoring = Scoring(at, self._compared, not_far & attached, eligibility, ties)
        alike = scoring.likeness.min(axis=0) >= _SURELY_ALIKE
        slow = _falls_slowly(counts_by_side(scores, at.counts * (scoring.eligible & not_far)))
        attached_share = np.vecdot(attached, at.weights) / at.weights.sum(axis=1)
        is_the_bulk = self.solution.sound & (2 * self.solution.explained > attached_share)
        return is_the_bulk & alike & (keeps_too_many & slow).any(axis=1)

    def beats(self, top: Solution) -> Array:
        """Return the groups in which it estimates the same as the likelihood, and more precisely.

        That is so where the noise has two long tails that are alike, and that follow no covariate.
        If the top rung's limits are near, they cut through rows that a kernel weighs more steadily.
        """
        model, limits = self.attached.model, self._limits
        if not (model.family.symmetric and kernel_may_be_better(self.attached)):
            return self._nowhere
        used = self._at.leverage_weights(LADDER[0]) == 1
        gram = self._at.first_gram(used)
        first = self._at.gradients[0].places
        # These are the mean variances of the fitted values, but for a factor.
        kernel_variance, top_variance = (
            (each.covariance[:, first, first] * gram).sum(axis=(1, 2))
            for each in (self.solution, top)
        )
        more_precise = top_variance > _CLEAR_GAIN**2 * kernel_variance
        near_limits = np.maximum(-limits.low, limits.high) < _NEAR * limits.spread
        better = self.solution.sound & (more_precise | near_limits)
        return better & self._has_like_tails(used) if better.any() else better

    def _has_like_tails(self, used: Array) -> Array:
        """Return the groups whose ``used`` rows have two like tails, which lie at random."""
        scores = self._compared.plain_scores
        counts = self._at.counts * used
        sizes = np.minimum(np.abs(scores.nearest), _NEAR)
        orders = neighbours.orders(self._at, self._compared)
        trends = [neighbours.trend_of(sizes, counts, order)[1] for order in orders]
        even = np.abs(trends).max(axis=0) < neighbours.CLEAR_TREND
        sides = counts_by_side(scores.nearest, counts)
        both_tails = sides[..., _TAILS:].sum(axis=2).min(axis=1) > 0
        return (
            even & both_tails & ~skewed(sides) & attachment.lies_at_random(self._at, scores, used)
        )


def _too_many_in_a_tail(sides: Array) -> Array:
    """Return the tails of ``counts_by_side`` that are too full for a normal law: (groups, 2)."""
    in_tail = sides[..., _TAILS:].sum(axis=2)
    expected = ndtr(-_SIZES[_TAILS - 1]) * sides.sum(axis=(1, 2))
    return pdtrc(np.maximum(in_tail - 1, 0), expected[:, None]) < _CHANCE


def _falls_slowly(sides: Array) -> Array:
    """Return the tails of ``counts_by_side`` that fall more slowly than 1/z^2, as (groups, 2)."""
    counts = np.round(sides).astype(int)
    entering = counts[..., _TAILS - 1 :].sum(axis=2)
    surviving = counts[..., _TAILS:].sum(axis=2)
    allowed = (_SIZES[_TAILS - 2] / _SIZES[_TAILS - 1]) ** 2
    chance = _HINT / np.maximum(counts.sum(axis=(1, 2)), 10 * _HINT)
    return bdtrc(surviving - 1, entering, allowed) < chance[:, None]


def counts_by_side(scores: Array, counts: Array) -> Array:
    """Return counts of the rows by the sign and size of their scores, as (groups, 2, bins).

    The side under the fit comes first. ``_SIZES`` are the edges between the bins, and each row adds
    its entry in ``counts``.
    """
    size = len(_SIZES) + 1
    bins = np.searchsorted(_SIZES, np.abs(scores)) + size * (scores > 0)
    return histogram(bins, counts, 2 * size).reshape(len(scores), 2, size)


def skewed(sides: Array) -> Array:
    """Return the groups whose ``counts_by_side`` differ by more than chance."""
    under, over = sides[:, 0], sides[:, 1]
    statistic = ((over - under) ** 2 / np.maximum(over + under, 1)).sum(axis=1)
    return statistic > chdtri(sides.shape[2] - 1, _CHANCE)
