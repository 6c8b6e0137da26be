"""From a black box to a plane that stands for it, and notes on how that went."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmd_scale.data.rows import Block, Rows
from mmd_scale.engine.problem import Problem
from mmd_scale.engine.simulation import evolving
from mmd_scale.engine.simulation.calls import Calls
from mmd_scale.engine.simulation.stepping import Round, Surveyor, within
from mmd_scale.kernels.landmarks import Landmarks
from mmd_scale.models.black_box import BlackBox, Linearisation
from mmd_scale.notes import Note, note
from mmd_scale.types import Array

_ROUND, _LAST_ROUND = 0.03, 0.2  # shares of the budget
_LONGEST_STEP, _SETTLED, _INSIDE = 3.0, 0.7, 1.5  # in z, by the largest coordinate
_WIDEST = 0.7  # in a logarithm or a logit, over which a plane still follows a smooth function
_LARGE_MISFIT, _BENT = 0.15, 1.5
_LONG = 2**20


def mean_features(landmarks: Landmarks, rows: Rows) -> Array:
    """One pass."""
    return rows.reduce(functools.partial(_total, landmarks), "features") / rows.total_weight


def _total(landmarks: Landmarks, block: Block) -> Array:
    return landmarks.total(block.x, block.weight)


def explored(problem: Problem) -> Problem:
    """Any other model is ready as it is."""
    if not isinstance(model := problem.model, BlackBox):
        return problem
    calls, rng = Calls(model), np.random.default_rng([model.units.seed, 0xE5])
    contaminated = problem.contamination.estimated
    best, widths = evolving.population(calls, problem.rows.subsample, contaminated, rng)
    far = len(calls.failures)
    linear = np.array([p.linear for p, _ in model.space.free])
    widest = np.where(linear, np.maximum(widths, best.std(axis=0)), _WIDEST)
    marks = _landmarks(calls, best, rng)
    surveyor = Surveyor(calls, marks, mean_features(marks, problem.rows), contaminated, rng)
    last, converged = _descended(surveyor, best, widest)

    model = _flattened(model, marks, last, linear)
    notes = [note("budget", budget=calls.budget)] * (not converged)
    notes += _doubts(model, calls, last)
    if failed := len(calls.failures):
        facts = {"failed": failed, "near": failed - far, "example": calls.failures[-1]}
        notes.append(note("failed-calls", calls=calls.made, **facts))
    notes.append(note("calls", calls=calls.made))
    check_order = problem.check_order and not model.dependent
    return replace(problem, model=model, notes=(*problem.notes, *notes), check_order=check_order)


def _landmarks(calls: Calls, best: Array, rng: np.random.Generator) -> Landmarks:
    """Among simulated rows. The data's own would be nearer to the data than chance allows."""
    rows = [each for each in calls(best[:12], np.asarray) if each is not None]
    if not rows:
        raise ValueError(f"simulate fails too often: {calls.failures[-1]}")
    return Landmarks.among(calls.model.units.kernel, np.concatenate(rows), rng)


