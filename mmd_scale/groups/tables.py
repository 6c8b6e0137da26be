"""The groups of a table's rows, by their keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.data.levels import merged_order
from mmd_scale.design.formulas import has_dot
from mmd_scale.errors import nearest
from mmd_scale.groups.base import BY_ROW, Arguments, Groups, Piece, has_rows
from mmd_scale.groups.joining import Roles, as_table, is_lazy, joined
from mmd_scale.problems.inputs import column_names, named_columns
from mmd_scale.problems.settings import Settings
from mmd_scale.store import migrations
from mmd_scale.types import Array, Frame, FrameColumn

# The arguments that stay tables. Any other is one column.
_TABLES = ("data", "by", "covariates", "absorb")
# A row's position is its partition's number, shifted by this many bits, plus its place there. No
# partition has 2^40 rows, so positions sort as the rows do.
_POSITION_BITS = 40


def _argument(frame: Frame, role: str, roles: Roles) -> Frame | FrameColumn:
    """Return one argument's columns of the joined table, under the user's own names."""
    role_columns = frame[list(roles[role])].rename(columns=roles[role])
    return role_columns if role in _TABLES else role_columns[role_columns.columns[0]]


def _arguments(frame: Frame, roles: Roles, settings: Settings) -> Arguments:
    """Return the data and the settings for a fit of these rows of the joined table."""
    given = {role: _argument(frame, role, roles) for role in BY_ROW if role in roles}
    return _argument(frame, "data", roles), replace(settings, **given)


@dataclass
class _Rows(Piece):
    """The joined table's rows for some groups, in memory, one group after another."""

    frame: pd.DataFrame
    roles: Roles
    codes: Array
    sizes: Array

    @functools.cached_property
    def _bounds(self) -> Array:
        """The first row of each group in the frame, and then the number of rows."""
        return np.r_[0, self.sizes.cumsum()]

    def arguments(self, k: int, settings: Settings) -> Arguments:
        return _arguments(self.frame.iloc[slice(*self._bounds[k : k + 2])], self.roles, settings)

    def together(self, settings: Settings) -> Arguments:
        return _arguments(self.frame, self.roles, settings)


