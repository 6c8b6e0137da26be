"""Draws of the levels' effects, given draws of the coefficients and of the variances."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmd_scale.arrays import cuts, times_vector
from mmd_scale.inference.components import Evidence
from mmd_scale.regression.effects import OUTLYING, Effects, covariances
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

# This share of a level's sampling variance is added to a covariance, so that 0 can be inverted.
_RIDGE = 1e-7


def drawn_effects(
    model: Regression, values: Mapping[str, Array], rng: np.random.Generator
) -> list[Array]:
    """Return each factor's effects, of shape (draws, levels, terms), from values by name."""
    coefficients = np.c_[values["intercept"], values["coef"]]
    draws = []
    for effects, covariance_draws in zip(
        model.effects, covariances(model.groupings, values), strict=True
    ):
        batches = cuts(len(coefficients), 4 * effects.variances.size)
        parts = (
            _draw_one_factor(
                effects,
                coefficients[cut],
                None if covariance_draws is None else covariance_draws[cut],
                rng,
            )
            for cut in batches
        )
        draws.append(np.concatenate(list(parts)))
    return draws


def _draw_one_factor(
    effects: Effects, coefficients: Array, covariance_draws: Array | None, rng: np.random.Generator
) -> Array:
    """Return a factor's effects, of shape (draws, levels, terms), from their normal conditionals.

    Each draw is shrunk towards 0 by its own covariance of the effects. An absorbed factor has none.
    """
    means = effects.values - np.tensordot(coefficients - effects.centre, effects.loadings, (1, 2))
    variances = np.broadcast_to(effects.variances, (*means.shape, means.shape[2]))
    if covariance_draws is not None:
        ridge = _RIDGE * np.diag(effects.spreads[:, 1])
        precision = Evidence.of(
            effects.values, effects.variances, np.linalg.inv(effects.covariance + ridge)
        ).precision
        eigenvalues, axes = np.linalg.eigh(precision)
        precision = axes * np.maximum(eigenvalues, 0)[:, None] @ axes.mT
        precision_times_means = times_vector(np.linalg.inv(effects.variances), means)
        shrunk_variances = np.linalg.inv(
            precision + np.linalg.inv(covariance_draws + ridge)[:, None]
        )
        outlying = effects.outlier_scores > OUTLYING  # an outlying level is not shrunk
        means = np.where(
            outlying[:, None], means, times_vector(shrunk_variances, precision_times_means)
        )
        variances = np.where(outlying[:, None, None], variances, shrunk_variances)
    eigenvalues, axes = np.linalg.eigh(variances)
    return means + times_vector(
        axes, np.sqrt(np.abs(eigenvalues)) * rng.standard_normal(eigenvalues.shape)
    )
