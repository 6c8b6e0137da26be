"""A NumPyro program beside its table, and the choice whether to run it whole or row by row."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale.data.alignment import check_rows
from mmd_scale.data.convert import as_matrix
from mmd_scale.data.frames import as_pandas, is_frame
from mmd_scale.models import program_sites as sites
from mmd_scale.models.bound_program import BoundProgram
from mmd_scale.posterior.base import Posterior
from mmd_scale.posterior.evidence import MANY_ROWS
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.posterior.whole_program import MOST_ROWS
from mmd_scale.problems.settings import Settings
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

#: The options that a whole run accepts. Any other must be at its default.
_ACCEPTED_OPTIONS = (
    "model",
    "covariates",
    "seed",
    "nan_policy",
    "chains",
    "draws",
    "approximation",
)


def row_by_row(data: Any, settings: Settings, sampling: Sampling) -> Posterior | None:
    """Return a program's posterior as that of a law for each row, or None if it is to run whole.

    A whole run is one of NumPyro's own sampler. Where both ways are possible they give the same
    posterior. Row by row is quicker for many rows, and takes every option.
    """
    obstacle = _obstacle(data, settings, sampling)
    if obstacle is None and (len(data) < MANY_ROWS or _has_deterministic_sites(data, settings)):
        return None
    try:
        posterior = sampling.posterior(data, settings)
    except sites.NeedsAWholeRun as need:
        if obstacle:
            message = f"{need.args[0]}, so the program must be run whole, and such a run {obstacle}"
            raise ValueError(message) from None
        return None
    estimate = posterior.estimate
    determined = estimate.converged and not (estimate.by_prior or estimate.local.undetermined.any())
    return posterior if obstacle or determined else None


def _has_deterministic_sites(data: Array, settings: Settings) -> bool:
    """Return whether the program records any value with ``numpyro.deterministic``."""
    with sites.in_double_precision():
        program = bound_to(settings.model, data, settings.covariates, settings.nan_policy)
        return any(site["type"] == "deterministic" for site in program.sites().values())


def _obstacle(data: Any, settings: Settings, sampling: Sampling) -> str | None:
    """Return why a program cannot be run whole, as words to follow "such a run", or None."""
    defaults = vars(Settings()) | vars(Sampling())
    given = vars(settings) | vars(sampling)
    for name, value in given.items():
        is_default = type(value) is type(defaults[name]) and value == defaults[name]
        if name not in _ACCEPTED_OPTIONS and not is_default and (name, value) != ("serial", False):
            option = name.removesuffix("_below").removesuffix("_above")  # as the user writes it
            return f"takes no {option}="
    if dask.is_dask_collection(data) or dask.is_dask_collection(settings.covariates):
        return f"takes rows in memory, and at most {MOST_ROWS:,}"
    if len(data) > MOST_ROWS:
        return f"takes at most {MOST_ROWS:,} rows, and there are {len(data):,}"
    return None


def bound_to(model: Any, data: Any, covariates: Any, nan_policy: str = "raise") -> BoundProgram:
    """Return a program with its table, less any rows that are omitted for missing values."""
    import pandas as pd

    y = _response(data)
    table = pd.DataFrame(index=range(len(y))) if covariates is None else as_pandas(covariates)
    table = table.rename(columns=str) if is_frame(table) and table.ndim == 2 else np.asarray(table)
    if len(table) != len(y):
        raise ValueError(f"data has {len(y):,} rows, and covariates {len(table):,}")
    check_rows({"data": data, "covariates": covariates})
    incomplete = np.isnan(y) | _lacks_a_needed_value(model, table, y)
    if incomplete.any() and nan_policy != "omit":
        raise ValueError(
            f"row {incomplete.argmax():,} has a missing value: give nan_policy='omit' to leave "
            "such out"
        )
    return BoundProgram.of(model.law, model.response, table[~incomplete], y[~incomplete])


def _response(data: Any) -> Array:
    """Return one column with NaN for a missing value. Integers without one stay integers."""
    matrix, _ = as_matrix(data, "data")
    if matrix.shape[1] != 1:
        raise ValueError("data must be one column of numbers: the response")
    y = np.asarray(matrix)[:, 0]
    was_whole = np.asarray(as_pandas(data)).dtype.kind in "biu"
    return y.astype(int) if was_whole and not np.isnan(y).any() else y


def _lacks_a_needed_value(model: Any, table: pd.DataFrame, y: Array) -> Array:
    """Return a mask of the rows that lack a value in a column that the program needs.

    A column is needed if the program fails without it. An array's columns have no names to leave
    out, so there every missing value counts.
    """
    if isinstance(table, np.ndarray):
        return np.isnan(table.reshape(len(y), -1)).sum(axis=1) > 0
    needed = []
    complete = ~np.isnan(y) & table.notna().all(axis=1).to_numpy()
    trial_rows = complete if complete.any() else ~np.isnan(y)
    for name in table.columns[table.isna().any()]:
        try:
            other_columns = table.drop(columns=name)[trial_rows]
            BoundProgram.of(model.law, model.response, other_columns, y[trial_rows])
        except Exception:  # whatever the user's code raises
            needed.append(name)
    return np.asarray(table[needed].isna().any(axis=1))
