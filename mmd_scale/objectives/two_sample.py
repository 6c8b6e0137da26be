"""MMD squared between two sets of rows, and its gradient, as a bounded graph of panel pairs.

A panel is a run of neighbouring rows, and each task sums the kernel over one pair of panels.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data.rows import Block, Cleaner, Rows
from mmd_scale.kernels import Kernel
from mmd_scale.kernels.kernel import pair_cost
from mmd_scale.runtime import execution
from mmd_scale.types import Array

# Panels are cut from the rows without regard to their chunks. So the graph has at most 2,080
# pairs however many chunks there are, and the result is the same, to the bit, for any chunking.
_MOST_PANELS = 32  # of each sample
_LEAST_ROWS = 4096  # up to this many rows are one panel, since tasks would cost more than they save
_FEW_PANELS = 8  # which keep a laptop's cores busy
# There are more panels only if each has this many rows. A pair then takes a third of a second,
# which dwarfs a task's cost.
_LARGE_PANEL = 2**14
# A panel is summed against itself in strips of this many rows. Only the pairs within a strip are
# then computed in both orders.
_STRIP = 256
_FURTHEST = 1e300  # scaled rows are clipped to this size, so that their differences are finite
XX, YY, XY = range(3)  # the places of the three sums in a result
_SUMMARY_ADVICE = "With up to 3 columns and a smooth kernel, summary=True takes one pass."


class Panel(NamedTuple):
    """Rows divided by the metric's unit, and their weights if they have any."""

    x: Array
    weights: Array | None

    def cut(self, rows: slice) -> Panel:
        return Panel(self.x[rows], None if self.weights is None else self.weights[rows])


@dataclass(frozen=True)
class _Metric:
    """A kernel and its bandwidth, which is split into a power of two and a remainder.

    Scaling the rows by a power of two is exact. The loop applies the remainder to each difference.
    """

    kernel: Kernel
    bandwidth: Array

    @property
    def unit(self) -> Array:
        """The largest power of two that is at most the bandwidth, for each column."""
        return 2.0 ** np.floor(np.log2(self.bandwidth))

    def field(self, queries: Array, sources: Panel, gradient: bool = False) -> Array:
        """Return the kernel's weighted sum over the sources at each query, and any gradient."""
        remainder = self.unit / self.bandwidth
        scaling = {"rates": remainder[0] ** 2, "stretch": remainder / remainder[0]}
        return self.kernel.field(queries, sources.x, sources.weights, gradient=gradient, **scaling)


def kernel_sums(x: Rows, y: Rows, kernel: Kernel, bandwidth: Array) -> Array:
    """Return the sums of k over all ordered pairs x-x, y-y and x-y, of shape (3,)."""
    metric = _Metric(kernel, bandwidth)
    announce_pairs(x.size**2 / 2 + y.size**2 / 2 + x.size * y.size, x.d, _SUMMARY_ADVICE)
    xs, ys = _split_into_panels(x, metric), _split_into_panels(y, metric)
    jobs = [*_pairs_within(XX, xs), *_pairs_within(YY, ys), *((XY, a, b) for a in xs for b in ys)]
    return _sum_pairs(metric, jobs, x, y)


def sums_and_gradient(
    x: Rows, y: Rows, points: Rows, kernel: Kernel, bandwidth: Array
) -> tuple[Array, Array]:
    """Return ``kernel_sums``, and gradients at y's ``points``, of shape (2, points, d).

    ``points`` are y's own unweighted rows, while x and y may be summaries. The gradients, in each
    point, are those of the kernel's sum over y and of its sum over x.
    """
    metric = _Metric(kernel, bandwidth)
    announce_pairs(x.size**2 / 2 + 2 * points.size * (x.size + y.size), x.d, _SUMMARY_ADVICE)
    xs, ys, queries = (_split_into_panels(rows, metric) for rows in (x, y, points))
    sums = _sum_pairs(metric, _pairs_within(XX, xs), x, x)
    jobs = [
        (term, index, panel, other)
        for index, panel in enumerate(queries)
        for term, others in ((YY, ys), (XY, xs))
        for other in others
    ]
    fields = _map_reduce(
        "kernel-gradients", functools.partial(_pair_field, metric), jobs, _add_fields, y, x
    )
    both = np.array(
        [np.concatenate([fields[term, i] for i in range(len(queries))]) for term in (YY, XY)]
    )
    # The last axis is that of ``Kernel.field``: the sum, its slope in the rate, and its gradient.
    sums[[YY, XY]] = both[:, :, 0].sum(axis=1)
    return sums, both[:, :, 2:] / metric.unit


