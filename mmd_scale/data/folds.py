"""Rows dealt into folds of one size, whose kernel sums a permutation test needs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.data.rows import Block
from mmd_scale.data.summary import Grid, Summary
from mmd_scale.kernels.kernel import contiguous
from mmd_scale.types import Array

_TILE = 2**17  # rows that are dealt at a time, so that the loop's arrays stay in the cache


@dataclass(frozen=True)
class Dealer:
    """Of n rows, ``count`` folds of ``size``, and a last one of the rest. No chunking changes them.

    With no ``seed`` the folds are stretches of neighbours. With a ``grid`` each is summarised.
    """

    n: int
    size: int
    count: int
    seed: Any
    grid: Grid | None

    @property
    def sizes(self) -> Array:
        return np.r_[np.full(self.count, self.size), self.n - self.count * self.size]

    def _dealt(self, x: Array, start: int) -> list[Array]:
        from mmd_scale.data.fold_loops import dealt

        if self.seed is None:
            edges = np.clip(np.r_[np.arange(self.count + 1) * self.size, self.n] - start, 0, None)
        else:
            keys = np.random.default_rng(self.seed).integers(2**64, size=8, dtype=np.uint64)
            keys[::2] |= np.uint64(1)
            x, edges = dealt(contiguous(x), start, self.n, self.size, self.count, keys)
        return [x[a:b] for a, b in itertools.pairwise(edges.tolist())]

    def summarise(self, block: Block) -> list[Any]:
        starts = range(0, max(len(block.x), 1), _TILE)
        tiles = [self._dealt(block.x[i : i + _TILE], block.start + i) for i in starts]
        folds = [np.concatenate(each) for each in zip(*tiles, strict=True)]
        return [self.grid.summarise(Block(x)) for x in folds] if self.grid else folds

    def merge(self, group: Sequence[list[Any]]) -> list[Any]:
        join: Any = Summary.merge if self.grid else np.concatenate
        return [join(each) for each in zip(*group, strict=True)]


class Folds(NamedTuple):
    """Points, and the weight that each fold gives them, as a sparse matrix (point, fold).

    Folds of rows are ``apart``: they follow each other, and every weight is 1.
    """

    points: Array
    weights: Any
    apart: bool

    @classmethod
    def of_rows(cls, folds: Sequence[Array]) -> Folds:
        return cls(np.concatenate(folds), _indicators(folds), True)

    @classmethod
    def of_summaries(cls, folds: Sequence[Summary | None]) -> Folds | None:
        """They share the nodes of every cell that is full in all of them together."""
        if (total := Summary.merge(folds)) is None:
            return None
        cells = np.unique(total.cells, axis=0)
        own = [fold.on_cells(cells) for fold in folds if fold]
        nodes, loose = [fold.nodes() for fold in own], [fold.sparse.x for fold in own]
        shared = sparse.csr_array(np.column_stack([each.weights for each in nodes]))
        points = np.concatenate([nodes[0].x, *loose])
        order = np.argsort(points[:, 0], kind="stable")
        return cls(points[order], sparse.vstack([shared, _indicators(loose)], "csr")[order], False)


def _indicators(folds: Sequence[Array]) -> Any:
    labels = np.repeat(np.arange(len(folds)), [len(x) for x in folds])
    shape = len(labels), len(folds)
    return sparse.csr_array((np.ones(len(labels)), labels, np.arange(len(labels) + 1)), shape)
