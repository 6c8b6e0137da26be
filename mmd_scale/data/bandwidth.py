"""Bandwidths: checking a given one, and the two rules that derive one from a subsample."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmd_scale.arrays import sorted_quantiles
from mmd_scale.data.alignment import in_column_order
from mmd_scale.errors import Refusal
from mmd_scale.types import SAFE_TO_SQUARE, Array

# The names that ``bandwidth`` may take in place of a number.
RULES = ("robust", "median")
_MOST_ROWS = 2048  # with several columns every pair is listed, and their distances take 16 MB
# A bandwidth and its inverse must both be well within the range of floats, which ends at 1.8e308.
_HUGE = 1e300
# The rules allow for 45% of outliers. The bulk then holds 55% of the rows, and 0.55² of the pairs.
_BULK_ROWS, _BULK_PAIRS = 0.55, 0.3
# Ties are ignored up to this share of the pairs. The lower quartile of the other pairs' distances
# then still lies among the nearest _BULK_PAIRS of all the pairs.
_FEW_TIES = 0.02
# That quartile is taken to reach outliers if it is over this many times a distance within the bulk.
# Ties among ordinary rows, or among outliers, move it by less.
_TOO_FAR = 4.0
# With rows sorted by their distance from the median, a void is a jump from one to the next that
# passes two tests. Both limits are generous round numbers, and are not derived.
_VOID = 8.0  # the distance grows by more than this factor
_UNUSUAL_JUMP = 12  # and its logarithm grows by over this many times the median of such jumps
# One column's bandwidth is 3.1 quartiles. With a quartile of 1/32 of the way to a lone neighbour,
# that neighbour is 10 bandwidths away, and out of the kernel's reach.
_OUT_OF_REACH = 32
_ON_LATTICE = 1e-3  # the relative error that a multiple of a step may have from being rounded
_FEW_NUMBERS = 256  # whose pairs are listed in less time than a compiled loop takes to load


def given(bandwidth: Any, d: int, columns: Any = None) -> Array | None:
    """Return the user's bandwidth, checked, for each of d columns, or None if it names a rule."""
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
    if values.shape not in ((), (d,)) or not ((values > 1 / _HUGE) & (values < _HUGE)).all():
        raise ValueError(problem)
    return np.broadcast_to(values, d).copy()


def by_column(rule: str, sample: Array) -> Array:
    """Return a rule's bandwidth for each column apart, for columns whose units may differ."""
    widths = [by_rule(rule, x[:, None])[0] if np.ptp(x) else 1.0 for x in sample.T]
    return len(widths) ** 0.5 * np.array(widths)


def by_rule(rule: str, sample: Array, pair_share: float = 1.0, counts: bool = False) -> Array:
    """Return a rule's bandwidth for each column of a sample, of shape (..., rows, columns).

    The result has the shape (..., columns), and is the same for every column. "median" is the
    median of the non-zero distances between rows. "robust" is their lower quartile, scaled so that
    it is sqrt(2 d) sigma for normal rows of d columns. That quartile is of the closest
    ``pair_share`` of the pairs, which a mixture's clusters hold. ``counts`` says that the values
    are counts, whose natural unit is 1. A constant sample is refused.
    """
    from scipy.special import chdtri

    if sample.ndim == 2:
        return by_rule(rule, sample[None], pair_share, counts)[0]
    d = sample.shape[-1]
    ones = np.ones(d)
    sample = np.sort(sample, axis=1) if d == 1 else sample
    if rule == "median":
        return np.outer(_distance_quantiles(sample, 0.5), ones)
    quartile = _distance_quantiles(sample, 0.25 * pair_share)
    in_bulk = _distance_in_bulk(sample, counts)
    quartile = np.where(quartile > _TOO_FAR * in_bulk, in_bulk, quartile)
    # Between normal rows a squared distance is 2 sigma² chi²(d), whose lower quartile is this.
    chi_squared = chdtri(d, 0.75)
    return np.outer(quartile * math.sqrt(d / chi_squared), ones)


def _distance_in_bulk(samples: Array, counts: bool) -> Array:
    """Return a distance that lies within each sample's bulk, or infinity if it has few ties.

    With ties, the non-zero distances may mostly be to outliers, and so may their quartile.
    """
    tied = _tied_shares(samples)
    # Counts that are mostly tied keep this 1, their unit. For other tied samples it is replaced.
    distance = np.where(tied > _FEW_TIES, 1.0, np.inf)
    partly_tied = (tied > _FEW_TIES) & (tied < _BULK_PAIRS)
    levels = (_BULK_PAIRS - tied[partly_tied]) / (1 - tied[partly_tied])
    distance[partly_tied] = _distance_quantiles(samples[partly_tied], levels)
    if not counts:
        for k in np.flatnonzero(tied >= _BULK_PAIRS):
            distance[k] = _distance_among_ties(samples[k])
    return distance


def has_ties(sample: Array) -> bool:
    """Return whether enough rows are equal for the robust rule to take note of it."""
    ordered = np.sort(sample, axis=0) if sample.shape[1] == 1 else sample
    return bool(_tied_shares(ordered[None])[0] > _FEW_TIES)


