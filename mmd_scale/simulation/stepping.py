"""Gauss-Newton steps from the global search's best thetas, with one round of calls for each.

Steps are measured in z, the coordinates in which a round's ellipsoid is a sphere.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import orth

from mmd_scale.arrays import TINY
from mmd_scale.simulation.calls import Calls
from mmd_scale.simulation.rounds import Experiment, Round, within
from mmd_scale.types import Array

_SMALL_ROUND, _LAST_ROUND = 0.03, 0.2  # shares of the budget for a round on the way, and the last
# The shares of their calls at the centre. The last round needs more there, to give the errors.
_CENTRAL, _CENTRAL_AT_LAST = 0.25, 0.35
#: The longest step that is taken, in its largest coordinate of z.
LONGEST_STEP = 3.0
_SETTLED_STEP = 0.7  # a step that stays well inside the ellipsoid ends the small rounds
_CONVERGED_STEP = 1.5  # a last round has converged if its step stays about where it has measured
_LONGEST_MOVE = 1.5  # of the centre in any coordinate of theta, as a multiple of ``widest``
_WARM_UP_ROUNDS = 2  # in which the ellipsoid is still finding its size
# The stride is the share of a step that is taken. It halves when a step turns back on the last one.
_LEAST_STRIDE = 0.25  # so that noise, which also turns steps back, cannot halt the descent
_STRIDE_GROWTH = 1.5  # otherwise. It is under 2, so that steps which keep turning are damped
_AT_THE_LIMIT = 0.9  # the share of its limits from which an ellipsoid has stopped growing
# Where a round's ``bend`` exceeds one call's noise, the ellipsoid's limits shrink to this share of
# the size at which the two would be equal.
_STRAIGHT_SHARE = 0.8
_STRONGEST_SHRINKING = 0.3  # the least factor on the limits in one round, since a bend is noisy
_PROFILE_SHARE = 0.1  # of the budget, which is kept to follow a parameter back from its bound
_INWARD_MOVES = np.arange(1, 11) * 0.6  # in its logit or logarithm, up to a factor of 400
_LEAST_PROFILE_CALLS = 8  # at each move. Fewer would be too noisy, since they are split in halves
_PROFILE_ERRORS = 2  # the data allow a move until it is this many errors off, as in a 95% interval
_ALONE = 0.95  # the cosine from which a flat direction is that of one parameter


def descend(experiment: Experiment, best: Array, widest: Array) -> tuple[Round, bool]:
    """Return the last round, and whether the steps converged.

    Rounds are small until the steps are short. Then comes a large one, which has converged if its
    own step is short too. ``widest`` limits the ellipsoid in each coordinate of theta.
    """
    calls, p = experiment.calls, len(widest)
    centre, axes = _first_ellipsoid(best, widest)
    last_round = None
    last_move, stride = np.zeros(p), 1.0
    rounds_done, reserved_calls, settled = 0, 0, False
    while calls.left - reserved_calls > _least_calls(p):
        allowed, is_final = _size_of_next_round(calls, reserved_calls, settled)
        central = _CENTRAL_AT_LAST if is_final else _CENTRAL
        this_round = experiment.around(centre, axes, allowed, central)
        if this_round is None:  # too many calls failed, so it retreats to where they worked
            centre = (centre + (last_round.centre if last_round else best[0])) / 2
            axes = axes / 2
            continue
        last_round = this_round
        rounds_done += 1

        undetermined = this_round.undetermined()
        reserved_calls = int(_PROFILE_SHARE * calls.budget) if undetermined.size else 0
        step = this_round.step - undetermined @ (undetermined.T @ this_round.step)
        length = np.abs(step).max()
        if is_final and length < _CONVERGED_STEP:
            return this_round, True

        move = axes @ step * min(1, LONGEST_STEP / (length + TINY))
        overshot = np.linalg.solve(axes, last_move) @ step < 0
        stride = max(stride / 2, _LEAST_STRIDE) if overshot else min(_STRIDE_GROWTH * stride, 1.0)
        centre = centre + stride * move / max(np.abs(move / widest).max() / _LONGEST_MOVE, 1)
        last_move = move

        # An ellipsoid that has grown along a curved ridge would see slopes that the ridge lacks.
        warmed_up = rounds_done > _WARM_UP_ROUNDS
        extent = np.linalg.norm(axes / widest[:, None], 2)
        curved = warmed_up and this_round.relative_bend > 1 and extent > _AT_THE_LIMIT
        if curved:  # a bend grows with the square of the ellipsoid's size
            shrinking = _STRAIGHT_SHARE / this_round.relative_bend**0.5
            widest = widest * max(shrinking, _STRONGEST_SHRINKING)
        axes = this_round.next_axes(widest, calls.model.length)
        growing = bool(undetermined.size) and extent < _AT_THE_LIMIT
        settled = warmed_up and length < _SETTLED_STEP and not (curved or growing)
    if last_round is None:
        raise ValueError(f"simulate fails too often near the estimate: {calls.failures[-1]}")
    return last_round, False


def _first_ellipsoid(best: Array, widest: Array) -> tuple[Array, Array]:
    """Return a centre among the better half of the best thetas, and axes that span them all."""
    leaders = best[: max(len(best) // 2, 1)]
    # The member nearest to the others. Their mean may lie between two valleys.
    gaps = np.abs((leaders[:, None] - leaders) / (leaders.std(axis=0) + TINY)).sum(axis=(1, 2))
    centre = leaders[gaps.argmin()]
    # The added rows keep every axis above 0.
    offsets = np.vstack([best - centre, 1e-6 * np.diag(widest)])
    _, sizes, vectors = np.linalg.svd(offsets, full_matrices=False)
    return centre, within(vectors.T * sizes / len(best) ** 0.5, widest)


def _least_calls(p: int) -> int:
    """Return the size of the smallest round: 4p calls in pairs, and the rest for the centre."""
    return 6 * p + 4


def _size_of_next_round(calls: Calls, reserved: int, settled: bool) -> tuple[int, bool]:
    """Return the calls that the next round may make, and whether it is meant to be the last."""
    least = _least_calls(calls.model.space.size)
    small = max(int(_SMALL_ROUND * calls.budget), least)
    large = max(int(_LAST_ROUND * calls.budget), least)
    left = calls.left - reserved
    if not settled and left > large + small:
        return small, False
    # One call is kept for the check of a call's length.
    return (large if left > 2 * large else left - 1), True


def open_shift(experiment: Experiment, last: Round, linear: Array) -> Array:
    """Return the mean features' change as a parameter moves one standard error off its bound.

    Its slope is 0 there, so the others' errors would take it as known. It is moved inwards for as
    long as the data allows, as in a profile likelihood. ``linear`` marks those without a bound.
    The result is 0 if no parameter is at its bound, or if too few calls are left.
    """
    calls, identity = experiment.calls, np.eye(len(linear))
    shift = np.zeros(len(last.mean))
    count = min(int(_PROFILE_SHARE * calls.budget), calls.left) // len(_INWARD_MOVES)
    undetermined = last.undetermined()
    flat_moves = last.axes @ undetermined
    bounded_moves = np.where(linear[:, None], 0.0, flat_moves)
    if not bounded_moves.any() or count < _LEAST_PROFILE_CALLS:
        return shift
    k = np.abs(bounded_moves).max(axis=1).argmax()
    if np.linalg.norm(orth(flat_moves)[k]) < _ALONE:  # it only trades against another
        return shift

    # The changes of the mean features that the other parameters, and any mass, can make up for.
    determined_slopes = last.slopes @ (identity - undetermined @ undetermined.T)
    by_mass = last.mean if last.contaminated else np.zeros(len(last.mean))
    basis = orth(np.column_stack([determined_slopes, by_mass]), 1e-9)
    for distance in _INWARD_MOVES:
        theta = last.centre - np.sign(last.centre[k]) * distance * identity[k]
        means = calls(np.tile(theta, (count, 1)), experiment.landmarks.mean)
        changes = np.array([mean - last.mean for mean in means if mean is not None])
        if len(changes) < count:
            break
        # Half of the calls give the direction that nothing makes up for, and half test it.
        direction = changes[::2].mean(axis=0)
        direction -= basis @ (basis.T @ direction)
        misfits = (changes[1::2] - last.residual) @ direction
        shift = changes.mean(axis=0)
        if misfits.mean() > _PROFILE_ERRORS * (last.calls @ direction).std():
            break
    return shift / _PROFILE_ERRORS
