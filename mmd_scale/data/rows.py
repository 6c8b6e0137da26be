"""Rows: blocks of data, wherever they live, that reduce in a fixed order."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed

from mmd_scale.data.heavy_outliers import HeavyOutliers
from mmd_scale.data.packing import Packing
from mmd_scale.data.side_by_side import SideBySide
from mmd_scale.errors import Refusal
from mmd_scale.runtime import execution
from mmd_scale.types import FLOAT_BYTES, SAFE_TO_SQUARE, Array

#: Data of at most this many numbers, which take 512 kB, is one block in memory.
SMALL = 2**16
_MOST_BLOCKS = 256  # into which an array in memory is cut: enough to share out among threads
#: The rows that a pass works on at a time: few enough for the processor's cache, and so many that
#: their work dwarfs a task's overhead. It is no power of two, since columns of such a length would
#: compete for the same places in the cache.
TILE = 50_000
#: Keys of ``Block.extra``: a row's sampling weight, how many rows it stands for, and its cluster.
WEIGHT, COUNT, CLUSTER = "weights", "counts", "clusters"
#: A row may be in a cluster of each of two factors.
SECOND_CLUSTER = "second_clusters"
CLUSTERS = (CLUSTER, SECOND_CLUSTER)
#: The key of each point's position among the rows of data, where its order does not show that.
PLACE = "place"
_DENSE_TILE = 2**11  # rows of a packed design that are spread out at a time: 32 MB at most


class Block(NamedTuple):
    """Finite float64 rows, and their weights if they have any.

    A ``weight`` is the row's sampling weight times its count, and ``weights`` fills in any absent.
    ``extra`` holds further columns by name, such as counts and clusters, which are not fitted.
    ``start`` is the first row's index. Where a row may stand for several, it is called a point.
    """

    x: Array
    weight: Array | None = None
    extra: Mapping[str, Array] = {}  # never modified
    start: int = 0

    def cut(self, which: slice | Array | int) -> Block:
        """Return the rows that ``which`` selects, with their weights and extra columns.

        The result's ``start`` is 0, wherever those rows lay.
        """
        weight = None if self.weight is None else self.weight[which]
        return Block(_rows_of(self.x, which), weight, {k: v[which] for k, v in self.extra.items()})

    @property
    def weights(self) -> Array:
        """The rows' weights, which are all 1 if the block has none."""
        return np.ones(self.x.shape[:-1]) if self.weight is None else self.weight

    @property
    def counts(self) -> Array:
        """The number of rows of data that each point stands for."""
        return self.extra[COUNT] if COUNT in self.extra else np.ones(len(self.x))

    @property
    def places(self) -> Array:
        """Each point's position in the data. A point for many rows has their middle position."""
        return self.extra[PLACE] if PLACE in self.extra else self.start + np.arange(len(self.x))

    def placed(self, before: int) -> Block:
        """Return the block with the places of its counted rows, which follow ``before`` others."""
        if COUNT not in self.extra:
            return self
        places = before + np.cumsum(self.counts) - (self.counts + 1) / 2
        return self._replace(extra={**self.extra, PLACE: places})

    @staticmethod
    def joined(blocks: Sequence[Block]) -> Block:
        """Return the blocks' rows as one block, in order."""
        weighted = any(block.weight is not None for block in blocks)
        return Block(
            np.concatenate([block.x for block in blocks]),
            np.concatenate([block.weights for block in blocks]) if weighted else None,
            {k: np.concatenate([block.extra[k] for block in blocks]) for k in blocks[0].extra},
        )


def _rows_of(x: Array, which: slice | Array | int) -> Array:
    """Return some rows of a matrix. One that is stored by column stays so."""
    if isinstance(which, np.ndarray) and x.ndim == 2 and x.strides[0] < x.strides[1]:
        places = np.flatnonzero(which) if which.dtype == bool else which
        return np.array([column.take(places) for column in x.T]).T
    return x[which]


@dataclass
class Passes:
    """How often the source of the data was read. Every view of one data set shares it."""

    count: int = 0


class Totals(NamedTuple):
    """How many rows of data some weighted points stand for, and their weight in all."""

    rows: int
    weight: float


class ResponseRequirement(NamedTuple):
    """What the first column must meet, and the words for a row that does not.

    ``test`` gives a mask of the responses that are allowed. A refusal says that the data holds
    ``fault``, and ends with the ``advice``.
    """

    test: Callable[[Array], Array]
    fault: str
    advice: str


