"""Whether neighbouring rows look dependent, from the runs that the survey keeps."""

from __future__ import annotations

import numpy as np

from mmd_scale.data.early_summary import own_bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.types import Array

LEAST_RUNS, COORDINATES = 40, 6
#: An effect on a variance that still counts in the mean over the parts of a summary.
CLEAR_EFFECT = 1.5
# A squared step between neighbouring runs counts up to this many times its expectation, so that
# the one step after a file's leading outliers does not. For normal steps the mean is then 0.974.
_CLIP = 6.0
_DEVIATIONS = 4.2  # of the statistic, which independent rows exceed about once in 1,000 times
_SORTED = 0.9  # the share of the steps in one direction


def telling_runs(rows: Rows, columns: int) -> Array | None:
    """The runs, unless they are too few, or sorted by a column's values, which is no dependence."""
    if rows.runs is None or len(rows.runs) < LEAST_RUNS:
        return None
    for steps in np.diff(rows.runs[..., :columns].reshape(-1, columns), axis=0).T:
        rising, falling = (steps > 0).sum(), (steps < 0).sum()
        if max(rising, falling) >= _SORTED * (rising + falling):
            return None
    return rows.runs


def between_runs(influence: Array) -> tuple[Array, Array]:
    """From influences (..., run, row, p): the effects, and evidence that is under 1 by chance."""
    runs, length = influence.shape[-3:-1]
    within = influence.var(axis=-2, ddof=1).mean(axis=-2, keepdims=True)
    steps = np.diff(influence.mean(axis=-2), axis=-2) ** 2 / (2 * within / length + 1e-300)
    # Short runs give a noisy variance within them.
    deviation = np.sqrt((2.4 + 2 / (length - 1)) / runs)
    clipped = np.minimum(steps, _CLIP).mean(axis=-2)
    return steps.mean(axis=-2), clipped / (1 + _DEVIATIONS * deviation)


def clear_effect(influence: Array) -> float:
    """How much more the runs' means vary than independent rows' would; 1 if chance explains it."""
    effects, evidence = between_runs(influence)
    return float(effects[evidence > 1].max(initial=1))


def order_effect(rows: Rows) -> float:
    """With no model: that on a robust location of each of the first columns."""
    if (runs := telling_runs(rows, rows.d)) is None:
        return 1.0
    sample = rows.subsample[:, :COORDINATES]
    z = (runs[..., :COORDINATES] - np.median(sample, axis=0)) / own_bandwidths(sample)
    z = np.clip(z, -30, 30)
    return clear_effect(z * np.exp(-z * z / 2))
