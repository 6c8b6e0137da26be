"""From a design's columns back to the table or the array that a user's function expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.data.frames import in_days, is_frame, with_numbers
from mmd_scale.design.design import Design
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd

_TRIAL_ROWS = (
    64  # the rows that ``first_rows`` returns, few enough to try a user's function on cheaply
)
_CANDIDATES = (
    16 * _TRIAL_ROWS
)  # the rows that they are chosen from, so that most can be free of gaps
_MOST_PARTITIONS = 8  # of a Dask table, that are read for those, since the first may be short
_MICROSECONDS_A_DAY = 86_400e6


@dataclass(frozen=True)
class Decoder:
    """Turns rows of a design's columns back into the covariates as the user gave them.

    ``types`` holds the dtype of each column of a table by name, or of an array under the name "".
    That of a categorical column is its categories, and whether they are ordered. That of dates or
    durations is which of the two they are, with their unit and zone. A ``flat`` array had one axis.
    """

    design: Design
    types: Mapping[str, Any]
    flat: bool

    @classmethod
    def of(cls, design: Design, head: Array | pd.DataFrame) -> Decoder:
        """Return the decoder for covariates whose first rows are ``head``."""
        if isinstance(head, np.ndarray):
            return cls(design, {"": _column_type(head.dtype)}, head.ndim == 1)
        return cls(design, {name: _column_type(each) for name, each in head.dtypes.items()}, False)

    def __call__(self, x: Array) -> Array | pd.DataFrame:
        """Return a copy of some rows, as the user gave them."""
        encoder = self.design.encoder
        was_an_array = "" in self.types
        if not encoder or (was_an_array and not any(v.levels for v in encoder.variables.values())):
            return _typed(x[:, 0] if self.flat else x, self.types[""])
        import pandas as pd

        columns = {}
        for (name, variable), span in zip(encoder.variables.items(), encoder.spans, strict=True):
            encoded = x[:, slice(*span)]
            if variable.levels is None:
                columns[name] = _typed(encoded[:, 0], self.types[name])
            else:
                # The first level has no indicator, and so wins where all the others are 0.
                codes = np.c_[np.full(len(x), 0.5), encoded].argmax(axis=1)
                columns[name] = _labels(variable.levels, self.types[name]).take(codes)
        table = pd.DataFrame(columns, copy=False)
        return table.iloc[:, 0].to_numpy() if self.flat else table


def _column_type(dtype: Any) -> Any:
    """Return the type in which a column is handed back, in a form that JSON can hold."""
    if str(dtype) == "category":
        labels = dtype.categories
        labels = labels.tolist() if labels.dtype.kind in "biuf" else list(map(str, labels))
        return {"categories": labels, "ordered": bool(dtype.ordered)}
    if dtype.kind in "Mm":
        import pandas as pd
        import pyarrow as pa

        # Arrow gives the time zone as a name, whichever library's object the dtype holds.
        times = pa.array(pd.Series(dtype=dtype)).type
        unit, zone = getattr(times, "unit", "us"), getattr(times, "tz", None)
        return {"times": dtype.kind, "unit": unit, "zone": zone}
    return {"b": "bool", "i": "int64", "u": "int64"}.get(dtype.kind, "float64")


def _labels(levels: Sequence[Any], column_type: Any) -> Any:
    """Return a factor's levels as a pandas array, with its column's categories if it had any."""
    import pandas as pd

    if not (isinstance(column_type, dict) and "categories" in column_type):
        return pd.Index(list(levels)).array
    by_text = {str(each): each for each in column_type["categories"]}
    # A level replaces its category, unless it is only that category's text, as in a saved fit.
    for level in levels:
        if not isinstance(level, str) or level not in by_text:
            by_text[str(level)] = level
    labels = [by_text[str(level)] for level in levels]
    return pd.Categorical(labels, list(by_text.values()), column_type["ordered"])


def _times(days: Array, column_type: Mapping[str, Any]) -> Any:
    """Return numbers of days as durations, or as dates in their column's zone."""
    import pandas as pd

    durations = pd.TimedeltaIndex(np.round(days * _MICROSECONDS_A_DAY).astype("timedelta64[us]"))
    unit = column_type.get("unit", "us")
    durations = durations.round(unit).as_unit(unit)  # which alone would cut off, and not round
    if column_type["times"] == "m":  # NumPy's letter for durations, where dates have "M"
        return durations.array
    epoch = pd.Timestamp(0, tz="UTC").as_unit("s")
    return (epoch + durations).tz_convert(column_type["zone"]).array


def _typed(values: Array, column_type: Any) -> Any:
    """Return numbers as their column had them: as times, as whole numbers, or as floats.

    Whole numbers may serve as indices. New rows may have fractions, which stay.
    """
    if isinstance(column_type, dict):
        return _times(values, column_type)
    all_integers = column_type != "float64" and (values == np.round(values)).all()
    return values.astype(column_type if all_integers else float)


def first_rows(covariates: Any) -> Array | pd.DataFrame:
    """Return a few rows of a table or an array, in memory, and with few gaps."""
    if isinstance(covariates, Labelled):
        few = np.asarray(covariates.values[:_TRIAL_ROWS])
        return few[:, 0] if few.shape[1] == 1 else few
    if not is_frame(covariates) or covariates.ndim == 1:
        return np.asarray(
            covariates.head(_TRIAL_ROWS) if is_frame(covariates) else covariates[:_TRIAL_ROWS]
        )
    head_options = {}
    if hasattr(covariates, "npartitions"):
        head_options["npartitions"] = min(covariates.npartitions, _MOST_PARTITIONS)
    with ignoring_warnings():
        head = with_numbers(covariates.head(_CANDIDATES, **head_options)).rename(columns=str)
    gap_counts = head.isna().sum(axis=1).to_numpy()
    head = head.iloc[np.argsort(gap_counts, kind="stable")[:_TRIAL_ROWS]]
    texts = [name for name, each in head.dtypes.items() if each.kind == "O" and each != "category"]
    return head.astype(dict.fromkeys(texts, object)).infer_objects().reset_index(drop=True)


def plainly_typed(head: pd.DataFrame) -> pd.DataFrame:
    """Return a table with its categories as plain labels, and its dates and durations in days."""
    categorical = [name for name, each in head.dtypes.items() if each == "category"]
    return head.astype(dict.fromkeys(categorical, object)).infer_objects().apply(in_days)
