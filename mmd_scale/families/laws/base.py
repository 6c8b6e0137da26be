"""What SciPy's continuous and discrete families share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmd_scale.models.base import PointModel
from mmd_scale.models.parameters import Parameter, Values
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

# The families that cannot be fitted, each with the reason that its message gives.
_REFUSED = {
    "vonmises": "is on a circle, and the kernel measures distance along a line. If no rows lie "
    "near the cut, use vonmises_line",
    "wrapcauchy": "is on a circle, and the kernel measures distance along a line",
    "poisson_binom": "has a vector of parameters, and only families of single numbers are fitted",
}
# SciPy takes these as whole numbers, but its formulas hold between them, and they are dispersions.
_REAL = {("nbinom", "n")}


def shape_parameters(law: Any, reach: Any) -> list[Parameter]:
    """Return the shapes of a SciPy distribution as parameters, with their bounds.

    ``reach`` is the data's spread, which the prior of a whole number is scaled to.
    """
    names = [name.strip() for name in law.shapes.split(",")] if law.shapes else []
    if not hasattr(law, "_shape_info"):  # a user's subclass, whose shapes SciPy takes as positive
        return [Parameter(name, lower=0.0) for name in names]
    parameters = []
    for name, info in zip(names, law._shape_info(), strict=True):
        low, high = map(float, info.endpoints)
        is_integer = info.integrality and (law.name, name) not in _REAL
        # Whether a bound is a value that the family allows is for its own check to say.
        details = {
            "integer": is_integer,
            "width": 10 * reach if is_integer else None,
            "closed": (low, high),
        }
        parameters.append(Parameter(name, (), low, high, **details))  # type: ignore[arg-type]
    return parameters


def guarded(function: Callable[..., Array], shapes: list[Array], size: int) -> Array:
    """Return a function of columns of shapes, as (batch, size), with NaN where SciPy fails."""
    try:
        with np.errstate(all="ignore"), ignoring_warnings():
            return function(*shapes)
    except (ArithmeticError, RuntimeError, SystemError, ValueError):
        if not shapes or len(shapes[0]) == 1:
            return np.full((1, size), np.nan)
    halves = zip(*(np.array_split(shape, 2) for shape in shapes), strict=True)
    return np.vstack([guarded(function, list(half), size) for half in halves])


class ScipyLaw(PointModel):
    """A plain law of one column, from a SciPy distribution."""

    def __init__(self, law: Any, fixed: Mapping[str, Any], d: int) -> None:
        self.law, self.name = law, law.name
        if self.name in _REFUSED:
            raise ValueError(f"the {self.name} model {_REFUSED[self.name]}")
        if d != 1:
            raise ValueError(
                f"the {self.name} model is for one column, and the data has {d}; "
                "normal, mvnormal, normal_mixture, dirac and simulators take several"
            )
        self.shapes = [p.name for p in shape_parameters(law, 1.0)]
        super().__init__({**self.held_by_default(), **fixed}, d)
        if all(name in self.fixed for name in self.shapes):
            shapes = {name: self.fixed[name] for name in self.shapes}
            if np.isnan(law.support(*shapes.values())[0]):
                raise ValueError(f"fixed values {shapes} are impossible for the {self.name} model")

    @property
    def stackable(self) -> bool:  # type: ignore[override]
        """Whether groups can be fitted together. Whole numbers are searched for one at a time."""
        return not (self.space.integer.any() or self.is_expensive)

    @property
    def binary(self) -> bool:  # type: ignore[override]
        return self.name == "bernoulli"

    @property
    def constrained(self) -> bool:
        return self.fixed.keys() > self.held_by_default().keys()

    def held_by_default(self) -> dict[str, float]:
        """Return the parameters that are fixed unless the user says otherwise, by name."""
        return {"loc": 0.0}

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        integers = {p.name: int(values[p.name]) for p in self.space.parameters if p.integer}
        drawn = self.law.rvs(**values | integers, size=size, random_state=rng)
        return drawn[:, None].astype(float)
