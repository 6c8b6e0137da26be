"""The three kernels, at unit bandwidth, and their weighted sums over pairs."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from mmd_scale.types import Array

NAMES = ("gaussian", "laplace", "cauchy")
# Products beat differences from this many columns. They cancel, so they serve only queries
# within this squared distance of the centre, where the error in the kernel is under 1e-13.
_PRODUCT_COLUMNS, _PRODUCT_REACH = 8, 100.0


@dataclass(frozen=True)
class Kernel:
    """exp(-u^2), exp(-u) or 1 / (1 + u^2), where u is a distance in bandwidths."""

    name: str = "gaussian"

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in NAMES:
            raise ValueError(f"unknown kernel {self.name!r}; choose from {', '.join(NAMES)}")

    @property
    def smooth(self) -> bool:
        return self.name != "laplace"

    def __call__(self, squared: Array) -> Array:
        """The kernel at squared distances."""
        if self.name == "cauchy":
            return 1 / (1 + squared)
        return np.exp(-(squared if self.smooth else np.sqrt(squared)))

    def as_gaussians(self) -> tuple[Array, Array]:
        """Rates s and weights w with k(u) = sum of w exp(-s u^2), to within 1e-8."""
        return _scale_mixture(self.name)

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
        """For each query q, the sum over sources x of w(x) k(u), u^2 = rate |stretch (q - x)|^2.

        ``queries`` is (m, d) and ``sources`` (n, d), or both have a leading batch axis.
        ``weights`` is (n,), or has one row for each batch, or has rows that ``owners`` assigns to
        the queries. The last axis of the result holds the sum and, with ``gradient``, its
        derivatives in the rate and in the d coordinates of q.
        """
        from mmd_scale.kernels.pair_loops import STEP, pair_loop

        shape = queries.shape[:-1]
        q, x = (_plain(a if a.ndim == 3 else a[None]) for a in (queries, sources))
        batches, count, d = q.shape
        n = x.shape[1]
        out = np.zeros((batches, count, 2 + d if gradient else 1))
        if not (n and out.size):
            return out.reshape(*shape, out.shape[-1])

        rows = 1 if weights is None or weights.ndim == 1 else len(weights)
        padded = np.zeros((rows, -(-n // STEP) * STEP))
        padded[:, :n] = 1.0 if weights is None else weights
        rate, owner = np.empty((batches, count)), np.empty((batches, count), np.intp)
        rate[:] = rates
        owner[:] = np.arange(batches)[:, None] % rows if owners is None else owners
        stretch = np.ones(d) if stretch is None else _plain(stretch)
        loop = pair_loop(NAMES.index(self.name), gradient)

        origin = np.zeros(d)
        if self.smooth and d >= _PRODUCT_COLUMNS and batches == 1 and (stretch == 1).all():
            spread = q[0, :: max(1, count // 16)]
            centre = np.sort(spread, axis=0)[len(spread) // 2]
            with np.errstate(over="ignore"):
                gap = q[0] - centre
                reach = np.einsum("ij,ij->i", gap, gap) * np.maximum(rate[0], 1e-6)
            near = reach < _PRODUCT_REACH
            if near.all():
                loop(q, rate, owner, x, padded, stretch, centre, True, out)
                return out.reshape(*shape, -1)
            for part, products in ((near, True), (~near, False)):
                some, sums = (_plain(a[:, part], a.dtype) for a in (q, out))
                details = _plain(rate[:, part]), _plain(owner[:, part], np.intp)
                loop(some, *details, x, padded, stretch, centre * products, products, sums)
                out[:, part] = sums
        else:
            loop(q, rate, owner, x, padded, stretch, origin, False, out)
        return out.reshape(*shape, -1)

    def embedding(
        self, queries: Array, sources: Array, weights: Array | None, gradient: bool
    ) -> Array:
        """``field`` at rate 1, without the derivative in the rate, by the quickest exact way.

        Queries are (batch, m, d). Sources, and weights, are shared or have a batch axis too.
        """
        shape = queries.shape
        shared = sources.ndim == 2 and (weights is None or weights.ndim == 1)
        if self.smooth or shape[2] > 1 or min(sources.shape[-2], queries.size) < 64:
            owners = None
            if sources.ndim == 2:
                queries = queries.reshape(-1, shape[2])
                owners = None if shared else np.arange(len(queries)) // shape[1]
            out = self.field(queries, sources, weights, owners=owners, gradient=gradient)
            return (np.delete(out, 1, axis=-1) if gradient else out).reshape(*shape[:2], -1)

        from mmd_scale.kernels.line_loops import laplace_line

        q = queries.reshape(1 if shared else shape[0], -1)
        x = np.atleast_2d(sources[..., 0])
        order = np.argsort(x, axis=1)
        w = np.ones(x.shape) if weights is None else np.atleast_2d(weights)
        x, w = (
            np.broadcast_to(np.take_along_axis(a, order, 1), (len(q), x.shape[1])) for a in (x, w)
        )
        out = np.empty((*q.shape, 2))
        laplace_line(_plain(q), _plain(x), _plain(w), out)
        return out.reshape(*shape[:2], 2)[..., : 1 + gradient]


def _plain(array: Array, dtype: object = np.float64) -> Array:
    """One memory layout for the loops, so that each is compiled once."""
    flags = array.flags
    if flags.c_contiguous and flags.writeable and flags.aligned and array.dtype == dtype:
        return array
    return np.array(array, dtype, order="C")  # type: ignore[call-overload]


@functools.cache
def _scale_mixture(name: str) -> tuple[Array, Array]:
    """The trapezoid rule, in log s, for the kernel's Laplace transform."""
    if name == "gaussian":
        return np.ones(1), np.ones(1)
    step = 0.45
    if name == "cauchy":
        rates = np.exp(np.arange(-19, 3.3, step))
        return rates, step * rates * np.exp(-rates)
    rates = np.exp(np.arange(-4.5, 36, step))
    return rates, step * np.exp(-0.25 / rates) / np.sqrt(4 * np.pi * rates)
