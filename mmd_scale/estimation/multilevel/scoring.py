"""Steps of Fisher's scoring in theta, the effects and their variances, at one pass each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmd_scale.arrays import inverse_of_positive, times_vector
from mmd_scale.data.rows import Rows
from mmd_scale.estimation.multilevel.passes import tallies_at
from mmd_scale.estimation.multilevel.point import Factor, Point, Shapes
from mmd_scale.estimation.multilevel.system import Curve, System
from mmd_scale.inference import components
from mmd_scale.inference.components import Judgement
from mmd_scale.inference.fixed_point import Limits
from mmd_scale.inference.level_shapes import shapes_from
from mmd_scale.regression.attachment import attached_levels
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

_LONGEST = 1.5  # of an effect's step, in the first predictor's unit
# Under this weight a level's rows lose their say too, since they may be codes that follow no slope.
_DISTRUSTED = 0.02
_LEAST_TRUST = 1e-6  # the least say that those rows keep
_EVENTS = 10.0  # from which the estimate of a level's log rate is about normal
# The largest variance of an effect that a kernel's terms are averaged over, in that unit. An
# absorbed level without any event has no bound to its own.
_WIDEST, _WIDEST_ABSORBED = 9.0, 0.25
_FREE_STEPS = 12  # after which levels may only join the fit, which ends any cycle
_SHORTEST = 0.1  # share of a step that is taken where steps keep turning back


@dataclass(frozen=True)
class State:
    """A point with the ``variances`` of its smooths, and how it was reached.

    ``moved`` is the last step's length in standard errors, and ``direction`` its direction. After
    steps that turned back, only the ``step_share`` of each is taken.
    """

    point: Point
    curves: Sequence[Curve]
    variances: Array
    moved: float = np.inf
    step_share: float = 1.0
    direction: Array | None = None
    #: The place of a random factor whose covariance the steps leave as it is.
    held_factor: int | None = None

    def system(self, rows: Rows, bounds: Limits | None = None) -> System:
        """Return the system at this point, from one pass."""
        point = self.point
        tallies = tallies_at(self.point, rows)
        penalty = np.zeros(len(point.theta))
        for curve, variance in zip(self.curves, self.variances, strict=True):
            penalty[curve.penalised] = curve.units**2 / variance
        held = ~(np.diag(tallies.information) + penalty > 0)
        if bounds:
            held |= bounds.pressing(point.theta, tallies.scores[:-1])
        return System(point, tallies, penalty, held)

    def smoothed(self, system: System) -> tuple[Array, Array]:
        """Return the smooths' next variances, and each step in standard errors."""
        theta = self.point.theta + system.step
        updates = np.zeros((2, len(self.curves)))
        for k, (_, _, places, units) in enumerate(self.curves):
            covariance = system.covariance[np.ix_(places, places)] * np.outer(units, units)
            updates[:, k] = components.smoothness_step(
                theta[places] * units, covariance, self.variances[k]
            )
        return updates[0], updates[1]


def judgement(system: System, k: int, step: Array | None = None) -> Judgement:
    """Return the judgement of random factor k after a step of its effects.

    The ``step`` is by default the system's.

    An outlying level whose rows are mostly left out is judged by where its effects stand.
    """
    factor = system.point.factors[k]
    level = system.levels[k]
    model = system.point.model
    evidence, conditional = system.evidence(k, system.steps[k] if step is None else step)
    least_precision = _EVENTS if model.family.discrete else 0.0
    distances = components.distances(evidence, conditional, factor.covariance, least_precision)
    of_the_effects = np.vecdot(
        factor.values, factor.values @ inverse_of_positive(factor.covariance)
    )
    mostly_left_out = (factor.weights < 0.5) & (2 * level.closeness < level.rows)
    distances = np.where(mostly_left_out, of_the_effects, distances)
    weights = factor.masses * attached_levels(distances, factor.values.shape[1])
    blocks = model.groupings[k].blocks
    return components.judged(evidence, conditional, factor.covariance, blocks, distances, weights)


def advanced(state: State, system: System, bounds: Limits, only_joining: bool) -> State:
    """Return the state after one step. If ``only_joining``, no further level is left out."""
    point = state.point
    excess = _excess(system, bounds)
    variances, variance_moves = state.smoothed(system)
    errors = np.sqrt(np.diag(system.covariance)) + 1e-300
    moves = [system.step / errors, variance_moves * np.sign(variances - state.variances)]
    target_factors = []
    for k in range(len(point.factors)):
        factor, move = _after_a_full_step(system, k, excess, k == state.held_factor)
        if only_joining:
            factor = weighted(factor, np.maximum(factor.weights, point.factors[k].weights))
        target_factors.append(factor)
        moves.append(move)
    direction = np.concatenate(moves)
    share = state.step_share
    if state.direction is not None:
        turned = direction @ state.direction < -0.5 * state.direction @ state.direction
        share = max(share / 2, _SHORTEST) if turned else min(share * 1.2, 1.0)
    point = replace(
        point,
        theta=np.clip(point.theta + system.step * share / excess, bounds.lower, bounds.upper),
        factors=[
            _between(*pair, share) for pair in zip(point.factors, target_factors, strict=True)
        ],
        leverage=_leverage(system),
        absorbed_leverage=_absorbed_leverage(system),
        shapes=_shapes(system),
    )
    variances = state.variances * (variances / state.variances) ** share
    moved = float(np.abs(direction).max() * share)
    return State(point, state.curves, variances, moved, share, direction, state.held_factor)


