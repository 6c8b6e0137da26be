"""L(theta) over all the rows, for a batch of thetas in one pass."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace

import numpy as np

from mmd_scale.data.rows import Block, Rows, Totals
from mmd_scale.objectives.contamination import Uncontaminated
from mmd_scale.objectives.criterion import Criterion, cuts
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Curvature


@dataclass(frozen=True)
class Objective:
    """An invalid theta has an infinite loss."""

    criterion: Criterion
    rows: Rows
    contamination: Uncontaminated = field(default_factory=Uncontaminated)

    @property
    def n(self) -> int:
        return self.rows.count

    @property
    def exact(self) -> bool:
        """False where the model is simulated, so that L carries Monte Carlo error."""
        return not self.criterion.model.numerics.random

    @property
    def roughness(self) -> float:
        return self.criterion.roughness

    @property
    def seconds(self) -> float:
        """Roughly what one theta costs on one core."""
        return 1e-9 * self.criterion.cost * self.rows.size

    @property
    def cheap(self) -> bool:
        """Whether passes can be spent freely."""
        summary = self.rows.size < self.rows.count and not self.rows.cleaner.row_metadata
        return not self.rows.lazy and (len(self.rows.parts) == 1 or summary)

    def value(self, thetas: Array) -> Array:
        return self._pass(thetas, False)[0]

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        return self._pass(thetas, True)

    def _pass(self, thetas: Array, gradient: bool) -> tuple[Array, Array]:
        work = f"Scoring {len(thetas):,} points against {self.rows.size:,} rows"
        execution.announce(self.seconds * len(thetas), work, "Fewer draws would be quicker.")
        sums = functools.partial(_sums, self.criterion, self.contamination.own(thetas), gradient)
        terms = self.rows.reduce(sums, "loss-gradient" if gradient else "loss", packed=True)
        return self.loss(thetas, terms / self.rows.total_weight)

    def by_row(self, theta: Array, x: Array) -> Array:
        """The loss of each of some standardised rows."""
        terms = self.criterion.rows(self.contamination.own(theta), x, False)
        return self.loss(theta[None], terms)[0]

    def scores(self, theta: Array, x: Array) -> Array:
        """The gradient of the loss of each of some standardised rows."""
        terms = self.criterion.rows(self.contamination.own(theta), x, True)
        return self.loss(theta[None], terms)[1]

    def metric(self, thetas: Array) -> Array | None:
        """The Hessians under the model itself, which need no pass."""
        gram = self.criterion.gram(self.contamination.own(thetas))
        return None if gram is None else self.contamination.metric(thetas, gram)

    def on(self, block: Block) -> Objective:
        """The same loss on other standardised rows."""
        totals = Totals(self.n, float(block.weights.sum()))
        return replace(self, rows=Rows([block], self.rows.d, [len(block.x)], totals=totals))

    def on_nothing(self) -> Objective:
        """Without its rows, to be sent to workers."""
        return replace(self, rows=Rows([], self.rows.d, []))

    def loss(self, thetas: Array, terms: Array) -> tuple[Array, Array]:
        """Values and gradients, from a criterion's terms."""
        both = self.contamination.loss(thetas, terms)
        return np.where(np.isnan(both[:, 0]), np.inf, both[:, 0]), np.nan_to_num(both[:, 1:])

    def curvature(self, theta: Array, steps: Array) -> Curvature:
        """One pass. Without a closed form, H is the gradient's difference along ``steps``' rows."""
        steps = steps * self.criterion.model.numerics.stride
        stencil, total = np.vstack([theta + steps, theta - steps]), self.rows.total_weight
        parts = self.criterion, self.contamination
        look = functools.partial(_curvature, *parts, theta, stencil)
        terms, moments, hessians, differenced = self.rows.reduce(look, "curvature", _add_each, True)
        terms = terms / total
        value, gradient = (a[0] for a in self.loss(theta[None], terms[:, None]))
        if hessians.size:
            hessian = self.contamination.hessian(theta, terms, hessians / total)
        else:
            up, down = np.split(self.loss(stencil, differenced / total)[1], 2)
            hessian = np.linalg.solve(steps, (up - down) / 2)
        spread = moments / total - np.outer(gradient, gradient)
        return Curvature(theta, value, gradient, (hessian + hessian.T) / 2, spread, terms[:, 0])


def _sums(criterion: Criterion, thetas: Array, gradient: bool, block: Block) -> Array:
    return criterion.sums(thetas, block.x, block.weight, gradient)


def _curvature(
    criterion: Criterion, contamination: Uncontaminated, theta: Array, stencil: Array, block: Block
) -> list[Array]:
    """Sums of the terms, of the products of the scores, and of what gives the Hessian."""
    own, nothing = contamination.own(theta), np.empty(0)
    terms, moments = np.zeros((2, 1 + len(own))), np.zeros((len(theta),) * 2)
    if not len(block.x):
        return [terms, moments, nothing, nothing]
    if closed := criterion.moments(own, block, 1 - float(contamination.share(theta))):
        return [closed.terms, closed.products[: len(theta), : len(theta)], closed.hessian, nothing]
    for cut in cuts(len(block.x), 4 * (1 + len(own))):
        some = block.cut(cut)
        each = criterion.rows(own, some.x, True)
        scores = contamination.loss(theta[None], each)[:, 1:]
        terms += some.weights @ each
        moments += (scores.T * some.weights) @ scores
    return [terms, moments, nothing, _sums(criterion, contamination.own(stencil), True, block)]


def _add_each(group: list[list[Array]]) -> list[Array]:
    """Add lists of arrays, in which an empty array counts as 0."""
    return [
        np.sum([a for a in each if a.size] or each, axis=0) for each in zip(*group, strict=True)
    ]
