"""What is kept of rows that are gone: their cells, and a random sample. Both add up."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.early_summary import EarlySummary, own_bandwidths, settled
from mmd_scale.data.order import order_effect
from mmd_scale.data.rows import Block, Rows, Totals
from mmd_scale.data.summary import MOST_POINTS, ORDER, Grid, Summary, summarise
from mmd_scale.data.summary_rule import SummaryRule
from mmd_scale.data.survey import SUBSAMPLE, shuffled, survey
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array

#: Rows in the sample, which gives starts and checks. So few rows are kept whole, with no cells.
KEPT = 2048
# By the number of columns: the bound in MMD, and how many times smaller than the rows' own a
# bandwidth may be. A cell has 8, 64 or 512 numbers, so room to spare is cheap only on a line.
_TOLERANCES, _MARGINS = (1e-8, 1e-7, 1e-6), (8.0, 2.0, 1.0)
_LARGE = 2**16  # points, past which a sum's cells are no finer than its own rows need


@dataclass(frozen=True, eq=False, repr=False)
class Summarised:
    """The ``sample`` has the rows of the least ``priorities``, which are drawn for every row.

    ``finest`` is the bandwidth that the user asked the cells to serve. ``order_effect`` is how
    much the rows' order seemed to inflate a variance.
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
        """One pass, or two for several columns with no bandwidth."""
        check_kernel(kernel, rows.d)
        tolerance, margin = _TOLERANCES[rows.d - 1], _MARGINS[rows.d - 1]
        early: Grid | EarlySummary | None = None
        if finest is not None:
            early = Grid.within(tolerance, kernel, finest)
        elif rows.d == 1 and len(rows.parts) > 1:
            early = EarlySummary(kernel, tolerance, 2 * margin)
        rows, cells = survey(rows, early)
        if rows.count > KEPT and finest is None:
            grid = _grid(kernel, None, rows.subsample)
            cells = settled(cells, rows, grid) if early else summarise(rows, grid)
        cells = _checked(cells) if rows.count > KEPT else None
        sample = rows.subsample[:KEPT]
        # The least of n exponential draws, in order.
        gaps = np.random.default_rng(zlib.crc32(sample.tobytes())).exponential(size=len(sample))
        priorities = np.cumsum(gaps / (rows.count - np.arange(len(sample))))
        facts = rows.count, rows.left_out, rows.columns, kernel, finest
        return cls(*facts, cells, sample, priorities.astype(np.float32), order_effect(rows))

    @classmethod
    def total(cls, parts: Sequence[Summarised]) -> Self:
        for part in parts[1:]:
            _check_alike(parts[0], part)
        n, kernel = sum(part.n for part in parts), parts[0].kernel
        asked = [part.finest for part in parts if part.finest is not None]
        finest = np.min(asked, axis=0) if asked else None
        priorities = np.concatenate([part.priorities for part in parts])
        kept = np.argpartition(priorities, min(KEPT, n) - 1)[:KEPT]
        kept = kept[np.argsort(priorities[kept], kind="stable")]
        sample, cells = np.concatenate([part.sample for part in parts])[kept], None
        if n > KEPT:
            known = [part.cells for part in parts if part.cells]
            own = not known or sum(each.size for each in known) > _LARGE
            grid = _grid(kernel, finest, sample, 2.0) if own else known[0].grid
            whole = [part.sample for part in parts if not part.cells]
            more = [grid.summarise(Block(np.concatenate(whole)))] if whole else []
            cells = _checked(grid.merge([*known, *more]))
        effect = sum(part.n * part.order_effect for part in parts) / n
        columns = next((part.columns for part in parts if _named(part)), parts[0].columns)
        facts = n, sum(part.left_out for part in parts), columns, kernel, finest
        return cls(*facts, cells, sample, priorities[kept], effect)

    @property
    def d(self) -> int:
        return self.sample.shape[1]

    def sampled(self) -> Rows:
        """The sample as surveyed rows, with the count of all. It varies if the data does."""
        sample = self.sample
        if self.cells is None:
            sample = _in_no_order(sample)
        elif (sample == sample[0]).all():
            x = np.vstack([self.cells.sparse.x, _cell_means(self.cells)])
            apart = (np.abs(x - sample[0]) > self.cells.grid.widths).any(axis=1)
            sample = np.vstack([x[apart][:16], sample])
        facts = {"columns": self.columns, "left_out": self.left_out}
        return Rows.of(sample, subsample=sample, totals=Totals(self.n, self.n), **facts)

    def for_a_rule(self) -> Array:
        """Rows for a bandwidth's rule, which do not depend on how the summary was added up.

        Cells blur ties, which a rule must see. Among tied rows it finds one of a few values.
        """
        if self.cells is None or bandwidths.tied_share(self.sample) > bandwidths.FEW_TIES:
            return self.sampled().subsample
        rough = _in_no_order(self.cells.even_sample(SUBSAMPLE))
        usual = _grid(self.kernel, None, rough, _MARGINS[self.d - 1] ** -0.7).merge([self.cells])
        return _in_no_order(_checked(usual).even_sample(SUBSAMPLE))

    def serving(self, kernel: Kernel, bandwidth: Array, aim: float, most: float) -> Summary:
        """Cells no finer than a bound of ``aim`` needs. A bound over ``most`` is refused."""
        check_kernel(kernel, self.d)
        grid = Grid.within(aim, kernel, bandwidth)
        found = _checked(grid.merge([self.cells or grid.summarise(Block(self.sample))]))
        if (bound := found.grid.bound(kernel, bandwidth)) > most:
            raise TooCoarse(bandwidth, bound, most)
        return found

    def coarser_than(self, finest: Array) -> bool:
        """Whether the rows would get finer cells if they were summarised for a bandwidth."""
        widths = _grid(self.kernel, finest, self.sample).widths
        return self.cells is not None and bool((self.cells.grid.widths > widths).any())

    def as_rows(self, cells: Summary) -> Rows:
        return replace(cells.standing_for(self.sampled()), left_out=self.left_out, copied=True)


