"""A store over a grid of cells, which fills batch by batch, resumes and grows.

A cell is one combination of the axes' labels, such as a sweep's (epsilon, n, seed), and holds one
result. A batch is the cells in one chunk of every variable, so no two writers share a chunk, and
its ``done`` is written last. Growth appends to the axes, and readers see it only once the root's
metadata is consolidated. "Group" here means a zarr group.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import zarr

from mmd_scale.store import format
from mmd_scale.store.format import CELL_REVISION, DONE, ERROR
from mmd_scale.store.lease import Lease
from mmd_scale.store.lost_chunks import lost_cells
from mmd_scale.store.migrations import upgraded_settings
from mmd_scale.types import FLOAT_BYTES, Array

#: Up to format 2, the configuration held a digest of the data under one of these keys.
_EARLIER_DIGESTS = ("data", "data.rows_digest")
_ADVICE = "Use another store, or discard this one: sweep and chains do so with --overwrite"
_AXIS_CHUNK = 2**16  # labels in a chunk of an axis, which take 512 kB, so that most axes have one


class Variable(NamedTuple):
    """The dimensions and the type of one stored array."""

    dims: tuple[str, ...]
    dtype: Any = float


@dataclass(frozen=True)
class Layout:
    """The axes, variables and settings of a store over a grid of cells.

    ``axes`` span the cells and may grow. A batch is ``batch_size`` cells along the last axis.
    ``others`` has the labels of the dimensions within a cell, such as chain and draw.
    ``axis_attributes`` has, by axis, the attributes from ``encode_axis``. Variables are named
    "group/name". ``kind`` is as in ``format.stamp``, and ``attributes`` are added to the root's.

    ``settings`` must stay the same for the life of the store, and so must the data's
    ``fingerprint``. The exceptions are in ``growing``, which maps each axis that may grow to the
    setting that gives its labels. For a store from before fingerprints, ``had_this_data`` decides
    whether the data is the same, from the store's location and attributes.
    """

    kind: str
    axes: dict[str, Array]
    others: dict[str, Array]
    batch_size: int
    variables: dict[str, Variable]
    settings: dict[str, Any]
    growing: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    axis_attributes: dict[str, dict[str, str]] = field(default_factory=dict)
    fingerprint: str | None = None
    had_this_data: Callable[[str, dict[str, Any]], bool] | None = None

    def __post_init__(self) -> None:
        names = [path.partition("/")[2] for path in self.variables]
        format.check_names([*names, *self.others])
        format.check_names(
            self.axes, [path.partition("/")[2] for path in (DONE, ERROR, CELL_REVISION)]
        )

    @property
    def all_variables(self) -> dict[str, Variable]:
        """Return the variables, together with those that record each cell's status."""
        cells = tuple(self.axes)
        dtypes = {ERROR: str, CELL_REVISION: int, DONE: bool}
        return self.variables | {name: Variable(cells, dtype) for name, dtype in dtypes.items()}

    @property
    def cell_count(self) -> int:
        """Return the number of cells on the axes."""
        return math.prod(map(len, self.axes.values()))

    @property
    def nbytes(self) -> int:
        """Return the size of the variables in bytes, uncompressed."""
        sizes = {dim: len(values) for dim, values in (self.axes | self.others).items()}
        return sum(
            FLOAT_BYTES * math.prod(sizes[dim] for dim in v.dims) for v in self.variables.values()
        )


class Batch(NamedTuple):
    """Cells that share a chunk.

    They have one index on each of the ``leading`` axes, and each its own index on the ``last``.
    ``leading_values`` and ``last_values`` are the labels at those indices.
    """

    leading: tuple[int, ...]
    last: list[int]
    leading_values: tuple[Any, ...]
    last_values: list[Any]

    @property
    def cell_count(self) -> int:
        return len(self.last)


def check(location: str, layout: Layout) -> bool:
    """Return whether there is a store to resume. Refuse one made with other settings or data."""
    metadata = format.root(location)
    if metadata is None or not format.committed(metadata):
        return False
    _check_settings(location, metadata["attributes"], layout)
    _check_data(location, metadata["attributes"], layout)
    _check_axes(location, layout)
    return True