def announce_pairs(pairs: float, d: int, advice: str) -> None:
    """Warn beforehand if summing over the ``pairs`` of rows of d columns will take long."""
    execution.announce(pairs * pair_cost(d) / 1e9, f"Summing over {pairs:.1e} pairs", advice)


def _pairs_within(term: int, panels: list[Any]) -> list[tuple[Any, ...]]:
    """Return a job for each unordered pair of one sample's panels. None means the panel itself."""
    return [(term, a, b if b is not a else None) for i, a in enumerate(panels) for b in panels[i:]]


def _sum_pairs(metric: _Metric, jobs: list[tuple[Any, ...]], *sides: Rows) -> Array:
    """Return the three sums, added over jobs that are each a term and two panels."""
    return _map_reduce("kernel-sums", functools.partial(_pair_sum, metric), jobs, sum, *sides)


def _map_reduce(label: str, function: Any, jobs: list[Any], combine: Any, *sides: Rows) -> Any:
    """Return the jobs' combined result, computed in this thread if every sample is small."""
    if all(_is_local(rows) for rows in sides):
        with execution.serial():
            return execution.map_reduce(label, function, jobs, combine)
    return execution.map_reduce(label, function, jobs, combine)


def _is_local(rows: Rows) -> bool:
    """Return whether the rows are in memory, and few enough to be one panel."""
    return not rows.lazy and rows.size <= _LEAST_ROWS


def _split_into_panels(rows: Rows, metric: _Metric) -> list[Any]:
    """Return the rows as nearly equal panels, lazy unless they are few and in memory."""
    assert rows.lengths is not None
    few = min(math.ceil(rows.size / _LEAST_ROWS), _FEW_PANELS)
    count = min(_MOST_PANELS, max(few, rows.size // _LARGE_PANEL))
    edges = np.arange(count + 1) * rows.size // count
    starts = np.array(rows.starts)
    ends = starts + rows.lengths
    local = _is_local(rows)
    parts = rows.parts if rows.lazy or local else [execution.shared(part) for part in rows.parts]
    panels = []
    for low, high in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        used = np.flatnonzero((starts < high) & (ends > low))
        cut = functools.partial(_cut_panel, rows.cleaner, metric, starts[used], low, high)
        chosen = [parts[i] for i in used.tolist()]
        panels.append(cut(*chosen) if local else execution.task("panel", cut, *chosen))
    return panels


def _cut_panel(
    cleaner: Cleaner,
    metric: _Metric,
    starts: Array,
    low: int,
    high: int,
    *parts: Any,
) -> Panel:
    """Return the panel of the rows from ``low`` to ``high``, out of the parts that hold them."""
    pieces = [
        cleaner(part, start).cut(slice(max(low - start, 0), high - start))
        for part, start in zip(parts, starts, strict=True)
    ]
    block = Block.joined(pieces)
    with np.errstate(over="ignore"):
        return Panel(np.clip(block.x / metric.unit, -_FURTHEST, _FURTHEST), block.weight)


def _pair_sum(metric: _Metric, term: int, a: Panel, b: Panel | None) -> Array:
    """Return three sums, all 0 but that of ``term``, over two panels or over ``a`` with itself.

    Within one sample, each pair of different rows counts twice, once in each order.
    """
    out = np.zeros(3)
    if b is not None:
        out[term] = _weighted_sum(metric, a, b) * (1 if term == XY else 2)
        return out
    for i in range(0, len(a.x), _STRIP):
        strip, rest = a.cut(slice(i, i + _STRIP)), a.cut(slice(i + _STRIP, None))
        out[term] += _weighted_sum(metric, strip, strip) + 2 * _weighted_sum(metric, strip, rest)
    return out


def _weighted_sum(metric: _Metric, a: Panel, b: Panel) -> float:
    """Return the kernel's weighted sum over every pair of a row of ``a`` and a row of ``b``."""
    sums = metric.field(a.x, b)[:, 0]
    return float(sums.sum() if a.weights is None else (sums * a.weights).sum())


def _pair_field(metric: _Metric, term: int, index: int, a: Panel, b: Panel) -> dict[Any, Array]:
    """Return the kernel's sum over ``b`` and its gradient at ``a``, keyed by (term, index)."""
    return {(term, index): metric.field(a.x, b, gradient=True)}


def _add_fields(group: list[dict[Any, Array]]) -> dict[Any, Array]:
    """Return the sum of some dicts of arrays, key by key."""
    merged: dict[Any, Array] = {}
    for fields in group:
        for key, value in fields.items():
            merged[key] = merged[key] + value if key in merged else value
    return merged
