"""The start of a fit with effects or smooths, by reweighted least squares."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mmd_scale.arrays import MAD_TO_DEVIATION, TINY, diagonal
from mmd_scale.data.rows import WEIGHT, Block, Rows
from mmd_scale.design.groupings import Grouping
from mmd_scale.estimation.multilevel import judging, refusals
from mmd_scale.estimation.multilevel.passes import LevelSums
from mmd_scale.estimation.multilevel.point import Factor, LeastSquares, Point
from mmd_scale.estimation.multilevel.scoring import State
from mmd_scale.estimation.multilevel.system import System, smooth_terms
from mmd_scale.estimation.multilevel.view import View
from mmd_scale.matrices import whitening
from mmd_scale.regression import bulk, level_starts, scores_starts
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.level_starts import Weighting
from mmd_scale.regression.lines import Known, Usable, dense_search, linked_responses
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import Split
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

# The effects' standard deviation starts as at least this share of the noise's, so that it can grow.
_LEAST_SPREAD = 0.1
# The start's prior is at least as wide as the noise, so its posteriors are too wide for small
# effects. They are taken to have this share of their variance.
_POSTERIOR_VARIANCE_SHARE = 0.5


def standardised(rows: Rows, model: ScoresRegression) -> Rows:
    """Return the rows in the model's standard units."""
    return rows.standardised(model.units.centre, model.units.bandwidth)


def first_state(model: ScoresRegression, rows: Rows) -> State:
    """Return the state at the model's first start, with every effect at 0."""
    unit = model.predictor_units[0, 0]
    factors = []
    sample = Equations(model, Block(model.units.standardise(rows.subsample)))
    members = sample.rows.members
    in_bulk = sample.squared_radii[0] <= bulk.UNCHECKED**2
    weight_unit, level_weights = _sampling_weights(model, rows)
    for grouping, membership, weights in zip(model.groupings, members, level_weights, strict=True):
        levels, width = len(grouping.levels), len(grouping.terms)
        basis = _basis(grouping, membership.covariates[in_bulk])
        ones = np.ones(levels)
        values = np.zeros((levels, width))
        variances = np.zeros((levels, width, width))
        covariance = unit**2 * np.eye(width)
        factors.append(Factor(basis, values, variances, covariance, ones, ones, weights))
    point = Point(model, model.starts[0, 0], factors, weight_unit)
    smooths = smooth_terms(model)
    # A smooth starts with about half of its degrees of freedom.
    smooth_variances = np.array([np.median(each.units**2) / rows.count for each in smooths])
    return State(point, smooths, smooth_variances)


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


def _sampling_weights(model: ScoresRegression, rows: Rows) -> tuple[float, list[Array]]:
    """Return the unit of the weights, and for each factor its levels' weights in that unit.

    The unit of some rows is sum(w^2) / sum(w). Divided by it, their weights add up to Kish's
    effective sample size.
    """
    level_weights = [np.ones(len(each.levels)) for each in model.groupings]
    if WEIGHT not in rows.cleaner.row_metadata:
        return 1.0, level_weights
    sums_of_block = functools.partial(_weights_by_level, model)
    overall, *factors = rows.reduce(
        sums_of_block, "weights", LevelSums.merged_by_factor, packed=True
    )
    total, total_of_squares = overall.sums[0]
    unit = float(total_of_squares / total)
    for weights, (keys, sums) in zip(level_weights, factors, strict=True):
        totals, squares = sums.T
        has_weight = totals > 0
        weights[keys[has_weight]] = squares[has_weight] / totals[has_weight] / unit
    return unit, level_weights


def _weights_by_level(model: ScoresRegression, block: Block) -> list[LevelSums]:
    """Return the sums of the weights and of their squares: of all the rows, and then by level."""
    sums = np.c_[block.weights, block.weights**2 / block.counts]
    levels = [np.zeros(len(sums), int), *(each.levels for each in model.split(block.x).members)]
    return [LevelSums.merged([LevelSums(each, sums)]) for each in levels]


