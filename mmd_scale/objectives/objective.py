"""L(theta) over all the rows, for a batch of thetas in one pass."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from mmd_scale.data import execution
from mmd_scale.data.rows import Block, Rows
from mmd_scale.objectives.criterion import Criterion, cuts
from mmd_scale.types import Array, Curvature


@dataclass(frozen=True)
class Objective:
    """A - 2B; or w^2 A - 2wB if ``contaminated``, when theta's last coordinate is 1 - w.

    An invalid theta has an infinite loss.
    """

    criterion: Criterion
    rows: Rows
    contaminated: bool = False

    @property
    def n(self) -> int:
        return self.rows.n

    @property
    def exact(self) -> bool:
        """False where the model is simulated, so that L carries Monte Carlo error."""
        return not self.criterion.model.random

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
        return not self.rows.lazy and (
            len(self.rows.parts) == 1 or self.rows.represents is not None
        )

    def value(self, thetas: Array) -> Array:
        return self._pass(thetas, False)[0]

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        return self._pass(thetas, True)

    def _pass(self, thetas: Array, gradient: bool) -> tuple[Array, Array]:
        work = f"Scoring {len(thetas):,} points against {self.rows.size:,} rows"
        execution.announce(self.seconds * len(thetas), work, "Fewer draws would be quicker.")
        sums = functools.partial(_sums, self.criterion, self.own(thetas), gradient)
        terms = self.rows.reduce(sums, "loss-gradient" if gradient else "loss")
        return self.loss(thetas, terms / self.n)

    def by_row(self, theta: Array, x: Array) -> Array:
        """The loss of each of some standardised rows."""
        return self.loss(theta[None], self.criterion.rows(self.own(theta), x, False))[0]

    def own(self, thetas: Array) -> Array:
        """The model's part of thetas."""
        return thetas[..., :-1] if self.contaminated else thetas

    def loss(self, thetas: Array, terms: Array) -> tuple[Array, Array]:
        """Values and gradients, from a criterion's terms."""
        both = _combine(thetas, terms, self.contaminated)
        return np.where(np.isnan(both[:, 0]), np.inf, both[:, 0]), np.nan_to_num(both[:, 1:])

    def curvature(self, theta: Array, steps: Array) -> Curvature:
        """One pass. Without a closed form, H is the gradient's difference along ``steps``' rows."""
        stencil = np.vstack([theta + steps, theta - steps])
        look = functools.partial(_curvature, self.criterion, self.contaminated, theta, stencil)
        terms, moments, hessians, differenced = (
            total / self.n for total in self.rows.reduce(look, "curvature", _add_each)
        )
        value, gradient = (a[0] for a in self.loss(theta[None], terms[:, None]))
        if hessians.size:
            hessian = _hessian(theta, terms, hessians, self.contaminated)
        else:
            up, down = np.split(self.loss(stencil, differenced)[1], 2)
            hessian = np.linalg.solve(steps, (up - down) / 2)
        scatter = moments - np.outer(gradient, gradient)
        return Curvature(theta, value, gradient, (hessian + hessian.T) / 2, scatter, terms[:, 0])


def _sums(criterion: Criterion, thetas: Array, gradient: bool, block: Block) -> Array:
    return criterion.sums(thetas, block.x, block.weights, gradient)


def _combine(thetas: Array, terms: Array, contaminated: bool) -> Array:
    a, b = terms
    if not contaminated:
        return a - 2 * b
    w = 1 - thetas[:, -1:]
    return np.hstack([w * w * a - 2 * w * b, 2 * (b[:, :1] - w * a[:, :1])])


def _hessian(theta: Array, terms: Array, hessians: Array, contaminated: bool) -> Array:
    if not contaminated:
        return hessians[0] - 2 * hessians[1]
    w, (a, b) = 1 - theta[-1], terms
    mixed = 2 * (b[1:] - w * a[1:])
    return np.block(
        [[w * w * hessians[0] - 2 * w * hessians[1], mixed[:, None]], [mixed, 2 * a[0]]]
    )


def _curvature(
    criterion: Criterion, contaminated: bool, theta: Array, stencil: Array, block: Block
) -> list[Array]:
    """Sums of the terms, of the gradients' outer products, and of what gives the Hessian."""
    p = len(theta) - contaminated
    weights = np.ones(len(block.x)) if block.weights is None else block.weights
    terms, moments = np.zeros((2, 1 + p)), np.zeros((len(theta),) * 2)
    hessians = []
    for cut in cuts(len(block.x), 4 * (1 + p)):
        x, w = block.x[cut], weights[cut]
        if closed := criterion.hessians(theta[:p], x, w):
            hessians.append(closed[1])
        each = closed[0] if closed else criterion.rows(theta[:p], x, True)
        terms += w @ each
        gradients = _combine(theta[None], each, contaminated)[:, 1:]
        moments += (gradients.T * w) @ gradients
    nothing = np.empty(0)
    if hessians:
        return [terms, moments, np.sum(hessians, axis=0), nothing]
    if not len(block.x):
        return [terms, moments, nothing, nothing]
    return [terms, moments, nothing, _sums(criterion, stencil[:, :p], True, block)]


def _add_each(group: list[list[Array]]) -> list[Array]:
    """Add lists of arrays, in which an empty array counts as 0."""
    return [
        np.sum([a for a in each if a.size] or each, axis=0) for each in zip(*group, strict=True)
    ]
