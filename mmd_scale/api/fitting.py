"""The minimum-MMD estimate."""

from __future__ import annotations

from typing import Any

from mmd_scale.api.estimation import estimate, within_bounds
from mmd_scale.api.problem import Settings, pose
from mmd_scale.api.result import Fit, from_estimate
from mmd_scale.data.execution import one_blas_thread
from mmd_scale.errors import warn


def fit(
    data: Any,
    model: Any = "normal",
    *,
    fixed: Any = None,
    covariates: Any = None,
    kernel: str = "gaussian",
    bandwidth: Any = "robust",
    estimate_contamination: bool = False,
    nan_policy: str = "raise",
    summary: bool | None = None,
    seed: int = 0,
) -> Fit:
    """The parameters that minimise MMD(P_theta, data), with sandwich standard errors.

    Parameters
    ----------
    data
        Rows, of shape (n,) or (n, d): NumPy, pandas, xarray, zarr or Dask.
    model
        A built-in name, a ``scipy.stats`` family or its name, a ``Simulator`` or a ``ScoreModel``.
    fixed
        Values to hold, by name. None frees a parameter that is held by default.
    covariates
        Rows of predictors, which make this a regression of ``data`` on them.
    kernel
        "gaussian", "laplace" or "cauchy".
    bandwidth
        A number, one for each column, "robust" or "median".
    estimate_contamination
        Fit w P_theta, and report 1 - w. Far outliers then leave a scale alone too.
    nan_policy
        "raise", or "omit" to leave out rows with a missing value.
    summary
        False sums over every row, True demands the one-pass summary, None chooses.
    seed
        For random starts and simulations.

    Examples
    --------
    >>> found = fit([9.8, 10.1, 10.0, 9.9, 10.2, 1000.0], fixed={"scale": 0.2})
    >>> round(found.params["loc"], 3)
    10.0
    """
    settings = Settings(
        model,
        fixed,
        covariates,
        kernel,
        bandwidth,
        estimate_contamination,
        nan_policy,
        summary,
        seed,
    )
    with one_blas_thread():
        found = within_bounds(estimate(pose(data, settings), None, summary))
    for doubt in found.doubts:
        warn(doubt)
    return from_estimate(found)
