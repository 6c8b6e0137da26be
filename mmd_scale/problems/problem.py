"""A model and rows in standard units, and the loss between them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.data.summarised import TooCoarse
from mmd_scale.data.summary import Grid, Summary, summarise
from mmd_scale.data.summary_rule import Outcome, SummaryRule
from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.models.base import LossModel, Model
from mmd_scale.models.gaussian import NormalMixture
from mmd_scale.models.parameters import Space
from mmd_scale.notes import Note
from mmd_scale.objectives.choice import criterion_for
from mmd_scale.objectives.contamination import Uncontaminated
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.variance import Variance
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

#: Beyond this many rows a pass is slow enough that a fit takes a pilot, to need fewer passes.
MANY_ROWS = 2**18


def tolerance(alpha: float) -> float:
    """Return the error in MMD that a summary may have, for a posterior with this alpha.

    An error of this size in MMD moves the posterior by 1% of its standard deviation.
    """
    return 0.01 / math.sqrt(2 * alpha)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model, its rows and the options that the estimation needs.

    ``data`` has the rows in the user's units. ``rows`` has them, or their ``summary``, in standard
    units once ``standardised_on`` has been called, and is the same as ``data`` until then. The
    ``rule`` says when to summarise, and ``why_exact`` gives any reason why every row is used
    instead.

    ``alpha`` is the user's weight of the loss in the log posterior, if one was given. ``notes``
    come from setting the problem up. ``variance`` says whether the errors allow for weights,
    clusters or serial order, and ``check_order`` whether the diagnostics look for dependence on the
    rows' order. ``named`` are the options with a value for each row, each with its column if it
    named one. With ``all_minima`` the search also follows starts that are far behind, which a prior
    may favour.

    The model and the rows may be stacked groups. The engine's arrays always have a first axis of
    groups, whose length is 1 otherwise.
    """

    model: Model
    data: Rows
    rows: Rows
    contamination: Uncontaminated
    rule: SummaryRule
    summary: Summary | None = None
    why_exact: str | None = None
    alpha: float | None = None
    notes: tuple[Note, ...] = ()
    variance: Variance = field(default_factory=Variance)
    check_order: bool = False
    named: Mapping[str, str | None] = field(default_factory=dict)
    all_minima: bool = False
    #: Whether the posterior is to be that of the loss, even for a law that has a likelihood.
    wants_the_loss: bool = False

    @property
    def loss_model(self) -> LossModel:
        """The model, for a caller that serves only the engine of losses."""
        assert isinstance(self.model, LossModel)
        return self.model

    @property
    def scores_model(self) -> ScoresRegression:
        """The model, for a caller that serves only the engine of equations on normal scores."""
        assert isinstance(self.model, ScoresRegression)
        return self.model

    @property
    def stacked(self) -> bool:
        """Whether the rows are those of several groups, along a first axis."""
        return self.rows.stacked

    @property
    def sample(self) -> Array:
        """The standardised subsample, of shape (groups, rows, columns)."""
        return self.rows.samples

    def take(self, which: Any) -> Problem:
        """Return the problem of some of the stacked groups. A single number gives one group's."""
        if not self.stacked:
            return self
        data, rows = self.data.take(which), self.rows.take(which)
        return replace(self, model=self.model.take(which), data=data, rows=rows)

    def standardised_on(self, outcome: Outcome) -> Problem:
        """Return this problem in standard units, on the outcome's summary or on every row."""
        summary, units = outcome.summary, self.model.units
        rows = summary.standing_for(self.data) if summary else self.data.persisted()
        rows = rows.standardised(units.centre, units.bandwidth)
        return replace(self, rows=rows, summary=summary, why_exact=outcome.why_exact)

    @cached_property
    def space(self) -> Space:
        """The model's parameters, and the contamination if it is estimated."""
        return self.contamination.space(self.model.space)

    @cached_property
    def reported_space(self) -> Space:
        """The parameters of ``space`` that results show."""
        return self.contamination.reported_space(self.model.space)

    @property
    def summary_bound(self) -> float | None:
        """The bound on the MMD between the rows and their summary, or None if there is none."""
        units = self.model.units
        return self.summary.grid.bound(units.kernel, units.bandwidth) if self.summary else None

    @property
    def small(self) -> bool:
        """Whether the loss has so few points that a subsample would save nothing."""
        return self.rows.size <= SUBSAMPLE and not self.rows.lazy

    def objective(self) -> Objective:
        """Return the loss on ``rows``, which may be a summary."""
        return Objective(criterion_for(self.model), self.rows, self.contamination)

    def small_objective(self) -> Objective:
        """Return the objective if it has few points, and otherwise that of the subsample.

        A packed design takes its pilot in place of the subsample, if it has one.
        """
        if self.small:
            return self.objective()
        pilot = self.pilot_objective() if self.rows.cleaner.packing else None
        if pilot:
            return pilot
        rows = Rows([self.rows.subsample], self.rows.d, [len(self.rows.subsample)])
        return replace(self.objective(), rows=rows)

    def pilot_objective(self, which: slice = slice(None)) -> Objective | None:
        """Return the loss on a slice of the pilot, or None with a summary or without a pilot."""
        if self.summary or self.rows.pilot is None:
            return None
        units = self.model.units
        rows = self.rows.holding(self.rows.pilot.cut(which), units.centre, units.bandwidth)
        return replace(self.objective(), rows=rows)

    def every_row(self) -> Objective:
        """Return the loss on the rows themselves, even where ``rows`` is their summary."""
        units = self.model.units
        rows = self.data.standardised(units.centre, units.bandwidth) if self.summary else self.rows
        return replace(self.objective(), rows=rows)

    def tuned(self, thetas: Array, level: int) -> Problem:
        """Return the problem with the model's numerical integration adapted to some thetas.

        They have the shape ([groups,] thetas, p). A higher ``level`` is finer.
        """
        model_thetas = self.contamination.without_share(thetas)
        if not self.stacked:
            model_thetas = model_thetas[np.isfinite(model_thetas).all(axis=-1)]
        return replace(self, model=self.loss_model.tuned(model_thetas, level))

    def canonical(self, thetas: Array) -> Array:
        """Return the thetas with a mixture's components in order. Other models have no choice."""
        if not isinstance(self.model, NormalMixture):
            return thetas
        model_thetas = self.model.canonical(self.contamination.without_share(thetas))
        return self.contamination.joined(model_thetas, self.contamination.share(thetas))

    def accurate_for(self, alpha: float) -> Problem:
        """Return this problem, on a finer summary or on every row if alpha needs that.

        It raises ``TooCoarse`` if the summary is too coarse and the rows themselves are gone.
        """
        if (self.summary_bound or 0) <= tolerance(alpha):
            return self
        units = self.model.units
        if self.rule.rows_gone:
            raise TooCoarse(units.bandwidth, self.summary_bound or 0, tolerance(alpha))
        # The new summary has a margin, so that it still serves if alpha comes out twice as large.
        grid = Grid.within(tolerance(2 * alpha), units.kernel, units.bandwidth)
        if grid.bound(units.kernel, units.bandwidth) > tolerance(alpha):
            return self.standardised_on(
                self.rule.exact(f"rounding keeps a summary too coarse for alpha = {alpha:g}")
            )
        return self.standardised_on(self.rule.outcome(self.data, summarise(self.data, grid)))
