"""How the rows' noise falls with their weights, so that each row is judged by its own noise.

Sampling weights say nothing of the noise. Inverse variances do: a row of four times the weight has
half the noise. Users give both as ``weights``, and the residuals show which they are. That changes
which rows stand apart, and never how much a row that is kept counts.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import MAD_TO_DEVIATION, weighted_quantile
from mmd_scale.types import Array

# The powers that are tried. Inverse variances have 1/2, and inverse standard deviations have 1.
_POWERS = np.linspace(0, 1, 9)
# The density of an outlier's log size, which is that of a tenth of the rows over four decades.
_OUTLIER_DENSITY = 0.01
# The log likelihood that a power must gain over 0, as chance does in under 1% of samples.
_CLEAR_GAIN = 3.0


class NoiseByWeight(NamedTuple):
    """A row's noise over its law's is its weight over the ``unit_weight``, to the minus ``power``.

    A row of the unit weight has the rows' weighted mean variance, which is what a fit estimates.
    """

    power: float = 0.0
    unit_weight: float = 1.0

    @classmethod
    def of(cls, sizes: Array, weights: Array, counts: Array) -> NoiseByWeight:
        """Return the likeliest power, from the absolute normal scores of rows under a robust fit.

        Each row has one of the ``weights``, and stands for a number of rows in ``counts``.
        """
        informative = (sizes > 0) & np.isfinite(sizes) & (counts > 0)
        if not informative.any():
            return cls()
        sizes, weights, counts = sizes[informative], weights[informative], counts[informative]
        mean_weight = np.average(weights, weights=counts)
        weights = weights / mean_weight
        by_power = sizes * weights ** _POWERS[:, None]
        medians = weighted_quantile(by_power, np.broadcast_to(counts, by_power.shape), 0.5)
        with np.errstate(over="ignore"):
            z = by_power / (MAD_TO_DEVIATION * medians[:, None])
            density_of_log_size = np.sqrt(2 / np.pi) * z * np.exp(-(z**2) / 2)
        log_likelihoods = np.log(density_of_log_size + _OUTLIER_DENSITY) @ counts
        if log_likelihoods.max() - log_likelihoods[0] < _CLEAR_GAIN:
            return cls()
        power = float(_POWERS[log_likelihoods.argmax()])
        mean_variance = np.average(weights ** (-2 * power), weights=counts * weights)
        return cls(power, float(mean_weight * mean_variance ** (-0.5 / power)))

    def at(self, weights: Array | None) -> Any:
        """Return the noise of rows with some weights, over that of their laws."""
        if weights is None or not self.power:
            return 1.0
        # A row without weight is outside the fit, and is judged as an average one.
        return np.where(weights > 0, weights / self.unit_weight, 1.0) ** -self.power
