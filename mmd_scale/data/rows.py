"""Rows: blocks of data, wherever they live, that reduce in a fixed order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from mmd_scale.data import execution
from mmd_scale.types import Array

#: Data of at most this many numbers is one block, in memory.
SMALL = 2**16
_MOST_BLOCKS = 256
# In standard units nothing is lost beyond this distance, and its square cannot overflow.
_FAR = 1e140


class Block(NamedTuple):
    """Finite float64 rows, their weights if they have any, and the index of the first."""

    x: Array
    weights: Array | None
    start: int


@dataclass
class Passes:
    """How often the data was read. Every view of one data set shares it."""

    count: int = 0


@dataclass(frozen=True)
class Cleaner:
    """Turns a raw part into finite float64 rows. A ``binary`` first column must be 0 or 1."""

    name: str = "data"
    omit: bool = False
    centre: Array | None = None
    scale: Array | None = None
    labels: tuple[str, ...] | None = None
    binary: bool = False

    def __call__(self, part: Any, start: int | None = None) -> Array:
        x = np.asarray(part, dtype=np.float64)
        if self.binary:
            other = np.abs(np.abs(x[:, :1] - 0.5) - 0.5) > 0
            self._refuse(other, start, "a response other than 0 or 1", "recode it for bernoulli")
        if not np.isfinite(x).all():
            self._refuse(np.isinf(x), start, "an infinite value", "remove it")
            if not self.omit:
                self._refuse(np.isnan(x), start, "NaN", "remove it, or fit with nan_policy='omit'")
            x = x[~np.isnan(x).any(axis=1)]
        return self.standardise(x)

    def standardise(self, x: Array) -> Array:
        if self.centre is None:
            return x
        with np.errstate(over="ignore"):
            z = x - self.centre
            z /= self.scale
        return np.clip(z, -_FAR, _FAR, out=z)

    def _refuse(self, bad: Array, start: int | None, what: str, advice: str) -> None:
        if bad.any():
            row, column = np.argwhere(bad)[0]
            known = start is not None and not (self.omit and start)
            where = f" in row {start + row}" if known else ""
            where += f" (column {column})" if bad.shape[1] > 1 and not self.labels else ""
            name = self.labels[column] if self.labels else self.name
            raise ValueError(f"{name} holds {what}{where}: {advice}")


@dataclass(frozen=True)
class Rows:
    """Parts of shape (rows, d): arrays, lazy Dask chunks, or a summary's weighted points.

    ``lengths`` is unknown for a Dask dataframe, and provisional where missing rows are left
    out, until ``survey`` has read the data. That also fills in ``subsample``, whose rows are
    spread over all the data and shuffled, so that any first few are a subsample too.
    """

    parts: Sequence[Any]
    d: int
    lengths: Sequence[int] | None
    cleaner: Cleaner = Cleaner()
    weights: Sequence[Array] | None = None
    represents: int | None = None
    columns: tuple[str, ...] | None = None
    subsample: Array = field(default_factory=lambda: np.empty((0, 0)))
    left_out: int = 0
    passes: Passes = field(default_factory=Passes)

    @classmethod
    def of(cls, x: Array, weights: Array | None = None, **details: Any) -> Rows:
        """Rows in memory, in blocks that depend on the shape alone."""
        length = max(SMALL // x.shape[1], -(-len(x) // _MOST_BLOCKS))
        length = length if x.size <= SMALL else max(length, 2**14)
        cuts = [slice(i, i + length) for i in range(0, max(len(x), 1), length)]
        parts = [x[cut] for cut in cuts]
        split = None if weights is None else [weights[cut] for cut in cuts]
        return cls(parts, x.shape[1], [len(part) for part in parts], weights=split, **details)

    @property
    def size(self) -> int:
        """The number of points that a pass visits."""
        assert self.lengths is not None
        return sum(self.lengths)

    @property
    def n(self) -> int:
        """The number of rows of data."""
        return self.represents or self.size

    @property
    def lazy(self) -> bool:
        return isinstance(self.parts[0], Delayed)

    @property
    def starts(self) -> Sequence[int | None]:
        if self.lengths is None:
            return [None] * len(self.parts)
        return [0, *itertools.accumulate(self.lengths[:-1])]

    def reduce(
        self, function: Callable[[Block], Any], label: str, combine: Callable[[Any], Any] = sum
    ) -> Any:
        """One pass: ``function`` of every block, combined in a fixed order."""
        self.passes.count += 1
        weights: Sequence[Array | None] = self.weights or [None] * len(self.parts)
        arguments = list(zip(self.parts, weights, self.starts, strict=True))
        on_part = functools.partial(_on_block, function, self.cleaner)
        return execution.map_reduce(label, on_part, arguments, combine)

    def standardised(self, centre: Array, scale: Array) -> Rows:
        """The same rows as (x - centre) / scale."""
        cleaner = replace(self.cleaner, centre=centre, scale=scale)
        subsample = cleaner.standardise(self.subsample)
        if len(self.parts) == 1 and not self.lazy:
            return replace(self, parts=[cleaner(self.parts[0], 0)], subsample=subsample)
        return replace(self, cleaner=cleaner, subsample=subsample)

    def kept(self) -> Rows:
        """The same rows, held by the workers for the coming passes if they fit."""
        remote = len(self.parts) > 1 and execution.client() is not None
        if not (self.lazy or remote) or not execution.fits_in_memory(8.0 * self.size * self.d):
            return self
        parts = self.parts if self.lazy else [execution.shared(part) for part in self.parts]
        with execution.quiet_about_size():
            return replace(self, parts=dask.persist(*parts))


def _on_block(
    function: Callable[[Block], Any],
    cleaner: Cleaner,
    part: Any,
    weights: Array | None,
    start: int | None,
) -> Any:
    return function(Block(cleaner(part, start), weights, start or 0))
