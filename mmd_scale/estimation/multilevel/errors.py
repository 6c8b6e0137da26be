"""From the fixed point of a regression with effects or smooths to its ``Estimate``.

Theta's covariance has two parts. That of the rows is the sandwich of any regression, and that of
the effects and the smooths follows from their variances.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Block
from mmd_scale.estimation import roots
from mmd_scale.estimation.dependent_rows import within_one_cluster
from mmd_scale.estimation.estimate import ByVariance, Estimate
from mmd_scale.estimation.freezing import Penalties, estimate_on
from mmd_scale.estimation.multilevel import findings
from mmd_scale.estimation.multilevel.followed import Followed
from mmd_scale.estimation.multilevel.judging import judgement
from mmd_scale.estimation.multilevel.profile import Profile
from mmd_scale.estimation.multilevel.scoring import State
from mmd_scale.estimation.multilevel.system import System
from mmd_scale.estimation.roots import Solution
from mmd_scale.estimation.row_sums import Pass, totals_over
from mmd_scale.inference.components import Judgement
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Sums
from mmd_scale.regression.sandwich import Pooled
from mmd_scale.types import Array


def estimate_from(
    problem: Problem,
    state: State,
    system: System,
    pilot: Block,
    converged: bool,
    profiles: Mapping[int, Profile],
    place: int | None,
) -> Estimate:
    """Return the estimate at a state, from the system of the step that led there.

    Its rung has a ``place`` on the ladder, unless the user chose it.
    """
    point = state.point
    assert point.rung
    model = point.with_effects()
    if point.judged:
        judged = point.judged.model
        model = model.changed(attachment=judged.attachment, noise_by_weight=judged.noise_by_weight)
    equations = Followed(model, pilot, point=point, loadings=system.loadings)
    solution, row_counts = _solution(problem, equations, system, converged)
    judgements = _judgements(system, profiles)
    extra_covariance: Array = np.zeros(system.information.shape)
    for profile in profiles.values():
        extra_covariance += np.outer(profile.move, profile.move)
    if judgements and problem.variance.plain:
        extra_covariance += _shortfall(solution.covariance[0, :-1, :-1], system.covariance)
    solution = solution._replace(freedom=_freedom(solution, system, problem.rows.count))
    penalties = _penalties(problem, system, extra_covariance)
    estimate = estimate_on(problem, equations, solution, point.rung, place, row_counts, penalties)
    estimate = _with_effects(estimate, state, system, judgements)
    return replace(estimate, by_variance=_by_variance(system, profiles))


def _judgements(system: System, profiles: Mapping[int, Profile]) -> dict[int, Judgement]:
    """Return the judgement of each random factor by its index, allowing for any profile."""
    judgements = {k: judgement(system, k) for k in system.point.random_factors}
    for k, profile in profiles.items():
        judgements[k] = profile.with_information_left(judgements[k])
    return judgements


def _freedom(solution: Solution, system: System, count: int) -> Array:
    """Return the errors' degrees of freedom, at most those that the fit leaves of ``count`` rows.

    With random effects they are infinite here, since the levels say how sure the errors are.
    """
    model = system.point.model
    if not all(each.absorbed for each in model.groupings):
        return np.full(solution.freedom.shape, np.inf)
    of_the_effects = sum(each.sum() for each in system.freedoms)
    fitted_freedom = model.coefficient_count + system.penalised_freedom + of_the_effects
    return np.minimum(solution.freedom, count * solution.explained - fitted_freedom)


def _with_effects(
    estimate: Estimate, state: State, system: System, judgements: Mapping[int, Judgement]
) -> Estimate:
    """Return the estimate with its effects and smooths in the user's units, and their notes."""
    size = len(state.point.theta)
    covariance = estimate.sandwich[0, :size, :size]
    effects, factor_shares = findings.effects(state.point, system, judgements, covariance)
    smoothness = system.smooth_freedoms(state.smooths)
    model = estimate.problem.scores_model.changed(
        effects=effects, smoothness=smoothness, factor_shares=factor_shares
    )
    assert estimate.findings is not None
    estimate.findings[0].notes.extend(findings.notes(model, system, state.smooths))
    return replace(estimate, problem=replace(estimate.problem, model=model))