def _check_settings(location: str, attributes: dict[str, Any], layout: Layout) -> None:
    """Refuse a store of another kind, or one that was made with other settings."""
    if attributes["kind"] != layout.kind:
        raise ValueError(
            f"{location} is a {attributes['kind']} store, not {layout.kind}. {_ADVICE}"
        )
    stored = _flatten(upgraded_settings(attributes, layout.settings))
    wanted = _flatten(json.loads(json.dumps(layout.settings)))  # in the types that JSON has
    may_differ = {*layout.growing.values(), *_EARLIER_DIGESTS}
    for key in sorted((stored.keys() | wanted.keys()) - may_differ):
        if stored.get(key) != wanted.get(key):
            raise ValueError(
                f"{location} was made with {key} = {stored.get(key)!r}, and the configuration "
                f"has {wanted.get(key)!r}. {_ADVICE}"
            )


def _check_data(location: str, attributes: dict[str, Any], layout: Layout) -> None:
    """Refuse a store that was made from other data."""
    if "fingerprint" in attributes or not layout.had_this_data:
        same = attributes.get("fingerprint") == layout.fingerprint
    else:
        same = layout.had_this_data(location, attributes)
    if not same:
        raise ValueError(
            f"{location} was made with other data: the rows, their order, their names or their "
            f"labels have changed. {_ADVICE}"
        )


def _check_axes(location: str, layout: Layout) -> None:
    """Refuse a store with other dimensions, or with a label that a growing axis has dropped."""
    group = format.group(location)
    dims = group[DONE].metadata.dimension_names
    if dims != tuple(layout.axes):
        raise ValueError(
            f"{location} has the dimensions {dims}, and the data has {tuple(layout.axes)}. "
            f"{_ADVICE}"
        )
    for dim, key in layout.growing.items():
        stored_labels = group[f"status/{dim}"][:]
        dropped = stored_labels[~np.isin(stored_labels, layout.axes[dim])]
        if len(dropped):
            raise ValueError(
                f"{key} may only grow: {location} has {dim} {dropped[-1]}, and the configuration "
                f"does not. {_ADVICE}"
            )


def _flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested dicts as one dict, whose keys are joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


@dataclass(frozen=True)
class Grid:
    """The writer's handle on a store, small enough to send with every task.

    ``dims`` are the names of the axes that span the cells.
    """

    lease: Lease
    dims: tuple[str, ...]

    @classmethod
    def prepared(cls, lease: Lease, layout: Layout) -> Grid:
        """Return the handle, after creating the store or adding missing cells and variables."""
        location = lease.store
        attributes = format.stamp(layout.kind) | layout.attributes
        attributes["configuration"] = json.dumps(layout.settings)
        if layout.fingerprint:
            attributes["fingerprint"] = layout.fingerprint
        with format.quiet():
            if check(location, layout):
                _grow(location, layout, attributes)
            else:
                format.begin(location, attributes)
                _lay_out(location, layout, layout.axes, layout.batch_size)
                format.commit(location, attributes)
        return cls(lease, tuple(layout.axes))

    def write(self, batch: Batch, values: Mapping[str, Array], errors: list[str]) -> None:
        """Write a batch's results, and mark each cell that has no error as done.

        Each value has the batch's cells on its first axis. ``errors`` has a message for each cell,
        which is empty if it succeeded.
        """
        self.lease.check()
        group = format.group(self.lease.store, "r+")
        done = np.array([not error for error in errors])
        revisions = np.where(done, format.REVISION, 0)
        status = {ERROR: np.array(errors, object), CELL_REVISION: revisions, DONE: done}
        first = batch.last[0]
        count = batch.cell_count
        contiguous = batch.last == list(range(first, first + count))
        last = slice(first, first + count) if contiguous else np.array(batch.last)
        places = dict(zip(self.dims, (*batch.leading, last), strict=True))
        for name, value in {**values, **status}.items():
            array = _keep_empty_chunks(group[name])
            dims = array.metadata.dimension_names
            value_dims = [dim for dim in dims if dim not in self.dims[:-1]]
            index = tuple(places.get(dim, slice(None)) for dim in dims)
            array.oindex[index] = np.moveaxis(value, 0, value_dims.index(self.dims[-1]))


def pending(location: str, layout: Layout) -> Iterator[Batch]:
    """Yield the batches of the layout's cells that are on the store's axes and are not done."""
    group = format.group(location)
    axes = {dim: group[f"status/{dim}"][:] for dim in layout.axes}
    wanted = [np.isin(axes[dim], leading_values) for dim, leading_values in layout.axes.items()]
    *leading_axes, last_axis = axes.values()
    done = group[DONE]
    for leading_indices in itertools.product(
        *(np.flatnonzero(mask).tolist() for mask in wanted[:-1])
    ):
        todo = np.flatnonzero(wanted[-1] & ~done[leading_indices])
        leading_values = tuple(
            axis.item(i) for axis, i in zip(leading_axes, leading_indices, strict=True)
        )
        chunk_of_cell = todo // done.chunks[-1]
        for indices in np.split(todo, np.flatnonzero(np.diff(chunk_of_cell)) + 1):
            if len(indices):
                yield Batch(
                    leading_indices, indices.tolist(), leading_values, last_axis[indices].tolist()
                )


