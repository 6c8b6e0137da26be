"""Conversion of any library's dataframes to those of pandas, so that the same rules serve all."""

from __future__ import annotations

import contextlib
import datetime
import math
import numbers
import sys
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import dask
import numpy as np

from mmd_scale.types import EXACT_IN_A_FLOAT, Array, Frame

if TYPE_CHECKING:
    import pandas as pd

#: The key in a table's ``attrs`` that says that its index is only its rows' positions.
POSITIONAL = "mmd_scale_positional"
#: The words that stand for numbers where numbers are needed, in upper or lower case.
ANSWERS = {"yes": 1, "no": 0, "true": 1, "false": 0}
_DAY = 86_400  # seconds
_FIRST_VALUES = 100  # a Dask column of objects counts as numeric if this many first values are


def is_a(value: Any, module: str, *names: str) -> bool:
    """Return whether a value is of one of a module's named types, without importing the module.

    A module that another thread is still importing may lack the types, and then has no such value.
    """
    loaded = sys.modules.get(module)
    return isinstance(value, tuple(getattr(loaded, name, ()) for name in names))


def is_frame(value: Any) -> bool:
    """Return whether a value is a DataFrame or a Series, of pandas or of Dask."""
    return any(is_a(value, name, "DataFrame", "Series") for name in ("pandas", "dask.dataframe"))


def only_column(data: Any) -> Any:
    """Return a table or a matrix of one column as that column, and a column as it is."""
    if data.ndim != 2:
        return data
    return data.iloc[:, 0] if is_frame(data) else data[:, 0]


def as_pandas(data: Any) -> Any:
    """Return a dict of columns, or a table or column of polars, Arrow or the like, in pandas.

    All else is returned unchanged.
    """
    if isinstance(data, dict):
        return _from_columns(data)
    library = type(data).__module__.partition(".")[0]
    if library in ("builtins", "numpy", "pandas") or dask.is_dask_collection(data):
        return data
    import narwhals as nw

    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if frame is data and hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        frame = nw.from_arrow(data, backend="pyarrow")
    if isinstance(frame, nw.Series):
        return _from_narwhals(frame.to_frame(), library).iloc[:, 0]
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return _from_narwhals(frame, library) if isinstance(frame, nw.DataFrame) else data


def _from_columns(columns: dict[Any, Any]) -> pd.DataFrame:
    """Return a dict of columns as a table. Its rows go by position, unless a column has labels."""
    import pandas as pd

    table = pd.DataFrame(columns)
    if not any(isinstance(column, pd.Series | dict) for column in columns.values()):
        table.attrs[POSITIONAL] = True
    return table


def _from_narwhals(frame: Any, library: str) -> pd.DataFrame:
    """Return a table of narwhals in pandas' types, in which whole numbers stay exact."""
    import narwhals as nw
    import pandas as pd

    # pandas would hold dates as objects. The order of polars' categories is that of the rows.
    casts: dict[Any, Any] = {nw.Date: nw.Datetime, nw.Int128: nw.String, nw.UInt128: nw.String}
    if library == "polars":
        casts[nw.Categorical] = nw.String
    cast_columns = [
        nw.col(k).cast(casts[type(v)]) for k, v in frame.schema.items() if type(v) in casts
    ]
    arrow = (frame.with_columns(cast_columns) if cast_columns else frame).to_arrow()
    table = pd.DataFrame({name: from_arrow(arrow[name]) for name in arrow.column_names})
    for name, dtype in frame.schema.items():
        if dtype in (nw.Int128, nw.UInt128):
            table[name] = _as_exact_numbers(
                table[name].astype(object).map(Decimal, na_action="ignore")
            )
        elif dtype == nw.Enum:
            table[name] = pd.Categorical(table[name], dtype.categories, ordered=True)
    table.attrs[POSITIONAL] = True
    return table


def from_arrow(values: Any) -> pd.Series:
    """Return a column of Arrow as one of pandas. A gap does not turn integers into floats."""
    import pandas as pd
    import pyarrow as pa

    if isinstance(values.type, pa.BaseExtensionType):  # such as UUIDs
        return pd.Series([v if v is None else str(v) for v in values.to_pylist()], dtype=object)
    if pa.types.is_decimal(values.type):
        return _as_exact_numbers(values.to_pandas())
    nullable = {pa.bool_(): pd.BooleanDtype(), pa.uint64(): pd.UInt64Dtype()}
    if values.null_count and (pa.types.is_integer(values.type) or values.type in nullable):
        dtype = nullable.get(values.type, pd.Int64Dtype())
        return values.to_pandas(types_mapper=lambda _: dtype)
    return values.to_pandas(date_as_object=False)


