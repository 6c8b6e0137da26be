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
from mmd_scale.hypothesis_tests.two_samples import about_one_origin, as_two_samples, pooled
from mmd_scale.kernels import Kernel, kernel_named
from mmd_scale.objectives.two_sample import XX, XY, YY, kernel_sums, sums_and_gradient
from mmd_scale.problems.problem import tolerance
from mmd_scale.types import Array

_TOLERANCE = 1e-10  # the error in MMD of each sample's summary, which leaves under 1e-9 in MMD²


@dataclass(frozen=True)
class TwoSampleDistance:
    """Two surveyed samples, the points that stand for them, and the kernel between them.

    Each of the ``points`` is a sample's summary, or its own rows. If the estimate is ``unbiased``,
    it leaves out each row's pair with itself, and can be negative.
    """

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
        kernel_name: str,
        bandwidth: Any,
        unbiased: bool,
        summary: bool | None,
        nan_policy: str = "raise",
    ) -> TwoSampleDistance:
        """Return the distance, ready to compute: the bandwidth is chosen and summaries are made.

        Each of x and y is rows or a summary.
        """
        kernel = kernel_named(kernel_name)
        x, y = about_one_origin([x, y])
        sides = as_two_samples(x, y, nan_policy)
        given_summaries = [data if isinstance(data, Summarised) else None for data in (x, y)]
        d = sides[0].d
        if any(given_summaries) and summary is False:
            raise ValueError("summary=False needs the rows themselves, and a sample is a summary")
        rule = SummaryRule.of(summary, kernel, d, FOR_A_DISTANCE)
        widths = bandwidths.given(bandwidth, d, sides[0].columns)
        surveyed = widths is None  # a rule for the bandwidth needs the survey's subsamples
        if widths is None:
            sides = [
                rows if given_summary else survey(rows)[0]
                for rows, given_summary in zip(sides, given_summaries, strict=True)
            ]
            widths = bandwidths.by_rule(bandwidth, pooled(sides))
        points = []
        for i, (rows, given_summary) in enumerate(zip(sides, given_summaries, strict=True)):
            if given_summary:
                largest_error = tolerance(min(side.count for side in sides if side.totals))
                served = given_summary.serving(kernel, widths, _TOLERANCE, largest_error)
                points.append(given_summary.as_rows(served))
                continue
            sides[i], sample_points = _with_points(rows, surveyed, rule, kernel, widths)
            points.append(sample_points)
        if unbiased and min(rows.count for rows in sides) < 2:
            raise ValueError("unbiased=True needs at least 2 rows in each of x and y")
        return cls(sides[0], sides[1], (points[0], points[1]), kernel, widths, bool(unbiased))

    @property
    def pair_counts(self) -> tuple[float, float, float]:
        """The numbers of x-x, y-y and x-y pairs that the estimate averages over."""
        n, m = float(self.x.count), float(self.y.count)
        if self.unbiased:
            return n * (n - 1), m * (m - 1), n * m
        return n * n, m * m, n * m

    def value(self) -> float:
        """Return the squared MMD."""
        return self.from_sums(kernel_sums(*self.points, self.kernel, self.bandwidth))

    def value_and_gradient(self) -> tuple[float, Array]:
        """Return the squared MMD, and its gradient in the rows of y, of shape (m, d)."""
        sums, (within_y, cross) = sums_and_gradient(
            *self.points, self.y, self.kernel, self.bandwidth
        )
        gradient = 2 * (within_y / self.pair_counts[YY] - cross / self.pair_counts[XY])
        return self.from_sums(sums), gradient

    def from_sums(self, sums: Array) -> float:
        """Return the squared MMD from the kernel's sums over all x-x, y-y and x-y pairs."""
        if self.unbiased:  # each row's pair with itself adds k(0) = 1
            sums = sums - np.array([self.x.count, self.y.count, 0])
        means = sums / self.pair_counts
        value = float(means[XX] + means[YY] - 2 * means[XY])
        return value if self.unbiased else max(value, 0.0)


def _with_points(
    rows: Rows, surveyed: bool, rule: SummaryRule, kernel: Kernel, bandwidth: Array
) -> tuple[Rows, Rows]:
    """Return a sample with its rows counted, and the points of its summary or else its own rows."""
    grid = Grid.within(_TOLERANCE, kernel, bandwidth) if rule.wants(rows) else None
    cells = None
    if surveyed and grid:
        cells = summarise(rows, grid)
    elif not surveyed and (grid or rows.lengths is None or rows.cleaner.omit):
        # One pass makes any summary, and counts rows whose number is not known yet.
        rows, cells = survey(rows, grid)
    summary = rule.outcome(rows, cells).summary
    return rows, summary.standing_for(rows) if summary else rows
