"""Finding the chunks that a store has lost, which zarr would silently read as NaN."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from mmd_scale.runtime import locations
from mmd_scale.store import format
from mmd_scale.types import Array

#: The arrays of each cell's status: whether it is done, why it failed, and its code's revision.
DONE, ERROR, REVISION = "status/done", "status/error", "status/revision"


def lost_cells(location: str) -> tuple[Array, list[str]]:
    """Return a mask of the finished cells that lack a chunk, and the variables that lack one."""
    root = format.group(location)
    files = set(locations.contents(location))
    done, dims = root[DONE][...], root[DONE].metadata.dimension_names
    lost = np.zeros(done.shape, bool)
    names = []
    batch_size = root[DONE].chunks[-1]
    # Format 1 left out every chunk that held only NaN, so only some variables must have theirs.
    all_chunks_written = (
        done & (root[REVISION][...] != 1) if REVISION in root else np.zeros_like(done)
    )
    for name, array in _arrays(root):
        array_dims = array.metadata.dimension_names
        if array_dims == (name.split("/")[-1],):
            continue
        expected = done if _never_empty(name, root) else all_chunks_written
        starts = np.arange(0, done.shape[-1], batch_size)
        for batch in np.argwhere(np.logical_or.reduceat(expected, starts, axis=-1)).tolist():
            place = dict(zip(dims, batch, strict=True))
            key = array.metadata.encode_chunk_key(tuple(place.get(dim, 0) for dim in array_dims))
            if f"{name}/{key}" not in files:
                lost[tuple(batch[:-1])][batch[-1] * batch_size : (batch[-1] + 1) * batch_size] = (
                    True
                )
                names.append(name)
    return lost & done, list(dict.fromkeys(names))


def check_whole(location: str) -> None:
    """Refuse a store that has lost coordinates, or the draws of its one posterior."""
    root = format.group(location)
    files = set(locations.contents(location))
    has_cells = DONE in root
    for name, array in _arrays(root):
        is_axis = array.metadata.dimension_names == (name.split("/")[-1],)
        is_draws = not has_cells and name.startswith("posterior/") and array.dtype.kind == "f"
        if not (is_draws or (is_axis and array.size > 1)):
            continue
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        for place in itertools.product(*(range(math.ceil(n / size)) for n, size in sizes)):
            key = f"{name}/{array.metadata.encode_chunk_key(place)}"
            if key not in files:
                raise ValueError(
                    f"{location} is damaged: it has lost the chunk {key}. Restore it from a copy, "
                    "or run its command again with --overwrite"
                )


def _arrays(root: Any) -> list[tuple[str, Any]]:
    """Return every array in a store, with its path."""
    with format.quiet():
        members = root.members(max_depth=None)
    return [(name, member) for name, member in members if hasattr(member, "chunks")]


def _never_empty(name: str, root: Any) -> bool:
    """Return whether a variable has a chunk for every finished batch, even in format 1."""
    if name.startswith(("estimates/", "intervals/")):
        return any(str(estimator).startswith("mmd") for estimator in root["estimates/estimator"][:])
    return name.startswith("posterior") or name in ("sample_stats/seconds", "sample_stats/n")
