"""Steps of Fisher's scoring in theta, the effects and their variances, at one pass each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmd_scale.arrays import TINY, TINY_ROOT, diagonal
from mmd_scale.data.rows import Rows
from mmd_scale.estimation.multilevel.judging import judgement
from mmd_scale.estimation.multilevel.passes import tallies_at
from mmd_scale.estimation.multilevel.point import Factor, Point, Shapes
from mmd_scale.estimation.multilevel.system import SmoothTerm, System
from mmd_scale.inference import components
from mmd_scale.inference.acceleration import History, Step
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.inference.level_shapes import shapes_from
from mmd_scale.matrices import inverse_blocks
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

_LONGEST_EFFECT_STEP = 1.5  # in the first predictor's unit
# The largest variance of an effect that a kernel's terms are averaged over, in that unit squared.
_MOST_VARIANCE = 9.0
# The same for absorbed levels of counts, since one without any event has no bound to its variance.
_MOST_ABSORBED_VARIANCE = 0.25
_FREE_STEPS = 12  # after which levels may only join the fit, which ends any cycle
# The levels' moves count only this much in a step's length. Single levels may be torn between two
# sets of rows for ever, and theta's own step shows what matters.
_LEVEL_MOVES_WEIGHT = 0.1
_MOST_CHANGE = 4.0  # the largest factor by which Anderson's acceleration may change a variance


@dataclass(frozen=True)
class State:
    """A point with the prior variances of its smooths, and how it was reached.

    ``step_length`` is that of the last step, in standard errors. The ``history`` has the latest
    steps on the same equations.
    """

    point: Point
    smooths: Sequence[SmoothTerm]
    smooth_variances: Array
    step_length: float = np.inf
    history: History[Point] = field(default_factory=History)
    #: The place of a random factor whose covariance the steps leave as it is.
    held_factor: int | None = None
    #: Whether the steps judge which levels stand apart, or leave out the same ones.
    judging: bool = True

    @property
    def penalty(self) -> Array:
        """The precision that the smooths give each coordinate of theta."""
        penalty = np.zeros(len(self.point.theta))
        for smooth, variance in zip(self.smooths, self.smooth_variances, strict=True):
            penalty[smooth.penalised] = smooth.units**2 / variance
        return penalty

    def system(self, rows: Rows, bounds: Limits | None = None) -> System:
        """Return the system at this point, from one pass."""
        point = self.point
        tallies = tallies_at(self.point, rows)
        penalty = self.penalty
        # A coordinate of theta is held if nothing informs it, or if it presses on a bound.
        held = ~(np.diag(tallies.information) + penalty > 0)
        if bounds:
            theta_scores = tallies.scores[:-1]  # the last entry is the closeness
            held |= bounds.pressing(point.theta, theta_scores)
        return System(point, tallies, penalty, held).without_missing_information()

    def next_smooth_variances(self, system: System) -> tuple[Array, Array]:
        """Return the smooths' next variances, and each step in standard errors."""
        theta = self.point.theta + system.step
        variances, moves = np.zeros((2, len(self.smooths)))
        for k, (_, _, places, units) in enumerate(self.smooths):
            covariance = system.covariance[np.ix_(places, places)] * np.outer(units, units)
            variances[k], moves[k] = components.smoothness_step(
                theta[places] * units, covariance, self.smooth_variances[k]
            )
        return variances, moves


