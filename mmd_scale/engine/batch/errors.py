"""The covariance of each set's estimate, with the corrections of ``engine.small_sample``."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.engine.batch.solving import Solved, diagonal, inverted
from mmd_scale.engine.estimation import small_sample
from mmd_scale.types import Array


class Errors(NamedTuple):
    """The last three are those of a ``SmallSampleCorrection``."""

    covariance: Array
    rows: Array
    strength: Array
    widening: Array


def corrected(found: Solved) -> Errors:
    losses, inverse, n = found.losses, found.inverse, found.losses.sets.x.shape[1]
    model, size = losses.law.model, losses.law.model.space.size
    plain = inverse @ found.spread @ inverse / n
    covariance = inverse @ _for_coefficients(found) @ inverse / n if model.coefficients else plain
    rows = bulk = n * (1 - np.clip(losses.contamination.share(found.thetas), 0, 1))
    if ideal := losses.ideal(found.thetas):
        near = ideal.near(found.thetas)
        influence = near.scores @ inverse[..., :size]
        rows = np.minimum(rows, n * small_sample.steadiness(influence, ideal.sets.weights))
    strength = small_sample.strength_for(rows)
    if ideal and strength.any():
        own = inverted(ideal.hessian(found.thetas))
        gap = own @ ideal.spread(near) @ own / n - covariance
        covariance = covariance + (strength * small_sample.trust_in_law(model))[:, None, None] * gap
    factor = 1 + strength * (small_sample.inflation(model, bulk, size, bool(ideal)) - 1)
    covariance = covariance * factor[:, None, None]
    widening = np.sqrt(diagonal(covariance) / diagonal(plain)).max(axis=1)
    return Errors(covariance, rows, strength, np.where(strength > 0, widening, 1.0))


def _for_coefficients(found: Solved) -> Array:
    losses, n = found.losses, found.losses.sets.x.shape[1]
    k = losses.law.model.coefficients

    def gain(thetas: Array) -> Array:
        hessian, spread = losses.hessian(thetas), losses.spread(losses.near(thetas))
        return diagonal(inverted(hessian[:, :k, :k]) @ spread[:, :k, :k]).sum(axis=1) / 2

    slope = small_sample.bias_slope(gain, found.thetas, k, n)
    return found.spread * n / (n - k) + slope[:, :, None] * slope[:, None] / n
