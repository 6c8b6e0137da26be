"""What SciPy's continuous and discrete families share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmd_scale.families.distributions import shape_parameters
from mmd_scale.models.base import PointModel
from mmd_scale.models.parameters import Values
from mmd_scale.types import Array

# The families that cannot be fitted, each with the reason that its message gives.
_REFUSED = {
    "vonmises": "is on a circle, and the kernel measures distance along a line. If no rows lie "
    "near the cut, use vonmises_line",
    "wrapcauchy": "is on a circle, and the kernel measures distance along a line",
    "poisson_binom": "has a vector of parameters, and only families of single numbers are fitted",
}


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
