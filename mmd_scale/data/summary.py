"""The one-pass summary: a few weighted points, provably close to the data in MMD.

Space is cut into cells whose width is a power of two, so that a row's cell and its place in it
are exact. A cell keeps its power sums, which add across blocks, and these become signed weights
on eight nodes an axis. A cell with no more rows than it would have nodes keeps the rows.
docs/architecture.md derives the bound.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmd_scale.data.rows import COUNT, Block, Rows, Totals
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

ORDER = 8  # nodes on each axis of a cell, so that their power sums fill one 8-lane vector
MOST_COLUMNS = 3  # a cell has ORDER**d nodes, which is already 512 for three columns
MOST_POINTS = 2**20  # a round limit on a summary's nodes and kept rows together
#: The key in ``Block.extra`` of each row's fold: its part of the rows in a cross-validation.
FOLD = "fold"
#: From this cell on, floats are too sparse to hold nodes, and each value is its own cell. A node
#: takes 8 of a float's 53 bits, so a cell's index must stay under 2**45.
FAR_CELL = 2.0**44

# Chebyshev nodes on [-1, 1], rounded to 7 bits so that their positions are exact in any cell.
NODES = np.round(128 * np.cos(np.pi * (np.arange(ORDER) + 0.5) / ORDER)) / 128
#: Row j holds the coefficients, by power, of node j's Lagrange polynomial.
LAGRANGE = np.linalg.inv(np.vander(NODES, increasing=True)).T
# For the bound: the largest size on [-1, 1] of the product of (t - node), and the nodes' Lebesgue
# constant. Each is a maximum over the points _T, and the 1.001 allows for peaks between them.
_T = np.linspace(-1, 1, 4097)
_NODE_POLYNOMIAL = 1.001 * np.abs(np.prod(_T[:, None] - NODES, axis=1)).max()
_LEBESGUE = 1.001 * np.abs(np.vander(_T, ORDER, increasing=True) @ LAGRANGE.T).sum(axis=1).max()
_ROUNDING = 1e-13  # the bound's allowance for rounding errors in one column, in MMD
# A cell's rows count as equal if their variance, in squared half-widths, is at most this. So small
# a variance may be the rounding error of its power sums.
_NO_VARIANCE = 1e-7
# The sizes of the hash tables that are tried, as powers of two. The last is twice ``MOST_POINTS``.
_TABLE_BITS = (11, 15, 18, 21)
# With folds each entry has many sums to set to 0, so a table that is too large costs more.
_TABLE_BITS_WITH_FOLDS = (8, 10, 12, 14, 16, 21)


@dataclass(frozen=True)
class Grid:
    """The cells' widths, in the data's units. They are powers of two, so any two grids nest."""

    widths: Array

    def __post_init__(self) -> None:
        if (np.frexp(self.widths)[0] != 0.5).any():
            raise ValueError(f"a grid's widths must be powers of two, not {self.widths}")

    @classmethod
    def within(cls, tolerance: float, kernel: Kernel, bandwidth: Array) -> Grid:
        """Return the coarsest grid whose bound meets the tolerance, as far as rounding allows."""
        factors, rounding = _error_terms(kernel, len(bandwidth))
        interpolation_budget = max(tolerance - rounding, rounding)
        half_width = (interpolation_budget / factors.sum()) ** (1 / ORDER)
        return cls(2.0 ** np.floor(np.log2(2 * half_width * bandwidth)))

    def bound(self, kernel: Kernel, bandwidth: Array) -> float:
        """Return the most that a summary on this grid can differ from its rows, in MMD."""
        factors, rounding = _error_terms(kernel, len(bandwidth))
        return float(factors @ (self.widths / bandwidth / 2) ** ORDER + rounding)

    def summarise(self, block: Block, folds: int = 1) -> Summary | None:
        """Return the summary of a block, or None if it would exceed ``MOST_POINTS``.

        With several ``folds`` each row names its own, and each fold has its own power sums.
        """
        d = len(self.widths)
        count = int(block.extra[COUNT].sum()) if COUNT in block.extra else len(block.x)
        return self._add(np.empty((0, d)), np.empty((0, folds * ORDER**d)), block, count)

    def merge(self, summaries: Sequence[Summary | None]) -> Summary | None:
        """Return the summaries merged on this grid, or on a coarser one if any of them has that."""
        # An empty summary on this grid makes the merged cells at least as wide as these.
        empty = self.summarise(Block(np.empty((0, len(self.widths)))))
        return Summary.merge([*summaries, empty])

    def _add(self, cells: Array, sums: Array, block: Block, count: int) -> Summary | None:
        """Return the summary of some full cells and a block's rows, or None if it is too large."""
        from mmd_scale.data.summary_loops import bin_loop

        loop = bin_loop(len(self.widths))
        x = _read_only(block.x)
        weights = _read_only(np.empty(0) if block.weight is None else block.weight)
        fold_column = {FOLD: block.extra[FOLD]} if FOLD in block.extra else {}
        fold_of_row = fold_column.get(FOLD, np.empty(0, np.int16))
        # The smallest hash table that suffices stays in the cache.
        for bits in _TABLE_BITS_WITH_FOLDS if fold_column else _TABLE_BITS:
            if len(cells) < 2 ** (bits - 1):
                sufficed, full_cells, full_sums, sparse_indices = loop(
                    x,
                    weights,
                    fold_of_row,
                    1 / self.widths,
                    cells,
                    sums,
                    bits,
                    MOST_POINTS,
                    FAR_CELL,
                )
                if sufficed:
                    sparse_rows = Block(block.x, block.weight, fold_column).cut(sparse_indices)
                    summary = Summary(self, full_cells, full_sums, sparse_rows, count)
                    return summary if summary.size <= MOST_POINTS else None
        return None


