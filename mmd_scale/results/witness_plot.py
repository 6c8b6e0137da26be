"""The picture of where two laws differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmd_scale.data.bandwidth import bulk_distances
from mmd_scale.objectives.witness import Witness
from mmd_scale.results.figure import BLUE, ORANGE, caption, column_label, panels
from mmd_scale.types import Array

_MOST_COLUMNS = 4  # of the data, which are drawn side by side


def plot_witness(
    witness: Witness, names: Sequence[str], columns: Sequence[str] | None, title: str, ax: Any
) -> Any:
    """Return a figure with both samples' histograms above and the witness below, by column.

    With one column the witness is a curve. With several it is drawn at rows of both samples.
    """
    d = len(witness.bandwidth)
    one_panel = ax is not None and np.size(ax) == 1
    shape = (1, 1) if one_panel else (2, min(d, _MOST_COLUMNS))
    figure, grid = panels(ax, shape, (7 if d == 1 else 3.6 * shape[1], 5.2), sharex="col")
    rows = np.vstack([sample[:400] for sample in witness.samples])
    at_rows = witness(rows) if d > 1 else np.empty(0)
    for k, (*above, below) in enumerate(grid.T):
        ends = np.array(
            [_bulk_limits(sample[:, k], witness.bandwidth[k]) for sample in witness.samples]
        )
        low = ends.min()
        high = ends.max()
        for axes in above:
            edges = np.linspace(low, high, 41)
            if (rows[:, k] % 1 == 0).all():
                edges = np.arange(np.floor(low) - 0.5, high + 1, np.ceil((high - low) / 40))
            for sample, name, colour in zip(witness.samples, names, (BLUE, ORANGE), strict=True):
                heights = np.histogram(sample[:, k], edges)[0] / len(sample) / np.diff(edges)
                axes.stairs(
                    heights, edges, color=colour, linewidth=1.5, label=_escape_dollars(name)
                )
            axes.set_ylabel("" if k else "density")
        t = np.linspace(low, high, 400) if d == 1 else rows[:, k]
        values = witness(t[:, None]) if d == 1 else at_rows
        for sign, name, colour in zip((1, -1), names, (BLUE, ORANGE), strict=True):
            style = {
                "color": colour,
                "alpha": 0.5,
                "linewidth": 0,
                "label": f"more {_escape_dollars(name)}",
            }
            if d == 1:
                below.fill_between(t, sign * np.maximum(sign * values, 0), **style)
            else:
                below.scatter(t[sign * values > 0], values[sign * values > 0], 8, **style)
        below.axhline(0, color="black", linewidth=0.7)
        below.set(xlim=(low, high), ylabel="" if k else "witness")
        below.set_xlabel(column_label(columns, k, d), parse_math=False)
    for axes in grid[:, 0]:
        axes.legend(frameon=False)
    grid[0, 0].set_title(title, fontsize=10, loc="left")
    caption(figure, (f"Drawn: {shape[1]} of the {d} columns." if shape[1] < d else ""))
    return figure


def _escape_dollars(name: str) -> str:
    return name.replace("$", r"\$")


def _bulk_limits(x: Array, bandwidth: float) -> tuple[float, float]:
    """Return axis limits around the bulk of x, so that far outliers do not flatten the picture."""
    distances, count = bulk_distances(x, bandwidth)
    distances = distances[:count]
    reach = min(distances[-1], 3 * np.quantile(distances, 0.9))
    near = x[np.abs(x - np.median(x)) <= reach]
    return near.min() - bandwidth, near.max() + bandwidth
