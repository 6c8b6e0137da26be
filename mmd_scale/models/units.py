"""The standard units that a model works in, in which the centre is 0 and the bandwidth 1."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.arrays import MAD_TO_DEVIATION, sorted_quantiles
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Cleaner, Rows
from mmd_scale.kernels import GAUSSIAN, Kernel
from mmd_scale.models.parameters import PRIOR_WIDTH, Parameter
from mmd_scale.types import Array

#: A place in standard units that is as good as infinitely far, and whose square is still finite.
FAR = 1e100
#: A robust z-score that is as good as infinite to a start, and whose low powers are still finite.
FAR_IN_DEVIATIONS = 1e6
# So many rows give ``sigma`` to some per cent. That is enough: it only scales steps and starts.
_SIGMA_ROWS = 512
_SIGMA_OF_EQUAL_ROWS = 0.1  # in bandwidths. Any small positive value would serve as a start.


@dataclass(frozen=True)
class Standardization:
    """Standard units, (x - centre) / bandwidth, and what a model may know of the data.

    ``sigma`` is each column's robust standard deviation and ``reach`` its interquartile range,
    which also spans a large second cluster. Both are in standard units. For stacked groups, each
    array has a first axis of groups. ``centre`` is each column's median, and it and ``bandwidth``
    are in the user's units. ``n`` is the number of rows, and ``seed`` the fit's random seed.
    """

    centre: Array
    bandwidth: Array
    sigma: Array
    reach: Array
    kernel: Kernel
    n: int
    seed: int = 0

    @classmethod
    def plain(cls, d: int, kernel: Kernel | None = None) -> Standardization:
        """Return the user's own units."""
        return cls(np.zeros(d), np.ones(d), np.ones(d), np.ones(d), kernel or GAUSSIAN, 1)

    @classmethod
    def of(cls, rows: Rows, bandwidth: Array, kernel: Kernel, seed: int) -> Standardization:
        """Return the units that surveyed rows have at a bandwidth."""
        columns = rows.subsample.mT
        low, centre, high = sorted_quantiles(np.sort(columns), [0.25, 0.5, 0.75])
        bandwidth = bandwidth + 0 * centre  # broadcast to the shape of the centre
        sigma = bandwidths.sigma(columns[..., :_SIGMA_ROWS])
        sigma = np.where(sigma > 0, sigma / bandwidth, 1.0)
        return cls(centre, bandwidth, sigma, (high - low) / bandwidth, kernel, rows.count, seed)

    @property
    def d(self) -> int:
        return self.centre.shape[-1]

    def take(self, which: Any) -> Standardization:
        """Return the units of some of the stacked groups."""
        arrays = (each[which] for each in (self.centre, self.bandwidth, self.sigma, self.reach))
        return Standardization(*arrays, self.kernel, self.n, self.seed)  # type: ignore[call-arg, arg-type]

    def widened(self, factor: Any) -> Standardization:
        """Return the units whose bandwidth is ``factor`` times this one."""
        factor = np.expand_dims(factor, -1)
        sigma, reach = self.sigma / factor, self.reach / factor
        return replace(self, bandwidth=self.bandwidth * factor, sigma=sigma, reach=reach)

    def standardise(self, x: Array) -> Array:
        """Return rows in these units."""
        return Cleaner(centre=self.centre, scale=self.bandwidth).standardise(x)

    def location(self, name: str = "loc", count: int | None = None) -> Parameter:
        """Return a parameter that is a point in the data's space, or ``count`` of them."""
        columns = ..., slice(None) if self.d > 1 else 0  # an index that drops a lone column's axis
        spread = np.maximum(self.sigma, 1.0)
        axes = {"component": count, "column": self.d if self.d > 1 else None}
        sizes = {dim: size for dim, size in axes.items() if size}
        return Parameter(
            name,
            tuple(sizes.values()),
            shift=self.centre[columns],
            unit=self.bandwidth[columns],
            spread=spread[columns],
            width=PRIOR_WIDTH * np.maximum(self.reach / spread, 1.0)[columns],
            dims=tuple(sizes),
        )

    def scale(self, name: str = "scale", count: int | None = None) -> Parameter:
        """Return a parameter that is a positive length, or ``count`` of them."""
        shape, dims = ((count,), ("component",)) if count else ((), ())
        return Parameter(name, shape, lower=0.0, unit=self.bandwidth[..., 0], dims=dims)


def robust_sigma(rows: Array, centre: Array) -> Array:
    """Return each column's median absolute deviation as a standard deviation, which is never 0.

    The rows have the shape (..., rows, columns), and the centre (..., columns).
    """
    gaps = np.sort(np.abs(rows.mT - np.expand_dims(centre, -1)))
    sigma = MAD_TO_DEVIATION * sorted_quantiles(gaps, 0.5)
    # Where most rows tie, the lower quartile of the other rows' gaps serves.
    ties = (gaps == 0).sum(axis=-1)
    all_tie = ties == gaps.shape[-1]
    of_untied_rows = np.where(all_tie, _SIGMA_OF_EQUAL_ROWS, sorted_quantiles(gaps, 0.25, ties))
    return np.where(sigma > 0, sigma, of_untied_rows)
