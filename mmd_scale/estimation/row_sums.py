"""One pass over the rows of a regression, which adds up its estimating equations at one theta.

Sums are for one group, and are weighted. A vector of "equation sums" has the value of the equation
for each of theta's p coordinates and, last, the sum of the rows' closeness.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import spread_evenly
from mmd_scale.data.rows import TILE, Block, Rows
from mmd_scale.estimation.kernel_or_top import counts_by_side
from mmd_scale.regression.equations import Equations, Sums
from mmd_scale.regression.row_terms import Comparison, RowTerms
from mmd_scale.regression.sandwich import Meat, Pooled
from mmd_scale.regression.scores_metric import LADDER, Attachment, Rung, ScoresRegression
from mmd_scale.types import Array


class Tally(NamedTuple):
    """The sums to which every row of a pass adds.

    ``equation_sums`` has the shape (rungs, 1, p + 1). ``row_counts`` has the numbers of impossible
    rows and of events. ``sides`` has the ``counts_by_side`` of the normal scores for a symmetric
    family under a kernel, and is otherwise a single 0.
    """

    equation_sums: Array
    row_counts: Array
    sides: Array


class SandwichSums(NamedTuple):
    """The last rung's sums for the sandwich covariance, over the rows that were sampled for it.

    ``sums`` has the Jacobian, which is the bread, and the information. ``weight`` is the sum of the
    sampled rows' weights, and ``squared_weights`` that of their squares.
    """

    sums: Sums
    meat: Meat
    weight: float
    squared_weights: float


class Totals(NamedTuple):
    """All that a pass gives. ``sandwich_sums`` is None if no row was sampled for them.

    ``undecided`` is empty, or holds one block of the rows that lie so near the end of a tail that
    the pilot cannot say whether they are attached (see ``far_rows.Zone``). They are left out of the
    equations, but their weights and ``row_counts`` are counted.
    """

    tally: Tally
    sandwich_sums: SandwichSums | None
    undecided: list[Block]


@dataclass(frozen=True)
class Pass:
    """A function from a block to its ``Totals`` at ``theta``, or to None if the block is empty.

    The equations are added up over every row, on all the ``rungs``. The sandwich's matrices cost
    more, so they are added up on the last rung alone, and over a ``sampled_fraction`` of the rows.
    ``pooled`` serves to correct the meat for leverage, and is None where that is skipped.
    ``make_equations`` builds the ``Equations`` of some rows, and ``memory`` is their shared cache.

    On the top rung, a row is undecided if it lies beyond the limits in the model's ``attachment``
    but within the wider ``outer_limits``.
    """

    model: ScoresRegression
    theta: Array
    rungs: Sequence[Rung]
    pooled: Pooled | None
    sampled_fraction: float
    outer_limits: Attachment | None = None
    make_equations: Callable[..., Equations] = Equations
    memory: dict[Any, Any] = field(default_factory=dict)

    def __call__(self, tile: Block) -> Totals | None:
        if not len(tile.x):
            return None
        equations = self.make_equations(self.model, tile, self.memory).at(self.theta)
        compared = equations.compared(self.theta)
        rung = self.rungs[-1]
        kept = equations.attached(compared) if rung.is_top else None
        undecided = []
        if self.outer_limits and kept is not None:
            within_outer_limits = equations.kept_by(self.outer_limits, compared)
            undecided = _joined([tile.cut((within_outer_limits & ~kept)[0])])
            equations = equations.with_same_rows(kept=kept)
        terms = equations.terms(compared, rung, derivatives=self.sampled_fraction >= 1)
        tally = self._tally(equations, compared, terms)
        if self.sampled_fraction < 1:
            places = np.flatnonzero(spread_evenly(tile.start, len(tile.x)) < self.sampled_fraction)
            if not len(places):
                return Totals(tally, None, undecided)
            sampled_kept = None if kept is None else kept[:, places]
            equations = self.make_equations(self.model, tile.cut(places), self.memory, sampled_kept)
            equations = equations.at(self.theta)
            terms = equations.terms(equations.compared(self.theta), rung)
        return Totals(tally, self._sandwich_sums(equations, terms), undecided)

    def _tally(self, equations: Equations, compared: Comparison, terms: RowTerms) -> Tally:
        """Return the tally of some rows, given their terms on the last rung."""
        sides = np.zeros(1)
        if self.model.family.symmetric and not self.rungs[-1].is_top:
            in_bulk = equations.leverage_weights(LADDER[0]) == 1
            sides = counts_by_side(compared.plain_scores.nearest, equations.counts * in_bulk)
        equation_sums = [
            *equation_sums_on(self.rungs[:-1], equations, compared),
            equations.total(terms.contributions),
        ]
        return Tally(np.array(equation_sums), equations.row_counts()[0], sides)

    def _sandwich_sums(self, equations: Equations, terms: RowTerms) -> SandwichSums:
        """Return some rows' sums and meat, with the sums of their weights and of the squares."""
        weights = equations.weights
        meat = Meat.of(equations, terms, self.rungs[-1], self.pooled)
        squared_weights = (weights**2 / equations.counts).sum()
        return SandwichSums(equations.sums(terms), meat, weights.sum(), squared_weights)


def totals_over(rows: Rows, row_pass: Pass) -> Totals:
    """Return the totals of a pass, with the sandwich sums scaled up to all the rows' weight."""
    totals: Totals = rows.reduce(row_pass, "equations", merged_totals, packed=True, tile=TILE)
    assert totals.sandwich_sums
    sums, meat, weight, squared_weights = totals.sandwich_sums
    scale = rows.total_weight / weight
    sums = Sums(*(scale * each for each in sums))
    meat = Meat(*(scale * each for each in meat))
    return totals._replace(
        sandwich_sums=SandwichSums(sums, meat, scale * weight, scale * squared_weights)
    )


def equation_sums_on(rungs: Sequence[Rung], equations: Equations, compared: Comparison) -> Array:
    """Return the equation sums on each of some rungs, of shape (rungs, groups, p + 1)."""
    return np.array(
        [
            equations.total(equations.terms(compared, rung, derivatives=False).contributions)
            for rung in rungs
        ]
    )


def merged_totals(totals: Sequence[Totals | None]) -> Totals | None:
    """Return the sum of several blocks' totals, or None if every block was empty."""
    parts = [each for each in totals if each]
    if not parts:
        return None
    tallies, sandwich_sums, undecided = zip(*parts, strict=True)
    blocks = [block for each in undecided for block in each]
    return Totals(_field_sums(tallies), _field_sums(sandwich_sums), _joined(blocks))


def _field_sums(records: Sequence[Any]) -> Any:
    """Return the sum of named tuples, field by field and at any depth. None counts as nothing."""
    records = [each for each in records if each is not None]
    if not records:
        return None
    if not isinstance(records[0], tuple):
        return sum(records)
    return type(records[0])(*map(_field_sums, zip(*records, strict=True)))


def _joined(blocks: list[Block]) -> list[Block]:
    """Return the blocks that have rows as a list of one block, or an empty list."""
    blocks = [block for block in blocks if len(block.x)]
    return [Block.joined(blocks)] if blocks else []
