"""Which levels of a random factor stand apart, and what the others say of its covariance."""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import quantiles, times_vector
from mmd_scale.estimation.multilevel.point import Factor
from mmd_scale.estimation.multilevel.system import System
from mmd_scale.inference import components
from mmd_scale.inference.components import Judgement, LevelEvidence
from mmd_scale.regression import tails
from mmd_scale.regression.attachment import FIRST_REACH, MEDIAN_SCORE_SIZE
from mmd_scale.types import Array

# The estimate of a level's log rate is about normal from this many events, which is its precision.
_EVENTS = 10.0
# With fewer events that estimate is skewed, and chance may add this much to it: a factor of 7.
_BY_CHANCE = 2.0
# Levels come back step by step, each at most this many times as far out as those that count. A far
# one that came back with the rest would widen their spread, and hide in it.
_GROWTH = 2.0


def first_kept(squared_distances: Array, width: int) -> Array:
    """Return a mask of the levels that count at first, from their effects' squared distances.

    Each level has ``width`` effects. Several far levels would hide each other, so they stay out
    until the others are fitted. A single far level hides no other, so a valley decides on it.
    """
    scores = _normal_scores(squared_distances, width)
    near = scores < FIRST_REACH
    return near if np.count_nonzero(~near) > 1 else _before_a_valley(scores)


def judgement(
    system: System, k: int, step_share: Array | float = 1.0, update_attached: bool = True
) -> Judgement:
    """Return how far out each level of random factor k lies, and the equations of its covariance.

    The result holds after each level has taken a ``step_share`` of its effects' step. Levels that
    stand apart have no weight in it. Unless ``update_attached``, those are the same as before.
    """
    factor = system.point.factors[k]
    sums = system.factor_sums[k]
    model = system.point.model
    evidence, conditional_precision = system.evidence(k, step_share)
    if model.family.discrete:
        squared_distances = _distances_of_counts(factor, evidence, conditional_precision)
    else:
        squared_distances = components.distances(
            evidence, conditional_precision, factor.covariance, least_precision=0.0
        )
    # A level that is apart, and whose rows' mean closeness is under a half, has little evidence. So
    # the size of its effects judges it.
    mostly_left_out = ~factor.attached & (sums.closeness < sums.rows / 2)
    if mostly_left_out.any():
        precisions = evidence.with_added_covariance(factor.covariance).precision
        typical_precision = precisions[factor.attached].mean(axis=0)
        squared_effect_sizes = np.abs(np.vecdot(factor.values, factor.values @ typical_precision))
        squared_distances = np.where(mostly_left_out, squared_effect_sizes, squared_distances)
    attached = factor.attached
    if update_attached:
        scores = _normal_scores(squared_distances, factor.values.shape[1])
        reach = _GROWTH * scores[attached].max(initial=FIRST_REACH)
        attached = _before_a_valley(scores) & (
            scores < np.where(mostly_left_out, FIRST_REACH, reach)
        )
    blocks = model.groupings[k].blocks
    weights = factor.sampling_weights * attached
    return components.judge(
        evidence, conditional_precision, factor.covariance, blocks, squared_distances, weights
    )


def _normal_scores(squared_distances: Array, width: int) -> Array:
    """Return the levels' squared distances, for ``width`` effects each, as absolute normal scores.

    They are shrunk as a t quantile is to a normal one, since the levels' spread is only estimated.
    While the fit is rough most levels may lie far out, and their lower quartile then sets the unit.
    """
    # A distance in several dimensions is about the root of their number, so it is moved to that of
    # one.
    scores = np.sqrt(squared_distances) - np.sqrt(width) + 1
    spread = max(float(quantiles(scores, 0.25)) / MEDIAN_SCORE_SIZE, 1)
    freedom = len(scores) / 2  # a robust spread is about as precise as a plain one of half as many
    return scores / (spread * tails.widening(freedom))


def _before_a_valley(scores: Array) -> Array:
    """Return a mask of the levels that no valley, or gap in the scores, parts from the others."""
    ones = np.ones((1, len(scores)))
    points = tails.Points(scores[None], masses=ones, spread_masses=ones)
    return scores < tails.reach(points, tails.LEVELS, likeness=np.ones(1))


def _distances_of_counts(
    factor: Factor, evidence: LevelEvidence, conditional_precision: Array
) -> Array:
    """Return the squared distances of levels whose estimates may rest on few events.

    Such an estimate is discounted, but for any part of its effects that chance cannot give.
    """
    discounted = components.distances(evidence, conditional_precision, factor.covariance, _EVENTS)
    sizes = np.linalg.norm(factor.values, axis=1, keepdims=True)
    beyond_chance = factor.values * (1 - _BY_CHANCE / np.maximum(sizes, _BY_CHANCE))
    precision = evidence.with_added_covariance(factor.covariance).precision
    return np.maximum(discounted, np.vecdot(beyond_chance, times_vector(precision, beyond_chance)))
