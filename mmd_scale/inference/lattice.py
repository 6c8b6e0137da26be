"""Integer coordinates: search over whole numbers, minimising the others at each."""

from __future__ import annotations

import numpy as np

from mmd_scale.inference.descent import Function, Minima, descend
from mmd_scale.types import Array

MOST_POINTS = 200  # plausible whole values, beyond which the data says too little of them
_JUMPS = (1, 4, 20)  # sizes tried together, so that a far optimum takes few rounds
_ROUNDS = 30


def minimise(
    function: Function,
    starts: Array,
    integer: Array,
    movable: Array | None = None,
    inverse: Array | None = None,
    tolerance: float = 1e-13,
    race: bool = False,
) -> Minima:
    """``descend``, and then jumps of the integer coordinates for as long as they help."""
    smooth = ~integer if movable is None else movable & ~integer
    starts = np.where(integer, starts.round(), starts)
    best = descend(function, starts, smooth, inverse, tolerance, race=race)
    if not integer.any():
        return best
    jumps = np.vstack([size * _neighbours(integer) for size in _JUMPS])
    active = np.flatnonzero(np.isfinite(best.values))
    if race:
        active = active[best.values[active] < best.values.min() + 0.5 * abs(best.values.min())]
    for _ in range(_ROUNDS):
        if not len(active):
            break
        owners = np.repeat(active, len(jumps))
        tries = (best.thetas[active, None] + jumps).reshape(len(owners), -1)
        found = descend(_for_owners(function, owners), tries, smooth, inverse, 1e-10, 20)
        pick = found.values.reshape(len(active), -1).argmin(axis=1)
        pick += len(jumps) * np.arange(len(active))
        better = found.values[pick] < best.values[active] - 1e-10 * np.abs(best.values[active])
        active = active[better]
        for old, new in zip(best, found, strict=True):
            old[active] = new[pick[better]]
    best.settled[active] = False
    return best


def _for_owners(function: Function, owners: Array) -> Function:
    return lambda thetas, index: function(thetas, owners[index])


def flood(function: Function, theta: Array, value: float, integer: Array, depth: float) -> Minima:
    """The connected lattice points whose least loss is within ``depth`` of ``value``."""
    thetas, values, edge = [theta], [value], theta[None]
    seen = {tuple(theta[integer])}
    while len(edge) and len(thetas) < MOST_POINTS:
        around = (edge[:, None] + _neighbours(integer)).reshape(-1, len(theta))
        fresh = {tuple(at[integer]): at for at in around if tuple(at[integer]) not in seen}
        if not fresh:
            break
        seen.update(fresh)
        found = descend(function, np.array(list(fresh.values())), ~integer, tolerance=1e-11)
        near = found.values < value + depth
        edge = found.thetas[near]
        thetas.extend(edge)
        values.extend(found.values[near])
    return Minima(np.array(thetas), np.array(values), np.full(len(values), True))


def _neighbours(integer: Array) -> Array:
    units = np.eye(len(integer))[integer]
    if len(units) > 1:
        units = np.vstack([units, units.sum(axis=0)])
    return np.vstack([units, -units])
