"""Which rows a posterior leaves out: those that lie further out than its own draws can explain."""

from __future__ import annotations

import numpy as np
from scipy.special import bdtrc

from mmd_scale.arrays import weighted_quantile
from mmd_scale.types import Array

_LEVEL = 0.001  # the chance that one tail of clean rows looks improbable
# Robust deviations from the median, beyond which a response is suspect before any fit.
_FAR = 5.0


def improbable(chances: Array, counts: Array, total: float) -> Array:
    """Return which rows lie further out in one tail than chance allows, among ``total`` rows.

    ``chances`` (draws, rows) are those of a response at least as far out as each row's. A row that
    no other is expected beyond is improbable if too many lie there, and so is every row beyond it.
    A row that is improbable even alone says nothing against the rows further in.
    """
    means = chances.mean(axis=0)
    order = np.argsort(means)
    alone = total * means < _LEVEL
    beyond = np.maximum(np.round(np.cumsum(np.where(alone, 0, counts)[order])), 1)
    rare = total * means[order] < 1
    p_values = bdtrc(beyond[rare] - 1, round(total), chances[:, order[rare]]).mean(axis=0)
    return means <= means[order[rare]][p_values < _LEVEL].max(initial=-1.0)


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
    deviation = 1.4826 * weighted_quantile(gaps[None], (counts * (gaps > 0))[None], 0.5)[0]
    return gaps > _FAR * deviation