def started(model: ScoresRegression, data: Rows) -> State:
    """Return the state from which the kernel takes over."""
    state = first_state(model, data)
    if model.categorical or not model.family.central:
        return state
    sample = _Sample.of(model, standardised(data, model))
    at_zero = _EffectsFit(sample, state, model.predictor_units[0, 0], np.ones(len(sample.columns)))
    best = level_starts.by_levels(at_zero, sample.columns, dense_search(model))
    return _for_the_kernel(best.state, best.scale, data)


class _Sample(NamedTuple):
    """All the standardised ``rows``, and a ``block`` of the subsample's ``usable`` ones.

    ``columns`` are the block's dense ones, whose coefficients are at some ``places`` in theta.
    """

    rows: Rows
    usable: Usable
    block: Block
    ties: Ties
    places: Array
    columns: Array

    @classmethod
    def of(cls, model: ScoresRegression, rows: Rows) -> _Sample:
        subsample = model.split(rows.subsample)
        usable = Usable.of(model, subsample)
        used = usable.rows(model, subsample)[0]
        linked = linked_responses(model, subsample)[None, used]
        design = np.c_[np.ones(len(used)), subsample.x][used]
        dense = level_starts.dense_columns(np.count_nonzero(design, axis=0), len(design))
        dense &= model.unpenalised[0]
        places = np.flatnonzero(model.owners == 0)[dense[model.moving[0]]]
        ties = Ties.of(linked, np.ones(linked.shape))
        return cls(rows, usable, Block(rows.subsample[used]), ties, places, design[:, dense])


@dataclass(frozen=True)
class _EffectsFit:
    """A ``LevelFit`` of all the rows, at one pass for each reweighting.

    ``last_scale`` is the residuals' scale by which the rows were last weighted. ``unspent`` is 1
    less each sampled row's leverage, which is the share of its noise that is left in its residual.
    ``largest_level_move`` is the longest last step of a level's effects, over their distance from
    the median level or their robust deviation if that is larger.
    """

    sample: _Sample
    state: State
    last_scale: float
    unspent: Array
    largest_level_move: float = 0.0

    @property
    def _unit(self) -> float:
        """The rise of the first predictor for a unit of theta."""
        return float(self.state.point.model.predictor_units[0, 0])

    @property
    def dense(self) -> Array:
        return self._unit * self.state.point.theta[self.sample.places]

    @cached_property
    def residuals(self) -> Array:
        return View(self.state.point, self.sample.block).residuals

    @cached_property
    def scale(self) -> float:
        scale = level_starts.robust_scale(self.residuals, self.unspent, self.sample.ties)
        return self.last_scale if scale is None else max(scale, 1e-9 * self._unit)

    def reweighted(self, weighting: Weighting) -> Self:
        least_squares = LeastSquares(self.sample.usable, weighting, self.scale)
        state = replace(self.state, point=replace(self.state.point, least_squares=least_squares))
        system = state.system(self.sample.rows)
        if not self.state.point.least_squares and weighting is level_starts.huber_weights:
            refusals.check_absorbed(system)  # before the first step, which it would ruin
        state, largest_level_move = _advanced(state, system, self.scale)
        unspent = _residual_shares(View(state.point, self.sample.block), system, self.scale)
        return replace(
            self,
            state=state,
            last_scale=self.scale,
            unspent=unspent,
            largest_level_move=largest_level_move,
        )

    def with_dense(self, coefficients: Array) -> Self:
        theta = self.state.point.theta.copy()
        theta[self.sample.places] = coefficients / self._unit
        return replace(
            self, state=replace(self.state, point=replace(self.state.point, theta=theta))
        )


def _residual_shares(view: View, system: System, scale: float) -> Array:
    """Return the share of each row's noise that a fit for some ``scale`` leaves in its residual.

    Where factors cross, a row's leverage is only approximate. So the shares are lowered until they
    add up to no more than the degrees of freedom that are left.
    """
    rows = system.tallies.explained_rows
    by_theta = (view.point.model.coefficient_count + system.penalised_freedom) / rows
    by_effects = sum(each.sum() for each in system.freedoms) / rows
    shares = np.maximum(1 - by_theta - view.variance / scale**2, 0)
    return shares * np.clip((1 - by_theta - by_effects) / (shares.mean() + TINY), 0, 1)


