"""Conversion of an axis's labels to types that zarr can hold, and back."""

from __future__ import annotations

import contextlib
import datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mmd_scale.types import Array

#: NumPy's units of time, and their names in a stored axis's attributes.
_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
#: The attribute that holds the labels' original type, where xarray's decoding would not restore
#: it: "date", "int", "Decimal", or "zone" followed by a time zone's name.
_LABEL_TYPE = "label_kind"


def encode_axis(name: str, labels: Any) -> tuple[Array, dict[str, str]]:
    """Return labels as numbers or text, and the attributes from which they are restored.

    Labels of a type that is not restored, such as intervals, come back as text.
    """
    index = pd.Index(labels)
    attributes = {}
    if index.dtype == object and all(type(label) is datetime.date for label in index):
        index = pd.DatetimeIndex(np.array(index, "datetime64[s]"))
        attributes = {_LABEL_TYPE: "date"}
    if getattr(index, "tz", None):
        attributes = {_LABEL_TYPE: f"zone {_zone_name(index.tz)}"}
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
    for label_type in (int, Decimal):
        if all(type(v) is label_type for v in values):
            attributes[_LABEL_TYPE] = label_type.__name__
    texts = list(map(str, values))
    if len(set(texts)) < len(values):
        raise ValueError(f"some labels of {name!r} differ only in type, which a store cannot hold")
    return np.array(texts), attributes


def _zone_name(zone: Any) -> str:
    """Return a name by which pandas knows a time zone, or else its fixed offset, or else "UTC"."""
    with contextlib.suppress(KeyError, ValueError):
        return str(pd.Timestamp(0, tz=str(zone)).tz)
    offset = zone.utcoffset(None)  # which is None where the clocks change
    return str(datetime.timezone(offset)) if offset else "UTC"


def restore_axes(group: xr.Dataset) -> xr.Dataset:
    """Return a zarr group's dataset with its axes' labels in their types before ``encode_axis``."""
    for name, index in list(group.indexes.items()):
        label_type, _, zone = group[name].attrs.get(_LABEL_TYPE, "").partition(" ")
        if label_type == "zone":
            group = group.assign_coords({name: index.tz_localize("UTC").tz_convert(zone)})
        elif label_type:
            convert: Any = {"date": pd.Timestamp.date, "int": int, "Decimal": Decimal}[label_type]
            group = group.assign_coords({name: np.array(list(map(convert, index)), object)})
    return group
