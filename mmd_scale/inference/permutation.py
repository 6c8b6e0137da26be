"""P-values from the kernel sums between folds."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmd_scale.types import Array

_BATCH = 2048
_ROUNDING = 1e-13  # of a mean of the kernel, under which two statistics tie


class Decision(NamedTuple):
    """The ``rung`` is the bandwidth with the strongest evidence."""

    pvalue: float
    rung: int
    statistic: float


def _squares(sums: Array, weights: Array) -> Array:
    return np.vecdot(weights @ sums, weights)


def permuted(
    sums: Array, weights: Array, movable: Array, count: int, rng: np.random.Generator
) -> Decision:
    """Folds of one size trade their ``weights``, 1 / n or -1 / m. The others stay in place.

    That is a group of permutations of the rows, so the level is exact.
    """
    found = [_squares(sums, weights[None])]
    for done in range(0, count, _BATCH):
        each = np.tile(weights, (min(_BATCH, count - done), 1))
        each[:, movable] = rng.permuted(each[:, movable], axis=1)
        found.append(_squares(sums, each))
    return decided(np.hstack(found))


def flipped(sums: Array, sizes: Array, count: int, rng: np.random.Generator) -> Decision:
    """Against a last fold that cannot be split: the others' gaps from it take random signs.

    Its own noise cancels under such signs, and is added back by the ratio of the sizes.
    """
    n, m, found = sizes[:-1].sum(), sizes[-1], []
    for done in range(0, count + 1, _BATCH):
        signs = rng.choice([-1.0, 1.0], (min(_BATCH, count + 1 - done), len(sizes) - 1))
        signs[0] = signs[0] if done else 1.0
        found.append(_squares(sums, np.column_stack([signs, -signs @ sizes[:-1] / m]) / n))
    statistics = np.hstack(found)
    statistics[:, 1:] *= 1 + n / m
    return decided(statistics)


def decided(statistics: Array) -> Decision:
    """From (rung, replicate), with the observed ones first.

    Each replicate scores its best rank on any rung, so the choice of a rung costs no level.
    """
    tied = np.round(statistics / _ROUNDING)
    ranks = np.array([np.searchsorted(np.sort(each), each) for each in tied])
    z = (tied - tied.mean(axis=1, keepdims=True)) / (tied.std(axis=1, keepdims=True) + 1)
    scores = ranks + np.arctan(z) / np.pi
    best, rung = scores.max(axis=0), int(scores[:, 0].argmax())
    return Decision(float((best >= best[0]).mean()), rung, max(float(statistics[rung, 0]), 0.0))


def neighbours_alike(sums: Array) -> float:
    """The correlation of each fold's embedding with the next one's."""
    centred = sums - sums.mean(axis=0) - sums.mean(axis=1, keepdims=True) + sums.mean()
    return float(np.trace(centred, 1) / (np.trace(centred) + 1e-12 * np.trace(sums) + 1e-300))
