"""A table as a sample: its rows counted, a few of them in memory, and a pass over all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.arrays import spread_evenly
from mmd_scale.data.convert import Labelled
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.runtime import execution
from mmd_scale.types import Frame

#: The most columns of a table that is tested. Their pairs then take some hundred megabytes.
MOST_COLUMNS = 500


def as_table(data: Any) -> Frame:
    """Return any rows as a DataFrame of pandas or of Dask, whose columns' names are text."""
    data, given_names = data if isinstance(data, Labelled) else (as_pandas(data), None)
    if is_frame(data):
        table = data.to_frame() if data.ndim == 1 else data
    elif dask.is_dask_collection(data):
        import dask.dataframe as dd

        table = dd.from_dask_array(data.reshape(len(data), -1))
    else:
        table = pd.DataFrame(data)
    names = [str(name) for name in given_names or table.columns]
    if names == list(table.columns):
        return table
    return table.rename(columns=dict(zip(table.columns, names, strict=True)))


def matched(x: Frame, y: Frame) -> list[Any]:
    """Return two tables with their columns in one order. A single column may have any name."""
    if len(x.columns) == len(y.columns) == 1:
        return [x, y.rename(columns={y.columns[0]: x.columns[0]})]
    if len(x.columns) > MOST_COLUMNS:
        raise ValueError(f"x has {len(x.columns):,} columns, and the limit is {MOST_COLUMNS}")
    for names in (x.columns, y.columns):
        if names.has_duplicates:
            raise ValueError(f"two columns have the name {names[names.duplicated()][0]!r}")
    unmatched = sorted(set(x.columns) ^ set(y.columns))
    if unmatched:
        raise ValueError(f"only one of the two samples has the columns {', '.join(unmatched[:8])}")
    return [x, y[list(x.columns)]]


@dataclass(frozen=True)
class Table:
    """A table in ``parts``, which may be lazy, with its rows counted.

    ``lengths`` are those of the parts without the rows that are ``left_out`` for a gap, or missing
    value. If there are any, ``omit`` is set, and each pass drops them.
    """

    parts: list[Any]
    lengths: list[int]
    left_out: int
    omit: bool

    @classmethod
    def of(cls, table: Frame, name: str, nan_policy: str) -> Table:
        """Return the counted table, or refuse one that is empty, or has gaps and may not.

        ``nan_policy`` is "raise" to refuse gaps, "omit" to leave their rows out, or "keep" to take
        them as values. ``name`` is the sample's, for messages.
        """
        parts = list(table.to_delayed()) if dask.is_dask_collection(table) else [table]
        count = functools.partial(_counted, nan_policy != "keep")
        count_in_a_list = functools.partial(_in_a_list, count)
        by_part = execution.map_reduce(
            "count", count_in_a_list, [(part,) for part in parts], execution.concatenated
        )
        totals, complete, gaps = zip(*by_part, strict=True)
        gap_columns = next((part_gaps for part_gaps in gaps if part_gaps), None)
        if nan_policy == "raise" and gap_columns:
            raise ValueError(
                f"column {gap_columns[0]!r} of {name} has missing values. Give nan_policy='keep' "
                "to test them as values, or nan_policy='omit' to leave their rows out"
            )
        if not sum(complete):
            advice = " without a missing value. Give nan_policy='keep' (--nan-policy keep)"
            raise ValueError(f"the sample {name} has no rows{advice if sum(totals) else ''}")
        return cls(parts, list(complete), sum(totals) - sum(complete), sum(totals) > sum(complete))

    @property
    def count(self) -> int:
        """The number of rows that are used."""
        return sum(self.lengths)

    def each(self, label: str, function: Callable[[pd.DataFrame, int], Any]) -> list[Any]:
        """Return a list of ``function(part, the number of its first row)``, for each part."""
        return self.reduce(label, functools.partial(_in_a_list, function), execution.concatenated)  # type: ignore[no-any-return]

    def reduce(
        self, label: str, function: Callable[[pd.DataFrame, int], Any], combine: Any = sum
    ) -> Any:
        """Return the sum, or another combination, of such a function over the parts."""
        jobs = list(zip(self.parts, np.cumsum([0, *self.lengths]).tolist(), strict=False))
        run = functools.partial(_on_a_part, function, self.omit)
        return execution.map_reduce(label, run, jobs, combine)

    def sample(self, share: float) -> pd.DataFrame:
        """Return about a share of the rows, which do not depend on the parts."""
        return pd.concat(self.each("sample", functools.partial(_thinned, share)), ignore_index=True)


def _in_a_list(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Return a function's result in a list, so that concatenating keeps every part's result."""
    return [function(*arguments)]


def _counted(finds_gaps: bool, part: pd.DataFrame) -> tuple[int, int, list[str]]:
    """Return a part's numbers of rows and of complete rows, and its columns that have gaps.

    Unless it ``finds_gaps``, it takes every row as complete.
    """
    if not finds_gaps:
        return len(part), len(part), []
    gaps = part.isna()
    return len(part), int((~gaps.any(axis=1)).sum()), list(part.columns[gaps.any()])


def _on_a_part(function: Callable[..., Any], omit: bool, part: pd.DataFrame, start: int) -> Any:
    return function(part.dropna() if omit else part, start)


def _thinned(share: float, part: pd.DataFrame, start: int) -> pd.DataFrame:
    """Return about a share of a part's rows, chosen by their numbers in the whole table."""
    return part.iloc[np.flatnonzero(spread_evenly(start, len(part)) < share)]
