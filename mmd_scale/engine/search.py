"""The search for the loss's minima on few points, and the refinement of a model's numerics."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.engine.problem import Problem
from mmd_scale.inference.descent import Function, Minima, adam, distinct
from mmd_scale.inference.lattice import minimise
from mmd_scale.inference.newton import Local, measure
from mmd_scale.models.base import Model
from mmd_scale.objectives.objective import Objective
from mmd_scale.types import Array

_SCREENING_ROWS = 1024  # which rank the candidates well enough to choose a few


def as_function(objective: Objective) -> Function:
    return lambda thetas, _: objective.gradient(thetas)


def search(problem: Problem) -> tuple[Problem, Minima]:
    """The distinct minima, best first, from starts on all the rows and on each cluster."""
    sample = problem.rows.subsample
    problem = replace(problem, model=(model := problem.model.approached(sample, adam)))
    groups = [model.candidates(subset) for subset in model.subsets(sample)]
    starts = np.concatenate([_best(problem, group) for group in groups if len(group)] or groups)
    if not len(starts):
        raise ValueError(
            f"the {model.name} model gives no valid start for this data: most rows may lie outside "
            "its support. Check the model and its fixed values"
        )
    if not model.numerics.random:  # a coarse rule serves to find the valley
        problem = problem.tuned(starts[:3], -1)
    return problem, _minima(problem, starts, 1e-10)


def _best(problem: Problem, thetas: Array) -> Array:
    """The most promising candidates, each with the contamination that suits it."""
    contamination = problem.contamination
    if len(thetas) == 1 and not contamination.estimated:
        return thetas
    sample, objective = problem.rows.subsample[:_SCREENING_ROWS], problem.objective()
    terms = objective.criterion.sums(thetas, sample, None, False) / len(sample)
    thetas = contamination.joined(thetas, contamination.best_share(*terms[..., 0]))
    values = objective.loss(thetas, terms)[0]
    return thetas[
        np.argsort(values, kind="stable")[: min(problem.model.tries, np.isfinite(values).sum())]
    ]


def _minima(
    problem: Problem, starts: Array, tolerance: float, local: Local | None = None
) -> Minima:
    function, integer = as_function(problem.small_objective()), problem.space.integer
    inverse = None if local is None or local.undetermined.any() else local.inverse
    found = minimise(function, starts, integer, None, inverse, tolerance, race=True)
    return distinct(found._replace(thetas=problem.canonical(found.thetas)))


def refine(problem: Problem, theta: Array) -> tuple[Problem, Array, Local, Array]:
    """Refine the model until its error hardly moves the estimate.

    Returns the minimiser, the small loss around it, and the covariance of what error is left.
    """
    movable, numerics = ~problem.space.integer, problem.model.numerics
    local, error = None, np.zeros((len(theta),) * 2)
    for level in range(numerics.levels + 1):
        if numerics.levels:
            problem = problem.tuned(theta[None], level)
            theta = _minima(problem, theta[None], 1e-12, local).thetas[0]
        small = problem.small_objective()
        local = replace(measure(small, theta, movable), n=problem.rows.count)
        if not (others := problem.model.replicates()):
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
