"""Quantiles from a density or a distribution function, for many shapes at once.

SciPy inverts some families one level at a time, in milliseconds each. Here the law is tabulated
on a grid that closes in on its middle, and the table is inverted. The grid moves continuously
with the shapes, so the quantiles can be differenced. They are right to about 1e-5 of the spread.

The coordinate s maps the support onto the whole line. The grid is even in t, where
s = centre + radius sinh(t). The centre is the law's median in s, and the radius its interquartile
range. The grids' sizes and limits are rules of thumb, and tests compare the result with SciPy's.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.interpolate import splev, splrep
from scipy.special import expit, log_expit, ndtri

from mmd_scale.types import Array

#: From points (batch, m) to the log density, or the distribution function, at each.
Function = Callable[[Array], Array]
_COARSE_INTERVALS = 32  # of a grid that need only find the quartiles
_FINE_INTERVALS = 140  # of the last grid, which is inverted and so sets the accuracy
# How many coarse grids are made in turn. A narrow peak far from s = 0 takes more than the least.
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 24
_FIRST_RADIUS = 0.3  # a guess at the interquartile range in s, which the rounds correct
# A grid has settled once its centre and its radius move by at most the radius over this.
_SETTLED_DIVISOR = 5
_REACH_IN_RADII = 300  # how far a grid reaches from its centre, so as to cover heavy tails
_LEAST_REACH = 10  # in s, so that a small radius does not cut the tails off
_GAUSS_NODES = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)  # two-point Gauss-Legendre on (0, 1)
_LARGEST_S = 200.0  # the limit on |s|, which keeps exp(s) finite
_LEAST_TAIL = 1e-11  # a table's entries within this of 0 or 1 are mostly rounding, and are not used
# Nor is an entry used if it exceeds the one before by less than this share of its tail's chance.
_LEAST_RISE = 1e-6


def quantiles(
    function: Function, is_density: bool, low: Array, high: Array, levels: Array
) -> Array:
    """Return the quantiles of laws on the intervals ``low`` to ``high``, shape (batch, levels).

    ``function`` gives the log density if ``is_density``, and otherwise the distribution function.
    The quantiles are NaN for a faulty law.
    """
    ends = low[:, None], high[:, None]
    centre, radius = _centre_and_radius(function, is_density, ends)
    t, table = _tabulate(function, is_density, ends, centre, radius, _FINE_INTERVALS)
    t_at_levels = [_invert_table(*pair, ndtri(levels)) for pair in zip(table, t, strict=True)]
    points, _ = _map_to_support(centre + radius * np.sinh(t_at_levels), *ends)
    return points


def _centre_and_radius(
    function: Function, is_density: bool, ends: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return each law's median and interquartile range in s, both of shape (batch, 1).

    Each round reads them off a coarse grid that is placed by those of the round before.
    """
    shape = ends[0].shape
    centre, radius = np.zeros(shape), np.full(shape, _FIRST_RADIUS)
    moving = np.ones(shape, bool)
    for rounds_done in range(1, _MOST_ROUNDS + 1):
        t, table = _tabulate(function, is_density, ends, centre, radius, _COARSE_INTERVALS)
        quartiles = [np.interp([0.25, 0.5, 0.75], *pair) for pair in zip(table, t, strict=True)]
        s = centre + radius * np.sinh(quartiles)
        median, width = s[:, 1:2], np.maximum(s[:, 2:] - s[:, :1], 1e-12)  # a radius is never 0
        move = np.maximum(np.abs(width - radius), np.abs(median - centre))
        unsettled = move > radius / _SETTLED_DIVISOR
        centre, radius = np.where(moving, median, centre), np.where(moving, width, radius)
        if rounds_done >= _LEAST_ROUNDS:
            moving = moving & unsettled
            if not moving.any():
                break
    return centre, radius


def _tabulate(
    function: Function,
    is_density: bool,
    ends: tuple[Array, Array],
    centre: Array,
    radius: Array,
    count: int,
) -> tuple[Array, Array]:
    """Return a grid of t, and the distribution function on it, each of shape (batch, count + 1)."""
    t = np.arcsinh(np.maximum(_REACH_IN_RADII, _LEAST_REACH / radius)) * np.linspace(
        -1, 1, count + 1
    )
    if not is_density:
        points, _ = _map_to_support(centre + radius * np.sinh(t), *ends)
        return t, np.fmax.accumulate(function(points), axis=1)
    nodes = (t[:, :-1, None] + np.diff(t)[..., None] * _GAUSS_NODES).reshape(len(t), -1)
    points, log_slope = _map_to_support(centre + radius * np.sinh(nodes), *ends)
    logs = np.nan_to_num(function(points) + log_slope, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    masses = np.exp(logs - logs.max(axis=1, keepdims=True)) * np.cosh(nodes)
    # Each interval has two nodes, so every second running sum ends an interval.
    table = np.c_[np.zeros(len(t)), masses.cumsum(axis=1)[:, 1::2]]
    return t, table / table[:, -1:]


def _map_to_support(s: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Return the point x of the support at each s, and log(dx / ds) up to a constant.

    That logarithm is minus infinity beyond ``_LARGEST_S``, so that no mass is counted there.
    """
    log_cutoff = np.where(np.abs(s) > _LARGEST_S, -np.inf, 0)
    s = np.clip(s, -_LARGEST_S, _LARGEST_S)
    if np.isfinite(low).any() and np.isfinite(high).any():
        return low + (high - low) * expit(s), log_expit(s) + log_expit(-s) + log_cutoff
    if np.isfinite(low).any():
        return low + np.exp(s), s + log_cutoff
    if np.isfinite(high).any():
        return high - np.exp(-s), log_cutoff - s
    return np.sinh(s), np.log(np.cosh(s)) + log_cutoff


def _invert_table(table: Array, t: Array, scores: Array) -> Array:
    """Return the t at which one law's distribution function, ``table``, has each normal score.

    The interpolation is in the normal score, against which t is nearly straight.
    """
    rising = np.diff(table, prepend=0) > _LEAST_RISE * np.minimum(table, 1 - table) + 1e-14
    used = rising & (table > _LEAST_TAIL) & (table < 1 - _LEAST_TAIL)
    if used.sum() < 4 or not np.isfinite(t).all():  # a cubic spline needs four points
        return np.full(len(scores), np.nan)
    table_scores = ndtri(table[used])
    within = np.clip(scores, table_scores[0], table_scores[-1])
    return splev(within, splrep(table_scores, t[used], s=0))