class TableGroups(Groups):
    """A table's rows, grouped by the keys ``by``.

    One ``frame`` joins the data, the keys and every argument that has a value for each row.
    ``roles`` says which of its columns belong to each argument, and ``keys`` are its names for the
    columns of ``by``. ``unlabelled`` counts the rows that are left out for a missing key.
    """

    def __init__(self, data: Any, by: Any, settings: Settings) -> None:
        tables = {"data": as_table("data", data)}
        tables["by"], tables["data"] = _split_off_keys(by, tables["data"], settings)
        given = {role: getattr(settings, role) for role in BY_ROW}
        tables |= {role: as_table(role, value) for role, value in given.items() if has_rows(value)}
        for role, table in tables.items():
            if role not in _TABLES and len(table.columns) != 1:
                raise ValueError(f"{role} must be one column, with a value for each row")
        self.roles: Roles = {
            role: {f"{role} {k}": name for k, name in enumerate(table.columns)}
            for role, table in tables.items()
        }
        self.frame = joined(tables, self.roles, {"data": data, "by": by, **given})
        self.lazy = any(map(is_lazy, tables.values()))
        self.keys = list(self.roles["by"])
        self._survey(settings.nan_policy)

    def _survey(self, nan_policy: str) -> None:
        """Count the rows of each combination of keys, and set the axes, cells and sizes."""
        keys = self.frame[self.keys]
        if self.lazy:
            parts = dask.compute(*map(dask.delayed(_count_keys), keys.to_delayed()))
        else:
            parts = (_count_keys(keys),)
        counts = pd.concat(parts)
        missing = counts[self.keys].isna().any(axis=1)
        if missing.any() and nan_policy != "omit":
            raise ValueError(
                f"by has no label in {counts['size'][missing].sum():,} rows: remove them, or give "
                "nan_policy='omit'"
            )
        self.unlabelled = int(counts["size"][missing].sum())
        counts = counts[~missing]
        if not len(counts):
            raise ValueError("data is empty: no row has a label")
        names = [name if isinstance(name, str) else None for name in self.roles["by"].values()]
        self.axes = {}
        for k, (name, key) in enumerate(zip(names, self.keys, strict=True)):
            default_name = f"group_{k}" if len(names) > 1 else "group"
            dtypes = [part[key].dtype for part in parts]
            self.axes[name or default_name] = _axis_labels(counts[key], dtypes, name)
        if len(self.axes) < len(names):
            raise ValueError(f"by names a key twice: {names}")
        if math.prod(self.shape) >= 2**63:  # a flat place must fit in a 64-bit integer
            raise ValueError(f"the keys {', '.join(self.axes)} have too many combinations")
        self.coords = {name: (name, axis.to_numpy()) for name, axis in self.axes.items()}
        axes = list(self.axes.values())
        self.cells, codes = np.unique(_cells(self.keys, axes, counts), return_inverse=True)
        self.sizes = np.bincount(codes, counts["size"]).astype(int)
        self._codes_of = functools.partial(_codes, self.keys, axes, self.cells)

    @functools.cached_property
    def _order_and_starts(self) -> tuple[Array, Array]:
        """The rows' positions sorted by group, and where each group begins among them.

        This is for a table in memory. Rows without a label come first.
        """
        order = np.argsort(self._codes_of(self.frame), kind="stable")
        return order, np.r_[0, self.sizes.cumsum()] + len(order) - self.sizes.sum()

    def example(self, settings: Settings) -> Arguments:
        return _arguments(self.frame, self.roles, settings)

    def alone(self, code: int, settings: Settings) -> Arguments:
        if self.lazy:
            group_rows = self.frame.map_partitions(
                _rows_of_group, self._codes_of, code, meta=self.frame._meta
            )
        else:
            order, starts = self._order_and_starts
            group_rows = self.frame.iloc[order[slice(*starts[code : code + 2])]]
        return _arguments(group_rows, self.roles, settings)

    def pieces(self, plan: Sequence[Array]) -> list[Any]:
        sizes = [self.sizes[codes] for codes in plan]
        frames = self._shuffled(plan) if self.lazy else self._gathered(plan)
        return [
            (_Rows, (frame, self.roles, codes, group_sizes))
            for frame, codes, group_sizes in zip(frames, plan, sizes, strict=True)
        ]

    def _gathered(self, plan: Sequence[Array]) -> list[pd.DataFrame]:
        """Return each task's rows of a table in memory, one group after another."""
        order, starts = self._order_and_starts
        without_keys = self.frame.drop(columns=self.keys)
        frames = []
        for codes in plan:
            sizes = self.sizes[codes]
            starts_in_task = sizes.cumsum() - sizes
            places = np.repeat(starts[codes] - starts_in_task, sizes) + np.arange(sizes.sum())
            frames.append(without_keys.take(order[places]))
        return frames

    def _shuffled(self, plan: Sequence[Array]) -> list[Any]:
        """Return a lazy table for each task. Within a group, rows keep their order."""
        if not plan:
            return []
        # The last entry is for the rows without a label, whose code is -1.
        tasks, ranks = np.full((2, len(self.sizes) + 1), -1)
        for k, codes in enumerate(plan):
            tasks[codes], ranks[codes] = k, np.arange(len(codes))
        mark = functools.partial(_marked, self._codes_of, self.keys, tasks, ranks)
        meta = mark(self.frame._meta, {"number": 0})
        marked = self.frame.map_partitions(_Marker(mark), meta=meta, enforce_metadata=False)
        parts = marked.set_index("task", divisions=list(range(len(plan) + 1))).to_delayed()
        return [dask.delayed(_in_order)(part) for part in parts]

    def contents(self) -> Any:
        names = {role: list(map(str, columns.values())) for role, columns in self.roles.items()}
        return names, self.frame

    def earlier_digest(self) -> str:
        return migrations.table_digest(self.frame)


class _Marker:
    """Wraps ``mark`` in a signature with ``partition_info``, which Dask looks for by name."""

    def __init__(self, mark: Any) -> None:
        self.mark = mark

    def __call__(self, part: pd.DataFrame, partition_info: Any = None) -> pd.DataFrame:
        return self.mark(part, partition_info)


def _marked(
    codes_of: Any, keys: list[str], tasks: Array, ranks: Array, part: pd.DataFrame, info: Any
) -> pd.DataFrame:
    """Return a partition's rows that some task needs, with the columns task, rank and place.

    The place is a row's position in the whole table. ``codes_of`` gives each row's group. By group,
    ``tasks`` has its task, or -1 for none, and ``ranks`` its number within that task. ``info`` is
    Dask's ``partition_info``.
    """
    codes = codes_of(part)
    place = (info["number"] << _POSITION_BITS) + np.arange(len(part))
    part = part.drop(columns=keys).assign(task=tasks[codes], rank=ranks[codes], place=place)
    return part[tasks[codes] >= 0]


def _in_order(part: pd.DataFrame) -> pd.DataFrame:
    """Return a task's marked rows by group, and within a group in their first order."""
    return part.sort_values(["rank", "place"], ignore_index=True)


