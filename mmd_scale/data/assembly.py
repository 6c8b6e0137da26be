"""Columns from several sources, side by side as one matrix of numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmd_scale.data import alignment
from mmd_scale.data.convert import Labelled, as_matrix
from mmd_scale.data.frames import as_pandas, as_series, is_a, is_frame, only_column
from mmd_scale.data.side_by_side import SideBySide, joined
from mmd_scale.types import EXACT_IN_A_FLOAT, Array, MaybeLazyArray

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd


class Columns(NamedTuple):
    """A source of columns. ``encode`` turns any piece of it into ``width`` columns of numbers.

    ``name`` and ``labels`` are what messages call the source and each of its columns. If ``source``
    was converted and so lost its index or coordinates, ``original`` is what the user gave.
    """

    name: str
    source: Any
    encode: Callable[[Any], Array]
    width: int
    labels: Sequence[str]
    original: Any = None


def numbers(name: str, source: Any, width: int | None = None) -> Columns:
    """Return Columns for a numeric source. It must have ``width`` columns, if that is given."""
    source = as_pandas(source)
    matrix, names = as_matrix(source[:1] if is_a(source, "pandas", "DataFrame") else source, name)
    if width not in (None, matrix.shape[1]):
        raise ValueError(
            f"{name} must be one column, with a value for each row, not {matrix.shape[1]}"
        )
    width = matrix.shape[1]
    labels = [f"column {k!r} of {name}" for k in names or range(width)] if width > 1 else [name]
    if is_frame(source):
        return Columns(name, source, functools.partial(_numbers, name), width, labels)
    return Columns(name, matrix, np.asarray, width, labels, source)


def _numbers(name: str, piece: pd.DataFrame | pd.Series) -> Array:
    return as_matrix(piece, name)[0]


def labels(name: str, source: Any) -> Columns:
    """Return Columns that encode labels of any type as numbers, equal where the labels are."""
    original = source = as_pandas(source.values if isinstance(source, Labelled) else source)
    source = source.data if is_a(source, "xarray", "DataArray") else source
    if is_a(source, "zarr", "Array"):
        source = as_matrix(source, name)[0] if source.dtype.kind in "biuf" else source[...]
    listed = isinstance(source, list | tuple | range | np.ma.MaskedArray)
    if listed or is_a(source, "pandas", "Index", "Categorical"):
        source = as_series(source).array
    if not hasattr(source, "shape") or not source.ndim or tuple(source.shape[1:]) not in ((), (1,)):
        raise ValueError(f"{name} must be one column, with a label for each row")
    if is_a(source, "dask.array", "Array") and source.ndim == 1:
        source = source[:, None]
    return Columns(name, source, _label_numbers, 1, [name], None if is_frame(source) else original)


def _label_numbers(piece: Any) -> Array:
    """Return labels as floats, of shape (rows, 1), with NaN for a missing label.

    A number under 2**53 in size stays as it is. Any other label becomes 53 bits of a hash.
    """
    import pandas as pd

    piece = only_column(piece)
    if isinstance(piece.dtype, np.dtype) and piece.dtype.kind in "biuf":
        values = np.asarray(piece)
        if np.nanmax(np.abs(values.astype(float)), initial=0) < EXACT_IN_A_FLOAT:
            return values.astype(float)[:, None]
    codes, distinct = pd.factorize(pd.Series(piece))
    texts = np.array([str(label) for label in distinct], object)
    keys = (pd.util.hash_array(texts, categorize=False) >> np.uint64(64 - 53)).astype(float)
    if distinct.dtype.kind in "biuf":  # the same label may be a plain number in another piece
        as_numbers = distinct.to_numpy(float)
        keys = np.where(np.abs(as_numbers) < EXACT_IN_A_FLOAT, as_numbers, keys)
    return np.r_[keys, np.nan][codes, None]


def side_by_side(columns: Sequence[Columns]) -> tuple[Any, int]:
    """Return a NumPy or Dask matrix, and how often the sources were read to pair their rows."""
    matrix, reads = paired(columns)
    return joined(matrix), reads


def paired(columns: Sequence[Columns]) -> tuple[Any, int]:
    """Return the columns as one matrix, and how often the sources were read for it.

    The rows are paired by position, once their lengths and labels are seen to agree. The matrix,
    or each of its Dask chunks, may be a ``SideBySide`` that is yet to be ``joined``.
    """
    if all(alignment.of_one_table(columns[0].source, c.source) for c in columns):
        return _by_partition(columns), 0
    if len(columns) == 1:
        return _matrix(columns[0]), 0
    partition_lengths = alignment.check_rows(_originals(columns))
    matrices = [_matrix(c) for c in columns]
    must_count = any(np.isnan(matrix.shape[0]) for matrix in matrices)
    if must_count:
        matrices = _with_known_chunks(matrices, [partition_lengths.get(c.name) for c in columns])
    alignment.check_lengths({c.name: len(m) for c, m in zip(columns, matrices, strict=True)})
    lazy = [matrix for matrix in matrices if not isinstance(matrix, np.ndarray)]
    if not lazy:
        return SideBySide(*matrices), 0
    import dask.array as da

    row_chunks = max(lazy, key=lambda matrix: matrix.shape[1]).chunks[0]
    matrices = [da.asarray(matrix).rechunk((row_chunks, -1)) for matrix in matrices]
    chunks = row_chunks, (sum(c.width for c in columns),)
    unjoined = da.map_blocks(SideBySide, *matrices, chunks=chunks, meta=np.empty((0, 0)))
    return unjoined, int(must_count)


def _originals(columns: Sequence[Columns]) -> dict[str, Any]:
    """Return each source by name, in the form that still has its index or coordinates."""
    return {c.name: c.source if c.original is None else c.original for c in columns}


def _with_known_chunks(matrices: list[Any], known: list[tuple[int, ...] | None]) -> list[Any]:
    """Return the matrices, with the rows of each chunk counted where Dask does not know them.

    ``known`` has each matrix's lengths, or None if they are to be found by computing its chunks.
    """
    import dask

    lengths: dict[int, Any] = {}
    for k, matrix in enumerate(matrices):
        if np.isnan(matrix.shape[0]):
            lengths[k] = known[k] or [
                dask.delayed(len)(chunk)
                for chunk in matrix.to_delayed(optimize_graph=False).ravel()
            ]
    matrices = list(matrices)
    for k, counted in dask.compute(lengths)[0].items():
        # Dask's own compute_chunk_sizes sets this too, but would read each matrix once more.
        matrices[k] = matrices[k].copy()
        matrices[k]._chunks = tuple(counted), matrices[k].chunks[1]
    return matrices


def _matrix(columns: Columns) -> MaybeLazyArray:
    """Return one source encoded as a matrix, which is lazy if the source is."""
    source = columns.source
    if alignment.is_lazy_frame(source):
        return _by_partition([columns])
    if not is_a(source, "dask.array", "Array"):
        return columns.encode(source)
    if columns.encode is np.asarray:
        return source
    chunks = source.chunks[0], (columns.width,)
    return source.map_blocks(columns.encode, chunks=chunks, meta=np.empty((0, 0)))


def _by_partition(columns: Sequence[Columns]) -> da.Array:
    """Return the matrix of columns from one Dask table, whose partitions are then read once."""
    import dask.dataframe as dd

    meta = dict.fromkeys(map(str, range(sum(c.width for c in columns))), float)
    encode = functools.partial(_encode_partition, [c._replace(source=None) for c in columns])
    sources = (c.source for c in columns)
    return dd.map_partitions(encode, *sources, meta=meta, enforce_metadata=False).to_dask_array()


def _encode_partition(columns: Sequence[Columns], *pieces: Any) -> pd.DataFrame:
    """Return one partition of each source, encoded and side by side in a pandas table."""
    import pandas as pd

    in_partition = [c._replace(source=piece) for c, piece in zip(columns, pieces, strict=True)]
    alignment.check_rows(_originals(in_partition))
    encoded = [
        c.encode(c.source) if len(c.source) else np.empty((0, c.width)) for c in in_partition
    ]
    x = joined(SideBySide(*encoded))
    return pd.DataFrame(x, columns=list(map(str, range(x.shape[1]))), copy=False)
