"""The fixed point of a regression with effects or smooths, and the choice of its kernel's width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.estimation import far_rows, ladder, top_rung
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.multilevel import refusals, start
from mmd_scale.estimation.multilevel.errors import estimate_from
from mmd_scale.estimation.multilevel.point import Judged, Point, Shapes
from mmd_scale.estimation.multilevel.profile import variance_profile
from mmd_scale.estimation.multilevel.scoring import State, solved
from mmd_scale.estimation.multilevel.system import System
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.inference.level_shapes import MANY_NODES
from mmd_scale.problems.problem import Problem
from mmd_scale.regression import scores_starts
from mmd_scale.regression.effects import Effects
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, TOP, WIDEST, Rung, ScoresRegression
from mmd_scale.types import Array

# Steps on the narrow kernel end under this many standard errors of a pilot, or at this count.
_ROUGH, _MOST_ROUGH = 2.0, 8
_CLOSE, _MOST_STEPS = 0.02, 80  # and those on the last one. About ten are usual.
_CHEAP = 5000  # rows, under which passes cost so little that the steps go on


def penalised_estimate(problem: Problem) -> Estimate:
    """Return the estimate of one group, with a first axis of groups."""
    declared = problem.model
    data = problem.data.kept()
    assert isinstance(declared, ScoresRegression)
    refusals.check_terms(declared, data)
    units = replace(declared.units, centre=declared.units.centre * (np.arange(declared.d) > 0))
    state = start.started(
        declared, data, lambda line: scores_starts.started(declared, data, units, None, line)
    )
    model = state.point.model
    rows = start.standardised(data, model)
    bounds = ladder.limits(model, rows.samples)
    cleaner = replace(data.cleaner, centre=model.units.centre, scale=model.units.bandwidth)
    pilot = Block(rows.subsample) if data.pilot is None else cleaner(data.pilot)
    rough_tolerance = _ROUGH * (rows.count / len(pilot.x)) ** 0.5
    robust, _ = solved(state, rows, bounds, model.blurred(LADDER[0]), rough_tolerance, _MOST_ROUGH)
    thetas = state.point.theta[None], robust.point.theta[None]
    if not (model.has_a_top_rung and ladder.collapsed(Equations(model, pilot), *thetas)[0]):
        state = robust
    on_top = model.has_a_top_rung
    if on_top:
        state, attached = _attached(state, rows, pilot, bounds, rough_tolerance / 4)
        on_top = not _kernel_is_better(attached, state.point.theta[None], bounds)
    rung, place = (TOP, len(LADDER)) if on_top else _chosen_kernel(robust.point, pilot, bounds)
    state = state if on_top else robust
    tolerance = _CLOSE * (rows.count / (rows.count + _CHEAP)) ** 0.5
    state, system = solved(state, rows, bounds, rung, tolerance, _MOST_STEPS)
    refusals.check_absorbed(system)
    profile = variance_profile(state, system, rows, bounds)
    problem = replace(problem, model=model, rows=rows)
    state = _centred(state, system)
    converged = state.moved < 5 * _CLOSE
    return estimate_from(problem, state, system.for_errors(), pilot, converged, profile, place)


def _attached(
    state: State, rows: Rows, pilot: Block, bounds: Limits, tolerance: float
) -> tuple[State, Equations]:
    """Return the state near the top rung's root, and the equations of the pilot's kept rows.

    Given their effects, the rows are those of a plain regression, and the same rule judges them.
    """

    def judged_by(equations: Equations, theta: Array) -> State:
        model = equations.model
        if len(pilot.x) < rows.count:
            model = model.changed(attachment=far_rows.limits_of_all(rows, equations, theta))
        return replace(state, point=replace(state.point, judged=Judged(model, theta[0].copy())))

    def refit(equations: Equations, theta: Array, groups: Array) -> tuple[Array, Sequence[Effects]]:
        nonlocal state
        state, _ = solved(judged_by(equations, theta), rows, bounds, TOP, tolerance, _MOST_ROUGH)
        return state.point.theta[None], state.point.with_effects().effects

    state = replace(state, point=replace(state.point, shapes=_normal_shapes(state.point.model)))
    equations = Equations(state.point.with_effects(), pilot)
    equations, theta = top_rung.attached(equations, state.point.theta[None], refit)
    return judged_by(equations, theta), equations


def _normal_shapes(model: ScoresRegression) -> Shapes | None:
    """Return the first shapes of the finest random factor, if its posteriors need any and can have.

    Exact continuous rows leave them about normal, and several effects to a level have no shape.
    """
    random = [k for k, each in enumerate(model.groupings) if not each.absorbed]
    specification = model.specification
    exact = not (specification.censored or specification.truncated or specification.zeros)
    if not random or (model.continuous and exact):
        return None
    k = max(random, key=lambda k: len(model.groupings[k].levels))
    if model.groupings[k].terms != ["intercept"]:
        return None
    return Shapes(k, np.tile(MANY_NODES[1], (len(model.groupings[k].levels), 1)))


def _centred(state: State, system: System) -> State:
    """Return the state with each absorbed factor's mean over the rows moved to the intercept."""
    if system.centred is None:
        return state
    point = state.point
    theta = state.point.theta.copy()
    factors = []
    for factor, level, grouping in zip(
        point.factors, system.levels, point.model.groupings, strict=True
    ):
        mean = level.closeness @ factor.values[:, 0] / level.closeness.sum() * grouping.absorbed
        factors.append(factor._replace(values=factor.values - mean))
        theta[0] += mean / point.model.steps[0, 0]
    return replace(state, point=replace(point, theta=theta, factors=factors))


def _kernel_is_better(attached: Equations, theta: Array, bounds: Limits) -> bool:
    """Return whether a kernel beats the top rung on the attached rows, given their effects."""
    model = attached.model
    if not top_rung.kernel_may_be_better(model):
        return False
    kernel = ladder.step_to(attached, theta, model.blurred(LADDER[0]), bounds).solution
    if top_rung.overlapped_by_outliers(attached, kernel)[0]:
        return True
    if not model.family.symmetric:
        return False
    top = ladder.step_to(attached, theta, TOP, bounds).solution
    return bool(top_rung.kernel_is_better(attached, kernel, top)[0])


def _chosen_kernel(point: Point, pilot: Block, bounds: Limits) -> tuple[Rung, int | None]:
    """Return the user's kernel, or the ladder's choice given the effects, with its place there."""
    model = point.with_effects()
    theta = point.theta[None]
    equations = Equations(model, pilot)
    if model.response_width:
        spread = ladder.typical_spread(equations, theta, model.name == "lognorm")[0]
        return Rung(float(np.clip(model.response_width / max(spread, 1e-300), 1, WIDEST))), None
    if len(model.ladder) == 1:
        return model.ladder[0], None
    rungs, _, (place,) = ladder.choice(equations, theta, bounds)
    return rungs[place], int(place)
