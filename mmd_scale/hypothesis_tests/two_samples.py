"""Two samples, each of rows or a summary, made ready to be compared."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.data.convert import as_rows
from mmd_scale.data.examples import with_variation
from mmd_scale.data.frames import is_a, is_frame, only_column
from mmd_scale.data.rows import Rows
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.types import LONG_INTEGER, Array

_HEAD = 1024  # the first rows, whose median is near enough to all the others to be their origin


def as_two_samples(x: Any, y: Any, nan_policy: str) -> list[Rows]:
    """Return x and y as rows, and refuse them if their columns do not match.

    That is so if they differ in number, or if a name that both have stands in different places. A
    summary becomes its sample of rows, with the count of all that it stands for.
    """
    x_rows, y_rows = sides = [
        data.sampled() if isinstance(data, Summarised) else as_rows(data, name, nan_policy)
        for data, name in ((x, "x"), (y, "y"))
    ]
    if x_rows.d != y_rows.d:
        raise ValueError(f"x has {x_rows.d} columns and y has {y_rows.d}: they must match")
    x_names, y_names = x_rows.columns or (), y_rows.columns or ()
    pairs = zip(x_names, y_names, strict=False)
    if any(name != other and name in y_names for name, other in pairs):
        raise ValueError(f"x and y hold their columns in another order: {x_names}, {y_names}")
    return sides


def about_one_origin(samples: list[Any]) -> list[Any]:
    """Return two samples less a common origin, where their integers are too large for floats.

    Each column of two tables has its own origin. Sparse columns become dense.
    """
    samples = [_dense(sample) for sample in samples]
    if not all(is_frame(sample) and sample.ndim == 2 for sample in samples):
        arrays = [_as_one_array(sample) for sample in samples]
        moved = _arrays_about_one_origin(arrays)
        return samples if moved is arrays else moved
    x, y = samples
    if len(x.columns) == len(y.columns) == 1:
        pairs = [(x.columns[0], y.columns[0])]
    else:
        pairs = [(name, name) for name in x.columns.intersection(y.columns).drop_duplicates()]
    for x_name, y_name in pairs:
        columns = [x[x_name], y[y_name]]
        if any(column.ndim > 1 for column in columns):  # a repeated name, which is refused later
            continue
        moved = _arrays_about_one_origin(columns)
        if moved is not columns:  # the same list comes back if nothing has moved
            samples = [sample.copy() for sample in samples]
            samples[0][x_name], samples[1][y_name] = moved
    return samples


def _dense(sample: Any) -> Any:
    """Return a table or a column of pandas without sparse types, and anything else as it is."""
    if not is_a(sample, "pandas", "DataFrame", "Series"):
        return sample
    import pandas as pd

    if sample.ndim == 1:
        return sample.sparse.to_dense() if isinstance(sample.dtype, pd.SparseDtype) else sample
    if not any(isinstance(dtype, pd.SparseDtype) for dtype in sample.dtypes):
        return sample
    return pd.concat([_dense(column) for _, column in sample.items()], axis=1)


def _as_one_array(sample: Any) -> Any:
    """Return a table as its only column, or as a matrix if it is of integers and in memory.

    Anything else is returned as it is.
    """
    if not (is_frame(sample) and sample.ndim == 2):
        return sample
    if len(sample.columns) == 1:
        return only_column(sample)
    of_integers = all(dtype.kind in "iu" for dtype in sample.dtypes)
    return sample.to_numpy() if of_integers and is_a(sample, "pandas", "DataFrame") else sample


def _arrays_about_one_origin(samples: list[Any]) -> list[Any]:
    """Return two arrays or series of long integers as floats, less the first one's median.

    The median is that of its first rows. For any other samples, the same list is returned.
    """
    arrays: list[Any] = [np.asarray(each) if isinstance(each, list) else each for each in samples]
    types = [getattr(each, "dtype", np.dtype(float)) for each in arrays]
    if not all(each.kind in "iu" and each.itemsize == 8 for each in types):
        return samples
    if len({np.prod(each.shape[1:]) for each in arrays}) > 1:  # which is refused later
        return samples
    head = arrays[0].dropna().head(_HEAD).tolist() if is_frame(arrays[0]) else arrays[0][:_HEAD]
    head = np.sort(np.asarray(head), axis=0)
    if not len(head):
        return samples
    origin = head[len(head) // 2]
    if np.abs(origin.astype(float)).max() < LONG_INTEGER:
        return samples
    return [_less_origin(each, origin) for each in arrays]


def _less_origin(integers: Any, origin: Any) -> Any:
    """Return an array or a series of long integers as floats, less an origin."""
    # Arrow's integers have no remainder, and with a gap they would be converted through floats.
    plain = integers.fillna(0).astype(f"{integers.dtype.kind}8") if is_frame(integers) else integers
    # The two halves of each number are exact as floats, and so is a small difference.
    high, low = (part.astype(float) for part in np.divmod(origin, 2**32))
    moved = ((plain // 2**32).astype(float) - high) * 2**32 + ((plain % 2**32).astype(float) - low)
    return moved.mask(integers.isna()) if is_frame(integers) else moved


def pooled(sides: list[Rows]) -> Array:
    """Return one subsample of both samples, interleaved in proportion to their sizes."""
    both = np.concatenate([rows.subsample for rows in sides])
    if (both == both[0]).all():  # a bandwidth needs some rows that differ
        sides = [with_variation(rows) for rows in sides]
    rank = np.concatenate([(np.arange(len(rows.subsample)) + 0.5) / rows.count for rows in sides])
    both = np.concatenate([rows.subsample for rows in sides])
    return both[np.argsort(rank, kind="stable")[:SUBSAMPLE]]
