"""Quantiles from a density or a distribution function, for many shapes at once.

SciPy inverts some families one level at a time, in milliseconds each. Here the law is tabulated
on a grid that closes in on its bulk, and the table is inverted. The grid moves continuously
with the shapes, so the quantiles can be differenced. They are right to about 1e-5 of the spread.

The coordinate s maps the support onto the whole line. The grid is even in t, where
s = centre + radius sinh(t), and the centre and the radius follow the law's quartiles. The
sizes and limits of the grids are rules of thumb, and tests compare the result with SciPy's.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.interpolate import splev, splrep
from scipy.special import expit, log_expit, ndtri

from mmd_scale.types import Array

#: From points (batch, m) to the log density, or the distribution function, at each.
Function = Callable[[Array], Array]
_COARSE, _FINE = 32, 140  # intervals of a grid that only finds the bulk, and of the last one
# The least and the most coarse grids. A narrow peak far from 1 takes more than the least.
_LEAST_ROUNDS, _MOST_ROUNDS = 4, 24
_GAUSS = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)  # the two Gauss-Legendre nodes on (0, 1)
_FURTHEST = 200.0  # the largest |s|, a logarithmic scale, so that exp(s) stays finite
_TAIL = 1e-11  # beyond which a table's differences are rounding
# The first grid's radius, and how many of a settled grid's last moves make a radius.
_FIRST_RADIUS, _SETTLED_PART = 0.3, 5
_REACH, _LEAST_REACH = 300, 10  # of a grid each way: in radii, and in s at the least
_LEAST_RISE = 1e-6  # of the tail's mass, under which a table counts as flat and cannot be inverted


def quantiles(
    function: Function, is_density: bool, low: Array, high: Array, levels: Array
) -> Array:
    """Return the quantiles of laws on the intervals ``low`` to ``high``, shape (batch, levels).

    ``function`` gives the log density if ``is_density``, and otherwise the distribution function.
    The quantiles are NaN for a faulty law.
    """
    ends = low[:, None], high[:, None]
    centre, radius = np.zeros((len(low), 1)), np.full((len(low), 1), _FIRST_RADIUS)
    moving = np.ones((len(low), 1), bool)
    for rounds_done in range(1, _MOST_ROUNDS + 1):
        t, table = _tabulate(function, is_density, ends, centre, radius, _COARSE)
        quartiles = [np.interp([0.25, 0.5, 0.75], *pair) for pair in zip(table, t, strict=True)]
        s = centre + radius * np.sinh(quartiles)
        middle, width = s[:, 1:2], np.maximum(s[:, 2:] - s[:, :1], 1e-12)
        move = np.maximum(np.abs(width - radius), np.abs(middle - centre))
        unsettled = move > radius / _SETTLED_PART
        centre, radius = np.where(moving, middle, centre), np.where(moving, width, radius)
        if rounds_done >= _LEAST_ROUNDS:
            moving = moving & unsettled
            if not moving.any():
                break
    t, table = _tabulate(function, is_density, ends, centre, radius, _FINE)
    t_at_levels = [_invert_table(*pair, ndtri(levels)) for pair in zip(table, t, strict=True)]
    return _map_to_support(centre + radius * np.sinh(t_at_levels), *ends)[0]


def _tabulate(
    function: Function,
    is_density: bool,
    ends: tuple[Array, Array],
    centre: Array,
    radius: Array,
    count: int,
) -> tuple[Array, Array]:
    """Return a grid of t, and the distribution function on it, each of shape (batch, count + 1)."""
    t = np.arcsinh(np.maximum(_REACH, _LEAST_REACH / radius)) * np.linspace(-1, 1, count + 1)
    if not is_density:
        points, _ = _map_to_support(centre + radius * np.sinh(t), *ends)
        return t, np.fmax.accumulate(function(points), axis=1)
    nodes = (t[:, :-1, None] + np.diff(t)[..., None] * _GAUSS).reshape(len(t), -1)
    points, log_slope = _map_to_support(centre + radius * np.sinh(nodes), *ends)
    logs = np.nan_to_num(function(points) + log_slope, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    masses = np.exp(logs - logs.max(axis=1, keepdims=True)) * np.cosh(nodes)
    # Each interval has two nodes, so every second running sum ends an interval.
    table = np.c_[np.zeros(len(t)), masses.cumsum(axis=1)[:, 1::2]]
    return t, table / table[:, -1:]


def _map_to_support(s: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Return the point of the support at the unbounded coordinate s, and the log of its slope."""
    beyond = np.where(np.abs(s) > _FURTHEST, -np.inf, 0)
    s = np.clip(s, -_FURTHEST, _FURTHEST)
    if np.isfinite(low).any() and np.isfinite(high).any():
        return low + (high - low) * expit(s), log_expit(s) + log_expit(-s) + beyond
    if np.isfinite(low).any():
        return low + np.exp(s), s + beyond
    if np.isfinite(high).any():
        return high - np.exp(-s), beyond - s
    return np.sinh(s), np.log(np.cosh(s)) + beyond


def _invert_table(table: Array, t: Array, scores: Array) -> Array:
    """Return the t at each of some normal scores, on whose scale the table is nearly straight."""
    rising = np.diff(table, prepend=0) > _LEAST_RISE * np.minimum(table, 1 - table) + 1e-14
    used = rising & (table > _TAIL) & (table < 1 - _TAIL)
    if used.sum() < 4 or not np.isfinite(t).all():  # a cubic spline needs four points
        return np.full(len(scores), np.nan)
    table_scores = ndtri(table[used])
    within = np.clip(scores, table_scores[0], table_scores[-1])
    return splev(within, splrep(table_scores, t[used], s=0))
