"""From a solution on a pilot to that on all the rows, usually in one pass. It is for one group.

A pass gives the value and the Jacobian of the estimating equations at the pilot's root. The pilot's
own equations, shifted to match those, then stand in for all the rows while the root is sought.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import diagonal, nan_to_num, times_vector
from mmd_scale.estimation import kernel_or_top, ladder, roots
from mmd_scale.estimation.far_rows import Zone
from mmd_scale.estimation.ladder import Climb
from mmd_scale.estimation.roots import Solution
from mmd_scale.estimation.row_sums import (
    Pass,
    Totals,
    equation_sums_on,
    merged_totals,
    totals_over,
)
from mmd_scale.inference.fixed_point import Limits, Slopes, inverse_for_a_step, solve
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.sandwich import NO_LEVERAGE, Pooled
from mmd_scale.regression.scores_metric import TOP, Attachment, Rung
from mmd_scale.types import Array

_MOST_PASSES = 8  # one is usual, and more are for levels that the pilot lacks
# No further pass is made if the root lies within this many normal scores of the last pass's theta,
# in every coordinate. The error of the pilot's stand-in is then about the cube of that distance.
_SHORT_MOVE = 0.1
# A variance with fewer degrees of freedom rests on a few rows, which the pilot may lack. It then
# cannot say what their leverage is, nor how their terms change, so that takes another pass.
_FEW_DEGREES_OF_FREEDOM = 50
# The last root is sought as if there were this many times the rows, so to a tenth of the tolerance.
_ROOT_PRECISION = 100
# A step by a pilot's Jacobian has an error whose variance is about this many times p n / m^2 of the
# estimate's own, for p coordinates, n rows and a pilot of m.
_JACOBIAN_NOISE = 0.3
# Where no row has leverage, this many rows are sampled for the sandwich's matrices, which are then
# right to half a per cent.
_SANDWICH_ROWS = 2**18
# At least this fraction is sampled, so that the Jacobian's noise moves the estimate by no more than
# a twentieth of its standard error.
_LEAST_SAMPLED_FRACTION = 1 / 8


class Ending(NamedTuple):
    """The index ``place`` of the rung that all the rows choose, and their ``solution`` on it.

    ``row_counts`` has the numbers of impossible rows and of events. ``skewed`` says whether the
    family is symmetric and yet the rows' normal scores are clearly skewed.
    """

    place: int
    solution: Solution
    row_counts: Array
    skewed: bool


def under_a_kernel(
    problem: Problem,
    pilot: Equations,
    climb: Climb,
    rungs: Sequence[Rung],
    pilot_place: int,
    bounds: Limits,
) -> Ending:
    """Return the rung and the solution of all the rows, where the pilot chose ``pilot_place``.

    All the rows may show that a rung differs from a lower one where the pilot could not. So the
    pass on the pilot's rung also adds up the equations of the narrowest kernel. Only if those
    disagree are the rungs between looked at.
    """

    def totals_at(places: Sequence[int], theta: Array, information: Array | None = None) -> Totals:
        pass_rungs = [rungs[j] for j in places]
        solution = climb.solutions[places[-1]]
        row_pass = _planned_pass(problem, pilot, solution, pass_rungs, theta, information)
        return totals_over(problem.rows, row_pass)

    theta = climb.solutions[pilot_place].theta
    weight = problem.rows.total_weight
    for places in _rungs_to_compare(pilot_place):
        totals = totals_at(places, theta)
        means = dict(zip(places, totals.tally.equation_sums / weight, strict=True))
        thetas = _one_step_estimates(pilot, climb, rungs, theta, means)
        chosen = _chosen_rung(problem, pilot, climb, thetas)
        if chosen == pilot_place:
            break
    if chosen != pilot_place:
        theta = thetas[chosen]
        totals = totals_at([chosen], theta)
    totals_on_chosen = functools.partial(totals_at, [chosen])
    solution = _final_solution(
        problem, pilot, rungs[chosen], theta, totals, totals_on_chosen, bounds
    )
    skewed = pilot.model.family.symmetric and kernel_or_top.skewed(totals.tally.sides)[0]
    return Ending(chosen, solution, totals.tally.row_counts, bool(skewed))


def _rungs_to_compare(k: int) -> list[list[int]]:
    """Return the sets of rungs that passes compare in turn, until all the rows take rung k.

    The first has the narrowest kernels and that rung, which usually agree. The second, where there
    are rungs between, has them all.
    """
    all_up_to_k = list(range(k + 1))
    narrowest_and_k = [*all_up_to_k[: min(k, 2)], k]
    return [all_up_to_k] if narrowest_and_k == all_up_to_k else [narrowest_and_k, all_up_to_k]


def on_top(
    problem: Problem, pilot: Equations, solution: Solution, bounds: Limits
) -> tuple[Equations, Solution, Array]:
    """Return the pilot, the top rung's solution on all the rows, and the tally's ``row_counts``.

    The pilot's model then has the limits that all the rows give.
    """
    limits = pilot.model.attachment
    count = problem.rows.count
    assert limits
    limits = limits._replace(leverage=limits.leverage * pilot.counts.sum() / count)
    pilot = _with_limits(pilot, limits)

    def totals_at(theta: Array, information: Array | None = None) -> Totals:
        nonlocal limits
        zone = Zone.of(pilot, theta, count)
        row_pass = _planned_pass(problem, pilot, solution, [TOP], theta, information)
        inner_model = row_pass.model.changed(attachment=zone.inner)
        zone_pass = replace(row_pass, model=inner_model, outer_limits=zone.outer)
        totals = totals_over(problem.rows, zone_pass)
        limits = zone.outer
        for gathered in totals.undecided:
            limits = zone.final_limits(row_pass.model, theta, gathered)
            settled_model = row_pass.model.changed(attachment=limits)
            zone_totals = replace(row_pass, model=settled_model, sampled_fraction=1.0)(gathered)
            assert zone_totals and zone_totals.sandwich_sums
            # The pass has counted these rows and their weights already.
            zone_totals = zone_totals._replace(
                tally=zone_totals.tally._replace(row_counts=np.zeros(2)),
                sandwich_sums=zone_totals.sandwich_sums._replace(weight=0.0, squared_weights=0.0),
            )
            totals = merged_totals([totals, zone_totals]) or totals
        return totals

    totals = totals_at(solution.theta)
    solution = _final_solution(problem, pilot, TOP, solution.theta, totals, totals_at, bounds)
    return _with_limits(pilot, limits), solution, totals.tally.row_counts


def _with_limits(pilot: Equations, limits: Attachment) -> Equations:
    """Return the pilot's equations, with other limits on which rows are attached."""
    return replace(pilot, model=pilot.model.changed(attachment=limits))