def _descended(surveyor: Surveyor, best: Array, widest: Array) -> tuple[Round, bool]:
    """Small rounds until the steps are short, and then a large one that must hold its own step."""
    calls, p = surveyor.calls, len(widest)
    small, large = (max(int(s * calls.budget), 6 * p + 4) for s in (_ROUND, _LAST_ROUND))
    some = best[: max(len(best) // 2, 1)]
    # The member nearest to the others. Their mean may lie between two valleys.
    gaps = np.abs((some[:, None] - some) / (some.std(axis=0) + 1e-300)).sum(axis=(1, 2))
    centre = some[gaps.argmin()]
    _, sizes, vectors = np.linalg.svd(np.vstack([best - centre, 1e-6 * np.diag(widest)]), False)
    axes, stride, before = within(vectors.T * sizes / len(best) ** 0.5, widest), 1.0, np.zeros(p)
    last, settled, tried = None, False, 0
    while calls.left > 6 * p + 4:
        final = settled or calls.left < large + small + 1
        allowed = small if not final else large if calls.left > 2 * large else calls.left - 1
        if (found := surveyor.around(centre, axes, allowed, 0.35 if final else 0.25)) is None:
            centre, axes = (centre + (last.centre if last else best[0])) / 2, axes / 2
            continue
        last, lost, tried = found, found.lost(), tried + 1
        step = found.step - lost @ (lost.T @ found.step)
        length = np.abs(step).max()
        if final and length < _INSIDE:
            return last, True
        # Steps that turn back are overshooting.
        move = axes @ step * min(1, _LONGEST_STEP / (length + 1e-300))
        turned = np.linalg.solve(axes, before) @ step < 0
        stride = max(stride / 2, 0.25) if turned else min(1.5 * stride, 1.0)
        centre, before = centre + stride * move / max(np.abs(move / widest).max() / 1.5, 1), move
        # An ellipsoid that has grown along a curved ridge would see slopes that the ridge lacks.
        extent = np.linalg.norm(axes / widest[:, None], 2)
        if curved := tried > 2 and found.bent > 1 and extent > 0.9:
            widest = widest * max(0.8 / found.bent**0.5, 0.3)
        axes = found.next_axes(widest, calls.model.length)
        growing = bool(lost.size) and extent < 0.9
        settled = length < _SETTLED and tried > 2 and not (curved or growing)
    if last is None:
        raise ValueError(f"simulate fails too often near the estimate: {calls.failures[-1]}")
    return last, False


def _flattened(model: BlackBox, marks: Landmarks, last: Round, linear: Array) -> BlackBox:
    """With theta measured from the centre. The plane is level along what the calls left open."""
    lost, reach = last.lost(), np.linalg.inv(last.axes)
    halves = last.halves @ (np.eye(len(linear)) - lost @ lost.T) @ reach
    # As in other models, a step of 1 changes the law by about its own size.
    sizes = np.linalg.norm(halves.mean(axis=0), axis=0) / (np.linalg.norm(last.mean) + 1e-300)
    widths = np.linalg.norm(last.axes, axis=1)
    spreads = np.where(linear, 1 / np.maximum(sizes, 0.1 / widths * bool(lost.size) + 1e-100), 1.0)
    halves, noise = halves * spreads, (halves[0] - halves[1]) * spreads / 2
    plane = Linearisation(
        last.mean, halves.mean(axis=0), noise.T @ noise, last.calls, last.moments, reach * spreads
    )
    own = zip(last.centre.tolist(), spreads.tolist(), strict=True)
    region = model.region | dict(zip(model.space.labels, own, strict=True))
    effects = np.diag(last.covariance) / (np.diag(last.apart(model.length)) + 1e-300)
    dependent = np.abs(np.log(effects + 1e-300)).max() > 3.3 * (2 / len(last.calls)) ** 0.5
    facts = {"region": region, "landmarks": marks, "plane": plane, "dependent": bool(dependent)}
    return model.changed(**facts).bound(model.units)


def _doubts(model: BlackBox, calls: Calls, last: Round) -> Iterator[Note]:
    size = np.linalg.norm(last.mean) + 1e-300
    chance = np.linalg.norm(last.calls - last.mean, axis=1).max() / size
    if model.units.n > model.length and calls.left:
        long = min(model.units.n, _LONG)
        (found,) = calls(last.centre[None], model.landmarks.mean, size=long)
        if found is not None and np.linalg.norm(found - last.mean) / size > chance:
            yield note("length-dependent", long=long, short=model.length)
    # The law is scaled to fit best, so that far outliers do not count.
    basis = np.column_stack([last.mean, last.slopes * (np.abs(last.step).max() < _LONGEST_STEP)])
    gap = np.linalg.norm(last.seen - basis @ np.linalg.lstsq(basis, last.seen)[0]) / size
    if gap > max(_LARGE_MISFIT, 1.3 * chance):
        yield note("simulator-misfit", size=gap)
    elif not last.lost().size:
        shift = last.axes @ last.pull @ last.bend
        errors = np.sqrt(np.diag(last.axes @ last.covariance @ last.axes.T))
        if (bent := np.abs(shift) > _BENT * errors).any():
            yield note("not-quadratic", names=", ".join(np.array(model.space.labels)[bent]))
