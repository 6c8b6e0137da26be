"""ArviZ's diagnostics, on plain arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.inference.proposal import efficiency, normalised
from mmd_scale.types import Array

# Vehtari and others (2021) advise an R-hat under 1.01 and an ESS over 400. Short chains fall short
# of both by chance, even from a perfect sampler, so the limits allow for the number of draws.
_MOST_R_HAT = 1.01
_R_HAT_BY_CHANCE = 20.0  # over the number of draws, this is added to that limit
_LEAST_ESS = 400
_LEAST_ESS_SHARE = 0.2  # an ESS of this share of the draws is enough too
_SHORTEST = 8  # draws to a chain, so that each of its halves has four
_HEAVY_TAIL = 0.7  # the index above which importance sampling fails (Vehtari and others, 2024)
_LEAST_EFFICIENCY = 0.3  # the effective share of the draws under which weights are too uneven
_LEAST_EFFICIENCY_IF_HEAVY = 0.8  # with such a tail, only weights that are all but equal pass
_LEAST_LOG = -700.0  # whose exponential is still a float


class Mixing(NamedTuple):
    """The worst R-hat and bulk ESS of any coordinate, and the ``draws`` in all chains together.

    Both are NaN where the chains are too short or no coordinate varies. R-hat is also NaN for a
    single chain.
    """

    r_hat: float
    ess_bulk: float
    draws: int

    @property
    def poor(self) -> bool:
        """Return whether R-hat is too high, or the ESS too low, for this number of draws."""
        most_r_hat = _MOST_R_HAT + _R_HAT_BY_CHANCE / self.draws
        least_ess = min(_LEAST_ESS, _LEAST_ESS_SHARE * self.draws)
        return self.r_hat > most_r_hat or self.ess_bulk < least_ess


def mixing(draws: Array) -> Mixing:
    """Return the mixing diagnostics of draws of shape (chain, draw, p).

    Coordinates that mostly rest on one value are left out, such as a whole number that is certain,
    or a contamination of 0. If all of them do, only those that never move are left out.
    """
    from arviz_stats.base import array_stats

    chains, length = draws.shape[:2]
    share_at_median = (draws == np.median(draws, axis=(0, 1))).mean(axis=(0, 1))
    limit = 0.5 if share_at_median.min() < 0.5 else 1
    varying = np.moveaxis(draws[..., share_at_median < limit], -1, 0)
    if length < _SHORTEST or not len(varying):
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

    finite = np.maximum(log_weights - log_weights.max(), _LEAST_LOG)
    with np.errstate(all="ignore"):
        k = float(array_stats.psislw(-finite)[1])  # which takes minus the log weights
    least_efficiency = _LEAST_EFFICIENCY_IF_HEAVY if k > _HEAVY_TAIL else _LEAST_EFFICIENCY
    return k, efficiency(normalised(finite)) < least_efficiency
