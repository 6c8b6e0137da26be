"""Conversion of an axis's labels to types that zarr can hold, and back."""

from __future__ import annotations

import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mmd_scale.types import Array

#: NumPy's units of time, and their names in a stored axis's attributes.
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
#: The attribute that says what labels were, where xarray's own decoding would not restore it.
_KIND = "label_kind"


def encode_axis(name: str, labels: Any) -> tuple[Array, dict[str, str]]:
    """Return labels as numbers or text, and the attributes from which they are restored.

    Labels of a type that is not restored, such as intervals, come back as text.
    """
    index = pd.Index(labels)
    attributes = {}
    if index.dtype == object and all(type(label) is datetime.date for label in index):
        index = pd.DatetimeIndex(index)
        attributes = {_KIND: "date"}
    if getattr(index, "tz", None):
        attributes = {_KIND: f"zone {index.tz}"}
        index = index.tz_convert(None)
    values = index.to_numpy()
    if values.dtype.kind in "mM":
        units = _UNITS[np.datetime_data(values.dtype)[0]]
        if values.dtype.kind == "M":
            coding = {"units": f"{units} since 1970-01-01"}
        else:
            coding = {"units": units, "dtype": str(values.dtype)}
        return values.view(np.int64), attributes | coding
    if values.dtype.kind in "biuf":
        return values, {}
    for kind in (int, Decimal):
        if all(type(v) is kind for v in values):
            attributes[_KIND] = kind.__name__
    texts = list(map(str, values))
    if len(set(texts)) < len(values):
        raise ValueError(f"some labels of {name!r} differ only in type, which a store cannot hold")
    return np.array(texts), attributes


def restore_axes(group: xr.Dataset) -> xr.Dataset:
    """Return a store's group with its axes' labels in the types that they had."""
    for name, index in list(group.indexes.items()):
        kind, _, zone = group[name].attrs.get(_KIND, "").partition(" ")
        if kind == "zone":
            group = group.assign_coords({name: index.tz_localize("UTC").tz_convert(zone)})
        elif kind:
            convert: Any = {"date": pd.Timestamp.date, "int": int, "Decimal": Decimal}[kind]
            group = group.assign_coords({name: np.array(list(map(convert, index)), object)})
    return group