def remaining(location: str, layout: Layout) -> int:
    """Return how many of the layout's cells are not done, or have lost a chunk."""
    if not check(location, layout):
        return layout.cell_count
    done = format.group(location)[DONE][...]
    lost, _ = lost_cells(location)
    return layout.cell_count - int(done.sum() - lost.sum())


def revisions(location: str) -> tuple[int, int]:
    """Return how many finished cells are from earlier revisions, and how many from this one."""
    group = format.group(location)
    by_cell = group[CELL_REVISION][...][group[DONE][...]]
    return int((by_cell < format.REVISION).sum()), int((by_cell == format.REVISION).sum())


def _grow(location: str, layout: Layout, attributes: dict[str, Any]) -> None:
    """Mark a store's lost cells as not done, and add the cells and variables that it lacks."""
    old = format.group(location)
    lost, _ = lost_cells(location)
    if lost.any():
        format.group(location, "r+")[DONE][...] = old[DONE][...] & ~lost
    axes = {}
    for dim, values in layout.axes.items():
        stored_labels = old[f"status/{dim}"][:]
        axes[dim] = np.r_[stored_labels, values[~np.isin(values, stored_labels)]]
    new_variables = [name for name in layout.all_variables if name not in old]
    if not new_variables and old[DONE].shape == tuple(map(len, axes.values())):
        return
    # The root keeps the attributes and the revision with which the store began.
    first_attributes = {key: old.attrs[key] for key in layout.attributes if key in old.attrs}
    first_attributes["revision"] = old.attrs.get("revision", 1)
    _lay_out(location, layout, axes, batch_size=old[DONE].chunks[-1])
    _fill_in(location, new_variables)
    format.commit(location, attributes | first_attributes)


def _keep_empty_chunks(array: zarr.Array) -> zarr.Array:
    """Return the array set to write even all-NaN chunks, so that a missing file means damage."""
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(array.metadata, array.store_path, config))


def _fill_in(location: str, names: list[str]) -> None:
    """Write every chunk of some new variables, with their fill values.

    Only a store of format 1 lacks ``CELL_REVISION``. Its finished cells get revision 1.
    """
    root = format.group(location, "r+", use_consolidated=False)
    for name in names:
        array = _keep_empty_chunks(root[name])
        array[...] = root[DONE][...].astype(int) if name == CELL_REVISION else array.fill_value


def _lay_out(location: str, layout: Layout, axes: dict[str, Array], batch_size: int) -> None:
    """Create or resize the store's arrays, and write their coordinates.

    Every step can be repeated, and none changes what the consolidated metadata shows.
    """
    root = format.group(location, "r+", use_consolidated=False)
    coords = axes | layout.others
    chunks = dict.fromkeys(axes, 1) | {list(axes)[-1]: batch_size}
    dims_by_group: dict[str, set[str]] = {}
    for path, variable in layout.all_variables.items():
        group, name = path.split("/")
        dims_by_group.setdefault(group, set()).update(variable.dims)
        sizes = [len(coords[dim]) for dim in variable.dims]
        chunk_shape = [
            chunks.get(dim, size) for dim, size in zip(variable.dims, sizes, strict=True)
        ]
        _require_array(root.require_group(group), name, variable, sizes, chunk_shape)
    for group, dims in dims_by_group.items():
        for dim in dims:
            values = coords[dim]
            variable = Variable((dim,), str if values.dtype.kind in "OU" else values.dtype)
            array = _keep_empty_chunks(
                _require_array(root[group], dim, variable, [len(values)], [_AXIS_CHUNK])
            )
            array[:] = values
            array.attrs.update(layout.axis_attributes.get(dim, {}))


def _require_array(
    group: zarr.Group, name: str, variable: Variable, shape: list[int], chunks: list[int]
) -> zarr.Array:
    """Return a group's array of this name, resized to the shape, or created if there is none."""
    if name in group:
        array = group[name]
        array.resize(tuple(shape))
        return array
    return group.create_array(
        name,
        shape=tuple(shape),
        chunks=tuple(chunks),
        dtype=variable.dtype,
        fill_value=np.nan if variable.dtype is float else None,
        dimension_names=variable.dims,
        chunk_key_encoding={"name": "default", "separator": "."},
    )
