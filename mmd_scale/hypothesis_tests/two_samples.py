"""Two samples, each of rows or a summary, and a bandwidth for both."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import Rows
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.survey import SUBSAMPLE, with_variation
from mmd_scale.types import Array


def as_two_samples(x: Any, y: Any, nan_policy: str) -> list[Rows]:
    """Return x and y as rows, and refuse them if their columns do not match.

    A summary becomes its sample of rows, with the count of all that it stands for.
    """
    a, b = sides = [
        data.sampled() if isinstance(data, Summarised) else as_rows(data, name, nan_policy)
        for data, name in ((x, "x"), (y, "y"))
    ]
    if a.d != b.d:
        raise ValueError(f"x has {a.d} columns and y has {b.d}: they must match")
    if a.columns != b.columns and sorted(a.columns or ()) == sorted(b.columns or ()):
        raise ValueError(f"x and y hold their columns in another order: {a.columns}, {b.columns}")
    return sides


def pooled(sides: list[Rows]) -> Array:
    """Return one subsample of both samples, interleaved in proportion to their sizes."""
    both = np.concatenate([rows.subsample for rows in sides])
    if (both == both[0]).all():
        sides = [with_variation(rows) for rows in sides]
    rank = np.concatenate([(np.arange(len(rows.subsample)) + 0.5) / rows.count for rows in sides])
    both = np.concatenate([rows.subsample for rows in sides])
    return both[np.argsort(rank, kind="stable")[:SUBSAMPLE]]
