"""A sweep's figures, and its page."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mmd_scale.errors import one_of
from mmd_scale.pages import rendered
from mmd_scale.results.figure import Figure
from mmd_scale.sweeps.tables import Tables

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Each estimator's colour in every figure. "moments" and "huber" are never in the same sweep.
_COLOURS = {
    "mle": "#d55e00",
    "moments": "#e69f00",
    "bayes": "#8c510a",
    "median": "#777777",
    "huber": "#e69f00",
    "yatracos": "#cc79a7",
    "rho": "#7b3294",
    "mmd": "#0072b2",
    "mmd_serial": "#004166",
    "mmd_bayes": "#009e73",
    "mmd_vi": "#56b4e9",
    "mmd_bootstrap": "#000000",
}
_MARKERS, _LINE_STYLES = "osD^v", ("-", "--")  # which tell curves apart without their colours
_AXIS_LABELS = {"epsilon": "share of outliers, ε", "n": "rows, n"}
# An error band's lower end is at least this share of the RMSE, since a logarithmic axis has no 0.
_LOWEST_BAND = 0.25
_MOST_PANELS = 4  # side by side in a figure; of more values, evenly spaced ones are shown


class Report(Tables):
    """The tables and figures of a stored sweep, finished or not.

    Examples
    --------
    >>> errors = Report("tests/stores/1/sweep.zarr").errors()
    >>> bool(errors.rmse["loc", "mmd", 0.1, 50] < errors.rmse["loc", "mle", 0.1, 50])
    True
    """

    def plot_error(self, against: str = "epsilon") -> Figure:
        """Return a figure of the RMSE against "epsilon" or "n", ± two Monte Carlo errors."""
        table = self.errors()
        value = table["rmse"]
        band = 2 * table["rmse_error"].fillna(0)
        ends = {"lower": np.maximum(value - band, _LOWEST_BAND * value), "upper": value + band}
        return self._plot(table.assign(**ends), "rmse", against)

    def plot_coverage(self, against: str = "epsilon") -> Figure:
        """Return a figure of the coverage of 95% intervals, with 95% Wilson bands."""
        return self._plot(self.coverage(), "coverage", against)

    def _plot(self, table: pd.DataFrame, value: str, against: str) -> Figure:
        """Return a figure of a table's column ``value``, with a curve for each estimator.

        It has a row of panels for each parameter, and a column for some values of the other axis.
        """
        one_of("against", against, ("epsilon", "n"))
        other = "n" if against == "epsilon" else "epsilon"
        levels = self._done[other].values
        shown = np.linspace(0, len(levels) - 1, _MOST_PANELS).round().astype(int)
        levels = levels[np.unique(shown)]
        # In inches: a margin for the legend or the labels, and so much for each panel.
        width, height = 2 + 3.2 * max(len(levels), 1.5), 0.4 + 3 * len(self.parameters)
        figure = Figure((width, height))
        panels = figure.subplots(len(self.parameters), len(levels), sharey="row", squeeze=False)
        table = table.reset_index().dropna(subset=value)
        lines: dict[str, Any] = {}
        for (i, j), axes in np.ndenumerate(panels):
            rows = table[(table["parameter"] == self.parameters[i]) & (table[other] == levels[j])]
            lines |= _draw_curves(axes, rows, against, value)
            if value == "coverage":
                axes.axhline(0.95, color="black", linewidth=0.6)
                axes.set_ylim(min(0.8, table["lower"].min() - 0.02) if len(table) else 0, 1.02)
            elif (rows[value] > 0).any():
                axes.set_yscale("log", nonpositive="mask")
            axes.set(xlabel=_AXIS_LABELS[against])
            axes.set_title(
                f"n = {levels[j]:,}" if other == "n" else f"ε = {levels[j]:g}", fontsize=10
            )
            axes.set_xscale("log" if against == "n" and len(rows) else "linear")
            if j == 0:
                axes.set_ylabel(f"{'RMSE' if value == 'rmse' else value} of {self.parameters[i]}")
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.2)
        if lines:
            figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
        return figure

    def html(self) -> str:
        """Return the report as one HTML page that needs no other file."""
        diagnostics = self.diagnostics()
        facts = {"diagnostics": diagnostics, "totals": diagnostics.sum()}
        return rendered(
            "sweep", self.tree.attrs, report=self, truth=json.dumps(self._truth), **facts
        )


def _draw_curves(axes: Axes, rows: pd.DataFrame, x: str, y: str) -> dict[Any, Any]:
    """Draw each estimator's curve of one column against another, and return the lines by name."""
    lines = {}
    for k, (name, curve) in enumerate(rows.groupby("estimator", sort=False)):
        colour = _COLOURS.get(str(name), f"C{k}")
        (lines[name],) = axes.plot(
            curve[x],
            curve[y],
            color=colour,
            marker=_MARKERS[k % len(_MARKERS)],
            markersize=3.5,
            linestyle=_LINE_STYLES[k % len(_LINE_STYLES)],
        )
        band = curve["lower"], curve["upper"]
        axes.fill_between(curve[x], *band, color=colour, alpha=0.15, linewidth=0)
    return lines
