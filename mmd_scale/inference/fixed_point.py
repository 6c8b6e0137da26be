"""Roots of estimating equations that are the gradient of no loss, and so allow no line search.

Every array has a first axis of groups, and no group's steps depend on the others.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, outer, times_vector, whitening
from mmd_scale.types import Array

_MOST_STEPS = 60  # from a fair start 3 to 10 suffice
# A step this short, in standard errors and in theta, is the last. What is left is its square.
_LAST_STEP, _SHORT = 0.03, 0.05
_LONGEST = 1.0  # of a step, in normal scores or in a coordinate that moves a law on its own
#: A Jacobian is taken as at least this share of the information in every direction.
LEAST_SLOPE = 0.01


class Slopes(NamedTuple):
    """A mean score, which is 0 at the root, and minus its ``jacobian``.

    The ``information`` is what that would be for rows from the fitted laws. A group that is
    ``lost`` has left its rows behind.
    """

    score: Array
    jacobian: Array
    information: Array
    lost: Array


class Limits(NamedTuple):
    """Bounds on theta, and for each group the coordinates that each move laws on their own."""

    lower: Array
    upper: Array
    separate: Array

    def held(self, theta: Array, score: Array) -> Array:
        """Return the coordinates that the score presses against a bound."""
        return ((theta <= self.lower) & (score <= 0)) | ((theta >= self.upper) & (score >= 0))


def stable_inverse(slopes: Slopes, held: Array, least: Array | float) -> Array:
    """Return the Jacobian's inverse, with 0 for the coordinates that are held.

    Where the Jacobian is under ``least`` times the information, it is raised to that. So Newton's
    steps lead away from a root that plain steps along the score would leave.
    """
    free = outer(~held, ~held)
    apart = held[..., None] * np.eye(held.shape[1])
    white = whitening(np.where(free, slopes.information, apart))
    relative = white @ np.where(free, np.nan_to_num(slopes.jacobian), apart) @ white.mT
    values, axes = np.linalg.eigh((relative + relative.mT) / 2)
    relative += (axes * np.maximum(np.reshape(least, (-1, 1)) - values, 0)[:, None]) @ axes.mT
    return white.mT @ np.linalg.solve(relative, white) * free


def solve(
    function: Callable[[Array, Array], Slopes], start: Array, limits: Limits, n: float
) -> tuple[Array, Array]:
    """Return each group's root near a start, and whether its steps came to an end.

    ``function`` takes some groups' thetas and their places, and gives means over n rows. Far from
    the root the steps are those of Fisher's scoring, and near it Newton's. A start of NaN is left.
    """
    theta, converged = start.copy(), np.zeros(len(start), bool)
    groups = np.flatnonzero(np.isfinite(start).all(axis=1))
    length, last, size = np.ones(len(start)), np.zeros(start.shape), np.full(len(start), 0.1)
    for _ in range(_MOST_STEPS):
        if not len(groups):
            break
        at = function(theta[groups], groups)
        held = limits.held(theta[groups], score := np.nan_to_num(at.score))
        own = diagonal(at.information)
        size[groups] = np.abs(score * ~held / np.sqrt(own + 1e-300)).max(axis=1)
        least = np.clip(4 * size[groups], LEAST_SLOPE, 1)
        step = times_vector(stable_inverse(at, held, least), score)
        pulled = times_vector(np.nan_to_num(at.information), step)
        moved = np.sqrt(np.abs(np.vecdot(step, pulled)))
        ended = (moved * n**0.5 < _LAST_STEP) & (np.abs(step).max(axis=1) < _SHORT)
        # A step that undoes most of the last one was too long.
        undone = np.vecdot(last[groups], pulled) < -0.8 * moved**2 * length[groups]
        undone &= np.vecdot(last[groups], times_vector(at.information, last[groups])) < 4 * moved**2
        length[groups] = np.minimum(length[groups] * np.where(undone, 0.5, 1.3), 1)
        furthest = np.maximum(moved, np.abs(step * limits.separate[groups]).max(axis=1))
        last[groups] = step * (length[groups] / np.maximum(furthest / _LONGEST, 1))[:, None]
        theta[groups] = np.clip(theta[groups] + last[groups], limits.lower, limits.upper)
        converged[groups] = ended & ~at.lost
        groups = groups[~(ended | at.lost)]
    return theta, converged
