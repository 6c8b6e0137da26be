"""A kernel at another bandwidth, so that one can be tried without rescaling the data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmd_scale.kernels.kernel import Kernel
from mmd_scale.types import Array


@dataclass(frozen=True)
class Rescaled(Kernel):
    """The kernel ``base`` at ``factor`` times its bandwidth."""

    base: Kernel
    factor: float

    def __post_init__(self) -> None:
        base, factor = self.base, self.factor
        vars(self).update(  # a frozen instance's own values of the attributes of ``Kernel``
            name=base.name,
            sixteenth_derivative=base.sixteenth_derivative * factor**-16.0,
            panel_ends=tuple(factor * end for end in base.panel_ends),
            far=base.far * factor**2,
        )

    @property
    def rate(self) -> float:
        """The number 1 / factor^2, by which squared distances are multiplied."""
        return self.factor**-2.0

    def __call__(self, squared: Array) -> Array:
        return self.base(self.rate * squared)

    def as_gaussians(self) -> tuple[Array, Array]:
        """Return the base kernel's mixture of Gaussians, with its rates rescaled."""
        rates, shares = self.base.as_gaussians()
        return self.rate * rates, shares

    def field(self, *points: Any, rates: Array | float = 1.0, **options: Any) -> Array:
        """Return the sums of ``Kernel.field`` at the rescaled bandwidth."""
        out = self.base.field(*points, rates=self.rate * rates, **options)
        out[..., 1:2] *= self.rate  # the chain rule, for any derivative in the rate
        return out
