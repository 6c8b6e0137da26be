"""Quick distribution functions and log densities, where SciPy takes milliseconds for a point.

Each takes the points z, of shape (batch, m), and the law's shape parameters, each of shape
(batch, 1). It returns a value for each point.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import special, stats

from mmd_scale.types import Array

# Tanh-sinh quadrature on (0, 1), which copes with an integrand that is singular at the ends.
# Its outermost nodes are within 1e-12 of 0 and 1.
_T = np.linspace(-2.9, 2.9, 161)
_NODES = special.expit(np.pi * np.sinh(_T))
_WEIGHTS = np.cosh(_T) * _NODES * (1 - _NODES)
_WEIGHTS /= _WEIGHTS.sum()
# The same rule with every other node, for integrands that are smoother.
_COARSE_NODES, _COARSE_WEIGHTS = _NODES[::2], _WEIGHTS[::2] / _WEIGHTS[::2].sum()
# From this sample size, a Kolmogorov-Smirnov statistic's asymptotic law is right to 5e-4.
_ASYMPTOTIC_FROM = 60
# The cap on alpha / |alpha - 1| in a stable law. Near alpha = 1 the integrand would otherwise be a
# step, which the nodes cannot resolve.
_LARGEST_POWER = 25.0
# The logarithms of the least and the greatest range of normals that are tabulated: 1e-6 and 16.
_LOG_RANGES = -14, 2.8
# With more uniform variables than this, Irwin and Hall's alternating sum loses too many digits.
_MOST_EXACT_TERMS = 25
# The cap on the noncentral F law's shapes. Data could not tell larger ones apart.
_LARGEST_SHAPE = 3e3
_LARGEST_BESSEL_ARGUMENT = 1e9  # SciPy's kve gives NaN a little beyond this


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
    for U uniform on (-pi / 2, pi / 2) and W exponential. c changes its sign at U = -tilt. Given U,
    the chance has a closed form, which is integrated over the values of U that give z's sign.
    """
    if abs(alpha - 1) < 5e-7:  # the formula is singular at 1
        alpha = alpha + 1e-6
    skew = beta * np.tan(np.pi * alpha / 2)
    tilt = np.arctan(skew) / alpha
    if stats.levy_stable.parameterization == "S0":
        z = z + skew
    power = np.sign(alpha - 1) * min(alpha / abs(alpha - 1), _LARGEST_POWER)
    chances = np.full(len(z), 0.5 - tilt / np.pi)  # that of a negative value, to begin with
    for side in (1, -1):
        span = max(np.pi / 2 + side * tilt, 0.0)
        on_side = side * z > 0
        u = span * _NODES - side * tilt
        angle = alpha * span * _NODES
        log_c = np.log1p(skew**2) / 2 - np.log(np.abs(np.cos(u)))
        log_c = (log_c + (1 - alpha) * np.log(np.abs(np.cos(u - angle)))) / alpha
        log_c += np.log(np.abs(np.sin(angle)))
        # This W gives exactly z. Beyond the clip, the chance of a larger W is as good as 1 or 0.
        log_w = np.clip(power * (np.log(side * z[on_side, None]) - log_c), -40, 6)
        larger_w = np.exp(-np.exp(log_w))
        between_0_and_z = (1 - larger_w) if power > 0 else larger_w
        chances[on_side] += side * span / np.pi * (between_0_and_z @ _WEIGHTS)
    return chances


@functools.lru_cache(maxsize=64)
def _normal_range(k: float) -> Any:
    """Return the distribution function of the range of k normals, as a spline in the log range.

    It is the chance that the other k - 1 lie within the range of the least, averaged over that.
    """
    from scipy.interpolate import CubicSpline

    low, high = _LOG_RANGES
    # The knots are closer among the ranges that are common.
    log_ranges = np.r_[np.linspace(low, -1.2, 30), np.linspace(-1, high, 70)]
    above = _COARSE_NODES ** (1 / k)  # one normal's chance of lying above the least
    within = 1 - special.ndtr(special.ndtri(above) - np.exp(log_ranges)[:, None]) / above
    chances = np.nan_to_num(np.maximum(within, 0) ** (k - 1)) @ _COARSE_WEIGHTS
    return CubicSpline(log_ranges, chances)


@_by_row
def studentized_range(z: Array, k: float, df: float) -> Array:
    """Return the distribution function of the studentized range of k normal variables."""
    log_sd = np.log(2 * special.gammaincinv(df / 2, _COARSE_NODES) / df) / 2
    given_sd = _normal_range(k)(np.clip(np.log(z)[:, None] + log_sd, *_LOG_RANGES))
    return given_sd @ _COARSE_WEIGHTS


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
        he3, he5, he7 = (special.eval_hermitenorm(degree, x) for degree in (3, 5, 7))
        return special.ndtr(x) + stats.norm.pdf(x) * (he3 / 20 - (he5 / 105 + he7 / 800) / n) / n
    k = np.arange(n // 2 + 1)
    powers = np.maximum(np.minimum(z, n - z)[:, None] - k, 0) ** n
    tail = powers @ ((-1) ** k * special.comb(n, k)) / special.gamma(n + 1)
    return np.where(z < n / 2, tail, 1 - tail)


@_by_row
def noncentral_t(z: Array, df: float, nc: float) -> Array:
    """Return the distribution function of the noncentral t law."""
    sd = np.sqrt(2 * special.gammaincinv(df / 2, _COARSE_NODES) / df)
    return special.ndtr(z[:, None] * sd - nc) @ _COARSE_WEIGHTS


def noncentral_f(z: Array, *shapes: Array) -> Array:
    """Return the log density of the noncentral F law, with its shapes capped.

    SciPy's series does not end for very large shapes.
    """
    return stats.ncf.logpdf(z, *(np.minimum(shape, _LARGEST_SHAPE) for shape in shapes))


def generalised_hyperbolic(z: Array, p: Array, a: Array, b: Array) -> Array:
    """Return the log density of the generalised hyperbolic law, up to a constant."""
    r = np.hypot(1, z)
    scaled_bessel = special.kve(p - 0.5, np.minimum(a * r, _LARGEST_BESSEL_ARGUMENT))
    return b * z - a * r + np.log(scaled_bessel) + (p - 0.5) * np.log(r)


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
