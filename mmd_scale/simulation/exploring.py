"""The search that replaces a black box by its linearisation, and notes on how that went."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.linalg import orth

from mmd_scale.data.rows import Block, Rows
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.black_box import BlackBox, Linearisation
from mmd_scale.notes import Note, note
from mmd_scale.problems.problem import Problem
from mmd_scale.simulation import evolving
from mmd_scale.simulation.calls import Calls
from mmd_scale.simulation.stepping import Round, Surveyor, within
from mmd_scale.types import Array

_SMALL_ROUND, _LAST_ROUND = 0.03, 0.2  # shares of the budget
# Lengths of a step in z, by its largest coordinate: the longest that is taken, one short enough
# to end the small rounds, and one short enough for a last round to count as converged.
_LONGEST_STEP, _SETTLED, _INSIDE = 3.0, 0.7, 1.5
# The share of the budget that follows a parameter back from its bound, and the moves in its logit.
_PROFILE, _INWARDS = 0.1, np.arange(1, 11) * 0.6
_ALONE = 0.95  # the cosine from which a flat direction is that of one parameter
_WIDEST = 0.7  # in a logarithm or a logit, over which a plane still follows a smooth function
# Thresholds for notes: the misfit, as a share of the mean features' norm; and the shift that
# curvature gives the estimate, in errors of an estimate from one call's rows.
_LARGE_MISFIT, _BENT = 0.15, 1.5
# The most rows of the one call that checks whether the law changes with its length.
_LONGEST_CALL = 2**20


def mean_features(landmarks: Landmarks, rows: Rows) -> Array:
    """Return the weighted mean of the rows' features, in one pass."""
    return (
        rows.reduce(functools.partial(_block_features, landmarks), "features") / rows.total_weight
    )


def _block_features(landmarks: Landmarks, block: Block) -> Array:
    return landmarks.total(block.x, block.weight)


def explored(problem: Problem) -> Problem:
    """Return the problem with its black box linearised at the estimate; any other as it is."""
    model = problem.model
    if not isinstance(model, BlackBox):
        return problem
    calls = Calls(model)
    rng = np.random.default_rng([model.units.seed, 0xE5])
    contaminated = problem.contamination.estimated
    best, widths = evolving.population(calls, problem.rows.subsample, contaminated, rng)
    failures_in_search = len(calls.failures)
    linear = np.array([p.linear for p, _ in model.space.free])
    widest = np.where(linear, np.maximum(widths, best.std(axis=0)), _WIDEST)
    landmarks = _choose_landmarks(calls, best, rng)
    surveyor = Surveyor(calls, landmarks, mean_features(landmarks, problem.rows), contaminated, rng)
    last, converged = _descend(surveyor, best, widest)

    model = _linearise(model, landmarks, last, linear, _open_shift(surveyor, last, linear))
    notes = [note("budget", budget=calls.budget)] if not converged else []
    notes += _diagnose(model, calls, last)
    failed = len(calls.failures)
    if failed:
        facts = {
            "failed": failed,
            "near": failed - failures_in_search,
            "example": calls.failures[-1],
        }
        notes.append(note("failed-calls", calls=calls.count, **facts))
    notes.append(note("calls", calls=calls.count))
    check_order = problem.check_order and not model.dependent
    return replace(problem, model=model, notes=(*problem.notes, *notes), check_order=check_order)


def _choose_landmarks(calls: Calls, best: Array, rng: np.random.Generator) -> Landmarks:
    """Return landmarks among rows simulated at the best thetas.

    The data's own rows would be nearer to the data than chance allows.
    """
    rows = [simulated for simulated in calls(best[:12], np.asarray) if simulated is not None]
    if not rows:
        raise ValueError(f"simulate fails too often: {calls.failures[-1]}")
    return Landmarks.among(calls.model.units.kernel, np.concatenate(rows), rng)


