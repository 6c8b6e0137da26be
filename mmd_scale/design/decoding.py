"""From a design's columns back to the table or the array that a user's function expects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.data.convert import Labelled
from mmd_scale.data.frames import is_frame, with_numbers
from mmd_scale.design.design import Design
from mmd_scale.runtime.process import ignoring_warnings
from mmd_scale.types import Array

_FEW = 64  # the rows that ``first_rows`` returns, few enough to try a user's function on cheaply
# They are the most complete among this round number of rows, from at most so many partitions.
_CANDIDATES, _MOST_PARTITIONS = 16 * _FEW, 8


@dataclass(frozen=True)
class Decoder:
    """Turns rows of a design's columns back into the covariates as the user gave them.

    ``types`` holds the dtype of each column of a table by name, or of an array under the name "".
    A ``flat`` array had one axis.
    """

    design: Design
    types: Mapping[str, str]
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
                columns[name] = pd.Index(list(variable.levels)).array.take(codes)
        table = pd.DataFrame(columns, copy=False)
        return table.iloc[:, 0].to_numpy() if self.flat else table


def _kind(dtype: Any) -> str:
    """Return the name of the dtype in which a column is handed back: bool, int64 or float64."""
    return {"b": "bool", "i": "int64", "u": "int64"}.get(dtype.kind, "float64")


def _typed(values: Array, kind: str) -> Array:
    """Return values in the dtype ``kind`` if they are all whole numbers, and else as floats.

    Whole numbers may serve as indices. New rows may have fractions, which stay.
    """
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
    object_columns = {name: object for name, each in head.dtypes.items() if each.kind == "O"}
    return head.astype(object_columns).infer_objects().reset_index(drop=True)
