"""For each parameter of a row's law, the polynomial that its score is made of.

Any polynomial gives a score of mean 0, so these settle only the efficiency. Where the laws' shapes
differ by row, they can therefore be interpolated from a coarse lattice of laws.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, diagonal, nan_to_num, outer
from mmd_scale.families.row_laws import RowLaws, normal_mass
from mmd_scale.regression import basis
from mmd_scale.regression.observations import cut_off
from mmd_scale.types import Array

_STEP = 1e-5  # of central differences, which leaves an error of 1e-10
# A Hermite coefficient under this share of the largest is an error of differencing, and is set to
# 0.
_NOISE = 1e-7
_SPACING = 0.2  # of the lattice, on a link's scale. A weight is then right to 0.5%.
_REACH = 36.0  # the lattice's end, where a probability or a mean differs from its limit by 2e-16
_MOST_TRUNCATION = 6.0  # a limit's score, beyond which the truncated law hardly changes its shape
# A count's law is cut into bins at these scores. They go further up than down, to reach rare
# events.
_EDGES = np.arange(-4.5, 6.1, 0.5)
_RIDGE = 1e-10  # keeps a correlation matrix invertible where two parameters move a law alike


class Directions(NamedTuple):
    """The ``polynomials`` of the parameters' scores, and the ``information`` that they give.

    Their shapes are (parameters, powers, ...) and (parameters, parameters, ...).
    ``log_spread_slopes`` (parameters, 1, ...) has the derivative of a continuous law's log spread
    in each parameter. The last two axes are of groups, and of rows or of length 1. Parameters are
    measured in ``RowLaws.unit``.
    """

    polynomials: Array
    information: Array
    log_spread_slopes: Array


def directions(
    laws: RowLaws, moving: Sequence[int], width: float, groups: int, memory: dict[Any, Directions]
) -> Directions:
    """Return the directions of some of the parameters, for every row.

    The ``memory`` keeps those of each set of shapes, which other rows of one model often share.

    ``moving`` lists the places of those parameters among the laws' coordinates, ``width`` is the
    kernel's in normal scores, and ``groups`` is the number of groups.
    """

    def of_shapes(shapes: Array) -> Directions:
        key = (width, shapes.tobytes())
        if key not in memory:
            by_law = _of_laws(_laws_of_shape(laws, list(shapes)), moving, width)
            memory[key] = Directions(*(np.moveaxis(each, 0, -1) for each in by_law))
        return memory[key]

    coordinates = _shape_coordinates(laws)
    shared = np.zeros((len(coordinates), groups, 1))
    varying = []
    for k, each in enumerate(coordinates):
        if np.ndim(each) and each.shape[-1] > 1:
            varying.append(k)
        else:
            shared[k] = each
    if not varying:
        return Directions(*(each[..., None] for each in of_shapes(shared)))
    # Groups whose other coordinates are equal, as those of Poisson laws are, share one lattice.
    owners = np.arange(groups) if np.ptp(shared, axis=1).any() else np.zeros(groups, int)
    points, places, weights = _lattice([np.atleast_2d(coordinates[k]) for k in varying], owners)
    point_groups, *point_positions = points
    shapes = shared[:, point_groups]
    for k, position in zip(varying, point_positions, strict=True):
        shapes[k] = _SPACING * position[:, None]

    def interpolated(table: Array) -> Any:
        corners = zip(places, weights, strict=True)
        return sum(table.take(place, axis=2) * weight for place, weight in corners)

    return Directions(*map(interpolated, of_shapes(shapes)))


class _Ingredients(NamedTuple):
    """What the directions of some laws are made from. Any first axis is of the laws."""

    #: The kernel's pull for each parameter, as coefficients of the basis.
    pulls: Array
    #: The mean of the product of each two functions of the basis.
    products: Array
    #: The mean of each function of the basis times the likelihood's score of each parameter.
    with_score: Array
    #: As in ``Directions``.
    log_spread_slopes: Array


def _shape_coordinates(laws: RowLaws) -> list[Any]:
    """Return all that settles the laws' shapes: the parameters, then the trials and the limits.

    A location or a scale does not, and is set to 0.
    """
    shapeless_count = {"loc": 2, "scale": 1, None: 0}[laws.family.moves]
    coordinates = [*[0.0] * shapeless_count, *laws.coordinates[shapeless_count:]]
    log_scale = laws.coordinates[1] if laws.family.moves == "loc" else 0.0  # of known errors
    coordinates.append(0.0 if laws.trials is None else np.log(laws.trials) - log_scale)
    for k, limit in enumerate((laws.low, laws.high)):
        if limit is None:
            coordinates.append(0.0)
        elif laws.family.discrete:
            coordinates.append(np.log(np.maximum(limit, -1) + 2))
        else:
            coordinates.append(np.clip(laws.limit_scores[k], -_MOST_TRUNCATION, _MOST_TRUNCATION))
    return coordinates


def _laws_of_shape(template: RowLaws, coordinates: list[Array]) -> RowLaws:
    """Return laws with given ``_shape_coordinates``, and the ``template``'s family and options."""
    *parameters, trials, low, high = coordinates
    trials = np.round(np.exp(trials)) if template.family.discrete else np.exp(trials)
    laws = RowLaws(template.family, parameters, None if template.trials is None else trials)

    def limit(coordinate: Array) -> Array:
        return (
            np.round(np.exp(coordinate)) - 2
            if template.family.discrete
            else laws.quantile(coordinate)
        )

    return replace(
        laws,
        low=None if template.low is None else limit(low),
        high=None if template.high is None else limit(high),
    )


