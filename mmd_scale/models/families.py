"""SciPy's univariate families: continuous ones by quadrature, discrete ones by enumeration."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mmd_scale.models import starts
from mmd_scale.models.base import Frame, Numerics, PointModel
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.quadrature import QuantileModel, along_one_shape
from mmd_scale.types import Array


def _shapes(law: Any, reach: float) -> list[Parameter]:
    names = [name.strip() for name in law.shapes.split(",")] if law.shapes else []
    if not hasattr(law, "_shape_info"):  # a user's subclass, whose shapes SciPy takes as positive
        return [Parameter(name, lower=0.0) for name in names]
    parameters = []
    for name, info in zip(names, law._shape_info(), strict=True):
        low, high = map(float, info.endpoints)
        whole = info.integrality and law.name != "nbinom"  # its n is a dispersion, and real
        width = 10 * reach if whole else None
        parameters.append(Parameter(name, (), low, high, integer=whole, width=width))
    return parameters


class _Family(PointModel):
    def __init__(self, law: Any, fixed: Mapping[str, Any], d: int) -> None:
        self.law, self.name = law, law.name
        if d != 1:
            raise ValueError(
                f"the {self.name} model is for one column, and the data has {d}; "
                "normal, mvnormal, normal_mixture, dirac and simulators take several"
            )
        self.shapes = [p.name for p in _shapes(law, 1.0)]
        super().__init__({**self.held_by_default(), **fixed}, d)
        if all(name in self.fixed for name in self.shapes):
            shapes = {name: self.fixed[name] for name in self.shapes}
            if np.isnan(law.support(*shapes.values())[0]):
                raise ValueError(f"fixed values {shapes} are impossible for the {self.name} model")

    def held_by_default(self) -> dict[str, float]:
        return {"loc": 0.0}

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        arguments = {p.name: int(values[p.name]) for p in self.space.parameters if p.integer}
        return self.law.rvs(**values | arguments, size=size, random_state=rng)[:, None].astype(
            float
        )

    def _encoded(self, values: Mapping[str, Any]) -> Array:
        thetas = self.space.encode(values)
        return thetas[np.isfinite(thetas).all(axis=1)]


class Continuous(_Family, QuantileModel):
    def held_by_default(self) -> dict[str, float]:
        if self.name == "beta":
            return {"loc": 0.0, "scale": 1.0}
        return {"loc": 0.0} if math.isinf(self.law.a) != math.isinf(self.law.b) else {}

    def parameters(self, frame: Frame) -> list[Parameter]:
        return [*_shapes(self.law, 1.0), frame.location(), frame.scale()]

    def quantiles(self, values: Values, levels: Array) -> Array:
        return values["loc"][:, None] + values["scale"][:, None] * self._unit(values, levels)

    def _unit(self, values: Values, levels: Array) -> Array:
        """Quantiles at loc 0 and scale 1, computed once for each distinct shape."""
        shapes = [values[name] for name in self.shapes]
        varying = [i for i, shape in enumerate(shapes) if (shape != shape[0]).any()]
        if len(varying) > 1:
            return self.law.ppf(levels, *(shape[:, None] for shape in shapes))
        if not varying:
            return self.law.ppf(levels, *(shape[0] for shape in shapes))[None]

        def at(chosen: Array) -> Array:
            arguments = (chosen[:, None] if i in varying else s[0] for i, s in enumerate(shapes))
            return self.law.ppf(levels, *arguments)

        distinct, where = np.unique(shapes[varying[0]], return_inverse=True)
        whole = self.space.parameters[varying[0]].integer
        return (at(distinct) if whole else along_one_shape(at, distinct))[where]

    def candidates(self, rows: Array) -> Array:
        held = {p.name: p.held for p in self.space.parameters if p.held is not None}
        plain = (rows[:, 0] - held.get("loc", 0.0)) / held.get("scale", 1.0)
        shapes = starts.shapes(self.name, self.space.parameters[:-2], plain, self.fixed)
        with np.errstate(all="ignore"):
            unit = self._unit(shapes, starts.LEVELS)
        return self._encoded(starts.matched(shapes, unit, rows[:, 0], held))


class Discrete(_Family):
    """The integers around the mean. Where they are too many, runs of them share a point."""

    numerics = Numerics(4)
    fixed_points = True
    level = 0

    def parameters(self, frame: Frame) -> list[Parameter]:
        reach = max(float(frame.reach[0] * frame.bandwidth[0]), 1.0)
        return [*_shapes(self.law, reach), Parameter("loc", integer=True, width=10 * reach)]

    def tuned(self, thetas: Array, level: int) -> Self:
        return self.changed(level=max(level, 0))

    def replicates(self) -> list[Self]:
        return [self.changed(level=self.level + 1)]

    def _window(self, thetas: Array) -> tuple[Array, Array, Array]:
        """The first integer, the length of a run, and the number of runs."""
        values, most = self.space.decode(thetas), 512 * 2**self.level
        shapes = [values[name] for name in self.shapes]
        with np.errstate(all="ignore"):
            first, last = self.law.support(*shapes)
            mean, variance = self.law.stats(*shapes)
            # variance / mean is the length of an exponential tail, as in nbinom.
            margin = (1 + self.level / 2) * (7 * np.sqrt(variance) + 2)
            tail = 16 * variance / np.maximum(mean - first, 1e-9)
            low = np.floor(np.fmax(first - 2, mean - margin))
            high = np.fmin(last + 2, mean + margin + tail)
            known = (high - low < 1e15) & np.isfinite(variance)
            low = np.where(np.isfinite(low), low, -most / 2) + values["loc"]
            span = np.where(known, high - low + values["loc"] + 2, most)
        run = 2 ** np.ceil(np.log2(np.maximum(span / (most - 1), 1))) * known + ~known
        return np.floor(low / run) * run, run, 16 * np.ceil((span / run + 1) / 16).astype(int)

    def counts(self, thetas: Array) -> Array:
        return self._window(thetas)[2]

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        low, run, count = (a[:, None] for a in self._window(anchors))
        values = {name: value[:, None] for name, value in self.space.decode(thetas).items()}
        edges = low + run * np.arange(count.max() + 1)
        weights, wide = np.empty((len(thetas), count.max())), run[:, 0] > 1
        with np.errstate(all="ignore"):
            if not wide.all():
                narrow = {name: value[~wide] for name, value in values.items()}
                weights[~wide] = self.law.pmf(edges[~wide, :-1], **narrow)
            if wide.any():
                broad = {name: value[wide] for name, value in values.items()}
                weights[wide] = np.diff(self.law.cdf(edges[wide] - 1, **broad))
        y = (edges[:, :-1] + (run - 1) / 2 - self.frame.centre) / self.frame.bandwidth
        return y[..., None], weights

    def candidates(self, rows: Array) -> Array:
        counts = np.round(rows[:, 0] * self.frame.bandwidth + self.frame.centre)
        loc = self.fixed.get("loc", np.quantile(counts, 0.01, method="lower"))
        shapes = starts.shapes(self.name, self.space.parameters[:-1], counts - loc, self.fixed)
        return self._encoded({**shapes, "loc": loc})


class GAndK(QuantileModel):
    """a + b (1 + 0.8 tanh(g z / 2)) (1 + z^2)^k z, for a standard normal z."""

    name = "g_and_k"

    def parameters(self, frame: Frame) -> list[Parameter]:
        if self.d != 1:
            raise ValueError(f"the g_and_k model is for one column, and the data has {self.d}")
        k = Parameter("k", lower=-0.5, width=1.0)
        return [frame.location("a"), frame.scale("b"), replace(Parameter("g"), width=3.0), k]

    @staticmethod
    def _bend(z: Array, g: Array, k: Array) -> Array:
        return (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z * z) ** k * z

    def quantiles(self, values: Values, levels: Array) -> Array:
        from scipy.special import ndtri

        a, b, g, k = (values[name][:, None] for name in "abgk")
        return a + b * self._bend(ndtri(levels), g, k)

    def candidates(self, rows: Array) -> Array:
        g, k = (a.ravel() for a in np.meshgrid([-2, -0.7, 0, 0.7, 2], [0, 0.3, 0.8]))
        shapes = {"g": g, "k": k}
        unit = self.quantiles({"a": 0 * g, "b": 1 + 0 * g, **shapes}, starts.LEVELS)
        found = starts.matched(shapes, unit, rows[:, 0], {})
        return self.space.encode({"a": found["loc"], "b": found["scale"], **found})

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        z = rng.standard_normal((size, 1))
        return values["a"] + values["b"] * self._bend(z, values["g"], values["k"])


class Dirac(PointModel):
    """All the mass at ``loc``."""

    name = "dirac"

    def parameters(self, frame: Frame) -> list[Parameter]:
        return [frame.location()]

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        loc = self.space.decode(thetas)["loc"]
        return loc.reshape(len(loc), 1, self.d), np.ones((len(loc), 1))

    def candidates(self, rows: Array) -> Array:
        return self.space.encode({"loc": np.vstack([np.median(rows, axis=0), rows[:256]])})

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return np.zeros((size, self.d)) + values["loc"]
