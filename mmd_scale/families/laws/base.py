"""A ``Family`` as a plain law. ``continuous`` and ``discrete`` turn it into weighted points."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.models.parameters import Values
from mmd_scale.models.points import PointModel
from mmd_scale.types import Array

if TYPE_CHECKING:  # it imports scipy.stats, which takes half a second that most regressions spare
    from mmd_scale.families.from_scipy import ScipyFamily

# The families that cannot be fitted, each with the reason that its message gives.
_REFUSED = {
    "vonmises": "is on a circle, and the kernel measures distance along a line. If no rows lie "
    "near the cut, use vonmises_line",
    "wrapcauchy": "is on a circle, and the kernel measures distance along a line",
    "poisson_binom": "has a vector of parameters, and only families of single numbers are fitted",
}


class FamilyLaw(PointModel):
    """The law of one column in which every row has the same parameters of a ``family``."""

    def __init__(self, family: ScipyFamily, fixed: Mapping[str, Any], d: int) -> None:
        self.family, self.name, self.shapes = family, family.name, family.shapes
        self.law = family.distribution
        if self.name in _REFUSED:
            raise ValueError(f"the {self.name} model {_REFUSED[self.name]}")
        if d != 1:
            raise ValueError(
                f"the {self.name} model is for one column, and the data has {d}; "
                "normal, mvnormal, normal_mixture, dirac and simulators take several"
            )
        super().__init__({**self.held_by_default(), **fixed}, d)
        if all(name in self.fixed for name in self.shapes):
            shapes = {name: self.fixed[name] for name in self.shapes}
            if not family.allows(list(shapes.values())):
                raise ValueError(f"fixed values {shapes} are impossible for the {self.name} model")

    @property
    def stackable(self) -> bool:  # type: ignore[override]
        """Whether groups can be fitted together. Whole numbers are searched for one at a time."""
        return not (self.space.integer.any() or self.is_expensive)

    @property
    def categorical(self) -> bool:  # type: ignore[override]
        return self.name == "bernoulli"

    @property
    def constrained(self) -> bool:
        return self.fixed.keys() > self.held_by_default().keys()

    def held_by_default(self) -> dict[str, float]:
        """Return the parameters that are fixed unless the user says otherwise, by name."""
        return {"loc": 0.0}

    def in_order(self, values: Values) -> list[Array]:
        """Return values by name as the family takes them, in the order of its parameters."""
        return [values[part.name] for part in self.family.parts]

    def draw(self, values: Values, size: int, rng: np.random.Generator) -> Array:
        integers = {p.name: int(values[p.name]) for p in self.space.parameters if p.integer}
        return self.family.sample(values | integers, size, rng)[:, None].astype(float)
