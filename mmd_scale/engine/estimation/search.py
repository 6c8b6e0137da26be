"""The search for the loss's minima on few points, and the refinement of a model's numerics."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Rows
from mmd_scale.engine.problem import Problem
from mmd_scale.inference.descent import Function, Minima, adam, distinct
from mmd_scale.inference.lattice import minimise
from mmd_scale.inference.newton import QuadraticApproximation, measure
from mmd_scale.models.base import Model
from mmd_scale.objectives.objective import Objective
from mmd_scale.types import Array

_SCREENING_ROWS = 1024  # which rank the candidates well enough to choose a few
_MANY_PARAMETERS = 40
_EXPENSIVE = 1000  # nanoseconds for one row and one theta
_LEFT_OUT = 1e-4  # a row is, if it is this much less close to the law than the law's own are
_REARRANGEMENTS = 3
_NOISE = 3.0  # fitting noise lowers the loss by up to so many times its size, over n


def as_function(objective: Objective) -> Function:
    return lambda thetas, _: objective.gradient(thetas)


def search(
    problem: Problem, iterations: int = 200, tolerance: float = 1e-10
) -> tuple[Problem, Minima]:
    """The distinct minima, best first, from starts on all the rows and on each cluster."""
    sample, iterations = (
        problem.rows.subsample,
        min(iterations, 100 if problem.model.is_expensive else 200),
    )
    problem = replace(problem, model=(model := problem.model.approached(sample, adam)))
    groups = [model.candidates(subset) for subset in model.subsets(sample)]
    starts = np.concatenate([_best(problem, group) for group in groups if len(group)] or groups)
    if model.hints:
        hinted = np.vstack([model.space.from_user(values) for values in model.hints])
        starts = (
            np.vstack([_best(problem, hinted), starts]) if len(starts) else _best(problem, hinted)
        )
    if not len(starts):
        raise ValueError(
            f"the {model.name} model gives no valid start for this data: most rows may lie outside "
            "its support. Check the model and its fixed values"
        )
    if not model.numerics.random:  # a coarse rule serves to find the valley
        problem = problem.tuned(starts[:3], -1)
    is_expensive = (
        problem.objective().criterion.cost > _EXPENSIVE and not problem.rows.cleaner.packing
    )
    if is_expensive and problem.rows.size > (
        count := max(_SCREENING_ROWS // 2, 40 * starts.shape[1])
    ):
        few = replace(problem, rows=Rows.of(sample[:count]))
        starts = _minima(few, starts, 1e-5, iterations=min(iterations, 40)).thetas[:2]
        problem = problem.tuned(starts, -1 if model.numerics.levels else 0)
    minima = _minima(problem, starts, tolerance, iterations=iterations)
    if problem.contamination.estimated and len(minima.values) > 1:
        minima = _inclusive(problem, minima)
    for _ in range(_REARRANGEMENTS):
        more = model.rearranged(problem.contamination.own(minima.thetas[0]), sample)
        if not len(more):
            break
        found = _minima(problem, _best(problem, more), 1e-10)
        before, minima = minima.thetas[0], _inclusive(problem, minima, found)
        if (minima.thetas[0] == before).all():
            break
    return problem, minima


def _inclusive(problem: Problem, *groups: Minima) -> Minima:
    """All the minima, less those that leave out more rows than one that is as good but for noise.

    A component of 2% lowers the loss by only 0.02 squared, and so may splitting a large one.
    """
    minima = distinct(Minima(*(np.concatenate(each) for each in zip(*groups, strict=True))))
    objective, sample = problem.small_objective(), problem.rows.subsample
    tied = minima.values - minima.values[0] < _NOISE * abs(minima.values[0]) / len(sample)
    tied[0] = True  # also where the loss is 0
    own = problem.contamination.own(minima.thetas[tied])
    terms = [objective.criterion.rows(theta, sample, False)[..., 0] for theta in own]
    left_out = np.array([(g < _LEFT_OUT * a).sum() for a, g in terms])
    kept = ~tied
    kept[tied] = left_out < left_out.min() + 3
    return Minima(*(a[kept] for a in minima))


def _best(problem: Problem, thetas: Array) -> Array:
    """The most promising candidates, each with the contamination that suits it."""
    contamination = problem.contamination
    if len(thetas) == 1 and not contamination.estimated:
        return thetas
    sample, objective = problem.rows.subsample[:_SCREENING_ROWS], problem.objective()
    terms = objective.criterion.sums(thetas, sample, None, False) / len(sample)
    thetas = contamination.joined(thetas, contamination.best_share(*terms[..., 0]))
    values = objective.loss(thetas, terms)[0]
    return thetas[problem.model.promising(thetas, values)]


def _minima(
    problem: Problem,
    starts: Array,
    tolerance: float,
    local: QuadraticApproximation | None = None,
    iterations: int = 200,
) -> Minima:
    objective, integer = problem.small_objective(), problem.space.integer
    is_expensive = len(integer) > _MANY_PARAMETERS or objective.criterion.cost > _EXPENSIVE
    if local is None and objective.criterion.closed and is_expensive:
        # BFGS would take as many steps to learn the Hessian, whose closed form needs no stencil.
        at = objective.curvature(starts[0], np.empty((0, len(integer))))
        local = QuadraticApproximation(
            at._replace(hessian=_stiffened(at.hessian)), ~integer, objective.n
        )
    inverse = None if local is None or local.undetermined.any() else local.inverse
    found = minimise(
        as_function(objective),
        starts,
        integer,
        None,
        inverse,
        tolerance,
        True,
        objective.metric,
        iterations,
    )
    return distinct(found._replace(thetas=problem.canonical(found.thetas)))


def _stiffened(hessian: Array) -> Array:
    """Positive definite, also at a start from which the loss curves down."""
    values, axes = np.linalg.eigh(hessian)
    return (axes * np.maximum(np.abs(values), 0.05 * np.median(np.abs(values)))) @ axes.T


def refine(problem: Problem, theta: Array) -> tuple[Problem, Array, QuadraticApproximation, Array]:
    """Refine the model until its error hardly moves the estimate.

    Returns the minimiser, the small loss around it, and the covariance of what error is left.
    """
    movable, numerics = ~problem.space.integer, problem.model.numerics
    local, error = None, np.zeros((len(theta),) * 2)
    for level in range(numerics.levels + 1):
        problem = problem.tuned(theta[None], level)
        if numerics.levels and movable.all():  # with whole numbers, Newton's steps do that
            theta = _minima(
                problem, theta[None], 1e-12, local, 25 if problem.model.is_expensive else 100
            ).thetas[0]
        small = problem.small_objective()
        if (local := measure(small, theta, movable)).n != problem.rows.count:
            local = replace(local, n=problem.rows.count)  # a copy decomposes H again
        if local.undetermined.any() or not (others := problem.model.replicates()):
            break
        slopes = np.array([_gradient(problem, model, theta) for model in [problem.model, *others]])
        shifts = numerics.errors(slopes) @ local.inverse
        error = shifts.T @ shifts / len(others)
        if local.in_errors(np.sqrt(np.diag(error))) < numerics.tolerated:
            break
    assert local is not None
    return problem, theta, local, error


def _gradient(problem: Problem, model: Model, theta: Array) -> Array:
    other = replace(problem, model=model)
    objective = other.objective()
    # A subsample's own kinks would pass for the model's error.
    use_all = objective.cheap or (objective.roughness and objective.exact)
    return (objective if use_all else other.small_objective()).gradient(theta[None])[1][0]
