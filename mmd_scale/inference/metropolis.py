"""Independence Metropolis. Its proposals are known in advance, so one pass scores them all."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmd_scale.inference.proposal import Mixture, efficiency, normalised
from mmd_scale.inference.target import Target
from mmd_scale.types import Array, Chains

_WARM_UP = 24  # kept draws' worth of steps, after which a chain has forgotten its first proposal
# The effective share of the kept draws is about thinning * efficiency^2, and this is the aim.
_EFFECTIVE_SHARE = 0.7
_GOOD_AT_ONCE = 0.6  # the efficiency from which a first proposal needs no refitting
_GOOD = 0.75  # the efficiency at which a refitted proposal is good enough
_IMPATIENCE = 0.04  # that aim falls by this much for each round already spent
_EXTENDED_UNDER = 12  # parameters; with more, one point says too little to centre a component


class _Budget(NamedTuple):
    """Limits on thinning and on rounds of adaptation.

    In the first ``trusted_rounds``, a proposal replaces the best one even if it scores worse.
    """

    thinning: int
    rounds: int
    trusted_rounds: int


_CHEAP_BUDGET = _Budget(thinning=24, rounds=10, trusted_rounds=4)
# Where the loss is not cheap, each round costs a pass, and each step is scored on every row.
_DEAR_BUDGET = _Budget(thinning=3, rounds=3, trusted_rounds=0)
_FIRST_BATCH = 384  # the points of the first round, which judge a proposal to about 5%
_PLATEAU_BATCH = 3000  # finding mass on the loss's plateau takes many more
# The points of each later round. A covariance needs points in proportion to its dimension.
_CHEAP_BATCH, _POINTS_PER_PARAMETER, _LARGEST_BATCH = 2000, 100, 6000
_DEAR_BATCH = 1000
_EM_STEPS = 3  # of a refit, since further steps would fit the batch's noise


def _budget(target: Target) -> _Budget:
    return _CHEAP_BUDGET if target.loss.cheap else _DEAR_BUDGET


@dataclass(frozen=True)
class Independence:
    """An independence Metropolis sampler.

    ``efficiency`` is the effective sample size of the proposal's importance weights, as a share of
    their number.
    """

    target: Target
    proposal: Mixture
    efficiency: float
    name = "independence Metropolis"
    independent = False

    @property
    def thinning(self) -> int:
        """Return the number of steps for each kept draw."""
        return min(math.ceil(_EFFECTIVE_SHARE / self.efficiency**2), _budget(self.target).thinning)

    def run(self, rngs: Mapping[int, np.random.Generator], draws: int) -> Chains:
        """Return a chain of thetas for each generator."""
        return self.target.in_theta(self.walk(list(rngs.values()), draws))

    def walk(self, rngs: list[np.random.Generator], draws: int) -> Chains:
        """Return a thinned chain in the unbounded coordinates z for each generator, in one pass."""
        steps = (_WARM_UP + draws) * self.thinning
        z = np.concatenate([self.proposal.draw(steps, rng) for rng in rngs])
        log_densities = self.target.log_density(z)
        log_weights = (log_densities - self.proposal.log_density(z)).reshape(len(rngs), steps)
        states = np.array(
            [_accepted_indices(w, rng) for w, rng in zip(log_weights, rngs, strict=True)]
        )
        accepted = states == np.arange(steps)
        acceptance_rates = accepted.reshape(len(rngs), -1, self.thinning).mean(axis=2)
        kept = states[:, self.thinning - 1 :: self.thinning][:, _WARM_UP:]
        kept = kept + steps * np.arange(len(rngs))[:, None]  # z has the chains end to end
        return Chains(
            z[kept], {"lp": log_densities[kept], "acceptance_rate": acceptance_rates[:, _WARM_UP:]}
        )


def _accepted_indices(log_weights: Array, rng: np.random.Generator) -> list[int]:
    """Return the index of the proposal that the chain holds after each step."""
    # Minus the logarithm of a uniform number is exponential, so this is Metropolis's usual rule.
    thresholds = (log_weights + rng.standard_exponential(len(log_weights))).tolist()
    state, current_weight, states = 0, -math.inf, []
    for step, (weight, threshold) in enumerate(zip(log_weights.tolist(), thresholds, strict=True)):
        if threshold > current_weight:
            state, current_weight = step, weight
        states.append(state)
    return states


def adapt(
    target: Target, proposal: Mixture, rng: np.random.Generator, shallow: bool
) -> Independence:
    """Return a sampler whose proposal is refitted until it is good or the rounds run out.

    Each round scores a batch of points in one pass. A posterior is ``shallow`` if some of its mass
    lies on the plateau, where theta is so far from the rows that the bounded loss is flat.
    """
    p, cheap = proposal.means.shape[1], target.loss.cheap
    size = _PLATEAU_BATCH if shallow and cheap else _FIRST_BATCH
    budget = _budget(target)
    least_refits = 2 if cheap else 1
    best = None
    for attempt in range(budget.rounds):
        z = proposal.draw(size, rng)
        log_weights = target.log_density(z) - proposal.log_density(z)
        if not np.isfinite(log_weights).any():
            raise ValueError("the prior gives no mass to any value that the model allows")
        weights = normalised(log_weights)
        round_efficiency = efficiency(weights)
        if round_efficiency > _GOOD_AT_ONCE and attempt == 0 and not shallow:
            # These are too few points to refit anything but the components' shares.
            return Independence(target, proposal.reweighed(z, weights), round_efficiency)
        # A late round that does worse may have found mass that the early ones missed.
        if best is None or round_efficiency > best.efficiency or attempt < budget.trusted_rounds:
            best = Independence(target, proposal, round_efficiency)
        if attempt >= least_refits and round_efficiency > _GOOD - _IMPATIENCE * attempt:
            break
        if attempt > 0 and p < _EXTENDED_UNDER:
            proposal = proposal.extended(z, weights)
        while efficiency(weights) * size < 2 + p and np.ptp(log_weights[weights > 0]) > 1:
            log_weights = log_weights / 2  # temper, so that one point does not take everything
            weights = normalised(log_weights)
        for _ in range(_EM_STEPS):
            proposal = proposal.refitted(z, weights)
        cheap_size = min(_CHEAP_BATCH + _POINTS_PER_PARAMETER * p, _LARGEST_BATCH)
        size = cheap_size if cheap else _DEAR_BATCH
    assert best is not None
    return best