def _final_solution(
    problem: Problem,
    pilot: Equations,
    rung: Rung,
    theta: Array,
    totals: Totals,
    totals_at: Callable[[Array, Array | None], Totals],
    bounds: Limits,
) -> Solution:
    """Return the solution from a pass's totals at a theta, with more passes if it lies far.

    ``totals_at`` makes a pass at a theta, given the information of all the rows or None.
    """
    weight = problem.rows.total_weight
    information = None
    for _ in range(_MOST_PASSES):
        assert totals.sandwich_sums
        sums = totals.sandwich_sums.sums._replace(pulls=totals.tally.equation_sums[-1])
        full_slopes = roots.over_the_dispersion(roots.slopes_of(sums, weight), pilot.model, rung)
        function = _matched_to_all_rows(pilot, rung, theta, full_slopes)
        next_theta, converged = solve(function, theta, bounds, _ROOT_PRECISION * problem.rows.count)
        scores_per_unit = bounds.separate + np.sqrt(diagonal(full_slopes.information))
        far = (np.abs(next_theta - theta) * scores_per_unit > _SHORT_MOVE).any()
        rests_on_few = totals.sandwich_sums.meat.freedom[0, 0] < _FEW_DEGREES_OF_FREEDOM
        lacks_leverages = rests_on_few and information is None
        information = sums.information if rests_on_few else information
        if not converged[0]:  # the pilot may mislead, as it does for a very rare class
            next_theta = _after_a_plain_step(theta, full_slopes, bounds)
        elif not (far or lacks_leverages):
            break
        theta = next_theta
        totals = totals_at(next_theta, information)
    assert totals.sandwich_sums
    meat = totals.sandwich_sums.meat
    squared_weights = totals.sandwich_sums.squared_weights
    converged = converged & ~far
    if converged[0]:  # the pilot says how the sandwich changes over the last move
        jacobian_before, products_before = _mean_bread_and_meat(pilot, theta, rung)
        jacobian_after, products_after = _mean_bread_and_meat(pilot, next_theta, rung)
        sums.jacobian[:, :-1] += (jacobian_after - jacobian_before) * weight
        meat.products[:, :-1, :-1] += (products_after - products_before) * squared_weights
    solution = roots.solution_at(theta, converged, sums, meat, np.array([weight]), bounds)
    mean_closeness = totals.sandwich_sums.sums.pulls[:, -1] / weight
    solution.products[:, -1, -1] -= mean_closeness**2 * squared_weights / weight**2
    return solution._replace(theta=next_theta)


