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

    name = "mcmc"
    takes_a_density = True

    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        gibbs = options["gibbs"]
        proposal = covering(gibbs.normals, gibbs.masses, gibbs.prior_draws, gibbs.shallow)
        rng = np.random.default_rng([seed, streams.METROPOLIS])
        sampler = metropolis.adapt(gibbs.target, proposal, rng, gibbs.shallow)
        fallback = None
        if estimate.local.movable.all():  # Hamiltonian chains cannot move a whole number
            fallback = functools.partial(_adapt_hamiltonian, sampler, seed)
        posterior = Posterior(
            estimate=estimate,
            method=self.name,
            sampler=sampler,
            seed=seed,
            target=gibbs.target,
            fallback=fallback,
            notes=gibbs.notes,
        )
        if sampler.efficiency < _POOR:
            return posterior.fallen_back() or posterior
        return posterior


def _adapt_hamiltonian(first: metropolis.Independence, seed: int) -> hamiltonian.Hamiltonian:
    """Return a Hamiltonian sampler of the first sampler's target, tuned from its proposal."""
    return hamiltonian.adapt(
        first.target, first.proposal, np.random.default_rng([seed, streams.HAMILTONIAN])
    )
