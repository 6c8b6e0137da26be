"""Which rows are attached to the bulk of a fit, and which stand apart from it.

``studentised`` scores each row against the others that are kept, and ``tails`` then seeks a valley
in those scores. Every array has a first axis of groups. Constants without another reason were
chosen with the benchmarks ``real_data`` and ``tails``.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import weighted_quantile
from mmd_scale.regression import bulk_shape, neighbours, tails
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.noise_by_weight import NoiseByWeight
from mmd_scale.regression.observations import (
    Scores,
    right_censored,
)
from mmd_scale.regression.scores_metric import Attachment
from mmd_scale.regression.studentised import Scoring
from mmd_scale.regression.tails import Points
from mmd_scale.regression.ties import CODE_DISTANCE_RATIO, Ties
from mmd_scale.types import Array

#: At the start, the rows within this many robust standard deviations of the fit are kept.
FIRST_REACH = 3.0
#: The median size of a standard normal score. Where half of the rows are far, that is the lower
#: quartile of all the sizes, so the quartile over this number estimates the good rows' spread.
MEDIAN_SCORE_SIZE = 0.6745
# The fractions of an interval of scores, on a log scale, at which four points stand for all of it.
_INTERVAL_PLACES = (np.arange(4) + 0.5) / 4
_MOST_SCORES = 0.9  # the share of the scores that times past the end of a follow-up must exceed
_PEERS = 10  # such times are exceptions if this many rows to each have as long a fitted life
# A limit that must hold a row lies this factor beyond its score, which is well above rounding.
_JUST_BEYOND = 1.001
# A log mean or a logit of this variance is not known to within any factor that data could show.
_UNKNOWN_VARIANCE = 1e4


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

    Such times are no codes if they follow a covariate, as where one level is followed for longer.
    Nor are they if the robust fit ``theta`` gives them ordinary scores, and gives few others as
    long a life.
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
    compared = at.compared(theta)
    scores, fitted = np.broadcast_arrays(compared.plain_scores.low, compared.fitted)
    of_those = weighted_quantile(scores, counts * past_the_end, 0.5)
    of_the_others = weighted_quantile(scores, counts * (uncoded & ~past_the_end), _MOST_SCORES)
    as_long_lived = fitted >= weighted_quantile(fitted, counts * past_the_end, 0.5)[:, None]
    are_exceptions = np.vecdot(counts, as_long_lived) > _PEERS * np.vecdot(counts, past_the_end)
    at_random = bulk_shape.follows_no_covariate(at, past_the_end, uncoded)
    are_codes = at_random & ((of_those > of_the_others) | are_exceptions)
    return ties._replace(highest=np.where(are_codes, end, ties.highest))


def first_kept(equations: Equations, theta: Array, eligible: Array) -> Array:
    """Return the ``eligible`` rows that lie near a robust fit."""
    sizes = np.abs(equations.compared(theta).plain_scores.nearest)
    lower_quartile = weighted_quantile(sizes, equations.counts * eligible, 0.25)
    spread = np.maximum(lower_quartile / MEDIAN_SCORE_SIZE, 1)
    return eligible & (sizes < FIRST_REACH * spread[:, None])


def next_kept(scoring: Scoring) -> tuple[Array, Attachment]:
    """Return the rows that are attached, and the limits that tell them from the others."""
    masses = scoring.equations.counts * scoring.eligible
    points = points_of(
        scoring.unrounded_scores, scoring.studentising_divisors, masses, scoring.ties.heap
    )
    likeness = bulk_shape.likeness(scoring)
    rules = tails.response_rules(scoring.equations.model.family)
    below, above = tails.reaches(points, rules, likeness)
    below, above = _past_continuing_rows(scoring, below, above)
    kept = _rows_between(scoring, below, above) | _counts_that_no_row_contradicts(scoring)
    unit = (scoring.spread * scoring.widening)[:, 0]
    return kept, Attachment(
        low=-below * unit,
        high=above * unit,
        **scoring.limits._asdict(),
        leverage=scoring.spent_share(kept),
        spread=scoring.spread[:, 0],
        likeness=likeness.min(axis=0),
        furthest=np.abs(scoring.scores.nearest).max(axis=1, where=kept, initial=0),
    )


def _rows_between(scoring: Scoring, below: Array, above: Array) -> Array:
    """Return the eligible rows whose scores against the others lie from -below to above."""
    scores = scoring.scores.nearest / scoring.studentising_divisors
    return scoring.eligible & (scores > -below[:, None]) & (scores < above[:, None])


def _counts_that_no_row_contradicts(scoring: Scoring) -> Array | bool:
    """Return the ordinary counts of whose mean the kept rows say nothing.

    Where a level keeps only its zeros, its mean runs to 0, and every other count then seems far.
    """
    if not scoring.equations.model.family.discrete:
        return False
    y = np.atleast_2d(scoring.equations.rows.y)
    largest_kept = y.max(axis=1, where=scoring.kept, initial=0, keepdims=True)
    is_ordinary = (y <= CODE_DISTANCE_RATIO * largest_kept) & np.isfinite(scoring.scores.nearest)
    is_unknown = scoring.predictor_variances > _UNKNOWN_VARIANCE * scoring.equations.own_weights
    return scoring.eligible & is_ordinary & is_unknown


def _past_continuing_rows(scoring: Scoring, below: Array, above: Array) -> tuple[Array, Array]:
    """Return the limits, moved past far rows that ``neighbours`` or ``bends`` explain."""
    if np.isinf(below).all() and np.isinf(above).all():
        return below, above
    sizes = np.where(
        scoring.eligible, np.abs(scoring.scores.nearest) / scoring.studentising_divisors, np.inf
    )
    kept = _rows_between(scoring, below, above)
    masses = scoring.equations.counts * kept
    reached = []
    for order in neighbours.orders(scoring.equations, scoring.compared):
        reached.append(neighbours.continued_to(sizes, kept, order, np.minimum(below, above)))
        reached.append(neighbours.loudest(sizes, masses, order))
    if scoring.equations.model.family.moves == "loc":  # other laws' spreads follow their means
        reached.append(neighbours.loudest_in_proportion(sizes, masses, scoring.compared))
    in_a_bend = scoring.trend(kept).rows_of_bends(scoring.eligible & ~kept)
    reached.append(sizes.max(axis=1, where=in_a_bend, initial=0))
    just_beyond = _JUST_BEYOND * np.max(reached, axis=0)
    return np.maximum(below, just_beyond), np.maximum(above, just_beyond)
