"""From a design's columns back to the table or the array that a user's function expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.data.frames import in_days, is_frame, with_numbers
from mmd_scale.design.design import Design
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

_FEW = 64  # the rows that ``first_rows`` returns, few enough to try a user's function on cheaply
# They are the most complete among this round number of rows, from at most so many partitions.
_CANDIDATES, _MOST_PARTITIONS = 16 * _FEW, 8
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
    def of(cls, design: Design, head: Any) -> Decoder:
        """Return the decoder for covariates whose first rows are ``head``."""
        if isinstance(head, np.ndarray):
            return cls(design, {"": _kind(head.dtype)}, head.ndim == 1)
        return cls(design, {name: _kind(each) for name, each in head.dtypes.items()}, False)

    def __call__(self, x: Array) -> Any:
        """Return a copy of some rows, as the user gave them."""
        encoder = self.design.encoder
        if not encoder or (
            "" in self.types and not any(v.levels for v in encoder.variables.values())
        ):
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


def _kind(dtype: Any) -> Any:
    """Return the type in which a column is handed back, in a form that JSON can hold."""
    if str(dtype) == "category":
        labels = dtype.categories
        labels = labels.tolist() if labels.dtype.kind in "biuf" else list(map(str, labels))
        return {"categories": labels, "ordered": bool(dtype.ordered)}
    if dtype.kind in "Mm":
        import pandas as pd
        import pyarrow as pa

        times = pa.array(pd.Series(dtype=dtype)).type  # whose zone is a name, for any library's
        unit, zone = getattr(times, "unit", "us"), getattr(times, "tz", None)
        return {"times": dtype.kind, "unit": unit, "zone": zone}
    return {"b": "bool", "i": "int64", "u": "int64"}.get(dtype.kind, "float64")


def _labels(levels: Sequence[Any], kind: Any) -> Any:
    """Return a factor's levels as a pandas array, with its column's categories if it had any."""
    import pandas as pd

    if not (isinstance(kind, dict) and "categories" in kind):
        return pd.Index(list(levels)).array
    by_text = {str(each): each for each in kind["categories"]}
    for each in levels:  # which are texts in a saved fit
        if not isinstance(each, str) or each not in by_text:
            by_text[str(each)] = each
    labels = [by_text[str(each)] for each in levels]
    return pd.Categorical(labels, list(by_text.values()), kind["ordered"])


def _times(days: Array, kind: Mapping[str, Any]) -> Any:
    """Return numbers of days as durations, or as dates in their column's zone."""
    import pandas as pd

    durations = pd.TimedeltaIndex(np.round(days * _MICROSECONDS_A_DAY).astype("timedelta64[us]"))
    durations = durations.as_unit(kind.get("unit", "us"))
    if kind["times"] == "m":
        return durations.array
    return (pd.Timestamp(0, tz="UTC").as_unit("s") + durations).tz_convert(kind["zone"]).array


def _typed(values: Array, kind: Any) -> Any:
    """Return numbers as their column had them: as times, as whole numbers, or as floats.

    Whole numbers may serve as indices. New rows may have fractions, which stay.
    """
    if isinstance(kind, dict):
        return _times(values, kind)
    all_integers = kind != "float64" and (values == np.round(values)).all()
    return values.astype(kind if all_integers else float)


def first_rows(covariates: Any) -> Any:
    """Return a few rows of a table or an array, in memory, and with few gaps."""
    if isinstance(covariates, Labelled):
        few = np.asarray(covariates.values[:_FEW])
        return few[:, 0] if few.shape[1] == 1 else few
    if not is_frame(covariates) or covariates.ndim == 1:
        return np.asarray(covariates.head(_FEW) if is_frame(covariates) else covariates[:_FEW])
    head_options = {}
    if hasattr(covariates, "npartitions"):
        head_options["npartitions"] = min(covariates.npartitions, _MOST_PARTITIONS)
    with ignoring_warnings():
        head = with_numbers(covariates.head(_CANDIDATES, **head_options)).rename(columns=str)
    head = head.iloc[np.argsort(head.isna().sum(axis=1).to_numpy(), kind="stable")[:_FEW]]
    texts = [name for name, each in head.dtypes.items() if each.kind == "O" and each != "category"]
    return head.astype(dict.fromkeys(texts, object)).infer_objects().reset_index(drop=True)


def plainly_typed(head: Any) -> Any:
    """Return a table with its categories as plain labels, and its dates and durations in days."""
    categorical = [name for name, each in head.dtypes.items() if each == "category"]
    return head.astype(dict.fromkeys(categorical, object)).infer_objects().apply(in_days)
