"""The g-and-k distribution, and the point mass."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.families.laws import starts
from mmd_scale.models.base import PointModel, Standardization
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.types import Array


class GAndK(QuantileModel):
    """The law of a + b (1 + 0.8 tanh(g z / 2)) (1 + z^2)^k z, for a standard normal z."""

    name = "g_and_k"
    stackable = True

    def parameters(self, units: Standardization) -> list[Parameter]:
        if self.d != 1:
            raise ValueError(f"the g_and_k model is for one column, and the data has {self.d}")
        k = Parameter("k", lower=-0.5, width=1.0)
        return [units.location("a"), units.scale("b"), replace(Parameter("g"), width=3.0), k]

    @staticmethod
    def _bend(z: Array, g: Array, k: Array) -> Array:
        return (1 + 0.8 * np.tanh(g * z / 2)) * (1 + z * z) ** k * z

    def quantiles(self, values: Values, levels: Array) -> Array:
        from scipy.special import ndtri

        a, b, g, k = (values[name][:, None] for name in "abgk")
        return a + b * self._bend(ndtri(levels), g, k)

    def candidates_by_group(self, samples: Array) -> Array:
        g, k = (a.ravel() for a in np.meshgrid([-2, -0.7, 0, 0.7, 2], [0, 0.3, 0.8]))
        shapes = {"g": g, "k": k}
        unit = self.quantiles({"a": 0 * g, "b": 1 + 0 * g, **shapes}, starts.LEVELS)
        matched = starts.matched(shapes, unit[None], np.sort(samples[..., 0]), {})
        return self.encode_by_group({"a": matched["loc"], "b": matched["scale"], **matched})

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        z = rng.standard_normal((size, 1))
        return values["a"] + values["b"] * self._bend(z, values["g"], values["k"])


class Dirac(PointModel):
    """All the mass at ``loc``."""

    name = "dirac"

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [units.location()]

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        loc = self.space.decode(thetas)["loc"]
        return loc.reshape(len(loc), 1, self.d), np.ones((len(loc), 1))

    def candidates(self, rows: Array) -> Array:
        return self.space.encode({"loc": np.vstack([np.median(rows, axis=0), rows[:256]])})

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return np.zeros((size, self.d)) + values["loc"]

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        """Return None: the point stands for the rows' centre, and is not meant as their law."""
        return None
