"""Bandwidths: checking a given one, and the two rules that derive one from a subsample."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmd_scale.data.alignment import in_column_order
from mmd_scale.types import Array

RULES = ("robust", "median")
_MOST_ROWS = 2048  # with several columns, where every pair is listed
# Even with 45% outliers, this share of the pairs lies within the bulk.
_BULK_PAIRS = 0.3
FEW_TIES = 0.02  # a share of tied pairs that cannot push the quartile out of the bulk
# Ties among ordinary rows, or among outliers, move the quartile by less than this factor.
_TOO_FAR = 4.0
_VOID = 8.0  # a row this many times further out than the next one is apart from the bulk


def given(bandwidth: Any, d: int, columns: Any = None) -> Array | None:
    """One bandwidth for each column, or None where a rule is named."""
    problem = f"bandwidth must be a positive number, one for each of the {d} columns, or one of"
    problem += f" {RULES}, not {bandwidth!r}"
    if isinstance(bandwidth, str):
        if bandwidth not in RULES:
            raise ValueError(problem)
        return None
    values = np.asarray(in_column_order("bandwidth", bandwidth, columns))
    if values.dtype.kind not in "iuf":
        raise TypeError(problem)
    values = values.astype(float)
    if values.shape not in ((), (d,)) or not ((values > 1e-300) & (values < 1e300)).all():
        raise ValueError(problem)
    return np.broadcast_to(values, d).copy()


def by_rule(rule: str, sample: Array, pair_share: float = 1.0, counts: bool = False) -> Array:
    """The median of the non-zero distances, or their lower quartile scaled to sqrt(2 d) sigma.

    The quartile is of the closest ``pair_share`` of the pairs, which a mixture's clusters hold.
    ``counts`` have a natural unit of 1.
    """
    from scipy.special import chdtri

    d = sample.shape[1]
    if rule == "median":
        return np.full(d, distance_quantile(sample, 0.5))
    quartile = distance_quantile(sample, 0.25 * pair_share)
    if (tied := tied_share(sample)) > FEW_TIES and quartile > _TOO_FAR * (
        near := _despite_ties(sample, tied, counts)
    ):
        quartile = near
    return np.full(d, quartile * math.sqrt(d / chdtri(d, 0.75)))


def of_sets(ordered: Array, counts: bool) -> Array:
    """The robust rule for many sorted sets of numbers. NaN where ties need ``by_rule``'s care."""
    from scipy.special import chdtri

    from mmd_scale.data.bandwidth_loops import gap_quantiles

    out, varied = np.full(len(ordered), np.nan), ordered[:, 0] < ordered[:, -1]
    x, places = np.ascontiguousarray(ordered[varied]), np.arange(n := ordered.shape[1])
    firsts = np.maximum.accumulate(places * (np.diff(x, prepend=np.nan) != 0), axis=1)
    tied = (places - firsts).sum(axis=1) / (n * (n - 1) / 2)
    quartile, near = gap_quantiles(x, np.full(len(x), 0.25)), np.full(len(x), float(counts))
    some = (tied > FEW_TIES) & (tied < _BULK_PAIRS)
    near[some] = gap_quantiles(x[some], (_BULK_PAIRS - tied[some]) / (1 - tied[some]))
    plain = (tied <= FEW_TIES) | (quartile <= _TOO_FAR * near)
    out[varied] = np.where(plain, quartile / math.sqrt(chdtri(1, 0.75)), np.nan)
    return out


def tied_share(sample: Array) -> float:
    """Of the pairs of rows."""
    counts = np.unique(sample, return_counts=True, axis=0 if sample.shape[1] > 1 else None)[1]
    return float(counts @ (counts - 1) / (len(sample) * (len(sample) - 1)))


def _despite_ties(sample: Array, tied: float, counts: bool) -> float:
    """A distance within the bulk, though the non-zero ones may mostly be to outliers."""
    if tied < _BULK_PAIRS:
        return distance_quantile(sample, (_BULK_PAIRS - tied) / (1 - tied))
    if counts:
        return 1.0
    values = np.unique(sample, axis=0)
    middle = values[np.abs(values - np.median(sample, axis=0)).max(axis=1).argmin()]
    step, *others = np.sort(np.abs(values - middle).max(axis=1))[1:4]
    # Readings that are rounded to this step have a second neighbour, one or two steps away.
    # Without one, the nearest other value may be an outlier, and the kernel must not reach it.
    lattice = any(np.isclose(other / step, (1, 2), rtol=1e-3).any() for other in others)
    return float(step if lattice else step / 32)


def distance_quantile(sample: Array, level: float) -> float:
    """A quantile of the non-zero distances between rows."""
    if not (differing := (sample != sample[0]).any(axis=1)).any():
        raise ValueError("the data is constant, so no bandwidth can be derived from it")
    if sample.shape[1] == 1:
        from mmd_scale.data.bandwidth_loops import gap_quantile

        return float(gap_quantile(np.sort(sample[:, 0]), level))
    from scipy.spatial.distance import pdist

    rows = sample[:_MOST_ROWS]
    if not differing[:_MOST_ROWS].any():
        rows = np.vstack([rows, sample[differing][:_MOST_ROWS]])
    rows = rows - np.median(sample, axis=0)
    sizes = np.abs(rows).max(axis=1)
    unit = 2.0 ** np.floor(np.log2(np.median(sizes[sizes > 0])))  # so squares do not underflow
    with np.errstate(over="ignore"):
        distances = pdist(np.clip(rows / unit, -1e140, 1e140))
    return float(unit * np.quantile(distances[distances > 0], level, overwrite_input=True))


def bulk_distances(column: Array, unit: float) -> Array:
    """The rows' sorted distances from their median, short of any that lie beyond a void.

    Moving those further away changes nothing. A bulk of equal rows is a ``unit`` wide.
    """
    distances = np.sort(np.abs(column - np.median(column)))
    gaps = distances[math.ceil(0.55 * len(column)) - 1 :]
    gaps = gaps if gaps[0] else np.r_[unit, gaps[gaps > unit]]
    # In a very skewed law even neighbours differ by large factors.
    jumps = np.diff(np.log(gaps))
    usual = np.median(jumps) if len(jumps) > 2 else 0.0
    voids = np.flatnonzero(jumps > max(math.log(_VOID), 12 * usual))
    return distances[distances <= gaps[voids[0]]] if len(voids) else distances


def reported(bandwidth: Array) -> float | Array:
    """One number where all columns share it."""
    return float(bandwidth[0]) if (bandwidth == bandwidth[0]).all() else bandwidth


def sigma(column: Array) -> float:
    """The standard deviation that the robust rule implies; 0 for a constant."""
    if (column == column[0]).all():
        return 0.0
    return float(by_rule("robust", column[:, None])[0]) / math.sqrt(2)
