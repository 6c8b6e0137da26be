"""Distribution functions of the families whose density SciPy takes milliseconds a point for.

Each takes points (batch, m) and shapes (batch, 1).
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import special, stats

from mmd_scale.types import Array

# The tanh-sinh rule on (0, 1), which follows an integrand that is singular at the ends.
_T = np.linspace(-2.9, 2.9, 161)
_LEVELS = special.expit(np.pi * np.sinh(_T))
_SHARES = np.cosh(_T) * _LEVELS * (1 - _LEVELS) / (np.cosh(_T) * _LEVELS * (1 - _LEVELS)).sum()
_ASYMPTOTIC_FROM = 60  # rows of a Kolmogorov-Smirnov statistic; then it is right to 5e-4


def _by_row(function: Any) -> Any:
    @functools.wraps(function)
    def each(z: Array, *shapes: Array) -> Array:
        return np.array([function(*row) for row in zip(z, *(s[:, 0] for s in shapes), strict=True)])

    return each


@_by_row
def stable(z: Array, alpha: float, beta: float) -> Array:
    """A stable variable is c(U) W^(1 - 1/alpha), for a uniform U and an exponential W.

    That is the formula of Chambers, Mallows and Stuck (1976). c changes its sign at U = -tilt.
    """
    alpha = alpha + 1e-6 * (abs(alpha - 1) < 5e-7)
    skew = beta * np.tan(np.pi * alpha / 2)
    tilt = np.arctan(skew) / alpha
    if stats.levy_stable.parameterization == "S0":
        z = z + skew
    # Near alpha = 1 the law given U is all but a point. A least width keeps the sum smooth.
    power = np.sign(alpha - 1) * min(alpha / abs(alpha - 1), 25.0)
    total = np.full(len(z), 0.5 - tilt / np.pi)
    for side in (1, -1):
        span, own = max(np.pi / 2 + side * tilt, 0.0), side * z > 0
        u = span * _LEVELS - side * tilt
        angle = alpha * span * _LEVELS
        logs = np.log1p(skew**2) / 2 - np.log(np.abs(np.cos(u)))
        logs = (logs + (1 - alpha) * np.log(np.abs(np.cos(u - angle)))) / alpha
        logs += np.log(np.abs(np.sin(angle)))
        beyond = np.exp(-np.exp(np.clip(power * (np.log(side * z[own, None]) - logs), -40, 6)))
        total[own] += side * span / np.pi * (((1 - beyond) if power > 0 else beyond) @ _SHARES)
    return total


@functools.lru_cache(maxsize=64)
def _normal_range(k: float) -> Any:
    """The distribution function of the range of k normal variables, by its logarithm."""
    from scipy.interpolate import CubicSpline

    logs = np.r_[np.linspace(-14, -1.2, 30), np.linspace(-1, 2.8, 70)]
    above = _LEVELS[::2] ** (1 / k)  # the chance of lying above the least one
    within = 1 - special.ndtr(special.ndtri(above) - np.exp(logs)[:, None]) / above
    table = np.nan_to_num(np.maximum(within, 0) ** (k - 1)) @ (_SHARES[::2] / _SHARES[::2].sum())
    return CubicSpline(logs, table)


@_by_row
def studentized_range(z: Array, k: float, df: float) -> Array:
    log_sd = np.log(2 * special.gammaincinv(df / 2, _LEVELS[::2]) / df) / 2
    given = _normal_range(k)(np.clip(np.log(z)[:, None] + log_sd, -14, 2.8))
    return given @ (_SHARES[::2] / _SHARES[::2].sum())


@_by_row
def one_sided_ks(z: Array, n: float) -> Array:
    if n < _ASYMPTOTIC_FROM:
        return 1 - special.smirnov(int(n), z)
    exponent = (6 * n * z + 1) ** 2 / (18 * n)
    return 1 - np.exp(-exponent) * (1 - (2 * exponent**2 - 4 * exponent - 1) / (18 * n))


@_by_row
def two_sided_ks(z: Array, n: float) -> Array:
    if n < _ASYMPTOTIC_FROM:
        return stats.kstwo.cdf(z, n)
    x = z * np.sqrt(n)
    return 1 - special.kolmogorov(x + 1 / (6 * np.sqrt(n)) + (x - 1) / (4 * n))


@_by_row
def irwin_hall(z: Array, n: float) -> Array:
    """The alternating sum, from the nearer end. Where that would cancel, Edgeworth's series."""
    if n > 25:
        x = (z - n / 2) / np.sqrt(n / 12)
        he = [special.eval_hermitenorm(k, x) for k in (3, 5, 7)]
        return (
            special.ndtr(x) + stats.norm.pdf(x) * (he[0] / 20 - (he[1] / 105 + he[2] / 800) / n) / n
        )
    k = np.arange(n // 2 + 1)
    powers = np.maximum(np.minimum(z, n - z)[:, None] - k, 0) ** n
    tail = powers @ ((-1) ** k * special.comb(n, k)) / special.gamma(n + 1)
    return np.where(z < n / 2, tail, 1 - tail)


@_by_row
def noncentral_t(z: Array, df: float, nc: float) -> Array:
    sd = np.sqrt(2 * special.gammaincinv(df / 2, _LEVELS[::2]) / df)
    return special.ndtr(z[:, None] * sd - nc) @ (_SHARES[::2] / _SHARES[::2].sum())


def noncentral_f(z: Array, *shapes: Array) -> Array:
    """SciPy's series has no end for shapes past any that data could tell apart."""
    return stats.ncf.logpdf(z, *(np.minimum(shape, 3e3) for shape in shapes))


def generalised_hyperbolic(z: Array, p: Array, a: Array, b: Array) -> Array:
    """The log density, up to a constant."""
    r = np.hypot(1, z)
    return (
        b * z - a * r + np.log(special.kve(p - 0.5, np.minimum(a * r, 1e9))) + (p - 0.5) * np.log(r)
    )


LOG_DENSITIES = {"genhyperbolic": generalised_hyperbolic, "ncf": noncentral_f}
DISTRIBUTION_FUNCTIONS = {
    "nct": noncentral_t,
    "irwinhall": irwin_hall,
    "levy_stable": stable,
    "studentized_range": studentized_range,
    "ksone": one_sided_ks,
    "kstwo": two_sided_ks,
}
