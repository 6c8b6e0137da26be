"""Whether the estimate is a minimum, the only one, and as well determined as its errors say."""

from __future__ import annotations

import numpy as np

from mmd_scale.arrays import diagonal, pick, times_vector
from mmd_scale.engine.estimation.estimate import Estimate
from mmd_scale.inference import lattice
from mmd_scale.models.base import Model
from mmd_scale.notes import Note, NotesByGroup, Severity, note
from mmd_scale.objectives.contamination import least_clear_share
from mmd_scale.objectives.objective import Objective
from mmd_scale.regression.model import Regression
from mmd_scale.regression.scores_metric import on_the_top_rung
from mmd_scale.types import Array

# A fit is on a plateau if it explains under this share of the rows, or is under the second share
# as close to them as they are to each other. A narrow law on one row can do the first alone.
_PLATEAU, _DISTANT = 0.05, 0.02
UNEXPLAINED = 0.05  # the share of outliers from which a scale is inflated by over 5%
FEW_EVENTS = 4  # effective rows, under which no correction brings the coverage to 93%
_PROBED = 8  # coordinates, those with the largest errors
# Two errors away, the loss may rise by this share of what H predicts at the least, and this
# multiple at the most. Past either, the `trust` benchmark shows intervals that cover too little.
LEAST_RISE, MOST_RISE = 0.33, 3.0
LOOSE = 1.5  # an error in theta, whose interval on a log scale then spans a factor of 350
_EXTREME = 5.0  # in theta: a shape is then within 1% of an end of its range, or over 150
_RIVAL_ODDS = 3.0  # the logarithm of odds of 20 to 1
_RIVAL_ERRORS = 2.33  # a rival this far behind would be the best in 1% of new samples
_NUMERICAL = 1.0  # standard errors of error in a rule, which is then not to be trusted


def faults(found: Estimate) -> NotesByGroup:
    problem, local = found.problem, found.local
    distant = local.at.terms[:, 1] < _DISTANT * problem.model.closeness(problem.sample)
    plateau = (found.explained < _PLATEAU) | distant
    for k in np.flatnonzero(plateau | ~local.determined | ~found.converged).tolist():
        if plateau[k]:
            yield k, note("plateau")
        elif found.converged[k] and _has_vanished(found, k):
            yield k, note("at-zero", name=found.names(local.undetermined[k]))
        elif not local.determined[k]:
            yield k, note("flat", names=found.names(local.undetermined[k]))
        else:
            yield k, note("not-converged", name=found.labels[np.abs(local.step[k]).argmax()])
    # Three whole numbers, as of an urn, have many far-apart sets that give nearly one law.
    integer = problem.space.integer
    if found.steps and (
        integer.sum() > 2 or len(found.steps.values) >= lattice.most_points(integer)
    ):
        yield 0, note("loose-integer", names=found.names(integer))


def _has_vanished(found: Estimate, k: int) -> bool:
    """Return whether all that a group leaves open is a parameter that may be 0, and is."""
    model, loose = found.problem.model, found.local.undetermined[k]
    name = model.family.vanishing if isinstance(model, Regression) else None
    return list(found.labels[loose]) == [name] and bool(found.theta[k, loose] < 0)


def least_rows(model: Model) -> float:
    if on_the_top_rung(model):  # whose t intervals need two degrees of freedom
        return model.space.size + 1
    # Each shape after the first trades against the others, along ridges that few rows cannot show.
    shapes = model.space.size - 2 if model.law is not None and model.d == 1 else 0
    return max(3 + 2 * model.space.size / model.responses, 25 * max(shapes, 0) ** 2)


def too_few(found: Estimate) -> NotesByGroup:
    model, count = found.problem.model, found.local.n
    if any(each.code == "few-rows" for each in found.problem.notes):
        return
    if count < least_rows(model):
        what = f"{model.space.size} parameter{'s' * (model.space.size > 1)}"
        few = note("few-rows", count=count, what=what, more="")
        yield from ((k, few) for k in range(len(found.theta)))
    else:
        for k in np.flatnonzero(found.small_sample.rows < FEW_EVENTS).tolist():
            yield k, note("few-events")


def _rises(objective: Objective, theta: Array, moves: Array) -> Array:
    """Return the loss's rise along moves (groups, moves, p) and against them, on a first axis."""
    values = objective.value(theta[:, None] + np.hstack([0 * moves[:, :1], moves, -moves]))
    return np.array(np.split(values[:, 1:] - values[:, :1], 2, axis=1))


