"""The search for the loss's minima on few points, and the refinement of a model's numerics.

Every array has a first axis of groups, and no group's result depends on the others.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, diagonal, first_places, pick, times_vector
from mmd_scale.data.rows import Block, Rows
from mmd_scale.errors import Refusal
from mmd_scale.inference.descent import Minima, adam, best_first, distinct
from mmd_scale.inference.lattice import minimise
from mmd_scale.inference.newton import QuadraticApproximation, measure
from mmd_scale.models.base import LossModel, least_places
from mmd_scale.models.clusters import clusters
from mmd_scale.objectives.contamination import Contaminated, least_clear_share
from mmd_scale.objectives.objective import Objective
from mmd_scale.problems.problem import Problem
from mmd_scale.types import Array, Function

_SCREENING_ROWS = 1024  # which rank the candidates well enough to choose a few
_EXPENSIVE = 1000  # nanoseconds for one row and one theta, from which a descent takes a second
_LEFT_OUT = 1e-4  # of the closeness of the law's own rows, under which a row counts as left out
_REARRANGEMENTS = 3  # each frees one component of a mixture, and a fourth has not been seen to help
_NOISE = 3.0  # fitting noise lowers the loss by up to this many times its size, over n
# A minimum whose loss is higher by this much over n holds under a millionth of the posterior.
_HOPELESS = 15.0
# Hints are the minima that the candidates led to at another bandwidth. The candidates are tried
# again unless the best explains this share of the rows, so that the rest can hold no better fit.
_MOST = 0.7
_TOLERANCE = 1e-10  # of the loss, at which a descent ends
_ROUGH = 0.01  # standard errors from the minimum, which is less than a coarse rule's own error
_TO_THE_BOTTOM = 40  # iterations, after which BFGS is near the bottom of its valley
# The most iterations for a law that is slow to lay out. A descent on a finer rule starts near its
# end, and gets as many, or a quarter for such a law.
_EXPENSIVE_ITERATIONS = 100
_TUNING_STARTS = 3  # the best ones, to which a coarse rule is fitted
_ROWS_TO_A_PARAMETER = 40  # on which starts are screened, at the least
_LEAST_COMPONENT = 3  # rows. Fewer that one minimum leaves out may be stray ones.
_LEAST_CURVATURE = 0.05  # of the median one, so that no first step is 20 times a typical one


def as_function(objective: Objective, groups: Array | None = None) -> Function:
    """Return the loss and its gradient as descents take them. ``groups`` has each start's group."""
    if groups is None:
        return lambda thetas, _: objective.gradient(thetas)
    return lambda thetas, starts: objective.take(groups[starts]).gradient(thetas)


def search(
    problem: Problem, iterations: int = 200, tolerance: float = _TOLERANCE
) -> tuple[Problem, Minima]:
    """Return the problem with a rough tuning, and each group's distinct minima, best first."""
    if problem.loss_model.starts_at_the_minimum:
        hinted = problem.model.space.from_user(problem.loss_model.hints[0])
        objective = problem.small_objective()
        terms = objective.terms(hinted)
        a, b = terms[..., 0]
        thetas = problem.contamination.joined(hinted, 1 - b / a)
        losses = objective.loss(thetas, terms)[0]
        return problem, Minima(thetas[None], losses[None], np.ones((1, 1), bool))
    problem = replace(problem, model=problem.loss_model.approached(problem.rows.subsample, adam))
    model = problem.loss_model
    starts = _starts(problem)
    iterations = min(iterations, _EXPENSIVE_ITERATIONS) if model.is_expensive else iterations
    if not model.numerics.random:  # a coarse rule serves to find the valley
        problem = problem.tuned(starts[:, :_TUNING_STARTS], -1)
    problem, starts = _screened(problem, starts, iterations)
    minima = _minima(problem, starts, _enough(problem, tolerance), iterations=iterations)
    if problem.contamination.estimated:
        minima = _inclusive(problem, minima)
    return problem, _rearranged(problem, minima)