def advanced(state: State, system: System, bounds: Limits, only_joining: bool) -> State:
    """Return the state after one step. If ``only_joining``, no further level is left out."""
    point = state.point
    step_divisor = _step_divisor(system.step, system, bounds)
    smooth_variances, smooth_moves = state.next_smooth_variances(system)
    # A penalty may make a coefficient's error tiny, so that a move which changes no fitted value
    # would look long. Its error is then taken as at least what the rows alone would give.
    by_the_rows = np.where(system.penalty > 0, np.diag(system.tallies.information) + TINY, np.inf)
    errors = np.sqrt(np.maximum(np.diag(system.covariance), 1 / by_the_rows)) + TINY
    moves = [system.step / errors]
    factors, level_moves = [], []
    for k, old in enumerate(point.factors):
        factor, covariance_moves = _after_a_step(state, system, k, step_divisor)
        if only_joining:
            factor = factor.keeping(factor.attached | old.attached)
        factors.append(factor)
        moves.append(covariance_moves)
        level_moves.append(_level_moves(old, factor, system.factor_sums[k].information))
    end = replace(
        point,
        theta=np.clip(point.theta + system.step / step_divisor, bounds.lower, bounds.upper),
        factors=factors,
        leverage=_leverage(system),
        absorbed_leverage=_absorbed_leverage(system),
        shapes=_next_shapes(system),
    )
    level_lengths = [_LEVEL_MOVES_WEIGHT * np.mean(each**2) ** 0.5 for each in level_moves]
    step_length = float(np.abs(np.concatenate([*moves, smooth_moves, level_lengths])).max())
    step = Step(point, end, np.concatenate([*moves, *level_moves]))
    pairs = zip(point.factors, factors, strict=True)
    same_levels = all(np.array_equal(old.attached, new.attached) for old, new in pairs)
    history = state.history.with_step(step, smooth=same_levels and step_divisor == 1)
    point = _accelerated(history, system, bounds)
    return replace(
        state,
        point=point,
        smooth_variances=smooth_variances,
        step_length=step_length,
        history=history,
    )


def _level_moves(old: Factor, new: Factor, information: Array) -> Array:
    """Return the changes of the effects and of their variances, as one vector.

    The units are the standard error and the variance that a level's rows alone would give. No
    change counts for more than 1.
    """
    precisions = np.abs(diagonal(information))
    effects = (new.values - old.values) * np.sqrt(precisions)
    variances = diagonal(new.variances - old.variances) * precisions
    return (np.clip([effects, variances], -1, 1) * new.trust[:, None]).ravel()


def _accelerated(history: History[Point], system: System, bounds: Limits) -> Point:
    """Return the point of Anderson's acceleration, a weighted mean of the latest steps' points.

    The smooths' variances take no part. Their steps vanish at 0, where a mean would lead them.
    """
    points, weights = history.mixture()
    latest = points[-1]
    if len(points) == 1:
        return latest
    beyond_latest = weights @ [point.theta for point in points] - latest.theta
    weights[:-1] /= _step_divisor(beyond_latest, system, bounds)
    weights[-1] = 1 - weights[:-1].sum()

    def mean(values: Sequence[Any]) -> Any:
        return sum(weight * value for weight, value in zip(weights, values, strict=True))

    def mean_variances(matrices: Sequence[Array]) -> Array:
        return _limited_change(mean(matrices), matrices[-1])

    factors = [
        versions[-1]._replace(
            values=mean([each.values for each in versions]),
            variances=mean_variances([each.variances for each in versions]),
            covariance=mean_variances([each.covariance for each in versions]),
        )
        for versions in zip(*(point.factors for point in points), strict=True)
    ]
    theta = np.clip(mean([point.theta for point in points]), bounds.lower, bounds.upper)
    shapes = latest.shapes
    if shapes:
        shapes = shapes._replace(
            masses=mean([point.shapes.masses for point in points if point.shapes])
        )
    return replace(latest, theta=theta, factors=factors, shapes=shapes)


def _limited_change(proposed: Array, known: Array) -> Array:
    """Return ``proposed`` covariances, drawn towards ``known`` ones so that they stay positive."""
    change = proposed - known
    relative = inverse_blocks(known + TINY_ROOT * np.eye(known.shape[-1])) @ change
    size = np.sqrt(np.abs(np.einsum("...ab,...ba->...", relative, relative)))
    return known + change / np.maximum(size / (1 - 1 / _MOST_CHANGE), 1)[..., None, None]


def _step_divisor(step: Array, system: System, bounds: Limits) -> float:
    """Return the number, at least 1, by which a step of theta is divided to keep it safe.

    It then moves the rows' laws by at most one normal score, and no ``separate`` coordinate by
    more than 1, unless it belongs to a location.
    """
    model = system.point.model
    unpenalised = system.information - np.diag(system.penalty)
    in_scores = np.sqrt(abs(step @ unpenalised @ step) / system.tallies.weight)
    # Effects make up for a move of a location, which may then be many times the noise.
    located = (model.owners == 0) & (model.family.moves == "loc")
    return max(in_scores, np.abs(step * bounds.separate[0] * ~located).max(), 1.0)


