"""Roots of estimating equations that are the gradient of no loss, and so allow no line search.

Every array has a first axis of groups, and no group's steps depend on the others.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmd_scale.arrays import TINY, TINY_ROOT, diagonal, nan_to_num, outer, times_vector
from mmd_scale.matrices import clearly_positive, plain_inverse, whitening
from mmd_scale.types import Array

_MOST_STEPS = 60  # from a fair start 3 to 10 suffice
# A step of under this many standard errors is the last, since what is left is about its square.
_LAST_STEP = 0.03
_LONGEST_LAST_STEP = 0.05  # in theta, since errors can be large where the rows say little
# A step of under this many errors is the last however long it is in theta, as where a level without
# events runs off.
_NO_GAIN = 1e-4
_LONGEST = 1.0  # of a step, in normal scores or in a coordinate that moves a law on its own
_UNDONE = 0.8  # a step that takes back this share of the last shows that the last was too long
_CUT = 0.5  # the share of Newton's step that is taken is then multiplied by this
_GROWTH = 1.3  # and after any other step by this: under 1 / _CUT, so that no cycle lasts
# Steps are those of Fisher's scoring once a mean score is this many of one row's deviations.
_FAR_FROM_THE_ROOT = 0.25
#: A Jacobian is taken as at least this share of the information in every direction.
LEAST_SLOPE = 0.01
_SINGULAR = 3e-14  # an eigenvalue of a correlation matrix, under which it is rounding


class Slopes(NamedTuple):
    """The estimating equations at one theta for each group, as means over the rows.

    ``score`` (groups, p) is their value, which is 0 at the root. ``jacobian`` is minus its
    derivative in theta, and ``information`` is what that would be for rows from the fitted laws.
    ``lost`` marks the groups whose laws explain next to no rows, or whose sums are not finite.

    ``curvature_correction`` corrects a step for the curvature of a nonlinear model. It takes the
    step and the mask of held coordinates, and returns the step that moves the laws as the Jacobian
    expects.
    """

    score: Array
    jacobian: Array
    information: Array
    lost: Array
    curvature_correction: Callable[[Array, Array], Array] | None = None


class Limits(NamedTuple):
    """Bounds on theta, and which coordinates limit the length of a step.

    ``separate`` (groups, p) marks the intercepts and the indicators' coefficients. Each can move a
    few rows' laws far while the others stay, so its own step is limited too.

    A ``curved`` model is a user's function. Its bounds are the user's, and differ by group. No
    check of a design has shown that its coordinates can be told apart.

    Laws that are ``saturating``, as those of classes are, lose their information far from the root,
    where any step then looks short. So a step at most doubles a coordinate, or undoes it.
    """

    lower: Array
    upper: Array
    separate: Array
    curved: bool = False
    saturating: bool = False

    def take(self, groups: Array) -> Limits:
        if not self.curved:
            return self
        return self._replace(lower=self.lower[groups], upper=self.upper[groups])

    def held(self, theta: Array, at: Slopes) -> Array:
        """Return a mask of the coordinates that stay put: at a bound, or redundant."""
        held = self.pressing(theta, nan_to_num(at.score))
        if self.curved:
            held |= redundant(at.information)
            if ((theta <= self.lower) | (theta >= self.upper)).any():
                step = times_vector(stable_inverse(at, held, 1.0), nan_to_num(at.score))
                held |= self.pressing(theta, step)
        return held

    def pressing(self, theta: Array, pull: Array) -> Array:
        """Return a mask of the coordinates that a pull presses against a bound."""
        return ((theta <= self.lower) & (pull <= 0)) | ((theta >= self.upper) & (pull >= 0))

    def shortened(self, theta: Array, step: Array) -> Array:
        """Return a step that ends just past the first bound on its way.

        A step that meets no bound keeps its length. Coordinates that press on a bound do not move.
        """
        room = np.where(step > 0, self.upper, self.lower) - theta
        step = step * ~self.pressing(theta, step)
        with np.errstate(all="ignore"):
            shares = np.where(step == 0, 1.0, room / step * (1 + 1e-9))
        return step * np.minimum(shares.min(axis=1, keepdims=True), 1.0)


def redundant(information: Array) -> Array:
    """Return a mask with one coordinate for each direction in which the rows say nothing."""
    information = nan_to_num(information)
    sizes = np.sqrt(np.abs(diagonal(information)))
    is_redundant = ~(sizes > TINY_ROOT)
    if clearly_positive(information):
        return is_redundant
    identity = np.eye(sizes.shape[1])
    while True:
        remaining = np.where(is_redundant, np.inf, sizes)
        eigenvalues, axes = np.linalg.eigh(
            information / outer(remaining, remaining) + is_redundant[..., None] * identity
        )
        flat = np.flatnonzero(eigenvalues[:, 0] < _SINGULAR)
        if not flat.size:
            return is_redundant
        is_redundant[flat, np.abs(axes[flat, :, 0]).argmax(axis=1)] = True


def stable_inverse(slopes: Slopes, held: Array, least: Array | float) -> Array:
    """Return the Jacobian's inverse, with 0 for the coordinates that are held.

    Where the Jacobian is under ``least`` times the information, it is raised to that. So Newton's
    steps lead away from a root that plain steps along the score would leave.
    """
    free = outer(~held, ~held)
    held_identity = held[..., None] * np.eye(held.shape[1])
    information = np.where(free, slopes.information, 0.0)
    jacobian = np.where(free, nan_to_num(slopes.jacobian), held_identity)
    if clearly_positive((jacobian + jacobian.mT) / 2 - np.reshape(least, (-1, 1, 1)) * information):
        return plain_inverse(jacobian) * free
    white = whitening(information + held_identity)
    relative = white @ jacobian @ white.mT
    eigenvalues, axes = np.linalg.eigh((relative + relative.mT) / 2)
    rounding = _SINGULAR * np.abs(relative).max(axis=(1, 2))[:, None]
    floor = np.maximum(np.reshape(least, (-1, 1)), rounding)
    relative += (axes * np.maximum(floor - eigenvalues, 0)[:, None]) @ axes.mT
    return white.mT @ np.linalg.solve(relative, white) * free


def solve(
    function: Callable[[Array, Array], Slopes], start: Array, limits: Limits, n: float
) -> tuple[Array, Array]:
    """Return each group's root near a start, and whether its steps came to an end.

    ``function`` takes some groups' thetas and their places, and gives means over n rows. Far from
    the root the steps are those of Fisher's scoring, and near it Newton's. A group whose start is
    not finite keeps it, and has not converged. Nor has a group that is ``lost``.
    """
    theta = start.copy()
    converged = np.zeros(len(start), bool)
    groups = np.flatnonzero(np.isfinite(start).all(axis=1))
    shares = np.ones(len(start))  # of Newton's step, that each group takes
    last_steps = np.zeros(start.shape)
    for _ in range(_MOST_STEPS):
        if not len(groups):
            break
        at = function(theta[groups], groups)
        bounds = limits.take(groups)
        held = bounds.held(theta[groups], at)
        step = times_vector(inverse_for_a_step(at, held), nan_to_num(at.score))
        information = nan_to_num(at.information)
        length = np.sqrt(np.abs(_product(step, information, step)))  # in normal scores
        ended = _is_last(step, length * n**0.5, limits.curved)
        undone = _undoes(step, last_steps[groups], information, shares[groups])
        shares[groups] = np.minimum(shares[groups] * np.where(undone, _CUT, _GROWTH), 1)
        reach = np.maximum(length, np.abs(step * limits.separate[groups]).max(axis=1))
        if limits.saturating:
            sizes = np.maximum(np.abs(theta[groups]), 1)
            reach = np.maximum(reach, np.abs(step / sizes).max(axis=1))
        step = step * (shares[groups] / np.maximum(reach / _LONGEST, 1))[:, None]
        if at.curvature_correction:
            step = at.curvature_correction(bounds.shortened(theta[groups], step), held)
        last_steps[groups] = step
        theta[groups] = np.clip(theta[groups] + step, bounds.lower, bounds.upper)
        converged[groups] = ended & ~at.lost
        groups = groups[~(ended | at.lost)]
    return theta, converged


def inverse_for_a_step(at: Slopes, held: Array) -> Array:
    """Return the Jacobian's inverse, made more like the information's the larger the score is."""
    score = nan_to_num(at.score)
    largest_score = np.abs(score * ~held / np.sqrt(diagonal(at.information) + TINY)).max(axis=1)
    least_slope = np.clip(largest_score / _FAR_FROM_THE_ROOT, LEAST_SLOPE, 1)
    return stable_inverse(at, held, least_slope)


def _product(left: Array, matrices: Array, right: Array) -> Array:
    """Return each group's inner product of two vectors, in the metric of its matrix."""
    return np.vecdot(left, times_vector(matrices, right))


def _is_last(step: Array, in_errors: Array, curved: bool) -> Array:
    """Return a mask of the groups whose step is so short that no other need follow.

    A ``curved`` model's coordinates have no unit in which a step could be long.
    """
    short = curved | (np.abs(step).max(axis=1) < _LONGEST_LAST_STEP)
    return (in_errors < _NO_GAIN) | ((in_errors < _LAST_STEP) & short)


def _undoes(step: Array, last: Array, information: Array, shares: Array) -> Array:
    """Return a mask of the groups whose step takes back most of the ``last``.

    The last step was cut to its group's entry in ``shares``, and ``step`` is not cut yet. A step
    that is under half as long as the last shows progress, and so never counts.
    """
    square = np.abs(_product(step, information, step))
    turns_back = _product(last, information, step) < -_UNDONE * shares * square
    return turns_back & (_product(last, information, last) < 4 * square)
