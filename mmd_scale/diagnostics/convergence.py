"""Whether the estimate is a minimum, the only one, and as well determined as its errors say."""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import diagonal, pick, times_vector
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference import lattice
from mmd_scale.models.base import Law, Model
from mmd_scale.notes import Note, NotesByGroup, Severity, note
from mmd_scale.objectives.contamination import least_clear_share
from mmd_scale.objectives.objective import Objective
from mmd_scale.regression.model import Regression
from mmd_scale.regression.scores_metric import ScoresRegression, on_the_top_rung
from mmd_scale.regression.specification import ZERO
from mmd_scale.types import Array

# A fit is on a plateau, where the loss is flat, if it explains under this share of the rows.
_PLATEAU = 0.05
# So it is if its closeness to the rows is under this share of theirs to each other. That catches a
# narrow law on one row, which the first test can miss.
_DISTANT = 0.02
UNEXPLAINED = 0.05  # the share of outliers from which a scale is inflated by over 5%
FEW_EVENTS = 4  # effective rows, under which no correction brings the coverage to 93%
_PROBED = 8  # the most coordinates along which the loss is probed; each costs two values of it
# Two standard errors from the estimate, the loss must rise by between these multiples of what its
# Hessian predicts. Past either, the `trust` benchmark shows intervals that cover too little.
LEAST_RISE, MOST_RISE = 0.33, 3.0
LOOSE = 1.5  # a standard error in theta, at which a log scale's interval spans a factor of 350
_EXTREME = 5.0  # in theta: a shape is then within 1% of an end of its range, or over 150
_RIVAL_ODDS = 3.0  # log posterior odds of 20 to 1, within which another minimum is a serious rival
_RIVAL_ERRORS = 2.33  # a rival this many standard errors behind is the best in 1% of new samples
_NUMERICAL = 1.0  # the largest error of numerical integration without a note, in standard errors
# A law needs this many rows times the square of its parameters beyond two. Each of those trades
# against the others, along ridges that few rows cannot show.
_ROWS_FOR_SHAPES = 25


def faults(estimate: Estimate) -> NotesByGroup:
    """Yield a note for each group whose estimate is not a well-determined minimum."""
    problem, local = estimate.problem, estimate.local
    closeness = (
        problem.model.mean_kernel_between_rows(problem.sample)
        if isinstance(problem.model, Law)
        else 0.0
    )
    _, to_the_rows = local.at.terms.T  # the kernel's mean between a draw and a row
    distant = to_the_rows < _DISTANT * closeness
    plateau = (estimate.explained < _PLATEAU) | distant
    exact = noiseless(estimate)
    for k in np.flatnonzero(plateau | ~local.determined | ~estimate.converged).tolist():
        if plateau[k]:
            yield k, note("plateau")
        elif exact[k] and estimate.converged[k]:
            yield k, note("at-zero", name="the noise")
        elif estimate.converged[k] and _has_vanished(estimate, k):
            name = estimate.names(local.undetermined[k])
            falling = (estimate.theta[k, local.undetermined[k]] < 0).all()
            yield k, note("at-zero", name=name if falling else f"1 / {name}")
        elif not local.determined[k]:
            yield k, note("flat", names=estimate.names(local.undetermined[k]))
        else:
            yield k, note("not-converged", name=estimate.labels[np.abs(local.step[k]).argmax()])
    # Three whole numbers, as of an urn, have many far-apart sets that give nearly one law.
    integer = problem.space.integer
    if estimate.integer_minima and (
        integer.sum() > 2 or len(estimate.integer_minima.values) >= lattice.most_points(integer)
    ):
        yield 0, note("loose-integer", names=estimate.names(integer))


def noiseless(estimate: Estimate) -> Array:
    """Return which groups are exact fits, whose spread is only the error of arithmetic."""
    model = estimate.problem.model
    exact = model.noiseless if isinstance(model, ScoresRegression) else False
    return np.broadcast_to(exact, len(estimate.theta))


def _has_vanished(estimate: Estimate, k: int) -> bool:
    """Return whether group k's undetermined parameters have all gone to a limit of the family.

    Such a limit is a simpler model, as when a share of extra zeros is 0.
    """
    model = estimate.problem.model
    loose = estimate.local.undetermined[k]
    if not isinstance(model, Regression) or not loose.any():
        return False
    may_vanish = {model.family.vanishing}
    if model.specification.zeros == "inflated":
        may_vanish.add(ZERO.name)
    falling = estimate.theta[k, loose] < 0
    return all(
        label in may_vanish if falls else label == model.family.unbounded
        for label, falls in zip(estimate.labels[loose], falling, strict=True)
    )


