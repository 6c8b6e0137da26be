"""The rows that a regression's picture draws: its outliers, and an even sample of the others."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np
from scipy.special import ndtr, ndtri

from mmd_scale.data import alignment
from mmd_scale.data.assembly import side_by_side
from mmd_scale.data.rows import COUNT, WEIGHT
from mmd_scale.regression.model import Regression
from mmd_scale.results import by_row, rows_apart
from mmd_scale.results.fit import Fit
from mmd_scale.types import Array, Frame

if TYPE_CHECKING:
    import pandas as pd

_MOST_ORDINARY = 4096  # rows drawn that are no outliers: more dots would hide their density
_MOST_OUTLIERS = 100_000  # that are drawn, which takes a few seconds


class Shown(NamedTuple):
    """The rows' ``places`` in the data, their standardised columns, and their normal ``scores``.

    ``outlying`` marks the outliers. Each row has the ``weight`` of the rows that it stands for.
    ``share_apart`` is the outliers' share of all the rows, whatever their weights. ``caption`` says
    what is left out.
    """

    places: Array
    x: Array
    scores: Array
    outlying: Array
    weight: Array
    share_apart: float
    caption: str


def shown_rows(
    fit: Fit, model: Regression, data: Any, covariates: Any, options: Mapping[str, Any]
) -> Shown:
    """Return the rows to draw: the outliers, thinned if very many, and a sample of the others."""
    inputs = by_row.inputs_as_fitted(model, fit._named, (data, covariates), options)
    columns = inputs.columns(model, None)
    width = sum(each.width for each in columns)  # after which come any weights and counts
    x = side_by_side([*columns, *inputs.option_columns((WEIGHT, COUNT))])[0]
    weighted = WEIGHT in inputs.options
    measure = functools.partial(_distances_apart, model, fit._theta, width, weighted)
    if isinstance(x, np.ndarray):
        blocks, distances_by_block = [x], [measure(x)]
    else:
        blocks = list(x.to_delayed().ravel())
        distances_by_block = list(dask.compute(*map(dask.delayed(measure), blocks)))
    distances = np.concatenate(distances_by_block)
    ordinary, outliers = np.flatnonzero(distances < 0), np.flatnonzero(distances >= 0)
    if not len(ordinary) + len(outliers):
        raise ValueError("data is empty: every row has a missing value")

    rng = np.random.default_rng(0)
    shown_ordinary = rng.choice(ordinary, min(len(ordinary), _MOST_ORDINARY), replace=False)
    even_ranks = np.linspace(0, len(outliers) - 1, min(len(outliers), _MOST_OUTLIERS)).astype(int)
    shown_outliers = outliers[np.argsort(distances[outliers])][even_ranks]
    places = np.sort(np.r_[shown_ordinary, shown_outliers])
    bounds = np.cumsum([0, *map(len, distances_by_block)])
    rows, row_weights = np.hsplit(np.vstack(_picked(blocks, bounds, places)), [width])

    outlying = distances[places] >= 0
    rows_per_outlier = len(outliers) / max(len(shown_outliers), 1)
    rows_per_ordinary = len(ordinary) / max(len(shown_ordinary), 1)
    sampling_weights = row_weights[:, 0] if weighted else None
    counts = row_weights[:, -1] if COUNT in inputs.options else 1.0
    counts = counts * np.where(outlying, rows_per_outlier, rows_per_ordinary)
    weight = counts
    if sampling_weights is not None and not by_row.follows_weights(model):
        weight = counts * sampling_weights
    if model.design.packing and width != model.d:
        rows = model.design.packing.dense(rows)
    with np.errstate(all="ignore"):
        rows = model.units.standardise(rows)
        intervals = by_row.score_intervals(model, fit._theta, rows, sampling_weights)
        scores = _jittered_scores(*intervals, rng)
    caption = _caption(len(shown_outliers), len(outliers), len(shown_ordinary), len(ordinary))
    share_apart = float(np.average(outlying, weights=counts))
    return Shown(places, rows, scores, outlying, weight, share_apart, caption)


def _jittered_scores(low: Array, high: Array, rng: np.random.Generator) -> Array:
    """Return randomised quantile residuals: normal scores, each drawn within its row's interval."""
    jittered = ndtri(ndtr(low) + rng.random(len(low)) * (ndtr(high) - ndtr(low)))
    return np.clip(np.where(np.isfinite(jittered), jittered, 0), low, high)


def _caption(shown_outliers: int, outliers: int, shown_others: int, others: int) -> str:
    """Return the sentence that says how many rows are drawn, or none if all of them are."""
    if shown_outliers == outliers and shown_others == others:
        return ""
    if not outliers:
        return f"Drawn: {shown_others:,} of the {others:,} rows, of which none stands apart."
    share = "all" if shown_outliers == outliers else f"{shown_outliers:,} of the"
    return (
        f"Drawn: {share} {outliers:,} outliers, and {shown_others:,} of the {others:,} other rows."
    )


def _distances_apart(
    model: Regression, theta: Array, width: int, weighted: bool, x: Array
) -> Array:
    """Return the distance of each row that stands apart, and -1 for one that is kept.

    A row that has a missing value or no weight gets NaN. The first ``width`` columns of ``x`` are
    the model's, and are followed by the weights if the rows are ``weighted``, and by any counts.
    """
    without_counts = x[:, : width + 1] if weighted else x[:, :width]
    distances = by_row.of_block(by_row.distances, model, theta, weighted, without_counts)
    apart = by_row.of_block(rows_apart.apart, model, theta, weighted, without_counts)
    distances = np.where(apart == 0, -1.0, distances)
    return np.where(x[:, width:].prod(axis=1) > 0, distances, np.nan).astype(np.float32)


def _picked(blocks: list[Any], bounds: Array, places: Array) -> tuple[Any, ...]:
    """Return, for each block, its rows that are at some rising ``places`` in the whole data.

    The blocks may be lazy. ``bounds`` has each one's first place, and then the number of rows.
    """
    places_by_part = np.split(places, np.searchsorted(places, bounds[1:-1]))
    each = zip(blocks, places_by_part, bounds, strict=False)
    return dask.compute(*(block.take(at - start, axis=0) for block, at, start in each))  # type: ignore[no-any-return]


def table_rows(table: Frame, places: Array) -> pd.DataFrame:
    """Return the rows at some rising places of a table of pandas or Dask."""
    import pandas as pd

    if not alignment.is_lazy_frame(table):
        return table.iloc[places].reset_index(drop=True)
    blocks = table.to_delayed()
    bounds = np.cumsum([0, *dask.compute(*map(dask.delayed(len), blocks))])
    return pd.concat(_picked(blocks, bounds, places), ignore_index=True)
