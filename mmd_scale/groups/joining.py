"""Joining the arguments that have a value for each row into one table of pandas or of Dask.

A role is the name of such an argument, such as "data", "by" or "weights".
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.data import alignment
from mmd_scale.data.convert import Labelled, as_matrix, column_labels
from mmd_scale.data.frames import POSITIONAL, as_pandas, as_series, holds_labels, is_a, is_frame
from mmd_scale.data.rows import CLUSTERS
from mmd_scale.problems.absorbing import is_a_list_of_columns
from mmd_scale.types import Frame

if TYPE_CHECKING:
    import dask.dataframe as dd

#: For each argument, a map from its columns' names in the joined table to the user's own names.
Roles = dict[str, dict[str, Any]]


def is_lazy(table: Any) -> bool:
    return dask.is_dask_collection(table)


def as_table(role: str, value: Any) -> Frame:
    """Return an argument as a table of pandas or Dask. One from an array is matched by position."""
    if role == "absorb" and is_a_list_of_columns(value):
        return _of_factors({f"absorb[{k}]": each for k, each in enumerate(value)})
    value, columns = value if isinstance(value, Labelled) else (as_pandas(value), None)
    if is_frame(value):
        return value.to_frame() if value.ndim == 1 else value
    if is_a(value, "xarray", "DataArray"):
        columns = columns or ((value.name,) if value.ndim == 1 else column_labels(value))
        value = value.data
    if not _are_labels(role, value) or is_a(value, "zarr", "Array"):
        value = as_matrix(value, role)[0]
    if is_lazy(value):
        import dask.dataframe as dd

        value = value[:, None] if value.ndim == 1 else value
        return dd.from_dask_array(value, columns=list(columns or range(value.shape[1])))
    if np.isscalar(value):
        raise TypeError(f"{role} must have a value for each row, not {value!r}")
    flat = not isinstance(value, np.ndarray) or value.ndim == 1
    table = pd.DataFrame({0: as_series(value)}) if flat else pd.DataFrame(value, copy=False)
    table.columns = list(columns or table.columns)
    table.attrs[POSITIONAL] = True
    return table


def _of_factors(factors: dict[str, Any]) -> pd.DataFrame:
    """Return one table of several absorbed factors, which are given by what messages call them.

    It has the index of any factor that has one, by which its rows are matched with the data's.
    """
    tables = {name: as_table("absorb", each) for name, each in factors.items()}
    roles = {
        name: {f"{name} {k}": label for k, label in enumerate(table.columns)}
        for name, table in tables.items()
    }
    labels = [label for role in roles.values() for label in role.values()]
    names = [label if isinstance(label, str) else f"absorb_{k}" for k, label in enumerate(labels)]
    together = _renamed(joined(tables, roles, factors), names)
    if not is_lazy(together):
        for table in tables.values():
            if not table.attrs.get(POSITIONAL):
                together.index, together.attrs = table.index, {}
    return together


def _are_labels(role: str, value: Any) -> bool:
    """Return whether an array or a list must keep its values, and not be turned into numbers."""
    if role in ("by", "absorb", *CLUSTERS):
        return True
    if role == "covariates":  # which have factors only in a table
        return False
    if isinstance(value, list | tuple):
        return any(isinstance(each, str) for each in value)
    return hasattr(value, "dtype") and holds_labels(value.dtype)


def joined(tables: dict[str, Any], roles: Roles, originals: dict[str, Any]) -> Any:
    """Return the tables side by side, with the names that ``roles`` gives their columns.

    ``tables`` has each argument's table by the argument's name, and ``originals`` has what it was
    made from. The result is lazy if any of the tables is.
    """
    renamed = {role: _renamed(table, list(roles[role])) for role, table in tables.items()}
    first_lazy = next((table for table in tables.values() if is_lazy(table)), None)
    if all(alignment.of_one_table(first_lazy, table) for table in tables.values()):
        import dask.dataframe as dd

        return dd.map_partitions(_Pairing(list(tables)), *renamed.values(), align_dataframes=False)
    arrays = {k: v for k, v in originals.items() if k in tables and is_a(v, "xarray", "DataArray")}
    lengths = alignment.check_rows(tables | arrays)
    for role, table in tables.items():
        if role not in lengths:
            lengths[role] = (
                tuple(table.map_partitions(len).compute()) if is_lazy(table) else (len(table),)
            )
    alignment.check_lengths({role: sum(lengths[role]) for role in tables})
    if first_lazy is None:
        all_columns = _side_by_side(*renamed.values())
        all_columns.attrs = {POSITIONAL: True}
        return all_columns
    return _joined_by_position(renamed, lengths)


def _renamed(table: Frame, names: list[str]) -> Frame:
    table = table.copy() if is_lazy(table) else table.copy(deep=False)
    table.columns = names
    return table


def _joined_by_position(
    tables: dict[str, Any], lengths: dict[str, tuple[int, ...]]
) -> dd.DataFrame:
    """Return the tables side by side as a Dask table, partitioned as the first lazy one is."""
    import dask.dataframe as dd

    target_lengths = next(lengths[role] for role, table in tables.items() if is_lazy(table))
    columns = [
        _repartitioned(table, lengths[role], target_lengths) for role, table in tables.items()
    ]
    metas = [table._meta if is_lazy(table) else table[:0] for table in tables.values()]
    parts = [dask.delayed(_side_by_side)(*each) for each in zip(*columns, strict=True)]
    return dd.from_delayed(parts, _side_by_side(*metas), verify_meta=False)


def _repartitioned(
    table: Frame, old_lengths: tuple[int, ...], new_lengths: tuple[int, ...]
) -> list[Any]:
    """Return a table as a list of parts of the ``new_lengths``, delayed if the table is lazy."""
    old_edges = np.cumsum([0, *old_lengths])
    new_edges = np.cumsum([0, *new_lengths])
    spans = list(itertools.pairwise(new_edges))
    if not is_lazy(table):
        return [table.iloc[a:b] for a, b in spans]
    parts = table.to_delayed()
    # Each new part lies within the old partitions from its ``firsts`` up to its ``stops``.
    firsts = np.minimum(np.searchsorted(old_edges, new_edges[:-1], "right") - 1, len(parts) - 1)
    stops = np.maximum(np.searchsorted(old_edges, new_edges[1:]), firsts + 1)
    return [
        dask.delayed(_between)(parts[i:j], a - old_edges[i], b - old_edges[i])
        for (a, b), i, j in zip(spans, firsts, stops, strict=True)
    ]


def _between(parts: list[pd.DataFrame], start: int, stop: int) -> pd.DataFrame:
    """Return the rows from ``start`` to ``stop`` of some consecutive partitions."""
    return pd.concat(parts).iloc[start:stop]


class _Pairing:
    """Joins one partition of each argument, once their indexes are seen to agree."""

    def __init__(self, roles: list[str]) -> None:
        self.roles = roles

    def __call__(self, *parts: pd.DataFrame) -> pd.DataFrame:
        alignment.check_rows(dict(zip(self.roles, parts, strict=True)))
        return _side_by_side(*parts)


def _side_by_side(*parts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
