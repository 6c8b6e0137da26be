"""A kernel smoothed by a normal law, in closed form."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.kernels.kernel import Kernel
from mmd_scale.types import Array


def smoothed_gaussians(kernel: Kernel, variance: Array, d: int = 1) -> tuple[Array, Array]:
    """Return the heights and rates of the Gaussians that add up to E k(x, Y), on a new last axis.

    Y is normal in d columns, each with the given variance.
    """
    rates, shares = kernel.as_gaussians()
    widening = 1 + 2 * rates * variance[..., None]
    return shares * widening ** (-d / 2), rates / widening


def normal_terms(
    kernel: Kernel, gap: Array, variance: Array, order: int
) -> tuple[list[Any], list[Any]]:
    """Return E k(Y, Y') and E k(x, Y) for a normal Y in one column, with derivatives to an order.

    ``gap`` is x less the mean. Each list is as for ``smoothed``.
    """
    between_draws = smoothed(kernel, np.zeros_like(variance), 2 * variance, order)
    # Y - Y' does not depend on the mean, so the derivatives in t, (t, t) and (t, phi) are 0.
    between_draws = [0.0 if k in (1, 3, 4) else part for k, part in enumerate(between_draws)]
    return between_draws, smoothed(kernel, np.clip(gap, -1e30, 1e30), variance, order)


def smoothed(kernel: Kernel, gap: Array, variance: Array, order: int) -> list[Any]:
    """Return E k(x, Y) for a normal Y, and its derivatives in the mean t and the log deviation phi.

    They are in the order t, phi, (t, t), (t, phi) and (phi, phi). By the heat equation, one
    derivative in phi is the variance times two in t.
    """
    total: list[Any] = []
    square = gap * gap
    heights, rates = (np.moveaxis(each, -1, 0) for each in smoothed_gaussians(kernel, variance))
    for height, rate in zip(heights, rates, strict=True):
        # The floor keeps exp on its fast path, and the products clear of subnormal numbers.
        value = np.exp(np.maximum(square * -rate, -300.0))
        value *= height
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
