"""The labels of a categorical response, and their order, from the response's own values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from mmd_scale.data import assembly
from mmd_scale.data import levels as level_rules
from mmd_scale.data.assembly import Columns
from mmd_scale.data.frames import holds_labels, is_frame
from mmd_scale.data.rows import COUNT, WEIGHT
from mmd_scale.design import formulas
from mmd_scale.design.design import response_column, table_of
from mmd_scale.design.formulas import Formula
from mmd_scale.families.family import Family

_IN_C = re.compile(r"C\((.*)\)")


def with_a_factor_on_the_left(formula: Any, data: Any, family: Family) -> Any:
    """Return the formulas with their response in C(), if its values are the labels of classes."""
    first, *further = formulas.listed(formula)
    left, tilde, right = first.text.partition("~")
    table = table_of(data, "data")
    in_c = _IN_C.fullmatch(left.strip())
    name = (in_c[1] if in_c else left).strip().strip("`")
    if not family.categorical or name not in table.columns:
        return formula
    _check_order(table[name], family)
    if in_c or not _has_labels(table[name].dtype, family):
        return formula
    return [Formula(f"C({left.strip()}) {tilde}{right}", first.context), *further]


def labels_of(data: Any, family: Family) -> list[Any]:
    """Return the labels of a response that has no formula, in their order, if it has any."""
    import pandas as pd

    if not family.categorical:
        return []
    column = assembly.labels("data", data).source
    column = column.iloc[:, 0] if is_frame(column) and column.ndim == 2 else column
    if not _has_labels(column.dtype, family):
        return []
    _check_order(column, family)
    if is_frame(column):
        distinct = column.drop_duplicates()
    elif dask.is_dask_collection(column):
        distinct = np.unique(column)
    else:
        distinct = pd.unique(column.ravel() if column.ndim > 1 else column)
    labels = pd.Series(dask.compute(distinct)[0]).dropna()
    if isinstance(labels.dtype, pd.CategoricalDtype):
        return list(labels.sort_values())
    if labels.dtype.kind == "f" and (labels % 1 == 0).all():  # a file's numbers are read as floats
        labels = labels.map(int)
    return level_rules.sorted_levels(labels.tolist())


def in_complete_rows(labels: Sequence[Any], data: Any, others: Sequence[Columns]) -> list[Any]:
    """Return those of a response's labels that have a row with a weight and without a gap.

    ``others`` are the fit's other columns, each of width 1.
    """
    matrix, _ = assembly.side_by_side([response_column(data, labels), *others])
    complete = ~np.isnan(matrix).any(axis=1)
    for k, each in enumerate(others, start=1):
        if each.name in (WEIGHT, COUNT):
            complete = complete & (matrix[:, k] != 0)
    (places,) = dask.compute(np.unique(matrix[:, 0][complete]))
    if not len(places):
        raise ValueError("data is empty: every row has a missing value or no weight")
    return [labels[int(place)] for place in places]


def _has_labels(dtype: Any, family: Family) -> bool:
    """Return whether responses of a dtype are the labels of a categorical family's classes.

    Text and categories always are. Numbers are too, unless the family requires them to be 0 or 1.
    """
    return family.requirement is None or holds_labels(dtype)


def _categories_are_sorted(dtype: Any) -> bool:
    """Return whether a dtype's categories stand in rising order, or it has none."""
    categories = list(getattr(dtype, "categories", ()))
    return categories == level_rules.sorted_levels(categories)


def _check_order(column: Any, family: Family) -> None:
    """Refuse text as ordered classes, unless its order is known."""
    import pandas as pd

    if family.name != "ordinal" or not holds_labels(column.dtype):
        return
    if getattr(column.dtype, "ordered", False):
        return
    distinct = column.drop_duplicates() if is_frame(column) else column.ravel()
    labels = pd.Series(dask.compute(distinct)[0]).dropna().unique()
    are_numbers = all(level_rules.NUMBER.fullmatch(str(label)) for label in labels)
    if not (are_numbers and _categories_are_sorted(column.dtype)):
        raise ValueError(
            "the response is text, whose order is not known. Make it an ordered Categorical, or "
            "write the formula as \"C(y, levels=['low', 'middle', 'high']) ~ x\""
        )
