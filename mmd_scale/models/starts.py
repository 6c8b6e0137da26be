"""Candidate starts for SciPy's families, from quantiles and trimmed moments.

They need only be many and cheap: the search scores them all at once and keeps the best.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mmd_scale.models.base import robust_sigma
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.types import Array

LEVELS = np.array([0.25, 0.5, 0.75])
# The data's quartiles if it is clean, and if a third of it lies above, or below, the rest.
_DATA_LEVELS = np.array([LEVELS, LEVELS * 2 / 3, 1 / 3 + LEVELS * 2 / 3])
_MOST = 600

Moments = Callable[[float, float, Array, Mapping[str, Any]], dict[str, Any]]


def _beta(mean: float, variance: float, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    mean = min(max(mean, 1e-6), 1 - 1e-6)
    size = max(mean * (1 - mean) / variance - 1, 0.2) * np.array([0.5, 1, 2])
    return {"a": mean * size, "b": (1 - mean) * size}


def _binom(mean: float, variance: float, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    p = np.clip([1 - variance / mean, 0.2, 0.5, 0.8, 0.95], 0.02, 0.98)
    n = np.maximum(fixed.get("n", np.round(mean / np.asarray(fixed.get("p", p)))), 1)
    return {"n": n, "p": np.clip(mean / n, 1e-9, 1 - 1e-3)}


def _nbinom(mean: float, variance: float, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    n = fixed.get("n", mean**2 / max(variance - mean, 0.05 * mean) * np.array([0.3, 1, 3]))
    if "p" in fixed:
        n = mean * fixed["p"] / (1 - fixed["p"])
    return {"n": n, "p": n / (n + mean)}


def _randint(mean: float, variance: float, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    ends = np.quantile(x, [0, 0.01, 0.05, 0.15, 0.85, 0.95, 0.99, 1], method="nearest")
    low, high = np.meshgrid(ends[:4], ends[4:] + 1)
    return {"low": low.ravel(), "high": high.ravel()}


_BY_MOMENTS: dict[str, Moments] = {
    "bernoulli": lambda mean, *_: {"p": min(mean, 1 - 1e-3)},
    "beta": _beta,
    "binom": _binom,
    "geom": lambda mean, *_: {"p": 1 / max(mean, 1.001)},
    "nbinom": _nbinom,
    "poisson": lambda mean, *_: {"mu": mean},
    "randint": _randint,
}


def shapes(
    family: str,
    parameters: Sequence[Parameter],
    x: Array,
    fixed: Mapping[str, Any],
    few: bool = False,
) -> Values:
    """Values of the shapes, all of one length. ``x`` is the data less any held loc and scale."""
    if family in _BY_MOMENTS and (family != "beta" or {"loc", "scale"} <= fixed.keys()):
        centre = np.median(x)
        bulk = x[np.abs(x - centre) <= 5 * robust_sigma(x[:, None], centre)[0]]
        mean, variance = max(bulk.mean(), 0.5 / len(x)), max(bulk.var(), 1e-12)
        found = _BY_MOMENTS[family](mean, variance, bulk, fixed)
        columns = np.broadcast_arrays(
            *(fixed.get(p.name, found[p.name]) for p in parameters), [0.0]
        )
    else:
        grids = [_grid(p, x, few) for p in parameters]
        rng, most = np.random.default_rng(0), _MOST // 4 if few else _MOST
        if math.prod(map(len, grids)) > most:
            columns = tuple(rng.choice(grid, most) for grid in grids)
        else:
            columns = tuple(np.array(list(itertools.product(*grids))).T)
    return {p.name: column.astype(float) for p, column in zip(parameters, columns, strict=False)}


def _grid(p: Parameter, x: Array, few: bool) -> Array:
    if p.held is not None:
        return p.held[None]
    if math.isfinite(p.upper - p.lower) and not p.integer:
        return p.lower + (p.upper - p.lower) * np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
    steps = 2.0 ** np.r_[-4:6, 6 : 8 if few else 16 : 2]  # SciPy's series grow with the shapes
    end = p.lower if p.lower > -math.inf else p.upper if p.upper < math.inf else 0.0
    own = (
        np.quantile(x, [0.02, 0.98])
        if not p.integer
        else np.quantile(x, 0.55) * np.array([1.5, 2.5, 5, 10])
    )
    values = np.r_[end + steps, end - steps, np.median(x), *own]
    values = np.unique(np.round(values) if p.integer else values)
    return values[(values > p.lower - p.integer) & (values < p.upper + p.integer)]


def matched(shapes: Values, unit: Array, x: Array, held: Values) -> Values:
    """The shapes, each with the locs and scales that match its quartiles ``unit`` to the data's."""
    data = np.quantile(x, _DATA_LEVELS)[:, None]
    with np.errstate(all="ignore"):
        gap = data[..., 2] - data[..., 0]
        gap = np.where(gap > 0, gap, robust_sigma(x[:, None], data[0, 0, 1]))
        scale = gap / (unit[:, 2] - unit[:, 0])
        if "loc" in held:
            ratio = (data[..., 1] - held["loc"]) / unit[:, 1]
            scale = np.where((ratio > 0) & (unit[:, 0] * unit[:, 2] > 0), ratio, scale)
        loc = data[..., 1] - held.get("scale", scale) * unit[:, 1]
    found = {"loc": loc, "scale": scale, **shapes}
    return {name: np.broadcast_to(value, scale.shape).ravel() for name, value in found.items()}
