"""Reading a zarr array as a Dask array, with NaN for missing values."""

from __future__ import annotations

import base64
import functools
from typing import Any

import numpy as np

from mmd_scale.errors import warn
from mmd_scale.types import Array

#: The size that a stored array's small chunks are joined to: 16 MB, which dwarfs a task's cost.
CHUNK_BYTES = 2**24


def from_zarr(stored: Any) -> Any:
    """Return a Dask array of whole stored chunks, decoded if xarray wrote it.

    An array that is empty or has no axes is returned as a NumPy array.
    """
    import dask.array as da

    if not stored.ndim or not stored.size:
        return stored[...]
    chunk_rows = stored.chunks[0]
    coding = zarr_coding(stored)
    chunk_rows *= max(1, CHUNK_BYTES // (chunk_rows * 8 * int(np.prod(stored.shape[1:]))))
    lazy = da.from_array(stored, chunks=(chunk_rows, *stored.shape[1:]), name=False, asarray=True)
    if "_FillValue" not in coding:
        lazy = _without_unwritten_chunks(stored, lazy)
    if not coding:
        return lazy
    import xarray as xr

    variable = xr.Variable([str(k) for k in range(lazy.ndim)], lazy, coding)
    return xr.decode_cf(xr.Dataset({"values": variable}), decode_timedelta=False)["values"].data


def zarr_coding(stored: Any) -> dict[str, Any]:
    """Return the attributes by which xarray would mask, scale or date the array's numbers."""
    keys = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "units"
    coding = {key: stored.attrs[key] for key in keys if key in stored.attrs}
    if " since " not in str(coding.get("units")):
        coding.pop("units", None)
    fill = coding.get("_FillValue")
    if isinstance(fill, str):  # format 3 keeps a float's bytes
        coding["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0]
    # Format 2 keeps it as the array's own. But 0 is zarr's default there, and a real count.
    array_fill = stored.metadata.fill_value if stored.metadata.zarr_format == 2 else None
    if array_fill and array_fill == array_fill:  # neither 0 nor NaN
        coding["_FillValue"] = array_fill
    return coding


def _without_unwritten_chunks(stored: Any, lazy: Any) -> Any:
    """Return an array with NaN in the chunks that were never written, and say so.

    zarr also leaves out a chunk whose values all equal the fill value. Real counts can all be 0,
    so with that fill value the chunks are kept.
    """
    fill = stored.fill_value
    if stored.dtype.kind not in "iuf" or fill is None or fill != fill:  # the last is NaN
        return lazy
    absent = stored.nchunks - stored.nchunks_initialized
    if absent <= 0:
        return lazy
    warn(
        f"{absent:,} of the zarr array's {stored.nchunks:,} chunks were never written, or hold "
        f"only its fill value, {fill:g}. They "
        + ("count as missing" if fill else "are read as zeros")
    )
    if not fill:
        return lazy
    blank = functools.partial(_blank_if_filled, fill)
    return lazy.rechunk(stored.chunks).map_blocks(blank, dtype=float).rechunk(lazy.chunks)


def _blank_if_filled(fill: Any, chunk: Array) -> Array:
    """Return a chunk as floats, which are all NaN if it holds nothing but the fill value."""
    return np.full(chunk.shape, np.nan) if (chunk == fill).all() else chunk.astype(float)
