"""A matplotlib figure that needs no pyplot, and so no display and no global state."""

from __future__ import annotations

import io
import math
import textwrap
from typing import Any

import matplotlib.figure
import numpy as np


class Figure(matplotlib.figure.Figure):
    """A figure of a given size in inches, which shows itself in a notebook."""

    def __init__(self, size: tuple[float, float]) -> None:
        super().__init__(size, layout="constrained")

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=85)
        return buffer.getvalue()


#: The colours that all the pictures share.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#c8ccd0"
#: The most columns of the data that are drawn side by side, at about the width of a screen.
MOST_COLUMNS = 4
#: From this many points a picture holds them as pixels, which keeps a vector file small.
MANY_POINTS = 5000
#: The panels in one row of a figure that has several rows.
ACROSS = 3


def panels(
    ax: Any, shape: tuple[int, int], size: tuple[float, float], **layout: Any
) -> tuple[Any, Any]:
    """Return a figure and a grid of Axes of the given shape: the user's ``ax``, or new ones."""
    if ax is None:
        grid = Figure(size).subplots(*shape, squeeze=False, **layout)
    elif np.size(ax) != shape[0] * shape[1]:
        raise ValueError(
            f"the picture has {shape[0]} x {shape[1]} panels, and ax holds {np.size(ax)}"
        )
    else:
        grid = np.reshape(np.array(ax, object), shape)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return grid[0, 0].figure, grid


def wrapped_panels(
    ax: Any, wanted: int, most: int, size: tuple[float, float], margin: tuple[float, float]
) -> tuple[Any, list[Any]]:
    """Return a figure and a list of up to ``wanted`` Axes.

    They are the user's ``ax``, or else no more than ``most`` new ones, in rows of ``ACROSS``.
    ``size`` is the width and height of one panel in inches, and ``margin`` what the figure adds.
    """
    count = min(wanted, most if ax is None else np.size(ax))
    rows, columns = math.ceil(count / ACROSS), min(count, ACROSS)
    if ax is not None:
        rows, columns = 1, np.size(ax)
    figure_size = margin[0] + size[0] * columns, margin[1] + size[1] * rows
    figure, grid = panels(ax, (rows, columns), figure_size)
    if ax is None:
        for spare in grid.flat[count:]:
            spare.remove()
    return figure, list(grid.flat[:count])


def escape_dollars(label: str) -> str:
    """Return a legend's label in which matplotlib takes no dollar sign for mathematics."""
    return label.replace("$", r"\$")


def remark_on_omitted(drawn: int, total: int, what: str) -> str:
    """Return a sentence such as "Drawn: 4 of the 9 columns.", or "" if all of them are drawn."""
    return f"Drawn: {drawn} of the {total:,} {what}." if drawn < total else ""


def column_label(names: Any, k: int, count: int) -> str:
    """Return the k-th of ``count`` columns' label: its name, its number, or "" if it is alone."""
    if names:
        return str(names[k])
    return f"column {k}" if count > 1 else ""


def caption(figure: Figure, *sentences: str) -> None:
    """Write under a figure what it leaves out, if anything."""
    text = " ".join(dict.fromkeys(each.strip() for each in sentences if each))
    if text:
        width = int(figure.bbox.width / figure.dpi * 15)  # in characters, at 15 to an inch
        figure.supxlabel(textwrap.fill(text, width), fontsize=9, color="#444444", parse_math=False)
