"""One pass over the rows of a model with effects, which adds up their terms by level."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import sums_by_code
from mmd_scale.data.rows import TILE, Block, Rows
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.estimation.multilevel.view import View
from mmd_scale.regression.effects import Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.types import Array, SparseArray

# A sparse matrix may list this many entries, which take 40 MB, before repeated ones are added up.
_MOST_REPEATED = 32 * TILE
# Sums are kept for the whole range of some rows' levels, up to this many levels for each row. The
# empty sums then cost about as much as sorting the levels would.
_MOST_KEYS_PER_ROW = 8


class LevelSums(NamedTuple):
    """Sums by level. Row i of ``sums`` belongs to the level whose index is ``keys[i]``."""

    keys: Array
    sums: Array

    @classmethod
    def merged(cls, parts: Sequence[LevelSums]) -> LevelSums:
        """Return the parts joined, with the sums of equal keys added."""
        keys, codes = _keys_and_codes(np.concatenate([part.keys for part in parts]))
        sums = np.zeros((parts[0].sums.shape[1], len(keys)))
        ends = np.cumsum([len(part.keys) for part in parts])
        for part, places in zip(parts, np.split(codes, ends[:-1]), strict=True):
            if len(places) and (np.diff(places) == 1).all():  # as most tiles' are
                sums[:, places[0] : places[-1] + 1] += part.sums.T
            else:
                sums += sums_by_code(places, len(keys), part.sums.T).T
        return cls(keys, sums.T)

    @classmethod
    def merged_by_factor(cls, parts: Sequence[Sequence[LevelSums]]) -> list[LevelSums]:
        """Return each factor's sums over all the parts, of which each has a list by factor."""
        return [cls.merged(each) for each in zip(*parts, strict=True)]

    def for_every_level(self, levels: int) -> Array:
        """Return the sums with a row for each of the ``levels``, and 0 where a level has none."""
        every_level = np.zeros((levels, self.sums.shape[1]))
        every_level[self.keys] = self.sums
        return every_level


class Tallies(NamedTuple):
    """The weighted sums of one pass. A score here is a term of an estimating equation.

    ``scores`` has theta's p scores and, last, the closeness. ``information`` is theta's, of shape
    (p, p), and ``weight`` is the rows' total.

    ``levels`` has each factor's sums. A level's row holds, for each of its effects in turn, that
    effect's score, its information with the level's effects, and its information with theta. It
    ends with the weight and the closeness of the level's rows. ``pairs`` has the sparse information
    between the effects of each two factors.

    ``node_sums`` is empty unless the point has ``Shapes``. It then holds, for that factor's levels,
    the log likelihood at each node, and then the score there in each further predictor.
    """

    scores: Array
    information: Array
    weight: float
    levels: list[LevelSums]
    pairs: list[Any]
    node_sums: list[LevelSums]

    @property
    def explained_rows(self) -> float:
        """The sum of the rows' closeness, which on the top rung counts those that are kept."""
        return float(self.scores[-1])


def tallies_at(point: Point, rows: Rows) -> Tallies:
    """Return the tallies of all the rows, from one pass."""
    of_tile = functools.partial(_tile_tallies, point)
    size = TILE // 4 if point.shapes else TILE  # since each row then has many nodes
    tallies: Tallies = rows.reduce(of_tile, "effects", _merged_tallies, packed=True, tile=size)
    return tallies


def _tile_tallies(point: Point, tile: Block) -> Tallies | None:
    """Return the tallies of a tile's rows, or None if it has none."""
    if not len(tile.x):
        return None
    view = View(point, tile)
    if point.rung:
        by_node = view.terms_by_node(point.rung)
        terms = view.averaged(by_node, point.rung)
    else:
        terms = view.least_squares_terms()
    contributions, information = terms.contributions, terms.information
    assert information is not None
    # The share of a row that goes to fitting its effects, its leverage, says nothing of the further
    # predictors. Observed information has that loss already, in their cross terms with the effects.
    if point.factors and not point.observed_information:
        unspent = 1 - view.leverages(terms)
        information[1:, 1:] *= unspent
    sampling_weights = view.block.weights / point.weight_unit
    weights = sampling_weights * view.trust
    equations = view.plain_equations
    information *= weights
    levels = []
    for members, factor in view.by_factor:
        # For one factor, the rows in another's outlying levels are left out.
        closeness = contributions[-1, 0] * weights / factor.trust.take(members.levels)
        scores = contributions[0, 0] * weights
        counts = sampling_weights, closeness
        levels.append(_level_sums(equations, members, scores, information[0], counts))
    pairs = [
        _cross_information(first, second, information[0, 0, 0])
        for first, second in itertools.combinations(view.by_factor, 2)
    ]
    node_sums = []
    if point.shapes:
        shaped_levels = view.members[point.shapes.factor].levels
        by_row_and_node = (
            view.values_at_nodes(by_node, contributions[-1, 0]) * sampling_weights[:, None]
        )
        node_sums = [LevelSums.merged([LevelSums(shaped_levels, by_row_and_node)])]
    theta_scores = equations.total(contributions * (view.trust / point.weight_unit))[0]
    theta_information = equations.matrix(information)[0]
    return Tallies(theta_scores, theta_information, float(weights.sum()), levels, pairs, node_sums)


