"""The types that every layer shares, and the limits of a float."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from numpy.random import Generator
from numpy.typing import NDArray

if TYPE_CHECKING:  # these libraries are slow to import
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    from scipy import sparse

Array: TypeAlias = NDArray[Any]
#: An array in memory, or a lazy one of Dask.
MaybeLazyArray: TypeAlias = "Array | da.Array"
#: A sparse matrix of SciPy, in any format.
SparseArray: TypeAlias = "sparse.sparray"
#: A table of pandas or of Dask.
Frame: TypeAlias = "pd.DataFrame | dd.DataFrame"
#: One column of such a table.
FrameColumn: TypeAlias = "pd.Series | dd.Series"
#: The bytes of one float64, in which all rows are held.
FLOAT_BYTES = 8
#: A float has 53 bits, so it holds every whole number under this size exactly.
EXACT_IN_A_FLOAT = 2**53
#: The size from which whole numbers are kept as integers, which leaves a factor of 2 to spare.
LONG_INTEGER = EXACT_IN_A_FLOAT // 2
#: Numbers are clipped to this size before they are squared. The squares, up to 1e280, can then be
#: added up without reaching the largest float, which is 1.8e308.
SAFE_TO_SQUARE = 1e140
#: A function that returns its values and gradients at a batch of thetas. Its second argument says
#: which start each theta came from.
Function: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]


class Curvature(NamedTuple):
    """The loss at one theta, with what a Newton step and a sandwich need.

    ``score_covariance`` is the covariance of the rows' gradients. ``terms`` are the kernel's mean
    between two draws of the model, and its mean between a draw and a row. Each field may have a
    first axis of groups.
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
    """Anything that draws from a posterior. ``independent`` draws need no test of their mixing."""

    @property
    def name(self) -> str: ...
    @property
    def independent(self) -> bool: ...
    def run(self, rngs: Mapping[int, Generator], draws: int) -> Chains:
        """Return a chain for each chain's number in ``rngs``, drawn by that generator alone."""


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

    def value(self, thetas: Array) -> Array:
        """Return the loss at each theta."""

    def gradient(self, thetas: Array) -> tuple[Array, Array]:
        """Return the loss and its gradient at each theta."""


class Loss(SampledLoss, Protocol):
    """What a minimiser sees. A ``stacked`` loss is of several groups, with a theta for each."""

    @property
    def stacked(self) -> bool: ...

    def take(self, which: Any) -> "Loss":
        """Return the loss of some of the stacked groups."""

    def curvature(self, theta: Array, steps: Array) -> Curvature:
        """Return the curvature at theta. ``steps`` are for any finite differences."""


class PriorDensity(Protocol):
    """What inference sees of a prior. It is ``plain`` if it is wide, normal and unbounded.

    ``lower`` and ``upper`` bound each coordinate of theta. ``middle`` and ``spread`` are each
    coordinate's median and robust deviation under the prior.
    """

    lower: Array
    upper: Array
    middle: Array
    spread: Array
    plain: bool

    def log_density(self, thetas: Array) -> Array: ...
    def gradient(self, thetas: Array, steps: Array) -> Array: ...
