"""The factors that ``absorb`` gives, as columns of the table that holds the covariates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
from dask.base import tokenize

from mmd_scale.data import alignment
from mmd_scale.data.convert import as_matrix
from mmd_scale.data.frames import POSITIONAL, as_pandas, as_series, is_frame
from mmd_scale.design.design import table_of
from mmd_scale.problems.inputs import column_names, columns_of, named_columns
from mmd_scale.problems.settings import Settings
from mmd_scale.types import Frame, FrameColumn

if TYPE_CHECKING:
    import pandas as pd


def with_columns(data: Any, settings: Settings) -> tuple[Any, Any, list[str]]:
    """Return the data, the covariates, and the names of the columns of absorbed factors.

    Factors that ``absorb`` gives as labels are added as columns to the table that holds the
    covariates. Covariates that are given as names gain the names of the factors' columns. Without
    ``absorb`` the list of names is empty.
    """
    covariates = as_pandas(settings.covariates)
    given = settings.absorb
    if given is None:
        return data, settings.covariates, []
    names = named_columns(given)
    covariate_names = column_names(covariates)
    if settings.formula is None and not covariate_names:
        if not names:
            covariates, names = _with_label_columns(covariates, given)
        elif not is_frame(covariates):
            raise TypeError(f"absorb names {names[0]!r}, and covariates is no dataframe")
        return data, covariates, names
    data = table_of(data, "data")
    if not names:
        data, names = _with_label_columns(data, given)
    if covariate_names:
        factor_columns = [name for name in columns_of(names) if name in data.columns]
        covariates = list(dict.fromkeys([*covariate_names, *factor_columns]))
    return data, covariates, names


def without(covariates: Any, names: Sequence[str]) -> Any:
    """Return the covariates without the absorbed factors."""
    if not names:
        return covariates
    table = table_of(covariates, "covariates")
    return table.drop(columns=[name for name in columns_of(names) if name in table.columns])


def _with_label_columns(table: Any, labels: Any) -> tuple[Any, list[str]]:
    """Return a table with columns of labels added, and those columns' names.

    A column of labels keeps any name of its own, with "absorb_" before it if the table has other
    values under that name. Unnamed ones are called "absorb", or "absorb_0", "absorb_1" and so on.
    """
    import pandas as pd

    if not is_frame(table):
        matrix, covariate_names = as_matrix(table, "covariates")
        if isinstance(matrix, np.ndarray):
            table = pd.DataFrame(matrix, columns=covariate_names)
            table.attrs[POSITIONAL] = True
    sources = labels if is_a_list_of_columns(labels) else [labels]
    columns = [column for source in sources for column in _paired_columns(table, source)]
    table = table_of(table, "data")
    names: list[str] = []
    for k, column in enumerate(columns):
        unnamed = "absorb" if len(columns) == 1 else f"absorb_{k}"
        name = column.name if isinstance(column.name, str) else unnamed
        while name in names or (name in table.columns and not _same_values(table[name], column)):
            name = f"absorb_{name}"
        table = table.assign(**{name: column if hasattr(column, "dask") else column.array})
        names.append(name)
    return table, names


def is_a_list_of_columns(labels: Any) -> bool:
    """Return whether labels are a list of factors, and not one with an entry for each row."""
    if not (isinstance(labels, list | tuple) and labels):
        return False
    first = as_pandas(labels[0])
    return is_frame(first) or (np.ndim(first) == 1 and len(first) > len(labels))


def _paired_columns(table: Frame | pd.Series, labels: Any) -> list[Any]:
    """Return each column of some labels as a Series, once their rows are seen to be a table's."""
    import pandas as pd

    labels = as_pandas(labels)
    if not is_frame(labels) and not hasattr(labels, "dask"):
        labels = pd.DataFrame(labels) if np.ndim(labels) == 2 else as_series(labels).to_frame()
        labels.attrs[POSITIONAL] = True
    lazy = hasattr(table, "dask") or hasattr(labels, "dask")
    if lazy and not alignment.of_one_table(table, labels):
        raise TypeError("on Dask, absorb must name columns of the table that has the covariates")
    if not lazy:
        alignment.check_rows({"the covariates": table, "absorb": labels})
        alignment.check_lengths({"the covariates": len(table), "absorb": len(labels)})
    return [labels] if labels.ndim == 1 else [labels[name] for name in labels.columns]


def _same_values(column: FrameColumn, other: FrameColumn) -> bool:
    """Return whether two columns hold the same values, in whatever type."""
    if hasattr(column, "dask"):
        if tokenize(column.simplify()) == tokenize(other.simplify()):  # which spares reading them
            return True
        by_partition = alignment.map_partitions(_same_values, column, other)
        return all(dask.compute(*by_partition))
    if not np.array_equal(column.isna(), other.isna()):
        return False
    first, second = (each.dropna().to_numpy(object) for each in (column, other))
    differ = first != second
    return np.array_equal(first[differ].astype(str), second[differ].astype(str))
