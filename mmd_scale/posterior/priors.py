"""Draws from a posterior's prior, and the prior's density at the posterior's draws."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.models.priors import Prior
from mmd_scale.posterior import streams
from mmd_scale.posterior.draws import Draws
from mmd_scale.posterior.effect_draws import normal_noise
from mmd_scale.regression.effects import covariances
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

_LEAST_BATCH = 256  # draws at a time, enough that some remain when impossible ones are dropped


class PriorDraws(NamedTuple):
    """Draws from the prior.

    ``thetas``, of shape (draws, p), have no contamination. ``values`` are by name, in the user's
    units. ``effects`` has an array of shape (draws, levels, terms) for each factor.
    """

    thetas: Array
    values: dict[str, Array]
    effects: list[Array]


def _prior_of(drawn: Draws) -> Prior:
    target = drawn.posterior.target
    assert target and isinstance(target.prior, Prior)
    return target.prior


def prior_draws(drawn: Draws) -> PriorDraws:
    """Return as many draws from the prior as a chain has. Absorbed effects keep their estimates."""
    model, count = drawn.posterior.estimate.problem.model, drawn.chains.draws.shape[1]
    prior, rng = _prior_of(drawn), np.random.default_rng([drawn.posterior.seed, streams.PRIOR])
    prior_thetas = np.empty((0, prior.space.size))
    while len(prior_thetas) < count:  # impossible draws are dropped
        prior_thetas = np.vstack([prior_thetas, prior.draw(max(count, _LEAST_BATCH), rng)])
    # A loss's prior may end with the contamination, which is no part of the model and is cut off.
    thetas = prior_thetas[:count, : model.space.size]
    values = model.space.to_user(thetas) | drawn.posterior.variances.from_the_prior(count, rng)
    effects = []
    if isinstance(model, Regression):
        pairs = zip(model.effects, covariances(model.groupings, values), strict=True)
        for fitted, covariance in pairs:
            level_effects = np.tile(fitted.values, (count, 1, 1))
            if covariance is not None:  # a random factor
                level_effects = normal_noise(covariance[:, None], level_effects.shape, rng)
            effects.append(level_effects)
    return PriorDraws(thetas, values, effects)


def log_priors(drawn: Draws) -> dict[str, Array]:
    """Return each variable's log prior density in the user's units, of shape (chain, draw)."""
    prior, thetas = _prior_of(drawn), drawn.chains.draws
    # The draws may end with a contamination, which the prior of a likelihood's posterior lacks.
    prior_thetas = thetas.reshape(-1, thetas.shape[2])[:, : prior.space.size]
    reported = drawn.posterior.estimate.problem.reported_space.labels
    log_densities = {
        name: values.reshape(thetas.shape[:2])
        for name, values in prior.by_name(prior_thetas).items()
        if name in reported
    }
    variances = drawn.posterior.variances
    return log_densities | variances.log_priors(variances.draws_given(thetas))
