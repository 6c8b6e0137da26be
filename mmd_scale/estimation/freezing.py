"""From a solution of the equations on normal scores to an ``Estimate``, whose metric is frozen.

A frozen metric no longer moves with theta, so the solution is the minimum of a loss, as later steps
expect. J is the covariance of the rows' gradients of that loss.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, diagonal, outer
from mmd_scale.estimation import lowest_rung, top_rung
from mmd_scale.estimation.dependent_rows import RowScores, within_one_cluster
from mmd_scale.estimation.estimate import Estimate, Findings
from mmd_scale.estimation.rejected import notes_on_uneven_weights, rejected_sets
from mmd_scale.estimation.roots import Solution
from mmd_scale.estimation.small_sample import SmallSampleCorrection
from mmd_scale.few_rows import LEAST_FREEDOM, t_widening
from mmd_scale.inference.descent import Minima
from mmd_scale.inference.newton import QuadraticApproximation
from mmd_scale.matrices import principal_root, sandwiched
from mmd_scale.objectives.variance import ScoreCovariance
from mmd_scale.problems.problem import Problem
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.sandwich import NO_LEVERAGE, Pooled
from mmd_scale.regression.scores_metric import LADDER, FixedPoint, Rung, ScoresRegression
from mmd_scale.types import Array, Curvature

# A sandwich has collapsed in a direction where its variance is under this share of the inverse
# information. A single event would give it far more.
_LEAST_OF_THE_MODEL = 0.01


class Penalties(NamedTuple):
    """What effects and smooths add to theta's errors.

    ``products`` is their priors' part of the sandwich's meat, as a ``Solution`` has the rows' part.
    ``covariance`` is added to theta's, chiefly for the uncertainty of their variances. ``freedom``
    is the degrees of freedom that the effects take. ``nested`` is how many of those, and of the
    coefficients, belong to a single cluster.
    """

    products: Array
    covariance: Array
    freedom: float
    nested: float


def estimate_on(
    problem: Problem,
    pilot: Equations,
    solution: Solution,
    rung: Rung,
    place: int | None,
    row_counts: Array,
    penalties: Penalties | None = None,
) -> Estimate:
    """Return the estimate on a rung, with its findings.

    ``place`` is the rung's index on the ladder, ``len(LADDER)`` for the top rung, or None if the
    user chose the width. ``row_counts`` has each group's numbers of impossible rows and of events.
    """
    notes, extra_covariance = rejected_sets(pilot, solution, rung)
    notes[0] += notes_on_uneven_weights(pilot, solution, rung)
    if rung.is_top:
        extra_covariance += top_rung.covariance_from_the_limits(pilot, solution, problem.rows.count)
    findings = np.empty(len(row_counts), object)
    for k, (impossible, events) in enumerate(row_counts):
        findings[k] = Findings(round(impossible), round(events), notes[k])
    problem = replace(problem, model=_frozen_model(pilot, solution, rung, place))
    penalties = penalties or _without_penalties(problem)
    local = _frozen_loss(problem, solution)
    sandwich, score_covariance = _sandwich(problem, pilot, solution, rung, local, penalties)
    estimated_shares = _estimated_shares(problem, sandwich, local)
    widening = _widening(problem, solution, score_covariance, estimated_shares)
    sandwich = sandwich * outer(widening, widening)
    size = solution.theta.shape[1]
    sandwich[:, :size, :size] += extra_covariance + penalties.covariance
    if rung.is_top and pilot.model.specification.censored:
        information = solution.information * problem.rows.count
        sandwich[:, :size, :size] += _without_events(sandwich[:, :size, :size], information)
    if problem.contamination.estimated:  # a count of no bad rows is no proof that there are none
        sandwich[:, size, size] = np.maximum(sandwich[:, size, size], problem.rows.count**-2.0)
    theta = local.at.theta
    return Estimate(
        problem,
        theta,
        local,
        sandwich,
        solution.converged,
        error=np.zeros(sandwich.shape),
        rivals=Minima.empty(theta),
        small_sample=SmallSampleCorrection(
            row_counts[:, 1], np.zeros(len(theta)), widening.max(axis=1)
        ),
        score_covariance=score_covariance,
        findings=findings,
    )


def _sandwich(
    problem: Problem,
    pilot: Equations,
    solution: Solution,
    rung: Rung,
    local: QuadraticApproximation,
    penalties: Penalties,
) -> tuple[Array, ScoreCovariance | None]:
    """Return the covariance of theta and any contamination, and J.

    J is None unless the rows are weighted, clustered or in serial order.
    """
    signs = np.r_[np.ones(solution.theta.shape[1]), -1.0]  # contamination falls as closeness rises
    influence = (signs[:, None] * solution.influence)[:, : local.at.theta.shape[1]]
    if problem.variance.plain:
        return sandwiched(influence, solution.products), None
    score_covariance = _score_covariance(
        problem, pilot, solution, rung, local, influence, penalties
    )
    sandwich = sandwiched(local.inverse, score_covariance.covariance) / problem.rows.count
    return sandwich, score_covariance


def _without_events(covariance: Array, information: Array) -> Array:
    """Return the covariance to add in directions of which only censored rows say anything.

    A level that has no event runs off until its rows' scores vanish, and its sandwich with them.
    The information shows how little is known there.
    """
    root = principal_root(information)
    variance_ratios, axes = np.linalg.eigh(root.mT @ covariance @ root)
    directions = np.linalg.pinv(root.mT) @ axes
    return (directions * (variance_ratios < _LEAST_OF_THE_MODEL)[:, None]) @ directions.mT


def _without_penalties(problem: Problem) -> Penalties:
    """Return the zero penalties of a plain regression, with its columns nested in clusters."""
    model = problem.scores_model
    nested = 0
    if model.slope_count > NO_LEVERAGE * problem.rows.count and not model.specification.function:
        nested = within_one_cluster(model, problem.rows)[0].sum()
    zeros = np.zeros((model.space.size, model.space.size))
    return Penalties(zeros, zeros, 0.0, nested)


def _score_covariance(
    problem: Problem,
    pilot: Equations,
    solution: Solution,
    rung: Rung,
    local: QuadraticApproximation,
    influence: Array,
    penalties: Penalties,
) -> ScoreCovariance:
    """Return J for weighted or dependent rows, from one pass."""
    # This takes a row's terms in the equations to minus the gradient of its loss.
    gradients = local.at.hessian @ influence
    theta = solution.theta
    count = problem.rows.count
    at = pilot.at(theta)
    compared = at.compared(theta)
    information = solution.information * problem.rows.total_weight
    pooled = Pooled.of(at, compared, at.terms(compared, rung), rung, information)
    grouped = problem.variance.grouped
    fitted_freedom = pilot.model.coefficient_count + penalties.freedom
    leverage_share = 1 - penalties.nested / max(fitted_freedom, 1)
    usual_leverage = 0.0 if grouped else fitted_freedom / count
    row_scores = RowScores(
        pilot.constructor,
        pilot.model,
        theta,
        rung,
        pooled,
        leverage_share,
        usual_leverage,
        -gradients,
    )
    score_covariance = problem.variance.measured(row_scores, problem.rows, local.inverse[0])
    if not grouped:  # the rows' own shares in the variance give the degrees of freedom
        score_covariance = score_covariance._replace(freedom=np.inf)
    from_priors = count * sandwiched(gradients[0, :, :-1], penalties.products)
    return score_covariance._replace(
        covariance=score_covariance.covariance + from_priors,
        independent=score_covariance.independent + from_priors,
    )


def _estimated_shares(problem: Problem, sandwich: Array, local: QuadraticApproximation) -> Array:
    """Return the share of each group's variances that rests on its rows' spread, as (groups, 1).

    That is all of them, unless the responses are counts whose mean sets their spread. Only what
    the sandwich has beyond the model's own variance is then an estimate.
    """
    model = problem.scores_model
    if not (model.mean_sets_the_spread and model.response_unit == 1 and problem.variance.plain):
        return np.ones((len(sandwich), 1))
    size = model.space.size
    of_the_model = diagonal(local.inverse)[:, :size] / problem.rows.count
    known_shares = of_the_model / (diagonal(sandwich)[:, :size] + TINY)
    return np.clip(1 - known_shares.mean(axis=1, keepdims=True), 0, 1)


def _widening(
    problem: Problem,
    solution: Solution,
    score_covariance: ScoreCovariance | None,
    estimated_shares: Array,
) -> Array:
    """Return each standard error's factor, a t quantile over the normal one: (groups, coordinates).

    The intervals of weighted or dependent rows have the ``score_covariance``'s widening already, so
    that part is divided out. No factor is under 1. By Satterthwaite's rule, the degrees of freedom
    grow as the ``estimated_shares`` of the variances fall.
    """
    model = problem.scores_model
    residual_freedom = problem.rows.count * solution.explained - model.coefficient_count
    # The two cuts around a rare class move together, so its few rows do not settle their errors.
    # All coordinates then take the degrees of freedom of the first predictor.
    places = np.multiply(model.predictor_places, not model.family.further_parts_shift)
    freedom = np.minimum(solution.freedom, residual_freedom[:, None])
    freedom = np.maximum(freedom, LEAST_FREEDOM) / (estimated_shares**2 + TINY)
    factors = np.pad(
        t_widening(freedom)[:, places],
        [(0, 0), (0, int(problem.contamination.estimated))],
    )
    return np.maximum(factors / (score_covariance.widening if score_covariance else 1.0), 1.0)


def _frozen_model(
    equations: Equations, solution: Solution, rung: Rung, place: int | None
) -> ScoresRegression:
    """Return the model with its metric frozen at a solution."""
    model = equations.model
    theta = solution.theta
    spread = lowest_rung.typical_spread(equations, theta, linked=model.name == "lognorm")
    width = LADDER[-1].width if rung.is_top else rung.width  # a flat kernel has none of its own
    bandwidth = spread if model.categorical else np.maximum(width * spread, model.family.discrete)
    fixed_point = FixedPoint(
        theta, solution.information, solution.influence, solution.explained, bandwidth
    )
    return model.changed(fixed_point=fixed_point, fitted_rung=rung, rung=place)


def _frozen_loss(problem: Problem, solution: Solution) -> QuadraticApproximation:
    """Return the loss of ``regression.frozen`` about the solution, with the model's own J."""
    contamination = problem.contamination
    groups, p = solution.theta.shape
    size = p + contamination.estimated
    explained = np.maximum(solution.explained, TINY)
    theta = contamination.joined(solution.theta, 1 - explained)
    mass = explained if contamination.estimated else np.ones(groups)
    hessian = np.zeros((groups, p + 1, p + 1))
    hessian[:, :p, :p] = mass[:, None, None] * solution.information
    hessian[:, p, p] = 2.0  # the second derivative of ``value`` in the mass
    hessian = hessian[:, :size, :size]
    terms = np.c_[np.ones(groups), explained]
    value = mass * (mass - 2 * explained)
    at = Curvature(theta, value, np.zeros(theta.shape), hessian, hessian, terms)
    return QuadraticApproximation.of(at, np.ones(size, bool), problem.rows.count, exact=True)
