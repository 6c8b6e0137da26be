"""Readers of .npy files and zarr stores."""

from __future__ import annotations

import functools
import math
import os
import uuid
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.convert import as_matrix
from mmd_scale.data.zarr_arrays import (
    CHUNK_BYTES,
    from_zarr,
    unwritten,
    warn_of_unwritten_chunks,
    zarr_coding,
)
from mmd_scale.errors import warn
from mmd_scale.files.columns import HEAD_ROWS, Column, Request, by_default, check_width, find
from mmd_scale.runtime import locations
from mmd_scale.types import FLOAT_BYTES, Array, MaybeLazyArray

if TYPE_CHECKING:
    import xarray as xr
    import zarr

#: A file of at most this many numbers, which take 32 MB, is read at once.
IN_MEMORY = 2**22


def stacked(
    loaders: Sequence[Callable[[], Array]], lengths: Sequence[int], d: int
) -> MaybeLazyArray:
    """Return the loaders' blocks of rows as one matrix, which is lazy unless it is small."""
    if sum(lengths) * d <= IN_MEMORY:
        return np.concatenate([np.empty((0, d)), *(load() for load in loaders)])
    import dask.array as da

    name = f"read-{uuid.uuid4().hex}"
    graph = {(name, i, 0): (load,) for i, load in enumerate(loaders)}
    return da.Array(graph, name, (tuple(lengths), (d,)), meta=np.empty((0, 0)))


