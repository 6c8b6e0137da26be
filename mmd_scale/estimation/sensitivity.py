"""How far the estimate could be from the clean rows' own, were a share of the rows bad."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Block
from mmd_scale.inference.descent import descend
from mmd_scale.objectives.objective import Objective
from mmd_scale.types import Array

#: Rows enough that their noise, which is allowed for, is small beside the shift.
ROWS = 2**15


class Shifts(NamedTuple):
    """For each entry: the least and the most that it changes by, and the noise in each."""

    down: Array
    up: Array
    noise: Array


def shifts(
    objective: Objective,
    block: Block,
    theta: Array,
    inverse: Array,
    entries: Callable[[Array], Array],
    epsilon: float,
) -> Shifts:
    """Drop the rows that pull an entry furthest one way, and fit again; then the other way.

    ``block`` is a sample of the rows. ``entries`` maps thetas to the numbers that users see.
    """
    x, weights, movable = block.x, block.weights / block.weights.sum(), np.diag(inverse) > 0
    steps = 1e-4 * np.eye(len(theta))
    slopes = (entries(theta + steps) - entries(theta - steps)) / 2e-4
    influence = -objective.scores(theta, x) @ inverse @ slopes

    def refitted(each: Array) -> Array:
        def function(thetas: Array, index: Array) -> tuple[Array, Array]:
            model_thetas = objective.contamination.without_share(thetas)
            return objective.loss(
                thetas, objective.criterion.sums(model_thetas, x, each[index], True)
            )

        starts = np.tile(theta, (len(each), 1))
        return entries(descend(function, starts, movable, inverse, 1e-10, 60).thetas)

    centre, count = refitted(weights[None])[0], influence.shape[1]
    ends, noise = np.zeros((2, count)), np.zeros((2, count))
    for side, sign in enumerate((1, -1)):
        for cut in cuts(count, len(x) / 8):
            pulls = sign * influence[:, cut].T
            order = np.argsort(-pulls, axis=1, kind="stable")
            left = np.clip(np.cumsum(weights[order], axis=1) - epsilon, 0, weights[order])
            kept = np.empty(pulls.shape)
            np.put_along_axis(kept, order, left, axis=1)
            ends[side, cut] = (refitted(kept / (1 - epsilon)) - centre)[:, cut].diagonal()
            noise[side, cut] = np.linalg.norm((weights - kept) * pulls, axis=1) / (1 - epsilon)
    unseen = max(1 - len(x) / objective.n, 0) ** 0.5
    return Shifts(
        np.minimum(ends.min(axis=0), 0), np.maximum(ends.max(axis=0), 0), noise.max(axis=0) * unseen
    )
