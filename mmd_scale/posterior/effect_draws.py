"""Draws of the levels' effects, given draws of the coefficients and of the variances."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmd_scale.arrays import cuts, times_vector
from mmd_scale.inference.components import Evidence
from mmd_scale.regression.effects import OUTLYING, Effects, covariances
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

_RIDGE = 1e-7  # of a level's own noise, which a variance of 0 is taken to be


def drawn_effects(
    model: Regression, values: Mapping[str, Array], rng: np.random.Generator
) -> list[Array]:
    """Return each factor's effects, of shape (draws, levels, terms), from values by name."""
    coefficients = np.c_[values["intercept"], values["coef"]]
    draws = []
    for effects, drawn in zip(model.effects, covariances(model.groupings, values), strict=True):
        batches = cuts(len(coefficients), 4 * effects.variances.size)
        parts = (
            _drawn(effects, coefficients[cut], None if drawn is None else drawn[cut], rng)
            for cut in batches
        )
        draws.append(np.concatenate(list(parts)))
    return draws


def _drawn(
    effects: Effects, coefficients: Array, drawn: Array | None, rng: np.random.Generator
) -> Array:
    """Return draws, each shrunk as its ``drawn`` covariance says. An absorbed factor has none."""
    means = effects.values - np.tensordot(coefficients - effects.centre, effects.loadings, (1, 2))
    variances = np.broadcast_to(effects.variances, (*means.shape, means.shape[2]))
    if drawn is not None:
        ridge = _RIDGE * np.diag(effects.spreads[:, 1])
        precision = Evidence.of(
            effects.values, effects.variances, np.linalg.inv(effects.covariance + ridge)
        ).precision
        sizes, axes = np.linalg.eigh(precision)
        precision = axes * np.maximum(sizes, 0)[:, None] @ axes.mT
        pulls = times_vector(np.linalg.inv(effects.variances), means)
        shrunk = np.linalg.inv(precision + np.linalg.inv(drawn + ridge)[:, None])
        free = effects.outlier_scores > OUTLYING  # an outlying level is not shrunk
        means = np.where(free[:, None], means, times_vector(shrunk, pulls))
        variances = np.where(free[:, None, None], variances, shrunk)
    sizes, axes = np.linalg.eigh(variances)
    return means + times_vector(axes, np.sqrt(np.abs(sizes)) * rng.standard_normal(sizes.shape))
