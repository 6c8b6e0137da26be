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

from mmd_scale.data.rows import Block, Rows
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

ORDER = 8
MOST_COLUMNS = 3
MOST_POINTS = 2**20
#: From this cell on, floats are too sparse to hold nodes, and each value is its own cell.
FAR_CELL = 2.0**44

# Chebyshev nodes on [-1, 1], rounded to 7 bits so that their positions are exact in any cell.
NODES = np.round(128 * np.cos(np.pi * (np.arange(ORDER) + 0.5) / ORDER)) / 128
#: Row j holds the coefficients, by power, of node j's Lagrange polynomial.
LAGRANGE = np.linalg.inv(np.vander(NODES, increasing=True)).T
_T = np.linspace(-1, 1, 4097)
_NODE_POLYNOMIAL = 1.001 * np.abs(np.prod(_T[:, None] - NODES, axis=1)).max()
_LEBESGUE = 1.001 * np.abs(np.vander(_T, ORDER, increasing=True) @ LAGRANGE.T).sum(axis=1).max()
_ROUNDING = 1e-13


def obstacle(kernel: Kernel, d: int) -> str | None:
    """Why there can be no summary, if so."""
    if not kernel.smooth:
        return f"the {kernel.name} kernel is not smooth, so a summary has no bound"
    if d > MOST_COLUMNS:
        return f"a summary covers at most {MOST_COLUMNS} columns, and there are {d}"
    return None


@dataclass(frozen=True)
class Grid:
    """The cells' widths, in the data's units, and the bound in MMD that they give."""

    widths: Array
    bound: float

    @classmethod
    def within(cls, tolerance: float, kernel: Kernel, bandwidth: Array) -> Grid:
        """The widest cells whose bound meets the tolerance, or comes as near as rounding lets."""
        # The squared norm of the feature map's 8th derivative is the kernel's 16th, at 0.
        norm = math.factorial(2 * ORDER) / (math.factorial(ORDER) if kernel == Kernel() else 1)
        unit = _NODE_POLYNOMIAL * math.sqrt(norm) / math.factorial(ORDER)
        factors = unit * _LEBESGUE ** np.arange(len(bandwidth))
        rounding = _ROUNDING * _LEBESGUE ** (len(bandwidth) - 1)
        half = (max(tolerance - rounding, rounding) / factors.sum()) ** (1 / ORDER)
        widths = 2.0 ** np.floor(np.log2(2 * half * bandwidth))
        return cls(widths, float(factors @ (widths / bandwidth / 2) ** ORDER + rounding))

    def summarise(self, x: Array) -> Summary | None:
        """The summary of some rows, or None if it would exceed ``MOST_POINTS``."""
        d = len(self.widths)
        return self._add(np.empty((0, d)), np.empty((0, ORDER**d)), x)

    def of_block(self, block: Block) -> Summary | None:
        return self.summarise(block.x)

    def _add(self, cells: Array, sums: Array, x: Array) -> Summary | None:
        from mmd_scale.data.summary_loops import bin_loop

        loop, x = bin_loop(len(self.widths)), np.ascontiguousarray(x).view()
        x.flags.writeable = False  # one type for numba, whatever the user's array is
        for bits in (11, 15, 18, 21):
            if len(cells) < 2 ** (bits - 1):
                done, *found = loop(x, 1 / self.widths, cells, sums, bits, MOST_POINTS, FAR_CELL)
                if done:
                    summary = Summary(self, *found)
                    return summary if summary.size <= MOST_POINTS else None
        return None


@dataclass(frozen=True)
class Summary:
    """The full cells' indices and power sums, and the rows of all other cells."""

    grid: Grid
    cells: Array
    sums: Array
    loose: Array

    @property
    def size(self) -> int:
        return self.sums.size + len(self.loose)

    @property
    def n(self) -> int:
        return round(self.sums[:, 0].sum()) + len(self.loose)

    @staticmethod
    def merge(summaries: Sequence[Summary | None]) -> Summary | None:
        """The summary of all the rows. Only its rounding depends on the order."""
        known = [summary for summary in summaries if summary is not None]
        if len(known) < len(summaries):
            return None
        cells, where = np.unique(np.concatenate([s.cells for s in known]), True, True, axis=0)[::2]
        sums = np.zeros((len(cells), known[0].sums.shape[1]))
        np.add.at(sums, where.ravel(), np.concatenate([s.sums for s in known]))
        return known[0].grid._add(cells, sums, np.concatenate([s.loose for s in known]))

    def points(self) -> tuple[Array, Array]:
        """Positions, in the data's units, and weights that add up to the number of rows."""
        d = self.cells.shape[1]
        order = np.lexsort(self.cells.T)
        weights = self.sums[order] @ functools.reduce(np.kron, [LAGRANGE] * d).T
        places = np.stack(np.meshgrid(*[NODES] * d, indexing="ij"), axis=-1).reshape(-1, d)
        nodes = node_positions(self.cells[order][:, None], places, self.grid.widths)
        loose = self.loose[np.lexsort(self.loose.T)]
        return (
            np.concatenate([nodes.reshape(-1, d), loose]),
            np.concatenate([weights.ravel(), np.ones(len(loose))]),
        )

    def lumps(self) -> tuple[Array, Array]:
        """For one column: points with positive counts that keep each cell's mean and variance."""
        order = np.argsort(self.cells[:, 0])
        count, first, second = self.sums[order, :3].T
        mean = first / count
        spread = np.sqrt(np.maximum(second / count - mean**2, 0))
        places = np.column_stack([mean - spread, mean + spread])
        pairs = node_positions(self.cells[order], places, self.grid.widths)
        return (
            np.r_[pairs.reshape(-1, 1), np.sort(self.loose, axis=0)],
            np.r_[np.repeat(count / 2, 2), np.ones(len(self.loose))],
        )

    def standing_for(self, rows: Rows) -> Rows:
        """The weighted points as Rows. Reading them is no pass over the data."""
        points = Rows.of(*self.points(), represents=self.n)
        return replace(points, subsample=rows.subsample, columns=rows.columns)


def node_positions(cells: Array, places: Array, widths: Array) -> Array:
    return (cells + np.where(np.abs(cells) < FAR_CELL, (places + 1) / 2, 0.0)) * widths


def summarise(rows: Rows, grid: Grid) -> Summary | None:
    """One pass."""
    return rows.reduce(grid.of_block, "summarise", Summary.merge)
