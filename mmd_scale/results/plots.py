"""Pictures of a fit and of a posterior. Each function returns a matplotlib Figure.

Given ``ax``, which is one Axes or as many as the picture has panels, it draws there.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import numpy as np

from mmd_scale.baselines import likelihood
from mmd_scale.data.rows import CLUSTERS, Block, Rows
from mmd_scale.data.survey import survey
from mmd_scale.families.catalogue import resolve
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Values
from mmd_scale.problems.inputs import Inputs
from mmd_scale.regression import Regression
from mmd_scale.results import prediction, program_tree
from mmd_scale.results.figure import BLUE, GREY, ORANGE, caption, column_label, panels
from mmd_scale.results.fit import Fit
from mmd_scale.results.predictive import each_draw, one_posterior, regression_of
from mmd_scale.results.residual_plots import plot_residuals
from mmd_scale.results.shown_rows import shown_rows
from mmd_scale.results.tree import named_entries
from mmd_scale.types import Array

#: The most columns of the data, entries of a posterior and chains that a picture draws.
_MOST_COLUMNS, _MOST_ENTRIES, _MOST_CHAINS = 4, 12, 4


def plot_fit(fit: Fit, data: Any, covariates: Any = None, *, ax: Any = None, **options: Any) -> Any:
    """Return a figure of the data, with the MMD fit and any maximum-likelihood fit over it.

    For a regression: the rows' normal scores against their fitted values and against a normal
    law's quantiles, and their spread, with the outliers marked. One ``ax`` gets the first panel.
    ``options`` are any ``weights``, ``counts``, ``offset`` or ``trials`` that the fit had.
    """
    model = fit._model
    if isinstance(model, Regression) and (model.tail or not model.plain):
        return plot_residuals(model, fit._theta, shown_rows(fit, data, covariates, options), ax)
    rows = _surveyed(model, fit._named, (data, covariates), options, fit.columns)
    entry_values = model.space.values_at(fit._theta)
    outlier_share = fit.contamination if fit._entries.contamination.estimated else 0.0
    curves = {"MMD fit": (BLUE, entry_values, 1 - outlier_share)}
    mle_of = None if isinstance(model, Regression) else likelihood.mle(model)
    if mle_of:
        mle_rows = Rows.of(rows.subsample, subsample=rows.subsample) if rows.totals else rows
        values = entry_values | mle_of(mle_rows)
        if all(np.isfinite(value).all() for value in values.values()):
            curves["maximum likelihood"] = ORANGE, values, 1.0
    figure, drawn = _histograms(rows.subsample, rows.columns, ax)
    _label_rows_beyond(rows, drawn)
    for label, (colour, values, mass) in curves.items():
        for (axes, _), (x, heights) in zip(
            drawn, _density_curves(model, values, drawn), strict=True
        ):
            top = 1.6 * max(patch.get_data().values.max() for patch in axes.patches)
            axes.plot(x, np.minimum(mass * heights, top), color=colour, label=label, linewidth=2)
    drawn[0][0].legend(frameon=False)
    return figure


def plot_posterior(draws: Any, *, ax: Any = None) -> Any:
    """Return a figure of the density and trace of the first 12 parameters, for 4 chains at most.

    With one Axes for each parameter, only the densities are drawn.
    """
    from arviz_stats.base import array_stats

    posterior = one_posterior(draws)
    all_entries = list(named_entries(posterior.isel(chain=slice(_MOST_CHAINS))))
    # A smooth's coefficients mean nothing one by one, and so come last.
    entries = sorted(all_entries, key=lambda entry: "coef[s(" in entry[0])[:_MOST_ENTRIES]
    shape = len(entries), 1 if ax is not None and np.size(ax) == len(entries) else 2
    figure, grid = panels(ax, shape, (10, 0.3 + 1.8 * len(entries)), width_ratios=(2, 3))
    for (name, chains), (density, *traces) in zip(entries, grid, strict=True):
        for chain in chains[np.isfinite(chains).all(axis=1)]:
            if (chain % 1 == 0).all() or not np.ptp(chain):
                values, counts = np.unique(chain, return_counts=True)
                density.plot(values, counts / len(chain), marker="o", linewidth=1)
            else:
                density.plot(*array_stats.kde(chain)[:2], linewidth=1)
            for trace in traces:
                trace.plot(chain, linewidth=0.4, alpha=0.7)
        density.axvspan(*np.nanquantile(chains, [0.025, 0.975]), color=GREY, alpha=0.3, linewidth=0)
        density.set_xlabel(name, parse_math=False)
        density.set(yticks=[], ylim=(0, None))
        for axes in (density, *traces):
            axes.ticklabel_format(useOffset=False)
        density.locator_params("x", nbins=5)
        density.spines["left"].set_visible(False)
    grid[0, 0].set_title("density by chain, and the 95% interval", fontsize=10)
    if shape[1] > 1:
        grid[0, 1].set_title("trace", fontsize=10)
        grid[-1, 1].set_xlabel("draw")
    n_entries = len(all_entries)
    n_chains = posterior.sizes["chain"]
    caption(
        figure,
        (
            f"Drawn: {len(entries)} of the {n_entries} parameters."
            if n_entries > len(entries)
            else ""
        ),
        (f"Drawn: {_MOST_CHAINS} of the {n_chains} chains." if n_chains > _MOST_CHAINS else ""),
    )
    return figure


def plot_predictive(
    draws: Any,
    data: Any,
    model: Any = None,
    covariates: Any = None,
    *,
    ax: Any = None,
    **options: Any,
) -> Any:
    """Return a figure of the data, under 30 data sets simulated from the posterior.

    ``model`` is needed only where it is code of your own.
    """
    posterior = one_posterior(draws)
    facts = draws.attrs
    rng = np.random.default_rng(0)
    if program_tree.is_of_a_whole_run(draws):
        return _predictive_of_a_program(draws, data, model, covariates, ax)
    law: Model
    if "regression" in facts or (
        model is None and ("coef" in posterior or '"coef"' in facts["fixed"])
    ):
        saved_design = json.loads(facts.get("regression", '{"design": {}}'))["design"]
        if covariates is None and saved_design is not None and "formula" not in saved_design:
            raise ValueError("the draws are of a regression: give its covariates")
        law, named = regression_of(draws, covariates, model)
        rows = _surveyed(law, named, (data, covariates), options, None)
        sample = rows.subsample
        columns = ("response",)
    else:
        named = json.loads(facts.get("options", "{}"))
        inputs = Inputs.like(None, named, (data, covariates), options, named.keys() - set(CLUSTERS))
        rows = survey(inputs.rows("omit"))[0]
        sample, columns = rows.subsample, rows.columns  # type: ignore[assignment]
        law = resolve(model or facts["model"], json.loads(facts["fixed"]), rows.d)
    figure, drawn = _histograms(sample[:, : law.bandwidth.size], columns, ax)
    _label_rows_beyond(rows, drawn)
    chosen_draws = posterior.isel(chain=[0], draw=rng.integers(posterior.sizes["draw"], size=30))
    names = law.design.names if isinstance(law, Regression) else columns
    for i, values in enumerate(each_draw(law, chosen_draws, names)):
        if isinstance(law, Regression):
            responses = prediction.responses(law, values, law.split(sample), rng)[:, None]
        else:
            responses = law.draw(
                {p.name: values[p.name] for p in law.space.parameters}, len(sample), rng
            )
        for column, (axes, edges) in zip(responses.T, drawn, strict=False):
            outlier_share = values.get("contamination", facts.get("contamination", 0.0))
            heights = (1 - outlier_share) * _density(column, edges)
            label = None if i else "posterior predictive"
            axes.plot(_middles(edges), heights, color=BLUE, alpha=0.3, linewidth=0.8, label=label)
    drawn[0][0].legend(frameon=False)
    return figure


def _predictive_of_a_program(draws: Any, data: Any, model: Any, covariates: Any, ax: Any) -> Any:
    """Return the figure of what a program's site observes, which may be a function of the data."""
    chosen_draws = one_posterior(draws).isel(chain=[0])
    chosen_draws = chosen_draws.isel(
        draw=np.random.default_rng(0).integers(chosen_draws.sizes["draw"], size=30)
    )
    (new,) = program_tree.new_responses(chosen_draws, model, covariates, 0, data)
    observed = program_tree.observed(model, data, covariates)
    figure, ((axes, edges),) = _histograms(observed[:, None], [model.response], ax)
    for k, responses in enumerate(new):
        heights = (1 - draws.attrs["contamination"]) * _density(responses, edges)
        label = None if k else "posterior predictive"
        axes.plot(_middles(edges), heights, color=BLUE, alpha=0.3, linewidth=0.8, label=label)
    axes.legend(frameon=False)
    return figure


