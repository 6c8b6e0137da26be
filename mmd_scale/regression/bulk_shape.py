"""Whether the bulk of the rows has the shape that the model expects.

If it has, rows in a slow tail are contamination. If not, they may be a long tail, and ``tails``
asks for a clear valley. Every array has a first axis of groups. Constants without another reason
were chosen with the benchmarks ``real_data`` and ``tails``.
"""

from __future__ import annotations

import numpy as np
from scipy.special import chdtri, ndtr

from mmd_scale.arrays import TINY
from mmd_scale.matrices import chi_squared
from mmd_scale.regression import basis, tails
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import Scores, cut_off
from mmd_scale.regression.scores_metric import NARROW
from mmd_scale.regression.studentised import Scoring
from mmd_scale.types import Array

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
_TEST_LEVEL = 0.01  # of the test for scores that follow the covariates


def likeness(scoring: Scoring) -> Array:
    """Return p-values for the hypothesis that the bulk has the model's shape, as (sides, groups).

    The lower side comes first. A small one means that a long tail there may be genuine.
    """
    # A far row among few widens even a robust fit, so the other rows' spread may be the truer.
    units = np.minimum(
        np.sqrt(scoring.residual_variances), scoring.studentising_divisors / scoring.widening
    )
    scores = scoring.unrounded_scores.over(units)
    family = scoring.equations.model.family
    symmetric = family.symmetric and family.moves == "loc"
    p_value = tails.bulk_likeness(scores, scoring.equations.counts * scoring.eligible, symmetric)
    p_value = np.minimum(p_value, _most_likeness(scoring))
    p_value[_skewed_by_zero(scoring)] = 0.0
    # Far rows that follow a covariate may be only louder ones, so they need a real valley.
    at_random = lies_at_random(scoring.equations, scores, scoring.eligible)
    return np.where(at_random, p_value, np.minimum(p_value, tails.VALLEY.least_likeness))


def _skewed_by_zero(scoring: Scoring) -> Array:
    """Return the tails that may be long because zero bounds the responses, as (sides, groups).

    Amounts such as prices are never negative. If the fitted laws nevertheless reach well past
    zero, the noise must be skewed away from it. A few dozen rows can show that, where the
    bulk's own shape cannot.
    """
    model, compared = scoring.equations.model, scoring.compared
    specification = model.specification
    explains_zero = specification.censored or specification.truncated or specification.zeros
    if model.family.moves != "loc" or explains_zero:
        return np.zeros((2, len(scoring.kept)), bool)
    zero = -model.units.centre[..., :1] - compared.origin  # in the rows' standard units
    y = np.atleast_2d(compared.rows.y)
    # A long lower tail is that of negative amounts, and so has no rows above zero.
    none_beyond = ~(np.array([y > zero, y < zero]) & scoring.kept).any(axis=2)
    if not none_beyond.any():
        return none_beyond
    scores_of_zero = compared.laws.nonzero.score(zero) / (scoring.spread * compared.noise)
    counts_below = ndtr(scores_of_zero) * scoring.equations.counts
    expected_below = counts_below.sum(axis=1, where=scoring.kept)
    expected_beyond = np.array([scoring.kept_count - expected_below, expected_below])
    return none_beyond & (expected_beyond > 1 + _SHARE_PAST_ZERO * scoring.kept_count)


def _most_likeness(scoring: Scoring) -> Array:
    """Return each group's cap on the ``likeness``, since wide intervals show no shape."""
    low, high = scoring.unrounded_scores
    counts = scoring.equations.counts
    if high is None:
        return np.ones(len(counts))
    unseen_share = np.vecdot((low < -1) & (high > 1), counts) / counts.sum(axis=1)
    cap = np.where(unseen_share > _MOST_UNSEEN, 0.0, 1.0)
    if not scoring.equations.model.family.discrete:
        return cap
    chances = np.where(scoring.kept, ndtr(high) - ndtr(low), 0.0)
    coarse = np.vecdot(chances, counts) > _COARSE_CHANCE * scoring.kept_count
    few_others = np.vecdot(scoring.kept & ~scoring.ties.heap, counts) < _SHOWING_A_SHAPE
    return np.where(coarse & few_others, tails.STEEP_VALLEY.least_likeness, cap)


def lies_at_random(equations: Equations, scores: Scores, used: Array) -> Array:
    """Return for each group whether the sizes of the ``used`` rows' scores follow no covariate.

    It is a score test for heteroscedasticity, as Breusch and Pagan's is, but on the closeness.
    Every row counts alike, whatever its weight.
    """
    high = None if scores.high is None else cut_off(scores.high)
    closeness = basis.over_intervals(
        cut_off(scores.low), high, NARROW, 0, derivatives=False
    ).values[0]
    return follows_no_covariate(equations, closeness, used)


def follows_no_covariate(equations: Equations, values: Array, used: Array) -> Array:
    """Return for each group whether a score test finds no slope of the ``used`` rows' values."""
    counts = equations.counts * used
    total = np.maximum(counts.sum(axis=1, keepdims=True), TINY)
    deviations = (values - np.vecdot(values, counts)[:, None] / total) * used
    variance = np.vecdot(deviations**2, counts) / total[:, 0]
    gradients = equations.gradients[0]
    pull = gradients.total(deviations * counts)
    gram = gradients.gram(gradients, counts)
    statistic = chi_squared(pull, gram)
    return statistic <= variance * chdtri(max(equations.model.slope_count, 1), _TEST_LEVEL)
