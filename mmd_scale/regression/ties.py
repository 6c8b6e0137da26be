"""Tied responses: the commonest value, the step of any rounding, and values that look like codes.

A *code* is a number such as -9999 that stands for a missing value. Every array has a first axis of
groups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import histogram, pick, sorted_quantiles, weighted_quantile
from mmd_scale.types import Array

# A heavily censored or long-tailed law can give a code a small score, but it gives no repeated
# value out there. So codes are told by their repeats, among at most this many extreme values on a
# side.
_MOST_CODES = 3
#: A code lies over this many times as far as any other row from the distinct values' lower
#: quartile.
CODE_DISTANCE_RATIO = 5.0
# Where this share of the times under such a gap are censored, the follow-up ended there. Any time
# beyond the gap is then like a code, whether it repeats or not.
_CENSORED_UNDER_A_GAP = 0.2
# The nearest rows outside a heap are this share of them, which are good even if most are bad.
_NEAREST_SHARE = 0.1


class Ties(NamedTuple):
    """The ``heap`` of rows that share the commonest response, and the ``step`` of rounding, or 0.

    Responses under ``lowest`` or over ``highest`` look like codes. The heap is a mask of shape
    (groups, rows), and the other fields have a number for each group.
    """

    heap: Array
    step: Array
    lowest: Array
    highest: Array

    @classmethod
    def of(
        cls,
        y: Array,
        counts: Array | None = None,
        right_censored: Array | bool = False,
        lone_codes: Array | bool = False,
    ) -> Ties:
        """Return the ties of responses (groups, rows). Each stands for ``counts`` rows, or one.

        Given a mask of the ``right_censored`` rows, times past the end of the follow-up are codes.
        In the groups that may have ``lone_codes``, a code need not be repeated.
        """
        order = np.argsort(y, axis=1)
        ordered = pick(y, order)
        counts = np.ones(y.shape) if counts is None else pick(counts, order)
        gaps = np.diff(ordered, axis=1)
        ranks = np.zeros(y.shape, int)
        ranks[:, 1:] = (gaps > 0).cumsum(axis=1)
        repeats = pick(histogram(ranks, counts, y.shape[1]), ranks)
        tied = repeats.max(axis=1) > 1
        heap = (y == pick(ordered, repeats.argmax(axis=1))[:, None]) & tied[:, None]
        if not (tied.any() or np.any(right_censored) or np.any(lone_codes)):
            unlimited = np.full(len(y), np.inf)
            return cls(heap, np.zeros(len(y)), -unlimited, unlimited)
        step = np.where(tied, usual_step(gaps), 0.0)
        censored_counts = counts * pick(np.broadcast_to(right_censored, y.shape), order)
        ended = censored_counts.cumsum(axis=1) >= _CENSORED_UNDER_A_GAP * counts.cumsum(axis=1)
        repeated = (repeats > 1) | np.reshape(lone_codes, (-1, 1))
        highest = _code_threshold(ordered, ranks, repeated, ended[:, :-1])
        lowest = -_code_threshold(
            -ordered[:, ::-1], ranks[:, -1:] - ranks[:, ::-1], repeated[:, ::-1]
        )
        return cls(heap, step, lowest, highest)

    def nearest_others(self, distances: Array, counts: Array) -> Array:
        """Return the distance from a fit within which the nearest rows outside the heap lie.

        A heap has no spread, so this is the least that a fit through it may take for one.
        """
        return weighted_quantile(distances, counts * ~self.heap, _NEAREST_SHARE)


def usual_step(gaps: Array) -> Array:
    """Return each group's usual step between responses, from the ``gaps`` between the sorted ones.

    It is the largest among the smallest quarter of the nonzero gaps, since large ones may lead to
    codes.
    """
    quartile = sorted_quantiles(np.sort(gaps), 0.25, (gaps == 0).sum(axis=1))
    return np.where(gaps <= quartile[:, None], gaps, 0).max(axis=1)


def _code_threshold(
    ordered: Array, ranks: Array, repeated: Array, ended: Array | bool = False
) -> Array:
    """Return each group's response above which all are codes, or infinity if it has no large code.

    The responses are ``ordered``. Each has the rank of its value among the distinct values, and
    is marked if it counts as ``repeated``. ``ended`` marks the gaps between them at which
    a follow-up may have ended.
    """
    lower_quartile = pick(ordered, (ranks >= ranks[:, -1:] // 4).argmax(axis=1))[:, None]
    inner, outer = ordered[:, :-1], ordered[:, 1:]
    among_the_largest = ranks[:, -1:] - ranks < _MOST_CODES
    all_repeated = np.logical_and.accumulate(repeated[:, ::-1], axis=1)[:, ::-1]
    in_the_upper_half = np.arange(ranks.shape[1]) > ranks.shape[1] / 2
    far = (inner > lower_quartile) & (
        outer - lower_quartile > CODE_DISTANCE_RATIO * (inner - lower_quartile)
    )
    codes = ((among_the_largest & all_repeated)[:, 1:] | ended) & in_the_upper_half[1:] & far
    return np.where(codes, (inner + outer) / 2, np.inf).min(axis=1, initial=np.inf)
