"""What comparisons of laws and of regressions share: the split of the rows, and the result."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.data.splits import PARTS, Splitter
from mmd_scale.problems.settings import Settings

_LEAST_ROWS = 24  # a round limit: with fewer, too few are held out to tell any models apart


class Standing(NamedTuple):
    """A model's held-out loss, and the standard error of its difference from the best model's.

    ``parameters`` is their number. ``note`` describes a fault that was common among the model's
    fits, or is empty. A model that could not be fitted has a loss of NaN, and its note says why.
    """

    loss: float = np.nan
    difference_stderr: float = np.nan
    parameters: int | None = None
    note: str = ""


class Standings(NamedTuple):
    """Each model's standing by its label, the surveyed rows, and any bandwidth that all shared."""

    by_label: dict[str, Standing]
    rows: Rows
    bandwidth: Any = None


def check_clusters(settings: Settings) -> None:
    """Refuse two factors of clusters, of which no split could keep both whole."""
    if settings.second_clusters is not None:
        raise ValueError("compare takes one factor of clusters, and not two")


def check_count(rows: Rows) -> None:
    """Refuse rows that are too few to hold some out."""
    if rows.count < _LEAST_ROWS:
        raise ValueError(f"compare needs {_LEAST_ROWS} rows, and data has {rows.count}")


def splitter_for(rows: Rows, settings: Settings, summariser: Any = None) -> Splitter:
    """Return what splits the rows into parts: at random, or in runs if they are serial."""
    run_length = math.ceil(rows.count / PARTS) if settings.serial else 0
    return Splitter(settings.seed, run_length, summariser)
