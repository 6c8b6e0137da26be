"""J, the covariance of the rows' scores, which sets every interval's width.

A row's score is the gradient of its loss. A Variance adds up what it needs of them block by
block, in the pass that also gives the Hessian.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.types import Array


@dataclass(frozen=True)
class Variance:
    """For independent rows."""

    def sums(self, scores: Array, block: Block) -> Array:
        """What is kept of some rows' scores. It adds across blocks."""
        return (scores.T * block.weights) @ scores

    def covariance(self, sums: Array, mean: Array, rows: Rows) -> Array:
        return sums / rows.total_weight - np.outer(mean, mean)
