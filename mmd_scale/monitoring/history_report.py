"""A history of refits, as a picture and a page."""

from __future__ import annotations

import itertools
import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib import dates

from mmd_scale.monitoring.history import FILES
from mmd_scale.pages import rendered
from mmd_scale.results.figure import BLUE, ORANGE, panels

if TYPE_CHECKING:
    from mmd_scale.results.figure import Figure

_LEVEL = 0.05  # the customary level, under which a p-value is highlighted
# Round limits that keep the page readable.
_MOST_PANELS = 12  # entries of the parameters, each with a panel over time
_MOST_COLUMNS = 40  # of the data, each a row of the heat map of drift
_MOST_TESTS = 120  # the latest, each a column of that map
_LONGEST_LABEL = 40  # characters of a column's name on that map
_MOST_LISTED = 200  # rows of the table of drift
_TIME_TICKS = 6  # labelled times under the map
_P_VALUE_AXIS = (6e-4, 1.5)  # a little beyond the least p-value, 0.001, and the greatest
_PALE_EFFECT = 0.2  # the map's colours span at least this effect size, so that small ones look pale
_HEADROOM = 1.3  # they span this multiple of the largest, so that a black cross shows on its cell
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"
_DRIFT_COLUMNS = ("drift_pvalue", "drift_rows", "drift_in", "drift_statistic")


class HistoryReport:
    """The table, figure and page of the finished entries in a history of refits.

    ``posterior`` is empty for a history without one. ``tested`` says whether any entry has a test
    of drift.
    """

    def __init__(self, tree: Any) -> None:
        self.attrs = tree.attrs
        done = np.flatnonzero(tree["status"]["done"].values)
        self.posterior = (
            tree["posterior"].to_dataset().isel(time=done) if "posterior" in tree else {}
        )
        self.stats = tree["sample_stats"].to_dataset().isel(time=done)
        self.tested = "drift_pvalue" in self.stats and bool(
            self.stats["drift_pvalue"].notnull().any()
        )

    def parameters(self) -> dict[str, np.ndarray]:
        """Return the posterior mean and the 95% interval's ends, shape (3, time), by label.

        Each scalar entry of a parameter has a label, and only the first ``_MOST_PANELS`` are given.
        """
        by_label = {}
        for name, draws in self.posterior.items():
            entry_dims = draws.dims[3:]  # those after time, chain and draw
            for labels in itertools.product(*(draws[dim].values for dim in entry_dims)):
                entry = draws.sel(dict(zip(entry_dims, labels, strict=True)))
                by_time = entry.values.reshape(len(entry), -1)
                ends = np.quantile(by_time, [0.025, 0.975], axis=1)
                label = f"{name}[{', '.join(map(str, labels))}]" if labels else str(name)
                by_label[label] = np.vstack([by_time.mean(axis=1), ends])
                if len(by_label) == _MOST_PANELS:
                    return by_label
        return by_label

    def entries(self) -> pd.DataFrame:
        """Return a table with a row for each refit: n, posterior means, drift, files and notes."""
        if not self.stats.sizes["time"]:
            return pd.DataFrame()
        means = {label: values[0] for label, values in self.parameters().items()}
        # A parameter such as nbinom's n must not replace the number of rows.
        means = {"n_parameter" if label == "n" else label: mean for label, mean in means.items()}
        names = [name for name in (*_DRIFT_COLUMNS, *FILES, "notes") if name in self.stats]
        columns = {"n": self.stats["n"], **means, **{name: self.stats[name] for name in names}}
        times = self.stats.indexes["time"].strftime(_TIME_FORMAT).rename("time")
        table = pd.DataFrame({name: np.asarray(x) for name, x in columns.items()}, times)
        return table.dropna(axis=1, how="all")

    def by_column(self) -> pd.DataFrame:
        """Return a row for each test and column: its p-value, its effect size and if it drifted."""
        no_tests = self.stats["time"][:0]
        texts = self.stats.get("drift_by_column", no_tests)
        rows = [
            {"time": time, **row}
            for time, text in zip(texts["time"].values, texts.values, strict=True)
            for row in json.loads(text or "[]")
        ]
        return pd.DataFrame(rows, columns=["time", "column", "p_value", "effect_size", "drift"])

    def drifted(self) -> pd.DataFrame:
        """Return the rows of ``by_column`` that are drift, newest first."""
        drifted = (
            self.by_column()
            .query("drift == True")
            .sort_values("time", ascending=False, kind="stable")
        )
        times = pd.DatetimeIndex(drifted.pop("time")).strftime(_TIME_FORMAT)
        return drifted.set_index(times).drop(columns="drift").head(_MOST_LISTED)

    def plot_columns(self) -> Figure:
        """Return a heat map of the effect sizes by column and test, in which drift has a cross."""
        table = self.by_column().astype({"drift": float})
        effects, drift = (
            table.pivot(index="column", columns="time", values=name).iloc[:, -_MOST_TESTS:]
            for name in ("effect_size", "drift")
        )
        # The columns that drifted most often come first, and among them the largest effects.
        order = np.lexsort((-effects.max(axis=1), -drift.sum(axis=1)))[:_MOST_COLUMNS]
        effects, drift = effects.iloc[order], drift.iloc[order]
        figure, ((axes,),) = panels(None, (1, 1), (9, 1.6 + 0.26 * len(order)))
        darkest = _HEADROOM * max(float(effects.max(axis=None)), _PALE_EFFECT)
        image = axes.imshow(effects, cmap="Oranges", vmin=0, vmax=darkest, aspect="auto")
        cross_y, cross_x = np.nonzero(drift.to_numpy() == 1)
        axes.scatter(cross_x, cross_y, s=24, c="black", marker="x")
        labels = [name[:_LONGEST_LABEL] for name in effects.index]
        axes.set_yticks(range(len(order)), labels, parse_math=False)
        ticks = np.unique(np.linspace(0, effects.shape[1] - 1, _TIME_TICKS).round().astype(int))
        axes.set_xticks(
            ticks, pd.DatetimeIndex(effects.columns[ticks]).strftime("%Y-%m-%d\n%H:%M:%S")
        )
        axes.grid(False)
        figure.colorbar(image, label="effect size")
        return figure

    def plot(self) -> Any:
        """Return a figure of each parameter over time, and of the p-values of drift if any."""
        by_label = self.parameters()
        time = self.stats["time"].values
        count = len(by_label) + 1 if self.tested else len(by_label)
        figure, grid = panels(None, (count, 1), (9, 0.6 + 1.7 * count), sharex=True)
        for (label, (mean, *ends)), (axes,) in zip(by_label.items(), grid, strict=False):
            axes.plot(time, mean, color=BLUE, marker="o", markersize=3)
            axes.fill_between(time, *ends, color=BLUE, alpha=0.2, linewidth=0)
            axes.vlines(time, *ends, color=BLUE, alpha=0.3)
            axes.set_ylabel(label, parse_math=False)
        bottom = grid[-1, 0]
        if self.tested:
            p_values = self.stats["drift_pvalue"].values
            bottom.scatter(time, p_values, 18, np.where(p_values < _LEVEL, ORANGE, BLUE))
            bottom.axhline(_LEVEL, color="black", linewidth=0.7, linestyle=":")
            bottom.set(yscale="log", ylim=_P_VALUE_AXIS, ylabel="drift: p-value")
        bottom.xaxis.set_major_formatter(
            dates.ConciseDateFormatter(bottom.xaxis.get_major_locator())
        )
        return figure

    def html(self) -> str:
        """Return the report as one HTML page."""
        return rendered("history", self.attrs, report=self)
