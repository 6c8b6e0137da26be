"""A start for the effects and the smooths: Huber's regression on the first link's scale.

Its loss is convex, and a far row or level pulls on it no harder than a near one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mmd_scale.arrays import whitening
from mmd_scale.data.rows import WEIGHT, Block, Rows
from mmd_scale.engine.estimation.multilevel.passes import Factor, Point, View
from mmd_scale.engine.estimation.multilevel.scoring import State, weighted
from mmd_scale.engine.estimation.multilevel.system import System, curves
from mmd_scale.errors import Refusal
from mmd_scale.inference.components import weights_at
from mmd_scale.regression.lines import Known
from mmd_scale.regression.model import Split
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

_MOST_PASSES = 25  # three or four are usual. Each brings a far level three times as near.
_SETTLED = 0.3  # scales, by which a step may still move the fitted values of all but a few rows
_WEAK = 3.0  # times the effects' robust deviation, so that a single row can move its level
_MAD = 1.4826
_ABSORBED = 1e-6  # the share of a covariate's information under which absorbed levels leave none
#: The most numbers that the levels' sums may hold, which take 0.8 GB.
_MOST_SUMS = 10**8


def standardised(rows: Rows, model: ScoresRegression) -> Rows:
    return rows.standardised(model.units.centre, model.units.bandwidth)


def first_state(model: ScoresRegression, rows: Rows) -> State:
    """Return the state of a started model without any effects."""
    if (
        size := sum(len(g.levels) * len(g.terms) for g in model.groupings) * model.space.size
    ) > _MOST_SUMS:
        raise ValueError(
            f"the effects times the parameters are {size:,}, and the limit is {_MOST_SUMS:,}. Give "
            "any factor with many coefficients as a random effect, or absorb it"
        )
    unit, factors = model.steps[0, 0], []
    members = model.split(rows.subsample).members
    for grouping, own in zip(model.groupings, members, strict=True):
        levels, width = len(grouping.levels), len(grouping.terms)
        basis, ones = _basis(grouping.name, own.covariates, grouping.blocks), np.ones(levels)
        none = np.zeros((levels, width)), np.zeros((levels, width, width))
        factors.append(Factor(basis, *none, unit**2 * np.eye(width), ones, ones))
    point = Point(model, model.starts[0, 0], factors, _unit_of_weights(rows), scale=unit)
    found = curves(model)
    # A smooth starts with about half of its degrees of freedom.
    return State(point, found, np.array([np.median(c.units**2) / rows.count for c in found]))


def _basis(name: str, covariates: Array, blocks: list[Array]) -> Array:
    """Return the matrix that makes the covariates of each block orthonormal, far rows aside."""
    found = np.eye(covariates.shape[1])
    for block in blocks:
        own = covariates[:, block]
        low, high = np.quantile(own, [0.02, 0.98], axis=0)
        own = np.where(high > low, np.clip(own, 3 * low - 2 * high, 3 * high - 2 * low), own)
        sizes = np.sqrt((own**2).mean(axis=0))
        if not sizes.all() or np.linalg.matrix_rank(own / sizes) < len(block):
            raise Refusal(f"the covariates of the random effects of {name!r} are collinear or 0")
        found[np.ix_(block, block)] = whitening(own.T @ own / len(own)).T
    return found


def _unit_of_weights(rows: Rows) -> float:
    """Return the unit in which the weights add up to the rows that they are worth."""
    if WEIGHT not in rows.cleaner.row_metadata:
        return 1.0
    return float(rows.reduce(_squared_weights, "weights", packed=True) / rows.total_weight)


def _squared_weights(block: Block) -> float:
    return float((block.weights**2 / block.counts).sum())


def started(
    model: ScoresRegression, data: Rows, restart: Callable[[Known], ScoresRegression]
) -> State:
    """Return the state from which the kernel takes over. ``restart`` suits a model to a line."""
    state = first_state(model, data)
    if model.binary or not model.family.central:
        return state
    rows, first = standardised(data, model), state.point.scale
    sample = Block(rows.subsample)
    for count in range(_MOST_PASSES):
        before = View(state.point, sample).etas[0]
        system = state.system(rows)
        if not count:
            check_absorbed(system)
        state, pulled = _advanced(state, system)
        view = View(state.point, sample)
        scale = max(_scale(view), 1e-9 * first)
        moved = np.quantile(np.abs(view.etas[0] - before), 0.99) / scale
        shrinking = scale < 0.7 * state.point.scale
        state = replace(state, point=replace(state.point, scale=scale))
        if max(moved, pulled) < _SETTLED and not shrinking:
            break
    return _for_the_kernel(state, restart)


def check_absorbed(system: System) -> None:
    """Refuse a covariate that the absorbed factors explain."""
    model = system.point.model
    if not (names := [each.name for each in model.groupings if each.absorbed]):
        return
    own = np.flatnonzero(~system.held & (model.layout[0] == 0))
    sizes = np.sqrt(np.diag(system.tallies.information) + system.penalty)[own]
    values, axes = np.linalg.eigh(system.information[np.ix_(own, own)] / np.outer(sizes, sizes))
    if values[0] < _ABSORBED:
        labels = np.array(model.labels(None))[own]
        label = labels[np.abs(axes[:, 0] * (labels != "intercept")).argmax()]
        raise Refusal(
            f"the covariate {label.removeprefix('coef[').removesuffix(']')!r} does not vary within "
            f"the levels of {' and '.join(map(repr, names))}, which absorb it. Leave it out, or "
            f"use the term (1 | {names[0]})"
        )


def _advanced(state: State, system: System) -> tuple[State, float]:
    """Return the state after a step, and the furthest that it took a level towards its rows."""
    point, factors, pulled = state.point, [], 0.0
    for k, old in enumerate(point.factors):
        values = old.values + system.steps[k]
        # A far level's leap drags the intercept for one step, and all the others with it.
        gaps = values - np.median(values, axis=0)
        sizes, steps = (np.linalg.norm(each, axis=1) for each in (gaps, system.steps[k]))
        spread = _WEAK * max(_MAD * np.median(sizes), point.scale)
        pulled = max(pulled, float((steps / np.maximum(sizes, spread)).max()))
        factors.append(
            old._replace(
                values=values,
                variances=system.shares(k),
                covariance=spread**2 * np.eye(values.shape[1]),
                weights=spread / np.maximum(2 * sizes, spread),
            )
        )
    point = replace(point, theta=point.theta + system.step, factors=factors)
    return replace(state, point=point, variances=state.smoothed(system)[0]), pulled


def _scale(view: View) -> float:
    """Return the residuals' robust deviation, as it would be had each not been fitted."""
    left = 1 - np.minimum(view.variance / view.point.scale**2, 1)
    sizes = np.abs(view.residuals) / np.sqrt(np.maximum(left, 0.1))
    sizes = sizes[np.isfinite(sizes) & (left >= min(0.3, np.quantile(left, 0.9)))]
    return _MAD * float(np.median(sizes)) if len(sizes) else view.point.scale


