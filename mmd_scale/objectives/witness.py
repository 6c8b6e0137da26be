"""The witness: the function on which two laws' means differ the most."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mmd_scale.data.rows import Block, Cleaner
from mmd_scale.kernels import Kernel
from mmd_scale.types import Array


@dataclass(frozen=True)
class Witness:
    """A witness ``function`` of points in the user's units, with ``samples`` of both laws.

    It takes points of shape (points, columns) to the kernel's mean under the first law less that
    under the second. For a regression, the points are normal scores.
    """

    function: Callable[[Array], Array]
    kernel: Kernel
    bandwidth: Array
    samples: tuple[Array, Array]

    @classmethod
    def of(
        cls, signed: Block, kernel: Kernel, bandwidth: Array, samples: tuple[Array, Array]
    ) -> Witness:
        """Return the witness that sums the kernel over points with signed weights."""
        cleaner = Cleaner(centre=np.median(samples[0], axis=0), scale=bandwidth)
        return cls(
            functools.partial(_evaluate_witness, kernel, cleaner, signed),
            kernel,
            bandwidth,
            samples,
        )

    def __call__(self, points: Array) -> Array:
        return self.function(points)


def _evaluate_witness(kernel: Kernel, cleaner: Cleaner, signed: Block, points: Array) -> Array:
    queries, sources = cleaner.standardise(points), cleaner.standardise(signed.x)
    return kernel.field(queries, sources, signed.weight)[:, 0]
