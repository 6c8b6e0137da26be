"""J, the covariance of the rows' scores, for rows that are weighted, clustered or in time order.

A row's score is the gradient of its loss. The estimate needs no change for such rows. Only J
does, which is the meat of the sandwich. One pass at the estimate adds up the scores by cluster, or
by stretch of a series, as in batch means. In this file a group is either of those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, cuts, sums_by_code
from mmd_scale.data.hashing import hash_numbers
from mmd_scale.data.rows import CLUSTER, CLUSTERS, SECOND_CLUSTER, WEIGHT, Block, Rows
from mmd_scale.few_rows import t_widening
from mmd_scale.types import Array

# To bound the memory, clusters are pooled at random into folds if they pass either of two limits.
MOST_CLUSTERS = 2**17
_MOST_NUMBERS = 2**23  # in all the clusters' sums, which then take 64 MB
_FOLDS = 4096  # this many folds add about 1% of noise to a standard error
_MOST_STRETCHES = 256  # runs of neighbouring rows, into which a series is cut
# A series of n rows has this times n^(1/3) stretches. The cube root balances the bias from a
# stretch's ends against the noise of few stretches, and the factor is a rule of thumb.
_STRETCH_FACTOR = 1.5
_MOST_FREEDOM = 1e6  # beyond which a t law is normal to six digits


class ClusterSums(NamedTuple):
    """Each group's key, and its sums: of the weights, of their squares, and of weighted scores.

    ``sums`` has the shape (groups, 2 + p). If the groups are ``folded``, each is a pool of
    clusters, and its key is the number of that pool.
    """

    keys: Array
    sums: Array
    folded: bool = False

    @classmethod
    def of(cls, keys: Array, values: Array, folded: bool = False) -> ClusterSums:
        """Return the sums of ``values`` by key, or by fold if the keys are too many."""
        import pandas as pd

        codes, distinct = pd.factorize(keys)
        if not folded and len(distinct) > min(MOST_CLUSTERS, _MOST_NUMBERS // values.shape[1]):
            return cls(keys, values).as_folds()
        return cls(distinct, sums_by_code(codes, len(distinct), values.T), folded)

    def as_folds(self) -> ClusterSums:
        """Return these groups pooled into folds by a hash of their keys."""
        if self.folded:
            return self
        return ClusterSums.of(
            (hash_numbers(self.keys) % np.uint64(_FOLDS)).astype(float), self.sums, True
        )

    @classmethod
    def merge(cls, groups: Sequence[ClusterSums]) -> ClusterSums:
        """Return the sums by key over several parts of the rows, as folds if any part has them."""
        folded = any(each.folded for each in groups)
        groups = [each.as_folds() for each in groups] if folded else groups
        keys = np.concatenate([each.keys for each in groups])
        return cls.of(keys, np.concatenate([each.sums for each in groups]), folded)

    def centred(self, mean_score: Array) -> ClusterSums:
        """Return the groups sorted by key, with the mean taken from each row's score."""
        order = np.argsort(self.keys)
        sums = self.sums[order]
        sums[:, 2:] -= np.outer(sums[:, 0], mean_score)
        return ClusterSums(self.keys[order], sums, self.folded)


class ScoreCovariance(NamedTuple):
    """J, and the degrees of ``freedom`` of a t interval.

    ``covariance`` is J. ``independent`` is what J would be if the rows were weighted but did not
    depend on each other, and ``rows`` is how many unweighted rows they are worth. ``groups`` has an
    entry for each grouping of ``Variance.keys``, sorted by key. Its scores are centred, and its
    weights are scaled so that the mean row has 1.
    """

    covariance: Array
    independent: Array
    rows: float
    freedom: float
    groups: list[ClusterSums]

    @property
    def widening(self) -> float:
        """How much longer a 95% interval is than a normal one."""
        return float(t_widening(self.freedom))


