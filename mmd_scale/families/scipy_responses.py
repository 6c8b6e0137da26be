"""A SciPy distribution as the response of a regression, which is fitted on normal scores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from mmd_scale.families.enumeration import Enumerated
from mmd_scale.families.family import Family, Part, PartValues
from mmd_scale.families.from_scipy import ScipyFamily
from mmd_scale.families.links import IDENTITY, LOG, LOGIT, Link
from mmd_scale.types import Array

# The support of each of these moves with its parameters, which ``ScipyFamily.ends`` need not show.
_WITH_A_MOVING_SUPPORT = (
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
# These have a distribution function of their own, which integrates anew for each row.
_SLOW = ("levy_stable", "studentized_range", "genhyperbolic", "geninvgauss", "norminvgauss")


def as_response(family: ScipyFamily, fixed: Mapping[str, Any]) -> Family:
    """Return a family with the parameters that a regression has, or refuse an unsuitable one."""
    _check_suits_normal_scores(family, fixed)
    if family.name == "skewnorm":
        return _SkewNormal(family)
    return _Response(family) if family.defines("_cdf") else _SummedResponse(family)


def _check_suits_normal_scores(family: ScipyFamily, fixed: Mapping[str, Any]) -> None:
    """Refuse an unsuitable support, a slow distribution function, and a free whole number.

    A support that only a shape narrows, as that of ``genextreme``, may still be suitable.
    """
    refusal = (
        f"the {family.name} model does not suit normal scores, which a regression and censoring use"
    )
    is_unbounded = family.ends in ((0, math.inf), (-math.inf, math.inf))
    has_a_usual_support = is_unbounded or family.discrete or family.name == "beta"
    if family.name in _WITH_A_MOVING_SUPPORT or not has_a_usual_support:
        raise ValueError(
            f"{refusal}: its information sits at an end of its support, which moves with its "
            "parameters. Use a family on the whole line or on the positive numbers, with "
            "truncated= for any known limit"
        )
    can_be_enumerated = family.discrete and family.ends[0] >= 0
    if family.name in _SLOW or not (family.defines("_cdf") or can_be_enumerated):
        raise ValueError(
            f"{refusal}: SciPy integrates its distribution function anew for each row, which is "
            "too slow"
        )
    for shape in family.shape_parameters():
        if shape.integer and fixed.get(shape.name) is None:
            raise ValueError(
                f"{shape.name} of the {family.name} model is a whole number, which normal scores "
                "cannot estimate: give it in fixed"
            )


class _Response(ScipyFamily):
    """A family with a central parameter first, and with ``loc`` only if it is on the whole line.

    That is ``scale`` on the positive numbers, and ``loc`` on the whole line. Counts and proportions
    have neither, and their first parameter is their first shape that is no whole number.
    """

    def __init__(self, family: ScipyFamily) -> None:
        super().__init__(family.distribution)
        is_integer = {shape.name: shape.integer for shape in family.shape_parameters()}
        shapes = sorted(family.parts[: len(self.shapes)], key=lambda part: is_integer[part.name])
        if self.discrete or self.name == "beta":
            self.central, self.support = False, self._support_in_words()
            self.parts = tuple(shapes)
        elif self.ends[0] == 0:
            self.moves, self.support = "scale", "positive"
            self.parts = Part("scale", LOG), *shapes
        else:
            self.moves = "loc"
            self.parts = Part("loc", IDENTITY), Part("scale", LOG), *shapes

    def _support_in_words(self) -> str:
        """Return what the responses are, in words, for a family of counts or of proportions."""
        if not self.discrete:
            return "strictly between 0 and 1"
        low, _ = self.ends
        return f"whole numbers from {low:g} up" if math.isfinite(low) else "whole numbers"

    @property
    def response_link(self) -> Link:
        return LOGIT if self.name == "beta" else super().response_link

    def inside(self, y: Array, trials: Any = None) -> Array:
        if not self.discrete:
            return super().inside(y)
        low, high = self.ends
        return (y == np.round(y)) & (y >= low) & (y <= high)


class _SummedResponse(Enumerated, _Response):
    """Counts for which SciPy has only the masses."""


class _SkewNormal(_Response):
    """The skew-normal law by Owen's function, since SciPy integrates each row of the thin tail.

    In that tail the two terms cancel, so a chance under about 1e-16 may come out as 0.
    """

    def cdf(self, y: Array, values: PartValues, trials: Any) -> Array:
        loc, scale, skew = values
        z = (y - loc) / scale
        return np.clip(special.ndtr(z) - 2 * special.owens_t(z, skew), 0, 1)

    def sf(self, y: Array, values: PartValues, trials: Any) -> Array:
        loc, scale, skew = values
        return self.cdf(-y, [-loc, scale, -skew], trials)
