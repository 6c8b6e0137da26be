"""The estimate of a regression on normal scores: the ladder on a pilot, and then passes over all.

Where the pilot holds every row, no pass is needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import take_each
from mmd_scale.data.rows import Block
from mmd_scale.estimation import every_row, ladder, top_rung
from mmd_scale.estimation.estimate import Estimate, Part
from mmd_scale.estimation.freezing import estimate_on
from mmd_scale.estimation.ladder import Solution
from mmd_scale.inference.fixed_point import Limits, solve
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.scores_metric import LADDER, TOP, ScoresRegression
from mmd_scale.types import Array


def fixed_points(problem: Problem) -> Iterator[Part]:
    """Yield the groups that take each rung, with their estimate.

    A narrow kernel gives a robust start, and the likelihood is fitted to the attached rows. A
    kernel replaces that fit where it fails, is less precise, or is overlapped by outliers.
    """
    model, rows = problem.model, problem.rows
    assert isinstance(model, ScoresRegression)
    on_subsample = Equations(model, Block(rows.subsample))
    cleaner = replace(rows.cleaner, centre=model.units.centre, scale=model.units.bandwidth)
    pilot = on_subsample if rows.pilot is None else Equations(model, cleaner(rows.pilot))
    bounds = ladder.limits(model, problem.sample)
    lowest_rung = model.blurred(LADDER[0])
    is_larger = pilot.weights.size > on_subsample.weights.size
    for_the_start = on_subsample if is_larger and not model.design.packing else pilot
    start = ladder.best_start(for_the_start, bounds)
    if model.ladder != LADDER:  # the user's own width
        if not model.specification.function:  # whose search has done that
            function = ladder.slopes_function(on_subsample, lowest_rung)
            start = solve(function, start, bounds, rows.count)[0]
        yield from _under_a_kernel(problem, pilot, start, bounds, None)
        return
    if not model.has_a_top_rung:
        yield from _under_a_kernel(problem, pilot, start, bounds, None)
        return
    robust = ladder.step_to(for_the_start, start, lowest_rung, bounds).solution
    if model.family.symmetric and pilot is not for_the_start:
        # Its errors will be compared with the top rung's, so both need the same rows.
        nearest = np.where(robust.sound[:, None], robust.theta, start)
        robust = ladder.step_to(pilot, nearest, lowest_rung, bounds).solution
    usable = robust.sound & ~robust.held.any(axis=1) & ~ladder.collapsed(pilot, start, robust.theta)
    start = np.where(usable[:, None], robust.theta, start)
    attached, theta = top_rung.attached(pilot, start, top_rung.dense_refit(bounds))
    top = ladder.step_to(attached, theta, TOP, bounds).solution
    overlapped = usable & top_rung.overlapped_by_outliers(attached, robust)
    on_top = top.sound & ~overlapped & ~(usable & top_rung.kernel_is_better(attached, robust, top))
    groups = np.flatnonzero(on_top)
    if len(groups):
        solution = take_each(top, groups)
        yield groups, _on_top(problem.take(groups), attached.take(groups), solution, bounds)
    groups = np.flatnonzero(~on_top)
    if len(groups):
        rival = (attached, top) if (top.sound & ~overlapped).all() else None
        parts = _under_a_kernel(
            problem.take(groups), pilot.take(groups), start[groups], bounds.take(groups), rival
        )
        yield from ((groups[places], estimate) for places, estimate in parts)


def _on_top(problem: Problem, pilot: Equations, solution: Solution, bounds: Limits) -> Estimate:
    """Return the estimate on the top rung, from the pilot's."""
    census = pilot.census()
    if pilot.weights.shape[1] < problem.rows.count:
        pilot, solution, census[0] = every_row.on_top(problem, pilot, solution, bounds)
    return estimate_on(problem, pilot, solution, TOP, len(LADDER), census)


def _under_a_kernel(
    problem: Problem,
    pilot: Equations,
    start: Array,
    bounds: Limits,
    rival: tuple[Equations, Solution] | None,
) -> Iterator[Part]:
    """Yield the estimates of the groups that take each of the kernel's rungs.

    The ``rival`` is the pilot's top rung, which serves if only all the rows show a skew.
    """
    pilot_rows = pilot.weights.shape[1]
    rungs, climb, chosen = ladder.choice(pilot, start, bounds)
    solutions = list(climb.solutions)
    census = pilot.census()
    if pilot_rows < problem.rows.count:
        ending = every_row.under_a_kernel(problem, pilot, climb, rungs, int(chosen[0]), bounds)
        if rival and ending.skewed:
            yield np.zeros(1, int), _on_top(problem, *rival, bounds)
            return
        chosen[0] = ending.place
        solutions[ending.place] = ending.solution
        census[0] = ending.census
    for k in np.unique(chosen).tolist():
        groups = np.flatnonzero(chosen == k)
        of_groups = problem.take(groups), pilot.take(groups), take_each(solutions[k], groups)
        place = k if len(rungs) > 1 else None
        yield groups, estimate_on(*of_groups, rungs[k], place, census[groups])