def _excess(system: System, bounds: Limits) -> float:
    """Return how many times theta's step is too long, and at least 1."""
    model = system.point.model
    step = system.step
    in_scores = np.sqrt(abs(step @ system.information @ step) / system.tallies.weight)
    # Effects make up for a move of a location, which may then be many times the noise.
    located = (model.owners == 0) & (model.family.moves == "loc")
    return max(in_scores, np.abs(step * bounds.separate[0] * ~located).max(), 1.0)


def solved(
    state: State, rows: Rows, bounds: Limits, rung: Rung, tolerance: float, most_steps: int
) -> tuple[State, System]:
    """Return the state after steps on a rung, and the system that gave the last of them."""
    same_rung = rung == state.point.rung
    state = replace(state, point=replace(state.point, rung=rung), step_share=1.0, direction=None)
    for count in range(most_steps):
        system = state.system(rows, bounds)
        state = advanced(state, system, bounds, only_joining=count >= _FREE_STEPS)
        if not (count or same_rung):  # the effects' variances were still those of the last rung
            state = replace(state, direction=None)
        elif state.moved < tolerance:
            break
    return state, system


def _leverage(system: System) -> float:
    """Return theta's degrees of freedom, over the rows that count."""
    freedom = np.vdot(system.integrated, system.information - system.prior_information)
    return float(freedom / _rows_that_count(system))


def _absorbed_leverage(system: System) -> float:
    """Return the absorbed effects' degrees of freedom, over the rows that the laws explain."""
    point = system.point
    parts = zip(system.freedoms, point.factors, point.model.groupings, strict=True)
    freedom = sum(freedoms @ factor.masses for freedoms, factor, each in parts if each.absorbed)
    return float(freedom / system.tallies.explained_rows)


def _rows_that_count(system: System) -> float:
    return system.tallies.explained_rows if system.point.on_top else system.tallies.weight


def _shapes(system: System) -> Shapes | None:
    """Return the shapes of the levels' posteriors, from the profiles of the system's pass."""
    shapes = system.point.shapes
    if not shapes:
        return None
    return shapes._replace(masses=shapes_from(system.profiles[:, 0]))


def _after_a_full_step(system: System, k: int, excess: float, held: bool) -> tuple[Factor, Array]:
    """Return a factor after a step, and how far its variances and effects would go, in errors.

    The effects keep pace with theta, whose step is shortened by its ``excess``.
    """
    model = system.point.model
    old = system.point.factors[k]
    full_step = system.steps[k]
    squares = np.vecdot(full_step, times_vector(system.levels[k].information, full_step))
    # Single levels may be torn between two sets of rows, and theta's own step shows what matters.
    moved = [0.1 * np.minimum(squares, 1).mean() ** 0.5]
    with_theta = -system.loadings[k] @ system.step
    longest = _LONGEST * model.steps[0, 0]
    step = (with_theta + _shortened(full_step - with_theta, longest)) / excess
    if model.family.moves != "loc":  # where a level without information may follow theta anywhere
        step = _shortened(step, 2 * longest)
    variances = _capped(system.point, k, system.shares(k))
    new = old._replace(values=old.values + step, variances=variances)
    grouping = model.groupings[k]
    if grouping.absorbed or held:
        return new, np.array(moved)
    judged = judgement(system, k, step)
    next_covariance, size = components.stepped(judged, old.covariance, grouping.blocks)
    moved.append(size * np.sign(np.trace(judged.precision @ (next_covariance - old.covariance))))
    new = weighted(new._replace(covariance=next_covariance), judged.weights / old.masses)
    return new, np.array(moved)


def _shortened(steps: Array, longest: float) -> Array:
    """Return each level's step, cut to some length if it is longer."""
    return steps / np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / longest, 1)


def weighted(factor: Factor, weights: Array) -> Factor:
    """Return the factor with its levels' weights, and the trust that follows from them."""
    trust = np.clip(weights / _DISTRUSTED, _LEAST_TRUST, 1.0)
    return factor._replace(weights=np.maximum(weights, _LEAST_TRUST**2), trust=trust)


def _capped(point: Point, k: int, variances: Array) -> Array:
    """Return the variances within a bound, which an outlying level has no prior to give."""
    model = point.model
    absorbed = point.model.groupings[k].absorbed
    if point.on_top:
        most = np.inf if absorbed else np.trace(point.factors[k].covariance)
    else:
        widest = _WIDEST_ABSORBED if absorbed and model.family.discrete else _WIDEST
        most = widest * model.steps[0, 0] ** 2
    return variances / np.maximum(np.einsum("jaa->j", variances) / most, 1)[:, None, None]


def _between(old: Factor, new: Factor, share: float) -> Factor:
    """Return a factor that is some of the way to another."""
    between = new._replace(
        values=old.values + (new.values - old.values) * share,
        covariance=old.covariance + (new.covariance - old.covariance) * share,
    )
    return weighted(between, old.weights + (new.weights - old.weights) * share)
