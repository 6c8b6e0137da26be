"""Reading the settings and the data's digest in a store of an earlier release, so it can resume.

A store's age shows in two independent numbers. Its format version is that of its layout: formats 1
and 2 identify their data by the digests here, which miss some changes that ``data.fingerprints``
sees. Its revision is that of the statistical rules, and so says which defaults its settings had.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.types import Array, Frame


def upgraded_settings(attributes: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return a store's settings as this release would record them, to compare with ``wanted``.

    The rules up to revision 3 had no setting ``tails``, and behaved as "keep" does. They recorded
    an unset ``estimate_contamination`` as false, so that is dropped if ``wanted`` leaves it unset.
    A store without a record of the values of a user's model is taken to have those ``wanted``.
    """
    stored: dict[str, Any] = json.loads(attributes["configuration"])
    if attributes.get("revision", 1) <= 3:
        stored.setdefault("tails", "keep")
        if "estimate_contamination" not in wanted and not stored.get("estimate_contamination"):
            stored.pop("estimate_contamination", None)
    if "own_model" in wanted:
        stored.setdefault("own_model", wanted["own_model"])
    return stored


def stored_digest(attributes: Mapping[str, Any]) -> str | None:
    """Return the digest of the data that a store's configuration records, or None."""
    recorded = json.loads(attributes["configuration"]).get("data")
    return recorded.get("rows_digest") if isinstance(recorded, dict) else recorded


def sweep_had_rows(x: Array, attributes: Mapping[str, Any]) -> bool:
    """Return whether an old sweep's store, given by its attributes, was made from these rows."""
    return (
        stored_digest(attributes) == hashlib.sha256(np.ascontiguousarray(x).data).hexdigest()[:16]
    )


def table_digest(table: Frame) -> str:
    """Return the old digest of a pandas or Dask table, which ignores the order of its rows."""
    parts = table.to_delayed() if dask.is_dask_collection(table) else [table]
    return f"{sum(dask.compute(*map(dask.delayed(_sum_of_row_hashes), parts))) % 2**64:016x}"


def _sum_of_row_hashes(part: pd.DataFrame) -> int:
    return int(pd.util.hash_pandas_object(part, index=False).to_numpy().sum())


def grid_digest(arrays: Iterable[Any], row_axis: int, common: Iterable[Any]) -> str:
    """Return the old digest of a DataArray's groups, which ignores the order of their rows.

    ``arrays`` have values for each group and row, and ``common`` are options that all groups share.
    """
    bits = (a.astype(float).view(np.uint64) for a in arrays if a.dtype.kind in "biuf")
    sums = dask.compute(*(words.sum(axis=row_axis) for words in bits))
    shared = [np.asarray(value).astype(str) for value in common]
    content = b"".join(np.asarray(a).tobytes() for a in (*sums, *shared))
    return hashlib.sha256(content).hexdigest()[:16]
