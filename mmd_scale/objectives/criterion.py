"""What an objective needs from a model and a kernel, for one block of rows.

With a = E k(Y, Y') and g(x) = E k(x, Y), a row's loss is a - 2 g(x). A criterion gives the two
terms apart, on the first axis of its results, because estimating the contamination weighs them
differently. The last axis holds the value and then, if asked for, the gradient in theta.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.arrays import cuts, take_each
from mmd_scale.data.rows import Block
from mmd_scale.models.base import Model
from mmd_scale.types import Array

#: The one theta of a model whose parameters are all fixed.
NO_THETA = np.empty((1, 0))


class Moments(NamedTuple):
    """Weighted sums over rows, for a law of mass w, whose loss is w^2 a - 2 w g.

    ``terms`` sums a and g with their gradients, and has the shape (2, 1 + p). ``products`` sums the
    outer products of the rows' scores, of which the contamination's comes last. ``hessian`` sums
    the loss's Hessian in the model's own p parameters.
    """

    terms: Array
    products: Array
    hessian: Array


class Criterion(ABC):
    """The two terms of the loss for one kind of model, on standardised rows."""

    model: Model
    #: The loss has kinks, so its curvature is a difference over this width. 0 if it is smooth.
    roughness = 0.0
    #: Roughly the nanoseconds that one row costs for one theta.
    cost = 1.0
    #: Whether the Hessian has a closed form, so that ``moments_by_group`` does not return None.
    closed = False
    #: The most rows that a pass should hand over at a time, or None for whole blocks. Short tiles
    #: stay in the processor's cache, but repeat the work that does not depend on the rows.
    tile: int | None = None

    @abstractmethod
    def sums(self, thetas: Array, x: Array, weights: Array | None, gradient: bool) -> Array:
        """Return the terms' weighted sums over the rows, of shape (2, thetas, 1 + p).

        Each theta may have weights of its own. Under a stacked model it has rows of its own too.
        """

    def rows(self, theta: Array, x: Array, gradient: bool) -> Array:
        """Return the terms of each row, of shape (2, rows, 1 + p).

        A criterion overrides this, ``rows_by_group`` or both, since each default calls the other.
        """
        return self.rows_by_group(theta[None], x[None], gradient)[:, 0]

    def rows_by_group(self, thetas: Array, x: Array, gradient: bool) -> Array:
        """Return the terms of each group's rows at its theta, of shape (2, groups, rows, 1 + p)."""
        (theta,), (rows,) = thetas, x
        return self.rows(theta, rows, gradient)[:, None]

    def take(self, which: Any) -> Self:
        """Return the criterion of some of a stacked model's groups."""
        if not self.model.stacked:
            return self
        other = copy.copy(self)
        other.model = self.model.take(which)
        return other

    def sums_by_group(
        self, thetas: Array, x: Array, weights: Array | None, gradient: bool
    ) -> Array:
        """Return ``sums`` for several thetas of each group, of shape (2, groups, thetas, 1 + p).

        A theta that is NaN only fills a place, and its sums are NaN.
        """
        out = np.full((2, *thetas.shape[:2], term_width(thetas, gradient)), np.nan)
        groups, places = np.nonzero(~np.isnan(thetas).any(axis=2))
        stacked = self.model.stacked
        for cut in cuts(len(groups), x[0].size if stacked else 1):
            some = groups[cut]
            rows, row_weights = (x[some], weights_of(weights, some)) if stacked else (x, weights)
            sums = self.take(some).sums(thetas[some, places[cut]], rows, row_weights, gradient)
            out[:, some, places[cut]] = sums
        return out

    def moments_by_group(self, thetas: Array, block: Block, masses: Array) -> Moments | None:
        """Return ``moments`` with a first axis of groups."""
        moments = self.moments(thetas[0], block, float(masses[0]))
        return None if moments is None else take_each(moments, None)

    def moments(self, theta: Array, block: Block, mass: float) -> Moments | None:
        """Return a block's sums for a Newton step, for one group. By default it returns None.

        A ``closed`` criterion gives either this or ``moments_by_group``, which callers use.
        """
        return None

    def gram(self, thetas: Array) -> Array | None:
        """Return the inner products of the law's embedding and its slopes, (thetas, 1 + p, 1 + p).

        They need first derivatives alone. None where a criterion has no quick form of them.
        """
        return None

    def model_score_covariances(
        self, theta: Array, mass: float, kept: float
    ) -> tuple[Array, Array] | None:
        """Return the scores' covariance J under the model, and J were its rows independent.

        It is None unless the model's rows depend on each other. A share ``kept`` of the rows is the
        model's, and the rest are far away. The last coordinate is the contamination's.
        """
        return None

    def against(self, thetas: Array, other: Any) -> Array:
        """Return E k(Y, Z) for each theta, where Z is from a model of this kind, wholly fixed."""
        raise NotImplementedError


def term_width(thetas: Array, gradient: bool) -> int:
    """Return the length of a term's last axis: its value, and any gradient in theta."""
    return 1 + thetas.shape[-1] if gradient else 1


def weights_of(weights: Array | None, index: Array | slice | int) -> Array | None:
    """Return the weights of some of the thetas, or those that all of them share."""
    return weights if weights is None or weights.ndim == 1 else weights[index]


def total_weight(x: Array, weights: Array | None) -> Array:
    """Return the sum of the weights, shaped to multiply an array of (thetas, 1 + p)."""
    return np.reshape(x.shape[-2] if weights is None else weights.sum(axis=-1), (-1, 1))