def solved(
    state: State, rows: Rows, bounds: Limits, rung: Rung, tolerance: float, most_steps: int
) -> tuple[State, System]:
    """Return the state after steps on a rung, and the system that gave the last of them.

    The steps end with one of under ``tolerance`` standard errors, or after ``most_steps``.
    """
    same_rung = rung == state.point.rung
    if not same_rung:
        state = replace(state, point=replace(state.point, rung=rung), history=History())
    for count in range(most_steps):
        system = state.system(rows, bounds)
        state = advanced(state, system, bounds, only_joining=count >= _FREE_STEPS)
        if count == 0 and not same_rung:  # the effects' variances were still those of the last rung
            state = replace(state, history=History())
        elif state.step_length < tolerance:
            break
    return state, system


def _leverage(system: System) -> float:
    """Return theta's degrees of freedom, over the rows that count."""
    freedom = np.vdot(system.integrated_covariance, system.information - system.prior_information)
    return float(freedom / _rows_that_count(system))


def _absorbed_leverage(system: System) -> float:
    """Return the absorbed effects' degrees of freedom, over the rows that the laws explain."""
    point = system.point
    parts = zip(system.freedoms, point.factors, point.model.groupings, strict=True)
    freedom = sum(
        freedoms @ factor.sampling_weights for freedoms, factor, each in parts if each.absorbed
    )
    return float(freedom / system.tallies.explained_rows)


def _rows_that_count(system: System) -> float:
    return system.tallies.explained_rows if system.point.on_top else system.tallies.weight


def _next_shapes(system: System) -> Shapes | None:
    """Return the shapes of the levels' posteriors, from the log likelihoods of the last pass."""
    shapes = system.point.shapes
    if not shapes:
        return None
    return shapes._replace(masses=shapes_from(system.node_sums[:, 0], shapes.grid))


def _after_a_step(
    state: State, system: System, k: int, step_divisor: float
) -> tuple[Factor, Array]:
    """Return a factor after a step, and the moves of its covariance in standard errors.

    The effects keep pace with theta, so their step is divided by its ``step_divisor`` too.
    """
    model = system.point.model
    old = system.point.factors[k]
    full_step = system.effect_steps[k]
    with_theta = -system.loadings[k] @ system.step
    longest = _LONGEST_EFFECT_STEP * model.predictor_units[0, 0]
    step = (with_theta + _shortened(full_step - with_theta, longest)) / step_divisor
    grouping = model.groupings[k]
    # A random level without information could follow theta anywhere, so its step is limited. An
    # absorbed level needs long steps, to make up for the mean of a covariate such as the year.
    if model.family.moves != "loc" and not grouping.absorbed:
        step = _shortened(step, 2 * longest)
    variances = _capped(system.point, k, system.fitted_variances(k))
    new = old._replace(values=old.values + step, variances=variances)
    if grouping.absorbed or k == state.held_factor:
        return new, np.zeros(0)
    full_length, length = (
        np.linalg.norm(each, axis=1, keepdims=True) for each in (full_step, step)
    )
    share = np.minimum((length + TINY) / (full_length + TINY), 1.0)
    judged = judgement(system, k, share, state.judging)
    covariance, moves = components.stepped_covariance(judged, old.covariance, grouping.blocks)
    return new._replace(covariance=covariance).keeping(judged.weights > 0), moves


def _shortened(steps: Array, longest: float) -> Array:
    """Return each level's step, cut to some length if it is longer."""
    return steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / longest, 1)


def _capped(point: Point, k: int, variances: Array) -> Array:
    """Return factor k's ``variances`` by level, each scaled down if its trace passes a bound.

    An outlying level has next to no prior, so nothing else would bound its variance.
    """
    model = point.model
    absorbed = point.model.groupings[k].absorbed
    if point.on_top:
        most = np.inf if absorbed else np.trace(point.factors[k].covariance)
    else:
        widest = _MOST_ABSORBED_VARIANCE if absorbed and model.family.discrete else _MOST_VARIANCE
        most = widest * model.predictor_units[0, 0] ** 2
    return variances / np.maximum(np.einsum("jaa->j", variances) / most, 1)[:, None, None]
