"""A row's terms a = E k(Y, Y') and g = E k(y, Y) under each regression family.

They depend on theta through two numbers: t, the linear predictor in theta's units, and phi, the
logarithm of the extra parameter. Each result lists the value; then the derivatives in t and phi;
then those in (t, t), (t, phi) and (phi, phi); as far as the order asks.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import expit

from mmd_scale.models.regression import Regression
from mmd_scale.objectives.response_quadrature import Integrals
from mmd_scale.types import Array

Terms = tuple[list[Any], list[Any]]


def terms(model: Regression, y: Array, t: Array, phi: Array, order: int) -> Terms:
    """``t`` is (batch, n) and ``phi`` (batch, 1). The results broadcast to t's shape."""
    if model.name == "normal":
        return _normal(model, y, t, phi, order)
    eta = model.shift + model.unit * t
    if model.name == "bernoulli":
        both = _bernoulli(model, y, eta, order)
    else:
        integrals = Integrals(model.name, model.frame.kernel, model.gamma)
        y, eta, phi = np.broadcast_arrays(y, eta, phi)
        both = integrals.terms(y, eta, phi, order)
    powers = (0, 1, 0, 2, 1, 0)
    a, g = ([part * model.unit**k for part, k in zip(each, powers, strict=False)] for each in both)
    return a, g


def _normal(model: Regression, y: Array, t: Array, phi: Array, order: int) -> Terms:
    gap, variance = np.clip(y / model.gamma - t, -1e30, 1e30), np.exp(2 * phi)
    a, g = _smoothed(model, 0 * phi, 2 * variance, order), _smoothed(model, gap, variance, order)
    return [0.0 if k in (1, 3, 4) else part for k, part in enumerate(a)], g


def _smoothed(model: Regression, gap: Array, variance: Array, order: int) -> list[Any]:
    """By the heat equation, a derivative in phi is the variance times two in t."""
    total: list[Any] = []
    square = gap * gap
    for s, share in zip(*model.frame.kernel.as_gaussians(), strict=True):
        widening = 1 + 2 * s * variance
        rate = s / widening
        # The floor keeps exp on its fast path, and the products clear of subnormal numbers.
        value = np.exp(np.maximum(square * -rate, -300.0))
        value *= share / np.sqrt(widening)
        parts = [value]
        if order:
            u = np.where(square * rate < 300, 2 * rate * gap, 0.0)
            second = (u * u - 2 * rate) * value
            parts += [u * value, variance * second]
        if order > 1:
            fourth = ((u * u - 12 * rate) * u * u + 12 * rate**2) * value
            third = (u * u - 6 * rate) * u * value
            parts += [second, variance * third, variance * (2 * second + variance * fourth)]
        total = [old + new for old, new in zip(total, parts, strict=True)] if total else parts
    return total


def _bernoulli(model: Regression, y: Array, eta: Array, order: int) -> Terms:
    """With c = 1 - k(0, 1): a = 1 - 2 c p (1 - p), and g = 1 - c P(Y is not y)."""
    c, sign = 1 - model.frame.kernel(np.array(model.gamma**-2.0)), 2 * y - 1
    other = expit(-sign * eta)
    variance = other * expit(sign * eta)
    a, g = [1 - 2 * c * variance], [1 - c * other]
    if order:
        slope, bend = c * variance, c * variance * sign * (2 * other - 1)
        a += [-2 * bend, 0.0, -2 * slope * (1 - 6 * variance), 0.0, 0.0][: 3 * order - 1]
        g += [sign * slope, 0.0, sign * bend, 0.0, 0.0][: 3 * order - 1]
    return a, g
