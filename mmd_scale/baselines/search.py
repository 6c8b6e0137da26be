"""Minimising a cost that has no gradient, from a model's own starts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import optimize

from mmd_scale.data.rows import Rows
from mmd_scale.models.base import Law
from mmd_scale.models.parameters import Values
from mmd_scale.types import Array

#: An estimator: it maps rows in the user's units to values by name, NaN where no estimate exists.
Rule = Callable[[Rows], Values]
_START_ROWS = 1024  # of the subsample, which are enough for a rough start
_SIMPLEX_EDGE = 0.2  # in theta, in which a step of 1 moves a law by about its spread
# Nelder-Mead stops once its points differ by less than these, in theta and in cost. Both are far
# below the sampling error.
_THETA_TOLERANCE, _COST_TOLERANCE = 1e-7, 1e-12
_CALLS_PER_PARAMETER = 600  # the most evaluations of the cost, which is three times SciPy's default


def undefined(model: Law) -> Values:
    """Return NaN for each free parameter, which says that no estimate exists."""
    return {p.name: np.full(p.shape, np.nan) for p, _ in model.space.free}


def minimise_cost(
    model: Law, rows: Rows, cost: Callable[[Values], float], *extra_starts: Values
) -> Values:
    """Return the values of least cost, by Nelder-Mead, or NaN if no start has a finite cost.

    The search begins at the best of the model's own starts and those in ``extra_starts``.
    """
    units, space = model.units, model.space
    starts = list(model.candidates((rows.subsample[:_START_ROWS] - units.centre) / units.bandwidth))
    starts += [space.from_user(v)[0] for v in extra_starts]

    def cost_at(theta: Array) -> float:
        value = cost(space.values_at(theta)) if np.isfinite(theta).all() else np.inf
        return np.inf if np.isnan(value) else value

    with np.errstate(all="ignore"):
        costs = [cost_at(theta) for theta in starts]
        if min(costs, default=np.inf) == np.inf:
            return undefined(model)
        theta = starts[int(np.argmin(costs))]
        steps = np.diag(np.where(space.integer, 1.0, _SIMPLEX_EDGE))
        for _ in range(2):  # a simplex can collapse short of the minimum, so restart once
            options = {
                "initial_simplex": np.vstack([theta, theta + steps]),
                "xatol": _THETA_TOLERANCE,
                "fatol": _COST_TOLERANCE,
                "maxfev": _CALLS_PER_PARAMETER * len(theta),
                "adaptive": len(theta) > 2,  # SciPy's variant for higher dimensions
            }
            theta = optimize.minimize(cost_at, theta, method="Nelder-Mead", options=options).x
    return space.values_at(theta)
