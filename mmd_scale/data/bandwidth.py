"""Bandwidths: checking a given one, and the two rules that derive one from a subsample."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmd_scale.types import Array

RULES = ("robust", "median")
_MOST_ROWS = 2048  # with several columns, where every pair is listed


def given(bandwidth: Any, d: int) -> Array | None:
    """One bandwidth for each column, or None where a rule is named."""
    problem = f"bandwidth must be a positive number, one for each of the {d} columns, or one of"
    problem += f" {RULES}, not {bandwidth!r}"
    if isinstance(bandwidth, str):
        if bandwidth not in RULES:
            raise ValueError(problem)
        return None
    values = np.asarray(bandwidth)
    if values.dtype.kind not in "iuf":
        raise TypeError(problem)
    values = values.astype(float)
    if values.shape not in ((), (d,)) or not ((values > 1e-300) & (values < 1e300)).all():
        raise ValueError(problem)
    return np.broadcast_to(values, d).copy()


def by_rule(rule: str, sample: Array, pair_share: float = 1.0) -> Array:
    """The median of the non-zero distances, or their lower quartile scaled to sqrt(2 d) sigma.

    The quartile is of the closest ``pair_share`` of the pairs, which a mixture's clusters hold.
    """
    from scipy.special import chdtri

    d = sample.shape[1]
    if rule == "median":
        return np.full(d, distance_quantile(sample, 0.5))
    return np.full(d, distance_quantile(sample, 0.25 * pair_share) * math.sqrt(d / chdtri(d, 0.75)))


def distance_quantile(sample: Array, level: float) -> float:
    """A quantile of the non-zero distances between rows."""
    if (sample == sample[0]).all():
        raise ValueError("the data is constant, so no bandwidth can be derived from it")
    if sample.shape[1] == 1:
        from mmd_scale.data.bandwidth_loops import gap_quantile

        return float(gap_quantile(np.sort(sample[:, 0]), level))
    from scipy.spatial.distance import pdist

    rows = sample[:_MOST_ROWS] - np.median(sample, axis=0)
    sizes = np.abs(rows).max(axis=1)
    unit = 2.0 ** np.floor(np.log2(np.median(sizes[sizes > 0])))  # so squares do not underflow
    with np.errstate(over="ignore"):
        distances = pdist(np.clip(rows / unit, -1e140, 1e140))
    return float(unit * np.quantile(distances[distances > 0], level, overwrite_input=True))


def reported(bandwidth: Array) -> float | Array:
    """One number where all columns share it."""
    return float(bandwidth[0]) if (bandwidth == bandwidth[0]).all() else bandwidth


def sigma(column: Array) -> float:
    """The standard deviation that the robust rule implies; 0 for a constant."""
    if (column == column[0]).all():
        return 0.0
    return float(by_rule("robust", column[:, None])[0]) / math.sqrt(2)
