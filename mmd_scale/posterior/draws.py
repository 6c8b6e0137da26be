"""Draws from a posterior, and their diagnostics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmd_scale import diagnostics
from mmd_scale.inference.diagnostics import Mixing, mixing
from mmd_scale.models.black_box import BlackBox
from mmd_scale.notes import Note, note
from mmd_scale.posterior import streams
from mmd_scale.posterior.base import Posterior
from mmd_scale.posterior.effect_draws import drawn_effects
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array, Chains

_FEW = 0.01  # a share of the draws that is too small to move a 95% interval's ends by much
# A round share of the draws that may lie where a simulator was never tried, without a warning.
_MOST_UNEXPLORED = 0.1
# Notes on the estimate and its normal approximation, on which exact Bayes does not rest.
_NOTES_ON_THE_ESTIMATE = (
    "few-rows",
    "few-events",
    "flat",
    "not-converged",
    "not-quadratic",
    "numerical-error",
    "rival-minimum",
)


def sampler_notes(mixed: Mixing, stats: Mapping[str, Array]) -> list[Note]:
    """Return the notes that a sampler's diagnostics call for."""
    shares = {name: float(np.mean(values)) for name, values in stats.items()}
    notes = []
    if mixed.poor or shares.get("acceptance_rate", 1) < _FEW:
        notes.append(note("poor-mixing", r_hat=mixed.r_hat, ess=mixed.ess_bulk))
    if shares.get("diverging", 0) > _FEW:
        notes.append(note("divergences", share=shares["diverging"]))
    if shares.get("converged", 1) < 1 - _FEW:
        notes.append(note("bootstrap-not-converged", share=1 - shares["converged"]))
    return notes


@dataclass(frozen=True)
class Draws:
    """The ``chains`` of thetas that were drawn from a ``posterior``, and how well they mixed."""

    posterior: Posterior
    chains: Chains
    mixing: Mixing

    @classmethod
    def of(cls, posterior: Posterior, chains: int, draws: int) -> Draws:
        """Return new draws. If they mix poorly, a slower sampler may give better ones instead."""
        first = cls.with_mixing(posterior, posterior.run(range(chains), draws))
        fallback = posterior.fallen_back() if first.mixing.poor else None
        if not fallback:
            return first
        second = cls.with_mixing(fallback, fallback.run(range(chains), draws))
        return second if second.mixing.ess_bulk > first.mixing.ess_bulk else first

    @classmethod
    def with_mixing(cls, posterior: Posterior, chains: Chains) -> Draws:
        """Return some chains with their R-hat and effective sizes. Independent draws need none."""
        if posterior.sampler.independent:
            size = chains.draws[..., 0].size
            return cls(posterior, chains, Mixing(r_hat=np.nan, ess_bulk=size, draws=size))
        return cls(posterior, chains, mixing(chains.draws))

    @cached_property
    def notes(self) -> list[Note]:
        """The notes on the fit and on the sampler, with the warnings before the remarks."""
        notes = [*self._notes_on_the_fit(), *self.posterior.notes]
        notes += sampler_notes(self.mixing, self.chains.stats)
        estimate = self.posterior.estimate
        model = estimate.problem.model
        if isinstance(model, BlackBox) and not estimate.local.undetermined.any():
            share = model.unexplored(self._model_thetas)
            if share > _MOST_UNEXPLORED:
                notes.append(note("unexplored", share=share))
        return sorted(notes, key=lambda each: not each.severity)

    @property
    def _model_thetas(self) -> Array:
        """The draws without any contamination, of shape (chains x draws, p)."""
        thetas = self.chains.draws.reshape(-1, self.chains.draws.shape[2])
        return self.posterior.estimate.problem.contamination.without_share(thetas)

    def _notes_on_the_fit(self) -> list[Note]:
        """Return the estimate's notes.

        Those that do not bear on exact Bayes are dropped, if the posterior is on the likelihood and
        is held by the rows or the user's prior.
        """
        notes, good_rows = diagnostics.notes(self.posterior.estimate), self.posterior.good_rows
        if good_rows is None or good_rows.runs_away:
            return notes
        return [each for each in notes if each.code not in _NOTES_ON_THE_ESTIMATE]

    def values(self) -> dict[str, Array]:
        """Return the parameters and any variances in the user's units, as (chain, draw, ...)."""
        shape = self.chains.draws.shape
        space = self.posterior.estimate.problem.reported_space
        values = space.to_user(self.chains.draws.reshape(-1, shape[2]))
        by_name = {
            name: value.reshape(*shape[:2], *value.shape[1:]) for name, value in values.items()
        }
        return by_name | self.posterior.variances.draws_given(self.chains.draws)

    @cached_property
    def effects(self) -> list[Array]:
        """Each factor's effects, of shape (chains x draws, levels, terms)."""
        model = self.posterior.estimate.problem.model
        if not (isinstance(model, Regression) and model.effects):
            return []
        thetas = self._model_thetas
        values = model.space.with_held(thetas)
        for name, drawn in self.posterior.variances.draws_given(self.chains.draws).items():
            values[name] = drawn.reshape(len(thetas), -1)
        rng = np.random.default_rng([self.posterior.seed, streams.EFFECTS])
        return drawn_effects(model, values, rng)