def _rows_of_group(part: pd.DataFrame, codes_of: Any, code: int) -> pd.DataFrame:
    """Return a partition's rows of one group. ``codes_of`` gives each row's group."""
    return part[codes_of(part) == code]


def _count_keys(keys: pd.DataFrame) -> pd.DataFrame:
    """Return each combination of keys that occurs, with its number of rows as ``size``."""
    groups = keys.groupby(list(keys), observed=True, dropna=False, sort=False).ngroup().to_numpy()
    _, firsts, sizes = np.unique(groups, return_index=True, return_counts=True)
    return keys.iloc[firsts].assign(size=sizes)  # groupby's own labels would pass through floats


def _axis_labels(column: pd.Series, dtypes: list[Any], name: Any) -> pd.Index:
    """Return one key's labels: all a categorical's categories in their order, or else sorted.

    ``dtypes`` are the key's types in each partition.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Index(column.cat.categories.to_numpy())
    if all(getattr(dtype, "ordered", False) for dtype in dtypes):  # each partition has its own
        return pd.Index(merged_order({tuple(each.categories): 0 for each in dtypes}, name))
    distinct = pd.Index(column.unique().tolist(), tupleize_cols=False)
    try:
        return distinct.sort_values()
    except TypeError:  # labels of several types
        return distinct[np.argsort(distinct.map(repr))]


def _codes(keys: list[str], axes: list[pd.Index], cells: Array, part: pd.DataFrame) -> Array:
    """Return each row's group, or -1 for a row without a label."""
    return pd.Index(cells).get_indexer(_cells(keys, axes, part))


def _cells(keys: list[str], axes: list[pd.Index], part: pd.DataFrame) -> Array:
    """Return each row's flat place on the axes, or -1 for a row without a label."""
    places = []
    for key, axis in zip(keys, axes, strict=True):
        distinct_index, distinct = pd.factorize(part[key])
        on_the_axis = axis.get_indexer(pd.Index(distinct.tolist(), tupleize_cols=False))
        places.append(np.r_[on_the_axis, -1][distinct_index])  # pandas numbers a missing label -1
    flat_places = np.ravel_multi_index(places, list(map(len, axes)), "clip")
    return np.where(np.min(places, axis=0) < 0, -1, flat_places)


def _as_key_table(by: Any) -> Frame:
    """Return keys that are given as values: a label for each row, or a list of such columns."""
    are_columns = isinstance(by, list | tuple) and by and all(np.ndim(each) == 1 for each in by[:2])
    if not are_columns or isinstance(by[0], tuple):  # a tuple is one row's labels
        return as_table("by", by)
    tables = {f"key {k}": as_table("by", each) for k, each in enumerate(by)}
    roles = {role: {role: table.columns[0]} for role, table in tables.items()}
    key_table = joined(tables, roles, dict(zip(tables, by, strict=True)))
    names = [table.columns[0] for table in tables.values()]
    key_table.columns = [name if isinstance(name, str) else k for k, name in enumerate(names)]
    return key_table


def _with_index_levels(part: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    """Return a table with some levels of its index as columns too.

    The index stays, since the other arguments' indexes must agree with it.
    """
    return part.reset_index(levels).set_axis(part.index)


def _split_off_keys(by: Any, data: Frame, settings: Settings) -> tuple[Any, Any]:
    """Return the keys as a table, and the data without the keys' columns.

    A key's column stays in the data if a formula or another option may name it.
    """
    names = column_names(by)
    like_labels = not named_columns(by) if is_lazy(data) else len(names) == len(data)
    if like_labels and len(names) > max(len(data.columns), 1):
        names = []  # that many texts are a label for each row, and no columns' names
    if not names:
        return _as_key_table(by), data
    index_names = (data._meta if is_lazy(data) else data).index.names
    levels = [name for name in names if name in index_names and name not in data.columns]
    if levels:
        copy_levels = functools.partial(_with_index_levels, levels=levels)
        data = data.map_partitions(copy_levels) if is_lazy(data) else copy_levels(data)
    for name in names:
        if name not in data.columns:
            hint = nearest(name, list(map(str, data.columns)))
            raise ValueError(f"by names the column {name!r}, which the table lacks{hint}")
    used_by_options = {name for role in BY_ROW for name in named_columns(getattr(settings, role))}
    explicit_formula = settings.formula is not None and not has_dot(settings.formula)
    unused = [] if explicit_formula else [name for name in names if name not in used_by_options]
    return data[names], data.drop(columns=unused)
