"""The one fingerprint by which a store knows its data.

It sees values, their order, the columns' names and the axes' labels. It does not see how the data
is chunked, where it lies or when it was written. In an array or a column of a numeric dtype, 2 is
the same as 2.0.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np

from mmd_scale.data.frames import as_pandas, as_series, is_a, is_frame
from mmd_scale.data.hashing import hash_numbers
from mmd_scale.runtime import execution
from mmd_scale.types import EXACT_IN_A_FLOAT, Array, Frame

if TYPE_CHECKING:
    import pandas as pd

#: A sequence's hash is a polynomial in this odd number, modulo 2**64, so that parts add up. Stores
#: hold the result, so the number must never change.
_BASE, _MODULUS = 0xD1342543DE82EF95, 2**64
_TILE = 2**16  # values hashed at a time, few enough for their hashes to stay in the cache


class SequenceHash(NamedTuple):
    """A sequence's length, a hash that depends on its values' order, and one that does not."""

    length: int = 0
    ordered: int = 0
    unordered: int = 0

    @classmethod
    def of(cls, hashes: Array) -> SequenceHash:
        """Return the hash of a sequence, from the 64-bit hashes of its values."""
        powers = np.cumprod(np.full(len(hashes), _BASE, np.uint64))
        return cls(len(hashes), int((hashes * powers).sum()), int(hashes.sum()))

    @classmethod
    def joined(cls, parts: Sequence[SequenceHash]) -> SequenceHash:
        """Return the hash of the sequence that consecutive parts make up."""
        length = ordered = unordered = 0
        for part in parts:
            ordered += part.ordered * pow(_BASE, length, _MODULUS)
            length += part.length
            unordered += part.unordered
        return cls(length, ordered % _MODULUS, unordered % _MODULUS)


def fingerprint(*parts: Any) -> str:
    """Return 32 characters that stand for arrays, tables, and dicts and lists of them."""
    return hashlib.sha256(repr(_describe(parts)).encode()).hexdigest()[:32]


def _describe(value: Any) -> Any:
    """Return a value as nested lists of names and hashes, whose ``repr`` identifies it."""
    if isinstance(value, Mapping):
        return sorted((str(key), _describe(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    if is_a(value, "xarray", "DataArray"):
        labels = dict(value.indexes)
        return [list(map(str, value.dims)), _describe(labels), _describe(value.data)]
    value = as_pandas(value)
    if is_frame(value):
        return _describe_table(value.to_frame() if value.ndim == 1 else value)
    if is_a(value, "pandas", "Index"):
        return SequenceHash.of(hash_values(value))
    if getattr(value, "ndim", 0):
        return _describe_array(value if dask.is_dask_collection(value) else np.asarray(value))
    return repr(value.item() if isinstance(value, np.generic) else value)


def _describe_table(table: Frame) -> list[Any]:
    """Return a table's column names, the orders of its categories, and the hash of its rows."""
    orders = {
        str(name): list(map(repr, dtype.categories))
        for name, dtype in table.dtypes.items()
        if dtype == "category"
    }
    parts = table.to_delayed() if dask.is_dask_collection(table) else [table]
    return [list(map(str, table.columns)), orders, _hash_parts(_table_hash, parts)]


def _describe_array(array: Any) -> list[Any]:
    """Return the shape of an array's rows, and the hash of its values in row order."""
    if not dask.is_dask_collection(array):
        step = max(1, _TILE // max(math.prod(array.shape[1:]), 1))
        tiles = (array[i : i + step] for i in range(0, len(array), step))
        return [array.shape[1:], SequenceHash.joined(list(map(_array_hash, tiles)))]
    row_chunks = {0: "auto"} | dict.fromkeys(range(1, array.ndim), -1)
    array = array.rechunk(row_chunks) if math.prod(array.numblocks[1:]) > 1 else array
    return [array.shape[1:], _hash_parts(_array_hash, array.to_delayed().ravel())]


def _hash_parts(hash_part: Any, parts: Any) -> SequenceHash:
    """Return the hash of consecutive parts, from the function that hashes one of them."""
    return execution.map_reduce(
        "fingerprint", hash_part, [(p,) for p in parts], SequenceHash.joined
    )


def _table_hash(table: pd.DataFrame) -> SequenceHash:
    return SequenceHash.of(hash_rows(table))


def _array_hash(array: Array) -> SequenceHash:
    return SequenceHash.of(hash_values(np.ravel(array)))


def hash_rows(table: pd.DataFrame) -> Array:
    """Return 64 bits for each row of a pandas table, which depend on its values alone."""
    hashes = np.zeros(len(table), np.uint64)
    for _, column in table.items():
        hashes = hash_numbers(hashes * np.uint64(_BASE) + hash_values(column))
    return hashes


def hash_values(values: Any) -> Array:
    """Return 64 bits for each value of a column.

    Equal numbers under 2**53 in size agree in all numeric dtypes. Numbers that are held as Python
    objects are hashed by their text, so there 2 differs from 2.0.
    """
    import pandas as pd

    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf":
        numbers = np.asarray(values)
        floats = numbers.astype(float)
        hashes = hash_numbers(np.where(np.isnan(floats), np.nan, floats))
        if numbers.dtype.kind in "iu":  # of which a float keeps only the first 53 bits
            hashes += np.where(np.abs(floats) >= EXACT_IN_A_FLOAT, numbers, 0).astype(np.uint64)
        return hashes
    codes, distinct = pd.factorize(as_series(values))
    distinct = pd.Series(np.asarray(distinct) if distinct.dtype == "category" else distinct)
    numpy_dtype = getattr(distinct.dtype, "numpy_dtype", distinct.dtype)
    if numpy_dtype.kind in "biuf":
        hashes = hash_values(distinct.to_numpy(numpy_dtype))
    else:
        texts = (item if isinstance(item, str) else f"\0{item}" for item in distinct)
        digests = (hashlib.blake2b(t.encode(errors="replace"), digest_size=8) for t in texts)
        hashes = np.frombuffer(b"".join(item.digest() for item in digests), "<u8")
    return np.r_[hashes, hash_numbers(np.array([np.nan]))][codes]