@dataclass(frozen=True)
class Cleaner:
    """Turns a raw part, which is one chunk of the user's rows, into a Block.

    ``row_metadata`` names the part's last columns, which hold any weights, counts and clusters.

    Rows with a NaN are left out if ``omit``, and else refused. Messages call the data by its
    ``name``, and its columns by their ``labels``. ``centre`` and ``scale`` give the standard units.
    With a ``packing``, blocks stay packed and in the user's units until they are ``unpacked``.
    """

    name: str = "data"
    omit: bool = False
    centre: Array | None = None
    scale: Array | None = None
    labels: tuple[str, ...] | None = None
    requirement: ResponseRequirement | None = None
    row_metadata: tuple[str, ...] = ()
    packing: Packing | None = None
    #: For each part's start, how many rows the counts before it add up to.
    counted_before: Mapping[Any, int] = field(default_factory=dict)
    #: The rule for the rows that get an ordinary weight: far and heavy ones, and those with a code.
    heavy_outliers: HeavyOutliers | None = None

    def __call__(self, part: Any, start: int | None = None) -> Block:
        """Return a part as a clean Block in standard units. ``start`` is its first row's index."""
        block = self._cleaned(part, start)._replace(start=start or 0)
        return block.placed(self.counted_before[start]) if start in self.counted_before else block

    def tiles(self, part: Any, start: int | None, size: int) -> Iterator[Block]:
        """Yield the rows that a call gives, cleaned at most ``size`` at a time, and at least once.

        No copy of the whole part is made, so the work on each tile stays in the cache.
        """
        is_a_block = isinstance(part, Block)
        next_start = start or 0
        counted = self.counted_before.get(start)
        for first in range(0, max(len(part.x if is_a_block else part), 1), size):
            rows = slice(first, first + size)
            raw = part.cut(rows) if is_a_block else part[rows]
            tile = self._cleaned(raw, None if start is None else start + first)
            tile = tile._replace(start=next_start)
            next_start += len(tile.x)
            if counted is not None:
                tile = tile.placed(counted)
                counted += int(tile.counts.sum())
            yield tile

    def _cleaned(self, part: Any, start: int | None) -> Block:
        """Return a part's checked rows, in standard units unless they are packed."""
        block = part if isinstance(part, Block) else self._checked(part, start)
        return block if self.packing else block._replace(x=self.standardise(block.x))

    def unpacked(self, block: Block) -> Block:
        """Return a packed block unpacked and standardised, and any other block as it is."""
        if not self.packing:
            return block
        return block._replace(x=self.standardise(self.packing.dense(block.x)))

    def missing(self, x: Array) -> Array:
        """Return a mask of a raw part's NaNs, in the rows whose weight and count are not 0."""
        d = x.shape[1] - len(self.row_metadata)
        weight_columns = [k for k, name in enumerate(self.row_metadata, d) if name not in CLUSTERS]
        has_weight = (x[:, weight_columns] != 0).all(axis=1, keepdims=True)
        return np.isnan(x) & has_weight

    def _checked(self, part: Any, start: int | None) -> Block:
        """Return a raw part as a Block, without incomplete or weightless rows. Refuse bad ones."""
        x = np.asarray(part, dtype=np.float64)
        d = x.shape[1] - len(self.row_metadata)
        self._refuse_impossible_values(x, d, start)
        if not np.isfinite(x).all():
            self._refuse(np.isinf(x), start, "an infinite value", "remove it")
            if not self.omit:
                advice = "remove it, or give nan_policy='omit'"
                self._refuse(self.missing(x), start, "NaN", advice, code="missing-values")
            x = x[~np.isnan(x).any(axis=1)]
        extra = dict(zip(self.row_metadata, x[:, d:].T, strict=True))
        if self.heavy_outliers:
            heavy = self.heavy_outliers.among(x[:, :d], extra[WEIGHT])
            extra[WEIGHT] = np.where(heavy, self.heavy_outliers.usual_weight, extra[WEIGHT])
        factors = [extra[name] for name in (WEIGHT, COUNT) if name in extra]
        block = Block(x[:, :d], functools.reduce(np.multiply, factors) if factors else None, extra)
        return block if block.weight is None or block.weight.all() else block.cut(block.weight > 0)

    def _refuse_impossible_values(self, x: Array, d: int, start: int | None) -> None:
        """Refuse a response that fails the requirement, or a bad weight or count after column d."""
        if self.requirement:
            test, fault, advice = self.requirement
            response = x[:, :1]
            self._refuse(~(test(response) | np.isnan(response)), start, fault, advice)
        for k, name in enumerate(self.row_metadata, d):
            column = x[:, k : k + 1]
            if name not in CLUSTERS:
                self._refuse(column < 0, start, "a negative value", "correct it", k)
            if name == COUNT:
                fractional = column > np.floor(column)
                self._refuse(fractional, start, "a fraction", "sampling weights go in weights", k)

    def standardise(self, x: Array) -> Array:
        """Return (x - centre) / scale, safe to square, or x itself if there is no centre."""
        if self.centre is None:
            return x
        with np.errstate(over="ignore"):
            z = x - self.centre[..., None, :]
            z /= np.asarray(self.scale)[..., None, :]
        return np.clip(z, -SAFE_TO_SQUARE, SAFE_TO_SQUARE, out=z)

    def _refuse(
        self,
        bad: Array,
        start: int | None,
        what: str,
        advice: str,
        first: int = 0,
        code: str = "refused",
    ) -> None:
        """Raise a Refusal that locates the first true entry of the mask ``bad``, if it has one.

        The mask's columns are those of the part from column ``first`` on.
        """
        if bad.any():
            row, column = np.argwhere(bad)[0]
            # A later part's start does not count the rows that were omitted before it.
            row_is_known = start is not None and not (self.omit and start)
            where = f" in row {start + row}" if row_is_known else ""
            where += f" (column {column})" if bad.shape[1] > 1 and not self.labels else ""
            name = self.labels[first + column] if self.labels else self.name
            raise Refusal(f"{name} holds {what}{where}: {advice}", code)


