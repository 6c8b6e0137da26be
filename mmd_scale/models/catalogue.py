"""From the ``model`` argument to a Model."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from mmd_scale.models.base import Model
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.custom import ScoreModel, Simulator
from mmd_scale.models.gaussian import MultivariateNormal, Normal, NormalMixture
from mmd_scale.models.simple import Dirac, GAndK
from mmd_scale.models.simulated import Scored, Simulated

BUILT_IN: dict[str, type[Model]] = {
    "normal": Normal,
    "mvnormal": MultivariateNormal,
    "normal_mixture": NormalMixture,
    "dirac": Dirac,
    "g_and_k": GAndK,
}


def resolve(model: Any, fixed: Any, d: int) -> Model:
    """The model for d columns, in the user's units."""
    fixed = as_fixed(fixed)
    if isinstance(model, str) and model in BUILT_IN:
        return BUILT_IN[model](fixed, d)
    if isinstance(model, Simulator):
        return (BlackBox if model.noise == "rng" else Simulated)(model, fixed, d)
    if isinstance(model, ScoreModel):
        return Scored(model, fixed, d)

    from scipy import stats

    from mmd_scale.models import modern
    from mmd_scale.models.continuous import Continuous
    from mmd_scale.models.discrete import Discrete

    if modern.is_modern(model):
        if (name := modern.classic_name(model)) is None:
            return modern.own_model(model, fixed, d)
        model = name
    if isinstance(model, str) and model in modern.BY_NAME:
        return modern.BY_NAME[model](fixed, d)
    law = scipy_family(model, "model", tuple(BUILT_IN)) if isinstance(model, str) else model
    if law is stats.norm:
        return Normal(fixed, d)
    if isinstance(law, stats.rv_continuous):
        return Continuous(law, fixed, d)
    if isinstance(law, stats.rv_discrete):
        return Discrete(law, fixed, d)
    frozen = hasattr(law, "dist") or hasattr(law, "icdf")
    hint = "; pass the family itself, and its values as fixed" * frozen
    raise TypeError(
        f"model must be a name, a univariate scipy.stats family, a Simulator or a ScoreModel, "
        f"not {type(model).__name__}{hint}"
    )


def as_fixed(fixed: Any) -> Mapping[str, Any]:
    if fixed is not None and not isinstance(fixed, Mapping):
        raise TypeError(f"fixed must be a dict such as {{'scale': 1.0}}, not {fixed!r}")
    return fixed or {}


def scipy_family(name: str, role: str, others: tuple[str, ...]) -> Any:
    from scipy import stats

    kinds = (stats.rv_continuous, stats.rv_discrete)
    known = {key: law for key, law in vars(stats).items() if isinstance(law, kinds)}
    if name not in known:
        close = difflib.get_close_matches(name.lower(), [*others, *known], 1)
        raise ValueError(
            f"unknown {role} {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}; "
            f"choose from {', '.join(others)}, or a univariate scipy.stats family"
        )
    return known[name]
