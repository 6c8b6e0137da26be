"""Integer coordinates: search over whole numbers, minimising the others at each."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.inference.descent import Function, Minima, descend
from mmd_scale.inference.gauss_newton import Metric, descend_by_metric
from mmd_scale.types import Array

_JUMPS = (1, 3, 10, 40)  # sizes tried together, so that a far optimum takes few rounds
_ROUNDS = 10  # the most rounds of jumps; half as many with several integer coordinates
_MOST_ON_A_LINE = 200  # at most this many plausible values are listed for one integer coordinate
_MOST_IN_A_PLANE = 40  # and fewer for several, since each point then has more neighbours to try
_LEAD = 0.5  # in a race, only starts within this share of the least loss jump
# The descent after a jump starts near its end, so it stops at a gain of this share of the loss.
_TOLERANCE = 1e-9
_MOST_ITERATIONS = 30  # of that descent


def minimise(
    function: Function,
    starts: Array,
    integer: Array,
    movable: Array | None = None,
    inverse: Array | None = None,
    tolerance: float = 1e-13,
    races: Array | None = None,
    metric: Metric | None = None,
    iterations: int = 200,
) -> Minima:
    """Return the minima from ``descend``, and then from integer jumps for as long as they help.

    ``integer`` is a mask of the whole-number coordinates, and the other arguments are those of
    ``descend_by_metric``. With ``races``, only starts near the least loss of all the races jump.
    """
    smooth = ~integer if movable is None else movable & ~integer
    starts = np.where(integer, starts.round(), starts)
    best = descend_by_metric(
        function, metric, starts, smooth, inverse, tolerance, iterations, races
    )
    if not integer.any():
        return best
    several = integer.sum() > 1  # they trade against each other, along ridges without end
    active = np.flatnonzero(np.isfinite(best.values))
    if races is not None:
        least = best.values.min()
        active = active[best.values[active] < least + _LEAD * abs(least)]
        if several:
            active = active[np.argsort(best.values[active])[:1]]
    for _ in range(_ROUNDS // 2 if several else _ROUNDS):
        if not len(active):
            break
        sizes = (
            _JUMPS[::2] if several else _jump_sizes(np.abs(best.thetas[active][:, integer]).max())
        )
        jumps = np.vstack([size * _neighbours(integer) for size in sizes])
        owners = np.repeat(active, len(jumps))
        tries = (best.thetas[active, None] + jumps).reshape(len(owners), -1)
        functions = _for_owners(function, owners), metric and _for_owners(metric, owners)
        first_inverse = inverse[owners] if inverse is not None and inverse.ndim == 3 else inverse
        ends = descend_by_metric(
            *functions, tries, smooth, first_inverse, _TOLERANCE, _MOST_ITERATIONS, None
        )
        active = _move_to_better(best, active, ends)
    best.settled[active] = False
    return best


def _move_to_better(best: Minima, active: Array, tries: Minima) -> Array:
    """Put each ``active`` start's best try in its place if that is lower, and return those starts.

    Each of them has equally many of the ``tries``, side by side.
    """
    by_start = tries.values.reshape(len(active), -1)
    best_tries = by_start.argmin(axis=1) + by_start.shape[1] * np.arange(len(active))
    before = best.values[active]
    better = tries.values[best_tries] < before - _TOLERANCE / 10 * np.abs(before)
    for old, new in zip(best, tries, strict=True):
        old[active[better]] = new[best_tries[better]]
    return active[better]


def _jump_sizes(value: float) -> list[int]:
    """Return the sizes of the jumps to try from a whole number of about ``value``.

    A start may be off by a share of itself, so a large value takes longer jumps too.
    """
    sizes = list(_JUMPS)
    while 8 * sizes[-1] < value:
        sizes.append(4 * sizes[-1])
    return sizes


def _for_owners(function: Any, owners: Array) -> Any:
    """Return the function with each try's index mapped to that of the start it came from."""
    return lambda thetas, index: function(thetas, owners[index])


def most_points(integer: Array) -> int:
    """Return how many plausible whole values are listed at most. With more, the data say little."""
    return _MOST_ON_A_LINE if integer.sum() == 1 else _MOST_IN_A_PLANE


def flood(
    function: Function,
    theta: Array,
    value: float,
    integer: Array,
    depth: float,
    inverse: Array | None = None,
) -> Minima:
    """Return the connected lattice points whose least loss is within ``depth`` of ``value``.

    The search spreads from ``theta``, whose loss is ``value``. It ends early once it has found at
    least ``most_points``.
    """
    thetas, values, frontier = [theta], [value], theta[None]
    visited = {tuple(theta[integer])}
    while len(frontier) and len(thetas) < most_points(integer):
        # The longer the ridge has proved to be, the more of it is tried at once.
        longest = 1 + len(thetas) // 4 if integer.sum() == 1 else 1
        moves = np.vstack([size * _neighbours(integer) for size in range(1, longest + 1)])
        around = (frontier[:, None] + moves).reshape(-1, len(theta))
        fresh = {tuple(at[integer]): at for at in around if tuple(at[integer]) not in visited}
        if not fresh:
            break
        visited.update(fresh)
        tries = np.array(list(fresh.values()))
        tolerance = 1e-3 * depth / abs(value)
        minima = descend(function, tries, ~integer, inverse, tolerance, _MOST_ITERATIONS)
        near = minima.values < value + depth
        frontier = minima.thetas[near]
        thetas.extend(frontier)
        values.extend(minima.values[near])
    return Minima(np.array(thetas), np.array(values), np.full(len(values), True))


def _neighbours(integer: Array) -> Array:
    """Return unit moves up and down each integer coordinate, and all of them at once, as rows."""
    units = np.eye(len(integer))[integer]
    if len(units) > 1:
        units = np.vstack([units, units.sum(axis=0)])
    return np.vstack([units, -units])
