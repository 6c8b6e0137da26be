"""The fixed point of a regression with effects or smooths, and the choice of its kernel's width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.data.rows import Block, Rows
from mmd_scale.estimation import far_rows, kernel_or_top, ladder, lowest_rung, roots, top_rung
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.multilevel import refusals, start
from mmd_scale.estimation.multilevel.errors import estimate_from
from mmd_scale.estimation.multilevel.point import Judged, Point, Shapes
from mmd_scale.estimation.multilevel.profile import variance_profiles
from mmd_scale.estimation.multilevel.scoring import State, solved
from mmd_scale.estimation.multilevel.system import System
from mmd_scale.inference.acceleration import History
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.inference.level_shapes import NODES_PER_AXIS, normal_grid
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.effects import Effects
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, TOP, WIDEST, Rung
from mmd_scale.types import Array

# Steps on the lowest rung end at one of under this many of the pilot's standard errors.
_LOWEST_RUNG_TOLERANCE = 2.0
_ROUND_TOLERANCE = 0.5  # the same, for the steps between two choices of the attached rows
_MOST_ROUGH_STEPS = 8  # in either of those stages, which need only come near a root
_FINAL_TOLERANCE = 0.02  # steps on the last rung end at one of under this many standard errors
_MOST_STEPS = 80  # on the last rung, where five are usual
# A fit has converged if its last step is under this many standard errors, which change an
# interval's coverage by 0.1%.
_CONVERGED = 0.1
_CHEAP_ROWS = 5000  # with fewer rows, passes cost so little that the final tolerance is tightened
# Posteriors get shapes if the root mean square of their variances passes this, in the first
# predictor's unit. Under it, taking them as normal biases the effects' deviation by well under 1%.
_VAGUE = 0.1


def penalised_estimate(problem: Problem) -> Estimate:
    """Return the estimate of one group, with a first axis of groups."""
    data = problem.data.persisted()
    refusals.check_terms(problem.scores_model, data)
    first = start.started(problem.scores_model, data)
    model = first.point.model
    rows = start.standardised(data, model)
    bounds = roots.limits(model, rows.samples)
    cleaner = replace(data.cleaner, centre=model.units.centre, scale=model.units.bandwidth)
    pilot = Block(rows.subsample) if data.pilot is None else cleaner(data.pilot)
    state, rung, place = _near_the_chosen_root(first, rows, pilot, bounds)
    tolerance = _FINAL_TOLERANCE * (rows.count / (rows.count + _CHEAP_ROWS)) ** 0.5
    state, system = solved(state, rows, bounds, rung, tolerance, _MOST_STEPS)
    refusals.check_absorbed(system)
    profiles = variance_profiles(state, system, rows, bounds)
    problem = replace(problem, model=model, rows=rows)
    state = _centred(state, system)
    converged = state.step_length < _CONVERGED
    return estimate_from(problem, state, system, pilot, converged, profiles, place)


def _near_the_chosen_root(
    first: State, rows: Rows, pilot: Block, bounds: Limits
) -> tuple[State, Rung, int | None]:
    """Return a state to finish from, with the rung that the fit takes and its place on the ladder.

    The way is that of a plain regression: the lowest rung, the attached rows, and then the choice.
    The place is ``len(LADDER)`` for the top rung, and None where the user chose the kernel.
    """
    model = first.point.model
    pilot_error = (rows.count / len(pilot.x)) ** 0.5  # in the errors of all the rows
    lowest = model.blurred(LADDER[0])
    robust, _ = solved(
        first, rows, bounds, lowest, _LOWEST_RUNG_TOLERANCE * pilot_error, _MOST_ROUGH_STEPS
    )
    if model.has_a_top_rung:
        thetas = first.point.theta[None], robust.point.theta[None]
        collapsed = lowest_rung.collapsed(Equations(model, pilot), *thetas)[0]
        state = _with_shapes(replace(first if collapsed else robust, judging=True))
        state, attached = _attached(state, rows, pilot, bounds, _ROUND_TOLERANCE * pilot_error)
        if not _kernel_is_better(attached, state.point.theta[None], bounds):
            return state, TOP, len(LADDER)
    state = _with_shapes(replace(robust, judging=True))
    return state, *_chosen_kernel(robust.point, pilot, bounds)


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
        """Return theta and the effects of the one group, fitted to the rows that are now kept.

        This advances ``state``, which ``judged_by`` reads.
        """
        nonlocal state
        state = replace(judged_by(equations, theta), history=History())
        state, _ = solved(state, rows, bounds, TOP, tolerance, _MOST_ROUGH_STEPS)
        return state.point.theta[None], state.point.with_effects().effects

    equations = Equations(state.point.with_effects().changed(penalty=state.penalty), pilot)
    equations, theta = top_rung.attached(equations, state.point.theta[None], refit)
    return judged_by(equations, theta), equations


def _with_shapes(state: State) -> State:
    """Return the state with a grid for its finest random factor's posteriors, if they are vague.

    The shapes on that grid start as normal, and later steps fit them. Exact continuous rows need
    none, since they leave the posteriors about normal however few they are.
    """
    point = state.point
    model = point.model
    random = point.random_factors
    specification = model.specification
    exact = not (specification.censored or specification.truncated or specification.zeros)
    if not random or (model.continuous and exact):
        return state
    finest = max(random, key=lambda k: len(model.groupings[k].levels))
    levels, width = point.factors[finest].values.shape
    variances = (
        np.einsum("jaa->j", point.factors[finest].variances) / model.predictor_units[0, 0] ** 2
    )
    if width not in NODES_PER_AXIS or np.mean(variances**2) < _VAGUE**2:
        return state
    grid = normal_grid(NODES_PER_AXIS[width], width)
    shapes = Shapes(finest, grid, np.tile(grid.masses, (levels, 1)))
    return replace(state, point=replace(point, shapes=shapes), history=History())


def _centred(state: State, system: System) -> State:
    """Return the state with each absorbed factor's mean effect moved to the intercept, or cuts."""
    if system.centred_factor is None:
        return state
    point = state.point
    theta = state.point.theta.copy()
    factors = []
    for factor, sums, grouping in zip(
        point.factors, system.factor_sums, point.model.groupings, strict=True
    ):
        # A level without any event falls by 1 at every step, and so has no effect to average.
        without_events = np.abs(sums.score[:, 0]) > sums.information[:, 0, 0] / 2
        without_events &= point.model.family.discrete and not without_events.all()
        level_weights = sums.closeness * ~without_events
        mean = level_weights @ factor.values[:, 0] / level_weights.sum() * grouping.absorbed
        factors.append(factor._replace(values=factor.values - mean))
        theta += mean * system.common_shift
    return replace(state, point=replace(point, theta=theta, factors=factors))


