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

PARTS = 6


@dataclass(frozen=True)
class Splitter:
    """A cluster stays in one part. ``stretch`` is the length of parts of neighbouring rows, or 0.

    It summarises each part by another summariser, ``inner``.
    """

    seed: int
    stretch: int
    inner: Any = None

    def parts(self, block: Block) -> list[Block]:
        places = block.start + np.arange(len(block.x))
        if CLUSTER not in block.extra and self.stretch:
            labels = np.minimum(block.places // self.stretch, PARTS - 1)
        else:
            keys = hash_numbers(block.extra.get(CLUSTER, places.astype(np.uint64)))
            labels = hash_numbers(keys + np.uint64(self.seed % 2**64)) % np.uint64(PARTS)
        if COUNT in block.extra and CLUSTER not in block.extra and not self.stretch:
            return self._shared_out(block)
        return [block.cut(np.flatnonzero(labels == k)) for k in range(PARTS)]

    def _shared_out(self, block: Block) -> list[Block]:
        """The rows that one row stands for go their own ways."""
        rng = np.random.default_rng([self.seed, block.start])
        shares = rng.multinomial(block.counts.astype(int), np.full(PARTS, 1 / PARTS)).T
        unit: Array = block.weights / block.counts
        return [
            Block(block.x, unit * own, {**block.extra, COUNT: own * 1.0}).cut(own > 0)
            for own in shares
        ]

    def summarise(self, block: Block) -> list[Any]:
        return [self.inner.summarise(part) for part in self.parts(block)]

    def merge(self, group: Sequence[list[Any]]) -> list[Any]:
        return [self.inner.merge(each) for each in zip(*group, strict=True)]

    def some(self, rows: Rows, which: Collection[int]) -> Rows:
        """The rows of some parts, which stay lazy if the rows are, and are not yet surveyed."""
        pick = functools.partial(self._picked, rows.cleaner, which)
        run = functools.partial(execution.task, "split", pick) if rows.lazy else pick
        parts = [run(*each) for each in zip(rows.parts, rows.starts, strict=True)]
        row_metadata = tuple(name for name in rows.cleaner.row_metadata if name != CLUSTER)
        cleaner = replace(rows.cleaner, row_metadata=row_metadata, counted_before={})
        return Rows(parts, rows.d, None, cleaner, columns=rows.columns)

    def _picked(self, cleaner: Cleaner, which: Collection[int], part: Any, start: Any) -> Block:
        parts = self.parts(cleaner(part, start))
        return Block.joined([parts[k] for k in which])
