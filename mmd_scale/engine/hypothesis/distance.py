"""The MMD between two samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.summary import Grid, summarise
from mmd_scale.data.summary_rule import FOR_A_DISTANCE, SummaryRule
from mmd_scale.data.survey import survey
from mmd_scale.engine.hypothesis.two_samples import as_two_samples, pooled
from mmd_scale.engine.problem import tolerance
from mmd_scale.kernels import Kernel, kernel_named
from mmd_scale.objectives.two_sample import XX, XY, YY, kernel_sums, sums_and_gradient
from mmd_scale.types import Array

_TOLERANCE = 1e-10  # for each sample, so that MMD squared is right to 1e-9


@dataclass(frozen=True)
class TwoSampleDistance:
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
    ) -> TwoSampleDistance:
        kernel = kernel_named(name)
        sides = as_two_samples(x, y, nan_policy)
        kept, d = [data if isinstance(data, Summarised) else None for data in (x, y)], sides[0].d
        if any(kept) and summary is False:
            raise ValueError("summary=False needs the rows themselves, and a sample is a summary")
        rule = SummaryRule.of(summary, kernel, d, FOR_A_DISTANCE)
        gamma = bandwidths.given(bandwidth, d, sides[0].columns)
        surveyed = gamma is None
        if gamma is None:
            sides = [
                rows if own else survey(rows)[0] for rows, own in zip(sides, kept, strict=True)
            ]
            gamma = bandwidths.by_rule(bandwidth, pooled(sides))
        points = []
        for i, (rows, own) in enumerate(zip(sides, kept, strict=True)):
            if own:
                most = tolerance(min(each.count for each in sides if each.totals))
                points.append(own.as_rows(own.serving(kernel, gamma, _TOLERANCE, most)))
                continue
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
