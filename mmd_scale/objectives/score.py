"""The stochastic score gradient: an unbiased estimate from fresh draws and a minibatch."""

from __future__ import annotations

import numpy as np

from mmd_scale.models.simulated import Scored
from mmd_scale.types import Array

_BATCH = 256


def score_gradient(model: Scored, rows: Array, theta: Array, rng: np.random.Generator) -> Array:
    """2 E[(k(Y, Y') - mean k(x, Y)) score(Y)], with a leave-one-out baseline."""
    kernel = model.frame.kernel
    y, score = model.fresh(theta, _BATCH, rng)
    x = rows[rng.integers(len(rows), size=_BATCH)]
    witness = (kernel.field(y, y)[:, 0] - 1) / (_BATCH - 1) - kernel.field(y, x)[:, 0] / _BATCH
    return 2 * (witness - witness.mean()) @ score / (_BATCH - 1)
