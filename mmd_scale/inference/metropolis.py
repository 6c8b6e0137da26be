"""Independence Metropolis. Its proposals are known in advance, so one pass scores them all."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mmd_scale.inference.proposal import Mixture, efficiency, normalised
from mmd_scale.inference.target import Target
from mmd_scale.types import Array, Chains

_WARM_UP = 24


@dataclass(frozen=True)
class Independence:
    target: Target
    proposal: Mixture
    efficiency: float
    name = "independence Metropolis"

    @property
    def thinning(self) -> int:
        """Steps for each kept draw."""
        return min(math.ceil(0.7 / self.efficiency**2), 24 if self.target.loss.cheap else 3)

    def run(self, rngs: list[np.random.Generator], draws: int) -> Chains:
        """A chain for each generator, which is its only source of randomness."""
        steps = (_WARM_UP + draws) * self.thinning
        z = np.concatenate([self.proposal.draw(steps, rng) for rng in rngs])
        density = self.target.log_density(z)
        weights = (density - self.proposal.log_density(z)).reshape(len(rngs), steps)
        states = np.array([_walk(w, rng) for w, rng in zip(weights, rngs, strict=True)])
        moved = (states == np.arange(steps)).reshape(len(rngs), -1, self.thinning).mean(axis=2)
        kept = states[:, self.thinning - 1 :: self.thinning][:, _WARM_UP:]
        kept = kept + steps * np.arange(len(rngs))[:, None]
        return Chains(z[kept], {"lp": density[kept], "acceptance_rate": moved[:, _WARM_UP:]})


def _walk(log_weights: Array, rng: np.random.Generator) -> list[int]:
    """The index of the proposal that the chain holds after each step."""
    bars = (log_weights + rng.standard_exponential(len(log_weights))).tolist()
    state, held, states = 0, -math.inf, []
    for step, (weight, bar) in enumerate(zip(log_weights.tolist(), bars, strict=True)):
        if bar > held:
            state, held = step, weight
        states.append(state)
    return states


def adapt(
    target: Target, proposal: Mixture, rng: np.random.Generator, shallow: bool
) -> Independence:
    """Refit the proposal to pilot batches, a pass each, until it is good or stops improving."""
    p, cheap = proposal.means.shape[1], target.loss.cheap
    size, best = 3000 if shallow and cheap else 384, None
    for attempt in range(10 if cheap else 3):
        z = proposal.draw(size, rng)
        log_weights = target.log_density(z) - proposal.log_density(z)
        if not np.isfinite(log_weights).any():
            raise ValueError("the prior gives no mass to any value that the model allows")
        weights = normalised(log_weights)
        score = efficiency(weights)
        if score > 0.6 and not (
            attempt or shallow
        ):  # too few points to improve on more than the shares
            return Independence(target, proposal.reweighed(z, weights), score)
        # A late round that does worse may have found mass that the early ones missed.
        if best is None or score > best.efficiency or attempt < 4 * cheap:
            best = Independence(target, proposal, score)
        if attempt > cheap and score > 0.75 - 0.04 * attempt:
            break
        if attempt and p < 12:
            proposal = proposal.extended(z, weights)
        while efficiency(weights) * size < 2 + p and np.ptp(log_weights[weights > 0]) > 1:
            log_weights = log_weights / 2  # temper, so that one point does not take everything
            weights = normalised(log_weights)
        for _ in range(3):
            proposal = proposal.refitted(z, weights)
        size = min(2000 + 100 * p, 6000) if cheap else 1000
    assert best is not None
    return best
