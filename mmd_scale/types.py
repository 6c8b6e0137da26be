"""Types that every layer shares."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.random import Generator
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: The size from which whole numbers must stay integers. Floats merge neighbours from twice this.
LONG_INTEGER = 2**52
#: Values and gradients at some thetas. The second argument says which start each came from.
Function: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]


class Curvature(NamedTuple):
    """The loss at one theta, its gradient and Hessian H, the covariance J of the rows'
    gradients, and the terms (A, B). Each may have a first axis of groups.
    """

    theta: Array
    value: Any
    gradient: Array
    hessian: Array
    score_covariance: Array
    terms: Array


class Chains(NamedTuple):
    """Draws (chain, draw, p), and diagnostics (chain, draw) under ArviZ's names."""

    draws: Array
    stats: dict[str, Array]


class Sampler(Protocol):
    """Draws that are ``independent`` need no test of their mixing."""

    @property
    def name(self) -> str: ...
    @property
    def independent(self) -> bool: ...
    def run(self, rngs: Mapping[int, Generator], draws: int) -> Chains:
        """A chain of thetas for each number, whose generator is its only source of randomness."""


class SampledLoss(Protocol):
    """What a sampler sees of an objective. Each call is one pass, for a batch of thetas.

    Passes over a ``cheap`` loss can be spent freely. A loss with kinks has a ``roughness``: the
    width in theta over which its curvature must be taken.
    """

    @property
    def n(self) -> int: ...
    @property
    def cheap(self) -> bool: ...
    @property
    def roughness(self) -> float: ...

    def value(self, thetas: Array) -> Array: ...
    def gradient(self, thetas: Array) -> tuple[Array, Array]: ...


class Loss(SampledLoss, Protocol):
    """What a minimiser sees. A ``stacked`` loss is of several groups, with a theta for each."""

    @property
    def stacked(self) -> bool: ...

    def take(self, which: Any) -> "Loss": ...
    def curvature(self, theta: Array, steps: Array) -> Curvature: ...


class PriorDensity(Protocol):
    """What inference sees of a prior. It is ``plain`` if it is wide, normal and unbounded."""

    lower: Array
    upper: Array
    middle: Array
    spread: Array
    plain: bool

    def log_density(self, thetas: Array) -> Array: ...
    def gradient(self, thetas: Array, steps: Array) -> Array: ...
