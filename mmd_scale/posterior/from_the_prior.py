"""A start for a posterior where the rows alone give no estimate, and the user's prior must.

That is so under separation, with more coefficients than rows, or where all the rows are equal.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.data.summary_rule import Outcome, SummaryRule
from mmd_scale.data.survey import survey
from mmd_scale.estimation.building import assemble, declare
from mmd_scale.estimation.estimate import Estimate, Findings
from mmd_scale.estimation.small_sample import SmallSampleCorrection
from mmd_scale.families.links import IDENTITY
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.newton import QuadraticApproximation
from mmd_scale.kernels import GAUSSIAN
from mmd_scale.models.base import Law
from mmd_scale.models.units import Standardization, robust_sigma
from mmd_scale.problems import censoring
from mmd_scale.problems.problem import Problem
from mmd_scale.problems.settings import Settings
from mmd_scale.regression import preparation
from mmd_scale.regression.bulk import Bulk, bulk_columns
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import check_responses
from mmd_scale.regression.scores_metric import TOP, Attachment, ScoresRegression
from mmd_scale.types import Array, Curvature

#: The most rows times columns, which take 32 MB. Every draw visits all of them.
MOST_NUMBERS = 2**22


def rough_problem(data: Any, settings: Settings) -> Problem:
    """Return the problem in standard units that need no fit."""
    data, censored = censoring.taken_apart(data, vars(settings))
    settings = replace(settings, serial=False, **censored) if censored else settings
    inputs, rows, model = declare(data, settings)
    rows = survey(rows)[0]
    if isinstance(model, ScoresRegression):
        model = _rough_regression(model, rows, settings.seed)
    elif isinstance(model, Law) and model.has_a_regular_likelihood:
        spread = robust_sigma(rows.subsample, np.median(rows.subsample, axis=0))
        model = model.bound(Standardization.of(rows, spread, GAUSSIAN, settings.seed))
    problem = assemble(model, rows, settings, rule=SummaryRule(None, None), named=inputs.named)
    return problem.standardised_on(Outcome(None, None))


def _rough_regression(model: ScoresRegression, rows: Rows, seed: int) -> ScoresRegression:
    """Return the model in which theta = 0 gives every row the responses' median and spread."""
    split = model.split(rows.subsample)
    check_responses(model, split)
    units = preparation.standardization(rows, model, GAUSSIAN, seed)
    origins, steps = np.zeros_like(model.origins), np.ones_like(model.predictor_units)
    if model.specification.function:
        start = model.specification.function.definition.start
        model = model.changed(placing={name: (value, 1.0) for name, value in start.items()})
        units = replace(
            units, centre=np.zeros_like(units.centre), bandwidth=np.ones_like(units.bandwidth)
        )
    elif model.family.central:  # the first predictor starts at the responses' median
        inside = model.family.inside(split.y, split.trials)
        with np.errstate(all="ignore"):
            linked = (model.family.linked(split.y, split.trials) - split.offset)[inside, None]
            middle = np.median(linked, axis=0)
            link = model.predictors[0].link
            origins[:, 0] = link.apply(model.family.parts[0].link.inverse(middle))
        if model.family.moves == "loc":  # the second predictor is then the log of a scale
            spread = robust_sigma(linked, middle)
            origins[:, 1] = np.log(spread)
            steps[:, 0] = spread if link == IDENTITY else 1.0
    sample = units.standardise(rows.subsample)[None]
    return model.changed(
        origins=np.nan_to_num(origins, posinf=0, neginf=0),
        predictor_units=steps,
        bulk=Bulk.of(sample[..., bulk_columns(model)]),
        fitted_rung=TOP,
        attachment=_all_attached(),
    ).bound(units)


def _all_attached() -> Attachment:
    """Return the limits of a top rung that keeps every row."""
    infinite, one = np.full(1, np.inf), np.ones(1)
    return Attachment(
        low=-infinite,
        high=infinite,
        squared_radius=infinite[None],
        lowest=-infinite,
        highest=infinite,
        leverage=one,
        spread=one,
        likeness=one,
        furthest=infinite,
    )


def stand_in(problem: Problem) -> Estimate:
    """Return an ``Estimate`` at theta = 0, which only says where the posterior's search starts."""
    size, count = problem.space.size, problem.data.count
    theta, identity = np.zeros(size), np.eye(size)
    # These are the values of a law that explains every row, with a unit curvature.
    at = Curvature(
        theta=theta,
        value=np.array(-1.0),
        gradient=theta,
        hessian=identity,
        score_covariance=identity,
        terms=np.ones(2),
    )
    return Estimate(
        problem=problem,
        theta=theta,
        local=QuadraticApproximation.of(at, np.ones(size, bool), count, exact=True),
        sandwich=identity,
        converged=np.array(True),
        error=np.zeros((size, size)),
        rivals=Minima(np.empty((0, size)), np.empty(0), np.empty(0, bool)),
        small_sample=SmallSampleCorrection(*np.array([count, 0.0, 1.0])),  # which widens nothing
        findings=_findings(problem),
        by_prior=True,
    )


def _findings(problem: Problem) -> Array | None:
    """Return a regression's counts of impossible rows and of events, or None for a law."""
    model = problem.model
    if not isinstance(model, ScoresRegression):
        return None
    outside, events = problem.rows.reduce(
        lambda block: Equations(model, block).row_counts()[0], "count-events"
    )
    return np.array(Findings(round(outside), round(events), []), object)
