"""A table of estimates with their intervals, as dots and whiskers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.results.figure import BLUE, GREY, caption, panels, remark_on_omitted

if TYPE_CHECKING:
    from mmd_scale.results.figure import Figure

_MOST_ROWS = 60  # the most estimates that are drawn, which make a figure 20 inches high


def plot_estimates(table: Any, *, ax: Any = None) -> Figure:
    """Return a figure of a table's estimates, each with its interval.

    The table is from ``means``, ``average_effects`` or the like. One with p-values also gets a line
    at 0.
    """
    if not {"estimate", "lower", "upper"} <= set(getattr(table, "columns", ())):
        raise ValueError("table must have the columns estimate, lower and upper")
    shown = table.head(_MOST_ROWS)
    figure, ((axes,),) = panels(ax, (1, 1), (7, 1.1 + 0.32 * len(shown)))
    places = np.arange(len(shown))
    if "p_value" in shown:
        axes.axvline(0, color=GREY)
    axes.hlines(places, shown["lower"], shown["upper"], color=BLUE)
    axes.plot(shown["estimate"], places, "o", color=BLUE)
    keys = (key if isinstance(key, tuple) else [key] for key in shown.index)
    axes.set_yticks(places, [", ".join(map(str, key)) for key in keys], parse_math=False)
    axes.set_ylabel(", ".join(str(name) for name in shown.index.names if name), parse_math=False)
    axes.set(ylim=(len(shown) - 0.5, -0.5), xlabel="estimate and interval")
    caption(figure, remark_on_omitted(len(shown), len(table), "rows"))
    return figure
