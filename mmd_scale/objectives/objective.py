"""The loss L(theta) over all the rows, for a batch of thetas in one pass.

For draws Y and Y' of the model, A is the rows' mean of E k(Y, Y'), and B that of E k(x, Y). Then
L = A - 2B, or w^2 A - 2wB with a contamination of 1 - w. H is the loss's Hessian, and J the
covariance of the rows' scores, which are the gradients of their own losses.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from mmd_scale.arrays import cuts, outer, take_each
from mmd_scale.data.rows import Block, Rows, Totals
from mmd_scale.objectives.contamination import Uncontaminated
from mmd_scale.objectives.criterion import Criterion
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Curvature

Sums = TypeVar("Sums")


@dataclass(frozen=True)
class Objective:
    """The loss of a criterion on some rows. An invalid theta has an infinite loss.

    On stacked groups, thetas of shape (groups, p) are one for each group.
    """

    criterion: Criterion
    rows: Rows
    contamination: Uncontaminated = field(default_factory=Uncontaminated)

    @property
    def n(self) -> int:
        """The number of rows of the data, also where a summary stands for them."""
        return self.rows.count

    @property
    def exact(self) -> bool:
        """False where the model is simulated, so that L carries Monte Carlo error."""
        return not self.criterion.model.numerics.random

    @property
    def roughness(self) -> float:
        """The width over which a loss with kinks is differenced, or 0 if the loss is smooth."""
        return self.criterion.roughness

    @property
    def seconds(self) -> float:
        """Roughly what one theta costs on one core."""
        return 1e-9 * self.criterion.cost * self.rows.size

    @property
    def cheap(self) -> bool:
        """Whether a pass is so quick that their number hardly matters.

        The rows must be in memory, and be one part or a summary without weights or clusters.
        """
        summary = self.rows.size < self.rows.count and not self.rows.cleaner.row_metadata
        return not self.rows.lazy and (len(self.rows.parts) == 1 or summary)

    @property
    def stacked(self) -> bool:
        """Whether the rows have a first axis of groups."""
        return self.rows.stacked

    def take(self, which: Any) -> Objective:
        """Return the loss of some of the stacked groups. A group may be taken several times."""
        if not self.stacked:
            return self
        rows = Rows.of_block(self.rows.parts[0].cut(which), self.rows.totals)
        return Objective(self.criterion.take(which), rows, self.contamination)

    def value(self, thetas: Array) -> Array:
        """Return the loss at thetas of shape (thetas, p), or (groups, thetas, p)."""
        return self._pass(thetas, gradient=False)[0]

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        """Return the loss and its gradient, at thetas as for ``value``."""
        return self._pass(thetas, gradient=True)

    def terms(self, model_thetas: Array, gradient: bool = False) -> Array:
        """Return A and B on a first axis, at the model's own part of thetas. It takes one pass."""
        count = math.prod(model_thetas.shape[1:-1] if self.stacked else model_thetas.shape[:-1])
        work = f"Scoring {count:,} points against {self.rows.size:,} rows"
        execution.announce(self.seconds * count, work, "Fewer draws would be quicker.")
        sums = functools.partial(_sums, self.criterion, model_thetas, gradient)
        total = self._reduce(sums, "loss-gradient" if gradient else "loss", sum)
        return total / self.rows.total_weight

    def _reduce(
        self, block_sums: Callable[[Block], Sums], label: str, add: Callable[[Any], Any]
    ) -> Sums:
        """Return the ``block_sums`` of all the rows, added up. Stacked groups are never cut."""
        tile = None if self.stacked else self.criterion.tile
        total: Sums = self.rows.reduce(block_sums, label, add, packed=True, tile=tile)
        return total

    def _pass(self, thetas: Array, gradient: bool) -> tuple[Array, Array]:
        return self.loss(thetas, self.terms(self.contamination.without_share(thetas), gradient))

    def row_terms(self, theta: Array, x: Array, gradient: bool) -> Array:
        """Return the criterion's terms of standardised rows, for one theta or one of each group."""
        rows = self.criterion.rows if theta.ndim == 1 else self.criterion.rows_by_group
        return rows(self.contamination.without_share(theta), x, gradient)

    def by_row(self, theta: Array, x: Array) -> Array:
        """Return the loss of each of some standardised rows."""
        return self.loss(theta[..., None, :], self.row_terms(theta, x, gradient=False))[0]

    def scores(self, theta: Array, x: Array) -> Array:
        """Return the gradient of the loss of each of some standardised rows."""
        return self.loss(theta[..., None, :], self.row_terms(theta, x, gradient=True))[1]

    def metric(self, thetas: Array) -> Array | None:
        """Return the Hessians expected under the model, which need no pass.

        The result is None if the criterion has no ``gram``.
        """
        gram = self.criterion.gram(self.contamination.without_share(thetas))
        return None if gram is None else self.contamination.metric(thetas, gram)

    def on(self, block: Block) -> Objective:
        """Return the same loss on other standardised rows, which have a first axis of groups.

        Their weights are scaled to add up to 1, and ``n`` stays the number of rows of the data.
        """
        weights = block.weights / block.weights.sum(axis=1, keepdims=True)
        block = Block(block.x, weights).cut(slice(None) if self.stacked else 0)
        return replace(self, rows=Rows.of_block(block, Totals(self.n, 1.0)))

    def on_nothing(self) -> Objective:
        """Return this objective without its rows, so that it is light to send to workers."""
        return replace(self, rows=Rows([], self.rows.d, []))

    def loss(self, thetas: Array, terms: Array) -> tuple[Array, Array]:
        """Return the losses and their gradients, from a criterion's terms."""
        both = self.contamination.loss(thetas, terms)
        losses, gradients = both[..., 0], both[..., 1:]
        return np.where(np.isnan(losses), np.inf, losses), np.nan_to_num(gradients)

    def curvature(self, theta: Array, steps: Array) -> Curvature:
        """Return the loss, H and J at a theta, or at one for each group. It takes one pass.

        Without a closed form, H is the difference of the gradient along the rows of ``steps``.
        """
        if theta.ndim == 1:
            return take_each(self.curvature(theta[None], steps[None]), 0)
        steps = steps * self.criterion.model.numerics.stride
        total = self.rows.total_weight
        stencil = theta[:, None] + np.hstack([steps, -steps])  # the thetas of central differences
        block_sums = functools.partial(
            _curvature, self.criterion, self.contamination, theta, stencil
        )
        terms, products, hessians, stencil_terms = self._reduce(block_sums, "curvature", _add_each)
        terms = terms / total
        value, gradient = self.loss(theta, terms)
        if hessians.size:
            hessian = self.contamination.hessian(theta, terms, hessians / total)
        else:
            up, down = np.split(self.loss(stencil, stencil_terms / total)[1], 2, axis=1)
            hessian = np.linalg.solve(steps, (up - down) / 2)
        score_covariance = products / total - outer(gradient, gradient)
        return Curvature(
            theta, value, gradient, (hessian + hessian.mT) / 2, score_covariance, terms[..., 0].T
        )


