"""Newton steps on all the rows, a pass each, and the sandwich covariance where they end."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmd_scale.types import Array, Curvature, Loss

# Curvature under this share of the loss cannot be told from the error of its differences.
_FLAT = 1e-6
_ROUNDING = 1e-13
_WIDTH = 1e-3  # of differences in a smooth loss, which balances truncation against rounding
_MOST_STEPS = 25  # from a subsample's minimum two or three suffice
_STEPS_ON_A_FLAT = 5
# A step this short, in standard errors, is taken unseen: what is left is of its square's order.
_LAST_STEP = 0.02
_NEGLIGIBLE = 0.1  # standard errors, which change an interval's coverage by 0.1%


@dataclass(frozen=True)
class QuadraticApproximation:
    """The loss near one point, along the ``movable`` coordinates."""

    at: Curvature
    movable: Array
    n: int

    @cached_property
    def _spectrum(self) -> tuple[Array, Array, Array]:
        values, vectors = np.linalg.eigh(self.at.hessian[np.ix_(self.movable, self.movable)])
        basis = np.zeros((len(self.movable), len(values)))
        basis[self.movable] = vectors
        # A rare event's rate barely moves the loss, but it moves the rows' scores as little.
        noise = np.sqrt(np.abs(np.vecdot(basis.T @ self.at.score_covariance, basis.T)) / self.n)
        determined = (values > noise) & (values > _ROUNDING * self._size)
        return values, basis, (np.abs(values) > _FLAT * self._size) | determined

    @property
    def _size(self) -> float:
        return max(abs(self.at.value), float(self.at.terms[0]), 1e-300)

    @cached_property
    def inverse(self) -> Array:
        """H's inverse, taking downward curvature as upward and leaving flat directions out."""
        values, basis, curved = self._spectrum
        return (basis[:, curved] / np.abs(values[curved])) @ basis[:, curved].T

    @cached_property
    def undetermined(self) -> Array:
        """The coordinates that take part in a direction where the loss does not curve up."""
        values, basis, curved = self._spectrum
        shares = basis[:, ~curved | (values < 0)] ** 2
        return (shares > 0.05 * shares.max(axis=0, initial=0)).any(axis=1)

    @property
    def step(self) -> Array:
        """Newton's; and a fixed one down any flat direction that clearly slopes, as at a bend."""
        _, basis, curved = self._spectrum
        flat = basis[:, ~curved]
        slopes = self.at.gradient @ flat
        noise = np.abs(np.vecdot(flat.T @ self.at.score_covariance, flat.T)) / self.n
        clear = (slopes**2 > 25 * noise) & (np.abs(slopes) > 1e-3 * _FLAT * self._size)
        return -self.inverse @ self.at.gradient - flat @ (0.5 * np.sign(slopes) * clear)

    @cached_property
    def covariance(self) -> Array:
        """H^-1 J H^-1 / n."""
        return self.inverse @ self.at.score_covariance @ self.inverse / self.n

    def in_errors(self, moves: Array) -> float:
        """The largest coordinate of some moves, in standard errors."""
        return float((np.abs(moves) / np.sqrt(np.abs(np.diag(self.covariance)) + 1e-20)).max())

    @property
    def stiffness(self) -> float:
        """The largest curvature, in units of the loss."""
        return float(np.abs(self._spectrum[0]).max(initial=0) / self._size)

    def stencil(self, width: float) -> Array:
        """Steps along H's axes, each changing the loss about equally."""
        values, basis, _ = self._spectrum
        lengths = width / np.sqrt(np.maximum(np.abs(values) / self._size, 0.1))
        return np.vstack([(basis * lengths).T, width * np.eye(len(basis))[~self.movable]])


def measure(
    loss: Loss, theta: Array, movable: Array, guide: QuadraticApproximation | None = None
) -> QuadraticApproximation:
    """One pass; without a guide to the steps, a second where the first were too long."""
    width = loss.roughness or _WIDTH
    steps = guide.stencil(width) if guide else width * np.eye(len(theta))
    local = QuadraticApproximation(loss.curvature(theta, steps), movable, loss.n)
    # Steps are too long if they change the loss by this share of itself.
    if guide is None and local.stiffness * width**2 > (0.1 if loss.roughness else 1e-4):
        return measure(loss, theta, movable, local)
    return local


def polish(
    loss: Loss,
    theta: Array,
    movable: Array,
    guide: QuadraticApproximation | None = None,
    known: QuadraticApproximation | None = None,
) -> tuple[Array, QuadraticApproximation, bool]:
    """The minimiser near theta, the loss around it, and whether the steps came to an end.

    ``known`` is the loss around theta, if that has been measured.
    """
    local, length = known or measure(loss, theta, movable, guide), 1.0
    for taken in range(_MOST_STEPS):
        if taken > _STEPS_ON_A_FLAT and local.undetermined.any():
            break
        step, here = local.step, local.at.theta
        size = np.abs(step).max()
        if loss.roughness and (local.in_errors(step) < _NEGLIGIBLE or length < 0.01):
            return here, local, True  # no smooth step can be trusted among the kinks
        if local.in_errors(step) < _LAST_STEP and size < 0.01:
            return here + step, local, True
        if length < 1e-3:
            return here, local, local.in_errors(step) < _NEGLIGIBLE
        trial = measure(loss, here + length * step / max(size, 1.0), movable, local)
        if trial.at.value <= local.at.value + 1e-14 * abs(local.at.value):
            local, length = trial, 1.0
        else:
            length /= 4
    return local.at.theta, local, False
