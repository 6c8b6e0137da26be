"""Descent by the loss's Hessian under the model, which no scaling of theta can mislead.

That Hessian is called the *metric* here. A *race* is a set of starts on the same loss.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmd_scale.inference.descent import Minima, best_of_race, descend
from mmd_scale.inference.levenberg import damped_steps, levenberg_marquardt
from mmd_scale.types import Array, Function

#: For some thetas and their starts' numbers, positive semi-definite stand-ins for the Hessian.
Metric = Callable[[Array, Array], Array | None]
_SHORTEST = 1e-3  # a descent ends once its step in theta is this short
_LEAD = 0.02  # a start goes on while its loss is within this share of the best in its race
_MORE_TO_GAIN = 20  # or would be, were it to gain this many times what its next step promises
_MET = 0.02  # two starts have met within this distance in theta, well under ``distinct``'s
_BFGS_ITERATIONS_PER_STEP = 5  # about what one Levenberg-Marquardt step is worth


def descend_by_metric(
    function: Function,
    metric: Metric | None,
    starts: Array,
    movable: Array,
    inverse: Array | None,
    tolerance: float,
    iterations: int,
    races: Array | None,
) -> Minima:
    """Return what ``descend`` does, after Levenberg-Marquardt steps if no ``inverse`` is known.

    Those close in fast from afar. Where the model is wrong they crawl at the end, so BFGS follows.
    Without a ``metric``, or if it returns None, BFGS runs alone. Starts that have the same number
    in ``races`` must lie next to each other. Where both run, each takes a fifth of ``iterations``.
    """
    all_starts, radii = np.arange(len(starts)), np.ones(len(starts))
    metrics = metric(starts, all_starts) if metric and inverse is None and movable.any() else None
    if metric is None or metrics is None:
        return descend(function, starts, movable, inverse, tolerance, iterations, races)
    iterations //= _BFGS_ITERATIONS_PER_STEP
    race_numbers = np.zeros(len(starts), int) if races is None else races
    descents = _Racing(
        function,
        metric,
        starts.copy(),
        *function(starts, all_starts),
        metrics,
        movable,
        race_numbers,
    )
    levenberg_marquardt(descents, np.flatnonzero(np.isfinite(descents.values)), radii, iterations)
    _, inverse = damped_steps(*descents.linearised(all_starts), radii, descents.dampings)
    at_starts = descents.values, descents.gradients
    return descend(
        function, descents.thetas, movable, inverse, tolerance, iterations, races, at_starts
    )


@dataclass
class _Racing:
    """Descents of a loss, of which those far behind the best of their race are given up."""

    function: Function
    metric: Metric
    thetas: Array
    values: Array
    gradients: Array
    metrics: Array
    movable: Array
    races: Array
    longest = 2.0  # in theta, since a bounded loss has plateaus to fall on
    dampings = 10.0 ** np.arange(-9, 7, 0.5)  # under the least, the metric itself is rounding

    def linearised(self, indices: Array) -> tuple[Array, Array]:
        movable = self.movable
        return self.metrics[indices] * np.outer(movable, movable), self.gradients[indices] * movable

    def still_going(self, indices: Array, moves: Array, promised: Array) -> Array:
        """Return which of some starts may still win their race, still move, and have met none."""
        best = best_of_race(self.values, self.races)[indices]
        hopeful = self.values[indices] - best < _LEAD * np.abs(best) + _MORE_TO_GAIN * promised
        moving = np.abs(moves).max(axis=1) > _SHORTEST
        return (
            hopeful & moving & ~_meets_an_earlier_start(self.thetas[indices], self.races[indices])
        )

    def try_moves(self, indices: Array, moves: Array, inverses: Array, least: Array) -> Array:
        """Return each move's gain, and take the moves that gain more than ``least``."""
        values, gradients = self.function(self.thetas[indices] + moves, indices)
        gains = self.values[indices] - values
        better = gains > least
        moved = indices[better]
        if len(moved):
            self.thetas[moved] += moves[better]
            self.values[moved], self.gradients[moved] = values[better], gradients[better]
            self.metrics[moved] = self.metric(self.thetas[moved], moved)
        return gains


def _meets_an_earlier_start(thetas: Array, races: Array) -> Array:
    """Return which thetas have all but reached an earlier one of their race, which goes on."""
    met = np.zeros(len(thetas), bool)
    for lag in range(1, np.bincount(races).max()):
        near = np.abs(thetas[lag:] - thetas[:-lag]).max(axis=1) < _MET
        met[lag:] |= near & (races[lag:] == races[:-lag])
    return met
