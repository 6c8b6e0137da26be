"""What an objective needs from a model and a kernel, for one block of rows.

With a = E k(Y, Y') and g(x) = E k(x, Y), a row's loss is a - 2 g(x). A criterion gives the two
terms apart, on the first axis of its results, because estimating the contamination weighs them
differently. The last axis holds the value and then, if asked for, the gradient in theta.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.models.base import Model
from mmd_scale.types import Array

#: The most numbers that a temporary array should hold.
BUDGET = 2**19
#: The one theta of a model whose parameters are all fixed.
NO_THETA = np.empty((1, 0))


class Moments(NamedTuple):
    """Weighted sums over rows, for a law of mass w, whose loss is w^2 a - 2 w g.

    They are of the terms (2, 1 + p); of the products of the scores, with the contamination's
    last; and of the loss's Hessian in the model's own parameters.
    """

    terms: Array
    products: Array
    hessian: Array


class Criterion(ABC):
    model: Model
    #: The loss has kinks, so its curvature is a difference over this width. 0 if it is smooth.
    roughness = 0.0
    #: Roughly the nanoseconds that one row costs for one theta.
    cost = 1.0
    #: Whether ``moments`` gives anything.
    closed = False

    @abstractmethod
    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        """Weighted sums over the rows, (2, batch, 1 + p). Each theta may have its own weights."""

    @abstractmethod
    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        """The terms of each row, (2, n, 1 + p)."""

    def moments(self, theta: Array, block: Block, mass: float) -> Moments | None:
        """All that a Newton step needs of a block, where the Hessian has a closed form."""
        return None

    def gram(self, thetas: Array) -> Array | None:
        """Inner products of the law's embedding and its derivatives, (batch, 1 + p, 1 + p).

        They need first derivatives alone. None where a criterion has no quick form of them.
        """
        return None

    def own_spread(self, theta: Array, mass: float, kept: float) -> tuple[Array, Array] | None:
        """For a model whose rows depend on each other: J, and what it would be if they did not.

        A share ``kept`` of the rows is the model's, and the rest are far away. The last
        coordinate is the contamination's.
        """
        return None

    def against(self, thetas: Array, other: Any) -> Array:
        """E k(Y, Z) for each theta, where Z is from a model of this kind with all values fixed."""
        raise NotImplementedError


def cuts(count: int, each: float) -> Iterator[slice]:
    """Slices of ``count`` items, each of which takes ``each`` numbers, within the budget."""
    length = max(1, int(BUDGET // each))
    return (slice(i, i + length) for i in range(0, count, length))


def own_weights(weights: Array | None, index: Array | slice | int) -> Array | None:
    """The weights of some of the thetas."""
    return weights if weights is None or weights.ndim == 1 else weights[index]


def total_weight(x: Array, weights: Array | None) -> Array:
    """Shaped to multiply an array of (batch, 1 + p)."""
    return np.reshape(len(x) if weights is None else weights.sum(axis=-1), (-1, 1))


def differenced(function: Callable[[Array], Array], theta: Array, steps: Array) -> Array:
    """A function's values with its central differences in theta along a new last axis."""
    slopes = [(function(theta + h) - function(theta - h)) / (2 * h.sum()) for h in np.diag(steps)]
    return np.stack([function(theta), *map(np.nan_to_num, slopes)], axis=-1)
