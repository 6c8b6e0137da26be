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
from mmd_scale.design.groupings import Grouping
from mmd_scale.estimation.multilevel import refusals
from mmd_scale.estimation.multilevel.passes import LevelSums
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.estimation.multilevel.scoring import State, weighted
from mmd_scale.estimation.multilevel.system import System, curves
from mmd_scale.estimation.multilevel.view import View
from mmd_scale.regression import bulk
from mmd_scale.regression.attachment import attached_levels
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.lines import Known, linked_responses
from mmd_scale.regression.model import Split
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

_MOST_PASSES = 25  # three or four are usual. Each brings a far level three times as near.
_SETTLED = 0.3  # scales, by which a step may still move the fitted values of all but a few rows
_WEAK = 3.0  # times the effects' robust deviation, so that a single row can move its level
_MAD = 1.4826  # a normal law's standard deviation over its median absolute deviation
_LEAST_LEFT = 0.3  # of a row's noise in its residual, under which it says little of the scale


def standardised(rows: Rows, model: ScoresRegression) -> Rows:
    return rows.standardised(model.units.centre, model.units.bandwidth)


def first_state(model: ScoresRegression, rows: Rows) -> State:
    """Return the state of a started model without any effects."""
    unit = model.steps[0, 0]
    factors = []
    sample = Equations(model, Block(model.units.standardise(rows.subsample)))
    members = sample.rows.members
    near = sample.squared_radii[0] <= bulk.UNCHECKED**2
    unit_of_weights, masses = _weights_of_levels(model, rows)
    for grouping, membership, mass in zip(model.groupings, members, masses, strict=True):
        levels, width = len(grouping.levels), len(grouping.terms)
        basis = _basis(grouping, membership.covariates[near])
        ones = np.ones(levels)
        values = np.zeros((levels, width))
        variances = np.zeros((levels, width, width))
        factors.append(Factor(basis, values, variances, unit**2 * np.eye(width), ones, ones, mass))
    ties = Ties.of(sample.rows.y[None], sample.counts)
    uncoded = ties.lowest[0], ties.highest[0]
    point = Point(model, model.starts[0, 0], factors, unit_of_weights, scale=unit, uncoded=uncoded)
    smooths = curves(model)
    # A smooth starts with about half of its degrees of freedom.
    return State(point, smooths, np.array([np.median(c.units**2) / rows.count for c in smooths]))


def _basis(grouping: Grouping, covariates: Array) -> Array:
    """Return the matrix that makes the covariates of each block orthonormal."""
    refusals.check_random_terms(grouping, covariates)
    basis = np.eye(covariates.shape[1])
    for block in grouping.blocks:
        block_covariates = covariates[:, block]
        basis[np.ix_(block, block)] = whitening(
            block_covariates.T @ block_covariates / len(block_covariates)
        ).T
    return basis


def _weights_of_levels(model: ScoresRegression, rows: Rows) -> tuple[float, list[Array]]:
    """Return the unit of the weights, and each level's own in that unit.

    In its unit, the weights of some rows add up to the rows that they are worth.
    """
    masses = [np.ones(len(each.levels)) for each in model.groupings]
    if WEIGHT not in rows.cleaner.row_metadata:
        return 1.0, masses
    sums_of_block = functools.partial(_weights_by_level, model)
    overall, *factors = rows.reduce(
        sums_of_block, "weights", LevelSums.merged_by_factor, packed=True
    )
    unit = float(overall.sums[0, 1] / overall.sums[0, 0])
    for mass, (keys, sums) in zip(masses, factors, strict=True):
        has_weight = sums[:, 0] > 0
        mass[keys[has_weight]] = sums[has_weight, 1] / sums[has_weight, 0] / unit
    return unit, masses


