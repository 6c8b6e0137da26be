"""A kernel smoothed by a normal law, in closed form."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from mmd_scale.kernels.kernel import Kernel
from mmd_scale.types import Array

#: The exponent at which a Gaussian, 1e-130, is as good as 0, and its square is not yet subnormal.
LARGEST_EXPONENT = 300.0
#: A gap in bandwidths at which every Gaussian is 0, and whose low powers are still finite.
LARGEST_GAP = 1e30


def smoothed_gaussians(kernel: Kernel, variance: Array, d: int = 1) -> tuple[Array, Array]:
    """Return the heights and rates of the Gaussians that add up to E k(x, Y), on a new last axis.

    Y is normal in d columns, each with the given variance.
    """
    rates, shares = kernel.as_gaussians()
    widening = 1 + 2 * rates * variance[..., None]
    return shares * widening ** (-d / 2), rates / widening


class Radial(NamedTuple):
    """E k(x, Y) for Y ~ N(mean, sigma^2 I), and its derivatives in the mean and phi = log sigma.

    With u for x less the mean, the gradient in the mean is ``pull`` u, and the Hessian in it is
    ``curvature`` uu' - ``pull`` I. The derivative of that gradient in phi is ``pull_by_phi`` u.
    Derivatives past the order that was asked for are 0.
    """

    value: Array
    pull: Any = 0.0
    by_phi: Any = 0.0
    curvature: Any = 0.0
    pull_by_phi: Any = 0.0
    by_phi_twice: Any = 0.0


def radial(kernel: Kernel, squares: Array, variance: Array, d: int, order: int) -> Radial:
    """Return E k(x, Y) at squared distances from Y's mean in d columns, with its derivatives.

    By the heat equation, one derivative in phi is the variance times the Laplacian in the mean.
    """
    total: list[Any] = []
    heights, rates = smoothed_gaussians(kernel, variance, d)
    for k in range(rates.shape[-1]):
        height, rate = heights[..., k], rates[..., k]
        # The limit keeps exp on its fast path, and the products clear of subnormal numbers.
        exponent = np.minimum(squares * rate, LARGEST_EXPONENT)
        value = np.exp(-exponent)
        value *= exponent < LARGEST_EXPONENT
        value *= height
        parts = [value]
        if order:
            pull = value * (2 * rate)
            by_phi = (2 * variance) * (exponent - d / 2) * pull
            parts += [pull, by_phi]
        if order > 1:
            curvature = pull * (2 * rate)
            quartic = (4 * exponent - 4 * (d + 2)) * exponent + d * (d + 2)
            pull_by_phi = variance * (2 * exponent - (d + 2)) * curvature
            parts += [curvature, pull_by_phi, 2 * by_phi + variance**2 * quartic * curvature]
        total = [old + new for old, new in zip(total, parts, strict=True)] if total else parts
    return Radial(*total)


def normal_terms(
    kernel: Kernel, gap: Array, variance: Array, order: int
) -> tuple[list[Any], list[Any]]:
    """Return E k(Y, Y') and E k(x, Y) for a normal Y in one column, with derivatives to an order.

    ``gap`` is x less the mean t, and phi is the log of Y's standard deviation. Each list starts
    with the value. Order 1 adds the derivatives in t and phi, and order 2 those in (t, t),
    (t, phi) and (phi, phi) too.
    """
    gap = np.clip(gap, -LARGEST_GAP, LARGEST_GAP)
    squares = gap * gap
    a = radial(kernel, np.zeros_like(variance), 2 * variance, 1, order)
    g = radial(kernel, squares, variance, 1, order)
    between_draws: list[Any] = [a.value]
    with_rows = [g.value]
    if order:
        between_draws += [0.0, a.by_phi]
        with_rows += [g.pull * gap, g.by_phi]
    if order > 1:
        between_draws += [0.0, 0.0, a.by_phi_twice]
        with_rows += [g.curvature * squares - g.pull, g.pull_by_phi * gap, g.by_phi_twice]
    return between_draws, with_rows
