"""Newton steps on all the rows, a pass each, and the sandwich covariance where they end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.arrays import diagonal, put_each, take_each, times_vector
from mmd_scale.types import Array, Curvature, Loss

# Curvature under this share of the loss cannot be told from the error of its differences.
_FLAT = 1e-6
_ROUNDING = 1e-13  # of the loss: some hundreds of times the precision of a float
_WIDTH = 1e-3  # of differences in a smooth loss, which balances truncation against rounding
_MOST_STEPS = 25  # from a subsample's minimum two or three suffice
_STEPS_ON_A_FLAT = 5  # of a fixed length, after which a flat direction has no end in sight
# A step this short, in standard errors, is taken unseen: what is left is of its square's order.
_LAST_STEP = 0.02
_NEGLIGIBLE = 0.1  # standard errors, which change an interval's coverage by 0.1%


@dataclass(frozen=True)
class QuadraticApproximation:
    """The loss of n rows near one theta, along the ``movable`` coordinates.

    ``at`` may have a first axis of groups, and then so has everything that follows from it.
    """

    at: Curvature
    movable: Array
    n: int
    #: Whether H is a sum of exact terms, in which only rounding is flat.
    exact: bool = False

    def take(self, which: Any) -> QuadraticApproximation:
        """Return the approximation of some groups, without working out their matrices again."""
        other = replace(self, at=take_each(self.at, which))
        vars(other)["_eigen"] = tuple(each[which] for each in self._eigen)
        for name in vars(self).keys() & {"_curved", "inverse", "covariance"}:
            vars(other)[name] = vars(self)[name][which]
        return other

    def with_score_covariance(self, matrix: Array, n: int | None = None) -> QuadraticApproximation:
        """Return the same loss with another J, or as that of another number of rows."""
        other = replace(self, at=self.at._replace(score_covariance=matrix), n=n or self.n)
        vars(other)["_eigen"] = self._eigen
        return other

    @cached_property
    def _eigen(self) -> tuple[Array, Array]:
        """H's eigenvalues along the movable coordinates, and its eigenvectors as columns."""
        block = self.at.hessian[..., self.movable, :][..., self.movable]
        values, vectors = np.linalg.eigh(block)
        basis = np.zeros((*values.shape[:-1], len(self.movable), values.shape[-1]))
        basis[..., self.movable, :] = vectors
        return values, basis

    @cached_property
    def _slope_variances(self) -> Array:
        """The sampling variance of the loss's slope along each eigenvector."""
        axes = self._eigen[1].mT
        return np.abs(np.vecdot(axes @ self.at.score_covariance, axes)) / self.n

    @cached_property
    def _curved(self) -> Array:
        """Along which eigenvectors the loss is not flat."""
        values = self._eigen[0]
        clear = np.abs(values) > (_ROUNDING if self.exact else _FLAT) * self._size
        if clear.all():
            return clear
        # A rare event's rate barely moves the loss, but it moves the rows' scores as little.
        determined = (values > np.sqrt(self._slope_variances)) & (values > _ROUNDING * self._size)
        return clear | determined

    @cached_property
    def _size(self) -> Array:
        """The size of the loss, shaped to multiply the eigenvalues."""
        size = np.maximum(np.abs(self.at.value), self.at.terms[..., 0])
        return np.maximum(size, 1e-300)[..., None]

    @cached_property
    def inverse(self) -> Array:
        """H's inverse, taking downward curvature as upward and leaving flat directions out."""
        values, basis = self._eigen
        return (basis / np.where(self._curved, np.abs(values), np.inf)[..., None, :]) @ basis.mT

    @cached_property
    def undetermined(self) -> Array:
        """The coordinates that take part in a direction where the loss does not curve up."""
        values, basis = self._eigen
        shares = basis**2 * (~self._curved | (values < 0))[..., None, :]
        return (shares > 0.05 * shares.max(axis=-2, keepdims=True, initial=0)).any(axis=-1)

    @property
    def determined(self) -> Any:
        """Whether the loss curves up in every direction."""
        return ~self.undetermined.any(axis=-1)

    @cached_property
    def step(self) -> Array:
        """Newton's step, and a fixed one down any flat direction that clearly slopes."""
        basis = self._eigen[1]
        slopes = times_vector(basis.mT, self.at.gradient)
        clear = ~self._curved & (self._curved.all() or slopes**2 > 25 * self._slope_variances)
        clear &= np.abs(slopes) > 1e-3 * _FLAT * self._size
        down = times_vector(basis, 0.5 * np.sign(slopes) * clear)
        return -times_vector(self.inverse, self.at.gradient) - down

    @cached_property
    def covariance(self) -> Array:
        """The sandwich, H^-1 J H^-1 / n."""
        return self.inverse @ self.at.score_covariance @ self.inverse / self.n

    def in_errors(self, moves: Array) -> Any:
        """Return the largest coordinate of a move in theta, in standard errors."""
        return (np.abs(moves) / np.sqrt(np.abs(diagonal(self.covariance)) + 1e-20)).max(axis=-1)

    @property
    def stiffness(self) -> Array:
        """The largest curvature, in units of the loss."""
        return (np.abs(self._eigen[0]) / self._size).max(axis=-1, initial=0)

    def stencil(self, width: float) -> Array:
        """Return steps along H's axes, as rows, each of which changes the loss about equally."""
        values, basis = self._eigen
        lengths = width / np.sqrt(np.maximum(np.abs(values) / self._size, 0.1))
        held = width * np.eye(len(self.movable))[~self.movable]
        held = np.broadcast_to(held, (*values.shape[:-1], *held.shape))
        return np.concatenate([(basis * lengths[..., None, :]).mT, held], axis=-2)