def _level_sums(
    equations: Equations,
    members: Membership,
    scores: Array,
    information: Array,
    counts: Sequence[Array],
) -> LevelSums:
    """Return a factor's entry in ``Tallies.levels``, from the rows' weighted terms.

    ``scores`` are in the first predictor, and ``information`` is that predictor's with each free
    one. ``counts`` has the rows' weights and their closeness.
    """
    keys, codes = _keys_and_codes(members.levels)
    covariates = members.covariates.T
    sums = []
    for covariate in covariates:
        weighted = covariate * information
        among_effects = covariate * scores, *(weighted[0] * covariates)
        sums.append(sums_by_code(codes, len(keys), among_effects))
        sums.append(equations.by_level(codes, len(keys), weighted))
    sums.append(sums_by_code(codes, len(keys), counts))
    return LevelSums(keys, np.vstack([each.T for each in sums]).T)


def _keys_and_codes(levels: Array) -> tuple[Array, Array]:
    """Return keys that include all the levels, and each level's place among them.

    They are the whole range of the levels, unless that is far longer than the levels' list.
    """
    if len(levels) and np.ptp(levels) < _MOST_KEYS_PER_ROW * len(levels):
        lowest = levels.min()
        return np.arange(lowest, levels.max() + 1), levels - lowest
    return np.unique(levels, return_inverse=True)


def _cross_information(
    first: tuple[Membership, Factor], second: Any, information: Array
) -> SparseArray:
    """Return the information between two factors' effects, as a sparse matrix in COO form.

    Its coordinates may repeat. ``first`` and ``second`` each have the rows' membership in a factor,
    and that factor. ``information`` is each row's, in the first predictor.
    """
    left, left_factor = first
    right, right_factor = second
    values = left.covariates[:, :, None] * (right.covariates * information[:, None])[:, None]
    rows, columns = (
        members.levels[:, None] * members.covariates.shape[1]
        + np.arange(members.covariates.shape[1])
        for members in (left, right)
    )
    grids = np.broadcast_arrays(rows[:, :, None], columns[:, None])
    places = (each.astype(np.int32).ravel() for each in grids)  # which sort faster than int64
    shape = left_factor.values.size, right_factor.values.size
    return sparse.coo_array((values.ravel(), tuple(places)), shape)


def _merged_tallies(parts: Sequence[Tallies | None]) -> Tallies | None:
    """Return the sum of some tallies, or None if all are None."""
    tallies = [each for each in parts if each]
    if len(tallies) < 2:
        return tallies[0] if tallies else None
    scores, information, weight, levels, pairs, node_sums = zip(*tallies, strict=True)
    return Tallies(
        np.sum(scores, axis=0),
        np.sum(information, axis=0),
        sum(weight),
        LevelSums.merged_by_factor(levels),
        [_sparse_sum(each) for each in zip(*pairs, strict=True)],
        LevelSums.merged_by_factor(node_sums),
    )


def _sparse_sum(matrices: Sequence[Any]) -> Any:
    """Return the sum of sparse matrices, as coordinates that may repeat.

    Adding up equal coordinates takes a sort, so it is done only where they would use much memory.
    """
    values, rows, columns = (
        np.concatenate(each) for each in zip(*((m.data, *m.coords) for m in matrices), strict=True)
    )
    total = sparse.coo_array((values, (rows, columns)), matrices[0].shape)
    return total.tocsr().tocoo() if len(values) > _MOST_REPEATED else total
