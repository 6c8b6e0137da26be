"""Numbers whose digits suggest that they stand for a missing value."""

from __future__ import annotations

import numpy as np

from mmd_scale.types import Array

_MOST_DIGITS = 15  # which a float holds exactly
_NINES = [
    float("9" * integer_digits + "." + "9" * decimals)
    for integer_digits in range(2, _MOST_DIGITS + 1)
    for decimals in range(_MOST_DIGITS + 1 - integer_digits)
]


def are_nines(values: Array) -> Array:
    """Return a mask of the values whose digits are all nines, such as -99, 999.9 and 99999."""
    return np.isin(np.abs(values), _NINES)
