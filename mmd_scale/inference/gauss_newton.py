"""Descent by the loss's Hessian under the model, which no scaling of theta can mislead."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mmd_scale.inference.descent import best_of_race
from mmd_scale.types import Array, Function

#: For some thetas and their starts' numbers, positive semi-definite stand-ins for the Hessian.
Metric = Callable[[Array, Array], Array | None]
# Multiples of the largest curvature. Under the least, the metric itself is rounding.
_DAMPINGS = 10.0 ** np.arange(-9, 7, 0.5)
_LONGEST, _SHORTEST = 2.0, 1e-3  # steps in theta; a bounded loss has plateaus to fall on
_LEAD = 0.02  # a start whose loss is this share behind the best, and hardly gains, is given up


def levenberg_marquardt(
    function: Function, metric: Metric, starts: Array, movable: Array, iterations: int, races: Array
) -> tuple[Array, Array | None]:
    """Return where Levenberg-Marquardt steps from each start end, and an inverse Hessian at each.

    The steps close in fast from afar. Where the model is wrong they crawl at the end, so BFGS
    follows. With no metric, or nothing movable, the result is the starts and None. Starts with
    one number in ``races`` share a loss, and lie next to each other.
    """
    if not movable.any() or (metrics := metric(starts, np.arange(len(starts)))) is None:
        return starts, None
    x, mask = starts.copy(), np.outer(movable, movable)
    f, g = function(x, np.arange(len(x)))
    radius, active = np.ones(len(x)), np.flatnonzero(np.isfinite(f))
    for _ in range(iterations if len(active) else 0):
        move = _damped_steps(metrics[active] * mask, g[active] * movable, radius[active])[0]
        gain, best = -(move * g[active]).sum(axis=1), best_of_race(f, races)[active]
        going = f[active] - best < _LEAD * np.abs(best) + 20 * gain
        going &= (np.abs(move).max(axis=1) > _SHORTEST) & ~_met(x[active], races[active])
        active, move, gain = active[going], move[going], gain[going]
        if not len(active):
            break
        new_f, new_g = function(x[active] + move, active)
        share, length = (f[active] - new_f) / gain, np.linalg.norm(move, axis=1)
        # A quadratic loss gains half of what its slope predicts.
        factor = np.select([share > 0.35, share > 0.1], [2.0, 0.8], 0.25)
        radius[active] = np.minimum(factor * np.where(factor > 1, radius[active], length), _LONGEST)
        if len(moved := active[better := share > 1e-3]):
            x[moved], f[moved], g[moved] = x[moved] + move[better], new_f[better], new_g[better]
            metrics[moved] = metric(x[moved], moved)
    return x, _damped_steps(metrics * mask, g * movable, np.ones(len(x)))[1]


def _met(thetas: Array, races: Array) -> Array:
    """Return which thetas have all but reached an earlier one of their race, which goes on."""
    met = np.zeros(len(thetas), bool)
    for lag in range(1, np.bincount(races).max()):
        near = np.abs(thetas[lag:] - thetas[:-lag]).max(axis=1) < 0.02
        met[lag:] |= near & (races[lag:] == races[:-lag])
    return met


def _damped_steps(metrics: Array, gradients: Array, radii: Array) -> tuple[Array, Array]:
    """Return the least damped steps within the radii, and the damped inverses that give them."""
    values, axes = np.linalg.eigh(np.nan_to_num(metrics))
    values, along = np.abs(values), np.einsum("bij,bi->bj", axes, gradients)
    unit = np.maximum(values.max(axis=1), 1e-6 * np.abs(along).max(axis=1) + 1e-100)
    damped = values[:, None] + unit[:, None, None] * _DAMPINGS[:, None]
    too_long = np.linalg.norm(along[:, None] / damped, axis=2) > radii[:, None]
    chosen = damped[np.arange(len(radii)), np.minimum(too_long.sum(axis=1), len(_DAMPINGS) - 1)]
    inverses = (axes / chosen[:, None]) @ axes.mT
    return -np.einsum("bij,bj->bi", inverses, gradients), inverses
