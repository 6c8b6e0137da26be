"""The minimiser of the loss on all the rows, and its uncertainty."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import take_each
from mmd_scale.engine.estimation.estimate import LOG_THOUSAND, Estimate, Part
from mmd_scale.engine.estimation.fixed_points import fixed_points
from mmd_scale.engine.estimation.multilevel.solving import penalised_estimate
from mmd_scale.engine.estimation.search import (
    Refined,
    as_function,
    refine,
    search,
    without_contamination,
)
from mmd_scale.engine.estimation.small_sample import corrected
from mmd_scale.engine.problem import MANY_ROWS, Problem
from mmd_scale.engine.simulation.exploring import explored
from mmd_scale.inference import lattice
from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.descent import Minima, distinct
from mmd_scale.inference.newton import QuadraticApproximation, polish
from mmd_scale.inference.surrogate import Surrogate, polish_in_few_passes
from mmd_scale.models.black_box import BlackBox
from mmd_scale.objectives.contamination import AllowedFor, Uncontaminated, least_clear_share
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.score_table import scorer
from mmd_scale.objectives.variance import ScoreCovariance
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array, Loss


def estimate(problem: Problem) -> Estimate:
    """Return the estimate of a problem that is not stacked."""
    ((_, found),) = estimate_groups(problem)
    return found.take(0)


def estimate_groups(problem: Problem) -> Iterator[Part]:
    """Yield every group's estimate: a search on few points, and then Newton steps on all.

    Groups come in several parts where some need finer numerics than others.
    """
    if isinstance(problem.model, ScoresRegression):
        if problem.model.specification.penalties:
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
    needed = shares > least_clear_share(problem.small_objective().n)
    groups = np.flatnonzero(~needed)
    for some, found in _plain(problem, minima, groups):
        clean = 1 - found.explained <= least_clear_share(found.local.n)
        needed[groups[some[~clean]]] = True
        if clean.any():
            yield groups[some[clean]], found if clean.all() else found.take(clean)
    groups = np.flatnonzero(needed)
    if len(groups):
        parts = _from_minima(problem.take(groups), take_each(minima, groups))
        yield from ((groups[some], found) for some, found in parts)


def _plain(problem: Problem, minima: Minima, groups: Array) -> Iterator[Part]:
    """Yield some groups' estimates without any contamination, from their minima with it."""
    if len(groups):
        plain = replace(problem.take(groups), contamination=Uncontaminated())
        yield from _from_minima(plain, without_contamination(plain, take_each(minima, groups)))


def _from_minima(problem: Problem, minima: Minima) -> Iterator[Part]:
    """Yield every group's estimate on all the rows, from the minima of a search on few."""
    for refined in refine(problem, minima.thetas[:, 0]):
        found, own = _polished(refined), take_each(minima, refined.groups)
        if not problem.small:
            found, own = _ranked_on_all_rows(problem, found, own)
        if problem.summary:
            found = _with_a_fine_summary(found)
        own = own._replace(values=own.values - own.values[:, :1])
        yield refined.groups, _with_steps(replace(found, rivals=take_each(own, np.s_[:, 1:])))


def bounded(found: Estimate) -> Estimate:
    """Return one group's estimate, ``within_bounds``."""
    if found.problem.contamination.share(found.theta) >= 0:
        return found
    ((_, moved),) = within_bounds(found.take(None))
    return moved.take(0)


def within_bounds(found: Estimate) -> Iterator[Part]:
    """Yield the groups as they are, or with a negative contamination set to 0 and fitted again.

    The contamination keeps the standard error that it had when free.
    """
    contamination = found.problem.contamination
    if not (negative := contamination.share(found.theta) < 0).all():
        yield np.flatnonzero(~negative), found.take(~negative) if negative.any() else found
    if not negative.any():
        return
    found = found.take(negative)
    problem, held = found.problem, contamination.coordinate(found.theta.shape[1])
    start, movable = contamination.clipped(found.theta), found.local.movable & ~held
    if problem.model.metric != "response":  # no other parameter depends on the contamination
        yield np.flatnonzero(negative), replace(found, theta=start)
        return
    loss: Loss = problem.objective()
    if (pilot := _pilot(problem)) and np.abs(start - found.theta).max() < 0.05:
        loss = Surrogate.around(found.local.take(0), pilot)
    elif problem.small or not problem.objective().criterion.closed:
        function = as_function(problem.small_objective(), np.arange(len(start)))
        free = QuadraticApproximation(found.local.at, movable, found.local.n)
        inverse = np.where(free.determined[:, None, None], free.inverse, np.eye(len(held)))
        integer = problem.space.integer
        start = lattice.minimise(
            function, start, integer, movable, inverse, 1e-10, iterations=60
        ).thetas
    theta, local, converged = polish(loss, start, movable)
    error = found.error + found.sandwich * np.outer(held, held)
    sandwich, correction = corrected(problem, local, found.spread)
    changes = {"converged": converged, "error": error, "small_sample": correction}
    yield (
        np.flatnonzero(negative),
        replace(found, theta=theta, local=local, sandwich=sandwich, **changes),
    )


