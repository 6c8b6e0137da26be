"""P-values from the kernel sums between folds, which are sets of rows that are permuted whole.

A *rung* here is one of the statistics that a test tries, such as the MMD at one bandwidth.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.types import Array

_BATCH = 2048  # replicates computed at once, which bounds the memory
_ROUNDING = 1e-13  # of a mean of the kernel, under which two statistics tie


class Decision(NamedTuple):
    """A test's p-value, and its statistic at ``rung``: the bandwidth with the most evidence.

    ``by_rung`` has each rung's p-value, allowing for their number. ``evidence`` has each one's rank
    among its replicates, with ties broken, so that a higher value is stronger evidence.
    """

    pvalue: float
    rung: int
    statistic: float
    by_rung: Array
    evidence: Array


def _squared_mmds(sums: Array, weights: Array) -> Array:
    """Return the squared MMD by bandwidth and row of fold weights, of shape (rung, replicate)."""
    return np.vecdot(weights @ sums, weights)


def permuted(
    sums: Array, weights: Array, movable: Array, count: int, rng: np.random.Generator
) -> Decision:
    """Return the decision of a test on the kernel sums between folds.

    ``sums`` has the shape (rung, fold, fold). The other arguments are those of ``replicated``.
    """
    return decided(replicated(functools.partial(_squared_mmds, sums), weights, movable, count, rng))


def replicated(
    statistics: Callable[[Array], Array],
    weights: Array,
    movable: Array,
    count: int,
    rng: np.random.Generator,
) -> Array:
    """Return the statistics of the folds' weights, and then of ``count`` permutations of them.

    The ``movable`` folds, which have one size, trade their ``weights``, 1 / n or -1 / m. The others
    stay in place. That is a group of permutations of the rows, so the level is exact.
    """
    replicates = [statistics(weights[None])]
    for done in range(0, count, _BATCH):
        shuffled = np.tile(weights, (min(_BATCH, count - done), 1))
        shuffled[:, movable] = rng.permuted(shuffled[:, movable], axis=1)
        replicates.append(statistics(shuffled))
    return np.hstack(replicates)


def flipped(sums: Array, sizes: Array, count: int, rng: np.random.Generator) -> Decision:
    """Return the decision of a sign-flip test against a last fold that cannot be split.

    ``sums`` has the shape (rung, fold, fold), and ``sizes`` has each fold's number of rows. In each
    of ``count`` replicates, the other folds' gaps from the last take random signs. The last fold's
    own noise cancels under such signs, and is added back by the ratio of the sizes.
    """
    n, m = sizes[:-1].sum(), sizes[-1]
    batches = []
    for done in range(0, count + 1, _BATCH):
        signs = rng.choice([-1.0, 1.0], (min(_BATCH, count + 1 - done), len(sizes) - 1))
        if done == 0:
            signs[0] = 1.0  # the first replicate is the observed statistic
        batches.append(_squared_mmds(sums, np.column_stack([signs, -signs @ sizes[:-1] / m]) / n))
    statistics = np.hstack(batches)
    statistics[:, 1:] *= 1 + n / m
    return decided(statistics)


def decided(statistics: Array) -> Decision:
    """Return the decision from statistics of shape (rung, replicate), the observed ones first.

    Each replicate is scored by its best rank on any rung, as in a min-p test. So the level is
    exact although the rung is chosen from the data.
    """
    rounded = np.round(statistics / _ROUNDING)
    ranks = np.array(
        [np.searchsorted(np.sort(rung_values), rung_values) for rung_values in rounded]
    )
    # The 1 is one unit of rounding, so that a rung whose statistics all tie gives 0 and not NaN.
    z = (rounded - rounded.mean(axis=1, keepdims=True)) / (rounded.std(axis=1, keepdims=True) + 1)
    # The second term lies within a half of 0, so it only breaks ties between equal ranks.
    scores = ranks + np.arctan(z) / np.pi
    best = scores.max(axis=0)
    rung = int(scores[:, 0].argmax())
    by_rung = 1 - np.searchsorted(np.sort(best), scores[:, 0]) / len(best)
    statistic = max(float(statistics[rung, 0]), 0.0)
    return Decision(
        float((best >= best[0]).mean()), rung, statistic, by_rung.round(12), scores[:, 0]
    )


def neighbour_correlation(sums: Array) -> float:
    """Return the correlation of each fold's embedding with the next one's."""
    centred = sums - sums.mean(axis=0) - sums.mean(axis=1, keepdims=True) + sums.mean()
    # The small terms make the result about 0 where the folds differ only by rounding.
    variance = np.trace(centred) + 1e-12 * np.trace(sums) + TINY
    return float(np.trace(centred, 1) / variance)
