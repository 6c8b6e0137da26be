"""Storing one posterior."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mmd_scale.store import format, replacement

if TYPE_CHECKING:
    import xarray as xr


def check_free(location: str, overwrite: bool) -> None:
    """Refuse a location that already holds results, unless ``overwrite`` is given."""
    if format.committed(format.root(replacement.current(location))) and not overwrite:
        raise FileExistsError(f"{location} already holds results: give --overwrite to discard them")


def write(tree: xr.DataTree, location: str) -> None:
    """Write a tree as a store, in place of any other. The caller must hold the store's lease."""
    with replacement.drafting(location) as draft:
        _write_in_place(tree, draft)


def _with_texts_of_any_length(group: xr.Dataset) -> xr.Dataset:
    """Return a group without texts of a fixed width, for which zarr has no standard type."""
    texts = {k: v.astype(object) for k, v in group.variables.items() if v.dtype.kind == "U"}
    return group.assign(texts)


def _write_in_place(tree: xr.DataTree, location: str) -> None:
    """Write a tree to a store, which counts as unfinished until its last write."""
    unfinished = tree.map_over_datasets(_with_texts_of_any_length)
    unfinished.attrs = {**tree.attrs, "unfinished": True}
    format.begin(location, dict(tree.attrs))
    unfinished.to_zarr(
        format.store(location, read_only=False),
        mode="a",
        zarr_format=3,
        consolidated=False,
        write_empty_chunks=True,
    )
    format.commit(location, dict(tree.attrs))
