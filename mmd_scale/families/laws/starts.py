"""Candidate starts for SciPy's families, from quantiles and trimmed moments.

They need only be many and cheap: the search scores them all at once and keeps the best.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mmd_scale.arrays import sorted_quantiles
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.units import robust_sigma
from mmd_scale.types import Array

#: The levels of the quartiles, by which a start's loc and scale are matched.
QUARTILES = np.array([0.25, 0.5, 0.75])
# The data's quartiles if it is clean, and if a third of it lies above, or below, the rest.
_DATA_LEVELS = np.array([QUARTILES, QUARTILES * 2 / 3, 1 / 3 + QUARTILES * 2 / 3])
_MOST = 600  # sets of shapes, which take some tens of milliseconds to score

#: Shapes from the bulk's means and variances, of shape (groups, 1); its rows; and what is fixed.
Moments = Callable[[Array, Array, Array, Mapping[str, Any]], dict[str, Any]]


def _beta(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    mean = np.clip(mean, 1e-6, 1 - 1e-6)
    size = np.maximum(mean * (1 - mean) / variance - 1, 0.2) * np.array([0.5, 1, 2])
    return {"a": mean * size, "b": (1 - mean) * size}


def _binom(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    p = np.clip(np.c_[1 - variance / mean, [0.2, 0.5, 0.8, 0.95] + 0 * mean], 0.02, 0.98)
    n = np.maximum(fixed.get("n", np.round(mean / np.asarray(fixed.get("p", p)))), 1)
    return {"n": n, "p": np.clip(mean / n, 1e-9, 1 - 1e-3)}


def _nbinom(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return starts for the negative binomial law, around the method of moments' values."""
    n = fixed.get("n", mean**2 / np.maximum(variance - mean, 0.05 * mean) * np.array([0.3, 1, 3]))
    if "p" in fixed:
        n = mean * fixed["p"] / (1 - fixed["p"])
    return {"n": n, "p": n / (n + mean)}


def _randint(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    levels = [0, 0.01, 0.05, 0.15, 0.85, 0.95, 0.99, 1]
    ends = np.nanquantile(x, levels, axis=1, method="nearest").T
    return {"low": np.tile(ends[:, :4], 4), "high": np.repeat(ends[:, 4:] + 1, 4, axis=1)}


# The families whose shapes start from the bulk's moments, and not from a grid.
_BY_MOMENTS: dict[str, Moments] = {
    "bernoulli": lambda mean, *_: {"p": np.minimum(mean, 1 - 1e-3)},
    "beta": _beta,
    "binom": _binom,
    "geom": lambda mean, *_: {"p": 1 / np.maximum(mean, 1.001)},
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
    """Return values of the shapes to try, each of shape (groups, values). NaN fills a place.

    ``x`` is each group's sorted data, less any held loc and scale.
    """
    if family in _BY_MOMENTS and (family != "beta" or {"loc", "scale"} <= fixed.keys()):
        centre = sorted_quantiles(x, 0.5)[:, None]
        inside = np.abs(x - centre) <= 5 * robust_sigma(x[..., None], centre)
        mean = np.maximum(x.mean(axis=1, keepdims=True, where=inside), 0.5 / x.shape[1])
        variance = np.maximum(
            np.where(inside, x, 0).var(axis=1, keepdims=True, where=inside), 1e-12
        )
        by_moments = _BY_MOMENTS[family](mean, variance, np.where(inside, x, np.nan), fixed)
        columns = np.broadcast_arrays(
            *(fixed.get(p.name, by_moments[p.name]) for p in parameters), mean
        )
    else:
        grids = [_grid(p, x, few) for p in parameters]
        sizes = [grid.shape[1] for grid in grids]
        most = _MOST // 4 if few else _MOST
        if math.prod(sizes) > most:
            rng = np.random.default_rng(0)
            places: Any = [rng.integers(size, size=most) for size in sizes]
        else:
            places = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
        columns = tuple(
            grid[:, grid_places] for grid, grid_places in zip(grids, places, strict=True)
        )
    return {p.name: column.astype(float) for p, column in zip(parameters, columns, strict=False)}


def _grid(p: Parameter, x: Array, few: bool) -> Array:
    """Return values of one shape over its whole range, and some that the data suggests."""
    zeros = np.zeros((len(x), 1))
    if p.held is not None:
        return zeros + p.held
    if math.isfinite(p.upper - p.lower) and not p.integer:
        shares = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
        return zeros + p.lower + (p.upper - p.lower) * shares

    def allowed(values: Array) -> Array:
        return (values > p.lower - p.integer) & (values < p.upper + p.integer)

    steps = 2.0 ** np.r_[-4:6, 6 : 8 if few else 16 : 2]  # SciPy's series grow with the shapes
    end = p.lower if p.lower > -math.inf else p.upper if p.upper < math.inf else 0.0
    common: Any = np.r_[end + steps, end - steps]
    quantiles = sorted_quantiles(x, [0.5, 0.02, 0.98]).T
    if p.integer:
        multiples = np.outer(sorted_quantiles(x, 0.55), [1.5, 2.5, 5, 10])
        common, quantiles = common.round(), np.column_stack([quantiles[:, 0], multiples]).round()
    quantiles = np.where(allowed(quantiles), quantiles, np.nan)
    values = np.sort(np.hstack([zeros + np.unique(common[allowed(common)]), quantiles]))
    return np.sort(np.where(np.diff(values, prepend=np.nan) == 0, np.nan, values))


def matched(shapes: Values, unit: Array, x: Array, held: Values) -> Values:
    """Return the shapes three times over, with locs and scales that match the data's quartiles.

    ``unit`` has each set of shapes' own quartiles, (groups, values, 3), and ``x`` each group's
    sorted data. Every result has the shape (groups, 3 x values).
    """
    low, middle, high = sorted_quantiles(x, _DATA_LEVELS.T)[..., None]
    with np.errstate(all="ignore"):
        gap = np.where(high > low, high - low, robust_sigma(x[..., None], middle[0]))
        scale = gap / (unit[..., 2] - unit[..., 0])
        if "loc" in held:
            ratio = (middle - held["loc"]) / unit[..., 1]
            scale = np.where((ratio > 0) & (unit[..., 0] * unit[..., 2] > 0), ratio, scale)
        loc = middle - held.get("scale", scale) * unit[..., 1]
    values = {"loc": loc, "scale": scale, **shapes}
    return {name: np.hstack(np.broadcast_to(value, scale.shape)) for name, value in values.items()}  # type: ignore[call-overload]
