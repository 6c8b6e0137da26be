"""A simulator with randomness of its own, and its linearisation near an estimate."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.base import Law, Numerics
from mmd_scale.models.custom import Simulator
from mmd_scale.models.parameters import LOG_PRIOR_WIDTH, PRIOR_WIDTH, Parameter, Rounded, Values
from mmd_scale.models.units import Standardization
from mmd_scale.types import Array

_LONGEST = 8192  # rows that a fit asks of one call, a limit on its cost
_MOST_REPLICATES = 48  # which give the simulation's standard error to about a tenth
_RETRIES = 20  # ``draw`` gives up after this many failed calls for each that succeeds
# A theta is unexplored if it lies more than this many radii from the centre of the ellipsoid that
# was simulated last. That is the longest step of the search.
_UNEXPLORED = 3


class Failure(NamedTuple):
    """A call that raised, or gave NaN."""

    text: str


class Linearisation(NamedTuple):
    """The simulated rows' mean ``Landmarks`` features near theta = 0: ``mean + slopes @ theta``."""

    mean: Array
    slopes: Array
    #: The bias that simulation noise gives ``slopes.T @ slopes``, of shape (p, p).
    excess: Array
    #: The mean features of each single call at theta = 0, of shape (calls, features).
    calls: Array
    #: The mean outer product of a single row's features.
    moments: Array
    #: The matrix that takes theta to radii of the ellipsoid that was simulated.
    reach: Array
    #: One standard error of ``mean``, from a parameter at its bound, whose slope is 0. Else 0.
    open_shift: Array


class BlackBox(Law):
    """The model of a ``Simulator`` with ``noise="rng"``, scored through its linearisation."""

    name = "simulator"
    bandwidth_by_column = True
    stepped = True
    numerics = Numerics(0, random=True)
    landmarks: Landmarks
    plane: Linearisation
    #: Whether the rows of one call proved to depend on each other.
    dependent = False
    #: With covariates, the rows that count. The others' responses in the data are outliers.
    good_rows: Array | slice = slice(None)

    def __init__(self, definition: Simulator, fixed: Mapping[str, Any], d: int) -> None:
        self.definition: Any = definition
        #: Each parameter's origin and spread, by which theta is centred on the estimate.
        self.region = dict.fromkeys(definition.names, (0.0, 1.0))
        self.prior = {k: v for k, v in (definition.prior or {}).items() if fixed.get(k) is None}
        super().__init__(fixed, d)

    def parameters(self, units: Standardization) -> list[Parameter]:
        parameters = []
        for name, ends in zip(self.definition.names, self.definition.bounds, strict=True):
            low, high = self.prior[name].support() if name in self.prior else ends
            low, high = max(ends[0], float(low)), min(ends[1], float(high))
            if not low < high:
                raise ValueError(f"prior[{name!r}] has no mass within the bounds {ends}")
            origin, spread = self.region[name]
            if name in self.definition.integer:
                p: Parameter = Rounded(name, (), low - 0.5, high + 0.5)
            else:
                p = Parameter(name, (), low, high, closed=tuple(filter(np.isfinite, ends)))
            width = PRIOR_WIDTH if p.linear else LOG_PRIOR_WIDTH
            parameters.append(replace(p, origin=origin, spread=spread, width=width))
        return parameters

    def informed(self, prior: Mapping[str, Any] | None) -> Self:
        """Return this model with the user's prior, which says where to search."""
        return self.changed(prior={**self.prior, **(prior or {})}).bound(self.units)

    def bandwidth_by_rule(self, rule: str, sample: Array) -> Array:
        """Return a bandwidth for each column apart, since their units may differ."""
        return bandwidths.by_column(rule, sample)

    @property
    def length(self) -> int:
        """The number of rows in one call: as many as the data has, up to a limit.

        The law of dependent rows may change with their number. With covariates it is all of them.
        """
        inputs = self.definition._inputs
        return len(inputs[1]) if inputs else min(self.units.n, _LONGEST)

    def called(self, values: Values, size: int, rng: np.random.Generator) -> Array | Failure:
        """Return one call's rows in the user's units, of shape (size, d), or its ``Failure``.

        Any covariates are the last columns, and only the ``good_rows`` are returned.
        A result of the wrong shape raises a ``ValueError``.
        """
        vector = np.array([values[name] for name in self.definition.names], float)
        where = ", ".join(f"{name}={float(values[name]):.4g}" for name in self.definition.names)
        try:
            with np.errstate(all="ignore"):
                out = self.definition.rows(vector, rng, size)
        except Exception as error:  # whatever the user's code raises
            return Failure(f"at {where} it raised {type(error).__name__}: {error}")
        rows = np.asarray(out, float)
        if np.isnan(rows).any():
            return Failure(f"at {where} it returned {'None' if out is None else 'NaN'}")
        covariates = self.definition._inputs[1] if self.definition._inputs else np.empty((size, 0))
        d = self.d - covariates.shape[1]
        if rows.shape != (size, d) and (d > 1 or rows.shape != (size,)):
            raise ValueError(
                f"simulate returned shape {rows.shape}; the data calls for ({size}, {d})"
            )
        return np.hstack([rows.reshape(size, d), covariates])[self.good_rows]

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        length = self.length if self.units.n > 1 else size
        parts: list[Array] = []
        failed = 0
        while sum(map(len, parts)) < size:
            rows = self.called(values, length, rng)
            if not isinstance(rows, Failure):
                parts.append(rows)
                continue
            failed += 1
            if failed > _RETRIES * (1 + len(parts)):
                raise ValueError(f"simulate keeps failing: {rows.text}")
        return np.concatenate(parts)[:size]

    def candidates(self, rows: Array) -> Array:
        return np.zeros((1, self.space.size))

    def replicates(self) -> list[Self]:
        """Return copies whose mean features each differ from these by one simulation error."""
        plane = self.plane
        noise = (plane.calls[:_MOST_REPLICATES] - plane.mean) / math.sqrt(len(plane.calls))
        alternating_signs = np.resize([1, -1], len(noise))[:, None]
        noise += alternating_signs * plane.open_shift
        return [self.changed(plane=plane._replace(mean=plane.mean + shift)) for shift in noise]

    def unexplored(self, thetas: Array) -> float:
        """Return the share of the thetas that lie far outside the region that was simulated."""
        return float(np.mean(np.abs(thetas @ self.plane.reach.T).max(axis=1) > _UNEXPLORED))

    def state(self) -> dict[str, Any]:
        landmarks, plane = self.landmarks, self.plane
        return {
            "units": self.region,
            "landmarks": [landmarks.points, landmarks.whitening],
            "plane": (plane.mean, plane.slopes, plane.excess),
        }

    def restored(self, state: Mapping[str, Any], theta: Array) -> Self:
        landmarks = Landmarks(self.units.kernel, *map(np.array, state["landmarks"]))
        # A saved fit has the mean, the slopes and the excess. The rest serves only the fitting.
        plane = Linearisation._make([*map(np.array, state["plane"]), *np.empty((4, 0))])
        model = self.changed(region=state["units"], landmarks=landmarks, plane=plane)
        return model.bound(self.units)