def least_rows(model: Model) -> float:
    """Return the fewest rows from which a model's errors can be trusted."""
    if on_the_top_rung(model):  # whose t intervals need two degrees of freedom
        return _effective_size(model) + 1
    # Otherwise: three rows, and two more for each parameter to a response column.
    shapes = model.space.size - 2 if model.law is not None and model.d == 1 else 0
    return max(
        3 + 2 * _effective_size(model) / model.responses, _ROWS_FOR_SHAPES * max(shapes, 0) ** 2
    )


def _effective_size(model: Model) -> int:
    """Return the number of parameters, in which a fitted smooth has its degrees of freedom."""
    if not (isinstance(model, ScoresRegression) and model.smoothness):
        return model.space.size
    smooths = (smooth for each in model.predictors if each.design for smooth in each.design.smooths)
    columns = sum(len(smooth.columns) for smooth in smooths)
    return round(model.space.size - columns + sum(model.smoothness.values()))


def too_few(estimate: Estimate) -> NotesByGroup:
    """Yield a note for each group that has too few rows, or too few events."""
    model = estimate.problem.model
    count = estimate.local.n
    if any(each.code == "few-rows" for each in estimate.problem.notes):
        return
    if count < least_rows(model):
        size = _effective_size(model)
        what = "1 parameter" if size == 1 else f"{size} parameters"
        few = note("few-rows", count=count, what=what, more="")
        yield from ((k, few) for k in range(len(estimate.theta)))
    else:
        for k in np.flatnonzero(estimate.small_sample.rows < FEW_EVENTS).tolist():
            yield k, note("few-events")


def _rises(objective: Objective, theta: Array, moves: Array) -> Array:
    """Return the loss's rises at theta plus and minus the moves, of shape (2, groups, moves)."""
    values = objective.value(theta[:, None] + np.hstack([0 * moves[:, :1], moves, -moves]))
    return np.array(np.split(values[:, 1:] - values[:, :1], 2, axis=1))


def _slopes_and_curvatures(objective: Objective, theta: Array, moves: Array) -> tuple[Array, Array]:
    """Return the loss's first and second derivatives along each move, by central differences."""
    # A step is at most 0.001 in any coordinate, and at most a tenth of its move.
    fractions = np.minimum(1e-3 / np.abs(moves).max(axis=2), 0.1)
    steps = moves * fractions[..., None]
    _, gradients = objective.gradient(theta[:, None] + np.hstack([steps, -steps]))
    up, down = (np.vecdot(each, moves) for each in np.split(gradients, 2, axis=1))
    return (up + down) / 2, (up - down) / (2 * fractions)


def rises(estimate: Estimate) -> tuple[Array, Array]:
    """Return the probed coordinates, and the loss's rises over those of a parabola.

    The rises are two standard errors away on each side, of shape (2, groups, coordinates). Each is
    a ratio, which is 1 for a parabola. The coordinates are indices into theta, by group.
    """
    local = estimate.local
    theta = estimate.theta
    eligible = local.movable & ~estimate.problem.contamination.coordinate(theta.shape[1])
    errors = np.sqrt(np.abs(diagonal(estimate.sandwich)))
    probed = np.flatnonzero(eligible)[np.argsort(-errors[:, eligible], axis=1)[:, :_PROBED]]
    moves = 2 * pick(estimate.sandwich / errors[..., None], probed)
    moves = np.nan_to_num(moves / estimate.small_sample.widening[:, None, None], posinf=0, neginf=0)
    predicted = np.vecdot(moves @ local.at.hessian, moves)
    objective = estimate.problem.objective()
    if objective.cheap:
        gradient = local.at.gradient + times_vector(local.at.hessian, theta - local.at.theta)
        slopes, curvatures = times_vector(moves, gradient), predicted
    else:
        objective = estimate.problem.small_objective()  # which has slopes and curvatures of its own
        slopes, curvatures = _slopes_and_curvatures(objective, theta, moves)
    risen = _rises(objective, theta, moves) - np.array([slopes, -slopes])
    # A subsample says nothing of a rare level that it lacks, which the design's own check covers.
    return probed, np.where(curvatures > predicted / 4, risen / (curvatures / 2), 1.0)


