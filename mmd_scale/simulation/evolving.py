"""A search of the whole box by differential evolution, which needs no slope and bears noise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import TINY, thinning
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.parameters import LOG_PRIOR_WIDTH, Parameter
from mmd_scale.simulation.calls import Calls
from mmd_scale.types import Array

_BUDGET_SHARE = 0.36  # of the budget of calls, which this search may spend
_ROWS = 1024  # the most rows of a call that are scored, which rank it well enough
_GUIDANCE = 0.02  # the weight of the gap in quartiles; small, so that it only ranks far-off thetas
_QUARTILES = (0.25, 0.5, 0.75)
_LEAST_MASS = 0.5  # of the rows that a law must explain, since outliers are taken as a minority
# The landmarks are chosen among copies of the data's rows that are moved by noise, so that they
# also cover the places between tied or few rows.
_JITTERED_ROWS = 512  # the fewest copies, which must be several times the landmarks
_JITTER = 0.3  # the noise's length in bandwidths, within which a copy stays close to its row
_FIRST_GENERATION_PART = 4  # the first generation takes one in this many of the search's calls
_NEAR_START_PART = 8  # one in this many of its thetas is near the user's start, which may be wrong
_NEAR_START = 0.3  # their standard deviation, in a logarithm, or as a share of the steps' unit
_LONGEST_UNIT = 100  # bandwidths. From steps of that size a small budget still finds a location
_MEMBERS, _MEMBERS_PER_PARAMETER = 12, 8  # in the population: a base, and more for each parameter
_LEAST_GENERATIONS = 6  # the population is made smaller if the calls would not pay for this many
# A child is its parent, plus a random share in this range of the gap between two other members.
_DIFFERENTIAL_WEIGHTS = (0.2, 1)
_MUTATION = 0.03  # noise added to a child, as a share of the population's spread, lest it collapse
_LEAST_FOR_A_SPREAD = 4  # members. With fewer, the first generation's spread serves.


@dataclass(frozen=True)
class Distance:
    """The distance from the data, whose mean features are ``data_features``, to simulated rows.

    Where the two are too far apart for the kernel, the gap from the data's ``quartiles`` shows the
    way. If the data is ``contaminated``, the simulated rows need explain only half of it or more.
    """

    landmarks: Landmarks
    data_features: Array
    quartiles: Array
    contaminated: bool

    def __call__(self, rows: Array) -> float:
        rows = rows[thinning(len(rows), _ROWS)]
        features = self.landmarks.mean(rows)
        mass = 1.0
        if self.contaminated:
            best_mass = features @ self.data_features / (features @ features + TINY)
            mass = np.clip(best_mass, _LEAST_MASS, 1)
        misfit = np.linalg.norm(mass * features - self.data_features)
        kernel_distance = misfit / np.linalg.norm(self.data_features)
        quartile_gaps = np.arcsinh(np.quantile(rows, _QUARTILES, axis=0) - self.quartiles)
        guidance = _GUIDANCE * kernel_distance**2 * np.abs(quartile_gaps).mean()
        return float(kernel_distance + guidance)


def population(
    calls: Calls, sample: Array, contaminated: bool, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the best thetas tried, best first, and how widely each coordinate was searched.

    The shapes are (members, p) and (p,). A width is about a standard deviation of the first
    generation. ``sample`` has some of the data's rows, in standard units.
    """
    model = calls.model
    allowed = int(_BUDGET_SHARE * calls.budget)
    distance = _distance_from(sample, model, contaminated, rng)

    def distances_at(thetas: Array) -> Array:
        return np.array([np.inf if value is None else value for value in calls(thetas, distance)])

    first_count = allowed // _FIRST_GENERATION_PART
    thetas = np.column_stack(
        [_first_values(model, parameter, first_count, rng) for parameter, _ in model.space.free]
    )
    distances = distances_at(thetas)
    low, high = np.quantile(thetas, [0.15, 0.85], axis=0)  # about one deviation each way
    widths = (high - low) / 2
    if not np.isfinite(distances).any():
        raise ValueError(
            f"simulate(theta, rng, n) failed in each of {len(thetas)} calls: {calls.failures[0]}"
        )
    wanted_size = _MEMBERS + _MEMBERS_PER_PARAMETER * model.space.size
    population_size = min(wanted_size, allowed // _LEAST_GENERATIONS)
    while True:
        survivor_count = min(population_size, np.isfinite(distances).sum())
        survivors = np.argsort(distances, kind="stable")[:survivor_count]
        thetas, distances = thetas[survivors], distances[survivors]
        if calls.count + population_size > allowed:
            return thetas, widths
        spread = thetas.std(axis=0) if len(thetas) >= _LEAST_FOR_A_SPREAD else widths
        children = _children(thetas, population_size, spread, rng)
        thetas = np.vstack([thetas, children])
        distances = np.r_[distances, distances_at(children)]


def _distance_from(
    sample: Array, model: BlackBox, contaminated: bool, rng: np.random.Generator
) -> Distance:
    """Return the distance from a standardised sample of the data, on landmarks near its rows."""
    repeated = np.resize(sample, (max(len(sample), _JITTERED_ROWS), model.d))
    jittered = repeated + rng.normal(0, _JITTER / model.d**0.5, repeated.shape)
    landmarks = Landmarks.among(model.units.kernel, jittered, rng)
    quartiles = np.quantile(sample, _QUARTILES, axis=0)
    return Distance(landmarks, landmarks.mean(sample), quartiles, contaminated)


def _first_values(
    model: BlackBox, parameter: Parameter, count: int, rng: np.random.Generator
) -> Array:
    """Return one parameter's ``count`` values of theta in the first generation.

    They are a coordinate of a Latin hypercube, spread by the prior, the bounds or the start.
    """
    levels = (rng.permutation(count) + 0.5) / count
    scores = ndtri(levels)
    lower, upper = parameter.lower, parameter.upper
    prior = model.prior.get(parameter.name)
    start = model.definition.start[model.definition.names.index(parameter.name)]
    has_a_start = start is not None and lower < start < upper
    if parameter.linear and not (has_a_start or prior):
        raise ValueError(f"the Simulator needs bounds, a prior or a start for {parameter.name!r}")
    centre = parameter.encode(np.array([start])).item() if has_a_start else 0.0
    start_size = step_unit = 1.0
    if parameter.linear and centre:
        start_size = abs(centre)
        step_unit = min(start_size, _reach_of_the_data(model, centre))
    if prior:
        low, high = prior.cdf([lower, upper])
        coordinates = parameter.encode(prior.ppf(low + levels * (high - low)))[:, 0]
    elif parameter.linear:  # steps of every size, since the scale is not known
        # The second term makes up for a small unit, so that the longest step stays as long.
        growth = 2 + np.log(start_size / step_unit) / scores.max()
        coordinates = centre + np.sinh(growth * scores) * step_unit
    else:
        coordinates = centre + LOG_PRIOR_WIDTH * scores
        if upper - lower < np.inf:  # such logits crowd both bounds, so half are spread evenly
            coordinates[::2] = parameter.encode(lower + levels * (upper - lower))[::2, 0]
    if has_a_start:
        near = slice(count // _NEAR_START_PART)
        coordinates[near] = centre + _NEAR_START * scores[near] * step_unit
        coordinates[0] = centre
    return coordinates


def _reach_of_the_data(model: BlackBox, start: float) -> float:
    """Return the longest unit for steps from a start, were it the location of the nearest column.

    For data far from 0, such as times, that is much less than the start's own size.
    """
    units = model.units
    return float((np.abs(start - units.centre) + _LONGEST_UNIT * units.bandwidth).min())


def _children(members: Array, count: int, spread: Array, rng: np.random.Generator) -> Array:
    """Return ``count`` more thetas to try, from a population that is sorted with the best first."""
    candidates, heads, tails = rng.integers(len(members), size=(3, count))
    rivals = rng.integers(len(members), size=count)
    parents = np.minimum(candidates, rivals)  # the better of the two
    moves = (members[heads] - members[tails]) * rng.uniform(*_DIFFERENTIAL_WEIGHTS, (count, 1))
    return members[parents] + moves + _MUTATION * spread * rng.standard_normal(moves.shape)
