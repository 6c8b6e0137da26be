"""How far the estimate could be from the clean rows' own, were a share of the rows bad."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale import differences
from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Block
from mmd_scale.inference.descent import descend
from mmd_scale.objectives.objective import Objective
from mmd_scale.types import Array

#: So many rows are sampled that their noise, which is allowed for, is small beside a shift.
ROWS = 2**15


class Shifts(NamedTuple):
    """Each entry's largest fall ``down``, at most 0, and its largest rise ``up``, at least 0.

    ``noise`` is the standard error that they have for coming from a sample of the rows, and is 0 if
    the sample holds every row. All three are in the entry's own units.
    """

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

    ``block`` is a sample of the rows, and ``inverse`` is the inverse of the loss's Hessian at
    ``theta``. ``entries`` maps thetas to the numbers that users see.
    """
    x = block.x
    weights = block.weights / block.weights.sum()
    slopes = differences.slopes(entries(differences.stencil(theta)[1:]))
    influence = -objective.scores(theta, x) @ inverse @ slopes
    refitted = functools.partial(_refitted, objective, x, theta, inverse)
    unshifted = entries(refitted(weights[None]))[0]
    entry_count = influence.shape[1]
    changes, noise = np.zeros((2, 2, entry_count))
    for side, sign in enumerate((1, -1)):
        for batch in cuts(entry_count, len(x) / 8):
            pulls = sign * influence[:, batch].T
            kept_weights = _without_the_largest(pulls, weights, epsilon)
            moves = entries(refitted(kept_weights / (1 - epsilon))) - unshifted
            changes[side, batch] = moves[:, batch].diagonal()
            dropped_pulls = (weights - kept_weights) * pulls
            noise[side, batch] = np.linalg.norm(dropped_pulls, axis=1) / (1 - epsilon)
    finite_population_factor = max(1 - len(x) / objective.n, 0) ** 0.5
    return Shifts(
        np.minimum(changes.min(axis=0), 0),
        np.maximum(changes.max(axis=0), 0),
        noise.max(axis=0) * finite_population_factor,
    )


def _without_the_largest(pulls: Array, weights: Array, epsilon: float) -> Array:
    """Return the rows' weights for each set of ``pulls``, of shape (sets, rows).

    In each set, the rows of largest pull lose their weight until ``epsilon`` has been taken.
    """
    order = np.argsort(-pulls, axis=1, kind="stable")
    in_order = np.clip(np.cumsum(weights[order], axis=1) - epsilon, 0, weights[order])
    kept = np.empty(pulls.shape)
    np.put_along_axis(kept, order, in_order, axis=1)
    return kept


def _refitted(
    objective: Objective, x: Array, theta: Array, inverse: Array, weights: Array
) -> Array:
    """Return the minimum near theta for each set of the rows' ``weights``, (sets, rows)."""

    def loss_and_gradient(thetas: Array, sets: Array) -> tuple[Array, Array]:
        model_thetas = objective.contamination.without_share(thetas)
        return objective.loss(
            thetas, objective.criterion.sums(model_thetas, x, weights[sets], gradient=True)
        )

    starts = np.tile(theta, (len(weights), 1))
    movable = np.diag(inverse) > 0
    return descend(
        loss_and_gradient, starts, movable, inverse, tolerance=1e-10, iterations=60
    ).thetas