def _error_terms(kernel: Kernel, d: int) -> tuple[Array, float]:
    """Return what each axis adds to the bound at a half-width of 1, and what rounding adds."""
    # The squared norm of the feature map's 8th derivative is the kernel's 16th, at 0.
    unit = _NODE_POLYNOMIAL * math.sqrt(kernel.sixteenth_derivative) / math.factorial(ORDER)
    return unit * _LEBESGUE ** np.arange(d), _ROUNDING * _LEBESGUE ** (d - 1)


def _read_only(array: Array) -> Array:
    """Return a contiguous, read-only view, so that numba compiles for one type of array only."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class Summary:
    """A summary of ``count`` rows on a grid.

    A cell is full if it has more rows than nodes. ``cells`` has the full cells' indices, (cell, d),
    and ``sums`` their power sums, (cell, ORDER**d), with those of any folds side by side. The
    powers are of the rows' places in the cell, on [-1, 1]. ``sparse`` has the rows of all the other
    cells.
    """

    grid: Grid
    cells: Array
    sums: Array
    sparse: Block
    count: int

    @property
    def size(self) -> int:
        """Return the number of weighted points: the full cells' nodes and the sparse rows."""
        return len(self.cells) * ORDER ** self.cells.shape[1] + len(self.sparse.x)

    @staticmethod
    def merge(summaries: Sequence[Summary | None]) -> Summary | None:
        """Return the summary of all the rows, on the finest grid that all of theirs nest in.

        It is None if any of them is None, or if it would be too large. Only its rounding depends on
        the order of the summaries.
        """
        given = [summary for summary in summaries if summary is not None]
        if len(given) < len(summaries):
            return None
        dimensions = {len(summary.grid.widths) for summary in given}
        if len(dimensions) > 1:
            raise ValueError(
                f"summaries of {min(dimensions)} and {max(dimensions)} columns cannot be merged"
            )
        grid = Grid(np.max([summary.grid.widths for summary in given], axis=0))
        if any((summary.grid.widths != grid.widths).any() for summary in given):
            given = _merged_by_grid(given)  # since coarsening each one would be costly
        coarsened = [summary._coarsen(grid) for summary in given]
        cells, where = _unique_rows(np.concatenate([s.cells for s in coarsened]))
        sums = np.zeros((len(cells), coarsened[0].sums.shape[1]))
        cell_counts = [len(s.cells) for s in coarsened]
        for part, indices in zip(coarsened, np.split(where, np.cumsum(cell_counts)), strict=False):
            sums[indices] += part.sums
        sparse = Block.joined([s.sparse for s in coarsened])
        return grid._add(cells, sums, sparse, sum(s.count for s in coarsened))

    def _coarsen(self, grid: Grid) -> Summary:
        """Return this summary on a coarser grid.

        A cell's nodes have the power sums of its rows, so they can be binned in their place.
        """
        if (grid.widths == self.grid.widths).all():
            return self
        nodes = self.nodes()
        in_widths = nodes.x / grid.widths
        node_cells = np.where(np.abs(in_widths) < FAR_CELL, np.floor(in_widths), in_widths)
        cells, _ = _unique_rows(node_cells + 0.0)  # which turns -0.0 into 0.0
        full = grid._add(cells, np.zeros((len(cells), self.sums.shape[1])), nodes, self.count)
        assert full is not None  # it has no more cells than this one
        return replace(full, sparse=self.sparse)

    def nodes(self) -> Block:
        """Return the full cells' nodes, in the data's units, with their signed weights.

        Where there are folds, the weights run by cell, then fold, then node.
        """
        d = self.cells.shape[1]
        order = np.lexsort(self.cells.T)
        weights = (
            self.sums[order].reshape(-1, ORDER**d) @ functools.reduce(np.kron, [LAGRANGE] * d).T
        )
        places = np.stack(np.meshgrid(*[NODES] * d, indexing="ij"), axis=-1).reshape(-1, d)
        nodes = node_positions(self.cells[order][:, None], places, self.grid.widths)
        return Block(nodes.reshape(-1, d), weights.ravel())

    def _with_sparse(self, points: Block) -> Block:
        """Return the points followed by the sparse rows, which are sorted."""
        return Block.joined([points, self.sparse.cut(np.lexsort(self.sparse.x.T))])

    def points(self) -> Block:
        """Return the nodes and sparse rows, in the data's units, with their signed weights.

        The weights add up to the total weight of the rows.
        """
        return self._with_sparse(self.nodes())

    def positive_points(self) -> Block:
        """Return the sparse rows, and two points for each cell that keep its mean and variance.

        This is for one column only. All the weights are positive.
        """
        order = np.argsort(self.cells[:, 0])
        weight, first, second = self.sums[order, :3].T
        mean = first / weight
        spread = np.sqrt(np.maximum(second / weight - mean**2, 0))
        places = np.column_stack([mean - spread, mean + spread])
        pairs = node_positions(self.cells[order], places, self.grid.widths)
        return self._with_sparse(Block(pairs.reshape(-1, 1), np.repeat(weight / 2, 2)))

    def even_sample(self, size: int) -> Array:
        """Return ``size`` rows that follow each cell's weight, mean and variance, repeatably."""
        d = self.cells.shape[1]
        weight = self.sums[:, :1]
        strides = ORDER ** np.arange(d)[::-1]  # where each column's first power lies in the sums
        mean = self.sums[:, strides] / weight
        variance = self.sums[:, 2 * strides] / weight - mean**2
        # A cell's rows are spread uniformly, over the range that gives their variance.
        half_ranges = np.sqrt(3 * np.where(variance > _NO_VARIANCE, variance, 0.0))
        half_widths = self.grid.widths / 2  # the unit of those
        centres = np.vstack([node_positions(self.cells, mean, self.grid.widths), self.sparse.x])
        spans = np.vstack([2 * half_ranges * half_widths, np.zeros_like(self.sparse.x)])
        order = np.lexsort(centres.T)
        weights = np.r_[weight[:, 0], self.sparse.weights][order]
        # Systematic resampling picks the cells, and also the first column's place within each.
        levels = (np.arange(size) + 0.5) / size * weights.sum()
        ends = weights.cumsum()
        which = np.searchsorted(ends, levels)
        fractions = np.random.default_rng(0).random((size, d))
        fractions[:, 0] = 1 - (ends[which] - levels) / weights[which]
        return centres[order[which]] + (fractions - 0.5) * spans[order[which]]

    def standing_for(self, rows: Rows) -> Rows:
        """Return the weighted points as Rows. Reading them counts as no pass over the data."""
        totals = Totals(self.count, float(self.sums[:, 0].sum() + self.sparse.weights.sum()))
        return Rows.of(self.points(), totals=totals, subsample=rows.subsample, columns=rows.columns)


