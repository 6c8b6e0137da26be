"""Successes out of each row's own number of trials, by summing over the counts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit, gammaln

from mmd_scale.arrays import cuts
from mmd_scale.families.links import LOGIT
from mmd_scale.families.responses.base import ResponseFamily, Scales, Start, Terms
from mmd_scale.types import Array

_LONGEST = 512  # counts in a sum. A wider law is summed over every second one, or fewer.


class Binomial(ResponseFamily):
    name, link, cost = "binom", LOGIT, 1500.0
    discrete = takes_trials = True

    def count_moments(self, mean: Array) -> tuple[Array, Array] | None:
        return self.trials * mean, np.sqrt(self.trials * mean * (1 - mean))

    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        if np.any((self.trials < 1) | (self.trials % 1 > 0)):
            raise ValueError("trials must be whole numbers, of at least 1")
        y, n, eta = (
            a.ravel() for a in np.broadcast_arrays(y, self.trials, np.clip(scales.eta(t), -30, 30))
        )
        deviation = np.sqrt(n * expit(eta) * expit(-eta))
        span = np.minimum(13 * deviation + 12, n + 1)
        # A smooth sum loses nothing by steps of under half of its features' width.
        smooth = (
            np.minimum(deviation, scales.bandwidth * scales.kernel.rate**-0.5)
            / 3
            * scales.kernel.smooth
        )
        stride = 2 ** np.floor(np.log2(np.maximum(np.maximum(smooth, 2 * span / _LONGEST), 1)))
        size = np.ceil(1.3 ** np.ceil(np.log(span / stride) / np.log(1.3)))
        out, kinds = np.zeros((2, 3, len(y))), stride * 4 * _LONGEST + size
        for kind in np.unique(kinds):
            group = np.flatnonzero(kinds == kind)
            steps = stride[group[0]] * np.arange(size[group[0]])
            for some in (group[cut] for cut in cuts(len(group), 16 * len(steps))):
                out[..., some] = _sums(scales, steps, *(a[some, None] for a in (y, n, eta)))
        a, g = (
            [v, d, 0.0, dd, 0.0, 0.0][: max(3 * order, 1)]
            for v, d, dd in out.reshape(2, 3, *t.shape)
        )
        return scales.in_t((a, g))

    def most_trusted(self, residuals: Array) -> int:
        return int(np.abs(residuals).mean(axis=0).argmin())

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> float:
        return max(super().bandwidth(rule, residuals, fixed), 1.0)

    def unit(self, start: Start) -> float:
        return 1 / start.bandwidth


def _sums(scales: Scales, steps: Array, y: Array, n: Array, eta: Array) -> Array:
    """a and g, each with two derivatives in eta."""

    def k(gaps: Array) -> Array:
        return scales.kernel(
            np.minimum(np.minimum(np.abs(gaps) / scales.bandwidth, 1e50) ** 2, scales.kernel.far)
        )

    counts = (
        np.clip(np.round(n * expit(eta) - steps[-1] / 2), 0, np.maximum(n - steps[-1], 0)) + steps
    )
    log = counts * eta - gammaln(counts + 1) - gammaln(np.maximum(n - counts, 0) + 1)
    log = np.where(counts <= n, log, -np.inf)
    mass = np.exp(np.maximum(log - log.max(axis=1, keepdims=True), -200))
    mass /= mass.sum(axis=1, keepdims=True)
    score = counts - np.vecdot(mass, counts)[:, None]
    signed = np.array([mass, mass * score, mass * (score**2 - np.vecdot(mass, score**2)[:, None])])
    smoothed = signed[:2] @ k(steps[:, None] - steps)
    a = np.vecdot(signed, smoothed[0]) * [[1], [2], [2]]
    a[2] += 2 * np.vecdot(signed[1], smoothed[1])
    return np.array([a, np.vecdot(signed, k(counts - y))])