def _ranked_on_all_rows(
    problem: Problem, first: Estimate, minima: Minima
) -> tuple[Estimate, Minima]:
    """Finish up to three minima of one group, which are too close for a subsample to rank."""
    (thetas,), (values,), _ = minima
    close = np.flatnonzero(values - values[0] < 0.1 * abs(values[0]))[1:3]
    found = [first, *(_finished(problem, thetas[[place]]) for place in close)]
    for place, each in zip([0, *close], found, strict=True):
        thetas[place] = each.theta[0]
        values[place] = values[0] + each.local.at.value[0] - first.local.at.value[0]
    return min(found, key=lambda each: each.local.at.value[0]), distinct(minima)


def _with_a_fine_summary(found: Estimate) -> Estimate:
    """Return the estimate again, if its summary is too coarse for the posterior's alpha."""
    problem = found.problem
    needed = problem.alpha or (found.calibration or Calibration(problem.rows.count)).alpha
    finer = problem.good_for(needed)
    return found if finer is problem else _finished(finer, found.theta)


def _finished(problem: Problem, theta: Array) -> Estimate:
    (refined,) = refine(problem, theta)
    return _polished(refined)


def _polished(refined: Refined) -> Estimate:
    """Return the estimate after Newton steps on all the rows, as yet without rivals."""
    _, problem, theta, guide, error = refined
    objective, integer = problem.objective(), problem.space.integer
    if integer.any() and not problem.small:
        theta = lattice.minimise(as_function(objective), theta, integer).thetas
    if (pilot := _pilot(problem)) and (half := problem.pilot_objective(slice(None, None, 2))):
        one, near, ended = polish_in_few_passes(objective, pilot, half, theta[0], ~integer)
        theta, local, converged = one[None], near.take(None), np.array([ended])
    elif problem.small and not objective.roughness:  # the guide is the loss itself
        theta, local, converged = polish(objective, theta, ~integer, known=guide)
    else:
        theta, local, converged = polish(objective, theta, ~integer, guide)
    spread = None if problem.stacked else _of_the_model(problem, objective, local.take(0))
    if not problem.variance.plain:
        whole = problem.every_row()
        spread = problem.variance.measured(scorer(whole, theta[0]), whole.rows, local.inverse[0])
    sandwich, correction = corrected(problem, local, spread)
    none = Minima(theta[:, None][:, :0], theta[:, :0], converged[:, None][:, :0])
    return Estimate(problem, theta, local, sandwich, converged, error, none, correction, spread)


def _of_the_model(
    problem: Problem, objective: Objective, local: QuadraticApproximation
) -> ScoreCovariance | None:
    """Where the model itself says how its rows depend on each other."""
    theta, (a, b), share = local.at.theta, local.at.terms, problem.contamination
    mass, kept = 1 - float(share.share(theta)), float(np.clip(b / max(a, 1e-300), 0.05, 1))
    if (found := objective.criterion.own_spread(share.own(theta), mass, kept)) is None:
        return None
    own, plain = (each[: len(theta), : len(theta)] for each in found)
    return ScoreCovariance(own, plain, local.n, np.inf, [])


def _pilot(problem: Problem) -> Objective | None:
    """Where it can save passes."""
    if problem.rows.size <= MANY_ROWS or problem.rule.asked is False:
        return None
    pilot = problem.pilot_objective()
    return pilot if pilot and not pilot.roughness and not problem.space.integer.any() else None


def _with_steps(found: Estimate) -> Estimate:
    """Return the estimate with the plausible values of any whole numbers, which are its rivals."""
    if not (integer := found.problem.space.integer).any():
        return found
    one, function = found.take(0), as_function(found.problem.objective())
    assert one.calibration
    value, depth = one.local.at.value, (LOG_THOUSAND + 1) / one.calibration.alpha
    inverse = one.local.inverse if one.local.determined else None
    steps = lattice.flood(function, one.theta, value, integer, depth, inverse)
    steps = steps._replace(values=steps.values - value)
    converged = found.converged & (steps.values.min() > -depth / 4)  # two errors away
    return replace(
        found, steps=steps, rivals=take_each(found.rivals, np.s_[:, :0]), converged=converged
    )
