"""The scores of one column's rows, interpolated, since each may take a quadrature."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from mmd_scale.objectives.objective import Objective
from mmd_scale.types import Array

_PAYS_FROM = 200_000  # rows, about six for each point of the table
# The table's points are evenly spaced in arcsinh(x / _BEND), with x in bandwidths.
_BEND = 32.0  # within this many bandwidths of the centre they are nearly even in x, then ever wider
_STEP = 2.0**-11  # which puts them 1/64 of a bandwidth apart at the centre
_POINTS = 2**14  # on each side, which then reach about 48,000 bandwidths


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
    points = _BEND * np.sinh(_STEP * np.arange(-_POINTS, _POINTS + 2))  # one more, for a last slope
    table = exact(points[:, None]).T.copy()
    return functools.partial(_interpolate_scores, table, np.diff(table))


def _exact_scores(objective: Objective, theta: Array, x: Array) -> Array:
    return objective.scores(theta, x)


def _interpolate_scores(table: Array, slopes: Array, x: Array) -> Array:
    """Return the rows' scores, of shape (rows, p), by linear interpolation in the table."""
    place = np.clip(np.arcsinh(x[:, 0] / _BEND) / _STEP + _POINTS, 0, 2 * _POINTS)
    index = place.astype(np.intp)
    return (table.take(index, axis=1) + (place - index) * slopes.take(index, axis=1)).T
