"""Rows dealt into folds of one size, whose kernel sums a permutation test needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.data.rows import Block
from mmd_scale.data.summary import FOLD, ORDER, Grid, Summary
from mmd_scale.types import Array, SparseArray


@dataclass(frozen=True)
class FoldAssignment:
    """A split of n rows into ``count`` folds of ``size`` rows, and a last fold of the rest.

    The split does not depend on the chunking. With no ``seed``, each fold is a stretch of
    neighbouring rows. With a ``grid``, each fold is summarised.
    """

    n: int
    size: int
    count: int
    seed: Any
    grid: Grid | None

    @property
    def sizes(self) -> Array:
        """Return the number of rows in each fold, of shape (count + 1,)."""
        return np.r_[np.full(self.count, self.size), self.n - self.count * self.size]

    def folds(self, start: int, length: int) -> Array:
        """Return the fold of each of the ``length`` rows from position ``start`` on."""
        from mmd_scale.data.fold_loops import ROUNDS, dealt

        if self.seed is None:
            edges = np.r_[np.arange(self.count + 1) * self.size, start + length]
            lengths = np.diff(np.clip(edges - start, 0, length))
            return np.repeat(np.arange(self.count + 1, dtype=np.int16), lengths)
        keys = np.random.default_rng(self.seed).integers(2**64, size=2 * ROUNDS, dtype=np.uint64)
        keys[::2] |= np.uint64(1)  # the multipliers, which must be odd
        return dealt(start, length, self.n, self.size, self.count, tuple(keys))

    def summarise(self, block: Block) -> Summary | Block | None:
        """Return a block's summary by fold or, with no grid, its rows with their folds' numbers.

        The result is None if the summary would have too many points.
        """
        block = Block(block.x, None, {FOLD: self.folds(block.start, len(block.x))})
        return self.grid.summarise(block, self.count + 1) if self.grid else block

    def merge(self, group: Sequence[Any]) -> Summary | Block | None:
        """Return several results of ``summarise`` as one."""
        return Summary.merge(group) if self.grid else Block.joined(group)


class Folds(NamedTuple):
    """Points, and the weight that each fold gives them, as a sparse matrix (point, fold).

    If ``are_rows``, the points are the rows themselves, sorted by fold, each with a weight of 1 in
    its own fold alone. Otherwise they come from summaries, and are sorted by their first column.
    The folds then share the cells' nodes.
    """

    points: Array
    weights: Any
    are_rows: bool

    @classmethod
    def of_rows(cls, samples: Sequence[Block], counts: Sequence[int]) -> Folds:
        """Return the folds of the samples' rows. ``counts`` is each sample's number of folds."""
        x, labels = _rows_and_folds(samples, counts)
        order = np.argsort(labels, kind="stable")
        return cls(x[order], _indicators(labels[order], sum(counts)), are_rows=True)

    @classmethod
    def of_summaries(cls, samples: Sequence[Summary | None], counts: Sequence[int]) -> Folds | None:
        """Return the folds of summaries, on shared nodes, or None if the nodes are too many."""
        given = [sample for sample in samples if sample]
        if len(given) < len(samples):
            return None
        nodes = ORDER ** given[0].cells.shape[1]
        ends = np.cumsum([0, *counts])
        x, labels = _rows_and_folds([sample.sparse for sample in given], counts)
        all_sparse_rows = Block(x, None, {FOLD: labels})
        # Each sample gets zeros for the others' folds, and the first carries all the sparse rows.
        padded = []
        for k, sample in enumerate(given):
            folds_before, folds_after = ends[k], ends[-1] - ends[k + 1]
            sums = np.pad(sample.sums, ((0, 0), (nodes * folds_before, nodes * folds_after)))
            sparse_rows = all_sparse_rows.cut(slice(0)) if k else all_sparse_rows
            padded.append(replace(sample, sums=sums, sparse=sparse_rows))
        merged = Summary.merge(padded)
        if merged is None:
            return None
        node_points = merged.nodes()
        node_weights = node_points.weights.reshape(-1, ends[-1], nodes).mT.reshape(-1, ends[-1])
        weights = sparse.vstack(
            [sparse.csr_array(node_weights), _indicators(merged.sparse.extra[FOLD], ends[-1])],
            "csr",
        )
        points = np.concatenate([node_points.x, merged.sparse.x])
        order = np.argsort(points[:, 0], kind="stable")
        return cls(points[order], weights[order], are_rows=False)


def _rows_and_folds(samples: Sequence[Block], counts: Sequence[int]) -> tuple[Array, Array]:
    """Return all the samples' rows and their folds, numbered on from one sample to the next.

    A sample whose rows name no folds is one fold.
    """
    labels = [
        sample.extra.get(FOLD, np.zeros(len(sample.x))) + first
        for sample, first in zip(samples, np.cumsum([0, *counts]), strict=False)
    ]
    return np.concatenate([sample.x for sample in samples]), np.concatenate(labels).astype(np.int16)


def _indicators(labels: Array, count: int) -> SparseArray:
    """Return a sparse matrix (row, fold) with a 1 at each row's fold."""
    row_starts = np.arange(len(labels) + 1)
    return sparse.csr_array((np.ones(len(labels)), labels, row_starts), (len(labels), count))
