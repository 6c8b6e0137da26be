"""Candidate starts for SciPy's families, from quantiles and trimmed moments.

They need only be many and cheap: the search scores them all at once and keeps the best.
So the grids and the multiples below are rules of thumb, spread around a textbook estimate.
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
# The most sets of shapes, which take some tens of milliseconds to score, and the most for a law
# that is expensive.
_MOST, _MOST_IF_EXPENSIVE = 600, 150
_BULK = 5  # robust deviations from the median, within which rows count in the moments
_SHARES_OF_A_RANGE = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])  # for a shape with two bounds
# Distances from a bound, or from 0: powers of two from 1/16 to 16,384. An expensive law's stop at
# 64, since SciPy's series grow with the shapes.
_DISTANCES = 2.0 ** np.r_[-4:6, 6:16:2]
_DISTANCES_IF_EXPENSIVE = _DISTANCES[_DISTANCES <= 64]
# A whole-number shape, such as a number of trials, is tried at these multiples of a typical row.
_MULTIPLES_OF_A_COUNT = (1.5, 2.5, 5, 10)

#: Shapes from the bulk's means and variances, of shape (groups, 1); its rows; and what is fixed.
Moments = Callable[[Array, Array, Array, Mapping[str, Any]], dict[str, Any]]


def _beta(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return starts for the beta law: the method of moments' precision, its half and its double.

    The precision is at least 0.2, since outliers can make the method of moments' negative.
    """
    mean = np.where(mean < 1, mean, 1 - 1e-6)
    size = np.maximum(mean * (1 - mean) / variance - 1, 0.2) * np.array([0.5, 1, 2])
    return {"a": mean * size, "b": (1 - mean) * size}


