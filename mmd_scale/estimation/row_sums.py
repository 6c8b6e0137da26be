"""One pass over the rows of a regression, which adds up its equations at one theta."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import spread_evenly
from mmd_scale.data.rows import Block, Rows
from mmd_scale.estimation.kernel_or_top import counts_by_side
from mmd_scale.regression.equations import Equations, Sums
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.sandwich import Meat, Pooled
from mmd_scale.regression.scores_metric import LADDER, Attachment, Rung, ScoresRegression
from mmd_scale.types import Array

_TILE = 50_000  # rows: few enough for a cache, and so many that threads seldom wait for the GIL


class Tally(NamedTuple):
    """The sums to which every row of a pass adds.

    ``scores`` has each rung's sums of the scores and, last, of the closeness. ``row_counts`` has
    the numbers of impossible rows and of events. ``sides`` has the ``counts_by_side`` for a
    symmetric family under a kernel, and is otherwise a single 0.
    """

    scores: Array
    row_counts: Array
    sides: Array


class Matrices(NamedTuple):
    """The last rung's sums over the share of the rows that gives the matrices.

    ``weight`` is the sum of those rows' weights, and ``squares`` that of their squares.
    """

    sums: Sums
    meat: Meat
    weight: float
    squares: float


class Totals(NamedTuple):
    """All that a pass gives. ``matrices`` is None if no row was sampled for them.

    ``unsettled`` is empty, or holds one block of the rows that only the outer limits keep. Those
    rows add no scores to the sums, though their weights and ``row_counts`` are counted.
    """

    tally: Tally
    matrices: Matrices | None
    unsettled: list[Block]


@dataclass(frozen=True)
class Pass:
    """A function from a block to its totals, whose matrices come from a ``share`` of its rows.

    Scores are added up on all the ``rungs``, and matrices on the last. ``pooled`` serves to correct
    the meat for leverage, and is None where that is skipped. ``kind`` makes the equations of some
    rows, and ``memory`` is a cache that those equations share. An empty block gives None.

    On the top rung, rows are unsettled if only the ``outer`` limits keep them.
    """

    model: ScoresRegression
    theta: Array
    rungs: Sequence[Rung]
    pooled: Pooled | None
    share: float
    outer: Attachment | None = None
    kind: Callable[..., Equations] = Equations
    memory: dict[Any, Any] = field(default_factory=dict)

    def __call__(self, block: Block) -> Totals | None:
        if not len(block.x):
            return None
        tiles = (block.cut(slice(first, first + _TILE)) for first in range(0, len(block.x), _TILE))
        sampled = spread_evenly(block.start, len(block.x)) < self.share
        by_tile = np.split(sampled, range(_TILE, len(sampled), _TILE))
        return added(list(map(self._of_a_tile, tiles, by_tile)))

    def _of_a_tile(self, tile: Block, sampled: Array) -> Totals:
        """Return the totals of some rows, with matrices from those that are ``sampled``."""
        equations = self.kind(self.model, tile, self.memory).at(self.theta)
        compared = equations.compared(self.theta)
        rung = self.rungs[-1]
        kept = equations.attached(compared) if rung.flat else None
        unsettled = []
        if self.outer and kept is not None:
            unsettled = _joined([tile.cut((equations.kept_by(self.outer, compared) & ~kept)[0])])
            equations = equations.with_same_rows(kept=kept)
        terms = equations.terms(compared, rung, derivatives=self.share >= 1)
        tally = self._tally(equations, compared, terms)
        if self.share < 1:
            places = np.flatnonzero(sampled)
            if not len(places):
                return Totals(tally, None, unsettled)
            sampled_kept = None if kept is None else kept[:, places]
            equations = self.kind(self.model, tile.cut(places), self.memory, sampled_kept)
            equations = equations.at(self.theta)
            terms = equations.terms(equations.compared(self.theta), rung)
        return Totals(tally, self._matrices(equations, terms), unsettled)

    def _tally(self, equations: Equations, compared: Comparison, terms: RowTerms) -> Tally:
        """Return the tally of some rows, given their terms on the last rung."""
        sides = np.zeros(1)
        if self.model.family.symmetric and not self.rungs[-1].flat:
            used = equations.leverage_weights(LADDER[0]) == 1
            sides = counts_by_side(compared.plain_scores.nearest, equations.counts * used)
        scores = [
            *scores_on(self.rungs[:-1], equations, compared),
            equations.total(terms.contributions),
        ]
        return Tally(np.array(scores), equations.row_counts()[0], sides)

    def _matrices(self, equations: Equations, terms: RowTerms) -> Matrices:
        """Return some rows' sums and meat, with the sums of their weights and of the squares."""
        weights = equations.weights
        meat = Meat.of(equations, terms, self.rungs[-1], self.pooled)
        squares = (weights**2 / equations.counts).sum()
        return Matrices(equations.sums(terms), meat, weights.sum(), squares)


def totals_over(rows: Rows, row_pass: Pass) -> Totals:
    """Return the totals of a pass, with matrices that stand for all the rows."""
    totals: Totals = rows.reduce(row_pass, "equations", added, packed=True)
    assert totals.matrices
    sums, meat, weight, squares = totals.matrices
    scale = rows.total_weight / weight
    sums = Sums(*(scale * each for each in sums))
    meat = Meat(*(scale * each for each in meat))
    return totals._replace(matrices=Matrices(sums, meat, scale * weight, scale * squares))


def scores_on(rungs: Sequence[Rung], equations: Equations, compared: Comparison) -> Array:
    """Return the sums of the scores and the closeness on each of some rungs."""
    return np.array(
        [equations.total(equations.terms(compared, rung, False).contributions) for rung in rungs]
    )


def added(totals: Sequence[Totals | None]) -> Totals | None:
    """Return the totals of several blocks, of which some may be empty."""
    parts = [each for each in totals if each]
    if not parts:
        return None
    tallies, matrices, unsettled = zip(*parts, strict=True)
    blocks = [block for each in unsettled for block in each]
    return Totals(field_sums(tallies), field_sums(matrices), _joined(blocks))


def field_sums(records: Sequence[Any]) -> Any:
    """Return the sum of named tuples, field by field and at any depth. None counts as nothing."""
    records = [each for each in records if each is not None]
    if not records:
        return None
    if not isinstance(records[0], tuple):
        return sum(records)
    return type(records[0])(*map(field_sums, zip(*records, strict=True)))


def _joined(blocks: list[Block]) -> list[Block]:
    """Return the blocks that have rows as a list of one block, or an empty list."""
    blocks = [block for block in blocks if len(block.x)]
    return [Block.joined(blocks)] if blocks else []
