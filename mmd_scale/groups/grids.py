"""The cells of a DataArray, whose rows lie along one dimension."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from mmd_scale.data.alignment import check_rows
from mmd_scale.data.convert import Labelled, as_matrix
from mmd_scale.data.frames import POSITIONAL, as_pandas, is_frame
from mmd_scale.errors import nearest
from mmd_scale.families.catalogue import usual_name
from mmd_scale.groups.base import BY_ROW, Arguments, Groups, Piece, has_rows
from mmd_scale.problems.inputs import named_columns
from mmd_scale.problems.settings import Settings
from mmd_scale.store import migrations
from mmd_scale.types import Array, MaybeLazyArray

_OF_CLASSES = ("ordinal", "multinomial")  # the models whose parameters depend on the classes


@dataclass
class Cells(Piece):
    """Some cells of a grid, in memory.

    ``by_cell`` has the data and options that differ by cell, by argument name, each with a first
    axis of cells. ``common`` has those that all cells share. ``names`` label the covariates.
    """

    by_cell: dict[str, Array]
    common: dict[str, Any]
    names: tuple[str, ...] | None
    codes: Array

    @property
    def sizes(self) -> Array:  # type: ignore[override]
        return np.full(len(self.codes), self.by_cell["data"].shape[1])

    def arguments(self, k: int, settings: Settings) -> Arguments:
        given = self.common | {role: values[k] for role, values in self.by_cell.items()}
        if "covariates" in self.by_cell:
            given["covariates"] = Labelled(given["covariates"], self.names)
        return given.pop("data"), replace(settings, **given)

    def together(self, settings: Settings) -> Arguments:
        data, covariates = self.by_cell["data"], self.common.get("covariates")
        if "covariates" in self.by_cell:
            covariates = Labelled(self.by_cell["covariates"].reshape(data.size, -1), self.names)
        elif covariates is not None:
            tiled_rows = np.tile(np.arange(data.shape[1]), len(data))
            covariates = as_pandas(covariates)
            if is_frame(covariates):
                covariates = covariates.iloc[tiled_rows].reset_index(drop=True)
            else:
                matrix, names = as_matrix(covariates, "covariates")
                covariates = Labelled(np.asarray(matrix)[tiled_rows], names)
        return data.ravel(), replace(settings, covariates=covariates)


class GridGroups(Groups):
    """The cells of a DataArray as groups, whose rows lie along ``dim``.

    An option with a value for each row may be a DataArray or a coordinate's name. Then it is in
    ``arrays`` with the data, under its role: the name of its argument, such as "weights". Each of
    those has the shape (*cells, rows), and covariates have a last axis, labelled by ``names``.
    Any other such option is the same for all cells, and is in ``common``. So are the tables of
    covariates that are not all numbers, and of several absorbed factors.

    ``template`` is the data without ``dim``, and ``row_labels`` has the labels along ``dim``.
    """

    def __init__(self, data: pd.DataFrame | xr.DataArray, dim: str, settings: Settings) -> None:
        if not isinstance(data, xr.DataArray):
            raise TypeError(f"dim is for a DataArray, not {type(data).__name__}: a table takes by")
        if settings.formula is not None:
            raise ValueError("formula is for a table, with by. With dim, give covariates")
        dims = list(dim) if isinstance(dim, list | tuple) else [dim]
        for name in dims:
            if name not in data.dims:
                hint = nearest(str(name), list(map(str, data.dims)))
                raise ValueError(f"dim {name!r} is not among the dimensions {data.dims}{hint}")
        as_matrix(np.empty(1, data.dtype), "data")  # which refuses what is no number
        if not data.size:
            raise ValueError(f"data is empty: its shape is {data.shape}")
        self.template = data.isel(dict.fromkeys(dims, 0), drop=True)
        self.coords = {k: v for k, v in data.coords.items() if not set(v.dims) & set(dims)}
        self.axes = {str(name): data.get_index(name) for name in self.template.dims}
        self.arrays: dict[str, Any] = {}
        self.common: dict[str, Any] = {}
        self.names: tuple[str, ...] | None = None
        if not data.chunks and not data.variable._in_memory:
            data = data.chunk({})
        for role, value in ({"data": data} | {k: getattr(settings, k) for k in BY_ROW}).items():
            names = named_columns(value)
            columns = _coordinates(role, names, data) if names else [value]
            if _need_a_table(role, columns):
                value = _shared_table(role, columns, data, dims)
            elif names:
                value = _stacked(columns)
            if isinstance(value, xr.DataArray):
                self.arrays[role] = self._broadcast(role, value, data, dims)
            elif has_rows(value):
                self.common[role] = value
        self.row_labels = {str(name): data.indexes[name] for name in dims if name in data.indexes}
        if len(dims) == 1:
            check_rows({"data": data.isel(dict.fromkeys(self.template.dims, 0)), **self.common})
        self.cells = np.arange(self.template.size)
        self.sizes = np.full(self.template.size, self.arrays["data"].shape[len(self.shape)])

    def _broadcast(
        self, role: str, value: xr.DataArray, data: xr.DataArray, dims: list[Any]
    ) -> MaybeLazyArray:
        """Return an argument's values broadcast to (*cells, rows), and columns for covariates."""
        _check_aligned(role, value, data)
        extra = [name for name in value.dims if name not in data.dims]
        most_extra = 1 if role == "covariates" else 0
        if len(extra) > most_extra:
            raise ValueError(f"{role} has the dimension {extra[-1]!r}, which data lacks")
        if role == "covariates":
            labels = value.get_index(extra[0]) if extra else [value.name or 0]
            self.names = tuple(map(str, labels))
        sizes_in_order = {name: data.sizes[name] for name in (*self.template.dims, *dims)}
        sizes_in_order |= {name: value.sizes[name] for name in extra}
        variable = value.variable.chunk({}) if data.chunks else value.variable
        values = variable.set_dims(sizes_in_order).data
        if dask.is_dask_collection(values) and max(values.numblocks[len(self.shape) :]) > 1:
            whole_cells = {k: -1 if k >= len(self.shape) else "auto" for k in range(values.ndim)}
            values = values.rechunk(whole_cells)
        column_axis = [len(self.names or ())] if role == "covariates" else []
        return values.reshape(*self.shape, -1, *column_axis)

    @property
    def lazy(self) -> bool:
        return any(map(dask.is_dask_collection, self.arrays.values()))

    def piece_maker(self) -> Any:
        """Return a function that makes a Piece from some codes and those cells' arrays."""
        return functools.partial(_cells, list(self.arrays), self.common, self.names)

    def example(self, settings: Settings) -> Arguments:
        # The first cell's responses are replaced. It may lack some classes, and where its
        # responses are missing, the covariates' levels would not count.
        data, settings = self.alone(0, settings)
        has_classes = usual_name(settings.model) in _OF_CLASSES
        return np.resize(self._classes if has_classes else 1.0, len(data)), settings

    @functools.cached_property
    def _classes(self) -> Array:
        """The distinct values of all the cells' data. If it is lazy, that takes a pass."""
        return np.asarray(np.unique(self.arrays["data"].ravel()))

    def alone(self, code: int, settings: Settings) -> Arguments:
        place = np.unravel_index(code, self.shape)
        group_values = (values[place][None] for values in self.arrays.values())
        return self.piece_maker()(np.array([code]), *group_values).arguments(0, settings)

    def pieces(self, plan: Sequence[Array]) -> list[Any]:
        flat = [a.reshape(-1, *a.shape[len(self.shape) :]) for a in self.arrays.values()]
        return [(self.piece_maker(), (codes, *(_taken(a, codes) for a in flat))) for codes in plan]

    def contents(self) -> Any:
        return self.axes, self.row_labels, self.names, self.arrays, self.common

    def earlier_digest(self) -> str:
        return migrations.grid_digest(self.arrays.values(), len(self.shape), self.common.values())