def _kernel_is_better(attached: Equations, theta: Array, bounds: Limits) -> bool:
    """Return whether a kernel beats the top rung on the attached rows, given their effects."""
    model = attached.model
    if not kernel_or_top.kernel_may_be_better(attached):
        return False
    robust = roots.fit_on_rung(attached, theta, model.blurred(LADDER[0]), bounds).solution
    kernel = kernel_or_top.KernelFit(attached, robust)
    if kernel.shows_an_overlap()[0]:
        return True
    if not model.family.symmetric:
        return False
    return bool(kernel.beats(roots.fit_on_rung(attached, theta, TOP, bounds).solution)[0])


def _chosen_kernel(point: Point, pilot: Block, bounds: Limits) -> tuple[Rung, int | None]:
    """Return the user's kernel, or the ladder's choice given the effects, with its place there."""
    model = point.with_effects()
    theta = point.theta[None]
    equations = Equations(model, pilot)
    if model.response_width:
        spread = lowest_rung.typical_spread(equations, theta, model.name == "lognorm")[0]
        return Rung(float(np.clip(model.response_width / max(spread, TINY), 1, WIDEST))), None
    if len(model.ladder) == 1:
        return model.ladder[0], None
    rungs, _, (place,) = ladder.climb_and_choose(equations, theta, bounds)
    return rungs[place], int(place)
