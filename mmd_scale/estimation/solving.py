"""The estimate on all the rows, and its uncertainty.

A loss is minimised here. A regression on normal scores is handed to ``fixed_points``, or to
``multilevel`` if it has effects or smooths.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.arrays import TINY, take_each
from mmd_scale.estimation.estimate import LOG_THOUSAND, Estimate, Part
from mmd_scale.estimation.fixed_points import fixed_points
from mmd_scale.estimation.multilevel.solving import penalised_estimate
from mmd_scale.estimation.search import (
    Refined,
    as_function,
    refine,
    search,
    without_contamination,
)
from mmd_scale.estimation.small_sample import corrected
from mmd_scale.inference import lattice
from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.descent import Minima, distinct
from mmd_scale.inference.newton import QuadraticApproximation, polish
from mmd_scale.inference.surrogate import Surrogate, polish_in_few_passes
from mmd_scale.models.black_box import BlackBox
from mmd_scale.objectives.contamination import AllowedFor, Uncontaminated, least_clear_share
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.score_table import scorer
from mmd_scale.objectives.variance import ScoreCovariance, by_values
from mmd_scale.problems.problem import MANY_ROWS, Problem
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.simulation.exploring import explored
from mmd_scale.types import Array, Loss

_NEAR = 0.05  # in theta, within which a pilot corrects the quadratic at the estimate well enough
# A subsample cannot rank two minima whose losses differ by under this share of the lesser, which is
# several times the noise of 4,096 rows.
_TOO_CLOSE = 0.1
_NORMAL_SPREAD = 1 - 3**-0.5  # 1 less the kernel's mean between two draws from a normal law
# A fit that explains under this share of the rows is on the loss's plateau, far from all of them.
_LEAST_EXPLAINED = 0.05


def estimate(problem: Problem) -> Estimate:
    """Return the estimate of a problem that is not stacked."""
    ((_, fitted),) = estimate_groups(problem)
    return fitted.take(0)


def estimate_groups(problem: Problem) -> Iterator[Part]:
    """Yield every group's estimate, in parts that each have some groups' places and estimate.

    A loss takes a search on few points, and then Newton steps on all. Groups come in separate parts
    where they differ in their numerics, in their rung, or in whether they need *room for outliers*,
    which is a parameter for the share of the rows that the law does not explain.
    """
    if isinstance(problem.model, ScoresRegression):
        if problem.model.specification.multilevel_terms:
            yield np.zeros(1, int), penalised_estimate(problem)
        else:
            yield from fixed_points(problem)
        return
    problem, minima = search(explored(problem))
    if not isinstance(problem.contamination, AllowedFor) or isinstance(problem.model, BlackBox):
        yield from _from_minima(problem, minima)
        return
    # Room for outliers costs precision, so a law gives it up unless its rows show some.
    shares = problem.contamination.share(minima.thetas[:, 0])
    needs_room = shares > least_clear_share(problem.small_objective().n)
    seem_clean = np.flatnonzero(~needs_room)
    for places, fitted in _without_room_for_outliers(problem, minima, seem_clean):
        clean = 1 - fitted.explained <= _harmless_share(fitted)
        needs_room[seem_clean[places[~clean]]] = True
        if clean.any():
            yield seem_clean[places[clean]], fitted if clean.all() else fitted.take(clean)
    contaminated = np.flatnonzero(needs_room)
    if len(contaminated):
        parts = _from_minima(problem.take(contaminated), take_each(minima, contaminated))
        yield from ((contaminated[places], refitted) for places, refitted in parts)


def _harmless_share(plain: Estimate) -> Any:
    """Return the share of outliers that each group's estimate can bear without room for them.

    That is less for counts that seldom vary, among which an outlier passes for half an event.
    """
    share = least_clear_share(plain.local.n)
    if plain.problem.model.continuous:
        return share
    spread = 1 - plain.local.at.terms[:, 0]
    return share * np.sqrt(np.clip(spread / _NORMAL_SPREAD, 0, 1))


def _without_room_for_outliers(problem: Problem, minima: Minima, groups: Array) -> Iterator[Part]:
    """Yield some groups' estimates without any contamination, from their minima with it."""
    if len(groups):
        plain = replace(problem.take(groups), contamination=Uncontaminated())
        yield from _from_minima(plain, without_contamination(plain, take_each(minima, groups)))


