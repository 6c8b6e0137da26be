"""The picture of where two laws differ: their witness, the difference of their kernel means."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.bandwidth import bulk_distances
from mmd_scale.objectives.witness import Witness
from mmd_scale.results import histograms
from mmd_scale.results.figure import (
    BLUE,
    MOST_COLUMNS,
    ORANGE,
    caption,
    column_label,
    escape_dollars,
    panels,
    remark_on_omitted,
)
from mmd_scale.types import Array

if TYPE_CHECKING:
    from mmd_scale.results.figure import Figure

_BINS = 40  # of a histogram: few enough to tell two outlines apart
_POINTS = 400  # of the witness's curve, or rows of each sample at which it is drawn
# The view ends at this many times the distance from the median within which 90% of the bulk lies.
# That is about 5 standard deviations of a normal law.
_REACH = 3


def plot_witness(
    witness: Witness, names: Sequence[str], columns: Sequence[str] | None, title: str, ax: Any
) -> Figure:
    """Return a figure with both samples' histograms above and the witness below, by column.

    With one column the witness is a curve. With several it is drawn at rows of both samples.
    """
    d = len(witness.bandwidth)
    one_panel = ax is not None and np.size(ax) == 1
    shape = (1, 1) if one_panel else (2, min(d, MOST_COLUMNS))
    figure, grid = panels(ax, shape, (7 if d == 1 else 3.6 * shape[1], 5.2), sharex="col")
    rows = np.vstack([sample[:_POINTS] for sample in witness.samples])
    at_rows = witness(rows) if d > 1 else np.empty(0)
    labels = [escape_dollars(name) for name in names]
    for k, (*above, below) in enumerate(grid.T):
        samples = [sample[:, k] for sample in witness.samples]
        limits = np.array([_bulk_limits(sample, witness.bandwidth[k]) for sample in samples])
        low, high = limits.min(), limits.max()
        edges = np.linspace(low, high, _BINS + 1)
        if (rows[:, k] % 1 == 0).all():
            edges = np.arange(np.floor(low) - 0.5, high + 1, np.ceil((high - low) / _BINS))
        for axes in above:  # there is none where the witness is drawn alone
            for sample, name, colour in zip(samples, labels, (BLUE, ORANGE), strict=True):
                heights = histograms.density(sample, edges)
                axes.stairs(heights, edges, color=colour, linewidth=1.5, label=name)
            axes.set_ylabel("" if k else "density")
        if d == 1:
            points = np.linspace(low, high, _POINTS)
            _draw_witness(below, points, witness(points[:, None]), labels, as_a_curve=True)
        else:
            _draw_witness(below, rows[:, k], at_rows, labels, as_a_curve=False)
        below.axhline(0, color="black", linewidth=0.7)
        below.set(xlim=(low, high), ylabel="" if k else "witness")
        below.set_xlabel(column_label(columns, k, d), parse_math=False)
    for axes in grid[:, 0]:
        axes.legend(frameon=False)
    grid[0, 0].set_title(title, fontsize=10, loc="left")
    caption(figure, remark_on_omitted(shape[1], d, "columns"))
    return figure


def _draw_witness(axes: Any, x: Array, values: Array, names: list[str], as_a_curve: bool) -> None:
    """Draw the witness's values at x, in the colour of the sample that has more mass there."""
    for sign, name, colour in zip((1, -1), names, (BLUE, ORANGE), strict=True):
        style = {"color": colour, "alpha": 0.5, "linewidth": 0, "label": f"more {name}"}
        if as_a_curve:
            axes.fill_between(x, sign * np.maximum(sign * values, 0), **style)
        else:
            axes.scatter(x[sign * values > 0], values[sign * values > 0], 8, **style)


def _bulk_limits(x: Array, bandwidth: float) -> tuple[float, float]:
    """Return axis limits around the bulk of x, so that far outliers do not flatten the picture."""
    sorted_distances, bulk_count = bulk_distances(x, bandwidth)
    distances = sorted_distances[:bulk_count]
    reach = min(distances[-1], _REACH * np.quantile(distances, 0.9))
    near = x[np.abs(x - np.median(x)) <= reach]
    return near.min() - bandwidth, near.max() + bandwidth
