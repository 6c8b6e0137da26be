"""The witness: the function on which two laws' means differ the most."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array


@dataclass(frozen=True)
class Witness:
    """The sum of the kernel over ``signed`` points. ``samples`` are rows of each law."""

    signed: Block
    kernel: Kernel
    bandwidth: Array
    samples: tuple[Array, Array]

    def __call__(self, points: Array) -> Array:
        centre = np.median(self.samples[0], axis=0)
        with np.errstate(over="ignore"):
            queries, sources = (
                np.clip((x - centre) / self.bandwidth, -1e140, 1e140)
                for x in (points, self.signed.x)
            )
        return self.kernel.field(queries, sources, self.signed.weight)[:, 0]
