"""Linear regression, in closed form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mmd_scale.kernels import Kernel
from mmd_scale.regression.families.base import IDENTITY, ResponseFamily, Scales, Start, Terms
from mmd_scale.types import Array


class Normal(ResponseFamily):
    """Responses, t and the scale are all in bandwidths from the responses' centre."""

    name, link, support, cost = "normal", IDENTITY, "real", 5.0
    extra: ClassVar[str | None] = "scale"

    def inside(self, y: Array) -> Array:
        return np.isfinite(y)

    def draw(self, rng: np.random.Generator, mean: Array, extra: Any) -> Array:
        return rng.normal(mean, extra)

    def law(self, mean: Array, extra: Any) -> Any:
        from scipy import stats

        return stats.norm(mean, extra)

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        gap, variance = np.clip(y / scales.bandwidth - t, -1e30, 1e30), np.exp(2 * phi)
        a = smoothed(scales.kernel, 0 * phi, 2 * variance, order)
        g = smoothed(scales.kernel, gap, variance, order)
        return [0.0 if k in (1, 3, 4) else part for k, part in enumerate(a)], g

    def residuals(self, y: Array, eta: Array, on_link: Array) -> Array:
        return on_link

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> float:
        if "scale" in fixed and (rule == "robust" or not residuals.any()):
            return float(fixed["scale"])
        return super().bandwidth(rule, residuals, fixed)

    def origin(self, shift: float) -> float:
        return shift

    def unit(self, start: Start) -> float:
        return start.bandwidth

    def extra_unit(self, bandwidth: float) -> float:
        return bandwidth

    def extra_start(self, start: Start) -> float:
        return start.sigma / start.bandwidth

    def noiseless(self, y: Array) -> float:
        return 1e-3 * float(np.std(y))


def smoothed(kernel: Kernel, gap: Array, variance: Array, order: int) -> list[Any]:
    """By the heat equation, a derivative in phi is the variance times two in t."""
    total: list[Any] = []
    square = gap * gap
    for s, share in zip(*kernel.as_gaussians(), strict=True):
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
