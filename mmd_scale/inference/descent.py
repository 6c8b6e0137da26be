"""Local minimisation from many starts at once, so that one pass serves them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, TINY_ROOT, pick, take_each
from mmd_scale.types import Array, Function


class _Cut(NamedTuple):
    """From an ``iteration`` on, a start's loss may exceed the best by only a share ``lead``."""

    iteration: int
    lead: float


_FIRST_CUT = _Cut(10, 0.5)  # BFGS finds its valley in about 10 iterations
_SECOND_CUT = _Cut(40, 0.02)  # and is near the bottom by 40
_ARMIJO = 1e-4  # the usual share of the predicted gain that a step must make
# A step is shortened by this factor after a failure, and lengthened by it after a success.
_BACKTRACK = 4
# BFGS divides by the product of a step and the gradient's change, so it needs the cosine between
# them to be clear of rounding. This is about the root of a float's precision.
_LEAST_COSINE = 1e-8
_MEAN_DECAY = 0.9  # Adam's mean gradient remembers about 10 steps
_SQUARE_DECAY = 0.99  # and its mean square about 100
# Adam's first step, in theta. As they then fall, 1,500 steps add up to 45 units of theta.
_FIRST_STEP = 0.15
_FULL_STEPS = 20  # after about this many, its steps fall as one over the root of their number


class Minima(NamedTuple):
    """Where descents ended, the loss there, and whether they stopped of their own accord.

    The shapes are (minima, p), (minima,) and (minima,), perhaps after a first axis of groups. A
    group with fewer minima than the others is padded with infinite losses.
    """

    thetas: Array
    values: Array
    settled: Array

    @classmethod
    def empty(cls, theta: Array) -> Minima:
        """Return no minima for each group, with the sizes of a theta of shape (groups, p)."""
        groups, p = theta.shape
        return cls(np.empty((groups, 0, p)), np.empty((groups, 0)), np.empty((groups, 0), bool))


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
    loss_size = np.maximum(np.abs(np.nan_to_num(losses, posinf=1.0)), TINY_ROOT)
    first_inverse = np.eye(p) / loss_size[:, None, None] / 2 if inverse is None else inverse
    inverses = np.broadcast_to(first_inverse * np.outer(mask, mask), (count, p, p)).copy()
    step_shares = np.ones(count)  # of the full quasi-Newton step, which each start tries next
    active = np.flatnonzero(np.isfinite(losses))
    inverses = inverses[active]  # of the active starts alone, so that they change in place
    for iteration in range(iterations):
        move = -(inverses @ gradients[active, :, None])[..., 0] * step_shares[active, None]
        predicted_gain = -(move * gradients[active]).sum(axis=1)
        going = predicted_gain > tolerance * np.abs(losses[active])
        if races is not None:
            going &= _in_the_race(losses, races, iteration)[active]
        if not going.all():
            active, move, inverses = active[going], move[going], inverses[going]
        if not len(active):
            break
        move /= np.maximum(np.abs(move).max(axis=1, keepdims=True), 1.0)
        new_losses, new_gradients = function(thetas[active] + move, active)
        required_gain = -_ARMIJO * (move * gradients[active]).sum(axis=1)
        better = new_losses <= losses[active] - required_gain
        step_shares[active] = np.where(
            better,
            np.minimum(_BACKTRACK * step_shares[active], 1),
            step_shares[active] / _BACKTRACK,
        )
        moved = active[better]
        new_gradients = new_gradients[better] * mask
        accepted = slice(None) if better.all() else better  # a slice copies nothing
        inverses[accepted] = _bfgs_update(
            inverses[accepted], move[better], new_gradients - gradients[moved]
        )
        thetas[moved] = thetas[moved] + move[better]
        losses[moved] = new_losses[better]
        gradients[moved] = new_gradients
    settled = np.isfinite(losses)
    settled[active] = False
    return Minima(thetas, losses, settled)


def _in_the_race(losses: Array, races: Array, iteration: int) -> Array:
    """Return which starts are near enough to the best of their race to go on."""
    if iteration < _FIRST_CUT.iteration:
        return np.ones(len(losses), bool)
    lead = _FIRST_CUT.lead if iteration < _SECOND_CUT.iteration else _SECOND_CUT.lead
    best = best_of_race(losses, races)
    with np.errstate(invalid="ignore"):  # in a race without any finite loss
        return losses <= best + lead * np.abs(best)


def best_of_race(losses: Array, races: Array) -> Array:
    """Return, for each start, the least loss among those that have its number in ``races``."""
    best = np.full(races.max() + 1, np.inf)
    np.minimum.at(best, races, losses)
    return best[races]


def _bfgs_update(inverses: Array, move: Array, gradient_change: Array) -> Array:
    """Return the inverse Hessians after the BFGS update, which is made in place.

    Where the loss does not curve up they are tripled instead, so that the steps grow.
    """
    curvature = (move * gradient_change).sum(axis=1)
    norm_products = np.sqrt((move**2).sum(axis=1) * (gradient_change**2).sum(axis=1))
    convex = curvature > _LEAST_COSINE * norm_products
    scaled_move = move / np.where(convex, curvature, 1.0)[:, None]
    predicted_move = (inverses @ gradient_change[..., None])[..., 0]
    quadratic_form = np.vecdot(gradient_change, predicted_move)[:, None]
    # The update is the outer product of ``scaled_move`` and this vector, plus its transpose.
    half_term = (move + scaled_move * quadratic_form) / 2 - predicted_move
    half_term[~convex] = 0.0
    inverses += np.stack([scaled_move, half_term], axis=2) @ np.stack(
        [half_term, scaled_move], axis=1
    )
    inverses[~convex] *= 3
    return inverses


def distinct(minima: Minima, apart: float = 0.05) -> Minima:
    """Return the finite minima, best first, without those that repeat a better one.

    A minimum repeats another if it is within ``apart`` of it in every coordinate of theta. Descents
    that stop early in one flat valley end about that far from each other.
    """
    if minima.values.ndim == 1:
        as_one_group = take_each(minima, None)
        return take_each(distinct(as_one_group, apart), 0)
    thetas, values, settled = best_first(minima)
    for k in range(1, values.shape[1]):
        near = np.abs(thetas[:, :k] - thetas[:, k, None]).max(axis=2) <= apart
        repeats_a_better = (near & np.isfinite(values[:, :k])).any(axis=1)
        values[repeats_a_better, k] = np.inf
    return best_first(Minima(thetas, values, settled))


def best_first(minima: Minima) -> Minima:
    """Return each group's minima in the order of their losses, with no needless padding."""
    order = np.argsort(minima.values, axis=1, kind="stable")
    most_minima = np.isfinite(minima.values).sum(axis=1).max()
    return Minima(*(pick(field, order[:, :most_minima]) for field in minima))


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