def _descend(surveyor: Surveyor, best: Array, widest: Array) -> tuple[Round, bool]:
    """Return the last round of Gauss-Newton steps, and whether they converged.

    Rounds are small until the steps are short. Then comes a large one, which has converged if its
    own step is short too.
    """
    calls, p = surveyor.calls, len(widest)
    small, large = (max(int(s * calls.budget), 6 * p + 4) for s in (_SMALL_ROUND, _LAST_ROUND))
    leaders = best[: max(len(best) // 2, 1)]
    # The member nearest to the others. Their mean may lie between two valleys.
    gaps = np.abs((leaders[:, None] - leaders) / (leaders.std(axis=0) + 1e-300)).sum(axis=(1, 2))
    centre = leaders[gaps.argmin()]
    _, sizes, vectors = np.linalg.svd(
        np.vstack([best - centre, 1e-6 * np.diag(widest)]), full_matrices=False
    )
    axes = within(vectors.T * sizes / len(best) ** 0.5, widest)
    stride = 1.0
    last_move = np.zeros(p)
    last, settled, rounds_done = None, False, 0
    reserve = 0
    while calls.left - reserve > 6 * p + 4:
        left = calls.left - reserve
        final = settled or left < large + small + 1
        if not final:
            allowed = small
        elif left > 2 * large:
            allowed = large
        else:
            allowed = left - 1
        latest = surveyor.around(centre, axes, allowed, 0.35 if final else 0.25)
        if latest is None:
            centre, axes = (centre + (last.centre if last else best[0])) / 2, axes / 2
            continue
        last = latest
        lost = latest.lost()
        rounds_done += 1
        reserve = int(_PROFILE * calls.budget) if lost.size else 0
        step = latest.step - lost @ (lost.T @ latest.step)
        length = np.abs(step).max()
        if final and length < _INSIDE:
            return last, True
        # Steps that turn back are overshooting.
        move = axes @ step * min(1, _LONGEST_STEP / (length + 1e-300))
        turned = np.linalg.solve(axes, last_move) @ step < 0
        stride = max(stride / 2, 0.25) if turned else min(1.5 * stride, 1.0)
        centre = centre + stride * move / max(np.abs(move / widest).max() / 1.5, 1)
        last_move = move
        # An ellipsoid that has grown along a curved ridge would see slopes that the ridge lacks.
        extent = np.linalg.norm(axes / widest[:, None], 2)
        curved = rounds_done > 2 and latest.bent > 1 and extent > 0.9
        if curved:
            widest = widest * max(0.8 / latest.bent**0.5, 0.3)
        axes = latest.next_axes(widest, calls.model.length)
        growing = bool(lost.size) and extent < 0.9
        settled = length < _SETTLED and rounds_done > 2 and not (curved or growing)
    if last is None:
        raise ValueError(f"simulate fails too often near the estimate: {calls.failures[-1]}")
    return last, False


def _open_shift(surveyor: Surveyor, last: Round, linear: Array) -> Array:
    """Return the change of the mean features that a parameter at its bound leaves open.

    Its slope is 0 there, so the others' errors would take it as known. It is moved inwards for as
    long as the data allows, as in a profile likelihood. That change is taken as two errors.
    """
    lost = last.lost()
    shift = np.zeros(len(last.mean))
    count = min(int(_PROFILE * surveyor.calls.budget), surveyor.calls.left) // len(_INWARDS)
    moves = (last.axes @ lost) * ~linear[:, None]
    if not moves.any() or count < 8:
        return shift
    k = np.abs(moves).max(axis=1).argmax()
    if np.linalg.norm(orth(last.axes @ lost)[k]) < _ALONE:  # it only trades against another
        return shift
    determined_slopes = last.slopes @ (np.eye(len(linear)) - lost @ lost.T)
    basis = orth(np.column_stack([determined_slopes, last.mean * last.contaminated]), 1e-9)
    for distance in _INWARDS:
        theta = last.centre - np.sign(last.centre[k]) * distance * np.eye(len(linear))[k]
        means = surveyor.calls(np.tile(theta, (count, 1)), surveyor.landmarks.mean)
        changes = np.array([each - last.mean for each in means if each is not None])
        if len(changes) < count:
            break
        # Half of the calls give the direction that the other parameters cannot make up for.
        direction = changes[::2].mean(axis=0)
        direction -= basis @ (basis.T @ direction)
        misfits = (changes[1::2] - last.residual) @ direction
        shift = changes.mean(axis=0)
        if misfits.mean() > 2 * (last.calls @ direction).std():
            break
    return shift / 2


def _linearise(
    model: BlackBox, landmarks: Landmarks, last: Round, linear: Array, open_shift: Array
) -> BlackBox:
    """Return the model linearised at the last round, with theta measured from that round's centre.

    The slopes are 0 in the directions that the calls left undetermined.
    """
    lost = last.lost()
    reach = np.linalg.inv(last.axes)
    halves = last.halves @ (np.eye(len(linear)) - lost @ lost.T) @ reach
    # As in other models, a step of 1 changes the law by about its own size.
    sizes = np.linalg.norm(halves.mean(axis=0), axis=0) / (np.linalg.norm(last.mean) + 1e-300)
    widths = np.linalg.norm(last.axes, axis=1)
    least_sizes = 0.1 / widths if lost.size else 0.0
    spreads = np.where(linear, 1 / np.maximum(sizes, least_sizes + 1e-100), 1.0)
    noise = (halves[0] - halves[1]) * spreads / 2
    halves = halves * spreads
    plane = Linearisation(
        last.mean,
        halves.mean(axis=0),
        noise.T @ noise,
        last.calls,
        last.moments,
        reach * spreads,
        open_shift,
    )
    origins_and_spreads = zip(last.centre.tolist(), spreads.tolist(), strict=True)
    region = model.region | dict(zip(model.space.labels, origins_and_spreads, strict=True))
    independent_variances = np.diag(last.independent_covariance(model.length))
    design_effects = np.diag(last.covariance) / (independent_variances + 1e-300)
    dependent = np.abs(np.log(design_effects + 1e-300)).max() > 3.3 * (2 / len(last.calls)) ** 0.5
    # The rows' own scatter holds that of their covariates, which every call has alike.
    dependent |= model.definition._inputs is not None
    facts = {"region": region, "landmarks": landmarks, "plane": plane, "dependent": bool(dependent)}
    return model.changed(**facts).bound(model.units)


def _diagnose(model: BlackBox, calls: Calls, last: Round) -> Iterator[Note]:
    """Yield notes if the law depends on a call's length, misfits the data, or is too curved."""
    size = np.linalg.norm(last.mean) + 1e-300
    chance_gap = np.linalg.norm(last.calls - last.mean, axis=1).max() / size
    if model.units.n > model.length and calls.left:
        long = min(model.units.n, _LONGEST_CALL)
        (long_features,) = calls(last.centre[None], model.landmarks.mean, size=long)
        if (
            long_features is not None
            and np.linalg.norm(long_features - last.mean) / size > chance_gap
        ):
            yield note("length-dependent", long=long, short=model.length)
    # The law is scaled to fit best, so that far outliers do not count.
    basis = np.column_stack([last.mean, last.slopes * (np.abs(last.step).max() < _LONGEST_STEP)])
    coefficients = np.linalg.lstsq(basis, last.data_features)[0]
    gap = np.linalg.norm(last.data_features - basis @ coefficients) / size
    if gap > max(_LARGE_MISFIT, 1.3 * chance_gap):
        yield note("simulator-misfit", size=gap)
    elif not last.lost().size:
        shift = last.axes @ last.pull @ last.bend
        errors = np.sqrt(np.diag(last.axes @ last.covariance @ last.axes.T))
        bent = np.abs(shift) > _BENT * errors
        if bent.any():
            yield note("not-quadratic", names=", ".join(np.array(model.space.labels)[bent]))
