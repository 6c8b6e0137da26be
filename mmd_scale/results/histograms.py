"""Histograms of the bulk of each column, over which a fit or its predictions are drawn."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.results.figure import (
    GREY,
    MOST_COLUMNS,
    caption,
    column_label,
    panels,
    remark_on_omitted,
)
from mmd_scale.types import Array

# The bulk is what lies within this many median absolute deviations of the median. That is about 11
# standard deviations of a normal law.
_REACH = 16
_BINS_PER_ROOT = 3  # a rule of thumb: n rows get 3 sqrt(n) bins
_LEAST_BINS, _MOST_BINS = 20, 70  # enough to show a shape, and few enough to tell the bars apart


class Histogram(NamedTuple):
    """The Axes in which one column is drawn, and the edges of its bins."""

    axes: Any
    edges: Array


def of_columns(sample: Array, columns: Any, ax: Any) -> tuple[Any, list[Histogram]]:
    """Return a figure with a histogram of each column, and each panel's Axes and bin edges.

    Only the sample's bulk is drawn, so that far outliers do not flatten the picture.
    """
    count = min(sample.shape[1], MOST_COLUMNS if ax is None else np.size(ax))
    figure, (row,) = panels(ax, (1, count), (7 if count == 1 else 3.6 * count, 3.8))
    drawn = []
    for k, (axes, x) in enumerate(zip(row, sample.T, strict=False)):
        edges = _edges(x)
        axes.stairs(density(x, edges), edges, fill=True, color=GREY, label="data")
        axes.set_xlabel(column_label(columns, k, sample.shape[1]), parse_math=False)
        axes.set_ylabel("" if k else "density")
        drawn.append(Histogram(axes, edges))
    caption(figure, remark_on_omitted(count, sample.shape[1], "columns"))
    return figure, drawn


def _edges(x: Array) -> Array:
    """Return the edges of bins that cover a column's bulk. Whole numbers lie inside their bins."""
    deviations = np.abs(x - np.median(x))
    spread = 1.0
    if deviations.any():
        spread = np.median(deviations) or np.median(deviations[deviations > 0])
    reach = _REACH * spread
    near = x[deviations <= reach]
    margin = reach / 10
    low, high = near.min() - margin, near.max() + margin
    step = (high - low) / np.clip(_BINS_PER_ROOT * np.sqrt(len(x)), _LEAST_BINS, _MOST_BINS)
    if (x == np.round(x)).all():
        low = np.floor(low) - 0.5
        step = np.ceil(step)
    return np.arange(low, high + step, step)


def label_rows_beyond(rows: Rows, drawn: list[Histogram]) -> None:
    """Say under each histogram how many of all the rows lie beyond it, and how far."""
    ends = np.array([edges[[0, -1]] for _, edges in drawn]).T
    counts, lows, highs = rows.reduce(functools.partial(_beyond, ends), "extremes", _combine_beyond)
    for (axes, edges), count, low, high in zip(drawn, counts, lows, highs, strict=True):
        reached = [f"{end:.6g}" for end in (low, high) if not edges[0] <= end <= edges[-1]]
        noun, verb = ("row", "lies") if count == 1 else ("rows", "lie")
        words = (
            f"\n{count:,.0f} {noun} ({count / rows.count:.1%}) {verb} further out, to "
            f"{' and '.join(reached)}"
        )
        axes.set_xlabel((axes.get_xlabel() + (words if count else "")).strip(), parse_math=False)


def _beyond(ends: Array, block: Block) -> Array:
    """Return each column's count of rows outside ``ends``, minimum and maximum, as (3, columns)."""
    x = block.x[:, : ends.shape[1]]
    outside = block.counts @ ((x < ends[0]) | (x > ends[1]))
    return np.array([outside, x.min(axis=0, initial=np.inf), x.max(axis=0, initial=-np.inf)])


def _combine_beyond(parts: list[Array]) -> Array:
    """Return the results of ``_beyond`` for several blocks, combined into one."""
    counts, lows, highs = np.moveaxis(np.array(parts), 1, 0)
    return np.array([counts.sum(axis=0), lows.min(axis=0), highs.max(axis=0)])


def middles(edges: Array) -> Array:
    """Return the middle of each bin."""
    return (edges[1:] + edges[:-1]) / 2


def density(x: Array, edges: Array) -> Array:
    """Return a histogram's heights, as a density of all of x and not only of the part in view."""
    return np.histogram(x, edges)[0] / len(x) / np.diff(edges)
