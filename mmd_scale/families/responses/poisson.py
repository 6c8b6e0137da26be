"""Poisson regression."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import gammaln, xlogy

from mmd_scale.families.links import LOG
from mmd_scale.families.responses.base import Start
from mmd_scale.families.responses.quadrature import Density, IntegratedFamily, log_gamma_spread
from mmd_scale.types import Array

_ENUMERATED = 8.0  # the logarithm of the largest mean whose counts are summed one by one
_LOG_FACTORIALS = gammaln(np.arange(2 * math.ceil(math.exp(_ENUMERATED))) + 1)


def _window(mean: Array) -> tuple[Array, Array]:
    """Counts outside it have a mass under 1e-10."""
    return np.floor(np.maximum(mean - 6.5 * np.sqrt(mean), 0)), mean + 6.5 * np.sqrt(mean) + 10


class Poisson(IntegratedFamily):
    name, link, discrete = "poisson", LOG, True

    def count_moments(self, mean: Array) -> tuple[Array, Array] | None:
        return mean, np.sqrt(mean)

    def variance(self, mean: Array, extra: Array) -> Array:
        return mean

    def limits(self, bandwidth: float) -> tuple[float, float]:
        return -26, 26

    def enumerated_sizes(self, eta: Array, phi: Array) -> Array:
        """Rounded up to powers of 1.25, so that many rows share a size."""
        low, high = _window(np.exp(eta))
        sizes = np.ceil(1.25 ** np.ceil(np.log(high - low) / np.log(1.25)))
        return np.where(eta <= _ENUMERATED, sizes, 0)

    def enumerated(self, eta: Array, phi: Array, size: int) -> Density:
        counts = _window(np.exp(eta))[0].astype(int) + np.arange(size)
        y = counts.astype(float)
        return Density(y, y * eta - _LOG_FACTORIALS[counts], (y, 0 * y), (0, 0, 0))

    def spread(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        return log_gamma_spread(np.exp(eta))

    def density(self, s: Array, eta: Array, phi: Array) -> Density:
        """Stirling's series, in which nothing large cancels."""
        mean, ratio = np.exp(eta), np.exp(np.maximum(s, -200))
        y = mean * ratio
        log = -mean * (ratio * s - np.expm1(s)) + s / 2 - 1 / (12 * y)
        return Density(y, log, (y, 0 * y), (0, 0, 0))

    def outcomes(self, mean: Array) -> tuple[Array, Array] | None:
        if (top := np.quantile(mean, 0.9)) > 2:
            return None
        counts = np.arange(int(4 + 5 * top))
        return counts, np.exp(xlogy(counts, mean[:, None]) - mean[:, None] - gammaln(counts + 1))

    def most_trusted(self, residuals: Array) -> int:
        """Half of the rows may be equal, and least trimmed squares then fits only those."""
        return int(np.abs(residuals).mean(axis=0).argmin())

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> float:
        return max(super().bandwidth(rule, residuals, fixed), 1.0)

    def unit(self, start: Start) -> float:
        return max(start.typical, 1.0) ** -0.5
