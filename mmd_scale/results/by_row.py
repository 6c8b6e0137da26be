"""Results with one value for each row, lazy where the rows are."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mmd_scale.arrays import cuts
from mmd_scale.data.rows import Cleaner
from mmd_scale.models.base import Model
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.types import Array


def outlier_scores(model: Model, theta: Array, x: Any) -> Any:
    score = functools.partial(block_scores, model, theta)
    if isinstance(x, np.ndarray):
        return score(x)
    return x.map_blocks(score, drop_axis=1, meta=np.empty(0), token="outlier-scores")


def block_scores(model: Model, theta: Array, part: Any) -> Array:
    """Rows that are still packed are standardised by the criterion."""
    x, criterion = np.asarray(part, float), criterion_for(model)
    units = {"centre": model.units.centre, "scale": model.units.bandwidth}
    cleaner = Cleaner(**units if x.shape[1] == model.d else {})  # type: ignore[arg-type]
    scores, known = np.full(len(x), np.nan), np.flatnonzero(~np.isnan(x).any(axis=1))
    for cut in cuts(len(known), 4 * x.shape[1]):
        a, g = criterion.rows(theta, cleaner.standardise(x[known[cut]]), False)[..., 0]
        scores[known[cut]] = 1 - np.clip(g / np.maximum(a, 1e-300), 0, 1)
    return scores