def _surveyed(model: Model, named: Any, tables: Any, options: Any, columns: Any) -> Rows:
    """Return the user's tables as surveyed rows, read as the fit read its own."""
    inputs = Inputs.like(model, named, tables, options, named.keys() - set(CLUSTERS))
    return survey(inputs.for_model(model, columns))[0]


def _label_rows_beyond(rows: Rows, drawn: list[tuple[Any, Array]]) -> None:
    """Say under each histogram how many of all the rows lie beyond it, and how far."""
    ends = np.array([edges[[0, -1]] for _, edges in drawn]).T
    counts, lows, highs = rows.reduce(functools.partial(_beyond, ends), "extremes", _joined)
    for (axes, edges), count, low, high in zip(drawn, counts, lows, highs, strict=True):
        reached = [f"{end:.6g}" for end in (low, high) if not edges[0] <= end <= edges[-1]]
        words = (
            f"\n{count:,.0f} rows ({count / rows.count:.1%}) lie further out, to "
            f"{' and '.join(reached)}"
        )
        axes.set_xlabel((axes.get_xlabel() + (words if count else "")).strip(), parse_math=False)


def _beyond(ends: Array, block: Block) -> Array:
    """Return each column's count of rows outside ``ends``, minimum and maximum, as (3, columns)."""
    x = block.x[:, : ends.shape[1]]
    outside = block.counts @ ((x < ends[0]) | (x > ends[1]))
    return np.array([outside, x.min(axis=0, initial=np.inf), x.max(axis=0, initial=-np.inf)])