def _for_the_kernel(state: State, restart: Callable[[Known], ScoresRegression]) -> State:
    point, old = state.point, state.point.model
    values, first = old.space.decode(point.theta[None]), old.predictors[0]
    coefficients = old.steps[0, 0] * np.r_[values[first.intercept], values[first.coef][0]]
    coefficients[0] += old.origins[0, 0]
    model = restart(Known(coefficients, functools.partial(_left_out_effects, point)))
    factors = []
    for each, grouping in zip(point.factors, model.groupings, strict=True):
        spreads = np.maximum(_MAD * np.median(np.abs(each.values), axis=0), 0.1 * point.scale)
        distances = np.vecdot(each.values, each.values / spreads**2) * (not grouping.absorbed)
        own = each._replace(covariance=np.diag(spreads**2), variances=0.5 * each.variances)
        factors.append(weighted(own, weights_at(distances, len(spreads))))
    point = Point(model, model.starts[0, 0], factors, point.unit)
    return State(point, curves(model), state.variances)


def _left_out_effects(point: Point, rows: Split) -> Array:
    """Return the rows' sums of effects, with the noise that fitting them took from the rows."""
    found, rng = np.zeros(len(rows.y)), np.random.default_rng(0)
    for own, each in zip(point.members(rows), point.factors, strict=True):
        deviation = np.sqrt(np.clip(own.variance(each.variances), 0, point.scale**2))
        found += own.times(each.values) + 0.7 * deviation * rng.standard_normal(len(found))
    return found