def from_npy(path: str, label: str, request: Request) -> tuple[Any, list[str] | None]:
    """Return the matrix in a .npy file, and the columns' names if the request chose any."""
    system, inner = locations.filesystem(path)
    with system.open(inner) as stream:
        try:
            major = np.lib.format.read_magic(stream)[0]
            read_header = getattr(np.lib.format, f"read_array_header_{min(major, 2)}_0")
            shape, by_column, dtype = read_header(stream)
        except ValueError as error:
            raise ValueError(f"{label} is truncated, or no .npy file: {error}") from None
        offset = stream.tell()
    if dtype.kind not in "biuf":
        raise ValueError(f"{label} holds {dtype}, not real numbers. A pickle is never loaded")
    if len(shape) not in (1, 2):
        raise ValueError(f"{label} must have shape (n,) or (n, d), not {shape}")
    if system.size(inner) < offset + math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{label} is truncated: it is too short for the shape {shape}")
    n, d = (*shape, 1)[:2]
    check_width(d, label)
    step = max(1, CHUNK_BYTES // (FLOAT_BYTES * max(d, 1)))
    spans = [(start, min(step, n - start)) for start in range(0, n, step)]
    block = functools.partial(_npy_block, path, offset, dtype, n, d, by_column)
    loaders = [functools.partial(block, start, length) for start, length in spans]
    matrix = stacked(loaders, [length for _, length in spans], d)
    return _by_position(matrix, label, request)


def _npy_block(
    path: str, offset: int, dtype: Any, n: int, d: int, by_column: bool, start: int, count: int
) -> Array:
    """Return ``count`` rows, from row ``start`` on, of the (n, d) matrix in a .npy file.

    Its values begin at the byte ``offset``, and are in Fortran's order if ``by_column``.
    """
    system, inner = locations.filesystem(path)

    def numbers(first: int, size: int) -> Array:
        begin = offset + first * dtype.itemsize
        raw = system.cat_file(inner, start=begin, end=begin + size * dtype.itemsize)
        return np.asarray(np.frombuffer(raw, dtype), float)

    if by_column:
        return np.column_stack([numbers(k * n + start, count) for k in range(d)])
    return numbers(start * d, count * d).reshape(count, d)


def _by_position(
    matrix: MaybeLazyArray, label: str, request: Request
) -> tuple[Any, list[str] | None]:
    """Return the columns that the request names by number, from 1, or all if it names none."""
    if not request.named:
        return matrix, None
    columns = [Column(str(k + 1), "number") for k in range(matrix.shape[1])]
    return matrix[:, [find(name, columns, label) for name in request.named]], request.named


def from_store(path: str, label: str, request: Request) -> tuple[Any, list[str] | None]:
    """Return a matrix and its columns' names, from a zarr array or the variables of a group.

    A group is decoded by xarray. The names are None for a plain array that is read whole.
    """
    import zarr

    from mmd_scale.runtime import zarr_stores

    node = zarr.open(zarr_stores.at(path), mode="r")
    if isinstance(node, zarr.Array):
        may_need_decoding = zarr_coding(node) or node.metadata.zarr_format == 2
        if not (may_need_decoding and _in_a_dataset(path, node)):
            return _by_position(as_matrix(from_zarr(node), label)[0], label, request)
        path, variable = path.rsplit("/", 1)
        return _read_variables(_open_dataset(path)[[variable]], {variable: node}, label, request)
    return _read_variables(_open_dataset(path), node, label, request)


def is_lone_array(path: str) -> bool:
    """Return whether a zarr store is one array, and not a group of named ones."""
    import zarr

    from mmd_scale.runtime import zarr_stores

    return isinstance(zarr.open(zarr_stores.at(path), mode="r"), zarr.Array)


def _in_a_dataset(path: str, array: zarr.Array) -> bool:
    """Return whether a zarr array has named dimensions and lies in a group, as xarray's do."""
    named = "_ARRAY_DIMENSIONS" in array.attrs or getattr(array.metadata, "dimension_names", None)
    parent = os.path.dirname(path)
    return bool(named) and any(locations.exists(f"{parent}/{m}") for m in ("zarr.json", ".zgroup"))


def _open_dataset(path: str) -> xr.Dataset:
    """Return a zarr group as a lazy xarray Dataset. Refuse a group that xarray did not write."""
    import xarray as xr

    from mmd_scale.runtime import zarr_stores

    try:
        return xr.open_zarr(  # no fit needs a calendar
            zarr_stores.at(path), consolidated=False, decode_times=False, decode_timedelta=False
        )
    except KeyError:
        raise ValueError(
            f"{path} is a plain zarr group: give the path of one array in it"
        ) from None


def _read_variables(
    dataset: xr.Dataset, stored: Any, label: str, request: Request
) -> tuple[Any, list[str] | None]:
    """Return a dataset's chosen variables as one Dask matrix, and the names of its columns.

    ``stored`` gives each variable's zarr array by its name.
    """
    import dask.array as da

    matrices, labels = [], []
    for variable in _chosen_variables(dataset, label, request):
        if _as_column(dataset, variable.name).kind == "date":
            raise ValueError(f"{label}: the variable {variable.name!r} holds dates, not numbers")
        if variable.encoding.get("_FillValue") == 0:
            warn(
                f"{label}: the fill value of {variable.name!r} is 0, so xarray takes its zeros for "
                "missing values. If they are data, write the array with no fill value"
            )
        warn_of_unwritten_chunks(stored[variable.name])
        gaps = unwritten(stored[variable.name], variable.chunks or "auto")
        if gaps is not None:  # found in the stored numbers, since xarray has scaled its own
            variable = variable.where(variable.copy(data=~gaps))
        matrix, column_names = as_matrix(variable.chunk(variable.chunksizes), repr(variable.name))
        matrices.append(matrix)
        if variable.ndim == 1:
            labels.append(variable.name)
        else:
            labels += [
                f"{variable.name}[{k}]" for k in column_names or range(1, 1 + matrix.shape[1])
            ]
    joined = da.concatenate(matrices, axis=1)
    chunk_rows = max(joined.chunks[0][0], 1)
    chunks_to_join = max(1, CHUNK_BYTES // (FLOAT_BYTES * chunk_rows * len(labels)))
    return joined.rechunk((chunk_rows * chunks_to_join, -1)), labels


def _chosen_variables(dataset: Any, label: str, request: Request) -> list[Any]:
    """Return the variables that a request names, after the numeric ones if it names no data."""
    columns = [_as_column(dataset, name) for name in dataset.variables]
    names = request.named
    if not request.columns:
        for k, column in enumerate(columns):
            if column.kind == "number":
                columns[k] = column._replace(head=dataset[column.name][:HEAD_ROWS].values.ravel())
        names = [columns[k].name for k in by_default(columns, request, label)] + names
    chosen = [dataset[columns[find(name, columns, label)].name] for name in names]
    if len({variable.dims[:1] for variable in chosen}) > 1:
        raise ValueError(
            f"{label}: {', '.join(names)} differ in their first dimension: give --column"
        )
    if request.covariates and chosen[0].ndim > 1:
        raise ValueError(f"{label}: the response {names[0]!r} must have one dimension")
    return chosen


def _as_column(dataset: Any, name: str) -> Column:
    """Return a dataset's variable as a Column. All that cannot be data counts as text."""
    variable = dataset[name]
    if variable.dtype.kind not in "iuf" or variable.ndim not in (1, 2):
        return Column(name, "text")
    if " since " in str(variable.attrs.get("units")):  # as the CF conventions write dates
        return Column(name, "date")
    return Column(name, "index" if name in dataset.coords else "number")