@dataclass(frozen=True)
class Rows:
    """Parts of d columns: raw arrays, lazy Dask chunks, or Blocks that are already clean.

    ``survey`` reads the data, and fills in the lengths, the totals and the samples.

    Small groups of one length may be ``stacked``. They are then one block, and its arrays, the
    subsample and the runs all have a first axis of groups.
    """

    parts: Sequence[Any]
    d: int
    #: The number of points in each part. Until the survey it is None for a Dask dataframe, and
    #: otherwise includes any rows that will be left out.
    lengths: Sequence[int] | None
    cleaner: Cleaner = Cleaner()
    #: What the points stand for, if they have weights or counts.
    totals: Totals | None = None
    #: The columns' names.
    columns: tuple[str, ...] | None = None
    #: Rows spread over all the data, resampled by any sampling weights, and shuffled, so that any
    #: first few are a subsample too.
    subsample: Array = field(default_factory=lambda: np.empty((0, 0)))
    #: A larger sample on which a fit is found before it reads all the rows, if the fit asked for
    #: one. It stays in the user's units, even in rows that are ``standardised``.
    pilot: Block | None = None
    #: Runs of neighbouring rows, of shape (run, row, d), which can show serial dependence.
    runs: Array | None = None
    #: With sampling weights, the subsample's first column before resampling repeated its rows.
    unrepeated: Array | None = None
    #: The number of rows that were omitted for a missing value.
    left_out: int = 0
    passes: Passes = field(default_factory=Passes)
    #: Whether the parts are a copy of a lazy source, so that a pass is no read of that source.
    copied: bool = False
    #: The multiple of the median weight at which weights are cut off to resample the subsample.
    heaviest: float = math.inf
    #: Whether ``survey`` is to give far and heavy rows an ordinary weight, as it does to codes.
    lightens_outliers: bool = False

    @classmethod
    def of(cls, rows: Array | SideBySide | Block, **details: Any) -> Rows:
        """Return an array or a Block as Rows, cut into parts that depend on its shape alone."""
        n, width = (rows.x if isinstance(rows, Block) else rows).shape
        length = max(SMALL // width, math.ceil(n / _MOST_BLOCKS))
        if n * width > SMALL:
            length = max(length, TILE)
        cuts = [slice(i, min(i + length, n)) for i in range(0, max(n, 1), length)]
        if isinstance(rows, Block):
            parts: list[Any] = [rows.cut(cut) for cut in cuts]
        else:
            parts = [rows[cut] for cut in cuts]
            width -= len(details.get("cleaner", Cleaner()).row_metadata)
        return cls(parts, width, [cut.stop - cut.start for cut in cuts], **details)

    @property
    def stacked(self) -> bool:
        """Whether the arrays have a first axis of groups."""
        return self.subsample.ndim == 3

    @property
    def samples(self) -> Array:
        """The subsample with a first axis of groups, whose length is 1 unless they are stacked."""
        return self.subsample if self.stacked else self.subsample[None]

    def take(self, which: Any) -> Rows:
        """Return some of the stacked groups. A single number gives one group, no longer stacked."""
        if not self.stacked:
            return self
        runs = None if self.runs is None else self.runs[which]
        return replace(
            self, parts=[self.parts[0].cut(which)], subsample=self.subsample[which], runs=runs
        )

    @classmethod
    def of_block(cls, block: Block, totals: Totals | None = None) -> Rows:
        """Return rows that are one clean block, stacked or not, and are their own subsample."""
        *_, n, d = block.x.shape
        return cls([block], d, [n], totals=totals, subsample=block.x)

    @property
    def size(self) -> int:
        """The number of points that a pass visits."""
        assert self.lengths is not None
        return sum(self.lengths)

    @property
    def count(self) -> int:
        """The number of rows of data."""
        return self.totals.rows if self.totals else self.size

    @property
    def total_weight(self) -> float:
        """What a sum over the points is divided by, to make it a mean."""
        return self.totals.weight if self.totals else self.size

    @property
    def all_sampled(self) -> bool:
        """Whether the subsample holds every row."""
        return self.count <= self.subsample.shape[-2] and WEIGHT not in self.cleaner.row_metadata

    @property
    def lazy(self) -> bool:
        """Whether the parts are Dask tasks, and not arrays in memory."""
        return isinstance(self.parts[0], Delayed)

    @property
    def starts(self) -> Sequence[int | None]:
        """The index of each part's first row, or None for each if the lengths are unknown."""
        if self.lengths is None:
            return [None] * len(self.parts)
        return [0, *itertools.accumulate(self.lengths[:-1])]

    def reduce(
        self,
        function: Callable[[Block], Any],
        label: str,
        combine: Callable[[Any], Any] = sum,
        packed: bool = False,
        tile: int | None = None,
    ) -> Any:
        """Return ``function`` of every block, combined in a fixed order. This is one pass.

        ``label`` names the pass, and ``combine`` makes one result from a list of consecutive ones.
        With ``packed``, the function is given packed blocks as they are. Otherwise it gets such a
        block unpacked, a few rows at a time, and their ``start`` is always 0. With a ``tile``, no
        block has more rows than that.
        """
        if self.cleaner.packing and not packed:
            function = functools.partial(_unpacking, function, self.cleaner, combine)
        of_part = functools.partial(_on_part, function, self.cleaner, combine, tile)
        return self.read(of_part, label, combine)

    def holding(
        self, block: Block, centre: Array | None = None, scale: Array | None = None
    ) -> Rows:
        """Return a block in the user's units, such as the pilot, as Rows with this subsample.

        Given a ``centre`` and a ``scale``, its passes see it in those standard units.
        """
        cleaner = replace(
            self.cleaner, row_metadata=(), counted_before={}, centre=centre, scale=scale
        )
        totals = Totals(len(block.x), float(block.weights.sum()))
        return Rows([block], self.d, [len(block.x)], cleaner, totals, subsample=self.subsample)

    def read(self, function: Callable[..., Any], label: str, combine: Callable[[Any], Any]) -> Any:
        """Return ``function`` of every raw part and its start, combined. This is one pass."""
        if not self.copied:
            self.passes.count += 1
        arguments = list(zip(self.parts, self.starts, strict=True))
        return execution.map_reduce(label, function, arguments, combine)

    def as_one_block(self) -> Block:
        """Return all the rows as one clean block. They must be in memory."""
        return Block.joined([self.cleaner(part) for part in self.parts])

    def standardised(self, centre: Array, scale: Array) -> Rows:
        """Return the same rows in standard units, (x - centre) / scale."""
        cleaner = replace(self.cleaner, centre=centre, scale=scale)
        subsample = cleaner.standardise(self.subsample)
        if len(self.parts) == 1 and not self.lazy and not cleaner.packing:
            return replace(self, parts=[cleaner(self.parts[0], 0)], subsample=subsample)
        return replace(self, cleaner=cleaner, subsample=subsample)

    def persisted(self) -> Rows:
        """Return the same rows, held in the workers' memory for the coming passes if they fit."""
        remote = len(self.parts) > 1 and execution.client() is not None
        packing = self.cleaner.packing
        width = len(self.cleaner.row_metadata) + self.d - (packing.saved if packing else 0)
        if not (self.lazy or remote):
            return self
        if not execution.may_keep_between_passes(FLOAT_BYTES * self.size * width):
            return self
        parts = self.parts if self.lazy else [execution.shared(part) for part in self.parts]
        if not self.copied:
            self.passes.count += 1
        with execution.quiet_about_size():
            return replace(self, parts=dask.persist(*parts), copied=True)


def _on_part(
    function: Callable[[Block], Any],
    cleaner: Cleaner,
    combine: Callable[[Any], Any],
    tile: int | None,
    part: Any,
    start: int | None,
) -> Any:
    """Return ``function`` of a raw part's clean rows, taken whole or a ``tile`` at a time."""
    if tile is None:
        return function(cleaner(part, start))
    return combine([function(block) for block in cleaner.tiles(part, start, tile)])


def _unpacking(
    function: Callable[[Block], Any], cleaner: Cleaner, combine: Callable[[Any], Any], block: Block
) -> Any:
    """Return ``function`` of a packed block, unpacking a few rows at a time to bound the memory."""
    tiles = (slice(i, i + _DENSE_TILE) for i in range(0, max(len(block.x), 1), _DENSE_TILE))
    results = (function(cleaner.unpacked(block.cut(tile))) for tile in tiles)
    return functools.reduce(lambda total, one: combine([total, one]), results)
