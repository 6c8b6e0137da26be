"""J, the covariance of the rows' scores, for rows that are weighted, clustered or in time order.

A row's score is the gradient of its loss. The estimate needs no change for such rows. Only J
does, and one pass at the estimate adds up the scores by group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import cuts
from mmd_scale.data.hashing import hash_numbers
from mmd_scale.data.rows import CLUSTER, CLUSTERS, SECOND_CLUSTER, WEIGHT, Block, Rows
from mmd_scale.few_rows import t_widening
from mmd_scale.types import Array

# Past so many clusters, or numbers, they are dealt into folds. That adds 1% of noise to an error.
MOST_CLUSTERS, _MOST_NUMBERS, _FOLDS = 2**17, 2**23, 4096
_MOST_STRETCHES = 256


class Groups(NamedTuple):
    """Each group's key, and its sums: of the weights, of their squares, and of weighted scores."""

    keys: Array
    sums: Array
    folded: bool = False

    @classmethod
    def of(cls, keys: Array, values: Array, folded: bool = False) -> Groups:
        import pandas as pd

        codes, distinct = pd.factorize(keys)
        if not folded and len(distinct) > min(MOST_CLUSTERS, _MOST_NUMBERS // values.shape[1]):
            return cls(keys, values).as_folds()
        sums = [np.bincount(codes, column, len(distinct)) for column in values.T]
        return cls(distinct, np.column_stack(sums), folded)

    def as_folds(self) -> Groups:
        if self.folded:
            return self
        return Groups.of(
            (hash_numbers(self.keys) % np.uint64(_FOLDS)).astype(float), self.sums, True
        )

    @classmethod
    def merge(cls, groups: Sequence[Groups]) -> Groups:
        folded = any(each.folded for each in groups)
        groups = [each.as_folds() for each in groups] if folded else groups
        keys, sums = (np.concatenate(each) for each in list(zip(*groups, strict=True))[:2])
        return cls.of(keys, sums, folded)


class ScoreCovariance(NamedTuple):
    """J, and the degrees of ``freedom`` of a t interval.

    ``independent`` is J were the rows only weighted, and ``rows`` how many unweighted ones they
    are worth. ``groups`` have centred scores, scaled to a mean weight of 1, in the order of keys.
    """

    covariance: Array
    independent: Array
    rows: float
    freedom: float
    groups: list[Groups]

    @property
    def widening(self) -> float:
        """How much longer a 95% interval is than a normal one."""
        return float(t_widening(self.freedom))


def freedom_of(slopes: Array, variances: Array, doubts: Array) -> Array:
    """Return Satterthwaite's degrees of freedom for some linear functions of theta.

    Each of the ``doubts`` is an estimated share in theta's covariance, over its freedom's root.
    """
    shares = np.einsum("ia,fab,ib->fi", slopes, doubts, slopes, optimize=True)
    with np.errstate(all="ignore"):
        freedom = 1 / ((shares / variances) ** 2).sum(axis=0)
    return np.where(freedom < 1e6, np.maximum(freedom, 1.0), np.inf)


@dataclass(frozen=True)
class Variance:
    """``stretches`` is how many runs of neighbouring rows are taken as independent, if any."""

    weighted: bool = False
    clustered: bool = False
    stretches: int = 0
    size: int = 0
    two_way: bool = False

    @classmethod
    def of(cls, rows: Rows, serial: bool) -> Variance:
        # The cube root balances the bias from a stretch's ends against the noise of few stretches.
        stretches = min(round(1.5 * rows.count ** (1 / 3)), _MOST_STRETCHES) if serial else 0
        row_metadata = rows.cleaner.row_metadata
        return cls(
            WEIGHT in row_metadata,
            CLUSTER in row_metadata,
            stretches,
            rows.count,
            SECOND_CLUSTER in row_metadata,
        )

    @property
    def plain(self) -> bool:
        return not (self.weighted or self.grouped)

    @property
    def grouped(self) -> bool:
        return self.clustered or bool(self.stretches)

    def keys(self, block: Block) -> list[Array]:
        """Each row's clusters, its stretch, and with two of those, their pair."""
        keys = [block.extra[name] for name in CLUSTERS if name in block.extra]
        if self.stretches:
            keys.append((block.places * self.stretches // self.size).astype(float))
        if len(keys) == 2:
            pairs = hash_numbers(hash_numbers(keys[0]) + np.uint64(3) * hash_numbers(keys[1]))
            keys.append((pairs >> np.uint64(11)).astype(float))
        return keys

    def measured(
        self, scores: Callable[[Array], Array], rows: Rows, inverse: Array
    ) -> ScoreCovariance:
        """One pass. ``inverse`` is that of the Hessian."""
        n, size = rows.count, len(inverse)
        look = functools.partial(self._sums, scores, rows.total_weight / n, size)
        moments, groups = rows.reduce(look, "scores", _add, packed=True)
        mean, (second, fourth) = moments[-2, 1:] / n, moments[-2:, 0]
        centring = np.vstack([-mean, np.eye(size)])
        independent = centring.T @ moments[:-2] @ centring / n
        # A few heavy rows make J noisy, as few clusters do.
        steady = second**2 / fourth
        freedom = max(steady, 2.0) if steady < n / 2 else np.inf
        covariance, kept = 0 * independent if groups else independent, list[Groups]()
        for sign, (keys, sums, folded) in zip((1, 1, -1), groups, strict=False):
            order = np.argsort(keys)
            keys, sums = keys[order], sums[order]
            sums[:, 2:] -= np.outer(sums[:, 0], mean)
            if len(keys) < 2:
                raise ValueError("clusters has a single label, and errors need several clusters")
            products = sums[:, 2:].T @ sums[:, 2:] / n
            factor, degrees = _unbiased(sums, ratios(products, independent, inverse).max())
            covariance = covariance + sign * factor * products
            freedom = degrees if not kept else min(freedom, degrees)
            kept.append(Groups(keys, sums, folded))
        values, axes = np.linalg.eigh(covariance)  # a difference can have negative directions
        covariance = (axes * np.abs(values)) @ axes.T
        return ScoreCovariance(covariance, independent, n * n / second, freedom, kept)

    def _sums(
        self, scores: Callable[[Array], Array], unit: float, size: int, block: Block
    ) -> tuple[Array, list[Groups]]:
        parts = []
        for cut in [*cuts(len(block.x), 4 + size)] or [slice(0, 0)]:
            some = block.cut(cut)._replace(start=block.start + cut.start)
            w, counts = some.weights / unit, some.counts
            g = np.ones((2 + size, len(w)))
            g[2:] = scores(some.x).T if len(w) else 0
            weighted, squares = g[1:] * w, w * w / counts
            moments = np.zeros((3 + size, 1 + size))
            moments[:-2] = (weighted / counts) @ weighted.T
            moments[-2] = squares.sum(), *weighted[1:].sum(axis=1)
            moments[-1, 0] = squares @ (squares / counts)
            g[0], g[1], g[2:] = w, squares, weighted[1:]
            parts.append((moments, [Groups.of(keys, g.T) for keys in self.keys(some)]))
        return _add(parts)


def _add(group: Sequence[tuple[Array, list[Groups]]]) -> tuple[Array, list[Groups]]:
    moments, groups = zip(*group, strict=True)
    return np.sum(moments, axis=0), [Groups.merge(each) for each in zip(*groups, strict=True)]


def ratios(covariance: Array, independent: Array, inverse: Array) -> Array:
    """Each coordinate's variance over that from independent rows: its design effect."""
    dependent, plain = (np.vecdot(inverse @ each, inverse) for each in (covariance, independent))
    return np.where(plain > 0, dependent / np.maximum(plain, 1e-300), 1.0)


def _unbiased(sums: Array, effect: float) -> tuple[float, float]:
    """What makes up for centring the groups' sums, and Satterthwaite's degrees of freedom.

    Both take the rows of a group as equally correlated. For G equal groups they are G / (G - 1)
    and G - 1.
    """
    sizes, squares = sums[:, 0], sums[:, 1]
    pairs = np.maximum(sizes**2 - squares, 0)
    correlation = np.clip((effect - 1) * squares.sum() / max(pairs.sum(), 1e-300), 0, 1)
    variances, shares = squares + correlation * pairs, sizes / sizes.sum()
    expected = variances * (1 - 2 * shares) + shares**2 * variances.sum()
    return variances.sum() / expected.sum(), max(
        variances.sum() ** 2 / (variances @ variances) - 1, 1.0
    )
