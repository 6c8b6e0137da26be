"""The digests by which stores of formats 1 and 2 knew their data, so that those still resume.

They miss some changes that ``data.fingerprints`` sees, and no new store has them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import dask
import numpy as np
import pandas as pd

from mmd_scale.types import Array


def stored_digest(attributes: Mapping[str, Any]) -> str | None:
    recorded = json.loads(attributes["configuration"]).get("data")
    return recorded.get("rows_digest") if isinstance(recorded, dict) else recorded


def sweep_had_rows(x: Array, attributes: Mapping[str, Any]) -> bool:
    return (
        stored_digest(attributes) == hashlib.sha256(np.ascontiguousarray(x).data).hexdigest()[:16]
    )


def table_digest(table: Any) -> str:
    parts = table.to_delayed() if dask.is_dask_collection(table) else [table]
    return f"{sum(dask.compute(*map(dask.delayed(_row_hashes), parts))) % 2**64:016x}"


def _row_hashes(part: pd.DataFrame) -> int:
    return int(pd.util.hash_pandas_object(part, index=False).to_numpy().sum())


def grid_digest(arrays: Iterable[Any], row_axis: int, common: Iterable[Any]) -> str:
    bits = (a.astype(float).view(np.uint64) for a in arrays if a.dtype.kind in "biuf")
    sums = dask.compute(*(each.sum(axis=row_axis) for each in bits))
    shared = [np.asarray(value).astype(str) for value in common]
    return hashlib.sha256(b"".join(np.asarray(a).tobytes() for a in (*sums, *shared))).hexdigest()[
        :16
    ]
