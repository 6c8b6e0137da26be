"""Linear regression, in closed form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mmd_scale.families.links import IDENTITY
from mmd_scale.families.responses.base import ResponseFamily, Scales, Start, Terms
from mmd_scale.kernels.smoothing import normal_terms
from mmd_scale.types import Array


class Normal(ResponseFamily):
    """Responses, t and the scale are all in bandwidths from the responses' centre."""

    name, link, cost = "normal", IDENTITY, 5.0
    extra: ClassVar[str | None] = "scale"
    stackable = True

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        return normal_terms(scales.kernel, y / scales.bandwidth - t, np.exp(2 * phi), order)

    def residuals(self, y: Array, mean: Array, on_link: Array) -> Array:
        return on_link

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> Any:
        by_rule = super().bandwidth(rule, residuals, fixed)
        known = (rule == "robust") | ~residuals.any(axis=-1)
        return np.where(known, fixed.get("scale", by_rule), by_rule)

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
