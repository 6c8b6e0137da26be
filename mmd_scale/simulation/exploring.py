"""The search that replaces a black box by its linearisation, and notes on how that went.

A *black box* is a simulator that has no derivatives, and a *call* is one run of it. Rows are
compared by their mean *features*, which come from the kernel at a few ``Landmarks``. ``evolving``
searches the whole range of theta, and ``stepping`` then descends from the best thetas, one
``Round`` of calls at a time. The last round gives the slopes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import TINY
from mmd_scale.data.rows import Block, Rows
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.black_box import BlackBox, Linearisation
from mmd_scale.notes import Note, note
from mmd_scale.problems.problem import Problem
from mmd_scale.simulation import evolving, stepping
from mmd_scale.simulation.calls import Calls
from mmd_scale.simulation.rounds import Experiment, Round
from mmd_scale.types import Array

_STREAM = 0xE5  # an arbitrary tag that keeps these random numbers apart from the seed's others
_LANDMARK_CALLS = 12  # at the best thetas, among whose rows the landmarks are chosen
_REACH = 2.0  # bandwidths within which two rows are near. The Gaussian kernel is 2% there
# The longest axis of a round's ellipsoid in a logarithm or a logit. Over so short a range a plane
# still follows a smooth function.
_WIDEST = 0.7
# The least relative change of the mean features across the last ellipsoid that is assumed, so that
# an undetermined coordinate gets a finite unit.
_LEAST_SLOPE = 0.1
# The logarithm of a variance from n calls has an error of sqrt(2 / n). Rows count as dependent
# beyond this many of those, which a normal variable passes with a chance of 0.001.
_DEPENDENCE_ERRORS = 3.3
# A misfit gets a note if it passes both of these.
_LARGE_MISFIT = 0.15  # a share of the mean features' norm
_BEYOND_CHANCE = 1.3  # a multiple of the largest gap that chance gave one call
# Curvature gets a note if it shifts the estimate by this many standard errors of one call's
# estimate.
_LARGE_SHIFT = 1.5
# The most rows of the one call that checks whether the law changes with its length.
_LONGEST_CALL = 2**20


def mean_features(landmarks: Landmarks, rows: Rows) -> Array:
    """Return the weighted mean of the rows' features, in one pass."""
    totals = rows.reduce(functools.partial(_block_features, landmarks), "features")
    return totals / rows.total_weight


def _block_features(landmarks: Landmarks, block: Block) -> Array:
    """Return the weighted sum of the features of a block's rows."""
    return landmarks.total(block.x, block.weight)


def explored(problem: Problem) -> Problem:
    """Return the problem with its black box linearised at the estimate; any other as it is."""
    model = problem.model
    if not isinstance(model, BlackBox):
        return problem
    calls = Calls(model)
    rng = np.random.default_rng([model.units.seed, _STREAM])
    contaminated = problem.contamination.estimated
    best_thetas, searched_widths = evolving.population(
        calls, problem.rows.subsample, contaminated, rng
    )
    failures_in_search = len(calls.failures)
    linear = np.array([parameter.linear for parameter, _ in model.space.free])
    longest_axes = np.where(linear, np.maximum(searched_widths, best_thetas.std(axis=0)), _WIDEST)
    simulated = _rows_at(calls, best_thetas)
    if model.definition._inputs:  # a simulator with covariates
        good_rows = _near_a_simulated_row(problem.rows.as_one_block().x, simulated)
        model = calls.model = model.changed(good_rows=good_rows)
        simulated = simulated[:, good_rows]
    # Landmarks among the data's own rows would be nearer to the data than chance allows.
    landmarks = Landmarks.among(model.units.kernel, np.concatenate(simulated), rng)
    data_features = mean_features(landmarks, problem.rows)
    experiment = Experiment(calls, landmarks, data_features, contaminated, rng)
    last, converged = stepping.descend(experiment, best_thetas, longest_axes)
    open_shift = stepping.open_shift(experiment, last, linear)

    model = _linearise(model, landmarks, last, linear, open_shift)
    notes = [] if converged else [note("budget", budget=calls.budget)]
    notes += _notes_on_the_length(model, calls, last)
    notes += _notes_on_the_fit(model, last)
    notes += _notes_on_the_calls(calls, failures_in_search)
    check_order = problem.check_order and not model.dependent
    return replace(problem, model=model, notes=(*problem.notes, *notes), check_order=check_order)


def _rows_at(calls: Calls, best_thetas: Array) -> Array:
    """Return the rows of some calls at the best thetas, as (calls, rows, columns)."""
    results = calls(best_thetas[:_LANDMARK_CALLS], np.asarray)
    rows = [simulated for simulated in results if simulated is not None]
    if not rows:
        raise ValueError(f"simulate fails too often: {calls.failures[-1]}")
    return np.array(rows)


def _near_a_simulated_row(observed: Array, simulated: Array) -> Array:
    """Return which rows of the data are near one that was simulated for their covariates.

    The others are outliers, and the fit would be bent if the calls kept rows at their covariates.
    If they are the majority, the search has found no fit to judge them by, and all count as near.
    """
    near = np.linalg.norm(simulated - observed, axis=2).min(axis=0) < _REACH
    return near | (near.mean() < 0.5)


