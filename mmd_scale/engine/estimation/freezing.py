"""From a solution of the equations on normal scores to an ``Estimate``, whose metric is frozen."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.arrays import outer, sandwiched
from mmd_scale.engine.estimation import ladder, top_rung
from mmd_scale.engine.estimation.estimate import Estimate, Findings
from mmd_scale.engine.estimation.ladder import Solution
from mmd_scale.engine.estimation.rejected import rejected_sets
from mmd_scale.engine.estimation.small_sample import SmallSampleCorrection
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.few_rows import t_widening
from mmd_scale.inference.newton import QuadraticApproximation
from mmd_scale.objectives.score_table import scorer
from mmd_scale.objectives.variance import ScoreCovariance
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, FixedPoint, Rung, ScoresRegression
from mmd_scale.types import Array, Curvature


def estimate_on(
    problem: Problem,
    pilot: Equations,
    solution: Solution,
    rung: Rung,
    place: int | None,
    census: Array,
) -> Estimate:
    """Return the estimate on a rung, which has a ``place`` on the ladder, with its findings."""
    notes, extra = rejected_sets(pilot, solution, rung)
    if rung.flat:
        extra += top_rung.doubt_of_the_limits(pilot, solution, problem.rows.count)
    findings = np.empty(len(census), object)
    for k, (outside, events) in enumerate(census):
        findings[k] = Findings(round(outside), round(events), notes[k])
    problem = replace(problem, model=frozen(pilot, solution, rung, place))
    estimate = estimate_at(problem, solution, extra)
    few = estimate.small_sample._replace(rows=census[:, 1])
    return replace(estimate, findings=findings, small_sample=few)


def frozen(
    equations: Equations, solution: Solution, rung: Rung, place: int | None
) -> ScoresRegression:
    """Return the model with its metric frozen at a solution."""
    model, theta = equations.model, solution.theta
    spread = ladder.typical_spread(equations, theta, linked=model.name == "lognorm")
    width = LADDER[-1].width if rung.flat else rung.width  # a flat kernel has none of its own
    bandwidth = spread if model.binary else np.maximum(width * spread, model.family.discrete)
    at = FixedPoint(theta, solution.information, solution.influence, solution.explained, bandwidth)
    return model.changed(fixed_point=at, kernel_shape=rung, rung=place)


def estimate_at(
    problem: Problem, solution: Solution, extra: Array, spread: ScoreCovariance | None = None
) -> Estimate:
    """Return the estimate with the solution's sandwich, widened as t intervals are, plus ``extra``.

    With a ``spread``, the solution allows for any weights and dependence already.
    """
    model, n = problem.model, problem.rows.count
    assert isinstance(model, ScoresRegression)
    local, p = _frozen_loss(problem, solution), solution.theta.shape[1]
    theta, size = local.at.theta, local.at.theta.shape[1]
    signs = np.r_[np.ones(p), -1.0]  # the contamination falls as the closeness rises
    sandwich = (solution.covariance * np.outer(signs, signs))[:, :size, :size]
    left = n * solution.explained - model.coefficients
    freedom = np.minimum(solution.freedom, left[:, None])[:, model.predictor_places]
    factors = np.ones(theta.shape)
    factors[:, :p] = t_widening(freedom)
    if not (spread or problem.variance.plain):
        loss = problem.objective()
        spread = problem.variance.measured(scorer(loss, theta[0]), loss.rows, local.inverse[0])
        sandwich = sandwiched(local.inverse, spread.covariance) / n
        factors = np.maximum(factors / spread.widening, 1.0)
    sandwich = sandwich * outer(factors, factors)
    sandwich[:, :p, :p] += extra
    if size > p:  # a count of no bad rows is no proof that there could be none
        sandwich[:, p, p] = np.maximum(sandwich[:, p, p], 1 / n**2)
    rows = np.full(len(theta), np.inf)
    correction = SmallSampleCorrection(rows, np.zeros(len(theta)), factors.max(axis=1))
    no_rivals = Minima(theta[:, None][:, :0], theta[:, :0], solution.converged[:, None][:, :0])
    exact = np.zeros(sandwich.shape)
    return Estimate(
        problem, theta, local, sandwich, solution.converged, exact, no_rivals, correction, spread
    )


def _frozen_loss(problem: Problem, solution: Solution) -> QuadraticApproximation:
    """Return the loss of ``regression.frozen`` about the solution, with the model's own J."""
    contamination, (groups, p) = problem.contamination, solution.theta.shape
    size, explained = p + contamination.estimated, np.maximum(solution.explained, 1e-300)
    theta = contamination.joined(solution.theta, 1 - explained)
    mass = explained if contamination.estimated else np.ones(groups)
    hessian = np.zeros((groups, p + 1, p + 1))
    hessian[:, :p, :p] = mass[:, None, None] * solution.information
    hessian[:, p, p] = 2.0
    hessian = hessian[:, :size, :size]
    terms, value = np.c_[np.ones(groups), explained], mass * (mass - 2 * explained)
    at = Curvature(theta, value, np.zeros(theta.shape), hessian, hessian, terms)
    return QuadraticApproximation(at, np.ones(size, bool), problem.rows.count, exact=True)