def as_series(labels: Any) -> pd.Series:
    """Return a list, an array or an index of labels as a Series. Whole numbers stay exact."""
    import pandas as pd

    if isinstance(labels, np.ma.MaskedArray):
        labels = labels.tolist()
    if hasattr(labels, "to_flat_index"):
        labels = labels.to_flat_index()
    if not isinstance(labels, list | tuple):
        return pd.Series(labels).reset_index(drop=True)
    column = pd.Series(labels, dtype=object)
    return _as_exact_numbers(column) if _holds_numbers(column) else column.infer_objects()


def holds_labels(dtype: Any) -> bool:
    """Return whether a column's type is that of text, categories or other objects."""
    return dtype.kind in "OUST" and not str(dtype).startswith("decimal")


def with_numbers(table: Frame) -> Frame:
    """Return a table whose columns of Python's numbers, held as objects, have a numeric type."""
    for name, dtype in table.dtypes.items():
        if not (dtype == np.dtype(object) or str(dtype).startswith("decimal")):
            continue
        column = table[name]
        if not dask.is_dask_collection(table):
            if _holds_numbers(column):
                table = table.assign(**{name: _as_exact_numbers(column)})
            continue
        first = column.dropna().head(_FIRST_VALUES, npartitions=-1).astype(object)
        if _holds_numbers(first):
            all_whole = _as_exact_numbers(first).dtype.kind != "f"
            needs_int64 = all_whole and first.map(abs).max() >= EXACT_IN_A_FLOAT
            table = table.assign(**{name: column.astype("Int64" if needs_int64 else float)})
    return table


def _holds_numbers(column: pd.Series) -> bool:
    """Return whether a column has some values, all of them real numbers and none a boolean."""
    present = column.dropna()
    is_number = (isinstance(v, numbers.Real | Decimal) and not isinstance(v, bool) for v in present)
    return len(present) > 0 and all(is_number)


def _as_exact_numbers(column: pd.Series) -> pd.Series:
    """Return a column of numbers as 64-bit integers if all are whole, and else as floats.

    One value of the type float, even 2.0, makes them all floats. Whole numbers beyond 64 bits stay
    Python's integers, since they can only be ids.
    """
    import pandas as pd

    column = column.astype(object)
    present = column.dropna()
    if any(isinstance(v, float) or not math.isfinite(v) or v != int(v) for v in present):
        return column.where(column.notna(), np.nan).astype(float)
    integers = [int(v) if known else None for v, known in zip(column, column.notna(), strict=True)]
    for dtype in ("Int64", "UInt64"):
        with contextlib.suppress(OverflowError, TypeError):
            series = pd.Series(pd.array(integers, dtype), column.index)
            return series if series.hasnans else series.astype(dtype.lower())
    return pd.Series(integers, column.index, object)


def in_days(values: Any) -> Any:
    """Return a column of durations in days, and one of dates in days since 1970, as R does.

    A single date or duration gives one number. Anything else is returned as it is.
    """
    import pandas as pd

    if isinstance(values, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
        return in_days(pd.Series([values])).item()
    if not isinstance(values, pd.Series):
        return values
    inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type in ("date", "datetime", "datetime64"):
        values = pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    elif inferred_type not in ("timedelta", "timedelta64"):
        return values
    return pd.to_timedelta(values).dt.total_seconds().astype(float) / _DAY


def as_floats(values: Any, name: str) -> Array:
    """Return one column as floats, with NaN for a gap.

    Yes and true are 1, and no and false 0. A duration is in days.
    """
    import pandas as pd

    if pd.api.types.infer_dtype(values) in ("timedelta", "timedelta64"):
        values = in_days(pd.Series(values))
    if values.dtype.kind in "biuf" or str(values.dtype).startswith("decimal"):
        plain = isinstance(values.dtype, np.dtype)
        return np.asarray(values, float) if plain else values.to_numpy(float, na_value=np.nan)
    if not holds_labels(values.dtype):
        raise TypeError(f"{name} holds {values.dtype}, not real numbers")
    codes, distinct = pd.factorize(values)
    converted = [ANSWERS.get(v.strip().lower(), v) if isinstance(v, str) else v for v in distinct]
    for value in converted:
        if not isinstance(value, numbers.Real | Decimal | np.bool_):
            raise TypeError(f"{name} holds {value!r}, and it must hold real numbers, or yes and no")
    return np.array([*converted, np.nan], float)[codes]
