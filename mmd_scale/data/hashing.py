"""Numbers that look random, and depend only on their keys."""

from __future__ import annotations

import numpy as np

from mmd_scale.types import Array

_STIR = np.uint64(0x9E3779B97F4A7C15)


def hash_numbers(keys: Array) -> Array:
    """Floats or whole numbers as well-mixed bits: the finaliser of SplitMix64."""
    z = np.ascontiguousarray(keys + 0 if keys.dtype == np.uint64 else keys + 0.0).view(np.uint64)
    z = z + _STIR
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
