"""``summarize`` and ``open_summary``, for summaries of rows that can be added together."""

from __future__ import annotations

from typing import Any

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.kernels import kernel_named
from mmd_scale.results.summary import Summary
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.store import summaries


@borrowed_settings()
def summarize(
    data: Any, *, kernel: str = "gaussian", bandwidth: Any = None, nan_policy: str = "raise"
) -> Summary:
    """Return a summary of up to three columns, from which any model can be fitted later.

    Parameters
    ----------
    data
        Rows, as for ``fit``.
    kernel
        "gaussian" or "cauchy".
    bandwidth
        The smallest bandwidth that the summary must serve. With None it serves the default
        bandwidth and, for one or two columns, somewhat smaller ones.
    nan_policy
        "raise", or "omit" to leave out rows with a missing value.

    Examples
    --------
    >>> import numpy as np, mmd_scale as ms
    >>> days = np.random.default_rng(0).normal(5.0, size=(3, 10_000))
    >>> total = sum(summarize(day) for day in days)
    >>> total.n, round(ms.fit(total).params["loc"], 1)
    (30000, 5.0)
    """
    rows = as_rows(data, "data", nan_policy)
    finest = None if bandwidth is None else bandwidths.given(bandwidth, rows.d, rows.columns)
    return Summary.of(rows, kernel_named(kernel), finest)


def open_summary(path_or_url: Any) -> Summary:
    """Return the summary that ``Summary.save`` or ``mmd-scale summarize`` wrote."""
    return summaries.read(path_or_url, Summary)
