"""Covariates as a matrix of numbers, with text columns as factors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmd_scale.data.convert import Labelled, as_matrix, as_rows, is_a
from mmd_scale.data.rows import Rows
from mmd_scale.types import Array

MOST_LEVELS = 500


def ordered_levels(found: Iterable[Iterable[str]], name: str) -> list[str]:
    """The distinct values, sorted. The first is the reference."""
    from dask.utils import natural_sort_key

    levels: set[str] = set()
    for some in found:
        levels.update(some)
        if len(levels) > MOST_LEVELS:
            raise ValueError(f"the factor {name!r} has more than the limit of {MOST_LEVELS} levels")
    if len(levels) < 2:
        raise ValueError(
            f"the factor {name!r} is constant, so it cannot be told from the intercept"
        )
    return sorted(levels, key=lambda level: (natural_sort_key(level), level))


def indicator_names(name: str, levels: Sequence[str] | None) -> list[str]:
    return [name] if levels is None else [f"{name}={level}" for level in levels[1:]]


@dataclass(frozen=True)
class Design:
    """A dataframe's columns, each with its levels if it is a factor. Empty for an array."""

    levels: dict[str, list[str] | None]

    @classmethod
    def of(cls, covariates: Any) -> Design:
        if not _is_frame(covariates):
            return cls({})
        frame = _named(covariates)
        return cls({name: _levels(frame[name], name) for name in frame.columns})

    def matrix(self, covariates: Any) -> Labelled:
        """A dataframe's columns are taken by name, so their order does not matter."""
        if not (self.levels and _is_frame(covariates)):
            return Labelled(*as_matrix(covariates, "covariates"))
        frame = _named(covariates)
        if absent := [name for name in self.levels if name not in frame.columns]:
            raise ValueError(f"covariates lacks the column {absent[0]!r}, which the fit had")
        frame = frame[list(self.levels)]
        if not any(self.levels.values()):
            return Labelled(*as_matrix(frame, "covariates"))
        names = tuple(each for pair in self.levels.items() for each in indicator_names(*pair))
        encode = functools.partial(_encoded, self.levels, names)
        if is_a(frame, "pandas", "DataFrame"):
            return Labelled(*as_matrix(encode(frame), "covariates"))
        encoded = frame.map_partitions(encode, meta=dict.fromkeys(names, float))
        return Labelled(*as_matrix(encoded, "covariates"))


def beside(response: Any, covariates: Any, design: Design) -> Labelled:
    """The response and the covariates' matrix as one, under the covariates' names."""
    in_pandas = all(is_a(each, "pandas", "DataFrame", "Series") for each in (response, covariates))
    y, (x, names) = as_matrix(response, "data")[0], design.matrix(covariates)
    if y.shape[1] != 1:
        raise ValueError(f"with covariates, data must be one column of responses, not {y.shape[1]}")
    y, x = (a.copy().compute_chunk_sizes() if np.isnan(a.shape[0]) else a for a in (y, x))
    if len(y) != len(x):
        raise ValueError(f"mismatched lengths: data has {len(y):,} rows and covariates {len(x):,}")
    if in_pandas and not response.index.equals(covariates.index):
        raise ValueError("data and covariates have different indexes: align them, or pass arrays")
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray):
        return Labelled(np.concatenate([y, x], axis=1, dtype=float), names)
    import dask.array as da

    rows = (y if isinstance(x, np.ndarray) else x).chunks[0]
    y, x = (da.asarray(a).rechunk((rows, -1)) for a in (y, x))
    chunks = (rows, (1 + x.shape[1],))
    return Labelled(da.map_blocks(_side_by_side, y, x, chunks=chunks, meta=np.empty((0, 0))), names)


def _side_by_side(y: Array, x: Array) -> Array:
    return np.concatenate([y, x], axis=1, dtype=float)


def joined(response: Any, covariates: Any, design: Design, nan_policy: str) -> Rows:
    """Rows of (response, covariates)."""
    rows = as_rows(beside(response, covariates, design), "data", nan_policy)
    names = map(repr, rows.columns) if rows.columns else range(rows.d - 1)
    labels = ("data", *(f"column {name} of covariates" for name in names))
    return replace(rows, cleaner=replace(rows.cleaner, labels=labels))


def _is_frame(value: Any) -> bool:
    return any(
        is_a(value, module, "DataFrame", "Series") for module in ("pandas", "dask.dataframe")
    )


def _named(covariates: Any) -> Any:
    frame = covariates.to_frame() if covariates.ndim == 1 else covariates
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise ValueError(f"covariates has columns of one name: {names}")
    return frame.rename(columns=str)


def _levels(column: Any, name: str) -> list[str] | None:
    if column.dtype.kind not in "OU" or str(column.dtype).startswith("decimal"):
        return None
    values = column.dropna().unique()
    values = list(values.compute() if hasattr(values, "compute") else values)
    if column.dtype == object and not all(isinstance(v, str | bool) for v in values):
        raise TypeError(
            f"column {name!r} of covariates holds objects: make it numeric or categorical"
        )
    levels = ordered_levels([map(str, values)], name)
    if str(column.dtype) == "category" and getattr(column.cat, "known", True):
        return [str(level) for level in column.cat.categories if str(level) in levels]
    return levels


def _encoded(levels: dict[str, list[str] | None], names: Sequence[str], frame: Any) -> Any:
    import pandas as pd

    columns: list[Array] = []
    for name, own in levels.items():
        if own is None:
            columns.append(
                as_matrix(frame[name], "covariates")[0] if len(frame) else np.empty((0, 1))
            )
            continue
        absent = frame[name].isna().to_numpy()
        codes = pd.Index(own).get_indexer(frame[name].astype(object).map(str))
        if (new := (codes < 0) & ~absent).any():
            level = frame[name].iloc[new.argmax()]
            raise ValueError(
                f"the factor {name!r} has the level {level!r}, which the fit never saw"
            )
        columns.append(np.where(absent[:, None], np.nan, codes[:, None] == np.arange(1, len(own))))
    return pd.DataFrame(np.hstack(columns), frame.index, list(names))
