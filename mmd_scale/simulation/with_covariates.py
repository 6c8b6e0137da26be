"""A simulator with covariates, as one of whole rows: each response beside its covariates.

The data and every call have the same covariates, so only the responses' laws can differ.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data.convert import Labelled, as_matrix
from mmd_scale.data.frames import is_frame
from mmd_scale.design.design import Design
from mmd_scale.models.black_box import BlackBox
from mmd_scale.models.custom import Simulator
from mmd_scale.problems.inputs import ROW_METADATA, Inputs
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.specification import GIVEN_OPTIONS

if TYPE_CHECKING:
    import pandas as pd

#: A limit on the time, since each of thousands of calls simulates every row.
MOST_ROWS = 20_000
#: The most covariates, whose space about a hundred landmarks must cover.
MOST_COLUMNS = 10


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
    used = (
        table[_used_columns(settings.model, table)]
        if is_frame(table) and table.ndim == 2
        else table
    )
    design = replace(Design.of_covariates(used), packing=None)
    if design.width > MOST_COLUMNS:
        raise ValueError(
            f"a simulator takes at most {MOST_COLUMNS} covariates, where each level of a factor "
            f"but the first is one, and there are {design.width}"
        )
    responses = assembly.numbers("data", y)
    rows = np.asarray(assembly.side_by_side([responses, design.covariates(used)])[0], float)
    kept = ~np.isnan(rows).any(axis=1)
    values = table.values if isinstance(table, Labelled) else table
    kept_table = values[kept] if is_frame(values) else np.asarray(values)[kept]
    response_names = as_matrix(y, "data")[1] or [f"response {k}" for k in range(responses.width)]
    covariate_names = design.names or [f"covariate {k}" for k in range(design.width)]
    names = (*response_names, *covariate_names)
    # The user's function gets the table, and the encoded covariates are put beside its responses.
    model = replace(settings.model, _inputs=(kept_table, rows[kept, responses.width :]))
    return Labelled(rows, names), replace(settings, model=model, covariates=None, serial=False)


def _used_columns(simulator: Simulator, table: Any) -> list[Any]:
    """Return the columns without which a call fails or changes. Others would blur the kernel."""
    space = BlackBox(simulator, {}, 1).space
    # Any theta will do at which no coefficient is 0, since that would hide its column.
    values = space.values_at(np.random.default_rng(0).uniform(0.01, 0.1, space.size))
    theta = np.array([values[name] for name in simulator.names], float)

    def responses(some_columns: pd.DataFrame) -> Any:
        with_those = replace(simulator, _inputs=(some_columns, np.empty((len(table), 0))))
        try:
            with np.errstate(all="ignore"):
                return np.asarray(
                    with_those.rows(theta, np.random.default_rng(0), len(table)), float
                )
        except Exception:  # whatever the user's code raises
            return None

    expected = responses(table)

    def suffice(some_columns: Any) -> bool:
        result = responses(some_columns)
        return result is not None and np.array_equal(result, expected, equal_nan=True)

    if expected is None or np.isnan(expected).all():
        return list(table.columns)
    used = [name for name in table.columns if not suffice(table.drop(columns=name))]
    return used if used and suffice(table[used]) else list(table.columns)
