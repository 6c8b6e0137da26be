"""Pictures of a fit and of a posterior. Each function returns a matplotlib Figure.

Given ``ax``, which is one Axes or as many as the picture has panels, it draws there.
"""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.baselines import likelihood
from mmd_scale.data.rows import CLUSTERS, Rows
from mmd_scale.data.survey import survey
from mmd_scale.engine.inputs import Inputs
from mmd_scale.families.catalogue import resolve
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Values
from mmd_scale.regression import Regression
from mmd_scale.results import by_row, prediction
from mmd_scale.results.figure import BLUE, GREY, ORANGE, panels
from mmd_scale.results.fit import Fit
from mmd_scale.results.predictive import each_draw, one_posterior, regression_of
from mmd_scale.results.tree import named_entries
from mmd_scale.types import Array

_MOST_COLUMNS, _MOST_ENTRIES = 4, 12
_FURTHEST = 6.0  # the residual at which the picture ends


def plot_fit(fit: Fit, data: Any, covariates: Any = None, *, ax: Any = None, **options: Any) -> Any:
    """The data, with the MMD fit and any maximum-likelihood fit over it.

    For a regression: each row's residual against its fitted value, with the outliers marked.
    ``options`` are any ``weights``, ``counts``, ``offset`` or ``trials`` that the fit had.
    """
    model = fit._model
    rows = _surveyed(model, fit._named, (data, covariates), options, fit.columns)
    if isinstance(model, Regression) and (model.tail or not model.plain):
        return _residuals(model, fit._theta, rows.subsample, ax)
    own = model.space.values_at(fit._theta)
    curves = {"MMD fit": (BLUE, own, 1 - fit.params.get("contamination", 0.0))}
    if not isinstance(model, Regression) and (rule := likelihood.mle(model)):
        plain = Rows.of(rows.subsample, subsample=rows.subsample) if rows.totals else rows
        values = own | rule(plain)
        if all(np.isfinite(value).all() for value in values.values()):
            curves["maximum likelihood"] = ORANGE, values, 1.0
    figure, drawn = _histograms(rows.subsample, rows.columns, ax)
    for label, (colour, values, mass) in curves.items():
        for (axes, _), (x, heights) in zip(drawn, _law(model, values, drawn), strict=True):
            top = 1.6 * max(patch.get_data().values.max() for patch in axes.patches)
            axes.plot(x, np.minimum(mass * heights, top), color=colour, label=label, linewidth=2)
    drawn[0][0].legend(frameon=False)
    return figure


def plot_posterior(draws: Any, *, ax: Any = None) -> Any:
    """The density and trace of the first 12 parameters, for the first 4 chains.

    With one Axes for each parameter, only the densities are drawn.
    """
    from arviz_stats.base import array_stats

    entries = list(
        itertools.islice(named_entries(one_posterior(draws).isel(chain=slice(4))), _MOST_ENTRIES)
    )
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
    """The data, under 30 data sets simulated from the posterior.

    ``model`` is needed only for a ``Simulator`` or a ``ScoreModel``.
    """
    posterior, facts, rng = one_posterior(draws), draws.attrs, np.random.default_rng(0)
    law: Model
    if model is None and (
        "regression" in facts or "coef" in posterior or '"coef"' in facts["fixed"]
    ):
        state = json.loads(facts.get("regression", '{"design": {}}'))["design"]
        if covariates is None and state is not None and "formula" not in state:
            raise ValueError("the draws are of a regression: give its covariates")
        law, named = regression_of(draws, covariates)
        sample, columns = (
            _surveyed(law, named, (data, covariates), options, None).subsample,
            ("response",),
        )
    else:
        named = json.loads(facts.get("options", "{}"))
        inputs = Inputs.like(None, named, (data, covariates), options, named.keys() - set(CLUSTERS))
        rows = survey(inputs.rows("omit"))[0]
        sample, columns = rows.subsample, rows.columns  # type: ignore[assignment]
        law = resolve(model or facts["model"], json.loads(facts["fixed"]), rows.d)
    figure, drawn = _histograms(sample[:, : law.bandwidth.size], columns, ax)
    some = posterior.isel(chain=[0], draw=rng.integers(posterior.sizes["draw"], size=30))
    names = law.design.names if isinstance(law, Regression) else columns
    for i, values in enumerate(each_draw(law, some, names)):
        if isinstance(law, Regression):
            made = prediction.responses(law, values, law.split(sample), rng)[:, None]
        else:
            made = law.draw(
                {p.name: values[p.name] for p in law.space.parameters}, len(sample), rng
            )
        for column, (axes, edges) in zip(made.T, drawn, strict=False):
            heights = (1 - values.get("contamination", 0.0)) * _density(column, edges)
            label = None if i else "posterior predictive"
            axes.plot(_middles(edges), heights, color=BLUE, alpha=0.3, linewidth=0.8, label=label)
    drawn[0][0].legend(frameon=False)
    return figure