def _screened(problem: Problem, starts: Array, iterations: int) -> tuple[Problem, Array]:
    """Return the problem and the two best ends of descents on few rows, where rows cost much.

    Otherwise the problem and the starts stay as they are.
    """
    rows = max(_SCREENING_ROWS // 2, _ROWS_TO_A_PARAMETER * starts.shape[2])
    if problem.rows.size <= rows or problem.rows.cleaner.packing or not _is_expensive(problem):
        return problem, starts
    few = replace(problem, rows=Rows.of_block(Block(problem.rows.subsample[..., :rows, :])))
    rough = _minima(few, starts, _TOLERANCE**0.5, iterations=min(iterations, _TO_THE_BOTTOM))
    starts = np.where(np.isfinite(rough.values)[..., None], rough.thetas, np.nan)[:, :2]
    return problem.tuned(starts, -1 if problem.model.numerics.levels else 0), starts


def without_contamination(problem: Problem, minima: Minima) -> Minima:
    """Return the minima of a problem that has no contamination, from those with one.

    A rival that leaves many rows unexplained has no counterpart there.
    """
    shares = Contaminated().share(minima.thetas)
    rows = problem.small_objective().n
    usable = np.isfinite(minima.values) & (shares <= least_clear_share(rows))
    starts = np.where(usable[..., None], minima.thetas[..., :-1], np.nan)
    tolerance = _TOLERANCE / 1e4  # a descent from so near ends too soon
    return _minima(problem, starts, _enough(problem, tolerance))


def _enough(problem: Problem, tolerance: float) -> float:
    """Return the tolerance, or a looser one where ``refine`` will descend again on a finer rule."""
    numerics = problem.model.numerics
    if not numerics.levels or numerics.random or problem.space.integer.any():
        return tolerance
    return max(tolerance, _ROUGH**2 / problem.rows.count)


def _is_expensive(problem: Problem) -> bool:
    return problem.objective().criterion.cost > _EXPENSIVE


def _starts(problem: Problem) -> Array:
    """Return each group's starts, of shape (groups, starts, p), with NaN in empty places.

    They are the best of any hints, of the candidates from all the rows, and of those from each
    cluster.
    """
    model = problem.loss_model
    sample = problem.sample
    every_start = []
    best_loss = np.zeros(len(sample))
    unexplained = np.ones(len(sample), bool)

    def add(groups: Array, thetas: Array) -> None:
        every_start.append(np.full((len(sample), *thetas.shape[1:]), np.nan))
        every_start[-1][groups] = thetas

    if model.hints:
        shape = len(sample), -1, model.space.size
        hints = np.hstack([model.space.from_user(each).reshape(shape) for each in model.hints])
        scored = _scored(problem, hints)
        every_start.append(_at(scored.thetas, least_places(scored.losses, len(model.hints))))
        best_loss = scored.losses.min(axis=1, initial=0)
        unexplained = ~(scored.explained[:, 0] > _MOST)
    if unexplained.any():
        unexplained_problem = problem.take(unexplained)
        candidates = unexplained_problem.loss_model.candidates_by_group(unexplained_problem.sample)
        scored = _scored(unexplained_problem, candidates)
        promising = unexplained_problem.loss_model.promising(scored.thetas, scored.losses)
        add(unexplained, _at(scored.thetas, promising))
        best_loss[unexplained] = np.minimum(
            best_loss[unexplained], scored.losses.min(axis=1, initial=0)
        )
    # A law that explains only a share s of the rows has a loss of at least minus s squared.
    least_squared_share = -best_loss - _HOPELESS / problem.rows.count
    # A loss with kinks has many shallow minima, among which every start counts.
    tries_every_cluster = problem.all_minima or not model.units.kernel.smooth
    if model.starts_on_clusters:
        for near in clusters(sample[:, :_SCREENING_ROWS]):
            large_enough = near.mean(axis=1) ** 2 > least_squared_share
            hopeful = near.any(axis=1) & (tries_every_cluster | (large_enough & unexplained))
            if hopeful.any():
                add(hopeful, _from_cluster(problem.take(hopeful), near[hopeful]))
    starts = np.hstack(every_start)
    valid = np.isfinite(starts).all(axis=2)
    without_start = ~valid.any(axis=1)
    if without_start.any():
        raise _no_start(model, without_start)
    return pick(starts, first_places(valid, starts.shape[1])[0])


def _no_start(model: LossModel, groups: Any) -> Refusal:
    return Refusal(
        f"the {model.name} model gives no valid start for this data: most rows may lie outside "
        "its support. Check the model and its fixed values",
        groups=groups,
    )


def _from_cluster(problem: Problem, near: Array) -> Array:
    """Return the best candidates from the rows in each group's mask."""
    rows = pick(problem.sample, first_places(near, near.shape[1])[0])
    counts = near.sum(axis=1)
    by_size = []
    for count in np.unique(counts):
        alike = counts == count
        thetas_of_size = problem.loss_model.take(alike).candidates_by_group(rows[alike, :count])
        by_size.append((alike, thetas_of_size))
    candidates = np.full((len(rows), *by_size[0][1].shape[1:]), np.nan)
    for alike, thetas_of_size in by_size:
        candidates[alike] = thetas_of_size
    thetas, losses, _ = _scored(problem, candidates)
    return _at(thetas, problem.loss_model.promising(thetas, losses))


class Scored(NamedTuple):
    """Candidates with their ``losses``, and the share of the rows that each has ``explained``.

    Each of the ``thetas`` includes the contamination that suits it best, if that is estimated.
    """

    thetas: Array
    losses: Array
    explained: Array


def _scored(problem: Problem, candidates: Array) -> Scored:
    """Return candidates (groups, candidates, p) scored on the subsample's first rows."""
    contamination = problem.contamination
    objective = problem.objective()
    sample = problem.rows.subsample[..., :_SCREENING_ROWS, :]
    terms = (
        objective.criterion.sums_by_group(candidates, sample, None, gradient=False)
        / sample.shape[-2]
    )
    thetas = contamination.joined(candidates, contamination.best_share(*terms[..., 0]))
    explained = terms[1, ..., 0] / np.maximum(terms[0, ..., 0], TINY)
    return Scored(thetas, objective.loss(thetas, terms)[0], explained)


def _at(thetas: Array, places: Array) -> Array:
    """Return each group's thetas at some places, with NaN where the place is -1."""
    return np.where(places[..., None] < 0, np.nan, pick(thetas, places))


def _rearranged(problem: Problem, minima: Minima) -> Minima:
    """Return the minima with those from starts that the best one suggests.

    No stacked model has any such starts.
    """
    model = problem.loss_model
    contamination = problem.contamination
    for _ in range(_REARRANGEMENTS):
        best = minima.thetas[0, 0]
        candidates = model.rearranged(contamination.without_share(best), problem.sample[0])
        if not len(candidates):
            break
        thetas, losses, _ = _scored(problem, candidates[None])
        rearranged = _minima(problem, _at(thetas, least_places(losses, model.tries)), _TOLERANCE)
        both = Minima(*map(np.hstack, zip(minima, rearranged, strict=True)))
        minima = _inclusive(problem, distinct(both))
        if (minima.thetas[0, 0] == best).all():
            break
    return minima


def _inclusive(problem: Problem, minima: Minima) -> Minima:
    """Return the minima less those that tie with another but leave out more rows.

    Minima tie if their losses differ only by noise.
    A component of 2% lowers the loss by only 0.02 squared, and so may splitting a large one.
    """
    best = minima.values[:, :1]
    sample = problem.sample
    tied = minima.values - best <= _NOISE * np.abs(best) / sample.shape[1]
    left_out = np.full(tied.shape, np.inf)
    objective = problem.objective()
    tied = tied & (tied.sum(axis=1, keepdims=True) > 1)
    for k, place in np.argwhere(tied):
        terms = objective.take(k).row_terms(minima.thetas[k, place], sample[k], gradient=False)
        a, g = terms[..., 0]
        left_out[k, place] = (g < _LEFT_OUT * a).sum()
    worse = tied & (left_out >= left_out.min(axis=1, keepdims=True) + _LEAST_COMPONENT)
    return best_first(minima._replace(values=np.where(worse, np.inf, minima.values)))


def _minima(
    problem: Problem,
    starts: Array,
    tolerance: float,
    inverse: Array | None = None,
    iterations: int = 200,
) -> Minima:
    """Return the distinct ends of descents. ``inverse`` is a guess at each group's inverse H."""
    objective = problem.small_objective()
    integer = problem.space.integer
    if inverse is None and objective.criterion.closed:
        # BFGS would take as many steps as there are parameters to learn the Hessian.
        no_steps = np.empty((len(starts), 0, len(integer)))
        inverse = _stiffened_inverse(objective.curvature(starts[:, 0], no_steps).hessian)
    groups, places = np.nonzero(np.isfinite(starts).all(axis=2))
    minima = minimise(
        as_function(objective, groups),
        starts[groups, places],
        integer,
        inverse=None if inverse is None else inverse[groups],
        tolerance=tolerance,
        races=groups,
        metric=lambda thetas, some: objective.take(groups[some]).metric(thetas),
        iterations=iterations,
    )
    shape = starts.shape[:2]
    ends = Minima(np.zeros(starts.shape), np.full(shape, np.inf), np.zeros(shape, bool))
    canonical = minima._replace(thetas=problem.canonical(minima.thetas))
    for field, values in zip(ends, canonical, strict=True):
        field[groups, places] = values
    without_minimum = ~np.isfinite(ends.values).any(axis=1)
    if without_minimum.any():
        raise _no_start(problem.loss_model, without_minimum)
    return distinct(ends)


def _stiffened_inverse(hessians: Array) -> Array:
    """Return inverses that are positive definite, also at a start where the loss curves down."""
    values, axes = np.linalg.eigh(np.nan_to_num(hessians))
    least = _LEAST_CURVATURE * np.median(np.abs(values), axis=1, keepdims=True) + 1e-100
    return (axes / np.maximum(np.abs(values), least)[:, None]) @ axes.mT


class Refined(NamedTuple):
    """Some ``groups`` whose numerics are equally fine, with their problem and its minimiser.

    ``local`` is the loss on few points around it, and ``error`` the covariance of what numerical
    error is left.
    """

    groups: Array
    problem: Problem
    theta: Array
    local: QuadraticApproximation
    error: Array


def refine(problem: Problem, theta: Array) -> Iterator[Refined]:
    """Yield the groups in parts, each once its numerics are fine enough or can be no finer.

    They are fine enough when their error hardly moves the estimate. ``theta`` has each group's
    rough minimiser, from which the descent on each finer rule starts.
    """
    movable = ~problem.space.integer
    numerics = problem.model.numerics
    groups = np.arange(len(theta))
    inverse = None
    error = np.zeros((*theta.shape, len(movable)))
    for level in range(numerics.levels + 1):
        problem = problem.tuned(theta[:, None], level)
        if numerics.levels and movable.all():  # with whole numbers, Newton's steps do that
            iterations = _EXPENSIVE_ITERATIONS // (4 if problem.loss_model.is_expensive else 1)
            theta = _minima(problem, theta[:, None], _TOLERANCE / 100, inverse, iterations).thetas[
                :, 0
            ]
        local = measure(problem.small_objective(), theta, movable)
        local = local.with_score_covariance(local.at.score_covariance, problem.rows.count)
        unfinished = np.zeros(len(theta), bool)
        measurable = local.determined | numerics.random
        replicates = problem.loss_model.replicates() if measurable.any() else []
        if replicates:
            gradients = np.array(
                [_gradient(problem, each, theta) for each in [problem.loss_model, *replicates]]
            )
            shifts = times_vector(local.inverse, numerics.errors(gradients)).swapaxes(0, 1)
            error = np.where(measurable[:, None, None], shifts.mT @ shifts / len(replicates), error)
            large = local.in_errors(np.sqrt(diagonal(error))) >= numerics.tolerated
            unfinished = local.determined & large & (level < numerics.levels)
        done = ~unfinished
        if done.any():
            yield Refined(
                groups[done], problem.take(done), theta[done], local.take(done), error[done]
            )
        if not unfinished.any():
            return
        groups, problem, theta = groups[unfinished], problem.take(unfinished), theta[unfinished]
        inverse, error = local.inverse[unfinished], error[unfinished]


def _gradient(problem: Problem, model: LossModel, theta: Array) -> Array:
    """Return the loss's gradient at theta, with ``model`` in place of the problem's own."""
    other = replace(problem, model=model)
    objective = other.objective()
    # A subsample's own kinks would pass for the model's error.
    use_all = objective.cheap or (objective.roughness and objective.exact)
    return (objective if use_all else other.small_objective()).gradient(theta)[1]
