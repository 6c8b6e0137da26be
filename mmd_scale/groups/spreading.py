"""Values for the groups that exist, shown over every combination of their keys."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from mmd_scale.groups.base import Groups, codes_at
from mmd_scale.types import Array

# An array is held in full if that takes at most twice the numbers that its groups have, plus this
# many. So small an array costs less to hold than to look up on each read.
_FEW_NUMBERS = 2**16


def spread(groups: Groups, values: Array, blank: Array) -> Array | indexing.MemoryCachedArray:
    """Return an array for xarray over the groups' axes, with ``blank`` where there is no group.

    ``values`` has a row for each group, and the result has the shape (*groups.shape, *row shape).
    Where most places are empty, as under nested keys, only the parts that are read get laid out.
    """
    if len(values) == math.prod(groups.shape):
        return values.reshape((*groups.shape, *values.shape[1:]))
    blank_row = np.full((1, *values.shape[1:]), blank, values.dtype)
    rows = np.concatenate([values, blank_row])
    lazy: Any = indexing.LazilyIndexedArray(_Sparse(groups.shape, groups.cells, rows))
    if lazy.size <= 2 * rows.size + _FEW_NUMBERS:
        return np.asarray(lazy)
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy))


class _Sparse(BackendArray):
    """An array over the groups' ``axes`` that is laid out only where it is read.

    ``axes`` has those axes' lengths, and ``rows`` the values at each of the flat places ``cells``.
    The last of the ``rows`` stands at every place that is not among the ``cells``.
    """

    def __init__(self, axes: tuple[int, ...], cells: Array, rows: Array) -> None:
        self.axes, self.cells, self.rows = axes, cells, rows
        self.shape, self.dtype = (*axes, *rows.shape[1:]), rows.dtype

    def __getitem__(self, key: Any) -> Array:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        """Return the values at an index with one entry for each axis."""
        places = [np.arange(size)[index] for size, index in zip(self.shape, key, strict=True)]
        mesh = np.ix_(*map(np.atleast_1d, places))
        group_axes = len(self.axes)
        wanted = np.ravel_multi_index(mesh[:group_axes], self.axes)
        row_numbers = codes_at(self.cells, wanted)  # -1, the blank row, where there is no group
        selected = self.rows[row_numbers, *mesh[group_axes:]]
        return selected.reshape([len(on_axis) for on_axis in places if np.ndim(on_axis)])
