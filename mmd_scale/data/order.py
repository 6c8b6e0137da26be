"""Whether neighbouring rows look dependent, from the runs that the survey keeps.

A *run* is 4 to 64 consecutive rows, and the survey keeps up to 128 of them.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.data.early_summary import own_bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.types import Array

#: A round number of runs, under which the test of their means is too noisy to be tried.
LEAST_RUNS = 40
#: How many coordinates are examined. Each further one adds to the chance of a false alarm.
COORDINATES = 6
#: A summary's rows count as dependent if their order inflates a variance by more than this factor,
#: on average over its parts. That widens a standard error by a fifth.
CLEAR_EFFECT = 1.5
# The statistic is von Neumann's: the mean squared step between neighbouring runs' means, over its
# expectation for independent rows. Each ratio is clipped at this value, so that the one step after
# a file's leading outliers is no evidence.
_CLIP = 6.0
# For normal runs its mean is then 0.974, and its variance is this over the number of runs.
_CLIPPED_VARIANCE = 2.4
# It is evidence from this many of its standard deviations above 1. Independent rows pass that less
# than once in 1,000 times for each coordinate.
_DEVIATIONS = 4.2
_SORTED = 0.9  # a column is sorted if this share of its steps go one way. By chance, half do.
_NO_INFLUENCE = 30  # bandwidths, where a row's influence is 1e-194, and does not yet underflow


def runs_are_telling(rows: Rows, columns: int) -> Array:
    """Return, for each group, whether its runs can show dependence.

    They cannot if they are too few, or if any of the first ``columns`` columns is constant in them
    or nearly sorted. Sorting by a column's values is no dependence.
    """
    if rows.runs is None or rows.runs.shape[-3] < LEAST_RUNS:
        return np.zeros(rows.subsample.shape[:-2], bool)
    steps = np.diff(rows.runs[..., :columns].reshape(*rows.runs.shape[:-3], -1, columns), axis=-2)
    rising, falling = (steps > 0).sum(axis=-2), (steps < 0).sum(axis=-2)
    return (np.maximum(rising, falling) < _SORTED * (rising + falling)).all(axis=-1)


def between_runs(influence: Array) -> tuple[Array, Array]:
    """Return each coordinate's variance inflation between runs, and the evidence for it.

    The inflation is about 1 for independent rows, and evidence under 1 may be due to chance. The
    influences have the shape (..., runs, rows, p), and both results (..., p).
    """
    runs, length = influence.shape[-3:-1]
    within = influence.var(axis=-2, ddof=1).mean(axis=-2, keepdims=True)
    expected_square = 2 * within / length + TINY
    steps = np.diff(influence.mean(axis=-2), axis=-2) ** 2 / expected_square
    # The second term is the noise of ``within``, which has length - 1 degrees of freedom a run.
    deviation = np.sqrt((_CLIPPED_VARIANCE + 2 / (length - 1)) / runs)
    clipped = np.minimum(steps, _CLIP).mean(axis=-2)
    return steps.mean(axis=-2), clipped / (1 + _DEVIATIONS * deviation)


def clear_effect(influence: Array) -> Array | float:
    """Return the largest variance inflation of ``between_runs`` that has evidence, or else 1."""
    effects, evidence = between_runs(influence)
    return np.where(evidence > 1, effects, 1).max(axis=-1, initial=1)


def order_effect(rows: Rows) -> float:
    """Return ``clear_effect`` with no model, for a robust location of the first columns."""
    runs = rows.runs
    if runs is None or not runs_are_telling(rows, rows.d):
        return 1.0
    sample = rows.subsample[:, :COORDINATES]
    z = (runs[..., :COORDINATES] - np.median(sample, axis=0)) / own_bandwidths(sample)
    z = np.clip(z, -_NO_INFLUENCE, _NO_INFLUENCE)
    return float(clear_effect(z * np.exp(-z * z / 2)))
