"""Starts for a regression on normal scores: slopes from robust lines, and constants that match the
middle quantiles of their residuals.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from mmd_scale.arrays import (
    MAD_TO_DEVIATION,
    TINY,
    median,
    nan_to_num,
    pick,
    quantiles,
    sorted_quantiles,
)
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.families.links import IDENTITY, LOG
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.models.units import Standardization
from mmd_scale.regression.bulk import Bulk, bulk_columns, coded_columns, local_columns
from mmd_scale.regression.identification import refuse_exact_fits
from mmd_scale.regression.lines import Known, Lines, robust_lines
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.regression.preparation import refuse_too_few
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

#: From responses, to the values by name of a plain law that fits them.
PlainFit = Callable[[Array], Mapping[str, Any]]
_SCORES = np.array([-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5])  # whose quantiles are matched
_LEVELS = ndtr(_SCORES)
_MEDIAN = len(_SCORES) // 2  # the place of the score 0
_ROWS_FOR_NORMAL = 20  # a shape's start is shrunk towards a normal law's, as by this many more rows
_TOWARDS_MODERATE = 1e-4  # a penalty on a coordinate's square, so small that it only breaks ties
_ROUNDING = 0.3  # the standard deviation of the error of rounding to whole numbers
_FAR = 4.0  # residuals beyond this many robust deviations are left out of the quantiles
# The values that are tried for a shape, on its link's scale. These are for the identity link,
_REAL_GRID = np.array([-4, -2, -1, -0.5, -0.25, -0.1, 0.1, 0.25, 0.5, 1, 2, 4])
# those of them that are not clearly negative for a family without a location,
_REAL_GRID_WITHOUT_LOCATION = _REAL_GRID[_REAL_GRID > -0.2]
# these for a logit, and for the logarithm of a shape beside a location and a scale,
_MODERATE_GRID = np.arange(-1, 3.1, 0.5)
# and these for any other logarithm, which sets the spread and so may be very large.
_COARSE_FROM = 6
_WIDE_GRID = np.r_[-3:_COARSE_FROM:0.5, _COARSE_FROM:21]
_MOST_SHAPES = 150  # combinations that are tried, whose quantiles then take a few milliseconds
# The share of uncensored rows is taken as at least this, which bounds how much wider a law starts.
_LEAST_EXACT = 0.1
_REMOTE = 10.0  # standard units, at which a covariate is clipped so that it has little leverage
# A start is dropped if 90% of its fitted values lie within this many residual standard deviations
# of an earlier start's, since both would lead to one estimate.
_SAME_START = 0.7


def started(
    model: ScoresRegression,
    rows: Rows,
    units: Standardization,
    plain_fit: PlainFit | None,
    known: Known | None = None,
) -> ScoresRegression:
    """Return the model in standard units, with its ``starts`` and the bulk of its covariates.

    ``plain_fit`` is needed only for a family whose first parameter is not its centre. ``known`` is
    a line that is already fitted, and with it the model keeps the bulk that it has.
    """
    model = model.changed(units=units)
    lines = starting_lines(model, rows, known)
    noiseless = without_noise(model, lines)
    refuse_too_few(rows, model, exact=bool(noiseless.all()))
    if model.specification.others or any(not each.absorbed for each in model.groupings):
        refuse_exact_fits(model, noiseless)  # since these model the noise, or are measured in it
    group_count = len(rows.samples)
    line_count = lines.coefficients.shape[-2]
    sample = units.standardise(rows.subsample)
    residuals = np.moveaxis(lines.residuals.reshape(group_count, -1, line_count), 2, 1)
    sigma = np.maximum(bandwidths.sigma(residuals[:, 0]), lines.least_spread)
    sigma = np.where(sigma > 0, sigma, 1.0)

    constants = matched_constants(model, lines, sample, plain_fit)
    origins, steps = _origins_and_steps(model, lines, constants[:, 0], sigma)
    centre = units.centre.copy()
    if model.family.moves == "loc" and not (model.specification.link or model.specification.zeros):
        centre[..., 0] = lines.shift
    covariates = sample.reshape(group_count, -1, model.d)[..., bulk_columns(model)]
    bulk = model.bulk if known else Bulk.of(covariates, local_columns(model), coded_columns(model))
    model = model.changed(origins=origins, predictor_units=steps, bulk=bulk).bound(
        replace(units, centre=centre)
    )

    starts = _thetas(model, lines, constants, sample)
    gaps = np.abs(residuals[:, :, None] - residuals[:, None])
    same_start = quantiles(gaps, 0.9) < _SAME_START * sigma[:, None, None]
    starts[np.tril(same_start, -1).any(axis=2)] = np.nan
    return model.changed(starts=starts, noiseless=noiseless)


def in_unit_of_dispersion(model: ScoresRegression, rows: Rows) -> Standardization:
    """Return the units in which amounts vary about the first start as Poisson's counts would.

    The response's unit is then a robust estimate of a quasi-Poisson model's dispersion.
    """
    sample = model.units.standardise(rows.subsample)
    means = np.ravel(model.laws(model.starts[:, 0], sample).mean())
    pearson_residuals = (sample[:, 0] - means) / np.sqrt(means + TINY)
    dispersion = float(MAD_TO_DEVIATION * np.median(np.abs(pearson_residuals))) ** 2
    column_units = model.units.bandwidth.copy()
    if dispersion:
        column_units[0] *= dispersion
    return replace(model.units, bandwidth=column_units)


def _origins_and_steps(
    model: Regression, lines: Lines, constants: Array, sigma: Array
) -> tuple[Array, Array]:
    """Return each predictor's value at a theta of 0, and its rise for a unit: (groups, predictors).

    ``constants`` are those of the best line, and ``sigma`` is the deviation of its residuals.
    """
    origins = constants.copy()
    origins[:, 0] = lines.shift if model.family.central else lines.shift + origins[:, 0]
    for k, each in enumerate(model.predictors):
        if not each.design and each.link not in (IDENTITY, LOG):
            origins[:, k] = 0.0
    steps = np.ones(origins.shape)
    if model.predictors[0].link == IDENTITY and model.family.central:
        steps[:, 0] = sigma
    return origins, steps


def starting_lines(model: Regression, rows: Rows, known: Known | None = None) -> Lines:
    """Return robust lines through the linked responses."""
    return robust_lines(model, rows, _no_shift if model.categorical else median, known)


def without_noise(model: Regression, lines: Lines) -> Array:
    """Return which groups have a spread to estimate, although their best line is an exact fit."""
    spread_is_free = any(map(any, model.moving[1:2]))  # any second predictor is the spread's
    return lines.exact & (model.family.central and model.continuous and spread_is_free)


def _no_shift(linked: Array) -> float:
    return 0.0


def matched_constants(
    model: Regression, lines: Lines, sample: Array, plain_fit: PlainFit | None
) -> Array:
    """Return a start of each predictor for each line, of shape (groups, lines, predictors).

    The first predictor's is what must be added to the line. Each other's is a constant on its
    link's scale. ``sample`` holds standardised rows.
    """
    family, rows = model.family, model.split(sample)
    group_count = len(sample) if model.stacked else 1
    line_count = lines.coefficients.shape[-2]
    constants = np.zeros((group_count, line_count, len(model.predictors)))
    held = {
        k: float(each.link.apply(model.fixed[each.intercept]))
        for k, each in enumerate(model.predictors)
        if not each.design and each.intercept in model.fixed
    }
    start = family.start(rows.y)
    if start:
        constants[..., : len(start)] = start
    elif not family.central:
        assert plain_fit
        values = plain_fit(lines.rows.y)
        with np.errstate(all="ignore"):
            coordinates = [
                p.link.apply(values[part.name])
                for p, part in zip(model.predictors, family.parts, strict=False)
            ]
        constants[..., : len(coordinates)] = np.clip(coordinates, -_WIDE_GRID[-1], _WIDE_GRID[-1])
        constants[..., 0] -= lines.shift
    elif not model.categorical:
        exact_share = max(float(np.mean(seen_exactly(rows))), _LEAST_EXACT)
        matched = _matched_by_quantiles(model, lines, held, exact_share)
        constants[..., : len(family.parts)] = matched.reshape(group_count, line_count, -1)
    if model.specification.zeros and not family.implies_zeros:
        share = np.clip(np.mean(rows.y == 0), 0.01, 0.99)  # so that its logit is finite
        if family.discrete and model.specification.zeros == "inflated":
            share /= 2  # the family gives some of the zeros
        constants[..., -1] = model.predictors[-1].link.apply(share)
    for k, value in held.items():
        constants[..., k] = value if k else 0.0
    return constants


def _matched_by_quantiles(
    model: Regression, lines: Lines, held: Mapping[int, float], exact_share: float
) -> Array:
    """Return the family's coordinates whose quantiles are most like each line's residuals'.

    ``held`` has the fixed coordinates by place. ``exact_share`` is the share of the rows that are
    not censored. Those vary less than all the rows would, so the law starts wider.
    """
    family = model.family
    with np.errstate(all="ignore"):
        fitted = model.laws_at([lines.etas], lines.rows._replace(given={})).coordinates[0]
    observed, used_count = _observed_quantiles(model, lines, fitted, exact_share)
    grid = _grid(model, held)
    typical = 0.0 if family.moves else np.nanmedian(fitted, axis=-2).reshape(-1, 1, 1)
    trials = np.round(np.median(lines.rows.trials)) if family.takes_trials else None
    laws = RowLaws(family, [typical, *grid.T[1:, :, None]], trials)
    with np.errstate(all="ignore"):
        expected = family.linked(laws.quantile(_SCORES), trials) - typical
        expected = np.broadcast_to(expected, (len(observed), len(grid), len(_SCORES)))
        if family.moves == "loc":
            costs = _costs_at_any_scale(observed, expected, used_count)
        else:
            costs = _costs(observed, expected, typical, family.discrete)
            costs += _TOWARDS_MODERATE * (grid**2).sum(axis=1)
        best = nan_to_num(costs, nan=np.inf).argmin(axis=1)
    coordinates, nearest = grid[best], pick(expected, best)
    scale = np.ones(len(best))
    if family.moves == "loc":
        spread = observed.std(axis=1)
        scale = np.where(spread > 0, spread, 1.0) / nearest.std(axis=1)
        coordinates[:, 1] = np.log(scale)
    if family.moves and not model.specification.link:
        coordinates[:, 0] = observed[:, _MEDIAN] - scale * nearest[:, _MEDIAN]
    return nan_to_num(coordinates)


def _observed_quantiles(
    model: Regression, lines: Lines, fitted: Array, exact_share: float
) -> tuple[Array, Array]:
    """Return the quantiles of each line's residuals, as (lines, scores), and how many were used.

    ``fitted`` is the family's first coordinate on each line. The quantiles are spread out by one
    over the root of ``exact_share``, the share of the rows that are not censored.
    """
    y = lines.rows.y
    if model.specification.link:  # a spread is on the family's own scale, whatever the link
        with np.errstate(all="ignore"):
            residuals = model.family.linked(y, lines.rows.trials)[..., None] - fitted
        lines = replace(lines, residuals=nan_to_num(residuals))
    by_line = lines.residuals.mT.reshape(-1, y.shape[-1])
    least = np.zeros((len(by_line), 1))
    if model.continuous:
        least[:, 0] = np.repeat(lines.least_spread, lines.residuals.shape[-1])
    observed, used_count = _middle_quantiles(nan_to_num(by_line), least[:, 0])
    medians = observed[:, [_MEDIAN]]
    collapsed = observed[:, _SCORES == 1] - observed[:, _SCORES == -1] < 2 * least
    observed = np.where(collapsed, medians + least * _SCORES, observed)
    return medians + (observed - medians) / exact_share**0.5, used_count


def _centred(quantiles: Array) -> Array:
    return quantiles - quantiles.mean(axis=-1, keepdims=True)


def _costs_at_any_scale(observed: Array, expected: Array, used_count: Array) -> Array:
    """Return how unlike each line's quantiles are to each law's, both standardised: (lines, laws).

    Few rows say little of a shape, which then starts near a normal law's.
    """
    of_lines = _centred(observed) / (observed.std(axis=1, keepdims=True) + TINY)
    of_laws = _centred(expected) / expected.std(axis=2, keepdims=True)
    misfits = ((of_lines[:, None] - of_laws) ** 2).mean(axis=2)
    from_normal = ((of_laws - _SCORES) ** 2).mean(axis=2)
    return misfits + _ROWS_FOR_NORMAL / used_count[:, None] * from_normal


def _costs(observed: Array, expected: Array, typical: Array | float, discrete: bool) -> Array:
    """Return how unlike each line's quantiles are to each law's, over their variance.

    ``typical`` is the first coordinate of those laws.
    """
    variance = observed.var(axis=1, keepdims=True) + TINY
    if not discrete:
        return ((_centred(observed)[:, None] - _centred(expected)) ** 2).mean(axis=2) / variance
    # Counts are not centred, or a law of nearly all zeros would match any narrow residuals.
    by_rounding = _ROUNDING**2 / (1 + np.exp(np.minimum(typical, 50)))
    variance = variance + np.reshape(by_rounding, (-1, 1))
    return ((observed[:, None] - expected) ** 2).mean(axis=2) / variance


def _middle_quantiles(residuals: Array, least_spread: Array) -> tuple[Array, Array]:
    """Return the quantiles of each list of residuals without its far ones, and their number.

    Where most residuals are 0, the ``least_spread`` says which are far.
    """
    ordered = np.sort(residuals)
    first, stop = np.zeros(len(ordered), int), np.full(len(ordered), ordered.shape[1])
    for _ in range(2):
        sigma = MAD_TO_DEVIATION * sorted_quantiles(np.sort(np.abs(ordered)), 0.5, 0, stop - first)
        sigma = np.where(sigma > 0, sigma, least_spread)
        reach = np.where(sigma > 0, _FAR * sigma, np.inf)[:, None]
        first, stop = (ordered < -reach).sum(axis=1), (ordered <= reach).sum(axis=1)
    return sorted_quantiles(ordered, _LEVELS, first, stop).T, stop - first


def _grid(model: Regression, held: Mapping[int, float]) -> Array:
    """Return the candidates for the family's coordinates, as (laws, parameters).

    The first coordinate is 0 in all, as is the scale of a family with a location.
    """
    family = model.family
    has_location = family.moves == "loc"
    axes = []
    for k, part in enumerate(family.parts):
        if k == 0 or (k == 1 and has_location):
            axes.append(np.zeros(1))
        elif k in held:
            axes.append(np.full(1, held[k]))
        elif part.link == IDENTITY:
            axes.append(_REAL_GRID if has_location else _REAL_GRID_WITHOUT_LOCATION)
        elif has_location or part.link.name != "log":
            axes.append(_MODERATE_GRID)
        else:
            axes.append(_WIDE_GRID)
    # The longest axis loses its large values and every second one, until the grid is small enough.
    while np.prod(list(map(len, axes))) > _MOST_SHAPES:
        longest = int(np.argmax(list(map(len, axes))))
        axes[longest] = axes[longest][axes[longest] < _COARSE_FROM][::2]
    return np.array(list(itertools.product(*axes)))


def _thetas(model: ScoresRegression, lines: Lines, constants: Array, sample: Array) -> Array:
    """Return a theta for each line, of shape (groups, lines, p).

    A further predictor comes as near to its constant as its free coefficients allow.
    """
    owners = model.owners
    thetas = np.zeros((*constants.shape[:2], model.space.size))
    coefficients = np.zeros((*constants.shape[:2], 1 + model.width))
    coefficients += lines.coefficients.reshape(len(constants), -1, 1 + model.width)
    coefficients[..., 0] += (
        constants[..., 0] + np.reshape(lines.shift, (-1, 1)) - model.origins[:, :1]
    )
    thetas[..., owners == 0] = (coefficients / model.predictor_units[:, :1, None])[
        ..., model.moving[0]
    ]
    rows = model.split(sample)
    at_zero = model.etas(thetas[:, 0] * 0, rows)
    for k in np.unique(owners[owners > 0]):
        x = np.clip(rows.covariates[k], -_REMOTE, _REMOTE)
        x = x.reshape(len(thetas), sample.shape[-2], -1)
        x = np.dstack([np.ones(x.shape[:2]), x])[..., model.moving[k]]
        wanted = constants[:, None, :, k] - at_zero[k][..., None]
        wanted = np.broadcast_to(wanted, (*x.shape[:2], wanted.shape[2]))
        thetas[..., owners == k] = (np.linalg.pinv(x.mT @ x, hermitian=True) @ x.mT @ wanted).mT
    return thetas
