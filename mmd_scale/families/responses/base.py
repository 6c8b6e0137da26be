"""What a kernel on the response's own scale needs to know of a family."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.families.links import Link
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

#: The terms a = E k(Y, Y') and g = E k(y, Y) of some rows. Each lists the value; then its
#: derivatives in t and phi; then those in (t, t), (t, phi) and (phi, phi); as far as is asked.
Terms = tuple[list[Any], list[Any]]
#: How often each entry of such a list is differentiated in t and in phi.
DERIVATIVES = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2))


class Scales(NamedTuple):
    """The kernel and its bandwidth. The linear predictor is eta = shift + unit * t.

    ``tabulated`` says that so many like terms will be asked for that a table of them pays.
    """

    kernel: Kernel
    bandwidth: Any
    shift: Any
    unit: Any
    tabulated: bool = False

    def eta(self, t: Array) -> Array:
        return self.shift + self.unit * t

    def in_t(self, terms: Terms) -> Terms:
        """From terms whose derivatives are in eta."""
        factors = [self.unit**k for k, _ in DERIVATIVES]
        a, g = (
            [part if by == 1 else part * by for part, by in zip(each, factors, strict=False)]
            for each in terms
        )
        return a, g


class Start(NamedTuple):
    """The bandwidth, and of a robust start its spread on the link's scale and its typical mean."""

    bandwidth: Any
    sigma: Any
    typical: Any


@dataclass(frozen=True)
class ResponseFamily(ABC):
    """A law with a mean, and perhaps one positive ``extra`` parameter, whose logarithm is phi."""

    name: ClassVar[str]
    link: ClassVar[Link]
    extra: ClassVar[str | None] = None
    #: Roughly the nanoseconds that one row costs for one theta.
    cost: ClassVar[float]
    #: Whether ``terms`` takes ``Scales`` that differ by theta, as those of stacked groups do.
    stackable: ClassVar[bool] = False
    #: A second positive parameter, in which the terms are differenced.
    shape_name: ClassVar[str | None] = None
    #: Whether each response is out of some number of trials.
    takes_trials: ClassVar[bool] = False
    #: Whether the responses are whole numbers.
    discrete: ClassVar[bool] = False

    #: The shape and the trials of the rows at hand. They take no part in comparisons.
    shape: Any = field(default=None, compare=False)
    trials: Any = field(default=None, compare=False)

    def given(self, **values: Any) -> Self:
        return replace(self, **values) if self.shape_name or self.takes_trials else self

    @abstractmethod
    def terms(self, scales: Scales, y: Array, t: Array, phi: Array, order: int) -> Terms:
        """``t`` is (batch, n) and ``phi`` (batch, 1). The results broadcast to t's shape."""

    def count_moments(self, mean: Array) -> tuple[Array, Array] | None:
        """The expectation and the deviation, where the mean alone sets the spread of counts."""
        return None

    def centre(self, linked: Array) -> Any:
        """Where theta's intercept is 0."""
        return np.median(linked, axis=-1)

    def most_trusted(self, residuals: Array) -> int:
        """Which start sets the bandwidth, from their residuals (n, starts) on the link's scale."""
        return 0

    def residuals(self, y: Array, mean: Array, on_link: Array) -> Array:
        """On the response's scale. Those that are 0 on the link's are only rounding."""
        return (y - mean) * (on_link != 0)

    def bandwidth(self, rule: str, residuals: Array, fixed: Mapping[str, Any]) -> Any:
        """The robust rule over the square root of 2, which is the residuals' sigma."""
        varied, found = np.ptp(residuals, axis=-1) > 0, np.ones(residuals.shape[:-1])
        gamma = bandwidths.by_rule(rule, residuals[varied][..., None], counts=self.discrete)
        found[varied] = gamma[:, 0] / (math.sqrt(2) if rule == "robust" else 1)
        return found

    def deviation(self, mean: Array, extra: Any) -> Array | None:
        """The law's standard deviation, for a family that can be too skewed for the rule."""
        return None

    def outcomes(self, mean: Array) -> tuple[Array, Array] | None:
        """Values (k,) and their chances (n, k), for a law that has only a few likely ones."""
        return None

    def origin(self, shift: float) -> float:
        """What is taken from the responses before ``terms`` sees them."""
        return 0.0

    def unit(self, start: Start) -> float:
        """A change of eta that moves the law by about a bandwidth."""
        return min(start.sigma, 1.0)

    def extra_unit(self, bandwidth: Any) -> Any:
        """The extra parameter at phi = 0."""
        return 1.0

    def extra_start(self, start: Start) -> float:
        """exp(phi) for a start."""
        return 1.0

    def noiseless(self, y: Array) -> float:
        """An extra parameter that stands for no noise at all."""
        return 1e6
