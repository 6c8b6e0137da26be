"""Independence Metropolis, and Hamiltonian chains where that mixes poorly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference import hamiltonian, metropolis
from mmd_scale.inference.proposal import covering
from mmd_scale.posterior import streams
from mmd_scale.posterior.base import Method, Posterior

# The efficiency under which Hamiltonian chains take over, since one effective draw then costs over
# 12 proposals. The value is not derived.
_POOR = 0.08


class MarkovChains(Method):
    """The method "mcmc": independence Metropolis, with Hamiltonian chains to fall back on."""

    name, takes_a_density = "mcmc", True

    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        target, normals, masses, prior_draws, notes, shallow = options["gibbs"]
        proposal = covering(normals, masses, prior_draws, shallow)
        sampler = metropolis.adapt(
            target, proposal, np.random.default_rng([seed, streams.METROPOLIS]), shallow
        )
        fallback = None
        if estimate.local.movable.all():  # Hamiltonian chains cannot move a whole number
            fallback = functools.partial(_adapt_hamiltonian, sampler, seed)
        posterior = Posterior(
            estimate=estimate,
            method=self.name,
            sampler=sampler,
            seed=seed,
            target=target,
            fallback=fallback,
            notes=notes,
        )
        if sampler.efficiency < _POOR:
            return posterior.fallen_back() or posterior
        return posterior


def _adapt_hamiltonian(first: metropolis.Independence, seed: int) -> hamiltonian.Hamiltonian:
    """Return a Hamiltonian sampler of the first sampler's target, tuned from its proposal."""
    return hamiltonian.adapt(
        first.target, first.proposal, np.random.default_rng([seed, streams.HAMILTONIAN])
    )