def rises(found: Estimate) -> tuple[Array, Array]:
    """Return some coordinates, and the loss's rise two errors each way over H's prediction."""
    local, theta = found.local, found.theta
    own = local.movable & ~found.problem.contamination.coordinate(theta.shape[1])
    errors = np.sqrt(np.abs(diagonal(found.sandwich)))
    probed = np.flatnonzero(own)[np.argsort(-errors[:, own], axis=1)[:, :_PROBED]]
    moves = 2 * pick(found.sandwich / errors[..., None], probed)
    moves = np.nan_to_num(moves / found.small_sample.widening[:, None, None], posinf=0, neginf=0)
    bends = predicted = np.vecdot(moves @ local.at.hessian, moves)
    slopes = local.at.gradient + times_vector(local.at.hessian, theta - local.at.theta)
    slopes = times_vector(moves, slopes)
    if not (objective := found.problem.objective()).cheap:
        objective = found.problem.small_objective()  # which has slopes and bends of its own
        short = np.minimum(1e-3 / np.abs(moves).max(axis=2), 0.1)
        steps = moves * short[..., None]
        gradients = objective.gradient(theta[:, None] + np.hstack([steps, -steps]))[1]
        up, down = (np.vecdot(each, moves) for each in np.split(gradients, 2, axis=1))
        slopes, bends = (up + down) / 2, (up - down) / (2 * short)
    risen = _rises(objective, theta, moves) - np.multiply.outer([1, -1], slopes)
    # A subsample says nothing of a rare level that it lacks, which the design's own check covers.
    return probed, np.where(bends > predicted / 4, risen / (bends / 2), 1.0)


def _at_an_end(found: Estimate) -> Array:
    """Return which coordinates are so extreme that the law no longer follows them.

    Their curvature is only noise. A move of four errors or more, with the others held, must lower
    the log posterior by over 2. That takes a pass, since a subsample may hold few of a rare event.
    """
    local = found.local
    stuck = (np.abs(found.theta) > _EXTREME) & local.movable & (found.problem.model.law is not None)
    for k in np.flatnonzero(stuck.any(axis=1)):
        one, lengths = found.take([k]), 4 * np.sqrt(np.abs(np.diag(found.sandwich[k])))
        moves = np.diag(np.maximum(lengths, 1.0))[stuck[k]]
        alpha = one.calibration.alpha if one.calibration else local.n  # J is often singular here
        risen = _rises(one.problem.objective(), one.theta, moves[None])
        stuck[k, stuck[k].copy()] = alpha * risen.min(axis=0)[0] < 2
    return stuck


def shape(found: Estimate) -> NotesByGroup:
    """Yield where the loss is not the parabola that the errors take it for."""
    problem, local = found.problem, found.local
    own = ~problem.contamination.coordinate(found.theta.shape[1])
    sizes = found.in_errors(np.sqrt(diagonal(found.error)) * own)
    for k in np.flatnonzero((sizes > _NUMERICAL) & (not problem.model.numerics.random)).tolist():
        yield k, note("numerical-error", size=sizes[k])
    stuck = _at_an_end(found)
    for k in np.flatnonzero(stuck.any(axis=1)).tolist():
        yield k, note("not-quadratic", names=found.names(stuck[k]))
    if problem.objective().roughness or not (local.movable & own).any():
        return
    probed, ratios = rises(found)
    bad = ((ratios < LEAST_RISE) | (ratios > MOST_RISE)).any(axis=0)
    loosest = (LOOSE * found.small_sample.widening[:, None]) ** 2
    # Nearly collinear columns make coefficients loose, and leave the loss a parabola.
    bad |= (pick(diagonal(found.sandwich), probed) > loosest) & (
        probed >= problem.model.coefficients
    )
    for k in np.flatnonzero(bad.any(axis=1) & ~stuck.any(axis=1)).tolist():
        yield k, note("not-quadratic", names=found.names(probed[k, bad[k]]))


def remarks(found: Estimate) -> NotesByGroup:
    contamination, explained = found.problem.contamination, found.explained
    if contamination.reported:
        for k in np.flatnonzero(contamination.share(found.theta) == 0).tolist():
            yield k, note("no-contamination")
    elif not contamination.estimated and found.problem.model.metric == "response":
        least = max(UNEXPLAINED, least_clear_share(found.local.n))
        for k in np.flatnonzero((explained >= _PLATEAU) & (explained < 1 - least)).tolist():
            yield k, note("unexplained", share=1 - explained[k])
    for k in np.flatnonzero(np.isfinite(found.rivals.values).any(axis=1)).tolist():
        if rival := _rival(found.take(k)):
            yield k, rival


def _rival(found: Estimate) -> Note | None:
    """Return the note on one group's other minima, if any is close."""
    if not (
        found.calibration and len((close := found.close_rivals(found.calibration.alpha)).values)
    ):
        return None
    # With a handful of rows even a law on one outlier is close, and nobody would take it.
    serious = (
        found.could_be_best(close, _RIVAL_ERRORS) & (close.values < found.local.at.terms[0] / 2)
    ).any()
    serious |= found.calibration.alpha * close.values.min() < _RIVAL_ODDS
    settled = found.converged and found.local.determined  # else a fault says why
    rival = note("rival-minimum")
    return rival._replace(severity=Severity.WARNING) if serious and settled else rival
