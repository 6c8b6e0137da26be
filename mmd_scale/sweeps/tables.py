"""A sweep's results as tables. Only cells that are done count."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from mmd_scale.families.catalogue import usual_name
from mmd_scale.store.reading import open_draws


class Errors:
    """A sweep's tables of errors and failures, which need little of the store in memory.

    ``store`` is a path, a URL or an open tree. ``parameters`` are the names of the estimates that
    have a true value.
    """

    def __init__(self, store: Any) -> None:
        self.tree = store if isinstance(store, xr.DataTree) else open_draws(store)
        attributes = self.tree.attrs
        if attributes.get("kind") != "sweep":
            raise ValueError(
                f"this report is of a sweep, and this is a {attributes.get('kind')} store"
            )
        self.configuration = json.loads(attributes["configuration"])
        self._truth = json.loads(attributes["truth"])
        self._estimates, self._status = self._load("estimates"), self._load("status")
        self._done = self._status["done"]
        self.parameters = [
            name for name in self._estimates.data_vars if np.size(self._truth.get(name, ()))
        ]

    def _load(self, group: str) -> xr.Dataset:
        return self.tree[group].to_dataset().compute()

    def _true_value(self, name: Any) -> xr.DataArray:
        own_dims = self._estimates[name].dims[4:]  # those after estimator, epsilon, n and seed
        return xr.DataArray(self._truth[name], dims=own_dims)

    def _squared_error(self, name: Any) -> xr.DataArray:
        """Return a parameter's squared distance from the truth, by estimator and cell."""
        true = self._true_value(name)
        return ((self._estimates[name] - true) ** 2).sum(true.dims, skipna=False)

    def errors(self) -> pd.DataFrame:
        """Return the mean and root-mean-square distance from the truth, with Monte Carlo errors.

        ``cells`` counts the finished cells in which the estimate exists.
        """
        tables = {}
        for name in self.parameters:
            squared = self._squared_error(name)
            mse, mse_error = _mean_and_error(squared)
            mae, mae_error = _mean_and_error(np.sqrt(squared))
            columns = {"cells": squared.count("seed"), "mae": mae, "mae_error": mae_error}
            rmse_error = mse_error / 2 / mse.where(mse > 0) ** 0.5  # by the delta method
            columns |= {"rmse": mse**0.5, "rmse_error": rmse_error}
            tables[name] = _to_dataframe(columns)
        return pd.concat(tables, names=["parameter"])

    def main_table(self) -> pd.DataFrame:
        """Return the RMSE, with a column per estimator and a row per parameter, epsilon and n."""
        return self.errors()["rmse"].unstack("estimator")[self.configuration["estimators"]]

    def failures(self) -> pd.DataFrame:
        """Return the failed cells, with their reasons."""
        reasons = self._status["error"].to_series()
        return reasons[(reasons != "") & ~self._done.to_series()].to_frame("reason")