def _from_minima(problem: Problem, minima: Minima) -> Iterator[Part]:
    """Yield every group's estimate on all the rows, from the minima of a search on few."""
    for refined in refine(problem, minima.thetas[:, 0]):
        fitted = _polished(refined)
        group_minima = take_each(minima, refined.groups)
        if not problem.small:
            fitted, group_minima = _ranked_on_all_rows(problem, fitted, group_minima)
        if problem.summary:
            fitted = _with_a_fine_summary(fitted)
        excess_losses = group_minima.values - group_minima.values[:, :1]
        rivals = take_each(group_minima._replace(values=excess_losses), np.s_[:, 1:])
        yield refined.groups, _with_integer_values(replace(fitted, rivals=rivals))


def bounded(estimate: Estimate) -> Estimate:
    """Return one group's estimate, fitted again at 0 if its contamination is negative."""
    if estimate.problem.contamination.share(estimate.theta) >= 0:
        return estimate
    ((_, moved),) = within_bounds(estimate.take(None))
    return moved.take(0)


def within_bounds(estimate: Estimate) -> Iterator[Part]:
    """Yield the groups as they are, or with a negative contamination set to 0 and fitted again.

    The contamination keeps the standard error that it had when free.
    """
    negative = estimate.problem.contamination.share(estimate.theta) < 0
    if not negative.all():
        yield np.flatnonzero(~negative), estimate.take(~negative) if negative.any() else estimate
    if negative.any():
        yield np.flatnonzero(negative), _refitted_at_zero(estimate.take(negative))


def _refitted_at_zero(estimate: Estimate) -> Estimate:
    """Return the estimate of groups whose contamination is negative, with that held at 0."""
    problem = estimate.problem
    contamination = problem.contamination
    held = contamination.coordinate(estimate.theta.shape[1])
    start = contamination.clipped(estimate.theta)
    movable = estimate.local.movable & ~held
    if problem.model.metric != "response":  # no other parameter depends on the contamination
        return replace(estimate, theta=start)
    loss: Loss = problem.objective()
    pilot = _pilot_loss(problem)
    if pilot and np.abs(start - estimate.theta).max() < _NEAR:
        loss = Surrogate.around(estimate.local.take(0), pilot)
    elif problem.small or not problem.objective().criterion.closed:
        function = as_function(problem.small_objective(), np.arange(len(start)))
        free = QuadraticApproximation.of(estimate.local.at, movable, estimate.local.n)
        inverse = np.where(free.determined[:, None, None], free.inverse, np.eye(len(held)))
        start = lattice.minimise(
            function, start, problem.space.integer, movable, inverse, tolerance=1e-10, iterations=60
        ).thetas
    theta, local, converged = polish(loss, start, movable)
    error = estimate.error + estimate.sandwich * np.outer(held, held)
    sandwich, correction = corrected(problem, local, estimate.score_covariance)
    return replace(
        estimate,
        theta=theta,
        local=local,
        sandwich=sandwich,
        converged=converged,
        error=error,
        small_sample=correction,
    )


def _ranked_on_all_rows(
    problem: Problem, first: Estimate, minima: Minima
) -> tuple[Estimate, Minima]:
    """Return one group's best estimate on all the rows, and its minima ranked again.

    Up to three minima are finished, where they are too close for a subsample to rank.
    """
    (thetas,), (values,), _ = minima
    close = np.flatnonzero(values - values[0] < _TOO_CLOSE * abs(values[0]))[1:3]
    finished = [first, *(_finished(problem, thetas[[place]]) for place in close)]
    for place, each in zip([0, *close], finished, strict=True):
        thetas[place] = each.theta[0]
        values[place] = values[0] + each.local.at.value[0] - first.local.at.value[0]
    return min(finished, key=lambda each: each.local.at.value[0]), distinct(minima)


