"""Linear regression of the logarithm, on whose scale the kernel and its bandwidth are too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.families.responses.base import LOG, Scales, Terms
from mmd_scale.families.responses.normal import Normal
from mmd_scale.types import Array


class LogNormal(Normal):
    name, link, extra, support = "lognorm", LOG, "s", "positive"

    def inside(self, y: Array) -> Array:
        return y > 0

    def draw(self, rng: np.random.Generator, mean: Array, extra: Any) -> Array:
        return mean * np.exp(extra * rng.standard_normal(np.shape(mean)))

    def law(self, mean: Array, extra: Any) -> Any:
        from scipy import stats

        return stats.lognorm(extra, scale=mean)

    def expected(self, mean: Array, extra: Any) -> Array:
        return mean * np.exp(extra**2 / 2)

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        logs = np.where(y > 0, np.log(np.maximum(y, 1e-300)) - scales.shift, -1e30)
        return super().terms(scales, logs, t, phi, order)

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> float:
        return super().bandwidth(rule, residuals, {"scale": fixed["s"]} if "s" in fixed else {})

    def origin(self, shift: float) -> float:
        return 0.0

    def noiseless(self, y: Array) -> float:
        return 1e-3
