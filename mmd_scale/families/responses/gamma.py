"""Gamma and exponential regression."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from mmd_scale.families.links import LOG
from mmd_scale.families.responses.base import Start
from mmd_scale.families.responses.quadrature import Density, IntegratedFamily, log_gamma_spread
from mmd_scale.types import Array


class Gamma(IntegratedFamily):
    name, link = "gamma", LOG
    scale_free = True
    extra: ClassVar[str | None] = "a"

    def variance(self, mean: Array, extra: Array) -> Array:
        return mean**2 / extra

    def spread(self, eta: Array, phi: Array) -> tuple[Array, Array]:
        return log_gamma_spread(np.exp(phi))

    def density(self, s: Array, eta: Array, phi: Array) -> Density:
        shape, ratio = np.exp(phi), np.exp(np.maximum(s, -200))
        log, slope = shape * (s + 1 - ratio), shape * ratio
        return Density(np.exp(eta) * ratio, log, (slope, log), (-slope, slope, log))

    def deviation(self, mean: Array, extra: Any) -> Array | None:
        return None if extra is None else np.sqrt(self.variance(mean, extra))

    def extra_start(self, start: Start) -> float:
        """The variance of log Y is about 1 / (a - 1/2), and for a small a, 1 / a^2."""
        return start.sigma**-2 + min(0.5, 1 / start.sigma)


class Exponential(Gamma):
    name, extra = "expon", None
