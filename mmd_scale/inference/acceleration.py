"""Anderson's acceleration, for steps that zigzag or creep towards a fixed point."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmd_scale.types import Array

#: The steps that are mixed. Older ones mislead more than they help, in the benchmark real_data.
MEMORY = 3
_RIDGE = 1e-4  # of each change's square, which keeps nearly parallel changes from cancelling
_FURTHEST = 30.0  # times the last step, as far as steps that shrink by 3% each would lead


def mixing_weights(steps: Sequence[Array]) -> Array:
    """Return weights that add up to 1, under which the mean of some steps is shortest.

    Where the steps are about linear in their starts, that mean of their ends is near the fixed
    point. The latest step comes last.
    """
    latest = steps[-1]
    changes = np.reshape([step - latest for step in steps[:-1]], (-1, len(latest)))
    products = changes @ changes.T
    products += np.diag(_RIDGE * np.diag(products) + 1e-300)
    weights = -np.linalg.solve(products, changes @ latest)
    weights /= max(np.abs(weights).sum() / _FURTHEST, 1.0)
    return np.append(weights, 1 - weights.sum())
