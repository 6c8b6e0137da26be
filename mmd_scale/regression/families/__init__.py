"""The response families that users can name."""

from __future__ import annotations

from typing import Any

from mmd_scale.regression.families.base import ResponseFamily
from mmd_scale.regression.families.bernoulli import Bernoulli
from mmd_scale.regression.families.beta import Beta
from mmd_scale.regression.families.binomial import Binomial
from mmd_scale.regression.families.gamma import Exponential, Gamma
from mmd_scale.regression.families.lognormal import LogNormal
from mmd_scale.regression.families.negative_binomial import NegativeBinomial
from mmd_scale.regression.families.normal import Normal
from mmd_scale.regression.families.poisson import Poisson
from mmd_scale.regression.families.student import Student

FAMILIES: dict[str, ResponseFamily] = {
    family.name: family
    for family in (
        Normal(),
        Bernoulli(),
        Poisson(),
        Gamma(),
        Exponential(),
        Beta(),
        NegativeBinomial(),
        Binomial(),
        Student(),
        LogNormal(),
    )
}
_SCIPY_NAMES = {"norm": "normal"}


def family_named(model: Any) -> ResponseFamily:
    """From a name, or a ``scipy.stats`` family."""
    name = model if isinstance(model, str) else getattr(model, "name", type(model).__name__)
    if (family := FAMILIES.get(_SCIPY_NAMES.get(name, name))) is None:
        raise ValueError(
            f"with covariates, model must be one of {', '.join(FAMILIES)}, not {name!r}"
        )
    return family
