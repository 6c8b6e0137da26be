"""Covariates as a matrix of numbers, with text columns as factors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np

from mmd_scale.data.convert import Labelled, as_matrix, as_rows
from mmd_scale.data.frames import as_pandas, is_a, is_frame
from mmd_scale.data.levels import indicator_names, ordered_levels
from mmd_scale.data.rows import Rows
from mmd_scale.types import Array

_COMPLETE = "\0complete"  # no user's column has this name


@dataclass(frozen=True)
class Design:
    """A dataframe's columns, each with its levels if it is a factor. Empty for an array.

    ``reads`` is how often the covariates were read to learn that. ``unused`` are the levels
    that only incomplete rows had, which count as missing.
    """

    levels: dict[str, list[str] | None]
    reads: int = 0
    unused: dict[str, set[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, covariates: Any, response: Any = None) -> Design:
        """A level counts only if it has a row with no missing value."""
        if not is_frame(covariates := as_pandas(covariates)):
            return cls({})
        frame = _named(covariates)
        factors = [name for name, dtype in frame.dtypes.items() if _is_factor(dtype)]
        lazy = dask.is_dask_collection(frame)
        if not factors:
            return cls(dict.fromkeys(frame.columns))
        if lazy:
            beside = [response] if _of_one_table(response, covariates) else []
            meta = frame._meta[factors].assign(**{_COMPLETE: True})
            found = frame.map_partitions(_distinct, *beside, factors=factors, meta=meta).compute()
        else:
            found = _distinct(frame, response, factors=factors)
        levels = {name: _levels(frame[name], found[name][found[_COMPLETE]]) for name in factors}
        unused = {name: set(map(str, found[name].dropna())) - set(levels[name]) for name in factors}
        return cls({name: levels.get(name) for name in frame.columns}, int(lazy), unused)

    def matrix(self, covariates: Any) -> Labelled:
        """A dataframe's columns are taken by name, so their order does not matter."""
        covariates = as_pandas(covariates)
        if not (self.levels and is_frame(covariates)):
            return Labelled(*as_matrix(covariates, "covariates"))
        frame = _named(covariates)
        if absent := [name for name in self.levels if name not in frame.columns]:
            raise ValueError(f"covariates lacks the column {absent[0]!r}, which the fit had")
        frame = frame[list(self.levels)]
        if not any(self.levels.values()):
            return Labelled(*as_matrix(frame, "covariates"))
        names = tuple(each for pair in self.levels.items() for each in indicator_names(*pair))
        encode = functools.partial(_encoded, self, names)
        if is_a(frame, "pandas", "DataFrame"):
            return Labelled(*as_matrix(encode(frame), "covariates"))
        encoded = frame.map_partitions(encode, meta=dict.fromkeys(names, float))
        return Labelled(*as_matrix(encoded, "covariates"))

    def beside(self, response: Any, covariates: Any) -> tuple[Labelled, int]:
        """The response and the matrix as one, and how often they were read to match them up."""
        y, (x, names) = as_matrix(response, "data")[0], self.matrix(covariates)
        if y.shape[1] != 1:
            raise ValueError(
                f"with covariates, data must be one column of responses, not {y.shape[1]}"
            )
        unknown = bool(np.isnan([y.shape[0], x.shape[0]]).any())
        y, x = (a.copy().compute_chunk_sizes() if np.isnan(a.shape[0]) else a for a in (y, x))
        if len(y) != len(x):
            raise ValueError(
                f"mismatched lengths: data has {len(y):,} rows and covariates {len(x):,}"
            )
        if all(is_a(each, "pandas", "DataFrame", "Series") for each in (response, covariates)):
            _check_indexes(response, covariates)
        if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
            return Labelled(_side_by_side(y, x), names), 0
        import dask.array as da

        rows = (y if isinstance(x, np.ndarray) else x).chunks[0]
        y, x = (da.asarray(a).rechunk((rows, -1)) for a in (y, x))
        both = da.map_blocks(
            _side_by_side, y, x, chunks=(rows, (1 + x.shape[1],)), meta=np.empty((0, 0))
        )
        return Labelled(both, names), int(unknown)

    def rows(self, response: Any, covariates: Any, nan_policy: str) -> Rows:
        """Rows of (response, covariates)."""
        if _of_one_table(response, covariates):
            both, reads = self._together(response, covariates), 0
        else:
            both, reads = self.beside(response, covariates)
        rows = as_rows(both, "data", nan_policy, self.reads + reads)
        names = map(repr, rows.columns) if rows.columns else range(rows.d - 1)
        labels = ("data", *(f"column {name} of covariates" for name in names))
        return replace(rows, cleaner=replace(rows.cleaner, labels=labels))

    def _together(self, response: Any, covariates: Any) -> Labelled:
        """Partition by partition, so that each is read once for both."""
        import dask.dataframe as dd

        (y, _), (x, names) = as_matrix(response, "data"), self.matrix(covariates)
        if y.shape[1] != 1:
            raise ValueError(
                f"with covariates, data must be one column of responses, not {y.shape[1]}"
            )
        meta = {str(k): float for k in range(1 + x.shape[1])}
        both = dd.map_partitions(self._partition, response, covariates, meta=meta)
        return Labelled(both.to_dask_array(), names)

    def _partition(self, response: Any, covariates: Any) -> Any:
        import pandas as pd

        _check_indexes(response, covariates)
        width = 1 + sum(len(indicator_names(*pair)) for pair in self.levels.items())
        x = self.beside(response, covariates)[0].values if len(response) else np.empty((0, width))
        return pd.DataFrame(x).rename(columns=str)


