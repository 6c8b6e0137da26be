"""HTML pages that need no other file."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

import jinja2
import numpy as np

from mmd_scale.results.figure import Figure

_MOST_ROWS = 500  # of one table on a page, which keeps the page small enough to send
#: The words for those columns and rows of the tables whose names do not explain themselves.
_LABELS = {
    "epsilon": "share of outliers, ε",
    "n": "rows, n",
    "mae": "mean error",
    "rmse": "root-mean-square error",
    "mae_error": "± (Monte Carlo)",
    "rmse_error": "± (Monte Carlo)",
    "error": "± (Monte Carlo)",
    "lower": "Wilson band, from",
    "upper": "to",
    "width": "mean width of the intervals",
    "worst_r_hat": "worst R-hat",
    "least_ess": "fewest effective draws",
    "alpha": "mean α",
    "drift_statistic": "drift: squared MMD",
    "drift_pvalue": "drift: p-value",
    "drift_rows": "new rows",
    "any P0: E D": "Mean distance of the mmd fit, for any data",
    "Huber: E D": "The same, for the truth with a share ε of outliers",
    "normal mean: E squared error": "Mean squared error of a normal mean",
    "normal mean: order, up to a constant": "The same, beside its rate without the constant",
    "mmd_bayes: E of the posterior's mean D": "Mean distance of the mmd_bayes posterior's draws",
    "mmd_vi: E of the posterior's mean D": "Mean distance of the mmd_vi posterior's draws",
}


def rendered(name: str, attrs: Mapping[Any, Any], **facts: Any) -> str:
    """Return the HTML of the template ``name``, for a store with the root attributes ``attrs``.

    ``name`` is "sweep" or "history", and the ``facts`` are further variables of the template.
    """
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True
    )
    pages.filters |= {"cell": _cell, "picture": _picture}
    pages.globals |= {"most_rows": _MOST_ROWS, "labels": _LABELS}
    config = json.loads(attrs["configuration"])
    text = json.dumps(config, indent=2, ensure_ascii=False)
    page = pages.get_template(f"{name}.html.jinja")
    return page.render(attrs=attrs, config=config, configuration=text, **facts)


def _cell(value: float | str) -> str:
    """Return a value as a table's cell shows it."""
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    if np.isnan(value):
        return "–"
    is_best_in_full = 1e3 <= abs(value) < 1e9  # from four digits to nine
    return f"{value:,.0f}" if is_best_in_full else f"{value:.4g}"


def _picture(figure: Figure) -> str:
    """Return a figure as an SVG in a data URL, without a date, so that a page is repeatable."""
    buffer = io.BytesIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
    )
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
