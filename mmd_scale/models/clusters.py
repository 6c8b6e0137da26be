"""The clusters of a sample, each of which gives a search starts of its own."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.arrays import pick
from mmd_scale.kernels import GAUSSIAN
from mmd_scale.types import Array

_MOST_CLUSTERS = 5  # beyond which none can hold more than a sixth of the rows
_RADIUS = 2.5  # of a cluster, in bandwidths, where the Gaussian kernel has fallen to 0.002
# A peak's height is the kernel's sum over the rows. So that stray rows make no cluster, it must
# exceed these shares of the highest peak and of the number of rows. Both are rules of thumb.
_SHARE_OF_THE_HIGHEST = 0.04
_SHARE_OF_THE_ROWS = 0.02
_NEARLY_ALL = 0.9  # a cluster with this share of the rows would repeat the starts from all of them
_PROBES = 128  # rows that are tried as peaks. Nine times in ten, some lie in a cluster of 2%.


def clusters(samples: Array) -> Iterator[Array]:
    """Yield a mask, (groups, rows), of the rows around each peak of a kernel density estimate.

    The samples are in standard units, (groups, rows, columns). The highest peak comes first.
    """
    probes = samples[:, :_PROBES]
    density = GAUSSIAN.field(probes, samples)[..., 0]
    least_peak = np.maximum(
        _SHARE_OF_THE_HIGHEST * density.max(axis=1), _SHARE_OF_THE_ROWS * samples.shape[1]
    )
    cluster_counts = np.zeros(len(samples))
    while True:
        has_a_peak = (density.max(axis=1) > least_peak) & (cluster_counts < _MOST_CLUSTERS)
        if not has_a_peak.any():
            return
        peaks = pick(probes, density.argmax(axis=1))[:, None]
        near = ((samples - peaks) ** 2).sum(axis=2) < _RADIUS**2
        density[near[:, :_PROBES]] = 0
        has_a_cluster = has_a_peak & (near.mean(axis=1) < _NEARLY_ALL)
        cluster_counts += has_a_cluster
        if has_a_cluster.any():
            yield near & has_a_cluster[:, None]
