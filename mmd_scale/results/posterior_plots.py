"""Pictures of a posterior: its parameters, and the data that it predicts.

Given ``ax``, which is one Axes or as many as the picture has panels, a function draws there.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import survey
from mmd_scale.families.catalogue import resolve
from mmd_scale.models.parameters import Values
from mmd_scale.results import by_row, histograms, program_tree
from mmd_scale.results.figure import BLUE, GREY, caption, panels, remark_on_omitted
from mmd_scale.results.predictive import (
    draw_responses,
    each_draw,
    one_posterior,
    recorded_facts,
    restored_regression,
)
from mmd_scale.results.tree import named_entries
from mmd_scale.types import Array

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes

    from mmd_scale.results.figure import Figure

_MOST_ENTRIES = 12  # that are drawn, since more would make the figure too tall
_MOST_CHAINS = 4  # that are drawn, since more would crowd a panel
_DATA_SETS = 30  # that are simulated: enough to show their spread, and few enough to tell apart


def plot_posterior(draws: Any, *, ax: Any = None) -> Figure:
    """Return a figure of the density and trace of the first 12 parameters, for 4 chains at most.

    With one Axes for each parameter, only the densities are drawn.
    """
    posterior = one_posterior(draws)
    all_entries = list(named_entries(posterior.isel(chain=slice(_MOST_CHAINS))))
    # A smooth's coefficients mean nothing one by one, and so come last.
    entries = sorted(all_entries, key=lambda entry: "coef[s(" in entry[0])[:_MOST_ENTRIES]
    with_traces = ax is None or np.size(ax) != len(entries)
    shape = len(entries), 2 if with_traces else 1
    figure, grid = panels(ax, shape, (10, 0.3 + 1.8 * len(entries)), width_ratios=(2, 3))
    for (name, chains), row in zip(entries, grid, strict=True):  # a row is (density, trace)
        _draw_densities(row[0], name, chains)
        if with_traces:
            _draw_traces(row[1], chains)
    grid[0, 0].set_title("density by chain, and the 95% interval", fontsize=10)
    if with_traces:
        grid[0, 1].set_title("trace", fontsize=10)
        grid[-1, 1].set_xlabel("draw")
    caption(
        figure,
        remark_on_omitted(len(entries), len(all_entries), "parameters"),
        remark_on_omitted(_MOST_CHAINS, posterior.sizes["chain"], "chains"),
    )
    return figure


def _draw_densities(axes: Axes, name: str, chains: Array) -> None:
    """Draw one entry's density in each chain, and shade the 95% interval of them all."""
    from arviz_stats.base import array_stats

    for chain in chains[np.isfinite(chains).all(axis=1)]:
        is_discrete = (chain % 1 == 0).all() or not np.ptp(chain)
        if is_discrete:
            values, counts = np.unique(chain, return_counts=True)
            axes.plot(values, counts / len(chain), marker="o", linewidth=1)
        else:
            values, density = array_stats.kde(chain)[:2]
            axes.plot(values, density, linewidth=1)
    axes.axvspan(*np.nanquantile(chains, [0.025, 0.975]), color=GREY, alpha=0.3, linewidth=0)
    axes.set_xlabel(name, parse_math=False)
    axes.set(yticks=[], ylim=(0, None))
    axes.ticklabel_format(useOffset=False)
    axes.locator_params("x", nbins=5)
    axes.spines["left"].set_visible(False)


def _draw_traces(axes: Axes, chains: Array) -> None:
    """Draw one entry's draws in their order, for each chain."""
    for chain in chains[np.isfinite(chains).all(axis=1)]:
        axes.plot(chain, linewidth=0.4, alpha=0.7)
    axes.ticklabel_format(useOffset=False)


