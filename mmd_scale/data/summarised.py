"""What is kept of rows that are gone: their cells and a random sample. Both can be merged."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.early_summary import EarlySummary, own_bandwidths, settled
from mmd_scale.data.examples import DIFFERING_ROWS
from mmd_scale.data.order import order_effect
from mmd_scale.data.rows import Block, Rows, Totals
from mmd_scale.data.summary import MOST_POINTS, ORDER, Grid, Summary, summarise
from mmd_scale.data.summary_rule import SummaryRule
from mmd_scale.data.survey import SUBSAMPLE, shuffled, survey
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

#: Rows in the sample, which gives starts and checks: half a survey's subsample, to keep a stored
#: summary small. Data of at most this many rows is kept whole, with no cells.
KEPT = 2048
# The bound on a summary's error in MMD, for one, two and three columns. A cell then has 8, 64 or
# 512 numbers, so fine cells are cheap only for one column.
_TOLERANCES = (1e-8, 1e-7, 1e-6)
# Likewise, the cells meet that bound at a bandwidth this many times smaller than the rows' own.
_MARGINS = (8.0, 2.0, 1.0)
# Past this many points, added summaries are coarsened to the cells that their joint rows need.
_LARGE = 2**16  # whose sums take 512 kB
# A grid that is guessed from only some of the rows is made this much finer, as the guess may err.
_CAUTION = 2.0
# ``for_a_rule`` widens the cells by the margin to this power. A power of 0 would give the cells
# that a summary has, and 1 those that its bandwidth needs. Any power between would serve.
_MARGIN_GIVEN_UP = 0.7
_FEW_TIES = 0.9  # a round share of distinct values, above which a column's ties are ignored


@dataclass(frozen=True, eq=False, repr=False)
class Summarised:
    """A summary of n rows that no longer needs them: its ``cells``, and a random ``sample``.

    Every row draws a priority, and the sample holds the rows with the least ``priorities``.
    ``cells`` is None if the sample holds all the rows. ``left_out`` counts the rows, beside the n,
    that had a missing value, and ``columns`` are the columns' names.

    ``finest`` is each column's least bandwidth that the user asked the cells to serve, or None.
    ``order_effect`` is the factor by which the rows' order seemed to inflate a variance.
    """

    n: int
    left_out: int
    columns: tuple[str, ...] | None
    kernel: Kernel
    finest: Array | None
    cells: Summary | None
    sample: Array
    priorities: Array
    order_effect: float

    @classmethod
    def of(cls, rows: Rows, kernel: Kernel, finest: Array | None) -> Self:
        """Return the summary of rows, in one pass, or two for several columns and no bandwidth."""
        check_kernel(kernel, rows.d)
        tolerance, margin = _TOLERANCES[rows.d - 1], _MARGINS[rows.d - 1]
        early: Grid | EarlySummary | None = None
        if finest is not None:
            early = Grid.within(tolerance, kernel, finest)
        elif rows.d == 1 and len(rows.parts) > 1:
            early = EarlySummary(kernel, tolerance, _CAUTION * margin)
        rows, cells = survey(rows, early)
        if rows.count > KEPT and finest is None:
            grid = _grid(kernel, None, rows.subsample)
            cells = settled(cells, rows, grid) if early else summarise(rows, grid)
        cells = _require_cells(cells) if rows.count > KEPT else None
        sample = rows.subsample[:KEPT]
        # The priorities are the least order statistics of n exponential draws, by Rényi's formula.
        gaps = np.random.default_rng(zlib.crc32(sample.tobytes())).exponential(size=len(sample))
        priorities = np.cumsum(gaps / (rows.count - np.arange(len(sample))))
        return cls(
            n=rows.count,
            left_out=rows.left_out,
            columns=rows.columns,
            kernel=kernel,
            finest=finest,
            cells=cells,
            sample=sample,
            priorities=priorities.astype(np.float32),
            order_effect=order_effect(rows),
        )

    @classmethod
    def total(cls, parts: Sequence[Summarised]) -> Self:
        """Return the summary of all the parts' rows. Their columns and kernels must agree."""
        for part in parts[1:]:
            _check_alike(parts[0], part)
        n = sum(part.n for part in parts)
        kernel = parts[0].kernel
        asked = [part.finest for part in parts if part.finest is not None]
        finest = np.min(asked, axis=0) if asked else None
        priorities = np.concatenate([part.priorities for part in parts])
        kept = np.argpartition(priorities, min(KEPT, n) - 1)[:KEPT]
        kept = kept[np.argsort(priorities[kept], kind="stable")]
        sample = np.concatenate([part.sample for part in parts])[kept]
        return cls(
            n=n,
            left_out=sum(part.left_out for part in parts),
            columns=next((part.columns for part in parts if _column_names(part)), parts[0].columns),
            kernel=kernel,
            finest=finest,
            cells=_total_cells(parts, finest, sample) if n > KEPT else None,
            sample=sample,
            priorities=priorities[kept],
            order_effect=sum(part.n * part.order_effect for part in parts) / n,
        )

    @property
    def d(self) -> int:
        """Return the number of columns."""
        return self.sample.shape[1]

    def sampled(self) -> Rows:
        """Return the sample as surveyed Rows that carry the count of all the rows.

        If the sample is constant and the data is not, a few points that differ are added.
        """
        sample = self.sample
        if self.cells is None:
            sample = _sort_and_shuffle(sample)
        elif (sample == sample[0]).all():
            x = np.vstack([self.cells.sparse.x, _cell_means(self.cells)])
            differs = (np.abs(x - sample[0]) > self.cells.grid.widths).any(axis=1)
            sample = np.vstack([x[differs][:DIFFERING_ROWS], sample])
        totals = Totals(self.n, self.n)
        return Rows.of(
            sample, subsample=sample, totals=totals, columns=self.columns, left_out=self.left_out
        )

    def for_a_rule(self) -> Array:
        """Return rows to choose a bandwidth from, the same however the summary was added up.

        To that end they are drawn from cells that are coarsened to a common grid. But cells blur
        ties, which a bandwidth's rule must see, so the sample is used where there are many. Among
        tied rows the rule gives one of only a few values.
        """
        if self.cells is None or bandwidths.has_ties(self.sample):
            return self.sampled().subsample
        rough_sample = _sort_and_shuffle(self.cells.even_sample(SUBSAMPLE))
        usual_grid = _grid(
            self.kernel, None, rough_sample, _MARGINS[self.d - 1] ** -_MARGIN_GIVEN_UP
        )
        usual_cells = usual_grid.merge([self.cells])
        return _sort_and_shuffle(_require_cells(usual_cells).even_sample(SUBSAMPLE))

    def serving(self, kernel: Kernel, bandwidth: Array, aim: float, most: float) -> Summary:
        """Return the cells, coarsened as far as an error bound of ``aim`` in MMD allows.

        Raise TooCoarse if their bound at this bandwidth is over ``most``.
        """
        check_kernel(kernel, self.d)
        grid = Grid.within(aim, kernel, bandwidth)
        cells = _require_cells(grid.merge([self.cells or grid.summarise(Block(self.sample))]))
        bound = cells.grid.bound(kernel, bandwidth)
        if bound > most:
            raise TooCoarse(bandwidth, bound, most)
        return cells

    def coarser_than(self, finest: Array) -> bool:
        """Return whether the rows would get finer cells if summarised for this bandwidth."""
        widths = _grid(self.kernel, finest, self.sample).widths
        return self.cells is not None and bool((self.cells.grid.widths > widths).any())

    def as_rows(self, cells: Summary) -> Rows:
        """Return the weighted points of ``cells`` as Rows, with this summary's sample."""
        return replace(cells.standing_for(self.sampled()), left_out=self.left_out, copied=True)