def _lattice(coordinates: list[Array], owners: Array) -> tuple[Array, list[Array], list[Array]]:
    """Return the lattice's points that the rows lie among, and how to interpolate between them.

    ``owners`` gives each group the group whose lattice it uses. Each point is a column: its owner,
    and then its position along each coordinate in steps of ``_SPACING``. The two lists have an
    array (groups, rows) for each corner of a row's cell: the index of that corner among the points,
    and its weight in multilinear interpolation.
    """
    import pandas as pd

    groups = len(owners)
    shape = groups, max(each.shape[1] for each in coordinates)
    axis_length = int(2 * _REACH / _SPACING) + 2
    cell_keys = owners[:, None]
    fractions = []
    for each in coordinates:
        place = (np.fmax(np.fmin(each, _REACH), -_REACH) + _REACH) / _SPACING
        below = place.astype(np.int64)
        cell_keys = cell_keys * axis_length + below
        fractions.append(place - below)
    codes, cells = pd.factorize(np.broadcast_to(cell_keys, shape).ravel())
    corners = np.array(list(itertools.product((0, 1), repeat=len(coordinates))))
    offsets = corners @ axis_length ** np.arange(len(coordinates))[::-1]
    points, places = np.unique(cells + offsets[:, None], return_inverse=True)
    lattice = np.array(np.unravel_index(points, (groups, *[axis_length] * len(coordinates))))
    lattice[1:] -= round(_REACH / _SPACING)
    axis_weights = [(1 - fraction, fraction) for fraction in fractions]
    weights = [functools.reduce(np.multiply, corner) for corner in itertools.product(*axis_weights)]
    return (
        lattice,
        [each[codes].reshape(shape) for each in places.reshape(len(corners), -1)],
        weights,
    )


def _of_laws(laws: RowLaws, moving: Sequence[int], width: float) -> Directions:
    """Return the directions of a column of laws, with the laws on a first axis."""
    with np.errstate(all="ignore"):
        ingredients_of = _of_counts if laws.family.discrete else _of_continuous_laws
        pulls, products, with_score, log_spread_slopes = map(
            nan_to_num, ingredients_of(laws, moving, width)
        )
    # Each function is weighted by its expected derivative over its variance.
    slopes, variance = pulls @ with_score, pulls @ products @ pulls.mT
    sizes = np.sqrt(np.maximum(diagonal(variance), TINY))
    correlation = variance / outer(sizes, sizes) + _RIDGE * np.eye(sizes.shape[1])
    weights = np.linalg.solve(correlation, slopes / sizes[..., None]) / sizes[..., None]
    return Directions(weights.mT @ pulls, weights.mT @ slopes, log_spread_slopes)


def _velocities(laws: RowLaws, moving: Sequence[int], y: Array) -> Array:
    """Return how fast the responses' scores fall, of shape (laws, parameters, responses)."""
    gaps = [laws.moved(k, -_STEP).score(y) - laws.moved(k, _STEP).score(y) for k in moving]
    return nan_to_num(np.stack(gaps, axis=1), posinf=0, neginf=0) / (2 * _STEP)


def _of_continuous_laws(laws: RowLaws, moving: Sequence[int], width: float) -> _Ingredients:
    """Return the ingredients for continuous laws, from the Hermite series of their scores."""
    hermite = _velocities(laws, moving, laws.quantile(basis.NODES)) @ basis.HERMITE_OF_VELOCITIES
    hermite *= np.abs(hermite) > _NOISE * np.abs(hermite).max(axis=2, keepdims=True)
    size = 2 + np.flatnonzero(hermite.any(axis=(0, 1))).max(initial=0)
    moments = basis.moments(width)
    with_score = moments.with_hermite[:size] @ hermite.mT
    pulls = (hermite @ moments.pulls)[..., :size]
    return _Ingredients(pulls, moments.products[:size, :size], with_score, hermite[..., 1:2])


def _of_counts(laws: RowLaws, moving: Sequence[int], width: float) -> _Ingredients:
    """Return the ingredients for laws of counts, by sums over bins.

    The pulls are a shift's and a widening's. A third parameter and each further one add a power.
    """
    degree = max(len(moving), 2)
    counts = laws.quantile(_EDGES)
    edges = cut_off(laws.score(counts))
    # How fast probability crosses each edge of a bin, as each parameter grows.
    flows = (
        _velocities(laws, moving, counts) * np.exp(-(edges[:, None] ** 2) / 2) / np.sqrt(2 * np.pi)
    )
    edges = cut_off(np.pad(edges, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf)))
    low, high = edges[:, :-1], edges[:, 1:]
    values = basis.over_intervals(low, high, width, degree, derivatives=False).values.swapaxes(0, 1)
    products = (values * normal_mass(low, high)[:, None]) @ values.mT
    return _Ingredients(
        pulls=basis.moments(width).centred[:degree, : degree + 1],
        products=products,
        with_score=np.diff(values) @ flows.mT,
        log_spread_slopes=np.zeros((len(values), len(moving), 1)),
    )
