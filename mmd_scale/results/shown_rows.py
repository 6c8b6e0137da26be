"""The rows that a regression's picture draws: its outliers, and an even sample of the others."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask
import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.data import alignment
from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.rows import CLUSTERS, COUNT, WEIGHT
from mmd_scale.problems.inputs import Inputs
from mmd_scale.regression.model import Regression
from mmd_scale.results import by_row, left_out
from mmd_scale.results.fit import Fit
from mmd_scale.types import Array

# So many points still show their density, and so many marks are drawn in a few seconds.
_MOST_ORDINARY, _MOST_OUTLIERS = 4096, 100_000


class Shown(NamedTuple):
    """The rows' ``places`` in the data, their standardised columns, and their normal ``scores``.

    Each has the ``weight`` of the rows that it stands for. ``caption`` says what is left out.
    """

    places: Array
    x: Array
    scores: Array
    far: Array
    weight: Array
    caption: str


def shown_rows(fit: Fit, data: Any, covariates: Any, options: Mapping[str, Any]) -> Shown:
    """Return the rows to draw: the outliers, thinned if very many, and a sample of the others."""
    model, theta, named = fit._model, fit._theta, fit._named
    assert isinstance(model, Regression)
    inputs = Inputs.like(model, named, (data, covariates), options, named.keys() - set(CLUSTERS))
    columns = inputs.columns(model, None)
    width = sum(each.width for each in columns)
    x = side_by_side([*columns, *inputs.some((WEIGHT, COUNT))])[0]
    measure = functools.partial(_distances_apart, model, theta, width)
    blocks = [x] if isinstance(x, np.ndarray) else list(x.to_delayed().ravel())
    pieces = (
        [measure(x)]
        if isinstance(x, np.ndarray)
        else dask.compute(*map(dask.delayed(measure), blocks))
    )
    distances = np.concatenate(pieces)
    ends = np.cumsum([0, *map(len, pieces)])
    near, far = np.flatnonzero(distances < 0), np.flatnonzero(distances >= 0)
    if not len(near) + len(far):
        raise ValueError("data is empty: every row has a missing value")
    rng = np.random.default_rng(0)
    shown_near = rng.choice(near, min(len(near), _MOST_ORDINARY), replace=False)
    shown_far = far[np.argsort(distances[far])][
        np.linspace(0, len(far) - 1, min(len(far), _MOST_OUTLIERS)).astype(int)
    ]
    places = np.sort(np.r_[shown_near, shown_far])
    rows = np.vstack(_picked(blocks, ends, places))
    is_far = distances[places] >= 0
    weight = rows[:, width:].prod(axis=1)
    weight *= np.where(
        is_far, len(far) / max(len(shown_far), 1), len(near) / max(len(shown_near), 1)
    )
    rows = rows[:, :width] if width == model.d else model.design.packing.dense(rows[:, :width])  # type: ignore[union-attr]
    with np.errstate(all="ignore"):
        rows = model.units.standardise(rows)
        low, high = by_row.score_intervals(model, theta, rows)
        # A count or a censored row is spread evenly over its own interval.
        jittered = ndtri(ndtr(low) + rng.random(len(low)) * (ndtr(high) - ndtr(low)))
    scores = np.where(np.isfinite(jittered), np.clip(jittered, low, high), np.clip(0, low, high))
    how_many = (
        f"all {len(far):,}"
        if len(far) == len(shown_far)
        else f"{len(shown_far):,} of the {len(far):,}"
    )
    caption = (
        f"Drawn: {how_many} outliers, and {len(shown_near):,} of the {len(near):,} other rows."
    )
    if not len(far):
        caption = (
            f"Drawn: {len(shown_near):,} of the {len(near):,} rows, of which none stands apart."
        )
    if len(places) == len(near) + len(far):
        caption = ""
    return Shown(places, rows, scores, is_far, weight, caption)


def _distances_apart(model: Regression, theta: Array, width: int, x: Array) -> Array:
    """Return the distance of each row that stands apart, and -1 for one that is kept.

    A row that has a gap or no weight gets NaN.
    """
    distances = by_row.of_block(by_row.distances, model, theta, x[:, :width])
    apart = by_row.of_block(left_out.apart, model, theta, x[:, :width])
    distances = np.where(apart == 0, -1.0, distances)
    return np.where(x[:, width:].prod(axis=1) > 0, distances, np.nan).astype(np.float32)


def _picked(blocks: list[Any], ends: Array, places: Array) -> tuple[Any, ...]:
    """Return the rows at some rising places of each block, which may be lazy."""
    places_by_part = np.split(places, np.searchsorted(places, ends[1:-1]))
    each = zip(blocks, places_by_part, ends, strict=False)
    return dask.compute(*(block.take(at - start, axis=0) for block, at, start in each))  # type: ignore[no-any-return]


def table_rows(table: Any, places: Array) -> Any:
    """Return the rows at some rising places of a table of pandas or Dask."""
    import pandas as pd

    if not alignment.is_lazy_frame(table):
        return table.iloc[places].reset_index(drop=True)
    blocks = table.to_delayed()
    ends = np.cumsum([0, *dask.compute(*map(dask.delayed(len), blocks))])
    return pd.concat(_picked(blocks, ends, places), ignore_index=True)
