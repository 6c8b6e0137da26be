"""An estimate or a posterior for every group of rows."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from mmd_scale.design.formulas import with_callers_names
from mmd_scale.files.overlap import check_apart
from mmd_scale.groups import dataset
from mmd_scale.groups.posteriors import posteriors
from mmd_scale.posterior.sampling import Sampling
from mmd_scale.problems.settings import Settings, settings_from_options
from mmd_scale.results.fit import checked_probabilities
from mmd_scale.results.intervals import USUAL_LEVEL
from mmd_scale.runtime.process import borrowed_settings


def fit_groups(
    data: Any,
    model: Any = "normal",
    *,
    by: Any = None,
    dim: Any = None,
    quantiles: Any = None,
    level: float = 0.95,
    **options: Any,
) -> xr.Dataset:
    """Return a separate fit of each group of a table's rows, or of each cell of a grid.

    The result has a dimension for each key, or each other dimension of the grid. Its variables
    are each parameter with ``_stderr``, ``_lower`` and ``_upper``; ``n``, ``bandwidth`` and
    ``converged``; and ``note``, ``note_codes`` and ``remark``. A group that cannot be fitted is
    NaN, and its ``note`` says why. A chunked DataArray gives a lazy result.

    Parameters
    ----------
    by
        The name of a key column, a list of names, or a label for each row.
    dim
        The dimension of a DataArray that holds the rows.
    quantiles
        Probabilities at which to give each fitted law's ``quantiles``, with their intervals.
    level
        The confidence level of the intervals.
    **options
        Those of ``fit``. ``bandwidth="shared"`` gives all groups the median of their own.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal([0, 10], size=(200, 2))
    >>> fit_groups(x.ravel(), by=["a", "b"] * 200)["loc"].values.round()
    array([-0., 10.])
    """
    options |= {"model": model, "formula": with_callers_names(options.get("formula"))}
    (settings,) = settings_from_options("fit_groups", options, Settings)
    probabilities = np.empty(0) if quantiles is None else checked_probabilities(quantiles)
    with borrowed_settings():
        groups = dataset.grouped(data, by, dim, settings)
        return dataset.fits(groups, dataset.fitter_for(groups, settings, probabilities, level))


def sample_groups(
    data: Any,
    model: Any = "normal",
    *,
    by: Any = None,
    dim: Any = None,
    out: Any = None,
    overwrite: bool = False,
    **options: Any,
) -> xr.DataTree:
    """Return a separate posterior for each group. The groups are those of ``fit_groups``.

    ``sample_stats`` holds each group's ``n``, ``alpha``, diagnostics and notes. A group's
    ``seed`` comes from its own labels, so that no other group changes its draws.

    Parameters
    ----------
    out
        A zarr store, as a path or a URL. The same call then goes on where it was stopped.
    overwrite
        Replace what that store holds, once the new result is whole.
    **options
        Those of ``sample``.
    """
    options |= {"model": model, "formula": with_callers_names(options.get("formula"))}
    settings, sampling = settings_from_options("sample_groups", options, Settings, Sampling)
    check_apart({"out": out}, [getattr(data, "encoding", {}).get("source")] if dim else [])
    with borrowed_settings():
        groups = dataset.grouped(data, by, dim, settings)
        fitter = dataset.fitter_for(groups, settings, np.empty(0), USUAL_LEVEL)
        return posteriors(groups, fitter, sampling, out, overwrite)
