"""Counts whose variance is mean + dispersion * mean^2."""

from __future__ import annotations

import numpy as np
from scipy.special import digamma, gammaln

from mmd_scale.families.responses.base import Start
from mmd_scale.families.responses.poisson import Poisson
from mmd_scale.families.responses.quadrature import Density, log_gamma_spread
from mmd_scale.types import Array

_MOST_ENUMERATED = 120


class NegativeBinomial(Poisson):
    name, extra, head, phi_limits = "nbinom", "dispersion", 24, (-10, 4)

    def count_moments(self, mean: Array) -> tuple[Array, Array] | None:
        return None

    def outcomes(self, mean: Array) -> tuple[Array, Array] | None:
        return None

    def variance(self, mean: Array, extra: Array) -> Array:
        return mean + extra * mean**2

    def limits(self, bandwidth: float) -> tuple[float, float]:
        return -26, 20

    def enumerated_sizes(self, eta: Array, phi: Array) -> Array:
        """From 0 to where a mass of 1e-9 is left, rounded up so that many rows share a size."""
        mean, tail = np.exp(eta), np.exp(eta + phi)
        top = mean + 6.5 * np.sqrt(mean * (1 + tail)) + 8 + 16 * tail
        return np.where(
            top < _MOST_ENUMERATED, np.ceil(1.3 ** np.ceil(np.log(top) / np.log(1.3))), 0
        )

    def enumerated(self, eta: Array, phi: Array, size: int) -> Density:
        """Each count's terms follow from the last one's."""
        y = np.arange(size, dtype=float)
        rising = np.exp(-phi) + y

        def before(steps: Array) -> Array:
            return np.cumsum(steps, axis=1) - steps

        log, inverse = before(np.log(rising / (y + 1))), 1 / rising
        return _counted(y + 0 * eta, eta, phi, log, before(inverse), -before(inverse**2))

    def spread(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        below, above = log_gamma_spread(1 / (np.exp(-eta) + np.exp(phi)))
        return np.minimum(below, 60), above

    def density(self, s: Array, eta: Array, phi: Array) -> Density:
        y = np.exp(np.minimum(eta + s, 30))
        rising = np.exp(-phi) + y
        u = 1 / (rising + 1.5)  # the trigamma function, by two steps up and its series there
        trigamma = 1 / rising**2 + 1 / (rising + 1) ** 2 + u * (1 + u**2 * (7 * u**2 - 20) / 240)
        log = gammaln(rising) - gammaln(y + 1) + s
        return _counted(y, eta, phi, log, digamma(rising), trigamma)

    def unit(self, start: Start) -> float:
        return min(max(start.sigma, super().unit(start)), 1.0)

    def extra_start(self, start: Start) -> float:
        return float(
            np.clip(start.sigma**2 - 1 / max(start.typical, 1.0), 0.1 * start.sigma**2, 3.0)
        )


def _counted(y: Array, eta: Array, phi: Array, log: Array, first: Array, second: Array) -> Density:
    """From the log of Gamma(y + r) / y!, with its derivatives in r = 1 / dispersion.

    The rest of the log density is y times the logarithm of q = mean / (mean + r).
    """
    r, u = np.exp(-phi), eta + phi
    rest, log_q = 1 / (1 + np.exp(u)), -np.logaddexp(0, -u)
    slope, bend = y * rest, -y * rest * (1 - rest)
    by_phi = r * first + r * r * second + bend
    return Density(y, log + y * log_q, (slope, slope - r * first), (bend, bend, by_phi))
