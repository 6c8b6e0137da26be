"""Linear regression of the logarithm, on whose scale the kernel and its bandwidth are too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.families.links import LOG
from mmd_scale.families.responses.base import Scales, Terms
from mmd_scale.families.responses.normal import Normal
from mmd_scale.types import Array


class LogNormal(Normal):
    name, link, extra = "lognorm", LOG, "s"

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        logs = np.where(y > 0, np.log(np.maximum(y, 1e-300)) - scales.shift, -1e30)
        return super().terms(scales, logs, t, phi, order)

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> float:
        return super().bandwidth(rule, residuals, {"scale": fixed["s"]} if "s" in fixed else {})

    def origin(self, shift: float) -> float:
        return 0.0

    def noiseless(self, y: Array) -> float:
        return 1e-3
