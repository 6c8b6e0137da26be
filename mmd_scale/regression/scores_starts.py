"""Starts for a regression on normal scores: slopes from robust lines, and constants that match the
middle quantiles of their residuals.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.arrays import median, pick, quantiles, sorted_quantiles, without_nan
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.rows import Rows
from mmd_scale.families.links import IDENTITY, LOG
from mmd_scale.families.row_laws import RowLaws
from mmd_scale.models.units import Standardization
from mmd_scale.regression.bulk import Bulk, bulk_columns
from mmd_scale.regression.lines import Known, Lines, robust_lines
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

#: From responses, to the values by name of a plain law that fits them.
PlainFit = Callable[[Array], Mapping[str, Any]]
_SCORES = np.array([-1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5])  # whose quantiles are matched
# The standard normal distribution function at those scores.
_LEVELS = np.array([0.0668, 0.1587, 0.3085, 0.5, 0.6915, 0.8413, 0.9332])
_FAR = 4.0  # robust deviations, beyond which a residual has no say in them
# The coordinates among which a shape starts: a real one, and a logarithm or a logit.
_REAL = np.array([-4, -2, -1, -0.5, -0.25, -0.1, 0.1, 0.25, 0.5, 1, 2, 4])
_MODERATE = np.arange(-1, 3.1, 0.5)  # for a shape that is to start at a moderate value
_ANY = np.r_[-3:6:0.5, 6:21]
_MOST_SHAPES = 150  # sets of them, whose quantiles then take a few milliseconds
_LEAST_EXACT = 0.1  # with fewer exact rows, the lines use the censored ones too
_ALIKE = 0.7  # deviations, within which the fitted values of two starts lead to one estimate


def started(
    model: ScoresRegression,
    rows: Rows,
    units: Standardization,
    plain_fit: PlainFit | None,
    known: Known | None = None,
) -> ScoresRegression:
    """Return the model in standard units, with its ``starts`` and the bulk of its covariates."""
    model = model.changed(units=units)
    lines = starting_lines(model, rows, known)
    group_count = len(rows.samples)
    line_count = lines.coefficients.shape[-2]
    sample = units.standardise(rows.subsample)
    residuals = np.moveaxis(lines.residuals.reshape(group_count, -1, line_count), 2, 1)
    sigma = np.maximum(bandwidths.sigma(residuals[:, 0]), lines.least_spread())
    sigma = np.where(sigma > 0, sigma, 1.0)

    constants = matched_constants(model, lines, sample, plain_fit)
    origins = constants[:, 0].copy()
    origins[:, 0] = lines.shift if model.family.central else lines.shift + origins[:, 0]
    steps = np.ones(origins.shape)
    first = model.predictors[0]
    if first.link == IDENTITY and model.family.central:
        steps[:, 0] = sigma
    for k, each in enumerate(model.predictors):
        if not each.design and each.link not in (IDENTITY, LOG):
            origins[:, k] = 0.0
    centre = units.centre.copy()
    if model.family.moves == "loc" and not (model.specification.link or model.specification.zeros):
        centre[..., 0] = lines.shift
    covariates = sample.reshape(group_count, -1, model.d)[..., bulk_columns(model)]
    bulk = model.bulk if known else Bulk.of(covariates)
    model = model.changed(origins=origins, steps=steps, bulk=bulk).bound(
        replace(units, centre=centre)
    )

    starts = _thetas(model, lines, constants, sample)
    gaps = np.abs(residuals[:, :, None] - residuals[:, None])
    alike = quantiles(gaps, 0.9) < _ALIKE * sigma[:, None, None]
    starts[np.tril(alike, -1).any(axis=2)] = np.nan
    return model.changed(starts=starts)


def starting_lines(model: Regression, rows: Rows, known: Known | None = None) -> Lines:
    """Return robust lines through the linked responses, or refuse rows that lie on one exactly."""
    lines = robust_lines(model, rows, _middle if not model.binary else _nothing, known)
    if model.family.central:
        lines.check_inexact(model, lines.residuals[..., 0])
    return lines


def _middle(linked: Array) -> Any:
    return median(linked, axis=-1)


def _nothing(linked: Array) -> float:
    return 0.0


def matched_constants(
    model: Regression, lines: Lines, sample: Array, plain_fit: PlainFit | None
) -> Array:
    """Return each predictor for each line, of shape (groups, lines, predictors).

    The first is what must be added to the line.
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
        constants[..., : len(coordinates)] = np.clip(coordinates, -20, 20)
        constants[..., 0] -= lines.shift
    elif not model.binary:
        exact_share = max(float(np.mean(seen_exactly(rows))), _LEAST_EXACT)
        matched = _matched(model, lines, held, exact_share)
        constants[..., : len(family.parts)] = matched.reshape(group_count, line_count, -1)
    if model.specification.zeros and not family.implies_zeros:
        share = np.clip(np.mean(rows.y == 0), 0.01, 0.99)
        share /= 1 + (family.discrete and model.specification.zeros == "inflated")
        constants[..., -1] = model.predictors[-1].link.apply(share)
    for k, value in held.items():
        constants[..., k] = value if k else 0.0
    return constants