def _at_an_end(estimate: Estimate) -> Array:
    """Return which coordinates are so extreme that the law no longer follows them.

    Their curvature is only noise. They are those for which a move of four standard errors or more,
    with the others held, lowers the log posterior by under 2. The test takes a pass, since a
    subsample may hold few of a rare event.
    """
    local = estimate.local
    stuck = (
        (np.abs(estimate.theta) > _EXTREME)
        & local.movable
        & (estimate.problem.model.law is not None)
    )
    for k in np.flatnonzero(stuck.any(axis=1)):
        of_group = estimate.take([k])
        lengths = 4 * np.sqrt(np.abs(np.diag(estimate.sandwich[k])))
        moves = np.diag(np.maximum(lengths, 1.0))[stuck[k]]
        # The scores' covariance is often singular here, which leaves no calibration.
        alpha = of_group.calibration.alpha if of_group.calibration else local.n
        risen = _rises(of_group.problem.objective(), of_group.theta, moves[None])
        stuck[k, stuck[k].copy()] = alpha * risen.min(axis=0)[0] < 2
    return stuck


def not_quadratic(estimate: Estimate) -> NotesByGroup:
    """Yield notes where the loss is not the parabola that the errors take it for.

    A large numerical error in the estimate gets a note here too.
    """
    problem, local = estimate.problem, estimate.local
    of_the_model = ~problem.contamination.coordinate(estimate.theta.shape[1])
    numerical_errors = estimate.in_errors(np.sqrt(diagonal(estimate.error)) * of_the_model)
    inexact = (numerical_errors > _NUMERICAL) & (not problem.model.numerics.random)
    for k in np.flatnonzero(inexact).tolist():
        yield k, note("numerical-error", size=numerical_errors[k])
    stuck = _at_an_end(estimate)
    for k in np.flatnonzero(stuck.any(axis=1)).tolist():
        yield k, note("not-quadratic", names=estimate.names(stuck[k]))
    if problem.objective().roughness or not (local.movable & of_the_model).any():
        return
    probed, ratios = rises(estimate)
    bad = ((ratios < LEAST_RISE) | (ratios > MOST_RISE)).any(axis=0)
    largest_variances = (LOOSE * estimate.small_sample.widening[:, None]) ** 2
    # Nearly collinear columns make coefficients loose, and leave the loss a parabola.
    loose = pick(diagonal(estimate.sandwich), probed) > largest_variances
    is_no_coefficient = probed >= problem.model.coefficient_count  # which come first in theta
    bad |= loose & is_no_coefficient
    for k in np.flatnonzero(bad.any(axis=1) & ~stuck.any(axis=1)).tolist():
        yield k, note("not-quadratic", names=estimate.names(probed[k, bad[k]]))


def remarks(estimate: Estimate) -> NotesByGroup:
    """Yield notes on a contamination of 0, on unexplained rows, and on rival minima."""
    contamination, explained = estimate.problem.contamination, estimate.explained
    if contamination.reported:
        for k in np.flatnonzero(contamination.share(estimate.theta) == 0).tolist():
            yield k, note("no-contamination")
    elif not contamination.estimated and estimate.problem.model.metric == "response":
        least = max(UNEXPLAINED, least_clear_share(estimate.local.n))
        for k in np.flatnonzero((explained >= _PLATEAU) & (explained < 1 - least)).tolist():
            yield k, note("unexplained", share=1 - explained[k])
    for k in np.flatnonzero(np.isfinite(estimate.rivals.values).any(axis=1)).tolist():
        rival = _rival(estimate.take(k))
        if rival:
            yield k, rival


def _rival(estimate: Estimate) -> Note | None:
    """Return the note on one group's other minima, if any is close."""
    if not estimate.calibration:
        return None
    close = estimate.close_rivals(estimate.calibration.alpha)
    if not len(close.values):
        return None
    # With a handful of rows even a law on one outlier could be best, and nobody would take it. So a
    # rival's excess loss must be under half of the kernel's mean between two draws of the law.
    between_draws, _ = estimate.local.at.terms
    could_be_best = estimate.could_be_best(close, _RIVAL_ERRORS)
    serious = (could_be_best & (close.values < between_draws / 2)).any()
    serious |= estimate.calibration.alpha * close.values.min() < _RIVAL_ODDS
    settled = estimate.converged and estimate.local.determined  # else a fault says why
    rival = note("rival-minimum")
    return rival._replace(severity=Severity.WARNING) if serious and settled else rival