def measure(
    loss: Loss, theta: Array, movable: Array, guide: QuadraticApproximation | None = None
) -> QuadraticApproximation:
    """Return the loss around a theta, or around one for each group.

    That takes one pass. Without a ``guide`` to the steps of its differences, it takes a second
    where the first were too long.
    """
    if theta.ndim == 1:
        return measure(loss, theta[None], movable, guide and guide.take(None)).take(0)
    width = loss.roughness or _WIDTH
    p = theta.shape[1]
    steps = (
        guide.stencil(width) if guide else np.broadcast_to(width * np.eye(p), (len(theta), p, p))
    )
    if loss.stacked:
        at = loss.curvature(theta, steps)
    else:
        at = take_each(loss.curvature(theta[0], steps[0]), None)
    local = QuadraticApproximation(at, movable, loss.n)
    # Steps are too long if they change the loss by this share of itself.
    too_long = local.stiffness * width**2 > (0.1 if loss.roughness else 1e-4)
    if guide or not too_long.any():
        return local
    again = measure(loss.take(too_long), theta[too_long], movable, local.take(too_long))
    return replace(local, at=put_each(at, too_long, again.at))


def polish(
    loss: Loss,
    theta: Array,
    movable: Array,
    guide: QuadraticApproximation | None = None,
    known: QuadraticApproximation | None = None,
) -> tuple[Array, QuadraticApproximation, Any]:
    """Return the minimiser near theta, the loss around it, and whether the steps came to an end.

    ``known`` is the loss around theta, if that has been measured. Each group steps on its own.
    """
    if theta.ndim == 1:
        guide, known = (each and each.take(None) for each in (guide, known))
        thetas, local, converged = polish(loss, theta[None], movable, guide, known)
        return thetas[0], local.take(0), bool(converged[0])
    local = known or measure(loss, theta, movable, guide)
    length = np.ones(len(theta))  # the share of Newton's step that each group tries next
    converged, stepped = np.zeros((2, len(theta)), bool)
    active = np.ones(len(theta), bool)
    for step_count in range(_MOST_STEPS):
        active &= local.determined | (step_count <= _STEPS_ON_A_FLAT)
        step_size = np.abs(local.step).max(axis=1)
        step_in_errors = local.in_errors(local.step)
        # No smooth step can be trusted among kinks.
        rough = active & bool(loss.roughness) & ((step_in_errors < _NEGLIGIBLE) | (length < 0.01))
        last = active & ~rough & (step_in_errors < _LAST_STEP) & (step_size < 0.01)
        stalled = active & (length < 1e-3)
        converged |= rough | last | (stalled & (step_in_errors < _NEGLIGIBLE))
        stepped |= last
        active = active & ~(rough | last | stalled)
        some = np.flatnonzero(active)
        if not len(some):
            break
        trial = local.at.theta + local.step * (length / np.maximum(step_size, 1.0))[:, None]
        at_trial = measure(loss.take(some), trial[some], movable, local.take(some))
        before = local.at.value[some]
        better = at_trial.at.value <= before + 1e-14 * np.abs(before)
        length[some] = np.where(better, 1.0, length[some] / 4)
        if better.sum() == len(theta):
            local = at_trial
        elif better.any():
            local = replace(local, at=put_each(local.at, some[better], at_trial.take(better).at))
    return local.at.theta + local.step * stepped[:, None], local, converged