def _with_a_fine_summary(estimate: Estimate) -> Estimate:
    """Return the estimate, fitted again if its summary is too coarse for the posterior's alpha."""
    problem = estimate.problem
    alpha = problem.alpha or (estimate.calibration or Calibration(problem.rows.count)).alpha
    finer = problem.accurate_for(alpha)
    return estimate if finer is problem else _finished(finer, estimate.theta)


def _finished(problem: Problem, theta: Array) -> Estimate:
    """Return the estimate on all the rows, from one start of shape (1, p)."""
    (refined,) = refine(problem, theta)
    return _polished(refined)


def _polished(refined: Refined) -> Estimate:
    """Return the estimate after Newton steps on all the rows, as yet without rivals."""
    _, problem, theta, guide, error = refined
    objective = problem.objective()
    integer = problem.space.integer
    if integer.any() and not problem.small:
        theta = lattice.minimise(as_function(objective), theta, integer).thetas
    pilot = _pilot_loss(problem)
    half = problem.pilot_objective(slice(None, None, 2)) if pilot else None
    if pilot and half:
        group_theta, group_local, ended = polish_in_few_passes(
            objective, pilot, half, theta[0], ~integer
        )
        theta, local, converged = group_theta[None], group_local.take(None), np.array([ended])
    elif problem.small and not objective.roughness:  # the guide is the loss itself
        theta, local, converged = polish(objective, theta, ~integer, known=guide)
    else:
        theta, local, converged = polish(objective, theta, ~integer, guide)
    score_covariance = (
        None
        if problem.stacked
        else _score_covariance_from_the_model(problem, objective, local.take(0))
    )
    if not problem.variance.plain:
        on_every_row = problem.every_row()
        score_covariance = problem.variance.measured(
            by_values(scorer(on_every_row, theta[0])), on_every_row.rows, local.inverse[0]
        )
    sandwich, correction = corrected(problem, local, score_covariance)
    no_rivals = Minima.empty(theta)
    return Estimate(
        problem, theta, local, sandwich, converged, error, no_rivals, correction, score_covariance
    )


def _score_covariance_from_the_model(
    problem: Problem, objective: Objective, local: QuadraticApproximation
) -> ScoreCovariance | None:
    """Return the covariance of the rows' gradients if the model says how rows depend, or None."""
    theta = local.at.theta
    between_draws, with_rows = local.at.terms
    contamination = problem.contamination
    mass = 1 - float(contamination.share(theta))
    explained = float(np.clip(with_rows / max(between_draws, TINY), _LEAST_EXPLAINED, 1))
    covariances = objective.criterion.model_score_covariances(
        contamination.without_share(theta), mass, explained
    )
    if covariances is None:
        return None
    dependent, independent = (each[: len(theta), : len(theta)] for each in covariances)
    return ScoreCovariance(dependent, independent, local.n, np.inf, [])


def _pilot_loss(problem: Problem) -> Objective | None:
    """Return the loss on the pilot where it can save passes over the rows, and else None."""
    if problem.rows.size <= MANY_ROWS or problem.rule.asked is False:
        return None
    pilot = problem.pilot_objective()
    return pilot if pilot and not pilot.roughness and not problem.space.integer.any() else None


def _with_integer_values(estimate: Estimate) -> Estimate:
    """Return the estimate with any integer parameters' plausible values as ``integer_minima``.

    They replace its rivals. It has not converged if one of them is clearly better than theta.
    """
    integer = estimate.problem.space.integer
    if not integer.any():
        return estimate
    single = estimate.take(0)
    function = as_function(estimate.problem.objective())
    assert single.calibration
    value = single.local.at.value
    depth = (LOG_THOUSAND + 1) / single.calibration.alpha
    inverse = single.local.inverse if single.local.determined else None
    steps = lattice.flood(function, single.theta, value, integer, depth, inverse)
    steps = steps._replace(values=steps.values - value)
    converged = estimate.converged & (steps.values.min() > -depth / 4)  # two errors away
    return replace(
        estimate,
        integer_minima=steps,
        rivals=take_each(estimate.rivals, np.s_[:, :0]),
        converged=converged,
    )
