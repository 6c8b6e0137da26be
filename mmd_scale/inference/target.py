"""The posterior as a density on all of R^p, and its normal approximation at a mode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_expit

from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.descent import descend
from mmd_scale.types import Array, Chains, Loss, PriorDensity


@dataclass(frozen=True)
class Target:
    """Samplers move z. Theta is z, clipped smoothly to the prior's bounds over ``softness``."""

    loss: Loss
    prior: PriorDensity
    calibration: Calibration
    centre: Array
    softness: Array

    @classmethod
    def around(
        cls, loss: Loss, prior: PriorDensity, calibration: Calibration, mode: Array, hessian: Array
    ) -> Target:
        """With bounds about as soft as the posterior is wide, which keeps it nearest to normal."""
        target = cls(loss, prior, calibration, mode, prior.spread)
        return replace(target, softness=np.sqrt(np.diag(target._quadratic(hessian)[1])))

    def theta(self, z: Array) -> tuple[Array, Array]:
        """Thetas, and the logarithm of each coordinate's slope up to a constant."""
        if self.prior.plain:
            return z, np.zeros(z.shape)
        low, high, soft = self.prior.lower, self.prior.upper, self.softness
        above, below = (z - low) / soft, (high - z) / soft
        pushed = np.log1p(np.exp(-np.abs(above))) - np.log1p(np.exp(-np.abs(below)))
        theta = np.clip(np.clip(z, low, high) + soft * pushed, low, high)
        return theta, log_expit(above) + log_expit(below)

    def in_theta(self, chains: Chains) -> Chains:
        z = chains.draws
        return chains._replace(draws=self.theta(z.reshape(-1, z.shape[2]))[0].reshape(z.shape))

    def z(self, thetas: Array, margin: float = 1e-12) -> Array:
        """The inverse of ``theta``, from at least ``margin`` softnesses inside the bounds."""
        low, high, soft = self.prior.lower, self.prior.upper, self.softness
        thetas = np.clip(thetas, low, high)
        above, below = (np.maximum(gap / soft, margin) for gap in (thetas - low, high - thetas))
        return thetas + soft * np.log(np.expm1(-above) / np.expm1(-below))

    def log_prior(self, z: Array) -> Array:
        theta, slope = self.theta(z)
        return self.prior.log_density(theta) + slope.sum(axis=1)

    def corrected(self, theta: Array) -> Array:
        correction = self.calibration.correction
        return theta if correction is None else self.centre + (theta - self.centre) @ correction.T

    def log_density(self, z: Array) -> Array:
        """One pass."""
        density = self.log_prior(z)
        if (possible := np.isfinite(density)).any():
            theta = self.corrected(self.theta(z[possible])[0])
            density[possible] -= self.calibration.alpha * self.loss.value(theta)
        return density

    def gradient(self, z: Array) -> tuple[Array, Array]:
        """``log_density`` and its gradient, in one pass."""
        density, slope = _with_slope(self.log_prior, z, 1e-4 * self.softness)
        if (possible := np.isfinite(density)).any():
            alpha, correction = self.calibration
            theta, stretch = self.theta(z[possible])
            value, pull = self.loss.gradient(self.corrected(theta))
            density[possible] -= alpha * value
            pull = pull if correction is None else pull @ correction
            span = (self.prior.upper - self.prior.lower) / self.softness
            slope[possible] -= alpha * pull * np.exp(stretch) * -np.expm1(-span)
        return density, slope

    def _quadratic(self, hessian: Array) -> tuple[Array, Array]:
        """The loss's part of the precision, and the covariance once the prior's is added."""
        alpha, correction = self.calibration
        precision = alpha * (hessian if correction is None else correction.T @ hessian @ correction)
        values, axes = np.linalg.eigh(precision)
        precision = (axes * np.maximum(values, 0)) @ axes.T
        return precision, np.linalg.inv(precision + np.diag(self.prior.spread**-2.0))

    def normal_near(self, mode: Array, hessian: Array) -> tuple[Array, Array]:
        """The mean and covariance in z, were the loss quadratic around ``mode``. No pass."""
        precision, covariance = self._quadratic(hessian)
        if self.prior.plain:
            return mode, covariance

        def cost(z: Array) -> Array:
            gap = self.theta(z)[0] - mode
            return 0.5 * ((gap @ precision) * gap).sum(axis=1) - self.log_prior(z)

        units = np.sqrt(np.diag(covariance))
        starts = self.z(np.array([mode, self.prior.middle]), 0.3)
        found = descend(
            lambda z, _: _with_slope(cost, z, 1e-4 * units), starts, None, covariance, 1e-7, 80
        )
        best, steps = found.thetas[found.values.argmin()], np.diag(0.1 * units)
        slopes = _with_slope(cost, np.vstack([best + steps, best - steps]), 0.1 * units)[1]
        bend = (slopes[: len(best)] - slopes[len(best) :]) * units / 0.2
        values, axes = np.linalg.eigh((bend + bend.T) / 2)
        # In no direction is it wider than 7 of the quadratic's standard deviations.
        return best, (axes / np.maximum(values, 0.02)) @ axes.T * np.outer(units, units)


def _with_slope(function: Callable[[Array], Array], z: Array, steps: Array) -> tuple[Array, Array]:
    """A cheap function's values and central differences."""
    p = z.shape[1]
    moves = np.vstack([np.zeros(p), np.diag(steps), -np.diag(steps)])
    values = function((z[:, None] + moves).reshape(-1, p)).reshape(len(z), -1)
    with np.errstate(invalid="ignore"):
        slope = (values[:, 1 : p + 1] - values[:, p + 1 :]) / (2 * steps)
    return values[:, 0].copy(), np.where(np.isfinite(slope), slope, 0.0)