def _merged_by_grid(summaries: Sequence[Summary]) -> list[Summary]:
    """Return the summaries with those on one grid merged, unless that would be too large."""
    by_grid: dict[bytes, list[Summary]] = {}
    for summary in summaries:
        by_grid.setdefault(summary.grid.widths.tobytes(), []).append(summary)
    fewer = []
    for on_one_grid in by_grid.values():
        merged = Summary.merge(on_one_grid)
        fewer += [merged] if merged else on_one_grid
    return fewer


def _unique_rows(cells: Array) -> tuple[Array, Array]:
    """Return the distinct rows, sorted, and each row's index among them."""
    distinct, where = np.unique(cells, return_inverse=True, axis=0 if cells.shape[1] > 1 else None)
    return distinct.reshape(-1, cells.shape[1]), where.ravel()


def node_positions(cells: Array, places: Array, widths: Array) -> Array:
    """Return positions in the data's units, from cells' indices and places on [-1, 1] in them."""
    return (cells + np.where(np.abs(cells) < FAR_CELL, (places + 1) / 2, 0.0)) * widths


def summarise(rows: Rows, grid: Grid) -> Summary | None:
    """Return the summary of the rows on a grid, in one pass, or None if it would be too large."""
    return rows.reduce(grid.summarise, "summarise", Summary.merge)