def _binom(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return starts for the binomial law: the method of moments' chance, and four others."""
    p = np.clip(np.c_[1 - variance / mean, [0.2, 0.5, 0.8, 0.95] + 0 * mean], 0.02, 0.98)
    n = np.maximum(fixed.get("n", np.round(mean / np.asarray(fixed.get("p", p)))), 1)
    # Rows that are all n get the mean that half a failure would give.
    successes = np.minimum(mean, n - 0.5 / x.shape[1])
    return {"n": n, "p": np.maximum(successes / n, 1e-9)}


def _nbinom(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return starts for the negative binomial law, around the method of moments' values.

    The variance is taken as at least 5% over the mean, since a Poisson law's would give no n.
    """
    n = fixed.get("n", mean**2 / np.maximum(variance - mean, 0.05 * mean) * np.array([0.3, 1, 3]))
    if "p" in fixed:
        n = mean * fixed["p"] / (1 - fixed["p"])
    return {"n": n, "p": n / (n + mean)}


def _randint(mean: Array, variance: Array, x: Array, fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Return each pair of four low and four high quantiles of the rows, as a range's ends."""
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
    expensive: bool = False,
) -> Values:
    """Return values of the shapes to try, each of shape (groups, values). NaN fills a place.

    ``x`` is each group's sorted data, less any held loc and divided by any held scale. A law that
    is ``expensive`` to compute gets fewer values.
    """
    # The beta law's moments give its shapes only on a known interval.
    if family in _BY_MOMENTS and (family != "beta" or {"loc", "scale"} <= fixed.keys()):
        columns = _from_moments(_BY_MOMENTS[family], parameters, x, fixed)
    else:
        columns = _from_grids(parameters, x, expensive, "loc" in fixed)
    return {p.name: column.astype(float) for p, column in zip(parameters, columns, strict=True)}


def _from_moments(
    rule: Moments, parameters: Sequence[Parameter], x: Array, fixed: Mapping[str, Any]
) -> Sequence[Array]:
    """Return each shape's values to try, by a family's rule for the bulk's mean and variance."""
    centre = sorted_quantiles(x, 0.5)[:, None]
    in_bulk = np.abs(x - centre) <= _BULK * robust_sigma(x[..., None], centre)
    mean = x.mean(axis=1, keepdims=True, where=in_bulk)
    # Rows that are all 0 get the mean that half an event would give.
    mean = np.where(mean > 0, mean, 0.5 / x.shape[1])
    variance = np.where(in_bulk, x, 0).var(axis=1, keepdims=True, where=in_bulk)
    variance = np.maximum(variance, 1e-12 * np.minimum(mean, 1) ** 2)
    by_name = rule(mean, variance, np.where(in_bulk, x, np.nan), fixed)
    columns = [fixed.get(p.name, by_name[p.name]) for p in parameters]
    return np.broadcast_arrays(*columns, mean)[:-1]


def _from_grids(
    parameters: Sequence[Parameter], x: Array, expensive: bool, holds_loc: bool
) -> Sequence[Array]:
    """Return each shape's values in all combinations of their grids, or in a random few."""
    one_shape_sets_the_spread = holds_loc and sum(p.held is None for p in parameters) == 1
    narrow = _for_a_narrow_law(x) if one_shape_sets_the_spread else x[:, :0]
    grids = [_grid(p, x, expensive, narrow) for p in parameters]
    sizes = [grid.shape[1] for grid in grids]
    most = _MOST_IF_EXPENSIVE if expensive else _MOST
    if math.prod(sizes) > most:
        rng = np.random.default_rng(0)
        places: Any = [rng.integers(size, size=most) for size in sizes]
    else:
        places = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
    return [grid[:, grid_places] for grid, grid_places in zip(grids, places, strict=True)]


def _for_a_narrow_law(x: Array) -> Array:
    """Return each group's shapes beyond the grid's ends that suit its spread, and NaN for others.

    A law that is narrow beside its distance from loc has a shape near a power of that ratio: the
    first for a lognormal, the second for an inverse Gaussian, -1 for a Weibull and -2 for a gamma.
    """
    centre = sorted_quantiles(x, 0.5)[:, None]
    with np.errstate(all="ignore"):
        ratio = robust_sigma(x[..., None], centre) / np.abs(centre)
        powers = ratio ** np.array([1, 2, -1, -2])
    beyond_the_grid = (powers < _DISTANCES[0]) | (powers > _DISTANCES[-1])
    return np.where(beyond_the_grid & (ratio < _DISTANCES[0]), powers, np.nan)


def _grid(p: Parameter, x: Array, expensive: bool, narrow: Array) -> Array:
    """Return each group's values of a shape: over its range, from the data, and ``narrow``."""
    for_each_group = np.zeros((len(x), 1))
    if p.held is not None:
        return for_each_group + p.held
    if math.isfinite(p.upper - p.lower) and not p.integer:
        return for_each_group + p.lower + (p.upper - p.lower) * _SHARES_OF_A_RANGE

    def allowed(values: Array) -> Array:
        room = 1 if p.integer else 0  # a whole number may lie on its bound
        return (values > p.lower - room) & (values < p.upper + room)

    distances = _DISTANCES_IF_EXPENSIVE if expensive else _DISTANCES
    end = next((bound for bound in (p.lower, p.upper) if math.isfinite(bound)), 0.0)
    common: Any = np.r_[end + distances, end - distances]
    from_data = np.hstack([sorted_quantiles(x, [0.5, 0.02, 0.98]).T, narrow])
    if p.integer:
        multiples = np.outer(sorted_quantiles(x, 0.55), _MULTIPLES_OF_A_COUNT)
        common = common.round()
        from_data = np.column_stack([from_data[:, 0], multiples]).round()
    common = for_each_group + np.unique(common[allowed(common)])
    values = np.sort(np.hstack([common, np.where(allowed(from_data), from_data, np.nan)]))
    is_repeated = np.diff(values, prepend=np.nan) == 0
    return np.sort(np.where(is_repeated, np.nan, values))


def matched(shapes: Values, quartiles: Array, x: Array, held: Values) -> Values:
    """Return the shapes three times over, with locs and scales that match the data's quartiles.

    The three copies suit clean data, and data of which a third lies above, or below, the rest.
    ``quartiles`` has each set of shapes' own quartiles, (groups, values, 3), ``x`` each group's
    sorted data, and ``held`` any fixed loc or scale. Every result has the shape
    (groups, 3 x values).
    """
    low, middle, high = sorted_quantiles(x, _DATA_LEVELS.T)[..., None]
    with np.errstate(all="ignore"):
        gap = np.where(high > low, high - low, robust_sigma(x[..., None], middle[0]))
        scale = gap / (quartiles[..., 2] - quartiles[..., 0])
        if "loc" in held:  # the medians set the scale, where the law lies to one side of its loc
            ratio = (middle - held["loc"]) / quartiles[..., 1]
            scale = np.where(
                (ratio > 0) & (quartiles[..., 0] * quartiles[..., 2] > 0), ratio, scale
            )
        loc = middle - held.get("scale", scale) * quartiles[..., 1]
    values = {"loc": loc, "scale": scale, **shapes}
    return {name: np.hstack(np.broadcast_to(value, scale.shape)) for name, value in values.items()}  # type: ignore[call-overload]
