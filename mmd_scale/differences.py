"""Derivatives in theta by central differences.

A step of 1 in theta moves a law by about its spread. So one step serves every smooth function of
theta, and only a function with jumps, or one that is itself made of differences, needs another.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mmd_scale.types import Array

#: It leaves a relative error of about 1e-8. SciPy's functions are too noisy for a shorter step.
STEP = 1e-4


def stencil(thetas: Array, steps: Array | float = STEP) -> Array:
    """Return the thetas, then a step up each of their p coordinates, then a step down each.

    These lie along a new first axis, of length 1 + 2p.
    """
    p = thetas.shape[-1]
    up = np.eye(p) * steps
    moves = np.concatenate([np.zeros((1, p)), up, -up])
    return thetas + moves.reshape(len(moves), *[1] * (thetas.ndim - 1), p)


def slopes(after_steps: Array, steps: Array | float = STEP) -> Array:
    """Return a function's slope in each coordinate, along the first axis.

    ``after_steps`` has its values at the points of a ``stencil``, without the first.
    """
    p = len(after_steps) // 2
    lengths = 2 * np.reshape(steps, (-1, *[1] * (after_steps.ndim - 1)))
    return (after_steps[:p] - after_steps[p:]) / lengths


def with_slopes(on_stencil: Array, steps: Array | float = STEP) -> Array:
    """Return a function's value and then its ``slopes``, from its values on a whole ``stencil``."""
    return np.concatenate([on_stencil[:1], slopes(on_stencil[1:], steps)])


def elementwise(function: Callable[[Array], Array], x: Array, steps: Array | float = STEP) -> Array:
    """Return the slope at each entry of x of a function that acts on each entry apart.

    The function is called once, with the steps up and down joined along the first axis.
    """
    up, down = np.split(function(np.concatenate([x + steps, x - steps])), 2)
    return (up - down) / (2 * steps)
