"""Independence Metropolis, and Hamiltonian chains where that mixes poorly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference import hamiltonian, metropolis
from mmd_scale.inference.proposal import covering
from mmd_scale.posterior.base import Method, Posterior

_POOR = 0.08  # the efficiency under which no thinning makes up for the proposal


class MarkovChains(Method):
    """The method "mcmc": independence Metropolis, with Hamiltonian chains to fall back on."""

    name, takes_a_density = "mcmc", True

    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        target, normals, masses, prior_draws, notes, shallow = options["gibbs"]
        proposal = covering(normals, masses, prior_draws, shallow)
        sampler = metropolis.adapt(target, proposal, np.random.default_rng([seed, 0xAD]), shallow)
        posterior = Posterior(
            estimate=estimate,
            method=self.name,
            sampler=sampler,
            seed=seed,
            target=target,
            fallback=functools.partial(_adapt_hamiltonian, sampler, seed)
            if estimate.local.movable.all()
            else None,
            notes=notes,
        )
        if sampler.efficiency < _POOR:
            return posterior.fallen_back() or posterior
        return posterior


def _adapt_hamiltonian(first: metropolis.Independence, seed: int) -> hamiltonian.Hamiltonian:
    """Return a Hamiltonian sampler of the first sampler's target, tuned from its proposal."""
    return hamiltonian.adapt(first.target, first.proposal, np.random.default_rng([seed, 0x4A]))