def _tied_shares(samples: Array) -> Array:
    """Return the share of each sample's pairs of rows that are equal. One column comes sorted."""
    n = samples.shape[1]
    if samples.shape[2] > 1:
        counts = (np.unique(each, return_counts=True, axis=0)[1] for each in samples)
        return np.array([each @ (each - 1) for each in counts]) / (n * (n - 1))
    places = np.arange(n)
    is_new_value = np.diff(samples[..., 0], prepend=np.nan) != 0
    first_equal = np.maximum.accumulate(np.where(is_new_value, places, 0), axis=1)
    return (places - first_equal).sum(axis=1) / (n * (n - 1) / 2)


def _distance_among_ties(sample: Array) -> float:
    """Return a distance within the bulk of a sample whose bulk is mostly equal rows."""
    values = np.unique(sample, axis=0)
    middle = values[np.abs(values - np.median(sample, axis=0)).max(axis=1).argmin()]
    step, *others = np.sort(np.abs(values - middle).max(axis=1))[1:4]  # the 3 nearest other values
    # Readings that are rounded to this step have a second neighbour, one or two steps away.
    # Without one, the nearest other value may be an outlier, and the kernel must not reach it.
    lattice = any(np.isclose(other / step, (1, 2), rtol=_ON_LATTICE).any() for other in others)
    return float(step if lattice else step / _OUT_OF_REACH)


def _distance_quantiles(samples: Array, levels: Array | float) -> Array:
    """Return a quantile of each sample's non-zero distances. One column comes sorted."""
    constant = (samples == samples[:, :1]).all(axis=(1, 2))
    if constant.any():
        message = "the data is constant, so no bandwidth can be derived from it"
        raise Refusal(message, "constant", constant)
    levels = np.full(len(samples), levels, float)
    if samples.shape[2] == 1 and samples.size > _FEW_NUMBERS:
        from mmd_scale.data.bandwidth_loops import gap_quantiles

        return gap_quantiles(np.array(samples[..., 0], order="C"), levels)
    return np.array(list(map(_pairwise_quantile, samples, levels)))


def _pairwise_quantile(sample: Array, level: float) -> float:
    """Return a quantile of the non-zero distances between a sample's first rows, pair by pair."""
    from scipy.spatial.distance import pdist

    differing = (sample != sample[0]).any(axis=1)
    rows = sample[:_MOST_ROWS]
    if not differing[:_MOST_ROWS].any():
        rows = np.vstack([rows, sample[differing][:_MOST_ROWS]])
    rows = rows - np.median(sample, axis=0)
    sizes = np.abs(rows).max(axis=1)
    unit = 2.0 ** np.floor(np.log2(np.median(sizes[sizes > 0])))  # so squares do not underflow
    with np.errstate(over="ignore"):
        distances = pdist(np.clip(rows / unit, -SAFE_TO_SQUARE, SAFE_TO_SQUARE))
    return float(unit * np.quantile(distances[distances > 0], level, overwrite_input=True))


def bulk_distances(column: Array, unit: Array | float) -> tuple[Array, Array]:
    """Return the rows' sorted distances from their median, and how many lie short of any void.

    A void is an unusually large jump between successive distances, beyond the nearest 55% of the
    rows. Moving the rows beyond it further away does not change the count. A bulk of equal rows is
    taken to be ``unit`` wide. The rows lie along the last axis.
    """
    distances = np.sort(np.abs(column - np.median(column, axis=-1, keepdims=True)))
    outer = distances[..., math.ceil(_BULK_ROWS * column.shape[-1]) - 1 :]
    floor = np.where(outer[..., :1] > 0, 0.0, np.expand_dims(unit, -1))
    outer = np.maximum(outer, floor)
    jumps = np.diff(np.log(outer), append=np.inf)  # so that there is a void after the last row
    # In a very skewed law even neighbours differ by large factors.
    usual_jump = _median_jump(jumps[..., :-1], outer[..., 1:] > floor)
    least_void = np.maximum(math.log(_VOID), _UNUSUAL_JUMP * usual_jump)
    before_void = (jumps > least_void[..., None]).argmax(axis=-1)
    reach = np.take_along_axis(outer, before_void[..., None], -1)
    return distances, (distances <= reach).sum(axis=-1)


def _median_jump(jumps: Array, counted: Array) -> Array:
    """Return the median of the ``counted`` jumps on the last axis, or 0 if there are under 3."""
    if not jumps.shape[-1]:
        return np.zeros(jumps.shape[:-1])
    count = counted.sum(axis=-1)
    counted_first = np.sort(np.where(counted, jumps, _HUGE))
    median = sorted_quantiles(counted_first, 0.5, 0, np.maximum(count, 1))
    return np.where(count > 2, median, 0.0)


def reported(bandwidth: Array) -> float | Array:
    """Return one number where all columns share a bandwidth, and else the array."""
    return float(bandwidth[0]) if (bandwidth == bandwidth[0]).all() else bandwidth


def sigma(column: Array) -> Any:
    """Return the standard deviation that the robust rule implies, or 0 for a constant.

    The rows lie along the last axis.
    """
    varied = (column != column[..., :1]).any(axis=-1)
    out = np.zeros(column.shape[:-1])
    out[varied] = by_rule("robust", column[varied][..., None])[:, 0] / math.sqrt(2)
    return out[()]
