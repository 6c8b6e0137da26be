"""Chunks that a store should have and lacks. zarr reads those as NaN, without a word."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from mmd_scale.runtime import locations
from mmd_scale.store import format
from mmd_scale.types import Array

DONE, ERROR, REVISION = "status/done", "status/error", "status/revision"


def lost_cells(location: str) -> tuple[Array, list[str]]:
    """Which finished cells lack a chunk, and the variables that they lack it in."""
    root, files = format.group(location), set(locations.contents(location))
    done, dims = root[DONE][...], root[DONE].metadata.dimension_names
    lost, names, run = np.zeros(done.shape, bool), [], root[DONE].chunks[-1]
    # Format 1 left out every chunk that held only NaN, so only some variables must have theirs.
    complete = done & (root[REVISION][...] != 1) if REVISION in root else np.zeros_like(done)
    for name, array in _arrays(root):
        own = array.metadata.dimension_names
        if own == (name.split("/")[-1],):
            continue
        expected = done if _never_empty(name, root) else complete
        starts = np.arange(0, done.shape[-1], run)
        for batch in np.argwhere(np.logical_or.reduceat(expected, starts, axis=-1)).tolist():
            place = dict(zip(dims, batch, strict=True))
            key = array.metadata.encode_chunk_key(tuple(place.get(dim, 0) for dim in own))
            if f"{name}/{key}" not in files:
                lost[tuple(batch[:-1])][batch[-1] * run : (batch[-1] + 1) * run] = True
                names.append(name)
    return lost & done, list(dict.fromkeys(names))


def check_whole(location: str) -> None:
    """Refuse a store that has lost coordinates, or the draws of its one posterior."""
    root, files = format.group(location), set(locations.contents(location))
    cells = DONE in root
    for name, array in _arrays(root):
        axis = array.metadata.dimension_names == (name.split("/")[-1],)
        drawn = not cells and name.startswith("posterior/") and array.dtype.kind == "f"
        if not (drawn or (axis and array.size > 1)):
            continue
        sizes = zip(array.shape, array.shards or array.chunks, strict=True)
        for place in itertools.product(*(range(math.ceil(n / size)) for n, size in sizes)):
            if (key := f"{name}/{array.metadata.encode_chunk_key(place)}") not in files:
                raise ValueError(
                    f"{location} is damaged: it has lost the chunk {key}. Restore it from a copy, "
                    "or run its command again with --overwrite"
                )


def _arrays(root: Any) -> list[tuple[str, Any]]:
    with format.quiet():
        members = root.members(max_depth=None)
    return [(name, each) for name, each in members if hasattr(each, "chunks")]


def _never_empty(name: str, root: Any) -> bool:
    if name.startswith(("estimates/", "intervals/")):
        return any(str(each).startswith("mmd") for each in root["estimates/estimator"][:])
    return name.startswith("posterior") or name in ("sample_stats/seconds", "sample_stats/n")