def _after_a_plain_step(theta: Array, slopes: Slopes, bounds: Limits) -> Array:
    """Return theta after one step by the ``slopes`` of all the rows, without the pilot's help."""
    inverse = inverse_for_a_step(slopes, bounds.held(theta, slopes))
    step = times_vector(inverse, nan_to_num(slopes.score))
    return np.clip(theta + step, bounds.lower, bounds.upper)


def _mean_bread_and_meat(pilot: Equations, theta: Array, rung: Rung) -> tuple[Array, Array]:
    """Return the means over the pilot of the Jacobian and of the equations' outer products."""
    at = pilot.at(theta)
    terms = at.terms(at.compared(theta), rung)
    jacobian = at.sums(terms).jacobian[:, :-1] / at.weights.sum()
    products = at.products(terms.contributions, terms.contributions)[:, :-1, :-1]
    return jacobian, products / (at.weights**2 / at.counts).sum()


def _one_step_estimates(
    pilot: Equations,
    climb: Climb,
    rungs: Sequence[Rung],
    theta: Array,
    full_means: dict[int, Array],
) -> dict[int, Array]:
    """Return the pilot's estimates after one Newton step towards all the rows', by rung index.

    ``full_means`` has, by that index, the means of the equations over all the rows at ``theta``.
    """
    at = pilot.at(theta)
    pilot_means = (
        equation_sums_on([rungs[k] for k in full_means], at, at.compared(theta))
        / pilot.weights.sum()
    )
    return {
        k: climb.solutions[k].theta
        + times_vector(climb.solutions[k].influence, full - part)[:, :-1]
        for (k, full), part in zip(full_means.items(), pilot_means, strict=True)
    }


def _chosen_rung(problem: Problem, pilot: Equations, climb: Climb, thetas: dict[int, Array]) -> int:
    """Return the index of the rung that Hausman's test takes, among the keys of ``thetas``."""
    pilot_rows = pilot.size
    count = problem.rows.count
    solutions = [
        each._replace(converged=each.converged & (k in thetas))
        for k, each in enumerate(climb.solutions[: max(thetas) + 1])
    ]
    # The pilot's Jacobians are noisy, which leaves an error in those estimates.
    slack = ladder.SLACK + _JACOBIAN_NOISE * solutions[0].theta.shape[1] * count / pilot_rows**2
    estimates = [thetas.get(k, each.theta) for k, each in enumerate(solutions)]
    chosen = ladder.chosen_rungs(
        climb._replace(solutions=solutions), estimates, pilot_rows, pilot_rows / count, slack
    )
    return int(chosen[0]) if chosen[0] in thetas else max(thetas)


def _matched_to_all_rows(
    pilot: Equations, rung: Rung, origin: Array, full: Slopes
) -> roots.SlopesFunction:
    """Return the pilot's equations, with the value and the slopes of all the rows at an origin."""
    function = roots.slopes_function(pilot, rung)
    at_the_origin = function(origin, np.zeros(1, int))
    jacobian_gap = full.jacobian - at_the_origin.jacobian

    def corrected(theta: Array, groups: Array) -> Slopes:
        at = at_the_origin if (theta == origin).all() else function(theta, groups)
        score = (
            at.score + full.score - at_the_origin.score - times_vector(jacobian_gap, theta - origin)
        )
        return Slopes(
            score, at.jacobian + jacobian_gap, full.information, at.lost, at.curvature_correction
        )

    return corrected


def _planned_pass(
    problem: Problem,
    pilot: Equations,
    solution: Solution,
    rungs: Sequence[Rung],
    theta: Array,
    information: Array | None,
) -> Pass:
    """Return the ``Pass`` at a theta, which is not yet run, given the pilot's ``solution``.

    Where even the pilot's leverages are slight, the correction for them is skipped, and only a
    sample of the rows may give the sandwich. Neither is done if the ``information`` of all the rows
    is given.
    """
    count = problem.rows.count
    at = pilot.at(theta)
    needs_leverages = information is not None or solution.held.any()
    if information is None:
        information = solution.information * problem.rows.total_weight
    compared = at.compared(theta)
    terms = at.terms(compared, rungs[-1])
    if needs_leverages or at.leverages(terms, information).max() > NO_LEVERAGE:
        return Pass(
            at.model, theta, rungs, Pooled.of(at, compared, terms, rungs[-1], information), 1.0
        )
    fraction = 1.0 if problem.rows.totals else max(_SANDWICH_ROWS / count, _LEAST_SAMPLED_FRACTION)
    return Pass(at.model, theta, rungs, None, fraction)
