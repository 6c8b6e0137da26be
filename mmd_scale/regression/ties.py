"""Equal responses: the commonest, the step of any rounding, and heaps that look like codes.

Every array has a first axis of groups.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import histogram, pick, sorted_quantiles, weighted_quantile
from mmd_scale.types import Array

# Codes are up to so many values, each of them repeated, that lie so many times further from the
# lower quartile of the values than all the others. A heavily censored or long-tailed law can reach
# them with a small score, but gives no heap there.
_MOST_CODES, _FURTHER = 3, 5.0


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
    def of(cls, y: Array, counts: Array) -> Ties:
        """Return the ties of responses (groups, rows), each of which stands for ``counts`` rows."""
        order = np.argsort(y, axis=1)
        ordered, counts = pick(y, order), pick(counts, order)
        gaps = np.diff(ordered, axis=1)
        ranks = np.zeros(y.shape, int)
        ranks[:, 1:] = (gaps > 0).cumsum(axis=1)
        repeats = pick(histogram(ranks, counts, y.shape[1]), ranks)
        tied = repeats.max(axis=1) > 1
        heap = (y == pick(ordered, repeats.argmax(axis=1))[:, None]) & tied[:, None]
        if not tied.any():
            unlimited = np.full(len(y), np.inf)
            return cls(heap, np.zeros(len(y)), -unlimited, unlimited)
        # The gaps to codes are no steps, so this is a gap from the lowest quarter.
        quartile = sorted_quantiles(np.sort(gaps), 0.25, (gaps == 0).sum(axis=1))
        step = np.where(gaps <= quartile[:, None], gaps, 0).max(axis=1) * tied
        highest = _before_codes(ordered, ranks, repeats)
        lowest = -_before_codes(-ordered[:, ::-1], ranks[:, -1:] - ranks[:, ::-1], repeats[:, ::-1])
        return cls(heap, step, lowest, highest)

    def nearest_others(self, distances: Array, counts: Array) -> Array:
        """Return the distance from a fit within which a tenth of the rows outside the heap lie.

        A heap has no spread, so this is the least that a fit through it may take for one.
        """
        return weighted_quantile(distances, counts * ~self.heap, 0.1)


def _before_codes(ordered: Array, ranks: Array, repeats: Array) -> Array:
    """Return a response that parts any large codes from the other rows, or infinity.

    The responses are ``ordered``. Each has the rank of its value, and ``repeats``: the number
    of rows with that value.
    """
    lower_quartile = pick(ordered, (ranks >= ranks[:, -1:] // 4).argmax(axis=1))[:, None]
    inner, outer = ordered[:, :-1], ordered[:, 1:]
    few_values = ranks[:, -1:] - ranks < _MOST_CODES
    repeated = np.minimum.accumulate(repeats[:, ::-1], axis=1)[:, ::-1] > 1
    minority = np.arange(ranks.shape[1]) > ranks.shape[1] / 2
    far = (inner > lower_quartile) & (outer - lower_quartile > _FURTHER * (inner - lower_quartile))
    codes = (few_values & repeated & minority)[:, 1:] & far
    return np.where(codes, (inner + outer) / 2, np.inf).min(axis=1, initial=np.inf)
