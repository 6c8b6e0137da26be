"""Laws with a formula of their own: g-and-k, the point mass, and two newer classes of SciPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from mmd_scale.data.rows import Block
from mmd_scale.families.laws import starts
from mmd_scale.models.base import Law
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.models.points import PointModel
from mmd_scale.models.quadrature import QuantileModel
from mmd_scale.models.units import Standardization
from mmd_scale.types import Array

_ASYMMETRY = 0.8  # the g-and-k law's c, which Rayner and MacGillivray (2002) fix at this value
# Its starts run from strong skew either way to none, and from normal tails to heavy ones.
_G_STARTS, _K_STARTS = (-2, -0.7, 0, 0.7, 2), (0, 0.3, 0.8)
_DIRAC_STARTS = 256  # rows that are tried as the point, beside the median


class _OneColumn(QuantileModel):
    """A continuous law whose quantiles have a formula here."""

    def __init__(self, fixed: Mapping[str, Any], d: int) -> None:
        if d != 1:
            raise ValueError(f"the {self.name} model is for one column, and the data has {d}")
        super().__init__(fixed, d)

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return self.quantiles({k: np.reshape(v, 1) for k, v in values.items()}, rng.random(size)).T

    def _matched(self, quartiles: Array, rows: Array) -> tuple[Array, Array]:
        """Return locs and scales that take a standard law's ``quartiles`` to the rows'."""
        matched = starts.matched({}, quartiles[None, None], np.sort(rows.T), {})
        return matched["loc"][0], matched["scale"][0]


class ByMuAndSigma(_OneColumn):
    """SciPy's class ``Normal``."""

    name = "Normal"

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [units.location("mu"), units.scale("sigma")]

    def quantiles(self, values: Values, levels: Array) -> Array:
        return values["mu"][:, None] + values["sigma"][:, None] * ndtri(levels)

    def candidates(self, rows: Array) -> Array:
        mu, sigma = self._matched(ndtri(starts.QUARTILES), rows)
        return self.space.encode({"mu": mu, "sigma": sigma})


class ByItsEnds(_OneColumn):
    """SciPy's class ``Uniform``."""

    name = "Uniform"

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [units.location("a"), units.location("b")]

    def quantiles(self, values: Values, levels: Array) -> Array:
        a, b = values["a"][:, None], values["b"][:, None]
        return np.where(a < b, a + (b - a) * levels, np.nan)

    def candidates(self, rows: Array) -> Array:
        a, width = self._matched(starts.QUARTILES, rows)
        return self.space.encode({"a": a, "b": a + width})


#: SciPy's newer classes whose parameters are not those of the families in lower case.
NEWER_CLASSES: dict[str, type[Law]] = {"Normal": ByMuAndSigma, "Uniform": ByItsEnds}


class GAndK(_OneColumn):
    """The law of a + b (1 + 0.8 tanh(g z / 2)) (1 + z^2)^k z, for a standard normal z."""

    name = "g_and_k"
    stackable = True

    def parameters(self, units: Standardization) -> list[Parameter]:
        k = Parameter("k", lower=-0.5, width=1.0)
        return [units.location("a"), units.scale("b"), Parameter("g", width=3.0), k]

    @staticmethod
    def _standard_quantile(z: Array, g: Array, k: Array) -> Array:
        """Return the quantile at the normal score z, for a = 0 and b = 1."""
        return (1 + _ASYMMETRY * np.tanh(g * z / 2)) * (1 + z * z) ** k * z

    def quantiles(self, values: Values, levels: Array) -> Array:
        a, b, g, k = (values[name][:, None] for name in "abgk")
        return a + b * self._standard_quantile(ndtri(levels), g, k)

    def candidates_by_group(self, samples: Array) -> Array:
        g, k = (a.ravel() for a in np.meshgrid(_G_STARTS, _K_STARTS))
        shapes = {"g": g, "k": k}
        quartiles = self.quantiles({"a": 0 * g, "b": 1 + 0 * g, **shapes}, starts.QUARTILES)
        matched = starts.matched(shapes, quartiles[None], np.sort(samples[..., 0]), {})
        return self.space.encode_by_group({"a": matched["loc"], "b": matched["scale"], **matched})

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        z = rng.standard_normal((size, 1))
        return values["a"] + values["b"] * self._standard_quantile(z, values["g"], values["k"])


class Dirac(PointModel):
    """All the mass at ``loc``."""

    name = "dirac"

    def parameters(self, units: Standardization) -> list[Parameter]:
        return [units.location()]

    def points(self, thetas: Array, anchors: Array) -> tuple[Array, Array]:
        loc = self.space.decode(thetas)["loc"]
        return loc.reshape(len(loc), 1, self.d), np.ones((len(loc), 1))

    def candidates(self, rows: Array) -> Array:
        return self.space.encode(
            {"loc": np.vstack([np.median(rows, axis=0), rows[:_DIRAC_STARTS]])}
        )

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        return np.zeros((size, self.d)) + values["loc"]

    def quadrature_points(self, theta: Array, sample: Array) -> Block | None:
        """Return None: the point stands for the rows' centre, and is not meant as their law."""
        return None
