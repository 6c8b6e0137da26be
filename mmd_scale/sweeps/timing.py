"""The time that a sweep's cells will take, from a few trial cells."""

from __future__ import annotations

import functools
import time

import numpy as np

from mmd_scale.sweeps.cells import compute
from mmd_scale.sweeps.plan import Plan

_TRIAL_NUMBERS = 10**6  # the numbers in the largest trial cell, which keep it to seconds
_LEAST_TRIAL_ROWS = 100  # the rows that it has at least, however many columns there are
# A trial of fewer than _QUICK_ROWS rows is run _REPEATS times, since a single short time is noisy.
_QUICK_ROWS, _REPEATS = 10**5, 3


def seconds_per_cell(plan: Plan) -> float:
    """Return a cell's seconds, averaged over the grid's n.

    Beyond the largest trial, the time follows the line through that trial and one a tenth as large.
    """
    epsilon = max(plan.config.epsilon)
    largest = max(_TRIAL_NUMBERS // plan.model.d, _LEAST_TRIAL_ROWS)
    # A first cell is not timed, since it pays for the imports and the compiling.
    compute(plan, epsilon, min(*plan.config.n, largest), [0])

    @functools.cache
    def timed(n: int) -> float:
        began = time.perf_counter()
        seeds = range(_REPEATS if n < _QUICK_ROWS else 1)
        compute(plan, epsilon, n, seeds)
        return (time.perf_counter() - began) / len(seeds)

    def expected(n: int) -> float:
        if n <= largest:
            return timed(n)
        smaller = largest // 10
        seconds_per_row = max(timed(largest) - timed(smaller), 0) / (largest - smaller)
        return timed(largest) + seconds_per_row * (n - largest)

    return float(np.mean([expected(n) for n in plan.config.n]))