def _joined(parts: list[Array]) -> Array:
    """Return the results of ``_beyond`` for several blocks, combined into one."""
    counts, lows, highs = np.moveaxis(np.array(parts), 1, 0)
    return np.array([counts.sum(axis=0), lows.min(axis=0), highs.max(axis=0)])


def _histograms(sample: Array, columns: Any, ax: Any) -> tuple[Any, list[tuple[Any, Array]]]:
    """Return a figure with a histogram of each column, and each panel's Axes and bin edges.

    Only the sample's bulk is drawn, so that far outliers do not flatten the picture.
    """
    count = min(sample.shape[1], _MOST_COLUMNS if ax is None else np.size(ax))
    figure, (row,) = panels(ax, (1, count), (7 if count == 1 else 3.6 * count, 3.8))
    drawn = []
    for k, (axes, x) in enumerate(zip(row, sample.T, strict=False)):
        deviations = np.abs(x - np.median(x))
        spread = 1.0
        if deviations.any():
            spread = np.median(deviations) or np.median(deviations[deviations > 0])
        reach = 16 * spread  # about 11 standard deviations of a normal law
        near = x[deviations <= reach]
        low, high = near.min() - reach / 10, near.max() + reach / 10
        step = (high - low) / np.clip(3 * np.sqrt(len(x)), 20, 70)
        if (x == np.round(x)).all():
            low = np.floor(low) - 0.5
            step = np.ceil(step)
        edges = np.arange(low, high + step, step)
        axes.stairs(_density(x, edges), edges, fill=True, color=GREY, label="data")
        axes.set_xlabel(column_label(columns, k, sample.shape[1]), parse_math=False)
        axes.set_ylabel("" if k else "density")
        drawn.append((axes, edges))
    caption(
        figure,
        (f"Drawn: {count} of the {sample.shape[1]} columns." if count < sample.shape[1] else ""),
    )
    return figure, drawn


def _density_curves(
    model: Model, values: Values, drawn: list[tuple[Any, Array]]
) -> list[tuple[Array, Array]]:
    """Return the points and heights of each drawn column's density under the model.

    It is exact where the model has a distribution function, and otherwise from many draws.
    """
    curves, simulated = [], None
    for k, (_, edges) in enumerate(drawn):
        grid = (
            edges
            if model.stepped and not model.numerics.random
            else np.linspace(edges[0], edges[-1], 400)
        )
        cumulative = model.cumulative(values, k, grid)
        if cumulative is not None:
            curves.append((_middles(grid), np.diff(cumulative) / np.diff(grid)))
            continue
        if simulated is None:
            simulated = model.draw(values, max(10**6 // model.d, 10**4), np.random.default_rng(0))
        curves.append((_middles(edges), _density(simulated[:, k], edges)))
    return curves


def _middles(edges: Array) -> Array:
    return (edges[1:] + edges[:-1]) / 2


def _density(x: Array, edges: Array) -> Array:
    """Return a histogram's heights, as a density of all of x and not only of the part in view."""
    return np.histogram(x, edges)[0] / len(x) / np.diff(edges)
