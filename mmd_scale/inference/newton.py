"""Newton steps on all the rows, a pass each, and the sandwich covariance where they end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.arrays import TINY, diagonal, put_each, take_each, times_vector
from mmd_scale.types import Array, Curvature, Loss

# Curvature under this share of the loss cannot be told from the error of its differences.
_FLAT = 1e-6
_ROUNDING = 1e-13  # of the loss: some hundreds of times the precision of a float
_WIDTH = 1e-3  # of differences in a smooth loss, which balances truncation against rounding
_MOST_STEPS = 25  # from a subsample's minimum two or three suffice
_STEPS_ON_A_FLAT = 5  # of a fixed length, after which a flat direction has no end in sight
# A step of under this many standard errors is taken without another pass, and is the last. What is
# left is about its square.
_LAST_STEP = 0.02
_NEGLIGIBLE = 0.1  # standard errors, which change an interval's coverage by 0.1%
_LONGEST_LAST_STEP = 0.01  # in theta, since errors can be large where the loss is nearly flat
# A coordinate takes part in a direction from this share of the largest one's squared loading.
_TAKING_PART = 0.05
_CLEAR_SLOPE = 5.0  # standard errors of the slope along a flat direction, which chance never gives
_STEP_ON_A_FLAT = 0.5  # in theta: half of the longest step
# For the width of differences, a curvature counts as at least this share of the loss. None is then
# taken over much more than three times the usual width.
_LEAST_STIFFNESS = 0.1
_WIDEST_SMOOTH = 1e-4  # differences are too wide if they change a smooth loss by this share of it
_WIDEST_ROUGH = 0.1  # the same for a loss with kinks, which differences must be wide enough to span
_SHORTEST_SMOOTH = 1e-3  # steps have stalled once they are cut to this share of Newton's
_SHORTEST_ROUGH = 0.01  # the same among kinks, where a still shorter step shows only those


class Axes(NamedTuple):
    """A Hessian's eigenvalues along the movable coordinates, and its eigenvectors as columns."""

    values: Array
    vectors: Array

    @classmethod
    def of(cls, hessian: Array, movable: Array) -> Axes:
        values, within_movable = np.linalg.eigh(hessian[..., movable, :][..., movable])
        vectors = np.zeros((*values.shape[:-1], len(movable), values.shape[-1]))
        vectors[..., movable, :] = within_movable
        return cls(values, vectors)


@dataclass(frozen=True)
class QuadraticApproximation:
    """The loss of n rows near one theta, along the ``movable`` coordinates.

    H is the loss's Hessian, whose ``axes`` are kept, and J is the covariance of a row's gradient.
    ``at`` may have a first axis of groups, and then so has everything that follows from it.
    """

    at: Curvature
    movable: Array
    n: int
    axes: Axes
    #: Whether H is a sum of exact terms, in which only rounding is flat.
    exact: bool

    @classmethod
    def of(cls, at: Curvature, movable: Array, n: int, exact: bool = False) -> Self:
        return cls(at, movable, n, Axes.of(at.hessian, movable), exact)

    def take(self, which: Any) -> Self:
        """Return the approximation of some groups."""
        return replace(self, at=take_each(self.at, which), axes=take_each(self.axes, which))

    def put(self, which: Array, other: Self) -> Self:
        """Return the approximation in which some groups have those of the ``other``."""
        at, axes = put_each(self.at, which, other.at), put_each(self.axes, which, other.axes)
        return replace(self, at=at, axes=axes)

    def with_score_covariance(self, matrix: Array, n: int | None = None) -> Self:
        """Return the same loss with another J, or as that of another number of rows."""
        return replace(self, at=self.at._replace(score_covariance=matrix), n=n or self.n)

    @cached_property
    def _slope_variances(self) -> Array:
        """The sampling variance of the loss's slope along each eigenvector."""
        directions = self.axes.vectors.mT
        return np.abs(np.vecdot(directions @ self.at.score_covariance, directions)) / self.n

    @cached_property
    def _curved(self) -> Array:
        """A mask of the eigenvectors along which the loss is not flat."""
        values = self.axes.values
        clear = np.abs(values) > (_ROUNDING if self.exact else _FLAT) * self._loss_size
        if clear.all():
            return clear
        # A slight curvature counts too if it exceeds the slope's standard error. That is so for a
        # rare event's rate, which barely moves the loss but has as little noise.
        determined = (values > np.sqrt(self._slope_variances)) & (
            values > _ROUNDING * self._loss_size
        )
        return clear | determined

    @cached_property
    def _loss_size(self) -> Array:
        """The size of the loss, shaped to multiply the eigenvalues."""
        size = np.maximum(np.abs(self.at.value), self.at.terms[..., 0])
        return np.maximum(size, TINY)[..., None]

    @cached_property
    def inverse(self) -> Array:
        """H's inverse, taking downward curvature as upward and leaving flat directions out."""
        values, basis = self.axes
        return (basis / np.where(self._curved, np.abs(values), np.inf)[..., None, :]) @ basis.mT

    @cached_property
    def undetermined(self) -> Array:
        """A mask of the coordinates that load on a direction where the loss does not curve up."""
        values, basis = self.axes
        squared_loadings = basis**2 * (~self._curved | (values < 0))[..., None, :]
        largest = squared_loadings.max(axis=-2, keepdims=True, initial=0)
        return (squared_loadings > _TAKING_PART * largest).any(axis=-1)

    @property
    def determined(self) -> Any:
        """Whether the loss curves up in every direction."""
        return ~self.undetermined.any(axis=-1)

    @cached_property
    def step(self) -> Array:
        """Newton's step, and a fixed one down any flat direction that clearly slopes."""
        newton = -times_vector(self.inverse, self.at.gradient)
        if self._curved.all():
            return newton
        slopes = times_vector(self.axes.vectors.mT, self.at.gradient)
        beyond_chance = slopes**2 > _CLEAR_SLOPE**2 * self._slope_variances
        beyond_rounding = np.abs(slopes) > _WIDTH * _FLAT * self._loss_size
        sloping = ~self._curved & beyond_chance & beyond_rounding
        return newton - times_vector(self.axes.vectors, _STEP_ON_A_FLAT * np.sign(slopes) * sloping)

    @cached_property
    def covariance(self) -> Array:
        """The sandwich, H^-1 J H^-1 / n."""
        return self.inverse @ self.at.score_covariance @ self.inverse / self.n

    def in_errors(self, moves: Array) -> Array:
        """Return the largest coordinate of a move in theta, in standard errors."""
        return (np.abs(moves) / np.sqrt(np.abs(diagonal(self.covariance)) + 1e-20)).max(axis=-1)

    @property
    def stiffness(self) -> Array:
        """The largest curvature, in units of the loss."""
        return (np.abs(self.axes.values) / self._loss_size).max(axis=-1, initial=0)

    def stencil(self, width: float) -> Array:
        """Return steps along H's axes, as rows, each of which changes the loss about equally."""
        values, basis = self.axes
        lengths = width / np.sqrt(np.maximum(np.abs(values) / self._loss_size, _LEAST_STIFFNESS))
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
    local = QuadraticApproximation.of(at, movable, loss.n)
    too_long = local.stiffness * width**2 > (_WIDEST_ROUGH if loss.roughness else _WIDEST_SMOOTH)
    if guide or not too_long.any():
        return local
    again = measure(loss.take(too_long), theta[too_long], movable, local.take(too_long))
    return local.put(too_long, again)


