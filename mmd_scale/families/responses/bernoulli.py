"""Logistic regression. Under any kernel its loss is the Brier score."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.families.links import LOGIT
from mmd_scale.families.responses.base import ResponseFamily, Scales, Start, Terms
from mmd_scale.types import Array


class Bernoulli(ResponseFamily):
    name, link, cost, discrete = "bernoulli", LOGIT, 20.0, True

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        """With c = 1 - k(0, 1): a = 1 - 2 c p (1 - p), and g = 1 - c P(Y is not y)."""
        c, sign, eta = 1 - scales.kernel(np.array(scales.bandwidth**-2.0)), 2 * y - 1, scales.eta(t)
        odds = np.exp(np.clip(sign * eta, -300.0, 300.0))  # vectorised, as SciPy's expit is not
        other = 1 / (1 + odds)
        variance = other * (other * odds)
        a, g = [1 - 2 * c * variance], [1 - c * other]
        if order:
            slope, bend = c * variance, c * variance * sign * (2 * other - 1)
            a += [-2 * bend, 0.0, -2 * slope * (1 - 6 * variance), 0.0, 0.0][: 3 * order - 1]
            g += [sign * slope, 0.0, sign * bend, 0.0, 0.0][: 3 * order - 1]
        return scales.in_t((a, g))

    def outcomes(self, mean: Array) -> tuple[Array, Array] | None:
        return np.arange(2.0), np.column_stack([1 - mean, mean])

    def centre(self, linked: Array) -> float:
        return 0.0

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> float:
        return 1.0

    def unit(self, start: Start) -> float:
        return 1.0