class TooCoarse(ValueError):
    """A summary's cells are too wide for some ``bandwidth``."""

    def __init__(self, bandwidth: Array, bound: float, allowed: float) -> None:
        self.bandwidth = bandwidth
        factor = (bound / allowed) ** (1 / ORDER)
        enough = 1.01 * factor * bandwidth.min()  # and still so when it is rounded to 3 digits
        super().__init__(
            f"the summary is too coarse for the bandwidth {bandwidth.min():.3g}: it may be off by "
            f"{bound:.1e} in MMD, and {allowed:.1e} is allowed. Give a bandwidth of "
            f"{enough:.3g} or more, or summarize the rows again "
            "with a smaller one"
        )


def check_kernel(kernel: Kernel, d: int) -> None:
    """Refuse a kernel, or a number of columns, for which there can be no summary."""
    obstacle = SummaryRule.of(None, kernel, d).obstacle
    if obstacle:
        raise ValueError(f"{obstacle}: use the rows themselves")


def _total_cells(parts: Sequence[Summarised], finest: Array | None, sample: Array) -> Summary:
    """Return the cells of all the parts' rows. ``finest`` and ``sample`` are those of the total."""
    summaries = [part.cells for part in parts if part.cells]
    if not summaries or sum(summary.size for summary in summaries) > _LARGE:
        grid = _grid(parts[0].kernel, finest, sample, _CAUTION)
    else:
        grid = summaries[0].grid
    raw_rows = [part.sample for part in parts if not part.cells]
    raw_summaries = [grid.summarise(Block(np.concatenate(raw_rows)))] if raw_rows else []
    return _require_cells(grid.merge([*summaries, *raw_summaries]))


