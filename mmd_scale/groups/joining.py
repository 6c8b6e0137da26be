"""Arguments of any kind, with a value for each row, as one table of pandas or of Dask."""

from __future__ import annotations

import itertools
from typing import Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.data.assembly import of_one_table
from mmd_scale.data.convert import Labelled, as_matrix
from mmd_scale.data.frames import POSITIONAL, as_pandas, is_a, is_frame

#: For each argument, what the user calls its columns; by their names in the one joined table.
Roles = dict[str, dict[str, Any]]


def is_lazy(table: Any) -> bool:
    return dask.is_dask_collection(table)


def as_table(role: str, value: Any) -> Any:
    """Any argument as a table of pandas or of Dask. An array's index is marked as positions."""
    value, columns = value[:2] if isinstance(value, Labelled) else (as_pandas(value), None)
    if is_frame(value):
        return value.to_frame() if value.ndim == 1 else value
    if is_a(value, "xarray", "DataArray"):
        columns, value = columns or ((value.name,) if value.ndim == 1 else None), value.data
    if role not in ("by", "clusters") or is_a(value, "zarr", "Array"):
        value = as_matrix(value, role)[0]
    if is_lazy(value):
        import dask.dataframe as dd

        value = value.reshape(len(value), -1)
        return dd.from_dask_array(value, columns=list(columns or range(value.shape[1])))
    if np.isscalar(value):
        raise TypeError(f"{role} must have a value for each row, not {value!r}")
    flat = not isinstance(value, np.ndarray) or value.ndim == 1
    table = pd.DataFrame({0: pd.Series(value).array}) if flat else pd.DataFrame(value, copy=False)
    table.columns, table.attrs[POSITIONAL] = list(columns or table.columns), True
    return table


def joined(tables: dict[str, Any], roles: Roles) -> Any:
    renamed = {role: _renamed(table, list(roles[role])) for role, table in tables.items()}
    first, *_ = [role for role, table in tables.items() if is_lazy(table)] or tables
    if is_lazy(tables[first]):
        return _joined_lazily(first, renamed)
    indexed = [role for role, table in tables.items() if not table.attrs.get(POSITIONAL)]
    for role, table in tables.items():
        if len(table) != len(tables[first]):
            raise ValueError(
                f"mismatched lengths: {first} has {len(tables[first]):,} rows and {role} "
                f"{len(table):,}"
            )
        if role in indexed and not table.index.equals(tables[indexed[0]].index):
            raise ValueError(
                f"{indexed[0]} and {role} have different indexes: align them, or pass arrays"
            )
    whole = pd.concat([table.reset_index(drop=True) for table in renamed.values()], axis=1)
    whole.attrs = {POSITIONAL: True}
    return whole


def _renamed(table: Any, names: list[str]) -> Any:
    table = table.copy() if is_lazy(table) else table.copy(deep=False)
    table.columns = names
    return table


def _joined_lazily(first: str, tables: dict[str, Any]) -> Any:
    import dask.dataframe as dd

    lead = tables[first]
    if all(of_one_table(lead, table) for table in tables.values()):
        return dd.map_partitions(_side_by_side, *tables.values(), align_dataframes=False)
    # Tables from different sources are matched by position, which takes a pass to count rows.
    lengths = lead.map_partitions(len).compute().tolist()
    columns = [_cut(role, table, lengths, first) for role, table in tables.items()]
    metas = [table._meta if is_lazy(table) else table[:0] for table in tables.values()]
    parts = [dask.delayed(_side_by_side)(*each) for each in zip(*columns, strict=True)]
    return dd.from_delayed(parts, _side_by_side(*metas), verify_meta=False)


def _cut(role: str, table: Any, lengths: list[int], first: str) -> list[Any]:
    """A table in parts of some lengths."""
    lazy = is_lazy(table)
    own = table.map_partitions(len).compute().tolist() if lazy else [len(table)]
    if sum(own) != sum(lengths):
        raise ValueError(
            f"mismatched lengths: {first} has {sum(lengths):,} rows and {role} {sum(own):,}"
        )
    ends, wanted = np.cumsum([0, *own]), np.cumsum([0, *lengths])
    spans = list(itertools.pairwise(wanted))
    if not lazy:
        return [table.iloc[a:b] for a, b in spans]
    parts = table.to_delayed()
    firsts = np.minimum(np.searchsorted(ends, wanted[:-1], "right") - 1, len(parts) - 1)
    lasts = np.maximum(np.searchsorted(ends, wanted[1:]), firsts + 1)
    return [
        dask.delayed(_between)(parts[i:j], a - ends[i], b - ends[i])
        for (a, b), i, j in zip(spans, firsts, lasts, strict=True)
    ]


def _between(parts: list[pd.DataFrame], start: int, stop: int) -> pd.DataFrame:
    return pd.concat(parts).iloc[start:stop]


def _side_by_side(*parts: pd.DataFrame) -> pd.DataFrame:
    if len(set(map(len, parts))) > 1:
        raise ValueError("the arguments' partitions hold different rows: take them from one table")
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
