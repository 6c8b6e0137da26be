"""Levenberg and Marquardt's method: Gauss-Newton steps within a radius that follows their success.

Many descents run together in a batch, and none depends on the others. A step's *promised* gain is
the fall in the loss that the gradient alone predicts.
"""

from __future__ import annotations

import itertools
from typing import Protocol

import numpy as np

from mmd_scale.types import Array

_LEAST_GAIN = 1e-3  # a step is taken only if it gains over this share of its promise
# Newton's step on a quadratic loss gains half of its promise, so a share over this is a good gain.
_GOOD_GAIN = 0.35
_FAIR_GAIN = 0.1  # a share under this is poor: the quadratic does not hold that far
_RADIUS_IF_GOOD = 2.0  # the next radius, as a multiple of the last
_RADIUS_IF_FAIR = 0.8  # the next radius, as a multiple of the step's length
_RADIUS_IF_POOR = 0.25  # likewise


class Descents(Protocol):
    """What is particular to one kind of loss. It keeps the descents' thetas.

    A step is at most ``longest``. The ``dampings`` that are tried are rising multiples of the
    largest curvature. In each method, ``indices`` says which of the descents are meant.
    """

    longest: float
    dampings: Array

    def linearised(self, indices: Array, /) -> tuple[Array, Array]:
        """Return some descents' positive semi-definite stand-ins for the Hessian, and gradients."""

    def still_going(self, indices: Array, moves: Array, promised: Array, /) -> Array:
        """Return which of them go on, given their next moves and the gains that those promise."""

    def try_moves(self, indices: Array, moves: Array, inverses: Array, least: Array, /) -> Array:
        """Return the moves' gains, and take those over the ``least``.

        The damped ``inverses`` took the gradients to the moves.
        """


def levenberg_marquardt(
    descents: Descents, active: Array, radii: Array, iterations: int | Array
) -> None:
    """Take at most its ``steps`` in each ``active`` descent, the first within its radius."""
    radii = radii.copy()
    iterations = np.broadcast_to(iterations, radii.shape)
    for count in itertools.count():
        active = active[iterations[active] > count]
        if not len(active):
            break
        metrics, gradients = descents.linearised(active)
        moves, inverses = damped_steps(metrics, gradients, radii[active], descents.dampings)
        promised = -np.vecdot(moves, gradients)
        going = descents.still_going(active, moves, promised)
        active, moves, inverses, promised = (
            each[going] for each in (active, moves, inverses, promised)
        )
        if not len(active):
            break
        with np.errstate(all="ignore"):
            gain_ratios = (
                descents.try_moves(active, moves, inverses, _LEAST_GAIN * promised) / promised
            )
        factors = np.select(
            [gain_ratios > _GOOD_GAIN, gain_ratios > _FAIR_GAIN],
            [_RADIUS_IF_GOOD, _RADIUS_IF_FAIR],
            _RADIUS_IF_POOR,
        )
        lengths = np.where(factors > 1, radii[active], np.linalg.norm(moves, axis=1))
        radii[active] = np.minimum(factors * lengths, descents.longest)


def damped_steps(
    metrics: Array, gradients: Array, radii: Array, dampings: Array
) -> tuple[Array, Array]:
    """Return the least damped steps within the radii, and the damped inverses that give them.

    ``metrics``, of shape (descents, p, p), stand in for the Hessians.
    """
    curvatures, axes = np.linalg.eigh(np.nan_to_num(metrics))
    curvatures = np.abs(curvatures)
    slopes = np.einsum("bij,bi->bj", axes, gradients)
    # The dampings multiply the largest curvature. The floor keeps the step finite on a flat loss.
    unit = np.maximum(curvatures.max(axis=1), 1e-6 * np.abs(slopes).max(axis=1) + 1e-100)
    damped = curvatures[:, None] + unit[:, None, None] * dampings[:, None]
    too_long = np.linalg.norm(slopes[:, None] / damped, axis=2) > radii[:, None]
    chosen = damped[np.arange(len(radii)), np.minimum(too_long.sum(axis=1), len(dampings) - 1)]
    inverses = (axes / chosen[:, None]) @ axes.mT
    return -np.einsum("bij,bj->bi", inverses, gradients), inverses
