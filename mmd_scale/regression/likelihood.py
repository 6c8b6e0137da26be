"""Each row's log likelihood, however it was seen, and its derivatives in the law's coordinates."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmd_scale.families.row_laws import RowLaws, log_normal_mass
from mmd_scale.regression.observations import about_zero, normal_scores, possible, seen_exactly
from mmd_scale.regression.specification import Split
from mmd_scale.types import Array

# Steps of central differences, in a coordinate's unit. The first coordinate's leaves an error of
# 1e-9, under the error of a mean of 10^9 rows.
_FIRST_STEP = 1e-4
# A shape's log density cancels many digits as the shape nears a limit, so it needs a longer step.
_SHAPE_STEP = 1e-3


def log_likelihoods(laws: RowLaws, rows: Split) -> Array:
    """Return each row's log likelihood, which is minus infinity where no law could give it."""
    logs = _without_zeros(laws.nonzero, rows)
    if laws.zeros:
        zero = (rows.y == 0) & seen_exactly(rows)
        logit = laws.zero_logit
        logs = np.where(zero, -np.logaddexp(0, -logit), logs - np.logaddexp(0, logit))
    return np.where(possible(laws, rows), logs, -np.inf)


def _without_zeros(laws: RowLaws, rows: Split) -> Array:
    """Return the log density of an exact row, and the log mass of a censored row's interval."""
    logs = laws.family.log_density(rows.y, laws.values, rows.trials)
    if laws.low is not None or laws.high is not None:
        logs = logs - log_normal_mass(*laws.limit_scores)
    exact = seen_exactly(rows)
    if np.all(exact):
        return logs
    low, high = normal_scores(laws, rows)
    assert high is not None
    return np.where(exact, logs, log_normal_mass(low, high))


def derivatives(
    laws: RowLaws, rows: Split, moving: Sequence[int], second: bool
) -> tuple[Array, Array | None]:
    """Return the log likelihoods' gradients in some coordinates, and minus their Hessians.

    The coordinates are on the first axes, each in its unit. The laws have no share of zeros. The
    Hessians are None unless ``second`` asks for them. A row that has no derivative gets 0.
    """
    plain = laws.low is None and laws.high is None and np.all(seen_exactly(rows))
    closed_form = laws.family.derivatives(rows.y, laws.values, rows.trials) if plain else None
    if closed_form is None:
        return _by_differences(laws, rows, moving, second)
    shape = np.broadcast_shapes(*map(np.shape, closed_form.gradient))
    gradients = np.empty((len(moving), *shape))
    hessians = np.empty((len(moving), *gradients.shape)) if second else None
    for i, k in enumerate(moving):
        gradients[i] = closed_form.gradient[k]
        if hessians is not None:
            for j, other in enumerate(moving):
                hessians[i, j] = closed_form.curvature[k][other]
    return _finite(gradients), None if hessians is None else _finite(hessians)


def _by_differences(
    laws: RowLaws, rows: Split, moving: Sequence[int], second: bool
) -> tuple[Array, Array | None]:
    """Return what ``derivatives`` does, by central differences of the log likelihoods."""
    laws, rows = about_zero(laws, rows)
    steps = [_SHAPE_STEP if k else _FIRST_STEP for k in moving]

    @functools.cache
    def at(*moves: tuple[int, int]) -> Array:
        """Return the log likelihoods after each coordinate's step, in the direction of its sign."""
        coordinates = list(laws.coordinates)
        for j, sign in moves:
            k = moving[j]
            coordinates[k] = coordinates[k] + sign * steps[j] * laws.unit(k)
        return _without_zeros(replace(laws, coordinates=coordinates), rows)

    gradients = np.array([(at((j, 1)) - at((j, -1))) / (2 * step) for j, step in enumerate(steps)])
    if not second:
        return _finite(gradients), None
    second_differences = [at((j, 1)) + at((j, -1)) - 2 * at() for j in range(len(steps))]
    hessians = np.empty((len(steps), *gradients.shape))
    for j, step in enumerate(steps):
        hessians[j, j] = -second_differences[j] / step**2
    for i, j in itertools.combinations(range(len(steps)), 2):
        along_diagonal = at((i, 1), (j, 1)) + at((i, -1), (j, -1)) - 2 * at()
        mixed = (along_diagonal - second_differences[i] - second_differences[j]) / (
            2 * steps[i] * steps[j]
        )
        hessians[i, j] = hessians[j, i] = -mixed
    return _finite(gradients), _finite(hessians)


def _finite(values: Array) -> Array:
    """Return the array with 0 written, in place, over each entry that is not finite."""
    finite = np.isfinite(values)
    if not finite.all():
        values[~finite] = 0.0
    return values