def _surveyed(model: Model, named: Any, tables: Any, options: Any, columns: Any) -> Rows:
    inputs = Inputs.like(model, named, tables, options, named.keys() - set(CLUSTERS))
    return survey(inputs.for_model(model, columns))[0]


def _residuals(model: Regression, theta: Array, sample: Array, ax: Any) -> Any:
    """Quantile residuals are standard normal under any family, if it is right."""
    x = model.units.standardise(sample)
    with np.errstate(all="ignore"):
        low, high = (ndtr(end) for end in by_row.score_intervals(model, theta, x))
        laws = model.laws(theta, x)
        if not np.isfinite(fitted := np.ravel(laws.mean() + 0 * low)).any():
            fitted = np.ravel(laws.untruncated.quantile(np.zeros(1)) + 0 * low)
    fitted = fitted + model.units.centre[0]
    # A count or a censored row is spread evenly over its own interval.
    chance = high - np.random.default_rng(0).random(len(x)) * (high - low)
    residuals = np.clip(ndtri(np.clip(chance, 0, 1)), -_FURTHEST, _FURTHEST)
    far = by_row.of_block(by_row.distances, model, theta, sample) > by_row.distance_cutoff(model)
    if model.plain:
        fitted = np.argsort(np.argsort(sample[:, 0])).astype(float)
    figure, ((axes,),) = panels(ax, (1, 1), (7, 4.4))
    axes.scatter(fitted[~far], residuals[~far], 7, BLUE, alpha=0.35, linewidth=0, label="rows")
    axes.scatter(
        fitted[far],
        residuals[far],
        16,
        ORANGE,
        marker="x",
        linewidth=0.9,
        label=f"outliers ({far.mean():.1%})",
    )
    for height in (-1.96, 0, 1.96):
        axes.axhline(height, color="black", linewidth=0.7, linestyle=":" if height else "-")
    if fitted.min() > 0 and fitted.max() > 30 * fitted.min():
        axes.set_xscale("log")
    axes.set(
        xlabel="rank of the value" if model.plain else "fitted value",
        ylabel=f"quantile residual, cut off at ±{_FURTHEST:g}",
    )
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), ncols=2)
    return figure


def _histograms(sample: Array, columns: Any, ax: Any) -> tuple[Any, list[tuple[Any, Array]]]:
    """Of the subsample's bulk, so that far outliers do not flatten the picture."""
    count = min(sample.shape[1], _MOST_COLUMNS if ax is None else np.size(ax))
    figure, (row,) = panels(ax, (1, count), (7 if count == 1 else 3.6 * count, 3.8))
    drawn = []
    for k, (axes, x) in enumerate(zip(row, sample.T, strict=False)):
        gaps = np.abs(x - np.median(x))
        reach = 16 * (np.median(gaps) or np.median(gaps[gaps > 0]) if gaps.any() else 1.0)
        near = x[gaps <= reach]
        low, high = near.min() - reach / 10, near.max() + reach / 10
        step = (high - low) / np.clip(3 * np.sqrt(len(x)), 20, 70)
        if (x == np.round(x)).all():
            low, step = np.floor(low) - 0.5, np.ceil(step)
        edges = np.arange(low, high + step, step)
        axes.stairs(_density(x, edges), edges, fill=True, color=GREY, label="data")
        beyond = (gaps > reach).mean()
        name = columns[k] if columns else f"column {k}" * (sample.shape[1] > 1)
        axes.set_xlabel(
            name + f"  ({beyond:.1%} of the rows lie further out)" * bool(beyond), parse_math=False
        )
        axes.set_ylabel("" if k else "density")
        drawn.append((axes, edges))
    return figure, drawn


def _law(model: Model, values: Values, drawn: list[tuple[Any, Array]]) -> list[tuple[Array, Array]]:
    """Each column's density: exact where the model knows it, and otherwise from many draws."""
    curves, rows = [], None
    for k, (_, edges) in enumerate(drawn):
        fine = (
            edges
            if model.stepped and not model.numerics.random
            else np.linspace(edges[0], edges[-1], 400)
        )
        if (below := model.cumulative(values, k, fine)) is not None:
            curves.append((_middles(fine), np.diff(below) / np.diff(fine)))
            continue
        rows = (
            model.draw(values, max(10**6 // model.d, 10**4), np.random.default_rng(0))
            if rows is None
            else rows
        )
        curves.append((_middles(edges), _density(rows[:, k], edges)))
    return curves


def _middles(edges: Array) -> Array:
    return (edges[1:] + edges[:-1]) / 2


def _density(x: Array, edges: Array) -> Array:
    return np.histogram(x, edges)[0] / len(x) / np.diff(edges)
