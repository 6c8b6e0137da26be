"""A simulator with covariates, as one of whole rows: each response beside its covariates.

The data and every call have the same covariates, so only the responses' laws can differ.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import dask
import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data.convert import Labelled, as_matrix
from mmd_scale.data.frames import is_frame
from mmd_scale.design.design import Design
from mmd_scale.models.custom import Simulator
from mmd_scale.problems.inputs import ROW_METADATA, Inputs
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.model import GIVEN_OPTIONS

#: Each of thousands of calls simulates every row, and a hundred landmarks must span the columns.
MOST_ROWS, MOST_COLUMNS = 20_000, 10


def as_whole_rows(data: Any, settings: Settings) -> tuple[Any, Settings]:
    """Return the rows and their simulator. Any other model's arguments stay as they are."""
    if not isinstance(settings.model, Simulator) or settings.covariates is None:
        return data, settings
    for name in ("formula", "serial", *GIVEN_OPTIONS, *ROW_METADATA):
        value = getattr(settings, name)
        if value is not None and value is not False:
            raise ValueError(f"{name} cannot go with a simulator's covariates: simulate that too")
    inputs = Inputs.of(data, settings.covariates, {})
    count = len(as_matrix(inputs.data, "data")[0])
    if count > MOST_ROWS:
        raise ValueError(
            f"a simulator with covariates takes at most {MOST_ROWS:,} rows, and data has {count:,}"
        )
    y, table = dask.compute(inputs.data, inputs.covariates)
    design = replace(Design.of_covariates(table), packing=None)
    if design.width > MOST_COLUMNS:
        raise ValueError(
            f"a simulator takes at most {MOST_COLUMNS} covariates, where each level of a factor "
            f"but the first is one, and there are {design.width}"
        )
    responses = assembly.numbers("data", y)
    rows = np.asarray(assembly.side_by_side([responses, design.covariates(table)])[0], float)
    kept = ~np.isnan(rows).any(axis=1)
    table = table.values if isinstance(table, Labelled) else table
    table = table[kept] if is_frame(table) else np.asarray(table)[kept]
    names = as_matrix(y, "data")[1] or [f"response {k}" for k in range(responses.width)]
    names = (*names, *(design.names or (f"covariate {k}" for k in range(design.width))))
    model = replace(settings.model, _inputs=(table, rows[kept, responses.width :]))
    return Labelled(rows, names), replace(settings, model=model, covariates=None, serial=False)
