"""The picture of a regression's normal scores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from mmd_scale.arrays import TINY
from mmd_scale.regression.model import Regression
from mmd_scale.results.figure import BLUE, MANY_POINTS, ORANGE, caption, panels
from mmd_scale.results.shown_rows import Shown
from mmd_scale.types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mmd_scale.results.figure import Figure

_FURTHEST = 6.0  # the score at which the picture ends, beyond which lie 2 in 10^9 normal rows
# The least rows in a bin in which the scores' spread is averaged. The root mean square of 40 normal
# scores has an error of 1 / sqrt(80), which is 11%.
_ROWS_TO_A_BIN = 40
_MOST_BINS = 12  # enough to show a trend in the spread
_RATIO_FOR_LOGS = 30  # fitted values that span this ratio would crowd one end of a linear axis
# A value this many interquartile ranges from the middle does not set the view, even if its row is
# no outlier. The limit is a round one, and large so that a long tail stays in view.
_FAR_RANGES = 200
_MARGIN = 0.3  # the view extends beyond the ordinary values by this share of their range


def scatter(
    axes: Any, x: Array, y: Array, outlying: Array, colour: Any = BLUE, label: str = ""
) -> None:
    """Draw rows as dots, and the outliers, which the mask ``outlying`` marks, as crosses."""
    style = {"rasterized": len(x) > MANY_POINTS}
    axes.scatter(x[~outlying], y[~outlying], 7, colour, alpha=0.3, linewidth=0, **style)
    axes.scatter(
        x[outlying],
        y[outlying],
        16,
        ORANGE,
        marker="x",
        linewidth=0.8,
        label=label or None,
        **style,
    )


def plot_residuals(model: Regression, theta: Array, shown: Shown, ax: Any) -> Figure:
    """Return a figure of the normal scores: by fitted value, as a Q-Q plot, and their spread."""
    x, x_label = _fitted_values(model, theta, shown.x), "fitted value"
    if model.plain:
        x, x_label = shown.places.astype(float), "row"
    x, edge_remark = within_view(x, shown.outlying)
    scores = np.clip(shown.scores, -_FURTHEST, _FURTHEST)
    one_panel = np.size(ax) == 1 and ax is not None
    figure, (axes_row,) = panels(ax, (1, 1 if one_panel else 3), (12.5, 4.2))
    scatter(axes_row[0], x, scores, shown.outlying, label=f"outliers ({shown.share_apart:.1%})")
    for height in (-1.96, 0, 1.96):
        axes_row[0].axhline(height, color="black", linewidth=0.7, linestyle=":" if height else "-")
    axes_row[0].set(xlabel=x_label, ylabel=f"normal score, cut off at ±{_FURTHEST:g}")
    axes_row[0].legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
    if not one_panel:
        _draw_quantiles(axes_row[1], scores, shown)
        _draw_spread(axes_row[2], x, scores, shown)
        axes_row[2].set_xlabel(x_label)
    if x.min() > 0 and x.max() > _RATIO_FOR_LOGS * x.min():
        for axes in axes_row[::2]:  # the panels with fitted values on their x axis
            axes.set_xscale("log")
    caption(figure, shown.caption, edge_remark)
    return figure


def _fitted_values(model: Regression, theta: Array, x: Array) -> Array:
    """Return the rows' means in the user's units, or their medians if no mean is finite."""
    with np.errstate(all="ignore"):
        laws = model.laws(theta, x)
        zeros = np.zeros(len(x))
        fitted = np.ravel(laws.mean() + zeros)
        if not np.isfinite(fitted).any():
            fitted = np.ravel(laws.untruncated.quantile(np.zeros(1)) + zeros)
    return fitted * model.response_unit + model.units.centre[0]


def within_view(values: Array, outlying: Array) -> tuple[Array, str]:
    """Return values clipped to near the ordinary rows' range, and a remark if any were moved."""
    ordinary = values[~outlying & np.isfinite(values)]
    q1, q3 = np.quantile(ordinary if len(ordinary) else [0, 1], [0.25, 0.75])
    reach = _FAR_RANGES * (q3 - q1) or np.inf
    ordinary = ordinary[np.abs(ordinary - (q1 + q3) / 2) <= reach]
    low, high = (ordinary.min(), ordinary.max()) if len(ordinary) else (q1, q3)
    margin = _MARGIN * (high - low)
    least = max(low - margin, low / 2) if low > 0 else low - margin  # positive values stay so
    clipped = np.clip(np.nan_to_num(values, nan=high), least, high + margin)
    if (clipped == values).all():
        return clipped, ""
    return clipped, "Points that lie further out are drawn at the edge."


def _draw_quantiles(axes: Axes, scores: Array, shown: Shown) -> None:
    """Draw the scores against a standard normal law's quantiles.

    The outliers take no rank, so that the others lie on the line if the model suits them.
    """
    order = np.argsort(scores)
    weights = np.where(shown.outlying, 0, shown.weight)
    chances = (np.cumsum(weights[order]) - weights[order] / 2) / max(weights.sum(), TINY)
    # Outliers at either end would have a chance of 0 or 1. This puts them just past the other rows.
    least = 0.25 / max((~shown.outlying).sum(), 1)
    expected = ndtri(np.clip(chances, least, 1 - least))
    scatter(axes, expected, scores[order], shown.outlying[order])
    axes.axline((0, 0), slope=1, color="black", linewidth=0.7)
    axes.set(xlabel="quantile of a standard normal law", ylabel="normal score")


def _draw_spread(axes: Axes, fitted: Array, scores: Array, shown: Shown) -> None:
    """Draw the scores' sizes against the fitted values, with their root mean square by bin."""
    scatter(axes, fitted, np.abs(scores), shown.outlying)
    order = np.flatnonzero(~shown.outlying)[np.argsort(fitted[~shown.outlying])]
    bins = np.array_split(order, int(np.clip(len(order) // _ROWS_TO_A_BIN, 1, _MOST_BINS)))
    bins = [rows for rows in bins if len(rows)]
    middles = [np.median(fitted[rows]) for rows in bins]
    spreads = [np.average(scores[rows] ** 2, weights=shown.weight[rows]) ** 0.5 for rows in bins]
    axes.plot(middles, spreads, "o-", color="black", markersize=4, label="root mean square")
    axes.axhline(1, color="black", linewidth=0.7, linestyle=":")
    axes.set(ylabel="size of the normal score", ylim=(0, None))
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
