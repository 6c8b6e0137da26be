"""Whether neighbouring rows look dependent, from the runs that the survey keeps."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.data.early_summary import own_bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.types import Array

#: A round number of runs, under which the test of their means is too noisy to be tried.
LEAST_RUNS = 40
#: How many coordinates are examined. Each further one adds to the chance of a false alarm.
COORDINATES = 6
#: An effect on a variance that still counts in the mean over the parts of a summary. It widens a
#: standard error by a fifth.
CLEAR_EFFECT = 1.5
# A squared step between neighbouring runs counts up to this many times its expectation, so that
# the one step after a file's leading outliers does not. For normal runs the mean of the clipped
# steps is then 0.974, and its variance is _CLIPPED_VARIANCE over the number of runs.
_CLIP, _CLIPPED_VARIANCE = 6.0, 2.4
_DEVIATIONS = 4.2  # of the statistic, which independent rows exceed about once in 1,000 times
_SORTED = 0.9  # the share of the steps in one direction, which is a half for rows in no order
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


def clear_effect(influence: Array) -> Any:
    """Return how much more the runs' means vary than independent rows' would, or 1 if by chance."""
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
