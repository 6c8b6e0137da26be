"""Quick distribution functions and log densities, where SciPy takes milliseconds for a point.

Each takes points (batch, m) and shapes (batch, 1).
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import special, stats

from mmd_scale.types import Array

# The tanh-sinh rule on (0, 1), which follows an integrand that is singular at the ends.
# ``_LEVELS`` are its nodes and ``_SHARES`` its weights.
_T = np.linspace(-2.9, 2.9, 161)
_LEVELS = special.expit(np.pi * np.sinh(_T))
_SHARES = np.cosh(_T) * _LEVELS * (1 - _LEVELS) / (np.cosh(_T) * _LEVELS * (1 - _LEVELS)).sum()
_ASYMPTOTIC_FROM = 60  # rows of a Kolmogorov-Smirnov statistic; then it is right to 5e-4
# The same rule with every other node, for integrands that are smoother.
_FEWER_LEVELS, _FEWER_SHARES = _LEVELS[::2], _SHARES[::2] / _SHARES[::2].sum()
# Near alpha = 1 a stable law given U is all but a point. This cap on its power smooths the sum.
_SHARPEST = 25.0
_LOG_RANGES = -14, 2.8  # of normal variables, from a range of 1e-6 to one of 16
_MOST_EXACT_TERMS = 25  # uniform variables, past which the alternating sum loses too many digits
_LARGEST_SHAPE = 3e3  # of the noncentral F law, past any that data could tell apart


def _by_row(function: Any) -> Any:
    """Return a function of a batch, from one that takes one row of points and scalar shapes."""

    @functools.wraps(function)
    def batched(z: Array, *shapes: Array) -> Array:
        return np.array([function(*row) for row in zip(z, *(s[:, 0] for s in shapes), strict=True)])

    return batched


@_by_row
def stable(z: Array, alpha: float, beta: float) -> Array:
    """Return the distribution function of the stable law.

    By the formula of Chambers, Mallows and Stuck (1976), a stable variable is c(U) W^(1 - 1/alpha),
    for a uniform U and an exponential W. c changes its sign at U = -tilt.
    """
    if abs(alpha - 1) < 5e-7:  # the formula is singular at 1
        alpha = alpha + 1e-6
    skew = beta * np.tan(np.pi * alpha / 2)
    tilt = np.arctan(skew) / alpha
    if stats.levy_stable.parameterization == "S0":
        z = z + skew
    power = np.sign(alpha - 1) * min(alpha / abs(alpha - 1), _SHARPEST)
    total = np.full(len(z), 0.5 - tilt / np.pi)
    for side in (1, -1):
        span = max(np.pi / 2 + side * tilt, 0.0)
        on_side = side * z > 0
        u = span * _LEVELS - side * tilt
        angle = alpha * span * _LEVELS
        logs = np.log1p(skew**2) / 2 - np.log(np.abs(np.cos(u)))
        logs = (logs + (1 - alpha) * np.log(np.abs(np.cos(u - angle)))) / alpha
        logs += np.log(np.abs(np.sin(angle)))
        beyond = np.exp(-np.exp(np.clip(power * (np.log(side * z[on_side, None]) - logs), -40, 6)))
        total[on_side] += side * span / np.pi * (((1 - beyond) if power > 0 else beyond) @ _SHARES)
    return total


@functools.lru_cache(maxsize=64)
def _normal_range(k: float) -> Any:
    """Return the distribution function of the range of k normals, as a spline in the log range."""
    from scipy.interpolate import CubicSpline

    low, high = _LOG_RANGES
    logs = np.r_[np.linspace(low, -1.2, 30), np.linspace(-1, high, 70)]  # denser in the bulk
    above = _FEWER_LEVELS ** (1 / k)  # the chance of lying above the least one
    within = 1 - special.ndtr(special.ndtri(above) - np.exp(logs)[:, None]) / above
    table = np.nan_to_num(np.maximum(within, 0) ** (k - 1)) @ _FEWER_SHARES
    return CubicSpline(logs, table)


@_by_row
def studentized_range(z: Array, k: float, df: float) -> Array:
    """Return the distribution function of the studentized range of k normal variables."""
    log_sd = np.log(2 * special.gammaincinv(df / 2, _FEWER_LEVELS) / df) / 2
    given_sd = _normal_range(k)(np.clip(np.log(z)[:, None] + log_sd, *_LOG_RANGES))
    return given_sd @ _FEWER_SHARES


@_by_row
def one_sided_ks(z: Array, n: float) -> Array:
    """Return the distribution function of the one-sided Kolmogorov-Smirnov statistic of n rows."""
    if n < _ASYMPTOTIC_FROM:
        return 1 - special.smirnov(int(n), z)
    exponent = (6 * n * z + 1) ** 2 / (18 * n)
    return 1 - np.exp(-exponent) * (1 - (2 * exponent**2 - 4 * exponent - 1) / (18 * n))


@_by_row
def two_sided_ks(z: Array, n: float) -> Array:
    """Return the distribution function of the two-sided Kolmogorov-Smirnov statistic of n rows."""
    if n < _ASYMPTOTIC_FROM:
        return stats.kstwo.cdf(z, n)
    x = z * np.sqrt(n)
    return 1 - special.kolmogorov(x + 1 / (6 * np.sqrt(n)) + (x - 1) / (4 * n))


@_by_row
def irwin_hall(z: Array, n: float) -> Array:
    """Return the distribution function of the sum of n uniform variables.

    It is the alternating sum from the nearer end or, where that would cancel, Edgeworth's series.
    """
    if n > _MOST_EXACT_TERMS:
        x = (z - n / 2) / np.sqrt(n / 12)
        hermite = [special.eval_hermitenorm(k, x) for k in (3, 5, 7)]
        return (
            special.ndtr(x)
            + stats.norm.pdf(x) * (hermite[0] / 20 - (hermite[1] / 105 + hermite[2] / 800) / n) / n
        )
    k = np.arange(n // 2 + 1)
    powers = np.maximum(np.minimum(z, n - z)[:, None] - k, 0) ** n
    tail = powers @ ((-1) ** k * special.comb(n, k)) / special.gamma(n + 1)
    return np.where(z < n / 2, tail, 1 - tail)


@_by_row
def noncentral_t(z: Array, df: float, nc: float) -> Array:
    """Return the distribution function of the noncentral t law."""
    sd = np.sqrt(2 * special.gammaincinv(df / 2, _FEWER_LEVELS) / df)
    return special.ndtr(z[:, None] * sd - nc) @ _FEWER_SHARES


def noncentral_f(z: Array, *shapes: Array) -> Array:
    """Return the log density of the noncentral F law, with its shapes capped.

    SciPy's series does not end for very large shapes.
    """
    return stats.ncf.logpdf(z, *(np.minimum(shape, _LARGEST_SHAPE) for shape in shapes))


def generalised_hyperbolic(z: Array, p: Array, a: Array, b: Array) -> Array:
    """Return the log density of the generalised hyperbolic law, up to a constant."""
    r = np.hypot(1, z)
    return (
        b * z - a * r + np.log(special.kve(p - 0.5, np.minimum(a * r, 1e9))) + (p - 0.5) * np.log(r)
    )


#: What is inverted for quantiles in place of SciPy's own functions, by the family's name.
LOG_DENSITIES = {"genhyperbolic": generalised_hyperbolic, "ncf": noncentral_f}
DISTRIBUTION_FUNCTIONS = {
    "nct": noncentral_t,
    "irwinhall": irwin_hall,
    "levy_stable": stable,
    "studentized_range": studentized_range,
    "ksone": one_sided_ks,
    "kstwo": two_sided_ks,
}