def freedom_of(slopes: Array, variances: Array, components: Array) -> Array:
    """Return Satterthwaite's degrees of freedom for some linear functions of theta.

    ``slopes`` (functions, p) are their gradients, and ``variances`` their sampling variances. Each
    of the ``components`` is an estimated part of theta's covariance, divided by the square root of
    its degrees of freedom. A result is at least 1, and is infinite from a million on.
    """
    shares = np.einsum("ia,fab,ib->fi", slopes, components, slopes, optimize=True)
    with np.errstate(all="ignore"):
        freedom = 1 / ((shares / variances) ** 2).sum(axis=0)
    return np.where(freedom < _MOST_FREEDOM, np.maximum(freedom, 1.0), np.inf)


@dataclass(frozen=True)
class Variance:
    """How the rows are weighted and depend on each other, which decides how J is measured.

    ``stretches`` is how many runs of neighbouring rows are taken as independent, if any. ``size``
    is the number of rows, and ``two_way`` says whether there are two factors of clusters.
    """

    weighted: bool = False
    clustered: bool = False
    stretches: int = 0
    size: int = 0
    two_way: bool = False

    @classmethod
    def of(cls, rows: Rows, serial: bool) -> Variance:
        """Return what the rows' weights and clusters, and any ``serial`` order, call for."""
        stretches = 0
        if serial:
            stretches = min(round(_STRETCH_FACTOR * rows.count ** (1 / 3)), _MOST_STRETCHES)
        row_metadata = rows.cleaner.row_metadata
        return cls(
            weighted=WEIGHT in row_metadata,
            clustered=CLUSTER in row_metadata,
            stretches=stretches,
            size=rows.count,
            two_way=SECOND_CLUSTER in row_metadata,
        )

    @property
    def plain(self) -> bool:
        """Whether the rows are independent and unweighted, so that J needs no pass of its own."""
        return not (self.weighted or self.grouped)

    @property
    def grouped(self) -> bool:
        """Whether the scores are added up by cluster or by stretch."""
        return self.clustered or bool(self.stretches)

    def keys(self, block: Block) -> list[Array]:
        """Return each row's key in each grouping: by each factor of clusters, and by stretch.

        Two groupings are followed by a third, their intersection, whose key is a hash of the pair.
        """
        keys = [block.extra[name] for name in CLUSTERS if name in block.extra]
        if self.stretches:
            keys.append((block.places * self.stretches // self.size).astype(float))
        if len(keys) == 2:
            pairs = hash_numbers(hash_numbers(keys[0]) + np.uint64(3) * hash_numbers(keys[1]))
            keys.append((pairs >> np.uint64(11)).astype(float))  # the 53 bits that a float holds
        return keys

    def measured(
        self, scores: Callable[[Block], Array], rows: Rows, inverse: Array
    ) -> ScoreCovariance:
        """Return J and its degrees of freedom, from one pass over the rows.

        ``scores`` takes a block to an array of shape (rows, p). ``inverse`` is the inverse of the
        Hessian, or the identity where the scores' own means are what is estimated.
        """
        n, size = rows.count, len(inverse)
        block_sums = functools.partial(self._sums, scores, rows.total_weight / n, size)
        moments, groupings = rows.reduce(block_sums, "scores", _add, packed=True)
        products, mean_score = moments[:-2], moments[-2, 1:] / n
        squared_weights, fourth_powers = moments[-2:, 0]
        centring = np.vstack([-mean_score, np.eye(size)])
        independent = centring.T @ products @ centring / n
        centred = [groups.centred(mean_score) for groups in groupings]
        if centred:
            covariance, freedom = _cluster_robust(centred, independent, inverse, n)
        else:  # a few heavy rows make J noisy, as few clusters do
            covariance = independent
            effective_rows = squared_weights**2 / fourth_powers
            freedom = max(effective_rows, 2.0) if effective_rows < n / 2 else np.inf
        eigenvalues, axes = np.linalg.eigh(covariance)  # a difference can have negative directions
        covariance = (axes * np.abs(eigenvalues)) @ axes.T
        return ScoreCovariance(covariance, independent, n * n / squared_weights, freedom, centred)

    def _sums(
        self, scores: Callable[[Block], Array], mean_weight: float, size: int, block: Block
    ) -> tuple[Array, list[ClusterSums]]:
        """Return a block's weighted moments of the scores, and its sums in each grouping.

        The moments have the shape (3 + size, 1 + size). All but the last two rows hold the products
        of (1, score) under squared weights. The next holds the sum of the squared weights and then
        the weighted scores, and the last the sum of the weights' fourth powers.
        """
        parts = []
        for cut in [*cuts(len(block.x), 4 + size)] or [slice(0, 0)]:
            piece = block.cut(cut)._replace(start=block.start + cut.start)
            w, counts = piece.weights / mean_weight, piece.counts
            # Two lines of ones, and then the scores. Later it is reused for the sums of
            # ``ClusterSums``.
            columns = np.ones((2 + size, len(w)))
            columns[2:] = scores(piece).T if len(w) else 0
            weighted, squares = columns[1:] * w, w * w / counts
            moments = np.zeros((3 + size, 1 + size))
            moments[:-2] = (weighted / counts) @ weighted.T
            moments[-2] = squares.sum(), *weighted[1:].sum(axis=1)
            moments[-1, 0] = squares @ (squares / counts)
            columns[0], columns[1], columns[2:] = w, squares, weighted[1:]
            parts.append((moments, [ClusterSums.of(keys, columns.T) for keys in self.keys(piece)]))
        return _add(parts)


def _cluster_robust(
    groupings: Sequence[ClusterSums], independent: Array, inverse: Array, n: int
) -> tuple[Array, float]:
    """Return J from the centred scores of n rows by group, and its least degrees of freedom.

    Two groupings both count the rows that share a pair of keys, so their intersection is
    subtracted. That is the two-way estimator of Cameron, Gelbach and Miller.
    """
    covariance = 0 * independent
    freedoms = []
    for sign, groups in zip((1, 1, -1), groupings, strict=False):
        if len(groups.keys) < 2:
            raise ValueError("clusters has a single label, and errors need several clusters")
        group_scores = groups.sums[:, 2:]
        products = group_scores.T @ group_scores / n
        design_effect = variance_ratios(products, independent, inverse).max()
        factor, freedom = _few_groups_correction(groups.sums, design_effect)
        covariance = covariance + sign * factor * products
        freedoms.append(freedom)
    return covariance, min(freedoms)


def by_values(scores: Callable[[Array], Array]) -> Callable[[Block], Array]:
    """Return a function of a block, from ``scores`` that need only its rows' values."""
    return functools.partial(_of_the_values, scores)


def _of_the_values(scores: Callable[[Array], Array], block: Block) -> Array:
    return scores(block.x)


def _add(group: Sequence[tuple[Array, list[ClusterSums]]]) -> tuple[Array, list[ClusterSums]]:
    """Return the total of several results of ``Variance._sums``."""
    moments, groups = zip(*group, strict=True)
    return np.sum(moments, axis=0), [ClusterSums.merge(each) for each in zip(*groups, strict=True)]


def variance_ratios(covariance: Array, independent: Array, inverse: Array) -> Array:
    """Return each coordinate's design effect: its variance over that from independent rows."""
    dependent, plain = (np.vecdot(inverse @ each, inverse) for each in (covariance, independent))
    return np.where(plain > 0, dependent / np.maximum(plain, TINY), 1.0)


def _few_groups_correction(sums: Array, effect: float) -> tuple[float, float]:
    """Return the factor that undoes the bias of centring, and Satterthwaite's degrees of freedom.

    ``sums`` are those of ``ClusterSums``. Both results take the rows of a group as equally
    correlated, by as much as gives the design ``effect``. For G equal groups they are G / (G - 1)
    and G - 1.
    """
    sizes, squares = sums[:, 0], sums[:, 1]
    pairs = np.maximum(sizes**2 - squares, 0)
    correlation = np.clip((effect - 1) * squares.sum() / max(pairs.sum(), TINY), 0, 1)
    variances = squares + correlation * pairs
    shares = sizes / sizes.sum()
    expected = variances * (1 - 2 * shares) + shares**2 * variances.sum()
    factor = variances.sum() / expected.sum()
    freedom = max(variances.sum() ** 2 / (variances @ variances) - 1, 1.0)
    return factor, freedom
