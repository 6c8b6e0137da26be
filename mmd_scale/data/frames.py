"""Dataframes of any library, as pandas has them, so that the same rules serve all."""

from __future__ import annotations

import sys
from typing import Any

import dask

#: Marks a table whose index is only its rows' positions.
POSITIONAL = "mmd_scale_positional"


def is_a(value: Any, module: str, *names: str) -> bool:
    """``isinstance`` that does not import the module."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, n) for n in names))


def is_frame(value: Any) -> bool:
    """Whether it is a table or a column, of pandas or of Dask."""
    return any(is_a(value, each, "DataFrame", "Series") for each in ("pandas", "dask.dataframe"))


def as_pandas(data: Any) -> Any:
    """A table or column of polars, Arrow or the like, with its names. Anything else as it is."""
    library = type(data).__module__.partition(".")[0]
    if library in ("builtins", "numpy", "pandas") or dask.is_dask_collection(data):
        return data
    import narwhals as nw

    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if frame is data and hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        frame = nw.from_arrow(data, backend="pyarrow")
    if isinstance(frame, nw.Series):
        return _plain(frame.to_frame(), library).iloc[:, 0]
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return _plain(frame, library) if isinstance(frame, nw.DataFrame) else data


def _plain(frame: Any, library: str) -> Any:
    import narwhals as nw

    # pandas would hold these as objects. The order of polars' categories is that of the rows.
    casts: dict[Any, Any] = {nw.Decimal: nw.Float64, nw.Date: nw.Datetime}
    casts |= {nw.Categorical: nw.String} if library == "polars" else {}
    changed = [
        nw.col(name).cast(casts.get(type(dtype), nw.Float64))
        for name, dtype in frame.schema.items()
        if type(dtype) in casts or (dtype == nw.Boolean and frame[name].null_count())
    ]
    table = (frame.with_columns(changed) if changed else frame).to_pandas()
    table.attrs[POSITIONAL] = True
    return table


def is_expression(text: str) -> bool:
    """Whether text that is no column's name could be arithmetic on columns."""
    return any(sign in text for sign in "(+-*/^`")
