"""Reading a zarr array as a Dask array, with NaN for missing values."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.errors import warn

if TYPE_CHECKING:
    import dask.array as da
    import zarr

#: The size that a stored array's small chunks are joined to: 16 MB, which dwarfs a task's cost.
CHUNK_BYTES = 2**24


def from_zarr(stored: zarr.Array) -> da.Array:
    """Return a Dask array of whole stored chunks, decoded if xarray wrote it.

    An array that is empty or has no axes is returned as a NumPy array.
    """
    import dask.array as da

    if not stored.ndim or not stored.size:
        return stored[...]
    coding = zarr_coding(stored)
    stored_rows = stored.chunks[0]
    row_bytes = 8 * int(np.prod(stored.shape[1:]))  # as float64
    chunk_rows = stored_rows * max(1, CHUNK_BYTES // (stored_rows * row_bytes))
    lazy = da.from_array(stored, chunks=(chunk_rows, *stored.shape[1:]), name=False, asarray=True)
    warn_of_unwritten_chunks(stored)
    own_fill = _own_fill(stored)
    if own_fill and own_fill != coding["_FillValue"]:  # xarray takes one fill value
        lazy = da.where(lazy == own_fill, np.asarray(coding["_FillValue"], lazy.dtype), lazy)
    if not coding:
        return lazy
    import xarray as xr

    variable = xr.Variable([str(k) for k in range(lazy.ndim)], lazy, coding)
    return xr.decode_cf(xr.Dataset({"values": variable}), decode_timedelta=False)["values"].data


def zarr_coding(stored: zarr.Array) -> dict[str, Any]:
    """Return the attributes by which xarray would mask, scale or date the array's numbers."""
    keys = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "units"
    coding = {key: stored.attrs[key] for key in keys if key in stored.attrs}
    if " since " not in str(coding.get("units")):
        coding.pop("units", None)
    fill = coding.get("_FillValue")
    if isinstance(fill, str):
        coding["_FillValue"] = _number_in(fill)
    if _own_fill(stored):
        coding.setdefault("_FillValue", _own_fill(stored))
    return coding


def _own_fill(stored: zarr.Array) -> float | None:
    """Return the value in an array's cells that were never written, if it marks them as missing.

    NaN needs no mark, and 0 is zarr's default and a real count.
    """
    fill = stored.metadata.fill_value if stored.dtype.kind in "iuf" else None
    return fill if fill and not np.isnan(fill) else None


def unwritten(stored: zarr.Array, chunks: Any) -> da.Array | None:
    """Return a lazy mask of the cells that an array's own fill value marks, or None if none can."""
    import dask.array as da

    fill = _own_fill(stored)
    return None if fill is None else da.from_array(stored, chunks, name=False, asarray=True) == fill


def _number_in(text: str) -> float:
    """Return a fill value that is written out, or as xarray's base 64 of a float's bytes."""
    if text.endswith("="):
        return float(np.frombuffer(base64.b64decode(text), "<f8")[0])
    return float(text)


def warn_of_unwritten_chunks(stored: zarr.Array) -> None:
    """Warn if some of an array's chunks were never written, unless its fill value is NaN.

    zarr also leaves out a chunk whose values all equal the fill value. Real counts can all be 0,
    so with that fill value the chunks count as data.
    """
    fill = stored.fill_value
    if stored.dtype.kind not in "iuf" or fill is None or np.isnan(fill):
        return
    absent = stored.nchunks - stored.nchunks_initialized
    if absent > 0:
        are_missing = fill or zarr_coding(stored).get("_FillValue") == fill
        warn(
            f"{absent:,} of the zarr array's {stored.nchunks:,} chunks were never written, or hold "
            f"only its fill value, {fill:g}. They "
            + ("count as missing" if are_missing else f"are read as {fill:g}")
        )
