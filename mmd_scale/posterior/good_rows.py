"""Which rows a posterior leaves out: those that lie further out than its own draws can explain."""

from __future__ import annotations

import numpy as np
from scipy.special import bdtrc

from mmd_scale.arrays import weighted_quantile
from mmd_scale.regression.level_starts import MAD_TO_DEVIATION
from mmd_scale.types import Array

_LEVEL = 0.001  # the significance level for one tail: small, so that clean rows are seldom left out
# Robust deviations from the median, beyond which a response is suspect before any fit. A normal
# law has 6 rows in 10 million there.
_FAR = 5.0


def improbable(chances: Array, counts: Array, total: float) -> Array:
    """Return which rows lie further out in one tail than chance allows, among ``total`` rows.

    ``chances`` (draws, rows) are those of a response at least as far out as each row's, and
    ``counts`` is how many rows of data each stands for. A row is tested if fewer than one of the
    total is expected as far out. It is improbable if too many lie that far, and then so is every
    row beyond it. A row that is improbable even alone says nothing against the rows further in.
    """
    mean_chances = chances.mean(axis=0)
    outermost_first = np.argsort(mean_chances)
    improbable_alone = total * mean_chances < _LEVEL
    counted = np.where(improbable_alone, 0, counts)[outermost_first]
    rows_as_far = np.maximum(np.round(np.cumsum(counted)), 1)
    is_rare = total * mean_chances[outermost_first] < 1
    rare_rows = outermost_first[is_rare]
    # The binomial chance of at least that many rows as far out, averaged over the draws.
    p_values = bdtrc(rows_as_far[is_rare] - 1, round(total), chances[:, rare_rows]).mean(axis=0)
    cutoff = mean_chances[rare_rows][p_values < _LEVEL].max(initial=-1.0)
    return mean_chances <= cutoff


def in_either_tail(chances: Array, counts: Array, total: float) -> Array:
    """Return the ``improbable`` rows, from chances (2, draws, rows). NaN is an impossible row."""
    low, high = (improbable(tail, counts, total) for tail in np.nan_to_num(chances))
    return low | high


def far_from_the_rest(values: Array, counts: Array) -> Array:
    """Return which values are far from their median. Ties at the median say nothing of the spread.

    Where only two values occur, neither is far.
    """
    middle = weighted_quantile(values[None], counts[None], 0.5)[0]
    gaps = np.abs(values - middle)
    if not gaps.any():
        return gaps > 0
    untied_counts = np.where(gaps > 0, counts, 0)
    deviation = MAD_TO_DEVIATION * weighted_quantile(gaps[None], untied_counts[None], 0.5)[0]
    return gaps > _FAR * deviation
