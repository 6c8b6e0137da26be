"""The search for the loss's minima on few points, and the refinement of a model's numerics."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.api.problem import Problem
from mmd_scale.inference.descent import Function, Minima, adam, distinct
from mmd_scale.inference.lattice import minimise
from mmd_scale.inference.newton import Local, measure
from mmd_scale.models.base import Model
from mmd_scale.models.simulated import Scored
from mmd_scale.objectives.objective import Objective
from mmd_scale.objectives.score import score_gradient
from mmd_scale.types import Array


def as_function(objective: Objective) -> Function:
    return lambda thetas, _: objective.gradient(thetas)


def canonical(problem: Problem, thetas: Array) -> Array:
    p = problem.model.space.size
    return np.hstack([problem.model.canonical(thetas[:, :p]), thetas[:, p:]])


def search(problem: Problem) -> tuple[Problem, Minima]:
    """The distinct minima, best first, from starts on all the rows and on each cluster."""
    model, sample = problem.model, problem.rows.subsample
    if isinstance(model, Scored):
        rng, scored = np.random.default_rng([model.frame.seed, 0x5C]), model
        found = adam(lambda theta: score_gradient(scored, sample, theta, rng), model.anchor)
        problem = replace(problem, model=model.tuned(found[None], 0))
    groups = [problem.model.candidates(view) for view in model.views(sample)]
    starts = np.concatenate([_best(problem, group) for group in groups if len(group)] or groups)
    if not len(starts):
        raise ValueError(
            f"the {model.name} model gives no valid start for this data: most rows may lie outside "
            "its support. Check the model and its fixed values"
        )
    if model.levels and not model.random:
        problem = replace(problem, model=model.tuned(starts[:3, : model.space.size], -1))
    return problem, _minima(problem, starts, 1e-10)


def _best(problem: Problem, thetas: Array) -> Array:
    """The most promising candidates, each with the contamination that suits it."""
    if len(thetas) == 1 and not problem.contaminated:
        return thetas
    sample = problem.rows.subsample[:1024]
    a, b = problem.objective().criterion.sums(thetas, sample, None, False)[..., 0] / len(sample)
    w = np.clip(b / np.maximum(a, 1e-300), 0.05, 1.0) if problem.contaminated else np.ones(len(a))
    values = w * w * a - 2 * w * b
    order = np.argsort(values, kind="stable")[: min(problem.model.tries, np.isfinite(values).sum())]
    return (np.column_stack([thetas, 1 - w]) if problem.contaminated else thetas)[order]


def _minima(
    problem: Problem, starts: Array, tolerance: float, local: Local | None = None
) -> Minima:
    function, integer = as_function(problem.small_objective()), problem.space.integer
    inverse = None if local is None or local.loose.any() else local.inverse
    found = minimise(function, starts, integer, None, inverse, tolerance, race=True)
    return distinct(found._replace(thetas=canonical(problem, found.thetas)))


def refine(problem: Problem, theta: Array) -> tuple[Problem, Array, Local, Array]:
    """Refine the model until its error hardly moves the estimate.

    Returns the minimiser, the small loss around it, and the covariance of what error is left.
    """
    movable, p = ~problem.space.integer, problem.model.space.size
    local, error = None, np.zeros((len(theta),) * 2)
    for level in range(problem.model.levels + 1):
        if problem.model.levels:
            problem = replace(problem, model=problem.model.tuned(theta[None, :p], level))
            theta = _minima(problem, theta[None], 1e-12, local).thetas[0]
        small = problem.small_objective()
        local = replace(measure(small, theta, movable), n=problem.rows.n)
        if not (others := problem.model.replicates()):
            break
        slopes = np.array([_gradient(problem, model, theta) for model in [problem.model, *others]])
        shifts = (
            slopes - (slopes.mean(axis=0) if problem.model.random else slopes[0])
        ) @ local.inverse
        error = shifts.T @ shifts / len(others)
        if local.in_errors(np.sqrt(np.diag(error))) < (0.25 if problem.model.random else 0.02):
            break
    assert local is not None
    return problem, theta, local, error


def _gradient(problem: Problem, model: Model, theta: Array) -> Array:
    other = replace(problem, model=model)
    objective = other.objective()
    # A subsample's own kinks would pass for the model's error.
    use_all = objective.cheap or (objective.roughness and not model.random)
    return (objective if use_all else other.small_objective()).gradient(theta[None])[1][0]