def _sums(criterion: Criterion, thetas: Array, gradient: bool, block: Block) -> Array:
    """Return the weighted sums of a criterion's terms over one block."""
    sums = criterion.sums if thetas.ndim == 2 else criterion.sums_by_group
    return sums(thetas, block.x, block.weight, gradient)


def _curvature(
    criterion: Criterion, contamination: Uncontaminated, thetas: Array, stencil: Array, block: Block
) -> list[Array]:
    """Return a block's sums: the terms, the scores' products, H, and the stencil's terms.

    The third is empty where H has no closed form, and the fourth where it has one.
    """
    model_thetas = contamination.without_share(thetas)
    nothing = np.empty(0)
    count, p = thetas.shape
    terms = np.zeros((2, count, 1 + model_thetas.shape[1]))
    products = np.zeros((count, p, p))
    if not block.x.size:
        return [terms, products, nothing, nothing]
    moments = criterion.moments_by_group(model_thetas, block, 1 - contamination.share(thetas))
    if moments:
        return [moments.terms.swapaxes(0, 1), moments.products[:, :p, :p], moments.hessian, nothing]
    x, weights = block.x.reshape(count, *block.x.shape[-2:]), block.weights.reshape(count, 1, -1)
    for cut in cuts(x.shape[1], 4 * (1 + p)):  # a row's two terms, its scores, and their copy
        row_terms = criterion.rows_by_group(model_thetas, x[:, cut], gradient=True)
        scores = contamination.loss(thetas[:, None], row_terms)[..., 1:]
        terms += (weights[..., cut] @ row_terms)[:, :, 0]
        products += (scores.mT * weights[..., cut]) @ scores
    stencil_terms = _sums(criterion, contamination.without_share(stencil), True, block)
    return [terms, products, nothing, stencil_terms]


def _add_each(group: list[list[Array]]) -> list[Array]:
    """Add lists of arrays, in which an empty array counts as 0."""
    return [
        np.sum([a for a in each if a.size] or each, axis=0) for each in zip(*group, strict=True)
    ]
