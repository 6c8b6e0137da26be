"""A summary of one column in the first pass, before the bandwidth is known.

Each block takes cells that suit its own rows, and finer than they need be. Cells nest, so once
the bandwidth is known they are coarsened to it. Only blocks that prove too coarse are read again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Block, Rows
from mmd_scale.data.summary import Grid, Summary, summarise
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

_SPREAD_ROWS = 512  # this many rows give a block's spread to within a fifth
# A layer with more points is coarsened, since the narrow blocks of a sorted file would pile up.
_MOST_POINTS = 2**15  # whose sums take 256 kB
_COARSENING = 4  # the factor by which its cells then widen. Any power of two keeps them nested
# Where the rows form a narrow spike with long tails, estimation/bandwidth.py widens the bandwidth.
# The distance from the median that holds this share of the bulk is then at most this many
# bandwidths.
_TAIL_LEVEL, _TAIL_IN_BANDWIDTHS = 0.9, 8
# A constant column's bandwidth is this, about a millionth, times its size or 1 if that is less.
_OF_A_CONSTANT = 2.0**-20


class Layer(NamedTuple):
    """The indices of the ``parts`` whose cells share a width, and their summary if it fits."""

    summary: Summary | None
    parts: list[int]


class Layers(NamedTuple):
    """The layers that cover ``part_count`` consecutive parts, keyed by their cells' width.

    The width is infinite for the parts whose summary would be too large. A layer's indices count
    from the first of these parts.
    """

    part_count: int
    by_width: dict[float, Layer]


def own_bandwidths(x: Array) -> Array:
    """Return roughly the default bandwidth of each column. That of a constant column is tiny."""
    thinned = x[:: max(len(x) // _SPREAD_ROWS, 1)]
    return np.array([_rough_bandwidth(column) for column in thinned.T])


def _rough_bandwidth(column: Array) -> float:
    by_rule = math.sqrt(2) * bandwidths.sigma(column) if len(column) else 0.0
    if not by_rule:
        size = np.abs(column).max(initial=0) or 1.0
        return _OF_A_CONSTANT * min(size, 1.0)
    distances, count = bandwidths.bulk_distances(column, by_rule)
    return max(by_rule, np.quantile(distances[:count], _TAIL_LEVEL) / _TAIL_IN_BANDWIDTHS)


@dataclass(frozen=True)
class EarlySummary:
    """Summarises blocks of one column before the bandwidth is known.

    ``margin`` is how many times smaller than a block's own the bandwidth may turn out to be.
    """

    kernel: Kernel
    tolerance: float
    margin: float = 2.0

    def summarise(self, block: Block) -> Layers:
        """Return one layer for a block, on cells that suit the block's own spread."""
        grid = Grid.within(self.tolerance, self.kernel, own_bandwidths(block.x) / self.margin)
        summary = grid.summarise(block)
        return Layers(1, {float(grid.widths[0]) if summary else math.inf: Layer(summary, [0])})

    def merge(self, consecutive: Sequence[Layers]) -> Layers:
        """Return the layers of consecutive parts as one set, with one layer for each width."""
        by_width: dict[float, list[Layer]] = {}
        parts_before = 0
        for layers in consecutive:
            for width, (summary, parts) in layers.by_width.items():
                renumbered = Layer(summary, [parts_before + k for k in parts])
                by_width.setdefault(width, []).append(renumbered)
            parts_before += layers.part_count
        return Layers(parts_before, _merged_by_width(by_width))


def _merged_by_width(waiting: dict[float, list[Layer]]) -> dict[float, Layer]:
    """Return one layer for each width, and empty ``waiting``. A large one joins a wider one."""
    merged = {}
    while waiting:
        width = min(waiting)
        same_width = waiting.pop(width)
        summaries = [layer.summary for layer in same_width]
        parts = [k for layer in same_width for k in layer.parts]
        summary = Grid(np.array([width])).merge(summaries) if width < math.inf else None
        if width < math.inf and (summary is None or summary.sums.size > _MOST_POINTS):
            wider = _COARSENING * width if summary else math.inf
            waiting.setdefault(wider, []).append(Layer(summary, parts))
        else:
            merged[width] = Layer(summary, parts)
    return merged


def settled(layers: Layers, rows: Rows, grid: Grid) -> Summary | None:
    """Return the summary on the final grid, as if it had been made on that grid from the start.

    Parts whose cells are too wide are read again. The result is None if it would be too large.
    """
    coarse = [width for width in layers.by_width if width > grid.widths[0]]
    if coarse and len(rows.parts) != layers.part_count:  # the rows have since been gathered
        return summarise(rows, grid)
    summaries = [layer.summary for width, layer in layers.by_width.items() if width not in coarse]
    to_reread = sorted(k for width in coarse for k in layers.by_width[width].parts)
    if to_reread:
        coarse_rows = replace(rows, parts=[rows.parts[k] for k in to_reread], lengths=None)
        summaries.append(summarise(coarse_rows, grid))
    return grid.merge(summaries)
