"""Draws of the levels' effects, given draws of the coefficients and of the variances."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmd_scale.arrays import cuts, times_vector
from mmd_scale.inference.components import LevelEvidence
from mmd_scale.regression.effects import OUTLYING, Effects, covariances
from mmd_scale.regression.model import Regression
from mmd_scale.types import Array

# This share of a level's sampling variance is added to a covariance, so that 0 can be inverted.
_RIDGE = 1e-7


def drawn_effects(
    model: Regression, values: Mapping[str, Array], rng: np.random.Generator
) -> list[Array]:
    """Return each factor's effects, of shape (draws, levels, terms), given parameters by name."""
    coefficients = np.c_[values["intercept"], values["coef"]]
    draws = []
    covariances_by_factor = covariances(model.groupings, values)
    for effects, covariance_draws in zip(model.effects, covariances_by_factor, strict=True):
        parts = []
        if covariance_draws is not None and effects.has_tied_terms:
            covariance_draws = None
        # A draw needs a few temporary arrays of the size of the effects' covariances.
        for cut in cuts(len(coefficients), 4 * effects.variances.size):
            rises = coefficients[cut] - effects.centre
            means = effects.values - np.tensordot(rises, effects.loadings, (1, 2))
            variances = effects.variances
            if covariance_draws is not None:  # which an absorbed factor has not
                means, variances = _shrunk(effects, means, covariance_draws[cut])
            parts.append(means + normal_noise(variances, means.shape, rng))
        draws.append(np.concatenate(parts))
    return draws


def normal_noise(covariances: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return normal vectors of mean 0 along the last axis of a shape, with some covariances."""
    eigenvalues, axes = np.linalg.eigh(covariances)
    return times_vector(axes, np.sqrt(np.abs(eigenvalues)) * rng.standard_normal(shape))


def _shrunk(effects: Effects, means: Array, covariance_draws: Array) -> tuple[Array, Array]:
    """Return the effects' means and covariances, each draw's under its own prior covariance.

    The ``means`` are under the fitted one. An outlying level is not shrunk, and keeps them.
    """
    _, sampling_variances, _ = effects.spreads.T
    ridge = _RIDGE * np.diag(sampling_variances)
    fitted_prior_precision = np.linalg.inv(effects.covariance + ridge)
    evidence = LevelEvidence.of(effects.values, effects.variances, fitted_prior_precision)
    # The precision that each level's own rows give, with any negative eigenvalues set to 0.
    eigenvalues, axes = np.linalg.eigh(evidence.precision)
    rows_precisions = axes * np.maximum(eigenvalues, 0)[:, None] @ axes.mT
    prior_precisions = np.linalg.inv(covariance_draws + ridge)
    shrunk_variances = np.linalg.inv(rows_precisions + prior_precisions[:, None])
    precision_times_means = times_vector(np.linalg.inv(effects.variances), means)
    shrunk_means = times_vector(shrunk_variances, precision_times_means)
    outlying = effects.outlier_scores > OUTLYING
    return (
        np.where(outlying[:, None], means, shrunk_means),
        np.where(outlying[:, None, None], effects.variances, shrunk_variances),
    )
