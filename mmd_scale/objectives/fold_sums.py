"""For each pair of folds, the sum of the kernel over their rows, at each of some bandwidths."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from mmd_scale.data.folds import Folds
from mmd_scale.kernels import Kernel
from mmd_scale.objectives.two_sample import announce_pairs
from mmd_scale.runtime import execution
from mmd_scale.types import SAFE_TO_SQUARE, Array

# The points are cut into spans, and each span is summed against itself and all later points. A span
# is a panel, whose rows all lie in one fold, or a tile, whose points may have weight in any fold.
_PANEL = 4096  # the most rows in a panel, so that a large fold is still shared out among tasks
_TILE = 256  # the most points in a tile. The distances between two tiles then take 512 kB.
_LEAST_PANEL = 8  # points in an average fold, up to which a panel for each fold would not pay
_FEW = 2048  # points, whose sums take less time than tasks would
_LEAST_TASKS = 8  # which keep a laptop's cores busy
_NEGLIGIBLE = 1e-17  # a value of the kernel that is lost in rounding beside its peak of 1
_CENTRE_POINTS = 64  # whose median is near enough to the bulk to keep its differences exact


def fold_sums(folds: Folds, kernel: Kernel, bandwidth: Array, factors: Array) -> Array:
    """Return the kernel's sum between each two folds, of shape (factor, fold, fold).

    Each factor multiplies the bandwidth.
    """
    count, d = folds.points.shape
    with np.errstate(over="ignore"):
        centre = np.median(folds.points[:: count // _CENTRE_POINTS + 1], axis=0)
        z = (folds.points - centre) / bandwidth
    folds = folds._replace(points=np.clip(z, -SAFE_TO_SQUARE, SAFE_TO_SQUARE))
    advice = "One bandwidth, or fewer rows or columns, would be quicker."
    announce_pairs(count**2 / 2 * len(factors), d, advice)
    if folds.are_rows and count > _LEAST_PANEL * folds.weights.shape[1]:
        add_span = _add_panel
        edges = np.flatnonzero(np.diff(folds.weights.indices)) + 1
        edges = np.unique(np.r_[edges, np.arange(0, count, _PANEL), count])
    else:
        add_span = _add_tile
        edges = np.r_[np.arange(0, count, _TILE), count]
    spans = np.column_stack([edges[:-1], edges[1:]])
    call = functools.partial(_sum_spans, add_span, kernel, factors**-2.0)
    if count <= _FEW:
        halves = call(folds, spans)
    else:  # the first spans meet the most points, so each task takes early and late ones
        task_count = min(len(spans), max(_LEAST_TASKS, count // _PANEL))
        shared = execution.shared(folds)
        jobs = [(shared, spans[k::task_count]) for k in range(task_count)]
        halves = execution.map_reduce("fold-sums", call, jobs, sum)
    return halves + halves.mT


def _sum_spans(
    add_span: Callable[..., None], kernel: Kernel, rates: Array, folds: Folds, spans: Array
) -> Array:
    """Return the total of ``add_span`` over some spans of points, of shape (rate, fold, fold).

    Each rate multiplies the squared distances.
    """
    size = folds.weights.shape[1]
    out = np.zeros((len(rates), size, size))
    for low, high in spans.tolist():
        add_span(kernel, rates, folds, low, high, out)
    return out


def _add_panel(kernel: Kernel, rates: Array, folds: Folds, low: int, high: int, out: Array) -> None:
    """Add to ``out`` the sums of some rows of one fold with all later rows.

    Their sums with themselves are added at half weight.
    """
    x, labels = folds.points, folds.weights.indices[low:]
    for rate_sums, rate in zip(out, rates, strict=True):
        sums = kernel.field(x[low:], x[low:high], rates=rate)[:, 0]
        sums[: high - low] /= 2
        rate_sums[labels[0]] += np.bincount(labels, sums, len(rate_sums))


def _add_tile(kernel: Kernel, rates: Array, folds: Folds, low: int, high: int, out: Array) -> None:
    """Add to ``out`` what ``_add_panel`` would, for points that any fold may weigh.

    Tiles beyond the kernel's reach are skipped.
    """
    from scipy.spatial.distance import cdist

    x, weights = folds.points[low:high], folds.weights[low:high].toarray()
    fields = np.zeros((len(rates), *weights.shape))
    for start in range(low, len(folds.points), _TILE):
        y = folds.points[start : start + _TILE]
        gap = np.maximum(  # between the two tiles' bounding boxes, in each column
            np.maximum(y.min(axis=0) - x.max(axis=0), x.min(axis=0) - y.max(axis=0)), 0
        )
        near = kernel(gap @ gap * rates) > _NEGLIGIBLE
        if near.any():
            squares = cdist(x, y, "sqeuclidean")
            others = folds.weights[start : start + _TILE].toarray()
            if start == low:  # the tile meets itself
                others = others / 2
            for k in np.flatnonzero(near):
                fields[k] += kernel(np.minimum(squares * rates[k], kernel.far)) @ others
        elif not folds.are_rows and kernel(gap[:1] ** 2 * rates).max() <= _NEGLIGIBLE:
            break  # they are sorted by the first column
    out += weights.T @ fields
