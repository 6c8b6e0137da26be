"""Linear regression with Student's errors, which are a mixture of normal ones."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import polygamma, softmax

from mmd_scale.families.responses.base import Scales, Terms
from mmd_scale.families.responses.normal import Normal
from mmd_scale.kernels.smoothing import smoothed
from mmd_scale.types import Array

# Even steps in the logarithm of the variance, in its own deviations. From 2 degrees of freedom
# the sum is right to 1e-5.
_NODES = np.arange(-5.0, 11, 0.7)


class Student(Normal):
    name, shape_name, cost = "t", "df", 300.0

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        half = np.clip(self.shape, 0.2, 1e6) / 2
        logs = np.minimum(np.sqrt(polygamma(1, half)) * _NODES, 100)
        shares = softmax(-half * (logs + np.expm1(-logs)), axis=1)
        variances = np.exp(2 * phi + logs)
        gap = np.clip(y / scales.bandwidth - t, -1e30, 1e30)
        pairs = (variances[:, :, None] + variances[:, None]).reshape(len(phi), -1)
        both = (shares[:, :, None] * shares[:, None]).reshape(pairs.shape)
        a = [
            np.vecdot(part, both)[:, None]
            for part in smoothed(scales.kernel, 0 * pairs, pairs, order)
        ]
        g: list[Any] = [0.0] * len(a)
        for k in np.flatnonzero(shares.max(axis=0) > 1e-9):
            parts = smoothed(scales.kernel, gap, variances[:, k, None], order)
            g = [total + shares[:, k, None] * part for total, part in zip(g, parts, strict=True)]
        return [0.0 if k in (1, 3, 4) else part for k, part in enumerate(a)], g
