"""Covariates as a matrix of numbers, with text columns as factors."""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import dask
import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data.assembly import Columns
from mmd_scale.data.convert import Labelled, as_matrix
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.data.levels import MOST_LEVELS, indicator_names, ordered_levels, places
from mmd_scale.data.packing import WIDE, Packing
from mmd_scale.data.rows import COUNT, WEIGHT
from mmd_scale.errors import nearest
from mmd_scale.runtime import execution
from mmd_scale.types import Array

COMPLETE = "\0complete"  # no user's column has this name


@dataclass(frozen=True, kw_only=True)
class Design(ABC):
    """What is fixed once, so that any rows later give the same ``width`` columns.

    ``reads`` is how often the covariates were read to learn that. ``unused`` are the levels
    that only incomplete rows had, which count as missing, as do all new ones if it is ``lenient``.
    """

    width: int
    names: tuple[str, ...] | None
    intercept: bool = True
    packing: Packing | None = None
    reads: int = 0
    unused: dict[str, set[str]] = field(default_factory=dict)
    lenient: bool = False
    #: Whether one table holds the response and all else, so that no column is taken out of it.
    whole: ClassVar[bool] = False

    @abstractmethod
    def covariates(self, source: Any) -> Columns:
        """Packed, if there is a packing."""

    @abstractmethod
    def columns(self, data: Any, covariates: Any) -> list[Columns]:
        """The response and the covariates, from the arguments of a fit."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Plain values from which it can be made again."""

    def _encoded(self, name: str, frame: Any, encode: Callable[[Any], Array]) -> Columns:
        labels = [f"column {each!r} of {name}" for each in self.names or ()]
        if self.packing:
            labels = [labels[k] for k in self.packing.plain]
            labels += [f"a factor of {name}"] * 2 * len(self.packing.spans)
        return Columns(name, frame, encode, len(labels), labels)

    def _codes(self, name: str, column: Any, levels: Sequence[str]) -> Array:
        """Each value's place among the levels, or -1 where it counts as missing."""
        import pandas as pd

        where, distinct = pd.factorize(column)
        found = places(distinct, levels)
        new = [
            str(value)
            for value, k in zip(distinct, found, strict=True)
            if k < 0 and str(value) not in self.unused.get(name, ())
        ]
        if new and not self.lenient:
            raise ValueError(
                f"the factor {name!r} has the level {new[0]!r}, which the fit never saw"
                f"{nearest(new[0], levels)}. With unseen='nan', predict gives NaN for it"
            )
        return np.array([*found, -1])[where]


