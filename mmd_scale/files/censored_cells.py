"""Responses that carry their own censoring, as <0.5 and >90 do."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from mmd_scale.data.frames import is_a
from mmd_scale.files.columns import SHOWN_CHARACTERS, Request

if TYPE_CHECKING:
    import pandas as pd

# The side on which a response is censored, by the sign before its number.
_SIDES = {"<": "left", "≤": "left", ">": "right", "≥": "right"}


def split_off_sides(frame: pd.DataFrame, name: str, request: Request) -> tuple[Any, Any]:
    """Return the table with numbers in its column ``name``, and each row's side of censoring."""
    cells = frame[name]
    if is_a(frame, "dask.dataframe", "DataFrame"):
        numbers = cells.map_partitions(functools.partial(_numbers, request), meta=(name, float))
        return frame.assign(**{name: numbers}), cells.map_partitions(_sides, meta=(name, object))
    return frame.assign(**{name: _numbers(request, cells)}), _sides(cells)


def _sides(cells: pd.Series) -> pd.Series:
    """Return "left", "right" or "none" for each cell, by the sign that it starts with."""
    return cells.astype("string").str.strip().str[:1].map(_SIDES).astype(object).fillna("none")


def _numbers(request: Request, cells: pd.Series) -> pd.Series:
    """Return each cell's number without its sign of censoring. Refuse a cell that has none."""
    import pandas as pd

    texts = cells.astype("string").str.replace(r"^\s*[<>≤≥]=?\s*", "", regex=True)
    if request.thousands:
        texts = texts.str.replace(request.thousands, "")
    if request.decimal == ",":
        texts = texts.str.translate(str.maketrans(",.", ".,"))
    numbers = pd.to_numeric(texts.str.replace("−", "-"), errors="coerce").astype(float)
    faulty = numbers.isna() & cells.notna()
    if faulty.any():
        cell = cells[faulty].iloc[0][:SHOWN_CHARACTERS]
        raise ValueError(
            f"column {cells.name!r} holds {cell!r}, which is neither a "
            "number nor one after < or >. Give it its limit, or if it marks a missing value, give "
            "it to --missing"
        )
    return numbers.mask(numbers.isin(request.missing_numbers))