def _advanced(state: State, system: System, scale: float) -> tuple[State, float]:
    """Return the state after a step, and the ``largest_level_move`` of an ``_EffectsFit``.

    The effects get a prior of their robust deviation, under which a far level pulls no harder than
    a near one. It is at least as wide as the noise's ``scale``, so that a single row can move its
    level.
    """
    point = state.point
    factors = []
    largest_level_move = 0.0
    for k, old in enumerate(point.factors):
        values = old.values + system.effect_steps[k]
        # A far level's leap drags the intercept for one step, and all the others with it.
        gaps = values - np.median(_effects_with_rows(values), axis=0)
        sizes, steps = (np.linalg.norm(each, axis=1) for each in (gaps, system.effect_steps[k]))
        spread = max(MAD_TO_DEVIATION * np.median(sizes), scale)
        largest_level_move = max(
            largest_level_move, float((steps / np.maximum(sizes, spread)).max())
        )
        factors.append(
            old._replace(
                values=values,
                variances=system.fitted_variances(k),
                covariance=spread**2 * np.eye(values.shape[1]),
                prior_weights=spread / np.maximum(2 * sizes, spread),
            )
        )
    point = replace(point, theta=point.theta + system.step, factors=factors)
    smooth_variances, _ = state.next_smooth_variances(system)
    return replace(state, point=point, smooth_variances=smooth_variances), largest_level_move


def _effects_with_rows(values: Array) -> Array:
    """Return the effects of the levels that have usable rows, since the others stay at 0."""
    has_rows = values.any(axis=1)
    return values[has_rows] if has_rows.any() else values


def _for_the_kernel(state: State, scale: float, data: Rows) -> State:
    """Return the kernel's first state, with the model started from the fitted line.

    As with rows, only the levels near that fit count at first, and the others are judged later.
    """
    point = state.point
    start_model = point.model
    values = start_model.space.decode(point.theta[None])
    first = start_model.predictors[0]
    unit = start_model.predictor_units[0, 0]
    coefficients = unit * np.r_[values[first.intercept], values[first.coef][0]]
    coefficients[0] += start_model.origins[0, 0]
    line = Known(coefficients, functools.partial(_effects_with_noise, point, scale))
    # The response, which is column 0, loses its centre here and is centred anew.
    centre = start_model.units.centre * (np.arange(start_model.d) > 0)
    units = replace(start_model.units, centre=centre)
    model = scores_starts.started(start_model, data, units, None, line)
    factors = []
    for factor, grouping in zip(point.factors, model.groupings, strict=True):
        sizes = np.median(np.abs(_effects_with_rows(factor.values)), axis=0)
        variances = np.maximum(MAD_TO_DEVIATION * sizes, _LEAST_SPREAD * scale) ** 2
        reference_variances = np.maximum(variances, diagonal(factor.variances))
        near = judging.first_kept(
            (factor.values**2 / reference_variances).sum(axis=1), len(variances)
        )
        widened = factor._replace(
            covariance=np.diag(variances), variances=_POSTERIOR_VARIANCE_SHARE * factor.variances
        )
        # Absorbed effects follow no law, and so are never outliers.
        factors.append(widened.keeping(near | grouping.absorbed))
    point = Point(model, model.starts[0, 0], factors, point.weight_unit)
    return State(point, smooth_terms(model), state.smooth_variances, judging=False)


def _effects_with_noise(point: Point, scale: float, rows: Split) -> Array:
    """Return each row's sum of effects, plus random noise for what fitting them took from it.

    Without that noise, residuals from these sums would be too small to start a scale from.
    """
    sums = np.zeros(len(rows.y))
    rng = np.random.default_rng(0)
    for members, factor in zip(point.members(rows), point.factors, strict=True):
        variance = _POSTERIOR_VARIANCE_SHARE * np.clip(
            members.variance(factor.variances), 0, scale**2
        )
        sums += members.times(factor.values) + np.sqrt(variance) * rng.standard_normal(len(sums))
    return sums
