"""Local minimisation from many starts at once, so that one pass serves them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, pick, take_each
from mmd_scale.types import Array, Function

# In a race, from this iteration on, a start must be within this share of the best loss. BFGS
# finds its valley in about 10 iterations, and is near the bottom by 40.
_FIRST_CUT, _SECOND_CUT = (10, 0.5), (40, 0.02)
_ARMIJO = 1e-4  # the usual share of the predicted gain that a step must make
# Adam's decays, which remember 10 and 100 steps. Its steps fall as a root after the first few,
# so that 1,500 of them add up to 45 units of theta.
_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.99
_FIRST_STEP, _FULL_STEPS = 0.15, 20


class Minima(NamedTuple):
    """Where descents ended, the loss there, and whether they stopped of their own accord.

    With a first axis of groups, an infinite loss fills the places of a group that has fewer.
    """

    thetas: Array
    values: Array
    settled: Array


def descend(
    function: Function,
    starts: Array,
    movable: Array | None = None,
    inverse: Array | None = None,
    tolerance: float = 1e-13,
    iterations: int = 200,
    races: Array | None = None,
    at_starts: tuple[Array, Array] | None = None,
) -> Minima:
    """Return where BFGS, with backtracking, leads from each start.

    It stops where the predicted gain is under ``tolerance`` of the loss.
    No step moves a coordinate by more than 1, because a bounded loss has plateaus to fall on.
    ``movable`` is a mask of the coordinates that may change, by default all of them.
    ``inverse`` is a first guess at the inverse Hessian, for all the starts or for each.
    Starts with the same number in ``races`` share a loss. Those far behind its best stop where they
    are, and count as settled.
    ``at_starts`` are the losses and the gradients there, if they are known.
    """
    thetas = starts.copy()
    count, p = starts.shape
    mask = np.ones(p) if movable is None else movable.astype(float)
    losses, gradients = at_starts or function(thetas, np.arange(count))
    gradients = gradients * mask
    loss_size = np.maximum(np.abs(np.nan_to_num(losses, posinf=1.0)), 1e-150)
    first_inverse = np.eye(p) / loss_size[:, None, None] / 2 if inverse is None else inverse
    inverses = np.broadcast_to(first_inverse * np.outer(mask, mask), (count, p, p)).copy()
    length = np.ones(count)
    active = np.flatnonzero(np.isfinite(losses))
    inverses = inverses[active]  # of the active starts alone, so that they change in place
    for iteration in range(iterations):
        move = -(inverses @ gradients[active, :, None])[..., 0] * length[active, None]
        going = -(move * gradients[active]).sum(axis=1) > tolerance * np.abs(losses[active])
        if races is not None:
            going &= _in_the_race(losses, races, iteration)[active]
        if not going.all():
            active, move, inverses = active[going], move[going], inverses[going]
        if not len(active):
            break
        move /= np.maximum(np.abs(move).max(axis=1, keepdims=True), 1.0)
        new_losses, new_gradients = function(thetas[active] + move, active)
        better = new_losses <= losses[active] + _ARMIJO * (move * gradients[active]).sum(axis=1)
        length[active] = np.where(better, np.minimum(4 * length[active], 1), length[active] / 4)
        moved = active[better]
        new_gradients = new_gradients[better] * mask
        some = slice(None) if better.all() else better  # a slice copies nothing
        inverses[some] = _updated(inverses[some], move[better], new_gradients - gradients[moved])
        thetas[moved] = thetas[moved] + move[better]
        losses[moved] = new_losses[better]
        gradients[moved] = new_gradients
    settled = np.isfinite(losses)
    settled[active] = False
    return Minima(thetas, losses, settled)


def _in_the_race(losses: Array, races: Array, iteration: int) -> Array:
    """Return which starts are near enough to the best of their race to go on."""
    if iteration < _FIRST_CUT[0]:
        return np.ones(len(losses), bool)
    _, lead = _FIRST_CUT if iteration < _SECOND_CUT[0] else _SECOND_CUT
    best = best_of_race(losses, races)
    with np.errstate(invalid="ignore"):  # in a race without any finite loss
        return losses <= best + lead * np.abs(best)


def best_of_race(losses: Array, races: Array) -> Array:
    """Return, for each start, the least loss among those that have its number in ``races``."""
    best = np.full(races.max() + 1, np.inf)
    np.minimum.at(best, races, losses)
    return best[races]


def _updated(inverses: Array, move: Array, change: Array) -> Array:
    """Return the inverse Hessians after the BFGS update, which is made in place.

    Where the loss does not curve up they are tripled instead, so that the steps grow.
    """
    curvature = (move * change).sum(axis=1)
    convex = curvature > 1e-8 * np.sqrt((move**2).sum(axis=1) * (change**2).sum(axis=1))
    scaled = move / np.where(convex, curvature, 1.0)[:, None]
    pulled = (inverses @ change[..., None])[..., 0]
    half = (move + scaled * np.vecdot(change, pulled)[:, None]) / 2 - pulled
    half[~convex] = 0.0
    inverses += np.stack([scaled, half], axis=2) @ np.stack([half, scaled], axis=1)
    inverses[~convex] *= 3
    return inverses


def distinct(minima: Minima, apart: float = 0.05) -> Minima:
    """Return the finite minima, best first, without those that repeat a better one.

    Descents that stop early in one flat valley end up to about ``apart`` from each other.
    """
    if minima.values.ndim == 1:
        return take_each(distinct(take_each(minima, None), apart), 0)
    thetas, values, settled = best_first(minima)
    for k in range(1, values.shape[1]):
        near = np.abs(thetas[:, :k] - thetas[:, k, None]).max(axis=2) <= apart
        values[(near & np.isfinite(values[:, :k])).any(axis=1), k] = np.inf
    return best_first(Minima(thetas, values, settled))


def best_first(minima: Minima) -> Minima:
    """Return each group's minima in the order of their losses, in as few places as hold them."""
    order = np.argsort(minima.values, axis=1, kind="stable")
    order = order[:, : np.isfinite(minima.values).sum(axis=1).max()]
    return Minima(*(pick(each, order) for each in minima))


def adam(gradient: Callable[[Array], Array], start: Array, steps: int = 1500) -> Array:
    """Return the mean theta over the last third of a stochastic descent with a falling step.

    It is Kingma and Ba's Adam.
    """
    theta = start.copy()
    mean, mean_square, total = np.zeros((3, *start.shape))
    for step in range(1, steps + 1):
        slope = gradient(theta)
        mean = _MEAN_DECAY * mean + (1 - _MEAN_DECAY) * slope
        mean_square = _SQUARE_DECAY * mean_square + (1 - _SQUARE_DECAY) * slope * slope
        size = np.sqrt(mean_square / (1 - _SQUARE_DECAY**step)) + TINY
        direction = mean / (1 - _MEAN_DECAY**step) / size
        theta = theta - _FIRST_STEP / np.sqrt(1 + step / _FULL_STEPS) * direction
        if step > steps - steps // 3:
            total += theta
    return total / (steps // 3)