def _grid(kernel: Kernel, finest: Array | None, sample: Array, finer: float = 1.0) -> Grid:
    """Return the grid for the bandwidth ``finest``, or else for one guessed from the sample."""
    d = sample.shape[1]
    if finest is None:
        by_column = np.array([_least_bandwidth(column) for column in sample.T])
        joint = by_column * d**0.5  # as the robust rule grows with the columns
        finest = joint / _MARGINS[d - 1] / finer
    return Grid.within(_TOLERANCES[d - 1], kernel, finest)


def _least_bandwidth(column: Array) -> float:
    """Return the least bandwidth that a sum of summaries may need, even if most rows are tied."""
    values = np.unique(column)
    if len(values) > _FEW_TIES * len(column):
        return float(own_bandwidths(column[:, None])[0])
    candidates = [own_bandwidths(x[:, None])[0] for x in (column, values)]
    if len(values) <= ORDER:
        candidates.extend(np.abs(values[values != 0]))
    return float(min(candidates))


def _require_cells(cells: Summary | None) -> Summary:
    """Return the cells, and refuse None, which stands for a summary that was too large."""
    if cells is None:
        raise ValueError(
            f"the rows are so spread out that their summary would exceed {MOST_POINTS:,} points: "
            "give summarize a larger bandwidth, or use the rows themselves"
        )
    return cells


def _sort_and_shuffle(x: Array) -> Array:
    """Return the rows in a shuffled order that does not depend on the order that they came in."""
    return x[np.lexsort(x.T)][shuffled(len(x))]


def _cell_means(cells: Summary) -> Array:
    """Return each cell's mean, rounded to 11 digits, so that equal rows give their own value."""
    nodes = cells.nodes()
    shape = (len(cells.cells), cells.sums.shape[1], -1)
    weights = nodes.weights.reshape(shape)
    means = (nodes.x.reshape(shape) * weights).sum(axis=1) / weights.sum(axis=1)
    return np.char.mod("%.11g", means).astype(float)


def _column_names(part: Summarised) -> list[str]:
    """Return the columns' names in lower case, without those that are only numbers."""
    return [name.strip().casefold() for name in part.columns or () if not name.isdigit()]


def _check_alike(a: Summarised, b: Summarised) -> None:
    """Refuse two summaries whose columns or kernels differ."""
    if a.d != b.d:
        raise ValueError(f"summaries of {a.d} and {b.d} columns cannot be added")
    if a.kernel != b.kernel:
        raise ValueError(
            f"summaries for the {a.kernel.name} and the {b.kernel.name} kernel cannot be added"
        )
    if _column_names(a) and _column_names(b) and _column_names(a) != _column_names(b):
        raise ValueError(f"summaries of the columns {a.columns} and {b.columns} cannot be added")
