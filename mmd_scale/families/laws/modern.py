"""SciPy's newer distribution classes, such as ``stats.Normal`` and ``make_distribution``'s."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import stats

from mmd_scale.families.from_scipy import ScipyFamily
from mmd_scale.families.laws.continuous import Continuous
from mmd_scale.families.laws.discrete import Discrete
from mmd_scale.models.base import Law
from mmd_scale.types import Array

# Newer classes that are fitted as the older family of another name.
_CLASSIC = {"Logistic": "logistic", "Binomial": "binom"}


def is_modern(model: Any) -> bool:
    """Return whether a model is one of SciPy's newer distribution classes."""
    return (
        isinstance(model, type) and hasattr(model, "icdf") and hasattr(model, "_parameterizations")
    )


def classic_name(kind: type) -> str | None:
    """Return the name under which the catalogue has the same family, or None."""
    if kind is getattr(stats, kind.__name__, None):
        return _CLASSIC.get(kind.__name__, kind.__name__)
    # make_distribution keeps no reference to the family that it wraps, but names it.
    wrapped = re.match(r"This class represents `scipy\.stats\.(\w+)`", kind.__doc__ or "")
    return wrapped[1] if wrapped and hasattr(stats, wrapped[1]) else None


class _AsClassic:
    """A user's own class, under the older interface. Its shapes are all of its parameters."""

    kind: Any  # that class

    def _shape_info(self) -> list[SimpleNamespace]:
        """Return each parameter's range, in the form that SciPy's older families give it."""
        infos = []
        for parameter in _parameters(self.kind).values():
            # An end that another parameter sets is checked by the class itself.
            pairs = zip(parameter.domain.endpoints, (-np.inf, np.inf), strict=True)
            ends = [
                infinity if isinstance(end, str) or callable(end) else end
                for end, infinity in pairs
            ]
            infos.append(SimpleNamespace(endpoints=ends, integrality=False))
        return infos

    def _at(self, shapes: Any) -> Any:
        """Return the class's law at some values of its parameters."""
        return self.kind(**dict(zip(_parameters(self.kind), shapes, strict=True)))

    def _get_support(self, *shapes: Any) -> tuple[Array, Array]:
        return self._at(shapes).support()

    def _argcheck(self, *shapes: Any) -> Array:
        """Return where the parameters are valid. The newer classes give NaN where they are not."""
        return ~np.isnan(self._get_support(*shapes)[0])

    def _pdf(self, x: Array, *shapes: Any) -> Array:
        return self._at(shapes).pdf(x)

    def _pmf(self, x: Array, *shapes: Any) -> Array:
        return self._at(shapes).pmf(x)


def _parameters(kind: Any) -> dict[str, Any]:
    """Return SciPy's description of each parameter of a class, by name."""
    return kind._parameterizations[0].parameters if kind._parameterizations else {}


class _Unshifted(Continuous):
    """The law of a user's class, whose own parameters are all that is fitted by default."""

    def held_by_default(self) -> dict[str, float]:
        return {"loc": 0.0, "scale": 1.0}


def law_of_class(kind: type, fixed: Mapping[str, Any], d: int) -> Law:
    """Return the model of a user's own distribution class, through SciPy's older interface."""
    names = list(_parameters(kind))
    clashes = {"loc", "scale"} & set(names)
    if clashes:
        raise ValueError(
            f"model has a parameter named {clashes.pop()!r}, which the fit adds: rename it"
        )
    discrete = any(base.__name__ == "DiscreteDistribution" for base in kind.__mro__)
    base = stats.rv_discrete if discrete else stats.rv_continuous
    classic_class = type("Custom", (_AsClassic, base), {"kind": kind})
    family = ScipyFamily(classic_class(name="custom", shapes=", ".join(names) or None))
    return Discrete(family, fixed, d) if discrete else _Unshifted(family, fixed, d)
