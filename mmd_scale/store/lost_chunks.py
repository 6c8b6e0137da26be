"""Finding the chunks that a store has lost, which zarr would silently read as NaN."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.runtime import locations
from mmd_scale.store import format
from mmd_scale.store.format import CELL_REVISION, DONE
from mmd_scale.types import Array

if TYPE_CHECKING:
    import zarr


def lost_cells(location: str) -> tuple[Array, list[str]]:
    """Return a mask of the finished cells that lack a chunk, and the variables that lack one."""
    root = format.group(location)
    files = set(locations.contents(location))
    done, dims = root[DONE][...], root[DONE].metadata.dimension_names
    batch_size = root[DONE].chunks[-1]
    batch_starts = np.arange(0, done.shape[-1], batch_size)
    # Format 1 left out any chunk that held only NaN, so there a missing chunk means damage only in
    # a variable that is never all NaN. Such a store records no revisions, and if it was resumed in
    # a later format, its old cells are marked as of revision 1.
    all_chunks_written = np.zeros_like(done)
    if CELL_REVISION in root:
        all_chunks_written = done & (root[CELL_REVISION][...] != 1)
    lost = np.zeros(done.shape, bool)
    damaged_variables = []
    for name, array in _arrays(root):
        if _is_axis(name, array):
            continue
        needs_chunk = done if _never_empty(name, root) else all_chunks_written
        batch_needs_chunk = np.logical_or.reduceat(needs_chunk, batch_starts, axis=-1)
        for *leading, batch in np.argwhere(batch_needs_chunk).tolist():
            place = dict(zip(dims, [*leading, batch], strict=True))
            # Any other dimension has a single chunk, whose index is 0.
            chunk = tuple(place.get(dim, 0) for dim in array.metadata.dimension_names)
            if f"{name}/{array.metadata.encode_chunk_key(chunk)}" not in files:
                cells = slice(batch * batch_size, (batch + 1) * batch_size)
                lost[tuple(leading)][cells] = True
                damaged_variables.append(name)
    return lost & done, list(dict.fromkeys(damaged_variables))


def check_whole(location: str) -> None:
    """Refuse a store that has lost coordinates, or the draws of its one posterior."""
    root = format.group(location)
    files = set(locations.contents(location))
    has_cells = DONE in root
    for name, array in _arrays(root):
        is_draws = not has_cells and name.startswith("posterior/") and array.dtype.kind == "f"
        if not (is_draws or (_is_axis(name, array) and array.size > 1)):
            continue
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        chunk_counts = [math.ceil(length / chunk_length) for length, chunk_length in sizes]
        for place in itertools.product(*map(range, chunk_counts)):
            key = f"{name}/{array.metadata.encode_chunk_key(place)}"
            if key not in files:
                raise ValueError(
                    f"{location} is damaged: it has lost the chunk {key}. Restore it from a copy, "
                    "or run its command again with --overwrite"
                )


def _arrays(root: zarr.Group) -> list[tuple[str, Any]]:
    """Return every array in a store, with its path."""
    with format.quiet():
        members = root.members(max_depth=None)
    return [(name, member) for name, member in members if hasattr(member, "chunks")]


def _is_axis(path: str, array: zarr.Array) -> bool:
    """Return whether an array holds the labels of a dimension, whose name it then has."""
    return bool(array.metadata.dimension_names == (path.split("/")[-1],))


def _never_empty(name: str, root: zarr.Group) -> bool:
    """Return whether a variable has a chunk for every finished batch, even in format 1.

    A chunk of estimates holds every estimator, and only those by MMD always give a number. The
    groups ``posterior`` and ``posterior_...`` always hold draws.
    """
    if name.startswith(("estimates/", "intervals/")):
        return any(str(estimator).startswith("mmd") for estimator in root["estimates/estimator"][:])
    return name.startswith("posterior") or name in ("sample_stats/seconds", "sample_stats/n")
