"""The MMD between two samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.convert import as_rows
from mmd_scale.data.rows import Rows
from mmd_scale.data.summary import Grid, summarise
from mmd_scale.data.summary_rule import FOR_A_DISTANCE, SummaryRule
from mmd_scale.data.survey import SUBSAMPLE, survey, with_variation
from mmd_scale.kernels import Kernel, kernel_named
from mmd_scale.objectives.two_sample import XX, XY, YY, kernel_sums, sums_and_gradient
from mmd_scale.types import Array

_TOLERANCE = 1e-10  # for each sample, so that MMD squared is right to 1e-9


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
        cls,
        x: Any,
        y: Any,
        name: str,
        bandwidth: Any,
        unbiased: bool,
        summary: bool | None,
        nan_policy: str = "raise",
    ) -> Comparison:
        kernel = kernel_named(name)
        sides = [as_rows(x, "x", nan_policy), as_rows(y, "y", nan_policy)]
        d = sides[0].d
        if d != sides[1].d:
            raise ValueError(f"x has {d} columns and y has {sides[1].d}: they must match")
        names = [rows.columns or () for rows in sides]
        if names[0] != names[1] and sorted(names[0]) == sorted(names[1]):
            raise ValueError(f"x and y hold their columns in another order: {names[0]}, {names[1]}")
        rule = SummaryRule.of(summary, kernel, d, FOR_A_DISTANCE)
        gamma = bandwidths.given(bandwidth, d)
        surveyed = gamma is None
        if gamma is None:
            sides = [survey(rows)[0] for rows in sides]
            gamma = bandwidths.by_rule(bandwidth, _pooled(sides))
        points = []
        for i, rows in enumerate(sides):
            grid = Grid.within(_TOLERANCE, kernel, gamma) if rule.wants(rows) else None
            found = None
            if surveyed and grid:
                found = summarise(rows, grid)
            elif not surveyed and (grid or rows.lengths is None or rows.cleaner.omit):
                sides[i], found = survey(rows, grid)
            found = rule.outcome(sides[i], found).summary
            points.append(found.standing_for(sides[i]) if found else sides[i])
        if unbiased and min(rows.count for rows in sides) < 2:
            raise ValueError("unbiased=True needs at least 2 rows in each of x and y")
        return cls(sides[0], sides[1], (points[0], points[1]), kernel, gamma, bool(unbiased))

    @property
    def counts(self) -> tuple[float, float, float]:
        n, m = float(self.x.count), float(self.y.count)
        return n * (n - self.unbiased), m * (m - self.unbiased), n * m

    def value(self) -> float:
        return self.from_sums(kernel_sums(*self.points, self.kernel, self.bandwidth))

    def value_and_gradient(self) -> tuple[float, Array]:
        """The gradient is in the points of y."""
        sums, (own, cross) = sums_and_gradient(*self.points, self.y, self.kernel, self.bandwidth)
        return self.from_sums(sums), 2 * (own / self.counts[YY] - cross / self.counts[XY])

    def from_sums(self, sums: Array) -> float:
        means = (sums - self.unbiased * np.array([self.x.count, self.y.count, 0])) / self.counts
        value = float(means[XX] + means[YY] - 2 * means[XY])
        return value if self.unbiased else max(value, 0.0)


def _pooled(sides: list[Rows]) -> Array:
    """Both subsamples, in proportion to the samples' sizes, and interleaved likewise."""
    both = np.concatenate([rows.subsample for rows in sides])
    if (both == both[0]).all():
        sides = [with_variation(rows) for rows in sides]
    rank = np.concatenate([(np.arange(len(rows.subsample)) + 0.5) / rows.count for rows in sides])
    both = np.concatenate([rows.subsample for rows in sides])
    return both[np.argsort(rank, kind="stable")[:SUBSAMPLE]]
