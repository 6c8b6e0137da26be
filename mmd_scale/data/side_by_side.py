"""Matrices in memory that stand side by side, and are joined only a block of rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmd_scale.types import Array

_TILE = 4000  # rows that are copied at a time: few enough to be transposed within the cache


class SideBySide:
    """A matrix whose columns are those of several others. ``np.asarray`` joins them.

    A fit that joins each block as it comes to it never holds a second copy of the data.
    """

    def __init__(self, matrices: Sequence[Array]) -> None:
        self.matrices = matrices
        self.shape = len(matrices[0]), sum(each.shape[1] for each in matrices)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> SideBySide:
        return SideBySide([each[rows] for each in self.matrices])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Return floats that are stored by column, since a pass works on whole columns."""
        joined = np.empty(self.shape, order="F")
        for first in range(0, len(joined), _TILE):
            rows = slice(first, first + _TILE)
            np.concatenate(self[rows].matrices, axis=1, out=joined[rows], casting="unsafe")
        return joined
