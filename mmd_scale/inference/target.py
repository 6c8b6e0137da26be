"""The posterior as a density on all of R^p, and its normal approximation at a mode."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, log_expit

from mmd_scale import differences
from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.descent import descend
from mmd_scale.types import Array, Chains, PriorDensity, SampledLoss

_INSIDE = 0.3  # of the softness, by which a start lies inside the prior's bounds
# A curvature is found by differences over this many standard deviations, which span any kink.
_BROAD_STEP = 0.1
_LEAST_CURVATURE = 0.02  # so that no direction is wider than 7 of the quadratic's deviations


@dataclass(frozen=True)
class Target:
    """The posterior as a density of the unbounded coordinates z, in which samplers move.

    Theta is z, clipped smoothly to the prior's bounds over a width of ``softness``. ``centre`` is
    the theta about which the calibration's linear correction acts.
    """

    loss: SampledLoss
    prior: PriorDensity
    calibration: Calibration
    centre: Array
    softness: Array

    @classmethod
    def around(
        cls,
        loss: SampledLoss,
        prior: PriorDensity,
        calibration: Calibration,
        mode: Array,
        hessian: Array,
    ) -> Target:
        """Return a target whose bounds are about as soft as the posterior is wide at a mode.

        That keeps it nearest to normal.
        """
        target = cls(loss, prior, calibration, mode, prior.spread)
        return replace(target, softness=np.sqrt(np.diag(target.covariance_for(hessian))))

    @cached_property
    def _bounded(self) -> bool:
        return bool(np.isfinite([self.prior.lower, self.prior.upper]).any())

    def theta(self, z: Array) -> tuple[Array, Array]:
        """Return the thetas at z, and the log of each coordinate's slope up to a constant."""
        if not self._bounded:
            return z, np.zeros(z.shape)
        low, high, soft = self.prior.lower, self.prior.upper, self.softness
        from_low, from_high = (z - low) / soft, (high - z) / soft
        pushed = np.log1p(np.exp(-np.abs(from_low))) - np.log1p(np.exp(-np.abs(from_high)))
        theta = np.clip(np.clip(z, low, high) + soft * pushed, low, high)
        return theta, log_expit(from_low) + log_expit(from_high)

    def in_theta(self, chains: Chains) -> Chains:
        """Return the chains with their draws mapped from z to theta."""
        z = chains.draws
        return chains._replace(draws=self.theta(z.reshape(-1, z.shape[2]))[0].reshape(z.shape))

    def z(self, thetas: Array, margin: float = 1e-12) -> Array:
        """Return the z of thetas, taken at least ``margin`` softnesses inside the bounds."""
        low, high, soft = self.prior.lower, self.prior.upper, self.softness
        thetas = np.clip(thetas, low, high)
        from_low, from_high = (
            np.maximum(gap / soft, margin) for gap in (thetas - low, high - thetas)
        )
        return thetas + soft * np.log(np.expm1(-from_low) / np.expm1(-from_high))

    def log_prior(self, z: Array) -> Array:
        """Return the prior's log density in z, up to a constant."""
        theta, log_stretch = self.theta(z)
        return self.prior.log_density(theta) + log_stretch.sum(axis=1)

    def corrected(self, theta: Array) -> Array:
        """Return thetas after the calibration's linear correction about the centre, if any."""
        correction = self.calibration.correction
        return theta if correction is None else self.centre + (theta - self.centre) @ correction.T

    def log_density(self, z: Array) -> Array:
        """Return the log posterior at each row of z, up to a constant, in one pass."""
        density = self.log_prior(z)
        possible = np.isfinite(density)
        if possible.any():
            theta = self.corrected(self.theta(z[possible])[0])
            with np.errstate(over="ignore"):  # a likelihood's loss has no bound
                density[possible] -= self.calibration.alpha * self.loss.value(theta)
        return density

    def gradient(self, z: Array) -> tuple[Array, Array]:
        """Return ``log_density`` and its gradient in z, in one pass."""
        density = self.log_prior(z)
        slope = np.zeros(z.shape)
        possible = np.isfinite(density)
        if possible.any():
            with np.errstate(over="ignore", invalid="ignore"):
                losses, slope[possible] = self.loss_and_slope(z[possible])
                density[possible] -= self.calibration.alpha * losses
        return density, slope

    def loss_and_slope(self, z: Array) -> tuple[Array, Array]:
        """Return the loss, and the gradient of ``log_density``, without calling ``log_prior``."""
        alpha, correction = self.calibration
        theta, log_stretch = self.theta(z)
        losses, gradients = self.loss.gradient(self.corrected(theta))
        if correction is not None:
            gradients = gradients @ correction
        in_theta = self.prior.gradient(theta, 1e-4 * self.softness) - alpha * gradients
        if not self._bounded:
            return losses, in_theta
        low, high, soft = self.prior.lower, self.prior.upper, self.softness
        stretch = np.exp(log_stretch) * -np.expm1((low - high) / soft)
        log_stretch_slope = (expit((low - z) / soft) - expit((z - high) / soft)) / soft
        return losses, in_theta * stretch + log_stretch_slope

    def covariance_for(self, hessian: Array) -> Array:
        """Return roughly the posterior's covariance in theta, where the loss has a Hessian."""
        return self._precision_and_covariance(hessian)[1]

    def _precision_and_covariance(self, hessian: Array) -> tuple[Array, Array]:
        """Return the loss's part of the precision, and the covariance once the prior's is added."""
        alpha, correction = self.calibration
        precision = alpha * (hessian if correction is None else correction.T @ hessian @ correction)
        values, axes = np.linalg.eigh(precision)
        precision = (axes * np.maximum(values, 0)) @ axes.T
        return precision, np.linalg.inv(precision + np.diag(self.prior.spread**-2.0))

    def normal_near(self, mode: Array, hessian: Array) -> tuple[Array, Array]:
        """Return the mean and covariance in z if the loss were quadratic around ``mode``.

        It takes no pass over the rows.
        """
        precision, covariance = self._precision_and_covariance(hessian)
        if self.prior.plain:
            return mode, covariance

        def cost(z: Array) -> Array:
            gap = self.theta(z)[0] - mode
            return 0.5 * ((gap @ precision) * gap).sum(axis=1) - self.log_prior(z)

        units = np.sqrt(np.diag(covariance))
        starts = self.z(np.array([mode, self.prior.middle]), _INSIDE)
        minima = descend(
            lambda z, _: _value_and_slope(cost, z, 1e-4 * units),
            starts,
            inverse=covariance,
            tolerance=1e-7,
            iterations=80,
        )
        best = minima.thetas[minima.values.argmin()]
        steps = _BROAD_STEP * units
        _, slopes = _value_and_slope(cost, differences.stencil(best, steps)[1:], steps)
        curvature = differences.slopes(slopes, steps) * np.outer(units, units)
        values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        inverse = (axes / np.maximum(values, _LEAST_CURVATURE)) @ axes.T
        return best, inverse * np.outer(units, units)


def _value_and_slope(
    function: Callable[[Array], Array], z: Array, steps: Array
) -> tuple[Array, Array]:
    """Return a cheap function's values at z, and its gradients by central differences."""
    around = differences.stencil(z, steps)
    values = function(around.reshape(-1, z.shape[1])).reshape(around.shape[:2])
    with np.errstate(invalid="ignore"):
        slopes = differences.slopes(values[1:], steps).T
    return values[0].copy(), np.where(np.isfinite(slopes), slopes, 0.0)