def _taken(values: Any, codes: Array) -> Any:
    """Return an array's cells at ``codes``: in memory, or as one delayed task if it is lazy."""
    if not dask.is_dask_collection(values):
        return values[codes]
    return values[codes].rechunk(-1).to_delayed().item()


def _cells(roles: list[str], common: Any, names: Any, codes: Array, *arrays: Array) -> Cells:
    return Cells(dict(zip(roles, arrays, strict=True)), common, names, codes)


def _coordinates(role: str, names: list[str], data: xr.DataArray) -> list[xr.DataArray]:
    """Return the named coordinates, or refuse a name that the data lacks."""
    for name in names:
        if name not in data.coords:
            hint = nearest(name, list(map(str, data.coords)))
            raise ValueError(f"{role} names the coordinate {name!r}, which data lacks{hint}")
    return [data.coords[name] for name in names]


def _stacked(columns: list[xr.DataArray]) -> xr.DataArray:
    """Return coordinates as one DataArray, with several along "covariate"."""
    if len(columns) == 1:
        return columns[0]
    # The trailing space keeps a variable's name from clashing with its coordinate's.
    return (
        xr.Dataset({f"{column.name} ": column for column in columns})
        .to_dataarray("covariate")
        .assign_coords(covariate=[column.name for column in columns])
    )


def _check_aligned(role: str, value: xr.DataArray, data: xr.DataArray) -> None:
    """Refuse an argument whose labels differ from the data's."""
    try:
        xr.align(value, data, join="exact")
    except ValueError as error:
        raise ValueError(f"{role} and data have different coordinates: {error}") from None


def _need_a_table(role: str, columns: list[Any]) -> bool:
    """Return whether an argument's columns are DataArrays that one array cannot stand for."""
    if not isinstance(columns[0], xr.DataArray):
        return False
    if role == "covariates":
        return any(column.dtype.kind not in "biuf" for column in columns)
    if role != "absorb" and len(columns) > 1:
        raise ValueError(f"{role} takes one coordinate, and not {len(columns)}")
    return len(columns) > 1


def _shared_table(
    role: str, columns: list[xr.DataArray], data: xr.DataArray, dims: list[Any]
) -> pd.DataFrame:
    """Return columns that lie along ``dims`` as a table, in which each keeps its type."""
    for column in columns:
        _check_aligned(role, column, data)
        others = [name for name in column.dims if name not in dims]
        if others:
            what = "dates or text" if role == "covariates" else "several factors"
            raise ValueError(
                f"with {what}, {role} must be the same for every cell, and {column.name!r} has "
                f"the dimension {others[0]!r}: give a table, with by"
            )
    variables = {k: column.variable.to_base_variable() for k, column in enumerate(columns)}
    places = {name: np.arange(data.sizes[name]) for name in dims}
    table = xr.Dataset(variables, places).to_dataframe(dims).reset_index(drop=True)
    table.columns = [str(column.name or 0) for column in columns]
    table.attrs[POSITIONAL] = True
    return table