def _side_by_side(y: Array, x: Array) -> Array:
    return np.concatenate([y, x], axis=1, dtype=float)


def _check_indexes(response: Any, covariates: Any) -> None:
    if not response.index.equals(covariates.index):
        raise ValueError("data and covariates have different indexes: align them, or pass arrays")


def _of_one_table(response: Any, covariates: Any) -> bool:
    both = response, covariates
    return (
        all(is_a(each, "dask.dataframe", "DataFrame", "Series") for each in both)
        and response.npartitions == covariates.npartitions
        and not set(response.dask).isdisjoint(covariates.dask)
    )


def _named(covariates: Any) -> Any:
    frame = covariates.to_frame() if covariates.ndim == 1 else covariates
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise ValueError(f"covariates has columns of one name: {names}")
    return frame.rename(columns=str)


def _is_factor(dtype: Any) -> bool:
    return dtype.kind in "OU" and not str(dtype).startswith("decimal")


def _distinct(frame: Any, response: Any = None, *, factors: list[str]) -> Any:
    """Rows enough to show each factor's values, among the complete rows and among the others."""
    complete = frame.notna().all(axis=1).to_numpy()
    if response is not None and len(frame):
        y = as_matrix(response, "data")[0]
        if isinstance(y, np.ndarray) and len(y) == len(frame):
            complete = complete & ~np.isnan(y).any(axis=1)
    marked = frame[factors].assign(**{_COMPLETE: complete})
    return marked[~np.all([marked.duplicated([name, _COMPLETE]) for name in factors], axis=0)]


def _levels(column: Any, seen: Any) -> list[str]:
    name, values = column.name, seen.dropna().unique()
    if column.dtype == object and not all(isinstance(v, str | bool) for v in values):
        raise TypeError(
            f"column {name!r} of covariates holds objects: make it numeric or categorical"
        )
    levels = ordered_levels([map(str, values)], name)
    if str(column.dtype) == "category" and getattr(column.cat, "known", True):
        return [str(level) for level in column.cat.categories if str(level) in levels]
    return levels


def _encoded(design: Design, names: Sequence[str], frame: Any) -> Any:
    import pandas as pd

    columns: list[Array] = []
    for name, own in design.levels.items():
        if own is None:
            columns.append(
                as_matrix(frame[name], "covariates")[0] if len(frame) else np.empty((0, 1))
            )
            continue
        text = frame[name].astype(object).map(str)
        absent = (frame[name].isna() | text.isin(design.unused.get(name, ()))).to_numpy()
        codes = pd.Index(own).get_indexer(text)
        if (new := (codes < 0) & ~absent).any():
            level = frame[name].iloc[new.argmax()]
            raise ValueError(
                f"the factor {name!r} has the level {level!r}, which the fit never saw"
            )
        columns.append(np.where(absent[:, None], np.nan, codes[:, None] == np.arange(1, len(own))))
    return pd.DataFrame(np.hstack(columns), frame.index, list(names))
