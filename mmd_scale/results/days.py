"""Numbers of days as dates or durations again, since a formula's own function may need those."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmd_scale.data.frames import in_days
from mmd_scale.types import Array

if TYPE_CHECKING:
    import pandas as pd


def holds_times(column: pd.Series) -> bool:
    """Return whether a column holds dates or durations."""
    return in_days(column) is not column


def as_in_column(days: Array | pd.Series, column: pd.Series) -> Any:
    """Return days as a column's kind of times, which undoes ``in_days``. Other numbers stay."""
    import pandas as pd

    if not holds_times(column):
        return days
    durations = pd.to_timedelta(np.asarray(days, float), "D").round("us")
    if column.dtype.kind == "m":
        return durations.array
    dates = pd.Timestamp(0, tz="UTC") + durations
    return dates.tz_convert(getattr(column.dtype, "tz", None)).array
