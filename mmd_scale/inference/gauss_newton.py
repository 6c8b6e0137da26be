"""Descent by the loss's Hessian under the model, which no scaling of theta can mislead."""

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
_LEAD = 0.02  # a start whose loss is this share behind the best, and hardly gains, is given up
_MORE_TO_GAIN = 20  # times what its next step promises, which a start may yet gain
_MET = 0.02  # in theta: well within the distance at which two minima count as one
_WORTH = 5  # iterations of BFGS, which one step of this kind is about worth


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
    every, radii = np.arange(len(starts)), np.ones(len(starts))
    metrics = metric(starts, every) if metric and inverse is None and movable.any() else None
    if metric is None or metrics is None:
        return descend(function, starts, movable, inverse, tolerance, iterations, races)
    iterations //= _WORTH
    together = np.zeros(len(starts), int) if races is None else races
    near = _Racing(
        function, metric, starts.copy(), *function(starts, every), metrics, movable, together
    )
    levenberg_marquardt(near, np.flatnonzero(np.isfinite(near.values)), radii, iterations)
    inverse = damped_steps(*near.local(every), radii, near.dampings)[1]
    known = near.values, near.gradients
    return descend(function, near.thetas, movable, inverse, tolerance, iterations, races, known)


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

    def local(self, some: Array) -> tuple[Array, Array]:
        movable = self.movable
        return self.metrics[some] * np.outer(movable, movable), self.gradients[some] * movable

    def going(self, some: Array, moves: Array, promised: Array) -> Array:
        """Return which of some starts may still win their race, still move, and have met none."""
        best = best_of_race(self.values, self.races)[some]
        hopeful = self.values[some] - best < _LEAD * np.abs(best) + _MORE_TO_GAIN * promised
        moving = np.abs(moves).max(axis=1) > _SHORTEST
        return hopeful & moving & ~_met(self.thetas[some], self.races[some])

    def tried(self, some: Array, moves: Array, inverses: Array, least: Array) -> Array:
        """Return each move's gain, and take the moves that gain more than ``least``."""
        values, gradients = self.function(self.thetas[some] + moves, some)
        gains = self.values[some] - values
        better = gains > least
        moved = some[better]
        if len(moved):
            self.thetas[moved] += moves[better]
            self.values[moved], self.gradients[moved] = values[better], gradients[better]
            self.metrics[moved] = self.metric(self.thetas[moved], moved)
        return gains


def _met(thetas: Array, races: Array) -> Array:
    """Return which thetas have all but reached an earlier one of their race, which goes on."""
    met = np.zeros(len(thetas), bool)
    for lag in range(1, np.bincount(races).max()):
        near = np.abs(thetas[lag:] - thetas[:-lag]).max(axis=1) < _MET
        met[lag:] |= near & (races[lag:] == races[:-lag])
    return met
