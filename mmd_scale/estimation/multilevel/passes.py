"""One pass over the rows of a model with effects, which adds up their terms by level."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mmd_scale.arrays import sums_by_code
from mmd_scale.data.rows import Block, Rows
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.estimation.multilevel.view import View
from mmd_scale.regression.effects import Membership
from mmd_scale.regression.equations import Equations
from mmd_scale.types import Array

_TILE = 50_000  # rows that are worked on at once, which bounds the memory
_MOST_REPEATED = 32 * _TILE  # coordinates that may repeat, which take 40 MB
_SPARSEST = 8  # keys to a row, at which empty sums cost about as much as sorting the levels


class LevelSums(NamedTuple):
    """Sums by level. Row i of ``sums`` belongs to the level whose index is ``keys[i]``."""

    keys: Array
    sums: Array

    @classmethod
    def merged(cls, parts: Sequence[LevelSums]) -> LevelSums:
        """Return the parts joined, with the sums of equal keys added."""
        keys, codes = _coded(np.concatenate([part.keys for part in parts]))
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


class Tallies(NamedTuple):
    """Sums of the scores and the closeness, of the information, and of the rows' weights.

    ``levels`` has each factor's sums. For each effect they are its score; its information with
    the level's effects and with theta; and the level's rows and their closeness. ``pairs`` has the
    information between the effects of each two factors. If a factor has shapes, ``profiles`` holds
    its levels' log likelihoods at the nodes, and then their scores in each further predictor.
    """

    scores: Array
    information: Array
    weight: float
    levels: list[LevelSums]
    pairs: list[Any]
    profiles: list[LevelSums]

    @property
    def explained_rows(self) -> float:
        """The sum of the rows' closeness, which on the top rung counts those that are kept."""
        return float(self.scores[-1])


def tallies_at(point: Point, rows: Rows) -> Tallies:
    """Return the tallies of all the rows, from one pass."""
    of_block = functools.partial(_block_tallies, point)
    return rows.reduce(of_block, "effects", _added, packed=True)  # type: ignore[no-any-return]


def _block_tallies(point: Point, block: Block) -> Tallies | None:
    """Return the tallies of a block's rows, or None if it has none."""
    size = _TILE // 4 if point.shapes else _TILE  # since each row then has many nodes
    tiles = (block.cut(slice(k, k + size)) for k in range(0, len(block.x), size))
    return _added([_tile_tallies(View(point, tile)) for tile in tiles])


def _tile_tallies(view: View) -> Tallies:
    """Return the tallies of one view's rows."""
    point = view.point
    if point.rung:
        by_node = view.terms_by_node(point.rung)
        terms = view.averaged(by_node, point.rung)
    else:
        terms = view.least_squares_terms()
    contributions, information = terms.contributions, terms.information
    assert information is not None
    # What a row spends on its effects says nothing of the other parameters. Observed
    # information shows that loss as their tie to the effects.
    if point.factors and not point.observed_information:
        unspent = 1 - view.leverages(terms)
        information[1:, 1:] *= unspent
    sampling_weights = view.block.weights / point.unit
    weights = sampling_weights * view.trust
    equations = view.plain
    information *= weights
    levels = []
    for members, factor in view.by_factor:
        # For one factor, the rows in another's outlying levels are left out.
        closeness = contributions[-1, 0] * weights / factor.trust.take(members.levels)
        counts = sampling_weights, closeness
        levels.append(
            _factor_sums(equations, members, contributions[0, 0] * weights, information[0], counts)
        )
    pairs = [
        _cross_information(first, second, information[0, 0, 0])
        for first, second in itertools.combinations(view.by_factor, 2)
    ]
    profiles = []
    if point.shapes:
        shaped_levels = view.members[point.shapes.factor].levels
        row_profiles = view.profiles(by_node, contributions[-1, 0]) * sampling_weights[:, None]
        profiles = [LevelSums.merged([LevelSums(shaped_levels, row_profiles)])]
    totals = (
        equations.total(contributions * (view.trust / point.unit))[0],
        equations.matrix(information)[0],
    )
    return Tallies(*totals, float(weights.sum()), levels, pairs, profiles)


def _factor_sums(
    equations: Equations,
    members: Membership,
    scores: Array,
    information: Array,
    counts: Sequence[Array],
) -> LevelSums:
    """Return a factor's sums, from the rows' weighted scores in the first predictor.

    ``information`` is that predictor's with each moving one. The ``counts`` are added up last.
    """
    keys, codes = _coded(members.levels)
    covariates = members.covariates.T
    sums = []
    for covariate in covariates:
        weighted = covariate * information
        among_effects = covariate * scores, *(weighted[0] * covariates)
        sums.append(sums_by_code(codes, len(keys), among_effects))
        sums.append(equations.by_level(codes, len(keys), weighted))
    sums.append(sums_by_code(codes, len(keys), counts))
    return LevelSums(keys, np.vstack([each.T for each in sums]).T)


def _coded(levels: Array) -> tuple[Array, Array]:
    """Return keys that include all the levels, and each level's place among them.

    They are the whole range of the levels, unless that is far longer than the levels' list.
    """
    if len(levels) and np.ptp(levels) < _SPARSEST * len(levels):
        lowest = levels.min()
        return np.arange(lowest, levels.max() + 1), levels - lowest
    return np.unique(levels, return_inverse=True)


def _cross_information(first: tuple[Membership, Factor], second: Any, information: Array) -> Any:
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
    places = (each.ravel() for each in np.broadcast_arrays(rows[:, :, None], columns[:, None]))
    shape = left_factor.values.size, right_factor.values.size
    return sparse.coo_array((values.ravel(), tuple(places)), shape)


def _added(parts: Sequence[Tallies | None]) -> Tallies | None:
    """Return the sum of some tallies, or None if all are None."""
    tallies = [each for each in parts if each]
    if len(tallies) < 2:
        return tallies[0] if tallies else None
    scores, information, weight, levels, pairs, profiles = zip(*tallies, strict=True)
    return Tallies(
        np.sum(scores, axis=0),
        np.sum(information, axis=0),
        sum(weight),
        LevelSums.merged_by_factor(levels),
        [_sum_of(each) for each in zip(*pairs, strict=True)],
        LevelSums.merged_by_factor(profiles),
    )


def _sum_of(matrices: Sequence[Any]) -> Any:
    """Return the sum of sparse matrices, as coordinates that may repeat.

    Equal coordinates are added where that is worth a sort, so memory follows the pairs.
    """
    values, rows, columns = (
        np.concatenate(each) for each in zip(*((m.data, *m.coords) for m in matrices), strict=True)
    )
    total = sparse.coo_array((values, (rows, columns)), matrices[0].shape)
    return total.tocsr().tocoo() if len(values) > _MOST_REPEATED else total
