"""Storing a summary. All of it is in the root's one file, so a write is never partial."""

from __future__ import annotations

import base64
import json
import zlib
from typing import Any, TypeVar

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.summary import ORDER, Grid, Summary
from mmd_scale.kernels import kernel_named
from mmd_scale.runtime import locations
from mmd_scale.store import format, lease, single
from mmd_scale.types import Array

#: The ``kind`` in the root attributes of a stored summary.
KIND = "summary"
# A summary is damaged if the rows that it holds differ from its n by more than this share, which
# is far above the rounding of a sum of weights.
_ROUNDING = 1e-9
S = TypeVar("S", bound=Summarised)


def _encode_array(array: Array, dtype: str = "<f8") -> str:
    """Return an array's bytes as text, compressed and in base 64."""
    return base64.b64encode(
        zlib.compress(array.astype(dtype).tobytes(), zlib.Z_BEST_SPEED)
    ).decode()


def _decode_array(text: str, width: int, dtype: str = "<f8") -> Array:
    """Return the array of ``width`` columns that a text encodes. zlib's checksum shows damage."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype).reshape(-1, width).copy()


def encoded(summary: Summarised) -> bytes:
    """Return the bytes of a zarr group's root file, whose attributes hold the whole summary."""
    attributes = format.stamp(KIND) | {
        "n": int(summary.n),
        "left_out": int(summary.left_out),
        "d": summary.d,
        "columns": summary.columns,
        "kernel": summary.kernel.name,
        "bandwidth": None if summary.finest is None else summary.finest.tolist(),
        "order_effect": summary.order_effect,
        "sample": _encode_array(summary.sample),
        "priorities": _encode_array(summary.priorities, "<f4"),
    }
    cells = summary.cells
    if cells:
        arrays = {"cells": cells.cells, "sums": cells.sums, "sparse": cells.sparse.x}
        attributes |= {name: _encode_array(array) for name, array in arrays.items()}
        attributes["widths"] = cells.grid.widths.tolist()
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def decoded(metadata: dict[str, Any], cls: type[S], label: Any) -> S:
    """Return the summary in a root's metadata as an instance of ``cls``.

    A damaged one is refused, with a message that calls it ``label``.
    """
    try:
        attributes = metadata["attributes"]
        n, d, finest = attributes["n"], attributes["d"], attributes["bandwidth"]
        sample = _decode_array(attributes["sample"], d)
        cells = None
        if "widths" in attributes:
            full_cells = _decode_array(attributes["cells"], d)
            sums = _decode_array(attributes["sums"], ORDER**d)
            sparse = Block(_decode_array(attributes["sparse"], d))
            cells = Summary(Grid(np.array(attributes["widths"])), full_cells, sums, sparse, n)
        rows_held = cells.sums[:, 0].sum() + len(cells.sparse.x) if cells else len(sample)
        if abs(rows_held / n - 1) > _ROUNDING:
            raise ValueError(f"it holds {rows_held:,.0f} rows of {n:,}")
        return cls(
            n,
            attributes["left_out"],
            attributes["columns"] and tuple(attributes["columns"]),
            kernel_named(attributes["kernel"]),
            finest and np.array(finest),
            cells,
            sample,
            _decode_array(attributes["priorities"], 1, "<f4")[:, 0],
            attributes["order_effect"],
        )
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"the summary {label} is damaged ({error}): make it again") from None


def write(summary: Summarised, location: str, overwrite: bool) -> None:
    """Write a summary as a store. An existing store is replaced only with ``overwrite``."""
    single.check_free(location, overwrite)
    # One summary replaces another in a single write, so only a store of another kind needs a draft.
    with lease.writing(location) as held, held.anew(not is_summary(location)) as new:
        if not is_summary(new.store):
            format.clear(new.store)
        locations.make_folder(new.store)
        locations.overwrite(f"{new.store}/zarr.json", encoded(summary))


def is_summary(location: str) -> bool:
    """Return whether a location holds a stored summary."""
    try:
        metadata = format.root(location)
    except ValueError:
        return False
    return metadata is not None and metadata["attributes"].get("kind") == KIND


def read(path: Any, cls: type[S]) -> S:
    """Return the summary that is stored at a path or a URL, as an instance of ``cls``."""
    metadata = format.root(locations.absolute(path))
    if metadata is None:
        raise FileNotFoundError(f"there is no summary at {path}")
    stored_kind = metadata["attributes"].get("kind")
    if stored_kind != KIND:
        raise ValueError(f"{path} is a {stored_kind} store, not a summary: use open_draws")
    return decoded(metadata, cls, path)
