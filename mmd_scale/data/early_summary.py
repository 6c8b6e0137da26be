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

_ROWS = 512  # which give a block's spread to within a fifth
_MOST_POINTS = 2**15  # of a layer, as the narrow blocks of a sorted file pile up


class Layer(NamedTuple):
    """The summary of some parts, by their numbers. None if it would be too large."""

    summary: Summary | None
    parts: list[int]


class Layers(NamedTuple):
    """Of so many ``parts``, by their cells' width."""

    parts: int
    by_width: dict[float, Layer]


def own_bandwidths(x: Array) -> Array:
    """About the default bandwidth of some rows, for each column. Tiny for a constant one."""
    found = []
    for column in x[:: max(len(x) // _ROWS, 1)].T:
        rule = math.sqrt(2) * bandwidths.sigma(column) if len(column) else 0.0
        if rule:  # a spike's bandwidth is widened later
            rule = max(rule, np.quantile(bandwidths.bulk_distances(column, rule), 0.9) / 8)
        found.append(rule or 2.0**-20 * min(np.abs(column).max(initial=0) or 1.0, 1.0))
    return np.array(found)


@dataclass(frozen=True)
class EarlySummary:
    """``margin`` is how many times smaller than a block's own the bandwidth may turn out."""

    kernel: Kernel
    tolerance: float
    margin: float = 2.0

    def summarise(self, block: Block) -> Layers:
        grid = Grid.within(self.tolerance, self.kernel, own_bandwidths(block.x) / self.margin)
        summary = grid.summarise(block)
        return Layers(1, {float(grid.widths[0]) if summary else math.inf: Layer(summary, [0])})

    def merge(self, group: Sequence[Layers]) -> Layers:
        waiting: dict[float, list[Layer]] = {}
        before, merged = 0, {}
        for layers in group:
            for width, (summary, parts) in layers.by_width.items():
                waiting.setdefault(width, []).append(Layer(summary, [before + k for k in parts]))
            before += layers.parts
        while waiting:
            same = waiting.pop(width := min(waiting))
            summaries, parts = [each.summary for each in same], [k for e in same for k in e.parts]
            summary = Grid(np.array([width])).merge(summaries) if width < math.inf else None
            if width < math.inf and (summary is None or summary.sums.size > _MOST_POINTS):
                wider = 4 * width if summary else math.inf
                waiting.setdefault(wider, []).append(Layer(summary, parts))
            else:
                merged[width] = Layer(summary, parts)
        return Layers(before, merged)


def settled(layers: Layers, rows: Rows, grid: Grid) -> Summary | None:
    """The summary on a grid, which is what one made on it from the start would be."""
    coarse = [width for width in layers.by_width if width > grid.widths[0]]
    if coarse and len(rows.parts) != layers.parts:  # the rows have since been gathered
        return summarise(rows, grid)
    found = [layer.summary for width, layer in layers.by_width.items() if width not in coarse]
    if again := sorted(k for width in coarse for k in layers.by_width[width].parts):
        some = replace(rows, parts=[rows.parts[k] for k in again], lengths=None)
        found.append(summarise(some, grid))
    return grid.merge(found)
