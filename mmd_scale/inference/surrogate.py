"""A loss on many rows, from its quadratic at one point and the remainder on a few of them.

What is left of the few rows' error is cubic in the distance from that point, and so vanishes
across a narrow posterior or a short Newton step.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale import differences
from mmd_scale.inference.newton import QuadraticApproximation, measure, polish
from mmd_scale.types import Array, Curvature, Loss, SampledLoss

_REACH = 0.5  # in theta. Beyond it the quadratic says nothing, and the few rows stand alone.
_SHORT_STEP = 0.05  # another pass is made unless the minimiser is this near the last, in theta
# The remainder is the gap between the surrogate's minimiser and the end of Newton's step. It is
# trusted under this many standard errors, since its own error is a few per cent of it.
_SLIGHT_REMAINDER = 0.5
_LARGE_REMAINDER = 3.0  # from this many standard errors it is never trusted
_AGREED = 0.05  # in between, half of the pilot must give it to within this many standard errors
_MOST_PASSES = 4  # with a surrogate, after which plain Newton steps on all the rows take over


@dataclass(frozen=True)
class Surrogate:
    """The loss on a ``pilot`` of the rows, plus a quadratic that matches it to that on all n.

    The curvatures are at one theta. They are those of the loss ``on_pilot`` and ``on_all_rows``.
    """

    pilot: Loss
    on_pilot: Curvature
    on_all_rows: Curvature
    n: int

    cheap = True
    roughness = 0.0
    stacked = False

    def take(self, which: Any) -> Surrogate:
        return self

    @classmethod
    def around(cls, local: QuadraticApproximation, pilot: Loss) -> Surrogate:
        """Return the surrogate that agrees with ``local`` to second order at its theta."""
        return cls(
            pilot, measure(pilot, local.at.theta, local.movable, local).at, local.at, local.n
        )

    def _correction(self, thetas: Array) -> tuple[Array, Array]:
        """Return what to add to the few rows' loss at each theta, and to its gradient."""
        gap = thetas - self.on_all_rows.theta
        gradient_gap = self.on_all_rows.gradient - self.on_pilot.gradient
        gap = gap * (np.abs(gap).max(axis=1, keepdims=True) < _REACH)
        slope_change = gap @ (self.on_all_rows.hessian - self.on_pilot.hessian)
        offset = self.on_all_rows.value - self.on_pilot.value
        extra_values = offset + ((gradient_gap + slope_change / 2) * gap).sum(axis=1)
        return extra_values, gradient_gap + slope_change

    def value(self, thetas: Array) -> Array:
        return self.pilot.value(thetas) + self._correction(thetas)[0]

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        value, gradient = self.pilot.gradient(thetas)
        extra_value, extra_gradient = self._correction(thetas)
        return value + extra_value, gradient + extra_gradient

    def curvature(self, theta: Array, steps: Array) -> Curvature:
        """Return the curvature on the few rows, corrected by its gap from that on all rows."""
        at = self.pilot.curvature(theta, steps)
        (extra_value,), (extra_gradient,) = self._correction(theta[None])
        full, few = self.on_all_rows, self.on_pilot
        return Curvature(
            theta,
            at.value + extra_value,
            at.gradient + extra_gradient,
            at.hessian + full.hessian - few.hessian,
            at.score_covariance + full.score_covariance - few.score_covariance,
            at.terms + full.terms - few.terms,
        )


@dataclass(frozen=True)
class Quadratic:
    """A loss that is its own quadratic about one theta."""

    at: Curvature
    n: int

    cheap = True
    roughness = 0.0

    @classmethod
    def of(cls, loss: SampledLoss, theta: Array, steps: Array) -> Quadratic:
        """Return a loss's quadratic, by differences of its gradient in each coordinate."""
        values, gradients = loss.gradient(differences.stencil(theta, steps))
        hessian = differences.slopes(gradients[1:], steps)
        hessian = (hessian + hessian.T) / 2
        return cls(Curvature(theta, values[0], gradients[0], hessian, hessian, np.ones(2)), loss.n)

    def value(self, thetas: Array) -> Array:
        return self.gradient(thetas)[0]

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        """Return the quadratic's values and gradients at some thetas."""
        gaps = thetas - self.at.theta
        slope_changes = gaps @ self.at.hessian
        values = self.at.value + np.vecdot(gaps, self.at.gradient + slope_changes / 2)
        return values, self.at.gradient + slope_changes


@dataclass(frozen=True)
class Shifted:
    """A loss whose minimum is moved by a ``shift``."""

    loss: SampledLoss
    shift: Array

    cheap = True
    roughness = 0.0

    @property
    def n(self) -> int:
        return self.loss.n

    def value(self, thetas: Array) -> Array:
        return self.loss.value(thetas - self.shift)

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        return self.loss.gradient(thetas - self.shift)


def polish_in_few_passes(
    loss: Loss, pilot: Loss, half: Loss, theta: Array, movable: Array
) -> tuple[Array, QuadraticApproximation, bool]:
    """Return the minimiser, the loss around it, and whether the steps came to an end.

    They start from the minimiser on a large ``pilot`` of the rows. ``loss`` is on all the rows, and
    one pass over them is usual. ``half`` is the loss on half of the pilot's rows, and how far the
    two disagree measures the pilot's error.
    """
    theta, local, _ = polish(pilot, theta, movable)
    for _ in range(_MOST_PASSES):
        local = measure(loss, theta, movable, local)
        if local.undetermined.any() or np.abs(local.step).max() > _REACH / 2:
            break
        stepped = theta + local.step
        best, at_best, settled = polish(Surrogate.around(local, pilot), stepped, movable, local)
        if not settled:
            break
        if np.abs(best - theta).max() < _SHORT_STEP and _remainder_is_trusted(best, local, half):
            return best, at_best, True
        theta = best
    return polish(loss, theta, movable, local)


def _remainder_is_trusted(best: Array, local: QuadraticApproximation, half: Loss) -> bool:
    """Return whether the pilot tells well enough how far Newton's step is from the minimiser."""
    remainder = local.in_errors(best - local.at.theta - local.step)
    if remainder < _SLIGHT_REMAINDER:
        return True
    if remainder >= _LARGE_REMAINDER:
        return False
    slope = Surrogate.around(local, half).gradient(best[None])[1][0]
    return bool(local.in_errors(local.inverse @ slope) < _AGREED)
