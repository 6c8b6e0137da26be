"""A sweep's figures, and its page."""

from __future__ import annotations

import base64
import io
import json
from typing import Any

import jinja2
import numpy as np
import pandas as pd

from mmd_scale.errors import one_of
from mmd_scale.results.figure import Figure
from mmd_scale.sweeps.tables import Tables

_COLOURS = {
    "mle": "#d55e00",
    "moments": "#e69f00",
    "bayes": "#8c510a",
    "median": "#777777",
    "yatracos": "#cc79a7",
    "rho": "#7b3294",
    "mmd": "#0072b2",
    "mmd_bayes": "#009e73",
    "mmd_vi": "#56b4e9",
    "mmd_bootstrap": "#000000",
}
_MOST_PANELS, _MOST_ROWS = 4, 500


class Report(Tables):
    """The tables and figures of a stored sweep, finished or not.

    Examples
    --------
    >>> errors = Report("tests/stores/1/sweep.zarr").errors()
    >>> bool(errors.rmse["loc", "mmd", 0.1, 50] < errors.rmse["loc", "mle", 0.1, 50])
    True
    """

    def plot_error(self, against: str = "epsilon") -> Figure:
        """Root-mean-square error against "epsilon" or "n", with bands of two Monte Carlo errors."""
        return self._plot(self.errors(), "rmse", "rmse_error", against)

    def plot_coverage(self, against: str = "epsilon") -> Figure:
        """The coverage of 95% intervals, likewise."""
        return self._plot(self.coverage(), "coverage", "error", against)

    def _plot(self, table: pd.DataFrame, value: str, error: str, against: str) -> Figure:
        one_of("against", against, ("epsilon", "n"))
        other = "n" if against == "epsilon" else "epsilon"
        levels = self._done[other].values
        levels = levels[
            np.unique(np.linspace(0, len(levels) - 1, _MOST_PANELS).round().astype(int))
        ]
        size = 2 + 3.2 * max(len(levels), 1.5), 0.4 + 3 * len(self.parameters)
        figure = Figure(size)
        panels = figure.subplots(len(self.parameters), len(levels), sharey="row", squeeze=False)
        table, lines = table.reset_index().dropna(subset=value), {}
        for (i, j), axes in np.ndenumerate(panels):
            rows = table[(table["parameter"] == self.parameters[i]) & (table[other] == levels[j])]
            for k, (name, own) in enumerate(rows.groupby("estimator", sort=False)):
                x, y, band = own[against], own[value], 2 * own[error].fillna(0)
                colour = _COLOURS.get(name, f"C{k}")
                style = {
                    "marker": "osD^v"[k % 5],
                    "markersize": 3.5,
                    "linestyle": ("-", "--")[k % 2],
                }
                (lines[name],) = axes.plot(x, y, color=colour, **style)
                low = np.maximum(y - band, y / 4)
                axes.fill_between(x, low, y + band, color=colour, alpha=0.15, linewidth=0)
            if value == "coverage":
                axes.axhline(0.95, color="black", linewidth=0.6)
                axes.set_ylim(min(0.8, table[value].min() - 0.04) if len(table) else 0, 1.02)
            elif (rows[value] > 0).any():
                axes.set_yscale("log", nonpositive="mask")
            axes.set(xlabel="ε" if against == "epsilon" else "n")
            axes.set_title(
                f"n = {levels[j]:,}" if other == "n" else f"ε = {levels[j]:g}", fontsize=10
            )
            axes.set_xscale("log" if against == "n" and len(rows) else "linear")
            if not j:
                axes.set_ylabel(f"{'RMSE' if value == 'rmse' else value} of {self.parameters[i]}")
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.2)
        if lines:
            figure.legend(lines.values(), lines, loc="outside right upper", frameon=False)
        return figure

    def html(self) -> str:
        """One page that needs no other file."""
        pages = jinja2.Environment(
            loader=jinja2.PackageLoader("mmd_scale.sweeps", "."), autoescape=True, trim_blocks=True
        )
        pages.filters |= {"cell": _cell, "picture": _picture}
        diagnostics = self.diagnostics()
        return pages.get_template("report.html.jinja").render(
            report=self,
            diagnostics=diagnostics,
            totals=diagnostics.sum(),
            truth=json.dumps(self._truth),
            configuration=json.dumps(self.configuration, indent=2, ensure_ascii=False),
            most_rows=_MOST_ROWS,
        )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return (
            "–"
            if np.isnan(value)
            else f"{value:,.0f}"
            if 1e3 <= abs(value) < 1e9
            else f"{value:.4g}"
        )
    return f"{value:,}" if isinstance(value, int) else str(value)


def _picture(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
