"""The functions of a normal score z that the kernel's pull on a law is made of.

Under the kernel exp(-(z - z')^2 / width^2), a row's closeness to a standard normal law is
c(z) = exp(-rate z^2 / 2) times a constant that makes its mean 1, with rate = 2 / (width^2 + 2).
A row's *pull* is minus its gradient of the MMD loss in a parameter of that law. For any parameter
it is c(z) times a polynomial, so the basis is c(z) z^m.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import hermite_e
from scipy.special import factorial, factorial2, ndtr

from mmd_scale.regression.observations import FURTHEST, SHORTEST_INTERVAL
from mmd_scale.types import Array

#: The highest power. The kernel damps the next Hermite term to under 1% at any width from 1.4.
DEGREE = 8


def rate_of(width: float) -> float:
    """Return the rate in the closeness exp(-rate z^2 / 2), for a kernel of some width."""
    return 2 / (width**2 + 2)


def at_points(z: Array, width: float, degree: int) -> Array:
    """Return the basis at scores that are cut off, along a new first axis."""
    rate = rate_of(width)
    out = np.empty((degree + 1, *z.shape))
    squares = z * z
    np.exp(squares * (-rate / 2) + math.log1p(rate) / 2, out=out[0])
    out[0] *= squares < FURTHEST**2  # a score that was cut off has no closeness
    for m in range(degree):
        np.multiply(out[m], z, out=out[m + 1])
    return out


def slopes_at_points(values: Array, width: float) -> Array:
    """Return the derivatives in z of all but the last of the functions, from their values."""
    slopes = -rate_of(width) * values[1:]
    for m in range(1, len(slopes)):
        slopes[m] += m * values[m - 1]
    return slopes


class Basis(NamedTuple):
    """The functions' values along a first axis, and any derivatives in a row's two ends.

    ``by_low`` and ``by_high`` are the derivatives in the lower and the upper end of a row's
    interval. An exact score has its whole derivative in ``by_low``, and ``by_high`` is None if all
    are exact. Both are None if no derivatives were asked for.
    """

    values: Array
    by_low: Array | None = None
    by_high: Array | None = None


def over_intervals(
    low: Array, high: Array | None, width: float, degree: int, derivatives: bool = True
) -> Basis:
    """Return the basis at exact scores, and its mean over the interval of any other row.

    The scores must be cut off. The values have the shape (degree + 1, groups, rows).
    """
    wide = np.zeros(1, bool) if high is None else high - low > SHORTEST_INTERVAL
    if high is not None and wide.all():
        return _means(low, high, width, degree, derivatives)
    if derivatives:  # each function's derivative needs the next function
        values = at_points(low, width, degree + 1)
        functions = Basis(values[:-1], slopes_at_points(values, width))
    else:
        functions = Basis(at_points(low, width, degree))
    if high is None or not wide.any():
        return functions
    if derivatives:
        functions = functions._replace(by_high=np.zeros(functions.values.shape))
    means = _means(low[wide], high[wide], width, degree, derivatives)
    for every_row, wide_rows in zip(functions, means, strict=True):
        if every_row is not None:
            every_row[:, wide] = wide_rows
    return functions


def _means(low: Array, high: Array, width: float, degree: int, derivatives: bool) -> Basis:
    """Return the basis's means over intervals of a standard normal score, with any derivatives.

    They are moments of a truncated normal law, each of which follows from the last but one.
    """
    precision = 1 + rate_of(width)
    # An interval above 0 is mirrored into the lower tail, whose masses keep their digits.
    side = np.where(low > 0, -1.0, 1.0)
    start, end = low * side, high * side
    inverse_mass = side / (ndtr(end) - ndtr(start))
    means = np.empty((degree + 1, *low.shape))
    root = precision**0.5
    means[0] = side * inverse_mass * (ndtr(end * root) - ndtr(start * root))
    # Each end's density within the interval, times the basis there.
    ends = np.empty((2, *means.shape))
    for at_end, z in zip(ends, (low, high), strict=True):
        at_end[0] = np.exp(z * z * (-precision / 2) + math.log(precision / (2 * math.pi)) / 2)
        at_end[0] *= inverse_mass
        for m in range(degree if derivatives else degree - 1):
            np.multiply(at_end[m], z, out=at_end[m + 1])
    for m in range(degree):
        edges = ends[0, m] - ends[1, m]
        means[m + 1] = (edges + m * means[m - 1] if m else edges) / precision
    if not derivatives:
        return Basis(means)
    densities = [np.exp(-z * z / 2) * (inverse_mass / math.sqrt(2 * math.pi)) for z in (low, high)]
    return Basis(means, densities[0] * means - ends[0], ends[1] - densities[1] * means)


class Moments(NamedTuple):
    """Matrices that describe the basis up to ``DEGREE``, under a standard normal law."""

    #: Row m - 1 has the coefficients of c(z) z^m less its mean times c(z). A score made of those
    #: functions has mean 0, and is 0 far away.
    centred: Array
    #: Row n - 1 has the coefficients of the pull, where the law's score is Hermite's polynomial n.
    pulls: Array
    #: The mean of the product of each two functions of the basis.
    products: Array
    #: The mean of each function (a row) times each Hermite polynomial from the first (a column).
    with_hermite: Array


@functools.lru_cache(maxsize=16)
def moments(width: float) -> Moments:
    """Return the basis's means under a standard normal law, for a kernel of some width."""
    rate = rate_of(width)
    powers = np.arange(DEGREE + 1)

    def normal_moment(power: Array, precision: float) -> Array:
        """Return the mean of z to some powers, for a normal z of mean 0 and some precision."""
        of_standard_normal = np.where(power % 2, 0, factorial2(np.maximum(power - 1, 1)))
        return of_standard_normal / precision ** (power / 2)

    hermite = np.zeros((DEGREE + 1, DEGREE + 1))
    for n in range(DEGREE + 1):
        hermite[n, : n + 1] = hermite_e.herme2poly(np.eye(n + 1)[n])
    power_sums = powers[:, None] + powers
    centring = np.eye(DEGREE + 1)
    centring[:, 0] -= normal_moment(powers, 1 + rate)
    return Moments(
        centred=centring[1:],
        pulls=(hermite * rate ** (power_sums / 2))[1:] @ centring,
        products=normal_moment(power_sums, 1 + 2 * rate) * (1 + rate) / math.sqrt(1 + 2 * rate),
        with_hermite=normal_moment(power_sums, 1 + rate) @ hermite[1:].T,
    )


#: The Gauss-Hermite nodes and weights, in normal scores.
NODES, _WEIGHTS = hermite_e.hermegauss(DEGREE + 2)
#: The matrix that takes the velocities of a law's quantiles at the ``NODES``, in normal scores for
#: a unit of a parameter, to the Hermite coefficients of that parameter's score.
HERMITE_OF_VELOCITIES = (
    hermite_e.hermevander(NODES, DEGREE - 1)
    * (_WEIGHTS / _WEIGHTS.sum())[:, None]
    / factorial(np.arange(DEGREE))
)
