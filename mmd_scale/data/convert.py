"""From whatever the user holds to Rows."""

from __future__ import annotations

import base64
import numbers
import sys
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any, NamedTuple

import dask
import numpy as np

from mmd_scale.data.frames import as_pandas, is_a, is_frame
from mmd_scale.data.rows import SMALL, Cleaner, Passes, Rows
from mmd_scale.data.summarised import Summarised
from mmd_scale.errors import one_of
from mmd_scale.types import Array

#: The size that a stored array's small chunks are joined to.
CHUNK_BYTES = 2**24
_LEAST_PARTS = 64


class Labelled(NamedTuple):
    """A NumPy or Dask matrix with the names of its columns.

    Where some are a factor's indicators, ``levels`` has the table's columns that they came from.
    """

    values: Any
    columns: tuple[str, ...] | None
    levels: dict[str, list[str] | None] | None = None


def as_rows(
    data: Any, name: str = "data", nan_policy: str = "raise", reads: int = 0, **cleaning: Any
) -> Rows:
    """Check the type and the shape; the values are checked by each pass.

    ``reads`` is how often the source has been read already. The rest is for the Cleaner.
    """
    one_of("nan_policy", nan_policy, ("raise", "omit"))
    if isinstance(data, Rows):
        return replace(data, passes=Passes())
    array, columns = as_matrix(data, name)
    cleaner, passes = Cleaner(name, nan_policy == "omit", **cleaning), Passes(reads)
    details: dict[str, Any] = {"cleaner": cleaner, "columns": columns, "passes": passes}
    if isinstance(array, np.ndarray):
        return Rows.of(array, **details)
    if array.size <= SMALL:  # false for an unknown size
        passes.count += 1
        return Rows.of(np.asarray(array.compute()), copied=True, **details)
    lengths = None if np.isnan(array.shape[0]) else _fused(array.chunks[0], array.shape[1])
    if lengths and len(lengths) < array.numblocks[0]:
        array = array.rechunk({0: tuple(lengths)}, method="tasks")
    d = array.shape[1] - len(cleaner.riders)
    # A dataframe's graph is optimised already, and a second round can drop its inputs.
    parts = array.to_delayed(optimize_graph=lengths is not None)
    return Rows(list(parts.ravel()), d, lengths, **details)


def _fused(lengths: Sequence[int], width: int) -> list[int]:
    """Runs of small chunks as one, since a task costs as much as a hundred thousand numbers."""
    least, fused = min(CHUNK_BYTES // 16 // width, sum(lengths) // _LEAST_PARTS), [0]
    for length in lengths:
        if fused[-1] and fused[-1] + length > least:
            fused.append(0)
        fused[-1] += length
    return fused


def as_matrix(data: Any, name: str) -> tuple[Any, tuple[str, ...] | None]:
    """A real NumPy or Dask array of shape (n, d), whole rows to a chunk, and its column names."""
    data, columns = data[:2] if isinstance(data, Labelled) else (as_pandas(data), None)
    if isinstance(data, Summarised):
        raise TypeError(f"{name} is a summary, and this needs the rows themselves")
    if is_a(data, "xarray", "Dataset", "DataTree"):
        raise TypeError(f"{name} is a whole dataset: pass one of its variables")
    if is_a(data, "xarray", "DataArray"):
        if data.ndim == 2 and data.dims[1] in data.coords:
            columns = tuple(map(str, data[data.dims[1]].values))
        data = data.data if data.chunks or data.variable._in_memory else data.chunk({}).data
    if is_frame(data):
        frame = data.to_frame() if data.ndim == 1 else data
        columns = tuple(map(str, frame.columns))
        for column, dtype in zip(columns, frame.dtypes, strict=True):
            if dtype.kind not in "biuf" and not str(dtype).startswith("decimal"):
                raise TypeError(f"column {column!r} of {name} holds {dtype}, not real numbers")
        if dask.is_dask_collection(frame):
            data = frame.astype("float64").to_dask_array()
        else:
            data = frame.to_numpy(np.float64, na_value=np.nan)
    elif is_a(data, "zarr", "Array"):
        data = from_zarr(data)
    if is_a(data, "dask.array", "Array"):
        if isinstance(data._meta, np.ma.MaskedArray):
            data = sys.modules["dask.array"].ma.filled(data.astype(float), np.nan)
    else:
        data = _in_memory(data, name)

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


def from_zarr(stored: Any) -> Any:
    """A zarr array as a Dask array of whole stored chunks, decoded if xarray wrote it."""
    import dask.array as da

    if not stored.ndim or not stored.size:
        return stored[...]
    rows = stored.chunks[0]
    row_bytes = 8 * int(np.prod(stored.shape[1:]))
    rows *= max(1, CHUNK_BYTES // (rows * row_bytes))
    lazy = da.from_array(stored, chunks=(rows, *stored.shape[1:]), name=False, asarray=True)
    if not (coding := zarr_coding(stored)):
        return lazy
    import xarray as xr

    variable = xr.Variable([str(k) for k in range(lazy.ndim)], lazy, coding)
    return xr.decode_cf(xr.Dataset({"values": variable}))["values"].data


def zarr_coding(stored: Any) -> dict[str, Any]:
    """The attributes by which xarray would mask, scale or date the array's numbers."""
    keys = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "units"
    coding = {key: stored.attrs[key] for key in keys if key in stored.attrs}
    if " since " not in str(coding.get("units")):
        coding.pop("units", None)
    if isinstance(fill := coding.get("_FillValue"), str):  # format 3 keeps a float's bytes
        coding["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0]
    # Format 2 keeps it as the array's own. Without xarray, 0 there is only zarr's default.
    own = stored.metadata.fill_value if stored.metadata.zarr_format == 2 else None
    if own is not None and own == own and (own or "_ARRAY_DIMENSIONS" in stored.attrs):
        coding["_FillValue"] = own
    return coding


def _in_memory(data: Any, name: str) -> Array:
    if isinstance(data, str | bytes) or hasattr(data, "__fspath__"):
        raise TypeError(f"{name} must be an array or a dataframe, not a path: read the file first")
    if isinstance(data, np.ma.MaskedArray) and data.dtype.kind in "biuf":
        return np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of one length: {error}") from None
    if array.dtype != object:
        return array
    for value in array.flat:
        if value is not None and not isinstance(value, numbers.Real | Decimal):
            raise TypeError(f"{name} must hold real numbers, not {type(value).__name__}")
    return array.astype(float)
