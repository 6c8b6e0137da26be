"""Rows cut into a few parts, so that a model can be fitted to some and judged on the others."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data.hashing import hash_numbers
from mmd_scale.data.rows import CLUSTER, COUNT, Block, Cleaner, Rows
from mmd_scale.runtime import execution
from mmd_scale.types import Array

#: The number of parts, and so of the fits that cross-validation makes of each model. Five to
#: ten are customary.
PARTS = 6


@dataclass(frozen=True)
class Splitter:
    """Splits rows into ``PARTS`` parts, and keeps each cluster within one part.

    Without clusters, each part is ``stretch`` neighbouring rows, and the last takes all the rest.
    If ``stretch`` is 0, rows go to parts at random, by the ``seed``. ``inner`` is the summariser
    that is applied to each part.
    """

    seed: int
    stretch: int
    inner: Any = None

    def parts(self, block: Block) -> list[Block]:
        """Return a block's rows as one block for each part."""
        if CLUSTER in block.extra:
            labels = self._random_parts(block.extra[CLUSTER])
        elif self.stretch:
            labels = np.minimum(block.places // self.stretch, PARTS - 1)
        elif COUNT in block.extra:
            return self._split_counts(block)
        else:
            places = block.start + np.arange(len(block.x))
            labels = self._random_parts(places.astype(np.uint64))
        return [block.cut(np.flatnonzero(labels == k)) for k in range(PARTS)]

    def _random_parts(self, keys: Array) -> Array:
        """Return a part for each key, which looks random and depends on the key and the seed."""
        seeded = hash_numbers(keys) + np.uint64(self.seed % 2**64)
        return hash_numbers(seeded) % np.uint64(PARTS)

    def _split_counts(self, block: Block) -> list[Block]:
        """Return the parts of rows that have counts, with each count divided at random."""
        rng = np.random.default_rng([self.seed, block.start])
        counts_by_part = rng.multinomial(block.counts.astype(int), np.full(PARTS, 1 / PARTS)).T
        row_weight: Array = block.weights / block.counts
        parts = []
        for counts in counts_by_part:
            part = Block(block.x, row_weight * counts, {**block.extra, COUNT: counts * 1.0})
            parts.append(part.cut(counts > 0))
        return parts

    def filled(self, rows: Rows) -> list[int]:
        """Return the parts that have any rows. With clusters that takes a pass."""
        if CLUSTER not in rows.cleaner.row_metadata:
            return list(range(PARTS))
        return np.flatnonzero(rows.reduce(self._sizes, "split")).tolist()

    def _sizes(self, block: Block) -> Array:
        return np.array([len(part.x) for part in self.parts(block)])

    def summarise(self, block: Block) -> list[Any]:
        """Return the inner summary of each part of a block."""
        return [self.inner.summarise(part) for part in self.parts(block)]

    def merge(self, group: Sequence[list[Any]]) -> list[Any]:
        """Return several results of ``summarise`` as one, merged part by part."""
        return [self.inner.merge(summaries) for summaries in zip(*group, strict=True)]

    def some(self, rows: Rows, which: Collection[int]) -> Rows:
        """Return the rows of the parts in ``which``, not yet surveyed. Lazy rows stay lazy."""
        pick = functools.partial(self._pick_parts, rows.cleaner, which)
        run = functools.partial(execution.task, "split", pick) if rows.lazy else pick
        blocks = [run(raw, start) for raw, start in zip(rows.parts, rows.starts, strict=True)]
        row_metadata = tuple(name for name in rows.cleaner.row_metadata if name != CLUSTER)
        cleaner = replace(rows.cleaner, row_metadata=row_metadata, counted_before={})
        return Rows(blocks, rows.d, None, cleaner, columns=rows.columns)

    def _pick_parts(self, cleaner: Cleaner, which: Collection[int], raw: Any, start: Any) -> Block:
        """Return the rows of one raw chunk of the data that fall in the parts in ``which``."""
        parts = self.parts(cleaner(raw, start))
        return Block.joined([parts[k] for k in which])
