"""What a kernel is, at unit bandwidth, and its weighted sums over pairs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mmd_scale.types import Array

# Products beat differences from this many columns. They cancel, so they serve only queries
# within this squared distance of the centre, where the error in the kernel is under 1e-13.
_PRODUCT_COLUMNS, _PRODUCT_REACH = 8, 100.0
_CENTRE_QUERIES = 16  # about this many give that centre, as their median


@dataclass(frozen=True)
class Kernel(ABC):
    """A function k(u) of the distance u in bandwidths, with k(0) = 1."""

    name: ClassVar[str]
    #: The 16th derivative of k at 0, which bounds a summary's error. Infinite if there is none.
    sixteenth_derivative: ClassVar[float]
    #: Distances between which six Gauss-Legendre nodes follow k. Past the last, k is negligible.
    panel_ends: ClassVar[tuple[float, ...]]
    #: Callers cap squared distances here before they call k, which keeps exp on its fast path.
    far: ClassVar[float] = 1e200
    #: Which of the loops in ``pair_loops`` is this kernel's own. With None, the kernel is summed as
    #: its mixture of Gaussian kernels.
    loop: ClassVar[int | None] = None

    @property
    def rate(self) -> float:
        """The factor on squared distances, which is 1 unless the kernel is rescaled."""
        return 1.0

    @property
    def smooth(self) -> bool:
        """Whether k has the derivatives at 0 that a summary needs. The Laplace kernel has not."""
        return math.isfinite(self.sixteenth_derivative)

    @abstractmethod
    def __call__(self, squared: Array) -> Array:
        """Return the kernel at squared distances."""

    @abstractmethod
    def as_gaussians(self) -> tuple[Array, Array]:
        """Return rates s and weights w with k(u) = sum of w exp(-s u^2), to within 1e-8."""

    def field(
        self,
        queries: Array,
        sources: Array,
        weights: Array | None = None,
        *,
        rates: Array | float = 1.0,
        owners: Array | None = None,
        stretch: Array | None = None,
        gradient: bool = False,
    ) -> Array:
        """Return, for each query q, the sum over the sources x of w(x) k(u).

        Here u^2 = r |stretch (q - x)|^2, where r is the query's entry in ``rates``, and ``stretch``
        has a factor for each column.
        ``queries`` is (m, d) and ``sources`` (n, d), or both have a leading batch axis.
        ``weights`` is (n,), or has one row for each batch, or has rows that ``owners`` assigns to
        the queries. The last axis of the result holds the sum and, with ``gradient``, its
        derivatives in the rate and in the d coordinates of q.
        """
        from mmd_scale.kernels.pair_loops import STEP, pair_loop

        if self.loop is None:
            options = {"owners": owners, "stretch": stretch, "gradient": gradient}
            return self._by_gaussians(queries, sources, weights, rates=rates, **options)
        shape = queries.shape[:-1]
        q, x = (contiguous(a if a.ndim == 3 else a[None]) for a in (queries, sources))
        batches, count, d = q.shape
        n = x.shape[1]
        out = np.zeros((batches, count, 2 + d if gradient else 1))
        if not (n and out.size):
            return out.reshape(*shape, out.shape[-1])

        weight_rows = 1 if weights is None or weights.ndim == 1 else len(weights)
        padded_weights = np.zeros((weight_rows, math.ceil(n / STEP) * STEP))
        padded_weights[:, :n] = 1.0 if weights is None else weights
        rate, owner = np.empty((batches, count)), np.empty((batches, count), np.intp)
        rate[:] = rates
        owner[:] = np.arange(batches)[:, None] % weight_rows if owners is None else owners
        stretch = np.ones(d) if stretch is None else contiguous(stretch)
        loop = pair_loop(self.loop, gradient)

        origin = np.zeros(d)
        if not (self.smooth and d >= _PRODUCT_COLUMNS and batches == 1 and (stretch == 1).all()):
            loop(q, rate, owner, x, padded_weights, stretch, origin, False, out)
            return out.reshape(*shape, -1)
        centre, near = _near_their_centre(q[0], rate[0])
        if near.all():
            loop(q, rate, owner, x, padded_weights, stretch, centre, True, out)
            return out.reshape(*shape, -1)
        for part, about, products in ((near, centre, True), (~near, origin, False)):
            part_queries, sums = contiguous(q[:, part]), contiguous(out[:, part])
            by_query = contiguous(rate[:, part]), contiguous(owner[:, part], np.intp)
            loop(part_queries, *by_query, x, padded_weights, stretch, about, products, sums)
            out[:, part] = sums
        return out.reshape(*shape, -1)

    def _by_gaussians(self, *points: Any, rates: Array | float, **options: Any) -> Array:
        """Return the sums of ``field`` from the kernel's mixture of Gaussian kernels."""
        total: Any = 0.0
        for rate, share in zip(*self.as_gaussians(), strict=True):
            part = GAUSSIAN.field(*points, rates=rate * rates, **options)
            part[..., 1:2] *= rate
            total = total + share * part
        return total

    def embedding(
        self, queries: Array, sources: Array, weights: Array | None, gradient: bool
    ) -> Array:
        """Return the sums of ``field`` at rate 1, without the derivative in the rate.

        Queries are (batch, m, d). Sources, and weights, are shared or have a batch axis too.
        The result is (batch, m, 1), or with ``gradient`` (batch, m, 1 + d).
        """
        shape, owners = queries.shape, None
        if sources.ndim == 2:
            queries = queries.reshape(-1, shape[2])
            if weights is not None and weights.ndim > 1:
                owners = np.arange(len(queries)) // shape[1]
        out = self.field(queries, sources, weights, owners=owners, gradient=gradient)
        return (np.delete(out, 1, axis=-1) if gradient else out).reshape(*shape[:2], -1)


class Gaussian(Kernel):
    """The Gaussian kernel, k(u) = exp(-u^2), at a distance of u bandwidths."""

    name = "gaussian"
    sixteenth_derivative = math.factorial(16) / math.factorial(8)
    panel_ends = (1.2, 2.5, 4.5)
    far = 200.0
    loop = 0

    def __call__(self, squared: Array) -> Array:
        return np.exp(-squared)

    def as_gaussians(self) -> tuple[Array, Array]:
        return np.ones(1), np.ones(1)


GAUSSIAN = Gaussian()


def _near_their_centre(queries: Array, rates: Array) -> tuple[Array, Array]:
    """Return the queries' rough centre, and which lie near enough to it for products to serve."""
    few_queries = queries[:: max(1, len(queries) // _CENTRE_QUERIES)]
    centre = np.sort(few_queries, axis=0)[len(few_queries) // 2]
    with np.errstate(over="ignore"):
        gaps = queries - centre
        squares = np.einsum("ij,ij->i", gaps, gaps) * np.maximum(rates, 1e-6)
    return centre, squares < _PRODUCT_REACH


def pair_cost(d: int) -> float:
    """Return roughly the nanoseconds that the loops take for one pair of points in d columns."""
    return 1 + d / 16


def contiguous(array: Array, dtype: object = np.float64) -> Array:
    """Return an array in the one memory layout for which the loops are compiled."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and flags.aligned and array.dtype == dtype:
        return array
    return np.array(array, dtype, order="C")  # type: ignore[call-overload]
