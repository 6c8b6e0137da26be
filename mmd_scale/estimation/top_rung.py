"""The ladder's top rung: the likelihood of the rows that are attached to the bulk.

It is the limit of a kernel that is flat out to the valley before any rows that stand apart. Its
errors are the sandwich, so it is right for a mean under a long tail, uneven spread or
overdispersion. Every array has a first axis of groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc, chdtri, ndtr, pdtrc

from mmd_scale.arrays import histogram, put_each, sandwiched, take_each
from mmd_scale.estimation import ladder
from mmd_scale.estimation.ladder import Solution
from mmd_scale.inference.fixed_point import Limits, solve
from mmd_scale.regression import attachment, neighbours
from mmd_scale.regression.attachment import Eligibility, Scoring
from mmd_scale.regression.effects import Effects
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, TOP, Attachment, ScoresRegression
from mmd_scale.regression.thin_designs import FEW
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

# Rounds of scoring and fitting; two or three are usual. After the first count, or once a round
# undoes the last, rows may only join, which ends any cycle.
_FREE_ROUNDS, _MOST_ROUNDS = 6, 20
# A kernel replaces the likelihood where its errors are smaller by this factor, as for t(3) noise.
_CLEAR_GAIN = 1.15
#: The sizes of scores between which the two sides of a fit are compared. Its tails start at 3.
_SIZES, _TAILS = np.array([1.0, 2.0, 3.0, 6.0]), 3
_NEAR = 6.0  # deviations, within which bad rows overlap the good ones
# Where a valley lies is known to about this factor, so the rows just beyond it may be good ones.
_VAGUE = 1.25
_CHANCE = 0.01  # of seeing skew, or too many rows in a tail, where there is neither
# A tail counts as too slow where its chance is under this many over the rows. A kernel that takes
# over from an honest tail moves the mean by more errors the more rows there are.
_HINT = 10.0
_SURELY_ALIKE = 0.2  # the least likeness for that, since few overdispersed counts often pass 0.02


#: From the equations of some rows, the thetas and the groups to fit again, to those groups' thetas
#: and any effects.
Refit = Callable[[Equations, Array, Array], tuple[Array, Sequence[Effects]]]


def dense_refit(bounds: Limits) -> Refit:
    """Return the refit of a regression that has no effects."""

    def refit(equations: Equations, theta: Array, groups: Array) -> tuple[Array, Sequence[Effects]]:
        function = ladder.slopes_function(equations.take(groups), TOP)
        rows = equations.weights.shape[1]
        return solve(function, theta[groups], bounds.take(groups), rows / 10)[0], ()

    return refit


def attached(equations: Equations, start: Array, refit: Refit) -> tuple[Equations, Array]:
    """Return the equations of the attached rows, and a theta near their root.

    From a robust ``start``, rows are scored and the attached ones fitted, until they stay the same.
    """
    theta = start.copy()
    groups = np.arange(len(start))
    ties = Ties.of(np.atleast_2d(equations.rows.y), equations.counts)
    eligibility = Eligibility(attachment.covariate_limits(equations), ties.lowest, ties.highest)
    kept = attachment.first_kept(equations.at(theta), theta, eligibility.rows(equations))
    state = Attachment(*np.zeros((len(Attachment._fields), len(start))))
    kept_before = kept.copy()
    only_joining = np.zeros(len(start), bool)
    for round_number in range(_MOST_ROUNDS):
        at = equations.take(groups).at(theta[groups])
        group_eligibility = take_each(eligibility, groups)
        compared = at.compared(theta[groups])
        scoring = Scoring(at, compared, kept[groups], group_eligibility, take_each(ties, groups))
        if round_number:  # the start may have followed the very rows that are in question
            scoring = scoring.with_agreeing_rows()
        next_kept, judged = scoring.next_kept()
        undone = (next_kept == kept_before[groups]).all(axis=1) & (round_number > 1)
        only_joining[groups] |= undone | (round_number >= _FREE_ROUNDS)
        next_kept |= kept[groups] & only_joining[groups, None]
        judged = _joined(judged, take_each(state, groups), only_joining[groups])
        if at.model.effects:  # whose passes over the rows know only the limits
            next_kept &= at.kept_by(judged, compared)
        changed = (next_kept != kept[groups]).any(axis=1) | (round_number == 0)
        kept_before[groups] = kept[groups]
        kept[groups] = next_kept
        state = put_each(state, groups, judged)
        eligibility = put_each(eligibility, groups, scoring.limits)
        groups = groups[changed]
        if not len(groups):
            break
        theta[groups], effects = refit(_keeping(equations, kept, state), theta, groups)
        if effects:
            equations = replace(equations, model=equations.model.changed(effects=effects))
    return _keeping(equations, kept, state), theta


def _joined(limits: Attachment, earlier: Attachment, groups: Array) -> Attachment:
    """Return the limits, widened to the ``earlier`` ones in a mask of the groups."""
    low = np.where(groups, np.minimum(limits.low, earlier.low), limits.low)
    high = np.where(groups, np.maximum(limits.high, earlier.high), limits.high)
    return limits._replace(low=low, high=high)


def _keeping(equations: Equations, kept: Array, state: Attachment) -> Equations:
    """Return the equations of the ``kept`` rows, whose model has the limits in ``state``."""
    return equations.with_same_rows(model=equations.model.changed(attachment=state), kept=kept)


def kernel_may_be_better(model: ScoresRegression) -> bool:
    """Return whether there are rows enough to try a kernel.

    With few rows to a coefficient or an effect, a kernel too often seems precise by chance.
    """
    effects = sum((len(each.levels) - 1) * len(each.terms) for each in model.groupings)
    columns = 0 if model.plain else max(model.coefficients, int(model.moving[0].sum()))
    return not model.binary and model.units.n >= FEW * (columns + effects)


def overlapped_by_outliers(equations: Equations, kernel: Solution) -> Array:
    """Return the groups whose top rung keeps the near end of a group of outliers.

    Under the kernel's fit their bulk is like the model's own, but one tail falls more slowly than
    that of any law with a variance. Those of its rows that are kept pull the top rung's fit, which
    then draws in further ones. A kernel gives them little weight.
    """
    limits = equations.model.attachment
    nowhere = np.zeros(len(kernel.theta), bool)
    assert limits and equations.kept is not None
    if not kernel_may_be_better(equations.model):
        return nowhere
    at = equations.at(kernel.theta)
    compared = at.compared(kernel.theta)
    scores = compared.plain_scores.nearest

    kept = counts_by_side(scores, at.counts * equations.kept)
    kept_in_tail = kept[..., _TAILS:].sum(axis=2)
    expected = ndtr(-_SIZES[_TAILS - 1]) * kept.sum(axis=(1, 2))
    keeps_too_many = pdtrc(np.maximum(kept_in_tail - 1, 0), expected[:, None]) < _CHANCE
    if not keeps_too_many.any():
        return nowhere

    eligibility = Eligibility(limits.squared_radius, limits.lowest, limits.highest)
    ties = Ties.of(np.atleast_2d(at.rows.y), at.counts)
    not_far = np.abs(scores) < attachment.FAR_BY_ITSELF
    scoring = Scoring(at, compared, equations.kept & not_far, eligibility, ties)
    alike = scoring.likeness.min(axis=0) >= _SURELY_ALIKE
    slow = _falls_slowly(counts_by_side(scores, at.counts * (scoring.eligible & not_far)))
    return kernel.sound & alike & (keeps_too_many & slow).any(axis=1)


def _falls_slowly(sides: Array) -> Array:
    """Return the tails of ``counts_by_side`` that fall more slowly than 1/z^2, as (groups, 2)."""
    counts = np.round(sides).astype(int)
    entering = counts[..., _TAILS - 1 :].sum(axis=2)
    surviving = counts[..., _TAILS:].sum(axis=2)
    allowed = (_SIZES[_TAILS - 2] / _SIZES[_TAILS - 1]) ** 2
    chance = _HINT / np.maximum(counts.sum(axis=(1, 2)), 10 * _HINT)
    return bdtrc(surviving - 1, entering, allowed) < chance[:, None]


def kernel_is_better(equations: Equations, kernel: Solution, top: Solution) -> Array:
    """Return the groups in which a kernel estimates the same as the likelihood, and more precisely.

    That is so where the noise has two long tails that are alike, and that follow no covariate. If
    the top rung's limits are near, they cut through rows that a kernel weighs more steadily.
    """
    if not (equations.model.family.symmetric and kernel_may_be_better(equations.model)):
        return np.zeros(len(top.theta), bool)
    limits = equations.model.attachment
    at = equations.at(kernel.theta)
    assert limits
    used = at.leverage_weights(LADDER[0]) == 1
    gram = at.first_gram(used)
    first = at.gradients[0].places
    # These are the mean variances of the fitted values, but for a factor.
    kernel_variance, top_variance = (
        (each.covariance[:, first, first] * gram).sum(axis=(1, 2)) for each in (kernel, top)
    )
    overlapping = np.maximum(-limits.low, limits.high) < _NEAR * limits.spread
    better = kernel.sound & ((top_variance > _CLEAR_GAIN**2 * kernel_variance) | overlapping)
    if not better.any():
        return better
    compared = at.compared(kernel.theta)
    scores = compared.plain_scores
    order = neighbours.by_fitted_value(compared, used.shape)
    sizes = np.minimum(np.abs(scores.nearest), _NEAR)
    trend = neighbours.trend_of(sizes, at.counts * used, order)[1]
    better &= np.abs(trend) < neighbours.CLEAR_TREND
    sides = counts_by_side(scores.nearest, at.counts * used)
    both_tails = sides[..., _TAILS:].sum(axis=2).min(axis=1) > 0
    return better & both_tails & ~skewed(sides) & attachment.lies_at_random(at, scores, used)


def doubt_of_the_limits(equations: Equations, solution: Solution, count: int) -> Array:
    """Return the covariance that theta gains from the rows just beyond the top rung's limits.

    The equations' rows stand for ``count`` rows in all.
    """
    limits = equations.model.attachment
    at = equations.at(solution.theta)
    assert limits
    compared = at.compared(solution.theta)
    wider = limits._replace(low=_VAGUE * limits.low, high=_VAGUE * limits.high)
    doubtful = at.kept_by(wider, compared) & ~at.attached(compared)
    if not doubtful.any():
        return np.zeros(solution.information.shape)
    lines = at.with_same_rows(kept=doubtful).terms(compared, TOP, False).lines
    scale = at.counts.sum(axis=1) / count / at.weights.sum(axis=1) ** 2
    products = at.products(lines, lines) * scale[:, None, None]
    return sandwiched(solution.influence, products)[:, :-1, :-1]


def counts_by_side(scores: Array, counts: Array) -> Array:
    """Return the rows under and over the fit by the size of their scores, as (groups, 2, sizes)."""
    size = len(_SIZES) + 1
    bins = np.searchsorted(_SIZES, np.abs(scores)) + size * (scores > 0)
    return histogram(bins, counts, 2 * size).reshape(len(scores), 2, size)


def skewed(sides: Array) -> Array:
    """Return the groups whose ``counts_by_side`` differ by more than chance."""
    under, over = sides[:, 0], sides[:, 1]
    statistic = ((over - under) ** 2 / np.maximum(over + under, 1)).sum(axis=1)
    return statistic > chdtri(sides.shape[2] - 1, _CHANCE)
