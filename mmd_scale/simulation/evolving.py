"""A search of the whole box by differential evolution, which needs no slope and bears noise."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import thinning
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.black_box import BlackBox
from mmd_scale.simulation.calls import Calls
from mmd_scale.types import Array

_BUDGET_SHARE = 0.36  # of the budget of calls, which this search may spend
_ROWS = 1024  # the most rows of a call that are scored, which rank it well enough
_GUIDANCE = 0.02  # the weight of the gap between quartiles, beside a distance that is at most 2
_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Distance:
    """The distance from the data, whose mean features are ``data_features``, to simulated rows.

    Where the two are too far apart for the kernel, the gap between their quartiles shows the way.
    """

    landmarks: Landmarks
    data_features: Array
    quartiles: Array
    contaminated: bool

    def __call__(self, rows: Array) -> float:
        rows = rows[thinning(len(rows), _ROWS)]
        features = self.landmarks.mean(rows)
        mass = (
            np.clip(features @ self.data_features / (features @ features + 1e-300), 0.5, 1)
            if self.contaminated
            else 1
        )
        misfit = np.linalg.norm(mass * features - self.data_features)
        kernel_distance = misfit / np.linalg.norm(self.data_features)
        quartile_gaps = np.arcsinh(np.quantile(rows, _QUARTILES, axis=0) - self.quartiles)
        return float(
            kernel_distance + _GUIDANCE * kernel_distance**2 * np.abs(quartile_gaps).mean()
        )


def _initial_thetas(model: BlackBox, count: int, rng: np.random.Generator) -> Array:
    """Return a Latin hypercube of thetas from the priors, the bounds and around the starts."""
    columns = []
    starts = dict(zip(model.definition.names, model.definition.start, strict=True))
    for parameter, _ in model.space.free:
        levels = (rng.permutation(count) + 0.5) / count
        start = starts[parameter.name]
        z = ndtri(levels)
        lower, upper = parameter.lower, parameter.upper
        start = start if start is not None and lower < start < upper else None
        if start is None and parameter.linear and parameter.name not in model.prior:
            raise ValueError(
                f"the Simulator needs bounds, a prior or a start for {parameter.name!r}"
            )
        centre = 0.0 if start is None else parameter.encode(np.array([start])).item()
        unit = (abs(centre) or 1.0) if parameter.linear else 1.0
        # Steps of every size, since the scale is not known.
        steps = np.sinh(2 * z) * unit if parameter.linear else 2.5 * z
        coordinates = centre + steps
        law = model.prior.get(parameter.name)
        if law:
            low, high = law.cdf([lower, upper])
            coordinates = parameter.encode(law.ppf(low + levels * (high - low)))[:, 0]
        elif upper - lower < np.inf:  # half of them evenly, and half towards the ends
            coordinates[::2] = parameter.encode(lower + levels * (upper - lower))[::2, 0]
        if start is not None:
            near = 0.3 * z[: count // 8] * unit
            coordinates[: count // 8], coordinates[0] = centre + near, centre
        columns.append(coordinates)
    return np.column_stack(columns)


def population(
    calls: Calls, sample: Array, contaminated: bool, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the best thetas tried, best first, and how widely each coordinate was searched."""
    model = calls.model
    allowed = int(_BUDGET_SHARE * calls.budget)
    jittered = np.resize(sample, (max(len(sample), 512), model.d))
    jittered = jittered + rng.normal(0, 0.3 / model.d**0.5, jittered.shape)
    landmarks = Landmarks.among(model.units.kernel, jittered, rng)
    distance = Distance(
        landmarks, landmarks.mean(sample), np.quantile(sample, _QUARTILES, 0), contaminated
    )

    def score(thetas: Array) -> Array:
        return np.array([np.inf if value is None else value for value in calls(thetas, distance)])

    thetas = _initial_thetas(model, allowed // 4, rng)
    distances = score(thetas)
    widths = np.subtract(*np.quantile(thetas, [0.85, 0.15], axis=0)) / 2
    if not np.isfinite(distances).any():
        raise ValueError(
            f"simulate(theta, rng, n) failed in each of {len(thetas)} calls: {calls.failures[0]}"
        )
    size = min(12 + 8 * model.space.size, allowed // 6)
    while True:
        kept = np.argsort(distances, kind="stable")[: min(size, np.isfinite(distances).sum())]
        thetas, distances = thetas[kept], distances[kept]
        if calls.count + size > allowed:
            return thetas, widths
        candidates, heads, tails = rng.integers(len(thetas), size=(3, size))
        parents = np.minimum(candidates, rng.integers(len(thetas), size=size))  # the better of two
        moves = (thetas[heads] - thetas[tails]) * rng.uniform(0.2, 1, (size, 1))
        spread = thetas.std(axis=0) if len(thetas) > 3 else widths
        children = thetas[parents] + moves + 0.03 * spread * rng.standard_normal(moves.shape)
        thetas, distances = np.vstack([thetas, children]), np.r_[distances, score(children)]
