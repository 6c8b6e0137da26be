"""How far the estimate could be from the clean rows' own, were a share of the rows bad."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale import differences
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
    """Return how far each entry moves when a share ``epsilon`` of the rows is dropped.

    The rows that pull an entry furthest one way are dropped and the rest fitted again, and then
    those that pull it the other way.

    ``block`` is a sample of the rows. ``entries`` maps thetas to the numbers that users see.
    """
    x = block.x
    weights = block.weights / block.weights.sum()
    movable = np.diag(inverse) > 0
    slopes = differences.slopes(entries(differences.stencil(theta)[1:]))
    influence = -objective.scores(theta, x) @ inverse @ slopes

    def refitted(each: Array) -> Array:
        """Return the entries of the fit under each of some sets of weights, (sets, rows)."""

        def function(thetas: Array, index: Array) -> tuple[Array, Array]:
            model_thetas = objective.contamination.without_share(thetas)
            return objective.loss(
                thetas, objective.criterion.sums(model_thetas, x, each[index], True)
            )

        starts = np.tile(theta, (len(each), 1))
        return entries(descend(function, starts, movable, inverse, 1e-10, 60).thetas)

    centre = refitted(weights[None])[0]
    count = influence.shape[1]
    changes = np.zeros((2, count))
    noise = np.zeros((2, count))
    for side, sign in enumerate((1, -1)):
        for cut in cuts(count, len(x) / 8):
            pulls = sign * influence[:, cut].T
            order = np.argsort(-pulls, axis=1, kind="stable")
            sorted_kept = np.clip(np.cumsum(weights[order], axis=1) - epsilon, 0, weights[order])
            kept_weights = np.empty(pulls.shape)
            np.put_along_axis(kept_weights, order, sorted_kept, axis=1)
            moves = refitted(kept_weights / (1 - epsilon)) - centre
            changes[side, cut] = moves[:, cut].diagonal()
            dropped_pulls = (weights - kept_weights) * pulls
            noise[side, cut] = np.linalg.norm(dropped_pulls, axis=1) / (1 - epsilon)
    unseen = max(1 - len(x) / objective.n, 0) ** 0.5
    return Shifts(
        np.minimum(changes.min(axis=0), 0),
        np.maximum(changes.max(axis=0), 0),
        noise.max(axis=0) * unseen,
    )
