"""The scores of one column's rows, interpolated, since each may take a quadrature."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from mmd_scale.objectives.objective import Objective
from mmd_scale.types import Array

_PAYS_FROM = 200_000  # rows, about six for each point of the table
# Points lie 1/64 of a bandwidth apart within _BEND of the centre, and ever wider beyond.
# There are _POINTS on each side, _STEP apart in arcsinh(x / _BEND).
_BEND, _STEP, _POINTS = 32.0, 2.0**-11, 2**14


def scorer(objective: Objective, theta: Array) -> Callable[[Array], Array]:
    """Return a function from standardised rows to their scores at theta, of shape (rows, p).

    For many rows of one column under a smooth kernel it interpolates, and is right to about 1e-4.
    Otherwise it is exact.
    """
    criterion = objective.criterion
    exact = functools.partial(_exact_scores, objective.on_nothing(), theta)
    if (
        objective.rows.d > 1
        or objective.rows.size < _PAYS_FROM
        or not criterion.model.units.kernel.smooth
    ):
        return exact
    table = exact(_BEND * np.sinh(_STEP * np.arange(-_POINTS, _POINTS + 2))[:, None]).T.copy()
    return functools.partial(_interpolate_scores, table, np.diff(table))


def _exact_scores(objective: Objective, theta: Array, x: Array) -> Array:
    return objective.scores(theta, x)


def _interpolate_scores(table: Array, slopes: Array, x: Array) -> Array:
    """Return the rows' scores, of shape (rows, p), by linear interpolation in the table."""
    place = np.clip(np.arcsinh(x[:, 0] / _BEND) / _STEP + _POINTS, 0, 2 * _POINTS)
    index = place.astype(np.intp)
    return (table.take(index, axis=1) + (place - index) * slopes.take(index, axis=1)).T
