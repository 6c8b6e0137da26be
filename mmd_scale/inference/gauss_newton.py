"""Descent by the loss's Hessian under the model, which no scaling of theta can mislead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmd_scale.inference.descent import best_of_race
from mmd_scale.inference.levenberg import damped_steps, levenberg_marquardt
from mmd_scale.types import Array, Function

#: For some thetas and their starts' numbers, positive semi-definite stand-ins for the Hessian.
Metric = Callable[[Array, Array], Array | None]
_SHORTEST = 1e-3  # a descent ends once its step in theta is this short
_LEAD = 0.02  # a start whose loss is this share behind the best, and hardly gains, is given up


def closed_in(
    function: Function, metric: Metric, starts: Array, movable: Array, iterations: int, races: Array
) -> tuple[Array, Array | None]:
    """Return where Levenberg-Marquardt steps from each start end, and an inverse Hessian at each.

    The steps close in fast from afar. Where the model is wrong they crawl at the end, so BFGS
    follows. With no metric, or nothing movable, the result is the starts and None. Starts with
    one number in ``races`` share a loss, and lie next to each other.
    """
    every, ones = np.arange(len(starts)), np.ones(len(starts))
    metrics = metric(starts, every) if movable.any() else None
    if metrics is None:
        return starts, None
    descents = _Racing(
        function, metric, starts.copy(), *function(starts, every), metrics, movable, races
    )
    levenberg_marquardt(descents, np.flatnonzero(np.isfinite(descents.values)), ones, iterations)
    return descents.thetas, damped_steps(*descents.local(every), ones, descents.dampings)[1]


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
        best = best_of_race(self.values, self.races)[some]
        hopeful = self.values[some] - best < _LEAD * np.abs(best) + 20 * promised
        moving = np.abs(moves).max(axis=1) > _SHORTEST
        return hopeful & moving & ~_met(self.thetas[some], self.races[some])

    def tried(self, some: Array, moves: Array, inverses: Array, least: Array) -> Array:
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
        near = np.abs(thetas[lag:] - thetas[:-lag]).max(axis=1) < 0.02
        met[lag:] |= near & (races[lag:] == races[:-lag])
    return met