def _weights_by_level(model: ScoresRegression, block: Block) -> list[LevelSums]:
    """Return the sums of the weights and of their squares: of all the rows, and then by level."""
    sums = np.c_[block.weights, block.weights**2 / block.counts]
    levels = [np.zeros(len(sums), int), *(each.levels for each in model.split(block.x).members)]
    return [LevelSums.merged([LevelSums(each, sums)]) for each in levels]


def started(
    model: ScoresRegression, data: Rows, restart: Callable[[Known], ScoresRegression]
) -> State:
    """Return the state from which the kernel takes over. ``restart`` suits a model to a line."""
    state = first_state(model, data)
    if model.binary or not model.family.central:
        return state
    rows = standardised(data, model)
    first_scale = state.point.scale
    sample = Block(rows.subsample)
    for count in range(_MOST_PASSES):
        before = View(state.point, sample).etas[0]
        system = state.system(rows)
        if not count:
            refusals.check_absorbed(system)
        state, pulled = _advanced(state, system)
        view = View(state.point, sample)
        scale = max(_scale(view), 1e-9 * first_scale)
        moved = np.quantile(np.abs(view.etas[0] - before), 0.99) / scale
        shrinking = scale < 0.7 * state.point.scale
        state = replace(state, point=replace(state.point, scale=scale))
        if max(moved, pulled) < _SETTLED and not shrinking:
            break
    return _for_the_kernel(state, restart)


def _advanced(state: State, system: System) -> tuple[State, float]:
    """Return the state after a step, and the furthest that it took a level towards its rows."""
    point = state.point
    factors = []
    pulled = 0.0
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
    """Return the residuals' robust deviation, as it would be had each not been fitted.

    Where the effects fit nearly every row, the scale stays as it is. Ties cannot take it to 0.
    """
    unspent = 1 - np.minimum(view.variance / view.point.scale**2, 1)
    telling = np.isfinite(view.residuals) & (unspent >= _LEAST_LEFT)
    if not telling.any():
        return view.point.scale
    sizes = (np.abs(view.residuals[telling]) / np.sqrt(unspent[telling]))[None]
    linked = linked_responses(view.point.model, view.plain.rows)[None, telling]
    ones = np.ones(sizes.shape)
    ties = Ties.of(linked, ones)
    return max(_MAD * np.median(sizes), ties.nearest_others(sizes, ones)[0], ties.step[0] / 2)


def _for_the_kernel(state: State, restart: Callable[[Known], ScoresRegression]) -> State:
    """Return the kernel's first state, with the model restarted from Huber's fit."""
    point = state.point
    old_model = state.point.model
    values = old_model.space.decode(point.theta[None])
    first = old_model.predictors[0]
    coefficients = old_model.steps[0, 0] * np.r_[values[first.intercept], values[first.coef][0]]
    coefficients[0] += old_model.origins[0, 0]
    model = restart(Known(coefficients, functools.partial(_left_out_effects, point)))
    factors = []
    for factor, grouping in zip(point.factors, model.groupings, strict=True):
        spreads = np.maximum(_MAD * np.median(np.abs(factor.values), axis=0), 0.1 * point.scale)
        distances = np.vecdot(factor.values, factor.values / spreads**2)
        if grouping.absorbed:  # whose effects follow no law, and so are never outliers
            distances = np.zeros(len(distances))
        widened = factor._replace(covariance=np.diag(spreads**2), variances=0.5 * factor.variances)
        factors.append(weighted(widened, 1.0 * attached_levels(distances, len(spreads))))
    point = Point(model, model.starts[0, 0], factors, point.unit)
    return State(point, curves(model), state.variances)


def _left_out_effects(point: Point, rows: Split) -> Array:
    """Return the rows' sums of effects, with the noise that fitting them took from the rows."""
    sums = np.zeros(len(rows.y))
    rng = np.random.default_rng(0)
    for members, factor in zip(point.members(rows), point.factors, strict=True):
        deviation = np.sqrt(np.clip(members.variance(factor.variances), 0, point.scale**2))
        sums += members.times(factor.values) + 0.7 * deviation * rng.standard_normal(len(sums))
    return sums
