"""Draws from a posterior, and their diagnostics."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmd_scale.engine import diagnostics
from mmd_scale.engine.posterior.base import Posterior
from mmd_scale.inference.diagnostics import Mixing, mixing
from mmd_scale.notes import Note, note
from mmd_scale.types import Array, Chains

_FEW = 0.01  # a share of the draws that is too small to move a 95% interval's ends by much


@dataclass(frozen=True)
class Draws:
    posterior: Posterior
    chains: Chains
    mixing: Mixing

    @classmethod
    def of(cls, posterior: Posterior, chains: int, draws: int) -> Draws:
        """Run the chains; where they mix poorly, run gradient-based ones and keep the better."""
        first = cls.judged(posterior, posterior.run(range(chains), draws))
        if first.mixing.poor and (other := posterior.fallen_back()):
            second = cls.judged(other, other.run(range(chains), draws))
            return second if second.mixing.ess_bulk > first.mixing.ess_bulk else first
        return first

    @classmethod
    def judged(cls, posterior: Posterior, chains: Chains) -> Draws:
        if posterior.sampler.independent:
            size = chains.draws[..., 0].size
            return cls(posterior, chains, Mixing(np.nan, size, size))
        return cls(posterior, chains, mixing(chains.draws))

    @cached_property
    def notes(self) -> list[Note]:
        notes = [*diagnostics.notes(self.posterior.found), *self.posterior.notes]
        shares = {name: float(np.mean(values)) for name, values in self.chains.stats.items()}
        if self.mixing.poor or shares.get("acceptance_rate", 1) < _FEW:
            notes.append(note("poor-mixing", r_hat=self.mixing.r_hat, ess=self.mixing.ess_bulk))
        if (share := shares.get("diverging", 0)) > _FEW:
            notes.append(note("divergences", share=share))
        if (share := 1 - shares.get("converged", 1)) > _FEW:
            notes.append(note("bootstrap-not-converged", share=share))
        found, thetas = (
            self.posterior.found,
            self.chains.draws.reshape(-1, self.chains.draws.shape[2]),
        )
        share = found.problem.model.unexplored(found.problem.contamination.own(thetas))
        if share > 10 * _FEW and not found.local.undetermined.any():
            notes.append(note("unexplored", share=share))
        return sorted(notes, key=lambda each: not each.severity)

    def values(self) -> dict[str, Array]:
        """The parameters and any variances, in the user's units and shaped (chain, draw, ...)."""
        shape = self.chains.draws.shape
        values = self.posterior.found.problem.reported_space.to_user(
            self.chains.draws.reshape(-1, shape[2])
        )
        own = {name: value.reshape(*shape[:2], *value.shape[1:]) for name, value in values.items()}
        return own | self.posterior.variances.beside(self.chains.draws)