class Tables(Errors):
    """All the tables of a sweep, including those that need its intervals and statistics."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self._intervals, self._stats = self._load("intervals"), self._load("sample_stats")

    def coverage(self) -> pd.DataFrame:
        """Return the share of 95% intervals that hold the truth, over a parameter's entries.

        ``lower`` and ``upper`` are Wilson's 95% interval for that share, with a cell as one trial.
        ``error`` is its Monte Carlo error, ``width`` is the intervals' mean length, and ``cells``
        counts the cells that have an interval.
        """
        tables = {}
        for name in self.parameters:
            true = self._true_value(name)
            low, high = (
                self._intervals[name].sel(end=end, drop=True) for end in ("lower", "upper")
            )
            covers = ((low <= true) & (true <= high)).where(low.notnull())
            share_by_cell = covers.mean(true.dims, skipna=False)
            share, error = _mean_and_error(share_by_cell)
            width = _mean((high - low).mean(true.dims, skipna=False))
            columns = {
                "cells": share_by_cell.count("seed"),
                "coverage": share,
                "error": error,
                "width": width,
            }
            table = _to_dataframe(columns).query("cells > 0")
            tables[name] = table.assign(**_wilson_interval(table["coverage"], table["cells"]))
        return pd.concat(tables, names=["parameter"])

    def bounds(self) -> pd.DataFrame:
        """Return the measured risks beside the theory's bounds, which are NaN where none holds.

        In a risk's name, P0 is the law of the rows with their outliers, D is the MMD from P0, and E
        is the mean over seeds. The truth's own D stands for the infimum over the model. The table
        is empty for a regression.
        """
        if "formula" in self.configuration:
            return pd.DataFrame()
        tables = {}
        for name, (measured, bound) in self._risks().items():
            mean, error = _mean_and_error(measured.drop_vars("estimator"))
            bound = bound.broadcast_like(mean).where(np.isfinite(mean))
            tables[name] = _to_dataframe({"measured": mean, "error": error, "bound": bound})
        if not tables:
            return pd.DataFrame()
        return pd.concat(tables, names=["risk"]).dropna(subset="measured")

    def _risks(self) -> dict[str, tuple[Any, Any]]:
        """Return each risk by name: its value in every cell, and its bound by epsilon and n.

        The bounds are Chérief-Abdellatif and Alquier's (arXiv 1909.13339 and 1912.05737).
        """
        stats, config = self._stats, self.configuration
        epsilon, n = stats["epsilon"], stats["n"]
        truth_distance = _mean(stats["truth_distance"])
        risks: dict[str, tuple[Any, Any]] = {}
        if "mmd" in config["estimators"]:
            distance = stats["distance"].sel(estimator="mmd")
            risks["any P0: E D"] = distance, truth_distance + 2 / n**0.5
            if "truth" in config:
                risks["Huber: E D"] = distance, 2 * epsilon + 2 / n**0.5
                risks |= self._risks_of_a_normal_mean()
        for name in ("mmd_bayes", "mmd_vi"):
            if name in config["estimators"]:
                distance = stats["posterior_distance"].sel(estimator=name)
                bound = 4 * truth_distance + 4 / n**0.5
                risks[f"{name}: E of the posterior's mean D"] = distance, bound
        return risks

    def _risks_of_a_normal_mean(self) -> dict[str, tuple[Any, Any]]:
        """Return the risks of a normal mean with a known scale, as ``_risks`` does.

        There are none for another model, or unless the kernel is Gaussian with one bandwidth.
        """
        stats, config = self._stats, self.configuration
        is_normal = (
            usual_name(config["model"]) in ("normal", "norm") and config["kernel"] == "gaussian"
        )
        if not is_normal or self.parameters != ["loc"] or "column" in stats["bandwidth"].dims:
            return {}
        d = self.tree.attrs["dimension"]
        variance = self._truth["scale"] ** 2
        squared_error = self._squared_error("loc").sel(estimator="mmd")
        rate = 1 / stats["n"] + stats["epsilon"] ** 2
        bandwidth = _mean(stats["bandwidth"])
        # Two such laws whose means are r apart have a squared MMD that is proportional to
        # 1 - exp(-r^2 / squared_width). The bound is the bound on that MMD, solved for r^2.
        squared_width = 4 * variance + bandwidth**2
        least_overlap = 1 - 4 * rate * (squared_width / bandwidth**2) ** (d / 2)
        bound = -squared_width * np.log(least_overlap.where(least_overlap > 0))
        return {
            "normal mean: E squared error": (squared_error, bound),
            "normal mean: order, up to a constant": (squared_error, d * variance * rate),
        }

    def diagnostics(self) -> pd.DataFrame:
        """Return the cells' states, the worst mixing and the cost, for each (epsilon, n)."""
        stats, done = self._stats, self._done
        failed = (self._status["error"] != "") & ~done
        column_dims = stats["bandwidth"].dims[3:]  # any after epsilon, n and seed
        bandwidth = stats["bandwidth"].mean(column_dims, skipna=False)
        return _to_dataframe(
            {
                "done": done.sum("seed"),
                "failed": failed.sum("seed"),
                "waiting": (~done & ~failed).sum("seed"),
                "warned": ((stats["warnings"] != "") & done).sum("seed"),
                "worst_r_hat": stats["r_hat"].reduce(np.fmax.reduce, "seed"),
                "least_ess": stats["ess_bulk"].reduce(np.fmin.reduce, "seed"),
                "alpha": _mean(stats["alpha"]),
                "bandwidth": _mean(bandwidth),
                "seconds": stats["seconds"].sum("seed"),
            }
        )

    def cost(self) -> pd.DataFrame:
        """Return each estimator's mean seconds per cell, by n.

        The time of the fit that the MMD estimators share is counted under the first of them.
        """
        seconds = self._stats["estimator_seconds"]
        count = seconds.count(["epsilon", "seed"])
        return (seconds.sum(["epsilon", "seed"]) / count.where(count > 0)).to_pandas()  # type: ignore[return-value]

    def warnings(self) -> pd.DataFrame:
        """Return the number of cells and an example for each warning, by estimator and code."""
        texts = self._stats["warnings"].to_series()[self._done.to_series()]
        lines = pd.Series([line for text in texts for line in text.splitlines()], dtype=str)
        parts = lines.str.extract(r"(?P<estimator>\w+): (?:\[(?P<code>\S+)\] )?(?P<example>.*)")
        # A store of format 1 has no codes. There the wording, less its numbers, stands for one.
        uncoded = parts["example"].str.replace(r"\d[\d.,]*\d|\d", "…", regex=True)
        labels = (parts["estimator"] + ": " + parts["code"].fillna(uncoded)).rename("warning")
        table = parts["example"].groupby(labels).agg(cells="size", example="first")
        return table.sort_values("cells", ascending=False, kind="stable")


def _mean(values: xr.DataArray) -> xr.DataArray:
    """Return the mean over the seeds that have a value, or NaN if none has."""
    count = values.count("seed")
    return values.sum("seed") / count.where(count > 0)


def _mean_and_error(values: Any) -> tuple[Any, Any]:
    """Return the mean over the seeds that have a value, and its Monte Carlo standard error."""
    count, mean = values.count("seed"), _mean(values)
    squares = ((values - mean) ** 2).sum("seed")
    return mean, (squares / (count * (count - 1)).where(count > 1)) ** 0.5


def _wilson_interval(share: pd.Series, trials: pd.Series) -> dict[str, Any]:
    """Return the lower and upper ends of Wilson's 95% interval for a share of some trials."""
    z_squared_over_n = ndtri(0.975) ** 2 / trials
    middle = share + z_squared_over_n / 2
    half = np.sqrt(z_squared_over_n * share * (1 - share) + z_squared_over_n**2 / 4)
    return {
        "lower": (middle - half) / (1 + z_squared_over_n),
        "upper": (middle + half) / (1 + z_squared_over_n),
    }


def _to_dataframe(columns: dict[str, Any]) -> pd.DataFrame:
    dataset = xr.Dataset(columns)
    return dataset.to_dataframe(
        [dim for dim in ("estimator", "epsilon", "n") if dim in dataset.dims]
    )
