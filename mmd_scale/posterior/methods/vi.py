"""A Gaussian approximation of the posterior, and the checks of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference import variational
from mmd_scale.inference.diagnostics import pareto_k
from mmd_scale.inference.proposal import covering, normalised
from mmd_scale.notes import note
from mmd_scale.posterior import streams
from mmd_scale.posterior.base import Method, Posterior
from mmd_scale.types import Array

APPROXIMATIONS = ("full-rank", "mean-field")
# These numbers only decide which notes are given. They are round choices, and none is derived.
_NARROW = 1e3  # the alpha from which a posterior is too narrow to have mass far from its peak
_MISSED = 0.01  # the share of the posterior that the approximation may miss without a warning
_PARETO_DRAWS = 500  # whose importance weights give Pareto's k, as in Yao and others (2018)
# The plateau is where a law has spread so far that the loss is flat. Its posterior mass is found by
# importance sampling from this many points, of which each costs one value of the loss.
_PLATEAU_DRAWS = 160
# The shares of them from a law like the approximation, from a wider one, and from the prior.
_COVER_SHARES = np.array([0.3, 0.2, 0.5])
# A point is far outside if it is this many deviations beyond sqrt(p), where a normal law's draws
# lie.
_FAR = 6


class VariationalFit(Method):
    """The method "vi": a Gaussian approximation, with notes where it misses the posterior."""

    name = "vi"
    options = ("prior", "alpha", "approximation")
    integers = False
    takes_a_density = True

    def prepare(self, estimate: Estimate, seed: int, **options: Any) -> Posterior:
        gibbs = options["gibbs"]
        target, masses, notes = gibbs.target, gibbs.masses, gibbs.notes
        approximation = options["approximation"]
        rng = np.random.default_rng([seed, streams.VARIATIONAL])
        # The search for mass on the plateau is skipped where it is both slow and needless.
        narrow = target.calibration.alpha > _NARROW and not target.loss.cheap
        mean, covariance = gibbs.normals[masses.argmax()]
        gaussian = variational.approximate(
            target, mean, covariance, approximation == "full-rank", rng
        )
        k, poor = pareto_k(gaussian.log_weights(target, _PARETO_DRAWS, rng))
        if not gaussian.converged:
            notes.append(note("vi-not-converged"))
        if poor:
            notes.append(note("vi-poor", k=k))
        if masses.max() < 1 - _MISSED:
            notes.append(note("vi-modes"))
        elif not poor and not narrow and _plateau_share(gaussian, gibbs.prior_draws) > _MISSED:
            notes.append(note("vi-tails"))
        return Posterior(
            estimate=estimate,
            method=self.name,
            sampler=gaussian,
            seed=seed,
            target=target,
            notes=notes,
            facts={"pareto_k": k, "approximation": approximation},
            traces={"variational": {"objective": gaussian.trace}},
        )


def _plateau_share(gaussian: variational.Variational, prior_draws: Array) -> float:
    """Return the posterior's mass far outside its approximation, by importance sampling."""
    normal = gaussian.mean, gaussian.factor @ gaussian.factor.T
    cover = replace(covering([normal], np.ones(1), prior_draws), shares=_COVER_SHARES)
    z = cover.draw(_PLATEAU_DRAWS, np.random.default_rng(0))
    weights = normalised(gaussian.target.log_density(z) - cover.log_density(z))
    distance = np.linalg.norm(np.linalg.solve(gaussian.factor, (z - gaussian.mean).T), axis=0)
    return float(weights[distance > _FAR + np.sqrt(len(gaussian.mean))].sum())
