"""Columns from several sources, side by side as one matrix of numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.convert import as_matrix
from mmd_scale.data.frames import POSITIONAL, as_pandas, is_a, is_frame
from mmd_scale.types import Array


class Columns(NamedTuple):
    """``encode`` turns any piece of the source into ``width`` columns of numbers.

    ``labels`` are what messages call the columns.
    """

    name: str
    source: Any
    encode: Callable[[Any], Array]
    width: int
    labels: Sequence[str]


def numbers(name: str, source: Any, width: int | None = None) -> Columns:
    """A source that is numeric already. It must have ``width`` columns, if that is given."""
    source = as_pandas(source)
    matrix, names = as_matrix(source[:1] if is_a(source, "pandas", "DataFrame") else source, name)
    if width not in (None, matrix.shape[1]):
        raise ValueError(
            f"{name} must be one column, with a value for each row, not {matrix.shape[1]}"
        )
    width = matrix.shape[1]
    labels = [f"column {k!r} of {name}" for k in names or range(width)] if width > 1 else [name]
    encode = functools.partial(_numbers, name) if is_frame(source) else np.asarray
    return Columns(name, source if is_frame(source) else matrix, encode, width, labels)


def _numbers(name: str, piece: Any) -> Array:
    return as_matrix(piece, name)[0]


def labels(name: str, source: Any) -> Columns:
    """Labels of any type, as numbers that are equal where the labels are."""
    import pandas as pd

    source = as_pandas(source)
    source = source.data if is_a(source, "xarray", "DataArray") else source
    if is_a(source, "zarr", "Array"):
        source = as_matrix(source, name)[0] if source.dtype.kind in "biuf" else source[...]
    if isinstance(source, list | tuple | range) or is_a(source, "pandas", "Index", "Categorical"):
        source = pd.Series(source.to_flat_index() if hasattr(source, "levels") else source).array
    if not hasattr(source, "shape") or not source.ndim or tuple(source.shape[1:]) not in ((), (1,)):
        raise ValueError(f"{name} must be one column, with a label for each row")
    if is_a(source, "dask.array", "Array") and source.ndim == 1:
        source = source[:, None]
    return Columns(name, source, _hashed, 1, [name])


def _hashed(piece: Any) -> Array:
    import pandas as pd

    if piece.ndim == 2:
        piece = piece.iloc[:, 0] if is_frame(piece) else piece[:, 0]
    if isinstance(piece.dtype, np.dtype) and piece.dtype.kind in "biuf":
        values = np.asarray(piece)
        if np.nanmax(np.abs(values.astype(float)), initial=0) < 2**53:
            return values.astype(float)[:, None]
    codes, distinct = pd.factorize(pd.Series(piece))
    texts = np.array([str(label) for label in distinct], object)
    keys = (pd.util.hash_array(texts, categorize=False) >> np.uint64(11)).astype(float)
    if distinct.dtype.kind in "biuf":  # the same label may be a plain number in another piece
        own = distinct.to_numpy(float)
        keys = np.where(np.abs(own) < 2**53, own, keys)
    return np.r_[keys, np.nan][codes, None]


def side_by_side(columns: Sequence[Columns]) -> tuple[Any, int]:
    """A NumPy or Dask matrix, and how often the sources were read to match up their rows."""
    frames = [
        each for each in columns if is_a(each.source, "dask.dataframe", "DataFrame", "Series")
    ]
    if len(frames) == len(columns) and all(
        of_one_table(frames[0].source, c.source) for c in frames
    ):
        return _by_partition(frames), 0
    _check_indexes(columns)
    matrices, reads = [_matrix(each) for each in columns], 0
    if len(matrices) == 1:
        return matrices[0], 0
    if unknown := [k for k, matrix in enumerate(matrices) if np.isnan(matrix.shape[0])]:
        reads, lengths = 1, _lengths([matrices[k] for k in unknown])
        for k, own in zip(unknown, lengths, strict=True):
            matrices[k] = matrices[k].copy()
            matrices[k]._chunks = (own, matrices[k].chunks[1])
    _check_lengths(columns, matrices)
    if not (lazy := [matrix for matrix in matrices if not isinstance(matrix, np.ndarray)]):
        return _joined(*matrices), 0
    import dask.array as da

    rows = max(lazy, key=lambda matrix: matrix.shape[1]).chunks[0]
    matrices = [da.asarray(matrix).rechunk((rows, -1)) for matrix in matrices]
    chunks = rows, (sum(each.width for each in columns),)
    return da.map_blocks(_joined, *matrices, chunks=chunks, meta=np.empty((0, 0))), reads


def of_one_table(first: Any, second: Any) -> bool:
    """Whether two Dask dataframes' partitions hold the same rows, if their indexes agree."""
    return (
        all(is_a(each, "dask.dataframe", "DataFrame", "Series") for each in (first, second))
        and first.npartitions == second.npartitions
        and not set(first.dask).isdisjoint(second.dask)
    )


def _lengths(matrices: list[Any]) -> list[tuple[int, ...]]:
    import dask

    blocks = (matrix.to_delayed(optimize_graph=False).ravel() for matrix in matrices)
    return list(map(tuple, dask.compute(*([dask.delayed(len)(b) for b in own] for own in blocks))))


def _matrix(columns: Columns) -> Any:
    source = columns.source
    if is_a(source, "dask.dataframe", "DataFrame", "Series"):
        return _by_partition([columns])
    if not is_a(source, "dask.array", "Array"):
        return columns.encode(source)
    if columns.encode is np.asarray:
        return source
    chunks = source.chunks[0], (columns.width,)
    return source.map_blocks(columns.encode, chunks=chunks, meta=np.empty((0, 0)))


def _by_partition(columns: Sequence[Columns]) -> Any:
    """So that each partition is read once for all."""
    import dask.dataframe as dd

    meta = dict.fromkeys(map(str, range(sum(each.width for each in columns))), float)
    encode = functools.partial(_partition, [each._replace(source=None) for each in columns])
    sources = (each.source for each in columns)
    return dd.map_partitions(encode, *sources, meta=meta, enforce_metadata=False).to_dask_array()


def _partition(columns: Sequence[Columns], *pieces: Any) -> Any:
    import pandas as pd

    own = [each._replace(source=piece) for each, piece in zip(columns, pieces, strict=True)]
    _check_indexes(own)
    x = _joined(*(c.encode(c.source) if len(c.source) else np.empty((0, c.width)) for c in own))
    return pd.DataFrame(x, columns=list(map(str, range(x.shape[1]))), copy=False)


def _joined(*matrices: Array) -> Array:
    return np.concatenate(matrices, axis=1, dtype=float)


def _check_lengths(columns: Sequence[Columns], matrices: Sequence[Any]) -> None:
    for each, matrix in zip(columns, matrices, strict=True):
        if len(matrix) != len(matrices[0]):
            raise ValueError(
                f"mismatched lengths: {columns[0].name} has {len(matrices[0]):,} rows and "
                f"{each.name} {len(matrix):,}"
            )


def _check_indexes(columns: Sequence[Columns]) -> None:
    indexed = [each for each in columns if is_a(each.source, "pandas", "DataFrame", "Series")]
    _check_lengths(indexed, [each.source for each in indexed])
    indexed = [each for each in indexed if not each.source.attrs.get(POSITIONAL)]
    for each in indexed[1:]:
        if not each.source.index.equals(indexed[0].source.index):
            raise ValueError(
                f"{indexed[0].name} and {each.name} have different indexes: align them, or pass "
                "arrays"
            )
