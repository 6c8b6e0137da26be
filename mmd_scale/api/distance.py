"""The MMD between two samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import Rows
from mmd_scale.data.summary import MOST_POINTS, Grid, obstacle, summarise
from mmd_scale.data.survey import SUBSAMPLE, survey, with_variation
from mmd_scale.errors import one_of
from mmd_scale.kernels import Kernel
from mmd_scale.objectives.two_sample import XX, XY, YY, kernel_sums, sums_and_gradient
from mmd_scale.types import Array

_TOLERANCE = 1e-10  # for each sample, so that MMD squared is right to 1e-9
_PAYS_FROM = (20_000, 200_000, 5_000_000)  # rows, by the number of columns


def mmd2(
    x: Any,
    y: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = "median",
    unbiased: bool = False,
    summary: bool | None = None,
) -> float:
    """The squared Maximum Mean Discrepancy, E k(X, X') - 2 E k(X, Y) + E k(Y, Y').

    Parameters
    ----------
    x, y
        Rows, of shape (n,) or (n, d): NumPy, pandas, xarray, zarr or Dask.
    kernel
        "gaussian", "laplace" or "cauchy".
    bandwidth
        A number, one for each column, or "median" or "robust" for a rule on the pooled rows.
    unbiased
        Leave out each row's pair with itself. Only then can the result be negative.
    summary
        False sums over every pair, True demands the one-pass summary, None chooses.

    Examples
    --------
    >>> round(mmd2([0.0], [1.0], bandwidth=1.0), 6)  # 2 - 2 / e
    1.264241
    """
    return Comparison.of(x, y, kernel, bandwidth, unbiased, summary).value()


def mmd2_and_grad(
    x: Any,
    y: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = "median",
    unbiased: bool = False,
    summary: bool | None = None,
) -> tuple[float, Array]:
    """``mmd2``, and its gradient in the points of y as a NumPy array shaped as y.

    The bandwidth counts as a constant, also where a rule derives it.

    Examples
    --------
    >>> mmd2_and_grad([0.0], [1.0], bandwidth=1.0)[1].round(6)  # 4 / e
    array([1.471518])
    """
    pair = Comparison.of(x, y, kernel, bandwidth, unbiased, summary)
    sums, (own, cross) = sums_and_gradient(*pair.points, pair.y, pair.kernel, pair.bandwidth)
    gradient = 2 * (own / pair.counts[YY] - cross / pair.counts[XY])
    flat = (y.ndim if hasattr(y, "ndim") else np.ndim(y)) == 1
    return pair.from_sums(sums), gradient[:, 0] if flat else gradient


@dataclass(frozen=True)
class Comparison:
    """Two surveyed samples, the points that stand for them, and the kernel between them."""

    x: Rows
    y: Rows
    points: tuple[Rows, Rows]
    kernel: Kernel
    bandwidth: Array
    unbiased: bool

    @classmethod
    def of(
        cls, x: Any, y: Any, name: str, bandwidth: Any, unbiased: bool, summary: bool | None
    ) -> Comparison:
        kernel = Kernel(name)
        one_of("summary", summary, (None, True, False))
        sides = [as_rows(x, "x"), as_rows(y, "y")]
        d = sides[0].d
        if d != sides[1].d:
            raise ValueError(f"x has {d} columns and y has {sides[1].d}: they must match")
        names = [rows.columns or () for rows in sides]
        if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
            raise ValueError(f"x and y hold their columns in another order: {names[0]}, {names[1]}")
        reason = obstacle(kernel, d)
        if summary and reason:
            raise ValueError(f"summary=True is impossible: {reason}")

        gamma = bandwidths.given(bandwidth, d)
        surveyed = gamma is None
        if gamma is None:
            sides = [survey(rows)[0] for rows in sides]
            gamma = bandwidths.by_rule(bandwidth, _pooled(sides))
        grid = None if reason or summary is False else Grid.within(_TOLERANCE, kernel, gamma)
        points = []
        for i, rows in enumerate(sides):
            pays = grid and (summary or rows.lengths is None or rows.n >= _PAYS_FROM[d - 1])
            found = None
            if surveyed and grid and pays:
                found = summarise(rows, grid)
            elif not surveyed and (pays or rows.lengths is None or rows.cleaner.omit):
                sides[i], found = survey(rows, grid if pays else None)
            if summary and not found:
                raise ValueError(f"summary=True is impossible: it exceeds {MOST_POINTS:,} points")
            points.append(found.standing_for(sides[i]) if found else sides[i])
        if unbiased and min(rows.n for rows in sides) < 2:
            raise ValueError("unbiased=True needs at least 2 rows in each of x and y")
        return cls(sides[0], sides[1], (points[0], points[1]), kernel, gamma, bool(unbiased))

    @property
    def counts(self) -> tuple[float, float, float]:
        n, m = float(self.x.n), float(self.y.n)
        return n * (n - self.unbiased), m * (m - self.unbiased), n * m

    def value(self) -> float:
        return self.from_sums(kernel_sums(*self.points, self.kernel, self.bandwidth))

    def from_sums(self, sums: Array) -> float:
        means = (sums - self.unbiased * np.array([self.x.n, self.y.n, 0])) / self.counts
        value = float(means[XX] + means[YY] - 2 * means[XY])
        return value if self.unbiased else max(value, 0.0)


def _pooled(sides: list[Rows]) -> Array:
    """Both subsamples, in proportion to the samples' sizes, and interleaved likewise."""
    both = np.concatenate([rows.subsample for rows in sides])
    if (both == both[0]).all():
        sides = [with_variation(rows) for rows in sides]
    rank = np.concatenate([(np.arange(len(rows.subsample)) + 0.5) / rows.n for rows in sides])
    both = np.concatenate([rows.subsample for rows in sides])
    return both[np.argsort(rank, kind="stable")[:SUBSAMPLE]]