class TooCoarse(ValueError):
    """A summary's cells are too wide for some ``bandwidth``."""

    def __init__(self, bandwidth: Array, bound: float, allowed: float) -> None:
        self.bandwidth, factor = bandwidth, (bound / allowed) ** (1 / ORDER)
        super().__init__(
            f"the summary is too coarse for the bandwidth {bandwidth.min():.3g}: it may be off by "
            f"{bound:.1e} in MMD, and {allowed:.1e} is allowed. Give a bandwidth of "
            f"{1.01 * factor * bandwidth.min():.3g} or more, or summarize the rows again "
            "with a smaller one"
        )


def check_kernel(kernel: Kernel, d: int) -> None:
    if obstacle := SummaryRule.of(None, kernel, d).obstacle:
        raise ValueError(f"{obstacle}: use the rows themselves")


def _grid(kernel: Kernel, finest: Array | None, sample: Array, finer: float = 1.0) -> Grid:
    d = sample.shape[1]
    if finest is None:
        finest = (
            np.array([_least(column) for column in sample.T]) * d**0.5 / _MARGINS[d - 1] / finer
        )
    return Grid.within(_TOLERANCES[d - 1], kernel, finest)


def _least(column: Array) -> float:
    """The bandwidth that a sum may come to need, though these rows be mostly one code."""
    values = np.unique(column)
    if len(values) > 0.9 * len(column):
        return float(own_bandwidths(column[:, None])[0])
    rules = [own_bandwidths(x[:, None])[0] for x in (column, values)]
    return float(min(*rules, *np.abs(values[values != 0]) if len(values) <= ORDER else ()))


def _checked(cells: Summary | None) -> Summary:
    if cells is None:
        raise ValueError(
            f"the rows are so spread out that their summary would exceed {MOST_POINTS:,} points: "
            "give summarize a larger bandwidth, or use the rows themselves"
        )
    return cells


def _in_no_order(x: Array) -> Array:
    return x[np.lexsort(x.T)][shuffled(len(x))]


def _cell_means(cells: Summary) -> Array:
    """Rounded, so that a cell of equal rows gives their value."""
    nodes, shape = cells.nodes(), (len(cells.cells), cells.sums.shape[1], -1)
    weights = nodes.weights.reshape(shape)
    means = (nodes.x.reshape(shape) * weights).sum(axis=1) / weights.sum(axis=1)
    return np.char.mod("%.11g", means).astype(float)


def _named(part: Summarised) -> list[str]:
    return [name.strip().casefold() for name in part.columns or () if not name.isdigit()]


def _check_alike(a: Summarised, b: Summarised) -> None:
    if a.d != b.d:
        raise ValueError(f"summaries of {a.d} and {b.d} columns cannot be added")
    if a.kernel != b.kernel:
        raise ValueError(
            f"summaries for the {a.kernel.name} and the {b.kernel.name} kernel cannot be added"
        )
    if _named(a) and _named(b) and _named(a) != _named(b):
        raise ValueError(f"summaries of the columns {a.columns} and {b.columns} cannot be added")
