"""Opening a store."""

from __future__ import annotations

from typing import Any

import xarray as xr

from mmd_scale.runtime import locations
from mmd_scale.store import format


def open_draws(path_or_url: Any) -> xr.DataTree:
    """A stored posterior, sweep, set of chains or history of refits, lazily.

    The axes of the cells are sorted, and a cell that is not done is NaN in every result.

    Examples
    --------
    >>> tree = open_draws("tests/stores/1/sweep.zarr")
    >>> tree.posterior["loc"].dims
    ('epsilon', 'n', 'seed', 'chain', 'draw')
    """
    location = locations.absolute(path_or_url)
    metadata = format.root(location)
    if metadata is None:
        raise FileNotFoundError(f"there is no store at {path_or_url}")
    if not format.committed(metadata):
        raise ValueError(f"{path_or_url} was never finished: run its command again")
    consolidated = bool(metadata.get("consolidated_metadata"))
    tree = xr.open_datatree(location, engine="zarr", consolidated=consolidated, chunks={})
    if "status" not in tree:
        return tree
    done = tree["status"]["done"].compute()
    unsorted = [dim for dim in done.dims if not done.indexes[dim].is_monotonic_increasing]
    groups = {"/": tree.to_dataset()}
    for name, node in tree.children.items():
        group = node.to_dataset()
        if name != "status" and not done.all():
            numbers = [key for key, value in group.items() if value.dtype.kind == "f"]
            group = group.assign({key: group[key].where(done) for key in numbers})
        groups[name] = group.sortby(unsorted) if unsorted else group
    return xr.DataTree.from_dict(groups)
