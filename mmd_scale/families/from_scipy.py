"""A family from any SciPy distribution, under SciPy's own names for its parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special, stats

from mmd_scale.families.distributions import shape_parameters
from mmd_scale.families.enumeration import Enumerated
from mmd_scale.families.family import Family, Part, PartValues
from mmd_scale.families.links import IDENTITY, LOG, Link, natural_link
from mmd_scale.families.quantiles import is_inverted, unit_quantiles
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

# An end of each of these moves with the parameters, which SciPy's own ends do not show.
_WITH_AN_EDGE = (
    "truncnorm",
    "loguniform",
    "reciprocal",
    "truncweibull_min",
    "truncpareto",
    "vonmises",
    "randint",
    "poisson_binom",
    "irwinhall",
    "truncexpon",
)
# The log density of each of these has a corner or a cusp, or may have one.
_WITH_A_CORNER = ("laplace", "laplace_asymmetric", "loglaplace", "dgamma", "dweibull", "gennorm")
# These have a distribution function of their own, which integrates anew for each row.
_SLOW = ("levy_stable", "studentized_range", "genhyperbolic", "geninvgauss", "norminvgauss")


def from_scipy(law: Any, fixed: Mapping[str, Any]) -> Family:
    """Return the family of a distribution, or refuse one that normal scores do not suit."""
    discrete = isinstance(law, stats.rv_discrete)
    # Without a distribution function of its own, SciPy sums the masses or integrates the density.
    summed = type(law)._cdf is (stats.rv_discrete if discrete else stats.rv_continuous)._cdf
    ends = float(law.a), float(law.b)
    usual_support = discrete or law.name == "beta" or ends in ((0, math.inf), (-math.inf, math.inf))
    if law.name in _WITH_AN_EDGE or not usual_support:
        raise ValueError(
            f"the {law.name} model does not suit normal scores, which a regression and censoring "
            "use: its information sits at an end of its support, which moves with its parameters. "
            "Use a family on the whole line or on the positive numbers, with truncated= for any "
            "known limit"
        )
    if law.name in _SLOW or (summed and not (discrete and law.a >= 0)):
        raise ValueError(
            f"the {law.name} model does not suit normal scores, which a regression and censoring "
            "use: SciPy integrates its distribution function anew for each row, which is too slow"
        )
    if law.name == "skewnorm":
        return _SkewNormal(law, fixed)
    return _Summed(law, fixed) if summed else ScipyFamily(law, fixed)


class ScipyFamily(Family):
    """A family with a SciPy distribution's own parameters.

    Its first parameter is ``scale`` on the positive numbers, and ``loc`` on the whole line.

    Counts and proportions have neither, and their first parameter is their first shape. Shapes
    that are whole numbers must be fixed.
    """

    def __init__(self, law: Any, fixed: Mapping[str, Any]) -> None:
        self.distribution, self.name = law, law.name
        self.smooth = law.name not in _WITH_A_CORNER
        self.discrete = isinstance(law, stats.rv_discrete)
        shapes = shape_parameters(law, 1.0)
        unknown = [p.name for p in shapes if p.integer and fixed.get(p.name) is None]
        if unknown:
            raise ValueError(
                f"{unknown[0]} of the {law.name} model is a whole number, which normal scores "
                "cannot estimate: give it in fixed"
            )
        shapes.sort(key=lambda p: p.integer)
        parts = [
            Part(p.name, IDENTITY if p.integer else natural_link(p.lower, p.upper)) for p in shapes
        ]
        if self.discrete or law.name == "beta":
            self.central, self.support = False, "within its support"
        elif law.a == 0:
            self.moves = "scale"
            self.support = "positive"
            parts = [Part("scale", LOG), *parts]
        else:
            self.moves, parts = "loc", [Part("loc", IDENTITY), Part("scale", LOG), *parts]
        self.parts = tuple(parts)
        self._shapes = [p.name for p in shape_parameters(law, 1.0)]

    @property
    def response_link(self) -> Link:
        return natural_link(0.0, 1.0) if self.name == "beta" else super().response_link

    def inside(self, y: Array, trials: Any = None) -> Array:
        if not self.discrete:
            return super().inside(y)
        return (y == np.round(y)) & (y >= self.distribution.a) & (y <= self.distribution.b)

    def quantile(self, scores: Array, values: PartValues, trials: Any) -> Array:
        """Return the responses that have some normal scores.

        Where SciPy would search for each quantile apart, they are found together.
        """
        if self.discrete or not is_inverted(self.distribution):
            return super().quantile(scores, values, trials)
        given = self.arguments(values, trials)
        columns = np.broadcast_arrays(scores, *(given[name] for name in self._shapes))
        levels, places = np.unique(special.ndtr(columns[0]), return_inverse=True)
        table = np.column_stack([np.zeros(places.size), *map(np.ravel, columns[1:])])
        shapes, rows = np.unique(table, axis=0, return_inverse=True)
        by_shape = unit_quantiles(self.distribution, shapes[:, 1:], levels)
        standard_quantiles = by_shape[rows.ravel(), places.ravel()].reshape(columns[0].shape)
        return given.get("loc", 0.0) + given.get("scale", 1.0) * standard_quantiles

    def mean(self, values: PartValues, trials: Any) -> Array:
        given = self.arguments(values, trials)
        loc, scale = given.pop("loc", 0.0), given.pop("scale", 1.0)
        # SciPy may integrate for each row, and most rows share their shapes.
        shapes = {
            name: value if np.ptp(value) else np.ravel(value)[0]
            for name, value in given.items()
            if np.size(value)
        }
        with np.errstate(all="ignore"), ignoring_warnings():
            means = loc + scale * self.distribution.mean(**given | shapes)
        return means + np.zeros(np.broadcast_shapes(*map(np.shape, values)))


class _Summed(Enumerated, ScipyFamily):
    """Counts for which SciPy has only the masses."""


class _SkewNormal(ScipyFamily):
    """The skew-normal law by Owen's function, since SciPy integrates each row of the thin tail."""

    def below(self, y: Array, values: PartValues, trials: Any) -> Array:
        x = (y - values[0]) / values[1]
        return np.clip(special.ndtr(x) - 2 * special.owens_t(x, values[2]), 0, 1)

    def above(self, y: Array, values: PartValues, trials: Any) -> Array:
        return self.below(-y, [-values[0], values[1], -values[2]], trials)
