"""Small operations on arrays whose first axis is of groups, or of thetas."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from mmd_scale.types import Array

#: The most numbers that a temporary array should hold: 4 MB, which stays in a cache.
BUDGET = 2**19
#: A normal law's standard deviation over its median absolute deviation.
MAD_TO_DEVIATION = 1.4826
#: Near the least float. It keeps a divisor or a logarithm's argument from 0, and changes no other.
TINY = 1e-300
#: The like for a size that will be squared, or multiplied by another such size.
TINY_ROOT = 1e-150

Fields = TypeVar("Fields", bound=tuple[Any, ...])


def cuts(count: int, each: float) -> Iterator[slice]:
    """Yield slices that cut ``count`` items into pieces of at most ``BUDGET`` numbers.

    One item takes ``each`` numbers. A piece has at least one item, however large that is.
    """
    length = max(1, int(BUDGET // each))
    return (slice(i, i + length) for i in range(0, count, length))


def thinning(count: int, most: int) -> slice:
    """Return the slice that takes at most ``most`` of ``count`` items, evenly spaced."""
    return slice(None, None, math.ceil(count / most))


def take_each(fields: Fields, which: Any) -> Fields:
    """Return a named tuple of arrays with each indexed by ``which``. None adds a first axis."""
    return type(fields)(*(np.asarray(each)[which] for each in fields))


def put_each(fields: Fields, which: Array, others: Fields) -> Fields:
    """Return a copy of a named tuple of arrays, with the ``others`` put at the index ``which``."""
    copies = [np.array(each) for each in fields]
    for copy, other in zip(copies, others, strict=True):
        copy[which] = other
    return type(fields)(*copies)


def pick(values: Array, places: Array) -> Array:
    """Return each group's entries at its own places, which index the second axis."""
    groups = np.arange(len(values)).reshape(-1, *[1] * (places.ndim - 1))
    return values[groups, places]


def first_places(mask: Array, most: int) -> tuple[Array, Array]:
    """Return the first places at which each group's mask is set, and the mask at those places.

    Every group gets as many places as the one that has most, up to ``most``. A group with fewer
    is padded with places at which its mask is not set.
    """
    places = np.argsort(~mask, axis=1, kind="stable")[:, : min(mask.sum(axis=1).max(), most)]
    return places, pick(mask, places)


def histogram(bins: Array, masses: Array, size: int) -> Array:
    """Return each group's mass in each of ``size`` bins, from its rows' bins and masses."""
    places = bins + size * np.arange(len(bins))[:, None]
    return np.bincount(places.ravel(), masses.ravel(), size * len(bins)).reshape(-1, size)


def distinct_counts(values: Array, used: Array) -> Array:
    """Return how many different values the ``used`` entries have, along the last axis."""
    ordered = np.sort(np.where(used, values, np.nan))
    return (np.diff(ordered) > 0).sum(axis=-1) + used.any(axis=-1)


def nan_to_num(values: Any, **replacements: Any) -> Array:
    """Return ``np.nan_to_num`` of an array, but quickly and without a copy if it is all finite."""
    values = np.asarray(values)
    return values if np.isfinite(values).all() else np.nan_to_num(values, **replacements)


def median(values: Array, axis: int = -1, keepdims: bool = False) -> Array:
    """Return ``np.median``, in a fifth of its time for few values. They must hold no NaN."""
    ordered = np.sort(values, axis)
    count = ordered.shape[axis]
    lower, upper = (ordered.take([k], axis) for k in ((count - 1) // 2, count // 2))
    middle = lower / 2 + upper / 2
    return middle if keepdims else middle.squeeze(axis)


def sums_by_code(codes: Array, size: int, columns: Iterable[Array]) -> Array:
    """Return each column's sums over the rows of each code under ``size``, as (size, columns)."""
    return np.array([np.bincount(codes, column, size) for column in columns]).T


def diagonal(matrices: Array) -> Array:
    return matrices.diagonal(axis1=-2, axis2=-1)


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def times_vector(matrices: Array, vectors: Array) -> Array:
    """Return each matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def sorted_quantiles(
    ordered: Array, levels: Any, start: Array | int = 0, stop: Array | int | None = None
) -> Array:
    """Return ``np.quantile`` along the last axis, on which the numbers are already sorted.

    The axes of ``levels`` come first in the result. Only the entries ``start:stop`` of each sorted
    list count, and either end may be an array with an index for each list.
    """
    lists = ordered.reshape(-1, ordered.shape[-1])
    zeros = np.zeros(ordered.shape[:-1], int)
    last = (zeros + (ordered.shape[-1] if stop is None else stop) - 1).ravel()
    first = np.minimum((zeros + start).ravel(), last)
    places = first + np.asarray(levels).reshape(-1, 1) * (last - first)
    below = places.astype(int)
    each_list = np.arange(len(lists))
    low, high = lists[each_list, below], lists[each_list, np.minimum(below + 1, last)]
    between = low + (places - below) * (high - low)
    return between.reshape((*np.shape(levels), *ordered.shape[:-1]))


def quantiles(values: Array, levels: Any) -> Array:
    """Return ``np.quantile`` along the last axis, in a third of its time for few numbers."""
    return sorted_quantiles(np.sort(values), levels)


def weighted_quantile(values: Array, masses: Array, level: float) -> Array:
    """Return each group's quantile of the values that have mass, or 0 if none has."""
    order = np.argsort(values, axis=1)
    totals = pick(masses, order).cumsum(axis=1)
    place = (totals >= level * totals[:, -1:]).argmax(axis=1)
    return np.where(totals[:, -1] > 0, pick(pick(values, order), place), 0.0)


def spread_evenly(start: int, count: int) -> Array:
    """Return a number from 0 to 1 for each of ``count`` rows, of which the first is row ``start``.

    The rows whose number is under some share are an even sample of that share. The numbers are the
    fractional parts of multiples of the golden ratio, which follow no period of the rows.
    """
    multiples = (start + np.arange(count)) * ((5**0.5 - 1) / 2)
    return multiples - np.floor(multiples)
