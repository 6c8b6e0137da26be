"""Numbers that look random, and depend only on their keys."""

from __future__ import annotations

import numpy as np

from mmd_scale.types import Array

#: 2**64 over the golden ratio: SplitMix64's increment, and the multiplier of Fibonacci hashing.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hash_numbers(keys: Array) -> Array:
    """Return 64 well-mixed bits for each key, by SplitMix64's finaliser.

    Floats must be float64. Keys of uint64 are hashed by their bits, and other integers as floats.
    """
    if keys.dtype != np.uint64:
        keys = keys + 0.0  # which makes floats of them, and 0.0 of -0.0
    z = np.ascontiguousarray(keys).view(np.uint64) + GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
