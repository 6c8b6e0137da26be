"""Matrices in memory that stand side by side, and are joined only a block of rows at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from dask.base import is_dask_collection
from dask.sizeof import sizeof

from mmd_scale.types import Array

_TILE = 4000  # rows that are copied at a time: few enough to be transposed within the cache


class SideBySide:
    """A matrix whose columns are those of several others. ``np.asarray`` joins them.

    A fit that joins each block as it comes to it never holds a second copy of the data.
    """

    def __init__(self, *matrices: Array) -> None:
        self.matrices = matrices
        self.shape = len(matrices[0]), sum(each.shape[1] for each in matrices)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> SideBySide:
        return SideBySide(*(each[rows] for each in self.matrices))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Return floats that are stored by column, since a pass works on whole columns."""
        result = np.empty(self.shape, order="F")
        for first in range(0, len(result), _TILE):
            rows = slice(first, first + _TILE)
            np.concatenate(self[rows].matrices, axis=1, out=result[rows], casting="unsafe")
        return result


@sizeof.register(SideBySide)
def _(matrix: SideBySide) -> int:
    """Return its size in bytes, by which Dask's workers keep within their memory."""
    return sum(each.nbytes for each in matrix.matrices)


def joined(matrix: Any) -> Any:
    """Return a matrix as plain NumPy, or as Dask with plain chunks, whatever stood side by side."""
    if is_dask_collection(matrix):
        return matrix.map_blocks(np.asarray, meta=np.empty((0, 0), matrix.dtype))
    return np.asarray(matrix)
