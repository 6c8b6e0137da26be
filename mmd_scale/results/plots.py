"""The picture of a fit beside its data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.baselines import likelihood
from mmd_scale.data.rows import Rows
from mmd_scale.data.survey import survey
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Values
from mmd_scale.regression import Regression
from mmd_scale.results import by_row, histograms
from mmd_scale.results.figure import BLUE, ORANGE
from mmd_scale.results.fit import Fit
from mmd_scale.results.residual_plots import plot_residuals
from mmd_scale.results.shown_rows import shown_rows
from mmd_scale.types import Array

if TYPE_CHECKING:
    from mmd_scale.results.figure import Figure

# A curve is cut off at this many times the height of the tallest bar, or a spike would flatten
# them.
_TALLEST_CURVE = 1.6
_CURVE_POINTS = 400  # about one for every two pixels of a panel
# A density that has no formula comes from this many simulated numbers. A bin that holds 1% of a
# million rows is then within about 1% of its height.
_SIMULATED_NUMBERS = 10**6
_LEAST_SIMULATED_ROWS = 10**4  # however many columns there are, so that the curve keeps its shape


def plot_fit(
    fit: Fit, data: Any, covariates: Any = None, *, ax: Any = None, **options: Any
) -> Figure:
    """Return a figure of the data, with the MMD fit and any maximum-likelihood fit over it.

    For a regression: the rows' normal scores against their fitted values and against a normal
    law's quantiles, and their spread, with the outliers marked. One ``ax`` gets the first panel.
    ``options`` are any ``weights``, ``counts``, ``offset`` or ``trials`` that the fit had.
    """
    model = fit._model
    if isinstance(model, Regression) and (model.row_options or not model.plain):
        shown = shown_rows(fit, model, data, covariates, options)
        return plot_residuals(model, fit._theta, shown, ax)
    inputs = by_row.inputs_as_fitted(model, fit._named, (data, covariates), options)
    rows = survey(inputs.rows_for_model(model, fit.columns))[0]
    fitted_values = model.space.values_at(fit._theta)
    outlier_share = fit.contamination if fit._entries.contamination.estimated else 0.0
    # By label: the colour, the parameters' values, and the share of the rows that the law is for.
    curves = {"MMD fit": (BLUE, fitted_values, 1 - outlier_share)}
    mle_values = None if isinstance(model, Regression) else _mle(model, rows, fitted_values)
    if mle_values:
        curves["maximum likelihood"] = ORANGE, mle_values, 1.0
    figure, drawn = histograms.of_columns(rows.subsample, rows.columns, ax)
    histograms.label_rows_beyond(rows, drawn)
    for label, (colour, values, mass) in curves.items():
        densities = _density_curves(model, values, drawn)
        for (axes, _), (x, heights) in zip(drawn, densities, strict=True):
            top = _TALLEST_CURVE * max(patch.get_data().values.max() for patch in axes.patches)
            axes.plot(x, np.minimum(mass * heights, top), color=colour, label=label, linewidth=2)
    drawn[0].axes.legend(frameon=False)
    return figure


def _mle(model: Model, rows: Rows, fitted_values: Values) -> Values | None:
    """Return the maximum-likelihood values, or None if the model has none that are finite."""
    mle_of = likelihood.mle(model)
    if not mle_of:
        return None
    if rows.totals:
        rows = Rows.of(rows.subsample, subsample=rows.subsample)
    values = fitted_values | mle_of(rows)
    return values if all(np.isfinite(value).all() for value in values.values()) else None


def _density_curves(
    model: Model, values: Values, drawn: list[histograms.Histogram]
) -> list[tuple[Array, Array]]:
    """Return the points and heights of each drawn column's density under the model.

    It is exact where the model has a distribution function, and otherwise from many draws.
    """
    curves, simulated = [], None
    is_discrete = model.stepped and not model.numerics.random
    for k, (_, edges) in enumerate(drawn):
        grid = edges if is_discrete else np.linspace(edges[0], edges[-1], _CURVE_POINTS)
        cumulative = model.cumulative(values, k, grid)
        if cumulative is not None:
            curves.append((histograms.middles(grid), np.diff(cumulative) / np.diff(grid)))
            continue
        if simulated is None:
            count = max(_SIMULATED_NUMBERS // model.d, _LEAST_SIMULATED_ROWS)
            simulated = model.draw(values, count, np.random.default_rng(0))
        curves.append((histograms.middles(edges), histograms.density(simulated[:, k], edges)))
    return curves