@dataclass(frozen=True, kw_only=True)
class TableDesign(Design):
    """A dataframe's columns, each with its levels if it is a factor. Empty for an array."""

    levels: dict[str, list[str] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, covariates: Any, others: Sequence[Columns] = ()) -> TableDesign:
        """A level counts only if it has a row with no missing value, in the ``others`` too."""
        if not is_frame(covariates := as_pandas(covariates)):
            matrix, names = as_matrix(covariates, "covariates")
            known = covariates.levels if isinstance(covariates, Labelled) else None
            return cls(width=matrix.shape[1], names=names, levels=known or {})
        frame = named(covariates, "covariates")
        factors = [name for name, dtype in frame.dtypes.items() if is_factor(dtype)]
        if not factors:
            return cls.with_levels(dict.fromkeys(frame.columns))
        found, reads = gathered(frame, others, functools.partial(distinct, factors))
        levels = {name: _levels(frame[name], found[name][found[COMPLETE]]) for name in factors}
        unused = {name: set(map(str, found[name].dropna())) - set(levels[name]) for name in factors}
        design = cls.with_levels({name: levels.get(name) for name in frame.columns})
        return replace(design, reads=reads, unused=unused)

    @classmethod
    def with_levels(cls, levels: dict[str, list[str] | None]) -> TableDesign:
        each = [indicator_names(*pair) for pair in levels.items()]
        ends = np.cumsum([0, *map(len, each)]).tolist()
        spans = tuple(span for span in itertools.pairwise(ends) if span[1] - span[0] >= WIDE)
        names = tuple(name for own in each for name in own)
        packing = Packing(len(names), spans) if spans else None
        return cls(width=len(names), names=names, levels=levels, packing=packing)

    def state(self) -> dict[str, Any]:
        return {
            "levels": self.levels,
            "width": self.width,
            "names": self.names and list(self.names),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> TableDesign:
        if state["levels"]:
            return cls.with_levels(state["levels"])
        return cls(width=state["width"], names=state["names"] and tuple(state["names"]))

    def columns(self, data: Any, covariates: Any) -> list[Columns]:
        if covariates is None:
            raise ValueError("give covariates if the fit was a regression, and only then")
        return [response(data), self.covariates(covariates)]

    def covariates(self, source: Any) -> Columns:
        """A dataframe's columns are taken by name, so their order does not matter."""
        source = as_pandas(source)
        if is_frame(source) and (self.levels or self.names):
            frame, wanted = named(source, "covariates"), list(self.levels or self.names or ())
            if self.levels or set(wanted) <= set(frame.columns):
                source = chosen(frame, wanted, "covariates")
            if any(self.levels.values()):
                return self._encoded("covariates", source, self._indicators)
        columns, names = assembly.numbers("covariates", source), as_matrix(source, "covariates")[1]
        if columns.width != self.width:
            raise ValueError(
                f"covariates has {columns.width} columns, and the fit had {self.width}"
            )
        if names and self.names and names != self.names and self.width > 1:
            raise ValueError(f"covariates has the columns {names}, and the fit had {self.names}")
        if self.packing:
            raise TypeError("covariates must be a dataframe, as the fit's was")
        return columns._replace(
            labels=[f"column {k!r} of covariates" for k in names or range(self.width)]
        )

    def _indicators(self, frame: Any) -> Array:
        plain, where, values, start = [], [], [], 0
        for name, levels in self.levels.items():
            if levels is None:
                plain.append(as_matrix(frame[name], "covariates")[0])
            else:
                absent = (codes := self._codes(name, frame[name], levels)) < 0
                if len(levels) > WIDE:
                    where.append(start + np.maximum(codes - 1, 0))
                    values.append(np.where(absent, np.nan, codes > 0))
                else:
                    flags = codes[:, None] == np.arange(1, len(levels))
                    plain.append(np.where(absent[:, None], np.nan, flags))
            start += len(levels) - 1 if levels else 1
        return np.column_stack([*plain, *where, *values]).astype(float, copy=False)


def response(data: Any) -> Columns:
    columns = assembly.numbers("data", data)
    if columns.width != 1:
        raise ValueError(
            f"with covariates, data must be one column of responses, not {columns.width}"
        )
    return columns


def named(table: Any, argument: str) -> Any:
    frame = table.to_frame() if table.ndim == 1 else table
    names = list(map(str, frame.columns))
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} has columns of one name: {names}")
    return frame if names == list(frame.columns) else frame.rename(columns=str)


def chosen(frame: Any, names: Sequence[str], argument: str) -> Any:
    if absent := [name for name in names if name not in frame.columns]:
        hint = nearest(absent[0], list(frame.columns))
        raise ValueError(f"{argument} lacks the column {absent[0]!r}, which the fit had{hint}")
    return frame[list(names)]


def is_factor(dtype: Any) -> bool:
    return dtype.kind in "OU" and not str(dtype).startswith("decimal")


def gathered(frame: Any, others: Sequence[Columns], keep: Callable[[Any], Any]) -> tuple[Any, int]:
    """The rows that ``keep`` takes of a table marked with its complete rows; and the reads.

    ``keep`` must give the same of its own results put together as of the whole.
    """
    import pandas as pd

    if not dask.is_dask_collection(frame):
        near = [each for each in others if not dask.is_dask_collection(each.source)]
        return _kept(keep, near, frame, *(each.source for each in near)), 0
    near = [each for each in others if assembly.of_one_table(frame, each.source)]
    look = functools.partial(_kept, keep, [each._replace(source=None) for each in near])
    sources = (each.source for each in near)
    parts = frame.map_partitions(look, *sources, meta=frame._meta, enforce_metadata=False)
    join = functools.partial(execution.map_reduce, "levels", lambda part: part)
    return join([(p,) for p in parts.to_delayed()], lambda group: keep(pd.concat(group))), 1


def _kept(keep: Callable[[Any], Any], others: Sequence[Columns], frame: Any, *pieces: Any) -> Any:
    complete = frame.notna().all(axis=1).to_numpy()
    for each, piece in zip(others, pieces, strict=True):
        if len(frame) == len(piece) > 0:
            values = each.encode(piece)[:, 0]
            complete = complete & (
                values > 0 if each.name in (WEIGHT, COUNT) else ~np.isnan(values)
            )
    return keep(frame.assign(**{COMPLETE: complete}))


def distinct(factors: Sequence[str], marked: Any) -> Any:
    """Rows enough to show each factor's values, among the complete rows and among the others."""
    firsts = [~marked.duplicated([name, COMPLETE]).to_numpy() for name in factors]
    # More than the limit on levels is enough to refuse them.
    return marked[
        np.any([first & (first.cumsum() <= 20 * MOST_LEVELS) for first in firsts], axis=0)
    ]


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
