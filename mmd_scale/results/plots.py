"""Pictures of a fit and of a posterior. Each function returns a matplotlib Figure."""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np

from mmd_scale.baselines import likelihood
from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import survey
from mmd_scale.models.catalogue import resolve
from mmd_scale.regression import Regression
from mmd_scale.regression.design import Design
from mmd_scale.results.figure import Figure
from mmd_scale.results.fit import Fit
from mmd_scale.results.tree import named_entries
from mmd_scale.types import Array

_BLUE, _ORANGE, _GREY = "#0072b2", "#d55e00", "#c8ccd0"
_MOST_COLUMNS, _MOST_ENTRIES = 4, 12


def plot_fit(fit: Fit, data: Any, covariates: Any = None) -> Figure:
    """The data, with the MMD fit and any maximum-likelihood fit over it.

    For a regression: the response against its prediction, coloured by outlier score.
    """
    if covariates is not None:
        return _regression(fit, data, covariates)
    rows, model, rng = _surveyed(data), fit._model, np.random.default_rng(0)
    if rows.d != model.d:
        raise ValueError(f"data has {rows.d} columns, and the fit had {model.d}")
    curves = {"MMD fit": (_BLUE, model.space.values_at(fit._theta))}
    masses = {"MMD fit": 1 - fit.params.get("contamination", 0.0)}
    if rule := likelihood.mle(model):
        values = curves["MMD fit"][1] | rule(rows)
        if all(np.isfinite(value).all() for value in values.values()):
            curves["maximum likelihood"] = _ORANGE, values
    figure, panels = _histograms(rows)
    for label, (colour, values) in curves.items():
        drawn = model.draw(values, max(10**6 // rows.d, 10**4), rng)
        for k, (axes, edges) in enumerate(panels):
            _curve(
                axes,
                drawn[:, k],
                edges,
                masses.get(label, 1.0),
                color=colour,
                label=label,
                linewidth=2,
            )
    panels[0][0].legend(frameon=False)
    return figure


def plot_posterior(draws: Any) -> Figure:
    """The density and trace of the first 12 parameters, for the first 4 chains."""
    from arviz_stats.base import array_stats

    posterior = draws["posterior"].to_dataset()
    if extra := {"epsilon", "time"} & set(posterior.dims):
        raise ValueError(f"draws holds many posteriors: select one along {extra.pop()} first")
    entries = list(itertools.islice(named_entries(posterior.isel(chain=slice(4))), _MOST_ENTRIES))
    figure = Figure((10, 0.3 + 1.8 * len(entries)))
    panels = figure.subplots(len(entries), 2, squeeze=False, width_ratios=(2, 3))
    for (name, chains), (density, trace) in zip(entries, panels, strict=True):
        for chain in chains[np.isfinite(chains).all(axis=1)]:
            if (chain % 1 == 0).all() or not np.ptp(chain):
                values, counts = np.unique(chain, return_counts=True)
                density.plot(values, counts / len(chain), marker="o", linewidth=1)
            else:
                density.plot(*array_stats.kde(chain)[:2], linewidth=1)
            trace.plot(chain, linewidth=0.4, alpha=0.7)
        density.axvspan(
            *np.nanquantile(chains, [0.025, 0.975]), color=_GREY, alpha=0.3, linewidth=0
        )
        density.set_xlabel(name, parse_math=False)
        density.set(yticks=[], ylim=(0, None))
        for axes in (density, trace):
            axes.ticklabel_format(useOffset=False)
        density.locator_params("x", nbins=5)
        density.spines[["top", "right", "left"]].set_visible(False)
        trace.spines[["top", "right"]].set_visible(False)
    panels[0, 0].set_title("density by chain, and the 95% interval", fontsize=10)
    panels[0, 1].set_title("trace", fontsize=10)
    panels[-1, 1].set_xlabel("draw")
    return figure


def plot_predictive(draws: Any, data: Any, model: Any = None, covariates: Any = None) -> Figure:
    """The data, under 30 data sets simulated from the posterior.

    ``model`` is needed only for a ``Simulator`` or a ``ScoreModel``.
    """
    posterior, facts, rng = draws["posterior"].to_dataset(), draws.attrs, np.random.default_rng(0)
    if ("coef" in posterior or '"coef"' in facts["fixed"]) and covariates is None and model is None:
        raise ValueError("the draws are of a regression: give its covariates")
    if covariates is None:
        rows = _surveyed(data)
        law = resolve(model or facts["model"], json.loads(facts["fixed"]), rows.d)
    else:
        rows, x = _response(data, covariates, design := Design.of(covariates, data))
        law = Regression(facts["model"], json.loads(facts["fixed"]), design, x.shape[1])
    figure, panels = _histograms(rows)
    values = law.space.values_at(np.zeros(law.space.size))
    for i in range(30):
        pick = {dim: rng.integers(posterior.sizes[dim]) for dim in ("chain", "draw")}
        values |= {p.name: posterior[p.name].isel(pick).values for p, _ in law.space.free}
        mass = 1 - float(posterior["contamination"][pick]) if "contamination" in posterior else 1.0
        if isinstance(law, Regression):
            drawn = law.responses(values, x, rng)[:, None]
        else:
            drawn = law.draw(values, len(rows.subsample), rng)
        for k, (axes, edges) in enumerate(panels):
            label = None if i else "posterior predictive"
            _curve(
                axes, drawn[:, k], edges, mass, color=_BLUE, alpha=0.3, linewidth=0.8, label=label
            )
    panels[0][0].legend(frameon=False)
    return figure


def _regression(fit: Fit, data: Any, covariates: Any) -> Figure:
    rows, x = _response(data, covariates, getattr(fit._model, "design", Design({})))
    y, predicted = rows.subsample[:, 0], fit.predict(x)
    figure = Figure((7, 4.6))
    axes = figure.subplots()
    dots = axes.scatter(predicted, y, 8, fit.outlier_scores(y, x), cmap="coolwarm", vmin=0, vmax=1)
    axes.axline((np.median(predicted),) * 2, slope=1, color="black", linewidth=0.8)
    axes.set(xlabel="MMD prediction", ylabel="response")
    axes.spines[["top", "right"]].set_visible(False)
    figure.colorbar(dots, label="outlier score")
    return figure


def _response(data: Any, covariates: Any, design: Design) -> tuple[Rows, Array]:
    """A subsample's responses, and its covariates."""
    sample = survey(design.rows(data, covariates, "omit"))[0].subsample
    return Rows.of(sample[:, :1], subsample=sample[:, :1], columns=("response",)), sample[:, 1:]


def _surveyed(data: Any) -> Rows:
    return survey(as_rows(data, "data", "omit"))[0]


def _histograms(rows: Rows) -> tuple[Figure, list[tuple[Any, Array]]]:
    """Of the subsample's bulk, so that far outliers do not flatten the picture."""
    count = min(rows.d, _MOST_COLUMNS)
    figure = Figure((7 if count == 1 else 3.6 * count, 3.8))
    panels = []
    for k, axes in enumerate(figure.subplots(1, count, squeeze=False)[0]):
        x = rows.subsample[:, k]
        centre = np.median(x)
        gaps = np.abs(x - centre)
        reach = 16 * (np.median(gaps) or np.median(gaps[gaps > 0]) if gaps.any() else 1.0)
        near = x[gaps <= reach]
        low, high = near.min() - reach / 10, near.max() + reach / 10
        step = (high - low) / np.clip(3 * np.sqrt(len(x)), 20, 70)
        if (x == np.round(x)).all():
            low, step = np.floor(low) - 0.5, np.ceil(step)
        edges = np.arange(low, high + step, step)
        axes.stairs(_density(x, edges), edges, fill=True, color=_GREY, label="data")
        beyond = (gaps > reach).mean()
        name = rows.columns[k] if rows.columns else f"column {k}" * (rows.d > 1)
        axes.set_xlabel(
            name + f"  ({beyond:.1%} of the rows lie further out)" * bool(beyond), parse_math=False
        )
        axes.set_ylabel("" if k else "density")
        axes.spines[["top", "right"]].set_visible(False)
        panels.append((axes, edges))
    return figure, panels


def _density(x: Array, edges: Array) -> Array:
    return np.histogram(x, edges)[0] / len(x) / np.diff(edges)


def _curve(axes: Any, x: Array, edges: Array, mass: float, **style: Any) -> None:
    if len(x) > 10**5 and len(np.unique(x[:1000])) > 900:  # enough of a continuous law
        edges = np.linspace(edges[0], edges[-1], 120)
    axes.plot((edges[1:] + edges[:-1]) / 2, mass * _density(x, edges), **style)
