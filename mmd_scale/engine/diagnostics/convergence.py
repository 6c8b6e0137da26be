"""Whether the estimate is a minimum, the only one, and as well determined as its errors say."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.engine.estimation.solving import Estimate
from mmd_scale.inference import lattice
from mmd_scale.models.base import Model
from mmd_scale.notes import Note, Severity, note

# A fit is on a plateau if it explains under this share of the rows, or is under the second share
# as close to them as they are to each other. A narrow law on one row can do the first alone.
_PLATEAU, _DISTANT = 0.05, 0.02
UNEXPLAINED = 0.05  # the share of outliers from which a scale is inflated by over 5%
FEW_EVENTS = 4  # effective rows, under which no correction brings the coverage to 93%
_PROBED, _MOST_PROBED = 8, 100  # coordinates; and parameters, past which a Hessian is dear
# Two errors away, the loss may rise by this share of what H predicts at the least, and this
# multiple at the most. Past either, the `trust` benchmark shows intervals that cover too little.
LEAST_RISE, MOST_RISE = 0.33, 3.0
LOOSE = 1.5  # an error in theta, whose interval on a log scale then spans a factor of 350
_EXTREME = 5.0  # in theta: a shape is then within 1% of an end of its range, or over 150
_RIVAL_ROWS = 500  # under which chance alone can put another minimum ahead
_RIVAL_ODDS = 3.0  # on any number of rows: the logarithm of odds of 20 to 1
_NUMERICAL = 1.0  # standard errors of error in a rule, which is then not to be trusted


def faults(found: Estimate) -> Iterator[Note]:
    problem, local, labels = found.problem, found.local, found.labels
    closeness = problem.model.closeness(problem.rows.subsample)
    if found.explained < _PLATEAU or local.at.terms[1] < _DISTANT * closeness:
        yield note("plateau")
    elif local.undetermined.any():
        yield note("flat", names=found.names(local.undetermined))
    elif not found.converged:
        yield note("not-converged", name=labels[np.abs(local.step).argmax()])
    # Three whole numbers, as of an urn, have many far-apart sets that give nearly one law.
    integer = problem.space.integer
    if found.steps and (
        integer.sum() > 2 or len(found.steps.values) >= lattice.most_points(integer)
    ):
        yield note("loose-integer", names=found.names(problem.space.integer))


def least_rows(model: Model) -> float:
    # Each shape after the first trades against the others, along ridges that few rows cannot show.
    shapes = model.space.size - 2 if model.law is not None and model.d == 1 else 0
    return max(3 + 2 * model.space.size / model.bandwidth.size, 25 * max(shapes, 0) ** 2)


def too_few(found: Estimate) -> Iterator[Note]:
    model, count = found.problem.model, found.local.n
    if any(each.code == "few-rows" for each in found.problem.notes):
        return
    if count < least_rows(model):
        what = f"{model.space.size} parameter{'s' * (model.space.size > 1)}"
        yield note("few-rows", count=count, what=what, more="")
    elif found.small_sample.rows < FEW_EVENTS:
        yield note("few-events")


def rises(found: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Some coordinates, and the loss's rise two errors to either side, over what H predicts."""
    problem, local = found.problem, found.local
    errors = np.sqrt(np.abs(np.diag(local.covariance)))
    own = (errors > 0) & ~problem.contamination.coordinate(len(errors))
    probed = np.flatnonzero(own)[np.argsort(-errors[own])[:_PROBED]]
    moves = 2 * local.covariance[probed] / errors[probed, None] / found.small_sample.widening
    objective = problem.objective()
    if not objective.cheap:
        objective = problem.small_objective()
        at = objective.curvature(found.theta, local.stencil(objective.roughness or 1e-3))
        hessian, slope = at.hessian, at.gradient
    else:
        hessian, slope = (
            local.at.hessian,
            local.at.gradient + local.at.hessian @ (found.theta - local.at.theta),
        )
    values = objective.value(found.theta + np.vstack([0 * found.theta, moves, -moves]))
    risen = (values[1:] - values[0]).reshape(2, -1) - np.outer([1, -1], moves @ slope)
    return probed, risen / (np.vecdot(moves @ hessian, moves) / 2)


def _at_an_end(found: Estimate) -> np.ndarray:
    """Coordinates so extreme that the law no longer follows them, whose curvature is only noise.

    A move of four errors or more, with the others held, must lower the log posterior by over 2.
    """
    problem, local = found.problem, found.local
    stuck = (np.abs(found.theta) > _EXTREME) & local.movable & (problem.model.law is not None)
    if not (stuck.any() and problem.objective().cheap):
        return np.zeros_like(stuck)
    moves = np.diag(np.maximum(4 * np.sqrt(np.abs(np.diag(local.covariance))), 1.0))[stuck]
    values = problem.objective().value(found.theta + np.vstack([0 * found.theta, moves, -moves]))
    alpha = found.calibration.alpha if found.calibration else local.n  # J is often singular here
    stuck[stuck] = alpha * (values[1:] - values[0]).reshape(2, -1).min(axis=0) < 2
    return stuck


def shape(found: Estimate) -> Iterator[Note]:
    problem, local = found.problem, found.local
    own = ~problem.contamination.coordinate(len(found.theta))
    size = local.in_errors(np.sqrt(np.diag(found.error)) * own)
    if size > _NUMERICAL and not problem.model.numerics.random:
        yield note("numerical-error", size=size)
    if (stuck := _at_an_end(found)).any():
        yield note("not-quadratic", names=found.names(stuck))
        return
    if problem.objective().roughness or not (local.movable & own).any():
        return
    if problem.model.coefficients and not problem.objective().cheap:
        return  # a subsample says nothing of a rare level, which the design's own check covers
    if len(own) > _MOST_PROBED and not problem.objective().cheap:
        return
    probed, ratios = rises(found)
    bad = ((ratios < LEAST_RISE) | (ratios > MOST_RISE)).any(axis=0)
    bad |= np.diag(local.covariance)[probed] > (LOOSE * found.small_sample.widening) ** 2
    if bad.any():
        yield note("not-quadratic", names=found.names(probed[bad]))


def remarks(found: Estimate) -> Iterator[Note]:
    contamination = found.problem.contamination
    if not contamination.estimated and _PLATEAU <= found.explained < 1 - UNEXPLAINED:
        yield note("unexplained", share=1 - found.explained)
    if contamination.estimated and contamination.share(found.theta) == 0:
        yield note("no-contamination")
    if not (len(found.rivals.values) and found.calibration):
        return
    if len(gaps := found.close_rivals(found.calibration.alpha).values):
        # With a handful of rows even a law on one outlier is close, and nobody would take it.
        serious = found.local.n < _RIVAL_ROWS and gaps.min() < found.local.at.terms[0] / 2
        settled = found.converged and not found.local.undetermined.any()  # else a fault says why
        serious |= settled and found.calibration.alpha * gaps.min() < _RIVAL_ODDS
        rival = note("rival-minimum")
        yield rival._replace(severity=Severity.WARNING) if serious else rival
