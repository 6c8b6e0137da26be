"""The columns in which two tables differ most."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mmd_scale.hypothesis_tests.cells import Cells
from mmd_scale.results.figure import ACROSS, BLUE, ORANGE, caption, wrapped_panels
from mmd_scale.results.intervals import SIGNIFICANCE
from mmd_scale.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mmd_scale.results.figure import Figure

_MOST_PANELS = 2 * ACROSS  # two rows of them
_MOST_BARS = 8  # the labels whose bars fit in a panel
_LONGEST_LABEL = 24  # characters, so that a label leaves room for its bars


def plot_columns(
    by_column: pd.DataFrame, binned: dict[str, tuple[Cells, Array]], names: Sequence[str], ax: Any
) -> Figure:
    """Return a figure of the columns that differ significantly, or else of the nearest to that.

    ``by_column`` is the table of a ``Verdict``, and ``names`` are those of the two samples. For
    each column, ``binned`` has its bins and each sample's share of rows in them, of shape
    (2, bins). The last share is that of the missing values.
    """
    moved = int((by_column["p_value"] <= SIGNIFICANCE).sum())
    wanted = min(moved or ACROSS, len(by_column))
    figure, all_axes = wrapped_panels(ax, wanted, _MOST_PANELS, size=(4.0, 3.2), margin=(1.2, 0.6))
    for (name, row), axes in zip(by_column.iterrows(), all_axes, strict=False):
        cells, shares = binned[str(name)]
        draw = _draw_bars if cells.kind == "labels" else _draw_curves
        draw(axes, cells, shares, names)
        title = f"{name}: p = {row['p_value']:.3g}, effect {row['effect_size']:.2f}"
        axes.set_title(title, parse_math=False)
        for text in axes.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
    caption(figure, f"{moved} of the {len(by_column)} columns moved, at the level of 5%.")
    return figure


def _draw_curves(axes: Axes, cells: Cells, shares: Array, names: Sequence[str]) -> None:
    """Draw both samples' distribution functions for a column of numbers or dates."""
    edges: Any = pd.to_datetime(cells.edges, unit="s") if cells.kind == "dates" else cells.edges
    for sample_shares, name, colour in zip(shares, names, (BLUE, ORANGE), strict=True):
        label = f" {name}" + (f" ({sample_shares[-1]:.0%} gaps)" if shares[:, -1].any() else "")
        axes.plot(
            edges, sample_shares.cumsum()[: len(edges)], color=colour, marker=".", label=label
        )
    axes.set(ylabel="share of rows up to it", ylim=(-0.02, 1.02))
    axes.tick_params("x", labelrotation=30 if cells.kind == "dates" else 0)


def _draw_bars(axes: Axes, cells: Cells, shares: Array, names: Sequence[str]) -> None:
    """Draw both samples' shares of the labels in which they differ most."""
    count = len(cells.labels)
    labels = np.array([*cells.labels, "(rare labels)", "(gap)"])
    shares = np.c_[shares[:, :count], shares[:, count:-1].sum(axis=1), shares[:, -1]]
    order = np.argsort(-np.abs(shares[0] - shares[1]), kind="stable")
    order = order[shares[:, order].any(axis=0)][:_MOST_BARS]
    places = -np.arange(len(order))
    for sample_shares, name, colour, shift in zip(
        shares, names, (BLUE, ORANGE), (0.2, -0.2), strict=True
    ):
        axes.barh(places + shift, sample_shares[order], 0.4, color=colour, label=f" {name}")
    axes.set_yticks(places, [label[:_LONGEST_LABEL] for label in labels[order]], parse_math=False)
    axes.set_xlabel("share of rows")