def _matched(model: Regression, lines: Lines, held: Mapping[int, float], exact: float) -> Array:
    """Return the family's coordinates whose quantiles are most like each line's residuals'.

    The share of the rows that is ``exact`` varies less than all, so the law starts wider.
    """
    family = model.family
    y, trials = lines.rows.y, lines.rows.trials
    with np.errstate(all="ignore"):
        fitted = model.laws_at([lines.etas], lines.rows._replace(given={})).coordinates[0]
        linked = family.linked(y, trials)[..., None]
        residuals = linked - fitted if model.specification.link else lines.residuals
    observed, used_count = _middle_quantiles(without_nan(residuals.mT.reshape(-1, y.shape[-1])))
    if model.continuous:
        least = np.repeat(lines.least_spread(), len(observed) // len(np.atleast_2d(y)))[:, None]
        collapsed = observed[:, [5]] - observed[:, [1]] < 2 * least
        observed = np.where(collapsed, observed[:, [3]] + least * _SCORES, observed)
    observed = observed[:, [3]] + (observed - observed[:, [3]]) / exact**0.5
    grid = _grid(model, held)
    by_scale = family.moves == "loc"
    typical = 0.0 if family.moves else np.nanmedian(fitted, axis=-2).reshape(-1, 1, 1)
    trials = np.round(np.median(trials)) if family.takes_trials else None
    laws = RowLaws(family, [typical, *grid.T[1:, :, None]], trials)
    with np.errstate(all="ignore"):
        expected = family.linked(laws.quantile(_SCORES), trials) - typical
        expected = np.broadcast_to(expected, (len(observed), len(grid), len(_SCORES)))
        gaps = [each - each.mean(axis=-1, keepdims=True) for each in (observed[:, None], expected)]
        sizes = [np.sqrt((each**2).mean(axis=-1)) for each in gaps]
        if by_scale:  # few rows say little of a shape, which then starts near a normal law's
            shapes = gaps[1] / sizes[1][..., None]
            cost = ((gaps[0] / (sizes[0][..., None] + 1e-300) - shapes) ** 2).mean(axis=2)
            cost += 20 / used_count[:, None] * ((shapes - _SCORES) ** 2).mean(axis=2)
        else:
            floor = 0.3 * family.discrete / (1 + np.exp(np.minimum(typical, 50))) ** 0.5
            misfits = gaps[0] - gaps[1]
            if family.discrete:  # a law of nearly all zeros would match any narrow residuals' shape
                misfits = observed[:, None] - expected
            unit = sizes[0] ** 2 + np.reshape(floor, (-1, 1)) ** 2 + 1e-300
            cost = (misfits**2).mean(axis=2) / unit
            cost += 1e-4 * (grid**2).sum(axis=1)
        best = without_nan(cost, nan=np.inf).argmin(axis=1)
    coordinates = grid[best]
    scale = np.ones(len(best))
    if by_scale:
        scale = np.where(sizes[0][:, 0] > 0, sizes[0][:, 0], 1.0) / pick(sizes[1], best)
        coordinates[:, 1] = np.log(scale)
    if family.moves and not model.specification.link:
        coordinates[:, 0] = observed[:, 3] - scale * pick(expected, best)[:, 3]
    return without_nan(coordinates)


def _middle_quantiles(residuals: Array) -> tuple[Array, Array]:
    """Return the quantiles of each list of residuals without its far ones, and their number."""
    ordered = np.sort(residuals)
    first, stop = np.zeros(len(ordered), int), np.full(len(ordered), ordered.shape[1])
    for _ in range(2):
        sigma = 1.4826 * sorted_quantiles(np.sort(np.abs(ordered)), 0.5, 0, stop - first)
        reach = np.where(sigma > 0, _FAR * sigma, np.inf)[:, None]
        first, stop = (ordered < -reach).sum(axis=1), (ordered <= reach).sum(axis=1)
    return sorted_quantiles(ordered, _LEVELS, first, stop).T, stop - first


def _grid(model: Regression, held: Mapping[int, float]) -> Array:
    """Return sets of the family's coordinates, with any location and scale at 0."""
    family = model.family
    axes = []
    for k, part in enumerate(family.parts):
        if k < 1 + (family.moves == "loc"):
            axes.append(np.zeros(1))
        elif k in held:
            axes.append(np.full(1, held[k]))
        else:
            moderate = family.moves == "loc" or part.link.name != "log"
            real = _REAL if family.moves == "loc" else _REAL[_REAL > -0.2]
            axes.append(real if part.link == IDENTITY else _MODERATE if moderate else _ANY)
    while np.prod(list(map(len, axes))) > _MOST_SHAPES:
        longest = int(np.argmax(list(map(len, axes))))
        axes[longest] = axes[longest][axes[longest] < 6][::2]
    return np.array(list(itertools.product(*axes)))


def _thetas(model: ScoresRegression, lines: Lines, constants: Array, sample: Array) -> Array:
    """Return a theta for each line, of shape (groups, lines, p)."""
    owners = model.owners
    thetas = np.zeros((*constants.shape[:2], model.space.size))
    coefficients = np.zeros((*constants.shape[:2], 1 + model.width))
    coefficients += lines.coefficients.reshape(len(constants), -1, 1 + model.width)
    coefficients[..., 0] += (
        constants[..., 0] + np.reshape(lines.shift, (-1, 1)) - model.origins[:, :1]
    )
    thetas[..., owners == 0] = (coefficients / model.steps[:, :1, None])[..., model.moving[0]]
    rows = model.split(sample)
    at_zero = model.etas(thetas[:, 0] * 0, rows)
    for k in np.unique(owners[owners > 0]):
        x = np.clip(rows.covariates[k], -10, 10).reshape(len(thetas), sample.shape[-2], -1)
        x = np.dstack([np.ones(x.shape[:2]), x])[..., model.moving[k]]
        wanted = constants[:, None, :, k] - at_zero[k][..., None] + 0 * x[..., :1]
        thetas[..., owners == k] = (np.linalg.pinv(x.mT @ x, hermitian=True) @ x.mT @ wanted).mT
    return thetas