def polish(
    loss: Loss,
    theta: Array,
    movable: Array,
    guide: QuadraticApproximation | None = None,
    known: QuadraticApproximation | None = None,
) -> tuple[Array, QuadraticApproximation, Any]:
    """Return the minimiser near theta, the loss around it, and whether the steps came to an end.

    ``known`` is the loss around theta, if that has been measured, and ``guide`` is as in
    ``measure``. Each group steps on its own. A very short last step is taken without a pass, so the
    loss that is returned may have been measured just before it.
    """
    if theta.ndim == 1:
        guide, known = (each and each.take(None) for each in (guide, known))
        thetas, local, converged = polish(loss, theta[None], movable, guide, known)
        return thetas[0], local.take(0), bool(converged[0])
    local = known or measure(loss, theta, movable, guide)
    shares = np.ones(len(theta))  # of Newton's step, which each group tries next
    converged, takes_last_step = np.zeros((2, len(theta)), bool)
    active = np.ones(len(theta), bool)
    for step_count in range(_MOST_STEPS):
        active &= local.determined | (step_count <= _STEPS_ON_A_FLAT)
        ending = _Ending.of(local, shares, rough=bool(loss.roughness))
        converged |= active & ending.converged
        takes_last_step |= active & ending.takes_last_step
        active &= ~ending.stops
        stepping = np.flatnonzero(active)
        if not len(stepping):
            break
        longest = np.abs(local.step).max(axis=1)
        trial = local.at.theta + local.step * (shares / np.maximum(longest, 1.0))[:, None]
        at_trial = measure(loss.take(stepping), trial[stepping], movable, local.take(stepping))
        before = local.at.value[stepping]
        better = at_trial.at.value <= before + 1e-14 * np.abs(before)
        shares[stepping] = np.where(better, 1.0, shares[stepping] / 4)
        if better.sum() == len(theta):
            local = at_trial
        elif better.any():
            local = local.put(stepping[better], at_trial.take(better))
    return local.at.theta + local.step * takes_last_step[:, None], local, converged


class _Ending(NamedTuple):
    """For each group: whether it stops, whether at a minimum, and whether after a last step."""

    stops: Array
    converged: Array
    takes_last_step: Array

    @classmethod
    def of(cls, local: QuadraticApproximation, shares: Array, rough: bool) -> _Ending:
        """Return the ending where steps have been cut to some ``shares`` of Newton's."""
        in_errors = local.in_errors(local.step)
        negligible = in_errors < _NEGLIGIBLE
        if rough:  # no smooth step can be trusted among kinks
            stops = negligible | (shares < _SHORTEST_ROUGH)
            return cls(stops, stops, np.zeros(len(stops), bool))
        is_last = (in_errors < _LAST_STEP) & (np.abs(local.step).max(axis=1) < _LONGEST_LAST_STEP)
        stalled = shares < _SHORTEST_SMOOTH
        return cls(is_last | stalled, is_last | (stalled & negligible), is_last)
