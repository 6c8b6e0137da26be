"""Two samples: how far apart they are, and whether they differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmd_scale.data.convert import as_matrix
from mmd_scale.data.summarised import Summarised
from mmd_scale.hypothesis_tests.distance import TwoSampleDistance
from mmd_scale.hypothesis_tests.two_sample_test import TwoSampleTest
from mmd_scale.notes import warn_of
from mmd_scale.results.two_samples import verdict_on
from mmd_scale.results.verdict import Verdict
from mmd_scale.runtime.process import borrowed_settings
from mmd_scale.types import Array


@borrowed_settings()
def mmd2(
    x: Any,
    y: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = "median",
    unbiased: bool = False,
    summary: bool | None = None,
    nan_policy: str = "raise",
) -> float:
    """Return the squared Maximum Mean Discrepancy, E k(X, X') - 2 E k(X, Y) + E k(Y, Y').

    Parameters
    ----------
    x, y
        Rows, of shape (n,) or (n, d): NumPy, pandas, xarray, zarr or Dask; or a ``Summary``.
    kernel
        "gaussian", "laplace" or "cauchy".
    bandwidth
        A number, one for each column, or "median" or "robust" for a rule on the pooled rows.
    unbiased
        Leave out each row's pair with itself. Only then can the result be negative.
    summary
        False sums over every pair, True demands the one-pass summary, None chooses.
    nan_policy
        "raise", or "omit" to leave out rows with a missing value.

    Examples
    --------
    >>> round(mmd2([0.0], [1.0], bandwidth=1.0), 6)  # 2 - 2 / e
    1.264241
    """
    return TwoSampleDistance.of(x, y, kernel, bandwidth, unbiased, summary, nan_policy).value()


@borrowed_settings()
def mmd2_and_grad(
    x: Any,
    y: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = "median",
    unbiased: bool = False,
    summary: bool | None = None,
    nan_policy: str = "raise",
) -> tuple[float, Array]:
    """Return ``mmd2``, and its gradient in the points of y as a NumPy array shaped as y.

    The bandwidth counts as a constant, also where a rule derives it. The gradient in a row that
    is left out is 0.

    Examples
    --------
    >>> mmd2_and_grad([0.0], [1.0], bandwidth=1.0)[1].round(6)  # 4 / e
    array([1.471518])
    """
    if isinstance(y, Summarised):
        raise TypeError("the gradient is in the rows of y, and y is a summary")
    distance = TwoSampleDistance.of(x, y, kernel, bandwidth, unbiased, summary, nan_policy)
    value, gradient = distance.value_and_gradient()
    if nan_policy == "omit":
        complete = ~np.asarray(np.isnan(as_matrix(y, "y")[0]).any(axis=1))
        of_complete_rows = gradient
        gradient = np.zeros((len(complete), gradient.shape[1]))
        gradient[complete] = of_complete_rows
    flat = (y.ndim if hasattr(y, "ndim") else np.ndim(y)) == 1
    return value, gradient[:, 0] if flat else gradient


def mmd_test(
    x: Any,
    y: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = None,
    permutations: int = 999,
    serial: bool | None = None,
    seed: int = 0,
    nan_policy: str = "raise",
) -> Verdict:
    """Test whether two samples come from one law, by permuting folds of their rows.

    Parameters
    ----------
    x, y
        As for ``mmd2``. One of them may be a ``Summary``. Tables may also hold text, booleans
        and dates. They are tested by column, and the verdict's ``by_column`` says which differ.
    bandwidth
        As for ``mmd2``. None tries a ladder of them, and the p-value allows for that. With a
        bandwidth, or another kernel, a table of numbers is tested on whole rows, as an array is.
    permutations
        The p-value is at least 1 / (1 + permutations).
    serial
        True if neighbouring rows may be dependent, and False if not. None warns where they look it.
    nan_policy
        "raise" refuses gaps, "omit" leaves out their rows, and "keep" tests them as values.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> mmd_test(rng.normal(size=500), rng.normal(0.5, size=500)).pvalue
    0.001
    """
    with borrowed_settings():
        test = TwoSampleTest(kernel, bandwidth, permutations, serial, seed)
        verdict = verdict_on(test, x, y, nan_policy)
    warn_of(verdict._notes)
    return verdict
