"""Opening a store."""

from __future__ import annotations

import json
from typing import Any

import xarray as xr

from mmd_scale.errors import abridged
from mmd_scale.notes import note, warn_of
from mmd_scale.runtime import locations
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.store import format, replacement
from mmd_scale.store.axes import restore_axes
from mmd_scale.store.lost_chunks import check_whole, lost_cells

# Bytes above which even a finished store is opened as Dask arrays, to spare memory. Smaller ones
# are not, since ArviZ refuses Dask arrays.
_DASK_FROM = 2**30


@borrowed_settings()
def open_draws(path_or_url: Any) -> xr.DataTree:
    """Return a stored posterior, sweep, set of chains or groups, or history, as a lazy DataTree.

    The axes of the cells are sorted, but the keys of groups keep their own order. A cell that is
    not done is NaN in every result. A store that has such cells, or is over 1 GiB, holds Dask
    arrays: for ArviZ, select and ``load``.

    Examples
    --------
    >>> tree = open_draws("tests/stores/1/sweep.zarr")
    >>> tree.posterior["loc"].dims
    ('epsilon', 'n', 'seed', 'chain', 'draw')
    """
    location = replacement.current(locations.absolute(path_or_url))
    metadata = format.root(location)
    if metadata is None:
        raise FileNotFoundError(f"there is no store at {path_or_url}")
    if not format.committed(metadata):
        raise ValueError(f"{path_or_url} was never finished: run its command again")
    if metadata["attributes"].get("kind") == "summary":
        raise ValueError(f"{path_or_url} is a summary, and holds no draws: use open_summary")
    consolidated = bool(metadata.get("consolidated_metadata"))
    check_whole(location)
    store = format.store(location)
    done = None
    # Times keep their stored unit, since nanoseconds reach only from 1677 to 2262.
    times = xr.coders.CFDatetimeCoder(time_unit="s")
    options: dict[str, Any] = {"consolidated": consolidated, "decode_times": times}
    tree = xr.open_datatree(store, engine="zarr", **options)
    if "status" in tree.children:
        lost, damaged_variables = lost_cells(location)
        done = tree["status"].dataset["done"].compute() & ~lost
        if damaged_variables:
            warn_of(
                [note("lost-chunks", count=lost.sum(), names=abridged(damaged_variables, most=5))]
            )
    if tree.nbytes > _DASK_FROM or not (done is None or done.all()):
        tree = xr.open_datatree(store, engine="zarr", chunks={}, **options)
    groups = {node.path: _make_portable(node.to_dataset()) for node in tree.subtree}
    if done is not None:
        # An axis that grew is out of order, and so is sorted. The keys of a store of groups never
        # grow, and from format 3 they are stored in their own order, such as a categorical's.
        keeps_order = tree.attrs["kind"] == "groups" and tree.attrs["format_version"] > 2
        groups = {
            path: _mask_unfinished(group, done, not keeps_order) for path, group in groups.items()
        }
    return xr.DataTree.from_dict({path: restore_axes(group) for path, group in groups.items()})


def _mask_unfinished(group: xr.Dataset, done: xr.DataArray, sort: bool) -> xr.Dataset:
    """Return a group with NaN in the cells that are not done, and its axes sorted if ``sort``."""
    if "done" in group:
        group = group.assign(done=done)
    elif not done.all():
        float_variables = [key for key, value in group.items() if value.dtype.kind == "f"]
        group = group.assign({key: group[key].where(done) for key in float_variables})
    unsorted = [dim for dim in done.dims if not done.indexes[dim].is_monotonic_increasing]
    return group.sortby(unsorted) if sort and unsorted and group.data_vars else group


def _make_portable(group: xr.Dataset) -> xr.Dataset:
    """Return a group whose text and attributes have types that netCDF can hold too."""
    texts = {k: v.astype(object) for k, v in group.variables.items() if v.dtype.kind == "T"}
    group = group.assign(texts).drop_encoding()
    dicts_as_json = {key: json.dumps(v) for key, v in group.attrs.items() if isinstance(v, dict)}
    return group.assign_attrs(dicts_as_json)
