"""Results with one value for each row, lazy where the rows are."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.data.convert import as_matrix
from mmd_scale.data.rows import Cleaner
from mmd_scale.models.base import Model
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.criterion import cuts
from mmd_scale.types import Array


def outlier_scores(
    model: Model, theta: Array, columns: tuple[str, ...] | None, data: Any, covariates: Any
) -> Any:
    x, names = as_matrix(data, "data")
    if x.shape[1] != model.frame.d:
        raise ValueError(f"data has {x.shape[1]} columns, and the fit had {model.frame.d}")
    if names and columns and names != columns and len(names) > 1:
        raise ValueError(f"data has the columns {names}, and the fit had {columns}")
    score = functools.partial(block_scores, model, theta)
    if isinstance(x, np.ndarray):
        return score(x)
    return x.map_blocks(score, drop_axis=1, meta=np.empty(0), token="outlier-scores")


def block_scores(model: Model, theta: Array, part: Any) -> Array:
    x, criterion = np.asarray(part, float), criterion_for(model)
    cleaner = Cleaner(centre=model.frame.centre, scale=model.frame.bandwidth)
    scores, known = np.full(len(x), np.nan), np.flatnonzero(~np.isnan(x).any(axis=1))
    for cut in cuts(len(known), 4 * x.shape[1]):
        a, g = criterion.rows(theta, cleaner.standardise(x[known[cut]]), False)[..., 0]
        scores[known[cut]] = 1 - np.clip(g / a, 0, 1)
    return scores
