"""Conversion of the user's arrays and tables to Rows."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np

from mmd_scale.data.frames import as_floats, as_pandas, is_a, is_frame
from mmd_scale.data.rows import SMALL, Cleaner, Passes, Rows
from mmd_scale.data.side_by_side import SideBySide, joined
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.zarr_arrays import from_zarr
from mmd_scale.errors import one_of
from mmd_scale.types import Array, Frame, MaybeLazyArray

if TYPE_CHECKING:
    import pandas as pd

# Neighbouring small Dask chunks are joined into chunks of at most this many numbers. The work on
# this many takes about ten times as long as Dask's overhead for a task.
_MOST_JOINED_NUMBERS = 2**20
# Joining chunks leaves at least this many, so that there are tasks to share among the workers.
_LEAST_PARTS = 64


class Labelled(NamedTuple):
    """A NumPy or Dask matrix with the names of its columns."""

    values: Any
    columns: tuple[str, ...] | None


def as_rows(
    data: Any, name: str = "data", nan_policy: str = "raise", reads: int = 0, **cleaning: Any
) -> Rows:
    """Return the data as Rows. Its type and shape are checked here, and its values by each pass.

    ``reads`` is how often the source has been read already. Other keywords go to the Cleaner.
    Data that is already Rows keeps its own Cleaner, so ``name``, ``nan_policy``, ``reads`` and
    those keywords have no effect on it. Its count of passes starts again from 0.
    """
    one_of("nan_policy", nan_policy, ("raise", "omit"))
    if isinstance(data, Rows):
        return replace(data, passes=Passes())
    array, columns = as_matrix(data, name)
    cleaner = Cleaner(name, nan_policy == "omit", **cleaning)
    passes = Passes(reads)
    details: dict[str, Any] = {"cleaner": cleaner, "columns": columns, "passes": passes}
    if isinstance(array, np.ndarray | SideBySide):
        return Rows.of(array, **details)
    if array.size <= SMALL:  # false for an unknown size
        passes.count += 1
        return Rows.of(joined(array).compute(), copied=True, **details)
    row_count_known = not np.isnan(array.shape[0])
    lengths = _joined_lengths(array.chunks[0], array.shape[1]) if row_count_known else None
    if lengths and len(lengths) < array.numblocks[0]:
        array = joined(array).rechunk({0: tuple(lengths)}, method="tasks")
    d = array.shape[1] - len(cleaner.row_metadata)
    # A dataframe's graph is optimised already, and a second round can drop its inputs.
    parts = array.to_delayed(optimize_graph=lengths is not None)
    return Rows(list(parts.ravel()), d, lengths, **details)


def _joined_lengths(lengths: Sequence[int], width: int) -> list[int]:
    """Return the chunks' numbers of rows after runs of small ones are joined.

    ``width`` is the number of columns.
    """
    longest = min(_MOST_JOINED_NUMBERS // width, sum(lengths) // _LEAST_PARTS)
    merged = [0]
    for length in lengths:
        if merged[-1] and merged[-1] + length > longest:
            merged.append(0)
        merged[-1] += length
    return merged


def as_matrix(data: Any, name: str) -> tuple[Any, tuple[str, ...] | None]:
    """Return a real NumPy or Dask array of shape (n, d), and the names of its columns or None.

    Each chunk of a Dask array holds whole rows. A ``SideBySide`` is returned as it is. ``name`` is
    what messages call the data.
    """
    data = as_pandas(data)
    columns = column_labels(data)
    data = data.values if isinstance(data, Labelled) else data
    if isinstance(data, SideBySide):
        return data, columns
    if isinstance(data, Summarised):
        raise TypeError(f"{name} is a summary, and this needs the rows themselves")
    if is_a(data, "xarray", "Dataset", "DataTree"):
        raise TypeError(f"{name} is a whole dataset: pass one of its variables")
    data = _as_array(data, name)
    if data.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {data.dtype}")
    if data.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n,) or (n, d), not {data.shape}")
    if 0 in data.shape:
        raise ValueError(f"{name} is empty: its shape is {data.shape}")
    if data.ndim == 1:
        return data[:, None], columns
    if np.isnan(data.shape[1]):
        raise ValueError(f"{name} has an unknown number of columns: call compute_chunk_sizes()")
    if not isinstance(data, np.ndarray) and data.numblocks[1] > 1:
        data = data.rechunk({1: -1})
    return data, columns


def _as_array(data: Any, name: str) -> MaybeLazyArray:
    """Return data as a NumPy array, or as a Dask array if it is lazy. Masked values are NaN."""
    if is_a(data, "xarray", "DataArray"):
        only_on_disk = not (data.chunks or data.variable._in_memory)
        data = data.chunk({}).data if only_on_disk else data.data
    if is_frame(data):
        data = _frame_as_floats(data.to_frame() if data.ndim == 1 else data, name)
    elif is_a(data, "zarr", "Array"):
        data = from_zarr(data)
    if not is_a(data, "dask.array", "Array"):
        return _in_memory(data, name)
    if isinstance(data._meta, np.ma.MaskedArray):
        return sys.modules["dask.array"].ma.filled(data.astype(float), np.nan)
    return data


def column_labels(data: Any) -> tuple[str, ...] | None:
    """Return the names of the columns of a table, a DataArray or a ``Labelled``, if it has any."""
    if isinstance(data, Labelled):
        return data.columns
    if is_a(data, "xarray", "DataArray") and data.ndim == 2 and data.dims[1] in data.coords:
        return tuple(map(str, data[data.dims[1]].values))
    if is_frame(data):
        return tuple(map(str, (data.to_frame() if data.ndim == 1 else data).columns))
    return None


def _frame_as_floats(frame: Frame, name: str) -> MaybeLazyArray:
    """Return a pandas table as a NumPy matrix of floats, or a Dask table as a Dask matrix."""
    numeric = all(dtype.kind in "biuf" for dtype in frame.dtypes)
    if dask.is_dask_collection(frame):
        _frame_as_floats(frame._meta, name)  # which refuses dates before any work
        meta = frame._meta.astype(float)
        floats = frame.astype(float) if numeric else frame.map_partitions(_floats, name, meta=meta)
        return floats.to_dask_array()
    return (frame if numeric else _floats(frame, name)).to_numpy(np.float64, na_value=np.nan)


def _floats(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return a pandas table with each column converted by ``as_floats``."""
    import pandas as pd

    columns = [as_floats(column, f"column {str(key)!r} of {name}") for key, column in frame.items()]
    return pd.DataFrame(np.column_stack(columns), frame.index, frame.columns)


def _in_memory(data: Any, name: str) -> Array:
    """Return data as a NumPy array, with masked values, objects, text and durations as floats."""
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError(
            f"{name} must be an array or a dataframe, not a path or text: read a file first, and "
            "give a formula as formula="
        )
    if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biufmOU":
        floats = np.full(data.shape, np.nan)
        floats[~np.ma.getmaskarray(data)] = _in_memory(data.compressed(), name)
        return floats
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None
    if array.dtype.kind == "m":
        return as_floats(array.ravel(), name).reshape(array.shape)
    if array.dtype.kind not in "OU":
        return array
    return as_floats(array.astype(object).ravel(), name).reshape(array.shape)
