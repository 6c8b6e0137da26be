"""The estimate of a regression on normal scores: the ladder on a pilot, and then passes over all.

Where the pilot holds every row, no pass is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import take_each
from mmd_scale.data.rows import Block
from mmd_scale.estimation import every_row, kernel_or_top, ladder, lowest_rung, roots, top_rung
from mmd_scale.estimation.estimate import Estimate, Part
from mmd_scale.estimation.freezing import estimate_on
from mmd_scale.estimation.roots import Solution
from mmd_scale.inference.fixed_point import Limits, solve
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, TOP
from mmd_scale.types import Array


def fixed_points(problem: Problem) -> Iterator[Part]:
    """Yield, for each rung that some groups take, the indices of those groups and their estimate.

    A narrow kernel gives a robust start, and the likelihood is fitted to the attached rows. A
    kernel replaces that fit where it fails, is less precise, or is overlapped by outliers.
    """
    model = problem.scores_model
    pilot, start_rows = _pilot_and_start_rows(problem)
    bounds = roots.limits(model, problem.sample)
    start = lowest_rung.best_start(start_rows, bounds)
    if not model.has_a_top_rung:
        start = _towards_a_given_width(problem, start, bounds)
        yield from _under_a_kernel(problem, pilot, start, bounds, None)
        return
    robust = _robust_solution(pilot, start_rows, start, bounds)
    collapsed = lowest_rung.collapsed(pilot, start, robust.theta)
    robust_serves = robust.sound & ~robust.held.any(axis=1) & ~collapsed
    start = np.where(robust_serves[:, None], robust.theta, start)
    attached, theta = top_rung.attached(pilot, start, top_rung.dense_refit(bounds))
    top = roots.fit_on_rung(attached, theta, TOP, bounds).solution
    kernel = kernel_or_top.KernelFit(attached, robust)
    top_serves = top.sound & ~(robust_serves & kernel.shows_an_overlap())
    on_top = top_serves & ~(robust_serves & kernel.beats(top))
    groups = np.flatnonzero(on_top)
    if len(groups):
        solution = take_each(top, groups)
        yield groups, _on_top(problem.take(groups), attached.take(groups), solution, bounds)
    groups = np.flatnonzero(~on_top)
    if len(groups):
        top_fit = (attached, top) if top_serves.all() else None
        parts = _under_a_kernel(
            problem.take(groups), pilot.take(groups), start[groups], bounds.take(groups), top_fit
        )
        yield from ((groups[places], estimate) for places, estimate in parts)


def _pilot_and_start_rows(problem: Problem) -> tuple[Equations, Equations]:
    """Return the equations of the pilot, and of the rows on which the lowest rung is solved.

    Those are the subsample, unless the pilot is no larger, or alone holds all the levels.
    """
    model, rows = problem.scores_model, problem.rows
    on_subsample = Equations(model, Block(rows.subsample))
    if rows.pilot is None:
        return on_subsample, on_subsample
    cleaner = replace(rows.cleaner, centre=model.units.centre, scale=model.units.bandwidth)
    pilot = Equations(model, cleaner(rows.pilot))
    subsample_serves = pilot.size > on_subsample.size and not model.design.packing
    return pilot, on_subsample if subsample_serves else pilot


def _towards_a_given_width(problem: Problem, start: Array, bounds: Limits) -> Array:
    """Return the start, moved to the lowest rung's root if the user's width will skip that rung.

    The search for a user's function has done that already.
    """
    model = problem.scores_model
    if model.ladder == LADDER or model.specification.function:
        return start
    on_subsample = Equations(model, Block(problem.rows.subsample))
    function = roots.slopes_function(on_subsample, model.blurred(LADDER[0]))
    return solve(function, start, bounds, problem.rows.count)[0]


def _robust_solution(
    pilot: Equations, start_rows: Equations, start: Array, bounds: Limits
) -> Solution:
    """Return the lowest rung's solution on the ``start_rows``, or on the pilot if need be."""
    rung = pilot.model.blurred(LADDER[0])
    robust = roots.fit_on_rung(start_rows, start, rung, bounds).solution
    if pilot is start_rows or not pilot.model.family.symmetric:
        return robust
    # Its errors will be compared with the top rung's, so both need the same rows.
    nearest = np.where(robust.sound[:, None], robust.theta, start)
    return roots.fit_on_rung(pilot, nearest, rung, bounds).solution


def _on_top(problem: Problem, pilot: Equations, solution: Solution, bounds: Limits) -> Estimate:
    """Return the estimate on the top rung, from the pilot's."""
    row_counts = pilot.row_counts()
    if pilot.size < problem.rows.count:
        pilot, solution, row_counts[0] = every_row.on_top(problem, pilot, solution, bounds)
    return estimate_on(problem, pilot, solution, TOP, len(LADDER), row_counts)


def _under_a_kernel(
    problem: Problem,
    pilot: Equations,
    start: Array,
    bounds: Limits,
    top_fit: tuple[Equations, Solution] | None,
) -> Iterator[Part]:
    """Yield the estimates of the groups that take each of the kernel's rungs.

    The ``top_fit`` is the pilot's equations and solution on the top rung, if that is usable. It
    replaces the kernel where the pass over all the rows shows a skew that the pilot did not.
    """
    pilot_rows = pilot.size
    rungs, climb, chosen = ladder.climb_and_choose(pilot, start, bounds)
    solutions = list(climb.solutions)
    row_counts = pilot.row_counts()
    if pilot_rows < problem.rows.count:
        ending = every_row.under_a_kernel(problem, pilot, climb, rungs, int(chosen[0]), bounds)
        if top_fit and ending.skewed:
            yield np.zeros(1, int), _on_top(problem, *top_fit, bounds)
            return
        chosen[0] = ending.place
        solutions[ending.place] = ending.solution
        row_counts[0] = ending.row_counts
    for k in np.unique(chosen).tolist():
        groups = np.flatnonzero(chosen == k)
        solution = take_each(solutions[k], groups)
        place = k if len(rungs) > 1 else None
        estimate = estimate_on(
            problem.take(groups), pilot.take(groups), solution, rungs[k], place, row_counts[groups]
        )
        yield groups, estimate
