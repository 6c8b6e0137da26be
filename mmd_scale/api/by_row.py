"""Results with one value for each row, lazy where the rows are."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.data.convert import as_matrix
from mmd_scale.data.design import Design, beside
from mmd_scale.data.rows import Cleaner
from mmd_scale.models.base import Model
from mmd_scale.models.parameters import Values
from mmd_scale.models.regression import Regression
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import cuts
from mmd_scale.types import Array

Names = tuple[str, ...] | None


def outlier_scores(
    model: Model, theta: Array, columns: Names, design: Design | None, data: Any, covariates: Any
) -> Any:
    if (design is None) != (covariates is None):
        raise ValueError("give covariates if the fit was a regression, and only then")
    x, names = beside(data, covariates, design) if design else as_matrix(data, "data")
    offset = design is not None
    _check(
        "covariates" if design else "data", x.shape[1] - offset, model.d - offset, names, columns
    )
    score = functools.partial(block_scores, model, theta)
    if isinstance(x, np.ndarray):
        return score(x)
    return x.map_blocks(score, drop_axis=1, meta=np.empty(0), token="outlier-scores")


def predictions(
    model: Model, values: Values, columns: Names, design: Design | None, covariates: Any
) -> Any:
    if design is None or not isinstance(model, Regression):
        raise ValueError("predict is for a regression, and this fit had no covariates")
    x, names = design.matrix(covariates)
    _check("covariates", x.shape[1], model.d - 1, names, columns)
    mean = functools.partial(model.mean, values)
    if isinstance(x, np.ndarray):
        return mean(x)
    return x.map_blocks(mean, drop_axis=1, meta=np.empty(0), token="predict")


def _check(argument: str, count: int, expected: int, names: Names, columns: Names) -> None:
    if count != expected:
        raise ValueError(f"{argument} has {count} columns, and the fit had {expected}")
    if names and columns and names != columns and len(names) > 1:
        raise ValueError(f"{argument} has the columns {names}, and the fit had {columns}")


def block_scores(model: Model, theta: Array, part: Any) -> Array:
    x, criterion = np.asarray(part, float), criterion_for(model)
    cleaner = Cleaner(centre=model.frame.centre, scale=model.frame.bandwidth)
    scores, known = np.full(len(x), np.nan), np.flatnonzero(~np.isnan(x).any(axis=1))
    for cut in cuts(len(known), 4 * x.shape[1]):
        a, g = criterion.rows(theta, cleaner.standardise(x[known[cut]]), False)[..., 0]
        scores[known[cut]] = 1 - np.clip(g / np.maximum(a, 1e-300), 0, 1)
    return scores