def _linearise(
    model: BlackBox, landmarks: Landmarks, last: Round, linear: Array, open_shift: Array
) -> BlackBox:
    """Return the model linearised at the last round, with theta measured from that round's centre.

    The slopes are 0 in the directions that the calls left undetermined. ``linear`` is a mask of
    the coordinates that are neither logarithms nor logits. ``open_shift`` is as in
    ``Linearisation``.
    """
    undetermined = last.undetermined()
    theta_to_radii = np.linalg.inv(last.axes)
    onto_determined = np.eye(len(linear)) - undetermined @ undetermined.T
    # The halves are two independent estimates of theta's slopes.
    halves = last.halves @ onto_determined @ theta_to_radii
    # Each coordinate gets the unit in which, as in other models, a step of 1 changes the law by
    # about its own size.
    relative_slopes = np.linalg.norm(halves.mean(axis=0), axis=0) / _features_norm(last)
    least_slopes = _LEAST_SLOPE / np.linalg.norm(last.axes, axis=1) if undetermined.size else 0.0
    spreads = np.where(linear, 1 / np.maximum(relative_slopes, least_slopes + 1e-100), 1.0)
    noise = (halves[0] - halves[1]) * spreads / 2
    plane = Linearisation(
        mean=last.mean,
        slopes=(halves * spreads).mean(axis=0),
        excess=noise.T @ noise,
        calls=last.calls,
        moments=last.moments,
        reach=theta_to_radii * spreads,
        open_shift=open_shift,
    )
    origins_and_spreads = zip(last.centre.tolist(), spreads.tolist(), strict=True)
    region = model.region | dict(zip(model.space.labels, origins_and_spreads, strict=True))
    dependent = _has_dependent_rows(model, last)
    model = model.changed(region=region, landmarks=landmarks, plane=plane, dependent=dependent)
    return model.bound(model.units)


def _has_dependent_rows(model: BlackBox, last: Round) -> bool:
    """Return whether calls vary by more, or less, than independent rows would make them."""
    # Every call has the same covariates, so calls vary less than their rows' scatter suggests.
    if model.definition._inputs is not None:
        return True
    independent_variances = np.diag(last.independent_covariance(model.length))
    design_effects = np.diag(last.covariance) / (independent_variances + TINY)
    error = (2 / len(last.calls)) ** 0.5
    return bool(np.abs(np.log(design_effects + TINY)).max() > _DEPENDENCE_ERRORS * error)


def _features_norm(last: Round) -> float:
    """Return the norm of the law's mean features, which is never 0."""
    return float(np.linalg.norm(last.mean)) + TINY


def _chance_gap(last: Round) -> float:
    """Return the largest relative gap from one central call's mean features to the law's."""
    return np.linalg.norm(last.calls - last.mean, axis=1).max() / _features_norm(last)


def _notes_on_the_calls(calls: Calls, failures_in_search: int) -> Iterator[Note]:
    """Yield notes on the calls. A failure after the global search was near the estimate."""
    failed = len(calls.failures)
    if failed:
        near, example = failed - failures_in_search, calls.failures[-1]
        yield note("failed-calls", calls=calls.count, failed=failed, near=near, example=example)
    yield note("calls", calls=calls.count)


def _notes_on_the_length(model: BlackBox, calls: Calls, last: Round) -> Iterator[Note]:
    """Yield a note if one call as long as the data has another law than the shorter calls."""
    if model.units.n <= model.length or not calls.left:
        return
    long_length = min(model.units.n, _LONGEST_CALL)
    (features,) = calls(last.centre[None], model.landmarks.mean, size=long_length)
    if features is None:
        return
    gap = np.linalg.norm(features - last.mean) / _features_norm(last)
    if gap > _chance_gap(last):
        yield note("length-dependent", long=long_length, short=model.length)


def _notes_on_the_fit(model: BlackBox, last: Round) -> Iterator[Note]:
    """Yield a note if the law misfits the data, or is too curved for its linearisation."""
    # The law is scaled to fit best, so that far outliers do not count. It also takes the next
    # step, unless that is too long for the slopes to hold.
    step_is_short = np.abs(last.step).max() < stepping.LONGEST_STEP
    basis = np.column_stack([last.mean, last.slopes]) if step_is_short else last.mean[:, None]
    coefficients = np.linalg.lstsq(basis, last.data_features)[0]
    gap = np.linalg.norm(last.data_features - basis @ coefficients) / _features_norm(last)
    if gap > max(_LARGE_MISFIT, _BEYOND_CHANCE * _chance_gap(last)):
        yield note("simulator-misfit", size=gap)
    elif not last.undetermined().size:
        shift = last.axes @ last.least_squares @ last.bend
        errors = np.sqrt(np.diag(last.axes @ last.covariance @ last.axes.T))
        shifted = np.abs(shift) > _LARGE_SHIFT * errors
        if shifted.any():
            yield note("not-quadratic", names=", ".join(np.array(model.space.labels)[shifted]))
