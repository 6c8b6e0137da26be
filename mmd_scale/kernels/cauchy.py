"""The Cauchy kernel."""

from __future__ import annotations

import math

import numpy as np

from mmd_scale.kernels.kernel import Kernel
from mmd_scale.types import Array

# The kernel is the mean of exp(-s u^2) over rates s with an exponential distribution. These are the
# nodes and weights of the trapezoid rule in log s, whose step and ends give an error of 1e-8.
_STEP = 0.45
_RATES = np.exp(np.arange(-19, 3.3, _STEP))
_SHARES = _STEP * _RATES * np.exp(-_RATES)


class Cauchy(Kernel):
    """The Cauchy kernel, k(u) = 1 / (1 + u^2), at a distance of u bandwidths."""

    name = "cauchy"
    sixteenth_derivative = math.factorial(16)
    panel_ends = (1, 3, 9, 30, 150)
    loop = 2

    def __call__(self, squared: Array) -> Array:
        return 1 / (1 + squared)

    def as_gaussians(self) -> tuple[Array, Array]:
        """Return rates s and weights w with k(u) = sum of w exp(-s u^2), to within 1e-8."""
        return _RATES, _SHARES
