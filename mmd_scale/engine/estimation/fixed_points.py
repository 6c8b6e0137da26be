"""The estimate of a regression on normal scores: the ladder on a pilot, and then passes over all.

Where the pilot holds every row, no pass is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import outer, sandwiched, take_each
from mmd_scale.data.rows import Block
from mmd_scale.engine.estimation import ladder
from mmd_scale.engine.estimation.estimate import Estimate, Findings, Part
from mmd_scale.engine.estimation.every_row import on_every_row
from mmd_scale.engine.estimation.ladder import Solution
from mmd_scale.engine.estimation.rejected import rejected_sets
from mmd_scale.engine.estimation.small_sample import SmallSampleCorrection
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.fixed_point import solve
from mmd_scale.inference.newton import QuadraticApproximation
from mmd_scale.objectives.score_table import scorer
from mmd_scale.objectives.variance import ScoreCovariance, t_over_normal
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, FixedPoint, Rung, ScoresRegression
from mmd_scale.types import Array, Curvature


def fixed_points(problem: Problem) -> Iterator[Part]:
    """Yield the estimates of the groups that take each rung."""
    model, rows = problem.model, problem.rows
    assert isinstance(model, ScoresRegression)
    few = Equations(model, Block(rows.subsample))
    cleaner = replace(rows.cleaner, centre=model.units.centre, scale=model.units.bandwidth)
    pilot = few if rows.pilot is None else Equations(model, cleaner(rows.pilot))
    size, bounds = pilot.weights.shape[1], ladder.limits(model, problem.sample)
    start = ladder.best_start(pilot if model.design.packing else few, bounds)
    rungs = model.ladder[: 2 if model.binary else None]
    if rungs[0] != LADDER[0] and not model.specification.function:  # whose search has done that
        start = solve(ladder.slopes_function(few, LADDER[0]), start, bounds, size)[0]
    found = ladder.climb(pilot, start, rungs, bounds)
    thetas = [each.theta for each in found.solutions]
    chosen = ladder.chosen_rungs(found, thetas, size, 1.0, ladder.SLACK)
    solutions, outside = list(found.solutions), pilot.impossible().sum(axis=1)
    if size < rows.count:
        chosen[0], solution, outside[0] = on_every_row(
            problem, pilot, found, rungs, int(chosen[0]), bounds
        )
        solutions[chosen[0]] = solution
    for k in np.unique(chosen).tolist():
        groups = np.flatnonzero(chosen == k)
        own, solution = pilot.take(groups), take_each(solutions[k], groups)
        held = frozen(own, solution, rungs[k], k if len(model.ladder) > 1 else None)
        freedom = _degrees_of_freedom(own, found.lines[k][:, groups], solution) * rows.count / size
        notes, extra = rejected_sets(own, solution)
        findings = np.empty(len(groups), object)
        for j, count in enumerate(outside[groups]):
            findings[j] = Findings(int(count), notes[j])
        estimate = estimate_at(replace(problem.take(groups), model=held), solution, freedom, extra)
        yield groups, replace(estimate, findings=findings)


def frozen(
    equations: Equations, found: Solution, rung: Rung, place: int | None
) -> ScoresRegression:
    """Return the model with its metric frozen at a solution."""
    model = equations.model
    spread = ladder.typical_spread(equations, found.theta, linked=model.name == "lognorm")
    bandwidth = (
        np.maximum(rung.width * spread, model.family.discrete) if not model.binary else spread
    )
    at = FixedPoint(found.theta, found.information, found.influence, found.explained, bandwidth)
    return model.changed(fixed_point=at, kernel_shape=rung, rung=place)


def _degrees_of_freedom(equations: Equations, lines: Array, found: Solution) -> Array:
    """Return Satterthwaite's for each coordinate, whose variance rests on the rows that move it."""
    second, fourth = np.zeros((2, *found.theta.shape))
    size = lines.shape[2] if equations.model.stacked else max(2**22 // found.theta.shape[1], 1)
    for first in range(0, lines.shape[2], size):
        cut = slice(first, first + size)
        own = (
            equations
            if size >= lines.shape[2]
            else replace(equations, block=equations.block.cut(cut))
        )
        squares = (
            own.at(found.theta).by_row(lines[..., cut] * own.weights, found.influence[:, :-1]) ** 2
        )
        second, fourth = second + squares.sum(axis=1), fourth + (squares * squares).sum(axis=1)
    with np.errstate(all="ignore"):
        return np.nan_to_num(2 * second**2 / fourth, nan=np.inf)


def estimate_at(
    problem: Problem,
    found: Solution,
    freedom: Array,
    extra: Array,
    spread: ScoreCovariance | None = None,
) -> Estimate:
    """Return the estimate whose loss has the solution's sandwich, widened as t intervals are.

    With a ``spread``, the solution allows for any weights and dependence already.
    """
    contamination, (groups, p) = problem.contamination, found.theta.shape
    size, explained = p + contamination.estimated, np.maximum(found.explained, 1e-300)
    theta = contamination.joined(found.theta, 1 - explained)
    mass = explained if contamination.estimated else np.ones(groups)
    hessian = np.zeros((groups, p + 1, p + 1))
    hessian[:, :p, :p], hessian[:, p, p] = mass[:, None, None] * found.information, 2.0
    hessian, signs = hessian[:, :size, :size], np.r_[np.ones(p), -1.0]
    covariance = (found.covariance * np.outer(signs, signs))[:, :size, :size]
    terms, n = np.c_[np.ones(groups), explained], problem.rows.count
    value = mass * (mass - 2 * explained)
    at = Curvature(theta, value, 0 * theta, hessian, n * hessian @ covariance @ hessian, terms)
    local = QuadraticApproximation(at, np.ones(size, bool), n, exact=True)
    factors = t_over_normal(np.maximum(np.c_[freedom, np.full(groups, np.inf)], 2))[:, :size]
    if not (spread or problem.variance.plain):
        whole = problem.objective()
        spread = problem.variance.measured(scorer(whole, theta[0]), whole.rows, local.inverse[0])
        covariance = local.with_score_covariance(spread.covariance[None]).covariance
        factors = np.maximum(factors / spread.widening, 1.0)
    if function := getattr(problem.model, "function", None):  # unequal ones would turn a valley
        factors[:, :p] = np.exp(np.log(factors[:, :p]).mean(axis=1, keepdims=True))
    covariance = covariance * outer(factors, factors)
    covariance[:, :p, :p] += extra
    local = local.with_score_covariance(n * sandwiched(hessian, covariance))
    constants = np.isin(
        problem.model.space.labels, [p.name for p, _ in problem.model.space.free if not p.shape]
    )
    constants &= not function  # which has no constants apart
    rows = np.where(constants & ~found.held, freedom, np.inf).min(axis=1)
    correction = SmallSampleCorrection(rows, np.zeros(groups), factors.max(axis=1))
    none = Minima(theta[:, None][:, :0], theta[:, :0], found.converged[:, None][:, :0])
    return Estimate(problem, theta, local, found.converged, 0 * hessian, none, correction, spread)