def _by_variance(system: System, profiles: Mapping[int, Profile]) -> ByVariance | None:
    """Return how theta depends on the variances of the random terms, if there are any.

    The slope of theta's covariance in a term's variance is the sum, over the levels, of the outer
    product of that term's influence: how far a unit of the level's effect moves theta's estimate.
    """
    slopes, moves = [], []
    for k in system.point.random_factors:
        influence = system.factor_sums[k].prior @ system.loadings[k] @ system.covariance
        by_term = (np.linalg.inv(system.point.factors[k].basis).T @ influence).swapaxes(0, 1)
        move = profiles[k].move if profiles else np.zeros(len(system.covariance))
        for by_level in by_term:
            slopes.append(by_level.T @ by_level)
            moves.append(move / len(by_term) ** 0.5)  # the terms' variances share it
    return ByVariance(np.array(slopes), np.array(moves)) if slopes else None


def _solution(
    problem: Problem, pilot: Followed, system: System, converged: bool
) -> tuple[Solution, Array]:
    """Return the solution with its sandwich, and the tally's ``row_counts``, from one pass."""
    point = pilot.point
    weight = problem.rows.total_weight
    assert point.rung
    theta = point.theta[None]
    information = point.weight_unit * system.information[None]
    compared = pilot.compared(theta)
    terms = pilot.terms(compared, point.rung)
    pooled = Pooled.of(pilot, compared, terms, point.rung, information)
    row_pass = Pass(pilot.model, theta, [point.rung], pooled, 1.0, make_equations=pilot.constructor)
    totals = totals_over(problem.rows, row_pass)
    assert totals.sandwich_sums
    sums, meat, _, squared_weights = totals.sandwich_sums
    # The system has the priors' information too, and the rows' own slopes correct it.
    sums.jacobian[:, :-1] += information - sums.information
    sums.pulls[:, :-1] = 0.0  # theta is at its root already, so no further step is taken
    meat.products[:, :-1, :-1] += point.weight_unit**2 * system.prior_variance
    meat.products[:, -1, -1] -= (sums.pulls[:, -1] / weight) ** 2 * squared_weights
    unbounded = np.full(len(point.theta), np.inf)
    solution = roots.solution_at(
        theta,
        np.array([converged]),
        Sums(sums.pulls, sums.jacobian, information),
        meat,
        np.array([weight]),
        Limits(-unbounded, unbounded, system.held),
    )
    return solution, totals.tally.row_counts[None]


def _shortfall(sandwich: Array, covariance: Array) -> Array:
    """Return what raises each variance of a sandwich to that of the model's own ``covariance``.

    Rows that share a random effect may vary together more than a sum over single rows shows.
    """
    variances = np.where(np.diag(sandwich) > 0, np.diag(sandwich), np.inf)  # 0 where theta is held
    factors = np.sqrt(np.maximum(np.diag(covariance) / variances, 1.0))
    return sandwich * (np.outer(factors, factors) - 1)


def _penalties(problem: Problem, system: System, extra: Array) -> Penalties:
    """Return what the effects and the smooths add to the errors, with an ``extra`` covariance."""
    nested_columns, *nested_levels = within_one_cluster(system.point.model, problem.rows)
    nested_factors = [k for k, each in enumerate(nested_levels) if each.all()]
    products = system.prior_variance
    for k in nested_factors:  # a cluster's sum lacks the variance that its effects have taken
        prior_cross = system.factor_sums[k].prior @ system.loadings[k]
        products += np.tensordot(
            prior_cross, system.covariances_given_theta[k] @ prior_cross, ([0, 1], [0, 1])
        )
    if system.centred_factor in nested_factors:  # every cluster's sum for the intercept is then 0
        of_the_shift = (system.information - system.prior_information) @ system.common_shift
        products += np.outer(of_the_shift, of_the_shift) / (of_the_shift @ system.common_shift)
    return Penalties(
        products / system.tallies.weight**2,
        extra,
        sum(each.sum() for each in system.freedoms),
        nested_columns.sum() + sum(system.freedoms[k].sum() for k in nested_factors),
    )
