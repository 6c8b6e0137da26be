"""ArviZ's diagnostics, on plain arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.inference.proposal import efficiency, normalised
from mmd_scale.types import Array


class Mixing(NamedTuple):
    """The worst R-hat and bulk ESS of any coordinate, or NaN where the chains are too short."""

    r_hat: float
    ess_bulk: float
    draws: int

    @property
    def poor(self) -> bool:
        """Return whether R-hat is too high, or the ESS too low, for this number of draws."""
        # ArviZ advises an R-hat under 1.01 and an ESS over 400.
        # Short chains of a perfect sampler exceed 1.01 by chance.
        return self.r_hat > 1.01 + 20 / self.draws or self.ess_bulk < min(400, self.draws / 5)


def mixing(draws: Array) -> Mixing:
    """Return the mixing diagnostics of draws of shape (chain, draw, p).

    Coordinates that mostly rest on one value are left out. Those are a whole number that is
    certain, or a contamination of 0.
    """
    from arviz_stats.base import array_stats

    chains, length = draws.shape[:2]
    share_at_median = (draws == np.median(draws, axis=(0, 1))).mean(axis=(0, 1))
    limit = 0.5 if share_at_median.min() < 0.5 else 1
    varying = np.moveaxis(draws[..., share_at_median < limit], -1, 0)
    if length < 8 or not len(varying):
        return Mixing(np.nan, np.nan, chains * length)
    with np.errstate(all="ignore"):
        r_hat = np.fmax.reduce(array_stats.rhat(varying)) if chains > 1 else np.nan
        ess = np.fmin.reduce(array_stats.ess(varying))
    return Mixing(float(r_hat), float(ess), chains * length)


def pareto_k(log_weights: Array) -> tuple[float, bool]:
    """Return the importance weights' tail index, and whether they show a poor approximation.

    The index ignores the tail's scale, so it says nothing where the weights are all but equal,
    and a low one does not excuse weights that are very uneven.
    """
    from arviz_stats.base import array_stats

    finite = np.maximum(log_weights - log_weights.max(), -700.0)
    with np.errstate(all="ignore"):
        k = float(array_stats.psislw(-finite)[1])
    # Importance sampling fails above k = 0.7 (Vehtari and others, 2024).
    return k, efficiency(normalised(finite)) < (0.8 if k > 0.7 else 0.3)