def plot_predictive(
    draws: Any,
    data: Any,
    model: Any = None,
    covariates: Any = None,
    *,
    ax: Any = None,
    **options: Any,
) -> Figure:
    """Return a figure of the data, under 30 data sets simulated from the posterior.

    ``model`` is needed only where it is code of your own. ``covariates`` and ``options`` are those
    of ``plot_fit``. The data sets come from draws of the first chain.
    """
    posterior = one_posterior(draws)
    rng = np.random.default_rng(0)
    chosen = posterior.isel(chain=[0], draw=rng.integers(posterior.sizes["draw"], size=_DATA_SETS))
    outlier_share = draws.attrs.get("contamination", 0.0)
    if program_tree.is_of_a_whole_run(draws):  # whose site may observe a function of the data
        (new,) = program_tree.new_responses(chosen, model, covariates, seed=0, data=data)
        observed = program_tree.observed(model, data, covariates)
        figure, drawn = histograms.of_columns(observed[:, None], [model.response], ax)
        _draw_data_sets(drawn, [(responses[:, None], outlier_share) for responses in new])
        return figure
    if _are_of_a_regression(draws, model):
        rows, simulated = _simulate_regression(
            draws, chosen, model, (data, covariates), options, rng
        )
        figure, drawn = histograms.of_columns(rows.subsample[:, :1], ("response",), ax)
    else:
        rows, simulated = _simulate_law(draws, chosen, model, (data, covariates), options, rng)
        figure, drawn = histograms.of_columns(rows.subsample, rows.columns, ax)
    histograms.label_rows_beyond(rows, drawn)
    data_sets = [(x, values.get("contamination", outlier_share)) for x, values in simulated]
    _draw_data_sets(drawn, data_sets)
    return figure


def _are_of_a_regression(draws: xr.DataTree, model: Any) -> bool:
    """Return whether draws are of a regression. In a store of format 1, only "coef" shows that."""
    if "regression" in recorded_facts(draws):
        return True
    return model is None and ("coef" in draws["posterior"] or '"coef"' in draws.attrs["fixed"])


def _simulate_regression(
    draws: xr.DataTree,
    chosen: xr.Dataset,
    model: Any,
    tables: tuple[Any, Any],
    options: dict[str, Any],
    rng: np.random.Generator,
) -> tuple[Rows, list[tuple[Array, Values]]]:
    """Return the surveyed rows, and for each ``chosen`` draw some new responses and its values.

    ``tables`` is the pair of the user's data and covariates.
    """
    _, covariates = tables
    saved = recorded_facts(draws).get("regression")
    saved_design = json.loads(saved)["design"] if saved else {}
    if covariates is None and saved_design is not None and "formula" not in saved_design:
        raise ValueError("the draws are of a regression: give its covariates")
    regression, option_columns = restored_regression(draws, covariates, model)
    inputs = by_row.inputs_as_fitted(regression, option_columns, tables, options)
    rows, _ = survey(inputs.rows_for_model(regression, None))
    split = regression.split(rows.subsample)
    # For classes, "contamination" is the share of wrong labels, which the drawn responses include.
    no_outliers = {"contamination": np.zeros(())} if regression.categorical else {}
    return rows, [
        (draw_responses(regression, values, split, rng)[:, None], {**values, **no_outliers})
        for values in each_draw(regression, chosen, regression.design.names)
    ]


def _simulate_law(
    draws: xr.DataTree,
    chosen: xr.Dataset,
    model: Any,
    tables: tuple[Any, Any],
    options: dict[str, Any],
    rng: np.random.Generator,
) -> tuple[Rows, list[tuple[Array, Values]]]:
    """Return the surveyed rows, and for each ``chosen`` draw some new rows and its values."""
    option_columns = json.loads(draws.attrs.get("options", "{}"))
    inputs = by_row.inputs_as_fitted(None, option_columns, tables, options)
    rows, _ = survey(inputs.rows("omit"))
    law = resolve(model or draws.attrs["model"], json.loads(draws.attrs["fixed"]), rows.d)
    simulated = []
    for values in each_draw(law, chosen, rows.columns):
        parameters = {p.name: values[p.name] for p in law.space.parameters}
        simulated.append((law.draw(parameters, len(rows.subsample), rng), values))
    return rows, simulated


def _draw_data_sets(drawn: list[histograms.Histogram], data_sets: list[tuple[Array, Any]]) -> None:
    """Draw each data set's density over the histograms.

    A data set is a pair of rows and a share of outliers. Its density is scaled by 1 - that share.
    """
    for k, (x, outlier_share) in enumerate(data_sets):
        label = None if k else "posterior predictive"
        for column, (axes, edges) in zip(x.T, drawn, strict=False):
            heights = (1 - outlier_share) * histograms.density(column, edges)
            middles = histograms.middles(edges)
            axes.plot(middles, heights, color=BLUE, alpha=0.3, linewidth=0.8, label=label)
    drawn[0].axes.legend(frameon=False)
