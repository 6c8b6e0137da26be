"""Rows whose factors have many levels, held as a column's number and a value for each factor."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.types import SAFE_TO_SQUARE, Array

#: From this many columns, a term with few entries in each row is packed. It is a round number,
#: under which dense columns cost little.
WIDE = 32


@dataclass(frozen=True)
class Packing:
    """The layout of packed rows, in which a term takes two columns for each entry in a row.

    ``width`` is the number of covariates when they are unpacked. Each of the ``spans`` is a range
    of them, (start, end), such as a factor's dummy columns, in which a row has one entry that is
    not 0. A term with several such entries, such as a smooth by level, has its span once for each.

    A packed row is the response, the covariates outside the spans, the index among all covariates
    of each span's entry, the value of each such entry, and then any further columns.
    """

    width: int
    spans: tuple[tuple[int, int], ...]

    @cached_property
    def plain(self) -> Array:
        """The indices of the covariates that keep a column of their own."""
        inside = np.concatenate([np.arange(*span) for span in self.spans])
        return np.setdiff1d(np.arange(self.width), inside)

    @property
    def saved(self) -> int:
        """How many fewer columns a packed row has than an unpacked one."""
        return sum(end - start for start, end in set(self.spans)) - 2 * len(self.spans)

    def _entries(self, x: Array) -> tuple[Array, Array]:
        """Return the covariates' indices and their values in each packed row, both (row, entry)."""
        plain = self.plain
        cuts = len(plain) + len(self.spans) * np.arange(3)
        plain_values, span_columns, span_values = np.split(x[:, 1:], cuts, axis=1)[:3]
        plain_columns = np.broadcast_to(plain, plain_values.shape)
        columns = np.hstack([plain_columns, np.nan_to_num(span_columns).astype(int)])
        return columns, np.hstack([plain_values, span_values])

    def dense(self, x: Array) -> Array:
        """Return packed rows with a column for every covariate. A row with a NaN is all NaN."""
        out = np.zeros((len(x), x.shape[1] + self.saved))
        out[:, 0] = x[:, 0]
        out[:, 1 + self.width :] = x[:, 1 + self.width - self.saved :]
        np.put_along_axis(out[:, 1:], *self._entries(x), axis=1)
        out[np.isnan(x).any(axis=1)] = np.nan
        return out

    def sparse(self, x: Array, centre: Array, scale: Array) -> Any:
        """Return the standardised covariates as a sparse matrix. A span's centre must be 0."""
        from scipy.sparse import csr_array

        columns, values = self._entries(x)
        values = np.clip(
            (values - centre[columns]) / scale[columns], -SAFE_TO_SQUARE, SAFE_TO_SQUARE
        )
        starts = np.arange(len(x) + 1) * columns.shape[1]
        matrix = csr_array((values.ravel(), columns.ravel(), starts), (len(x), self.width))
        matrix.eliminate_zeros()  # those of unpacked dummy columns would slow every product
        return matrix
