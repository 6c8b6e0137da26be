"""Beta regression, by the mean and the sum of the two shapes."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import expit

from mmd_scale.families.links import LOGIT
from mmd_scale.families.responses.base import Start
from mmd_scale.families.responses.quadrature import Density, IntegratedFamily, log_gamma_spread
from mmd_scale.types import Array


class Beta(IntegratedFamily):
    name, link, extra, top = "beta", LOGIT, "precision", 1.0

    def limits(self, bandwidth: float) -> tuple[float, float]:
        return -16, 16

    def variance(self, mean: Array, extra: Array) -> Array:
        return mean * (1 - mean) / (1 + extra)

    def spread(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        """The logit of a beta variable is a difference of two gamma variables' logarithms."""
        p, q = (log_gamma_spread(np.exp(phi) * expit(side)) for side in (eta, -eta))
        return np.hypot(p[0], q[1]), np.hypot(p[1], q[0])

    def density(self, s: Array, eta: Array, phi: Array) -> Density:
        x, size = s + eta, np.exp(phi)
        p, q, small = size * expit(eta), size * expit(-eta), np.exp(-np.minimum(np.abs(x), 200))
        log = p * np.minimum(x, 0) - q * np.maximum(x, 0) - size * np.log1p(small)
        y, slope = np.where(x > 0, 1, small) / (1 + small), p * q / size * s
        return Density(y, log, (slope, log), ((q - p) / size * slope, slope, log))

    def deviation(self, mean: Array, extra: Any) -> Array | None:
        return np.sqrt(self.variance(mean, extra))

    def extra_start(self, start: Start) -> float:
        """The variance of logit Y is about 1 / (precision m (1 - m))."""
        return 1 + 1 / (start.sigma**2 * max(start.typical * (1 - start.typical), 1e-9))
