"""The start of a user's function: a wide search for its curve, and then for its noise.

The *curve's* coordinates of theta are those that move the law's first parameter, and the others are
the *noise's*. A *scattered* start is a random one, about the user's own.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations, combinations_with_replacement, product
from typing import Any

import numpy as np

from mmd_scale.arrays import median, nan_to_num, pick, thinning
from mmd_scale.data.rows import Rows
from mmd_scale.errors import Refusal
from mmd_scale.models.units import Standardization
from mmd_scale.regression import bulk
from mmd_scale.regression.bulk import Bulk
from mmd_scale.regression.conditional.curves import Curves
from mmd_scale.regression.conditional.model import ConditionalRegression
from mmd_scale.regression.conditional.stencils import Stencil, size_or_one
from mmd_scale.regression.likelihood import log_likelihoods
from mmd_scale.regression.observations import seen_exactly
from mmd_scale.regression.specification import Split
from mmd_scale.regression.ties import Ties
from mmd_scale.types import Array

_SEARCH_ROWS = 512  # few enough to try hundreds of starts on
_ROWS_TO_AN_ENTRY = 20  # a model with many parameters is searched on this many rows for each
_STEPS = 300  # of a descent from the user's start, and of the last: a narrow valley may need them
# Rounds of scattered starts, as (starts, steps of each). The first descends with the user's start.
_FIRST_ROUND = 3, 10
# A group takes each further round while its residuals show a pattern and its curve is unconfirmed.
_ROUNDS = (16, 40), (48, 40), (96, 40)
_TIE = 0.5  # curves within this much log likelihood are tied, and the nearest to the start is taken
_CONFIRMING_SHARE = 0.5  # a curve is confirmed if this share of a round's descents tie with it,
_LEAST_CONFIRMING = 4  # and at least this many, which is more than the first round has
# The ``first_levels`` of ``Curves.descend``. The user's start descends once with each of these,
_OWN_LEVELS = [0.5, 1.0, 0.75]
_SCATTERED_LEVELS = [0.85, 1.0, 0.5]  # and scattered starts take these in turn

# How starts are scattered. These are rough weights of the mistakes that a start may have, and any
# that give each a fair chance would serve. A start is off by a tenth, by double, or by tenfold.
_LOG_DEVIATIONS = 0.1, 0.7, 2.5
_SIGN_CHANGED = 0.08  # the chance that an entry has the wrong sign
_SUGGESTED = 0.25  # the chance that an entry is replaced by a value from the rows
_BY_A_COVARIATE = 0.7  # the chance that such a value is a covariate's, and not a response
_INVERTED = 0.4  # the chance that a covariate's value is inverted, as suits a rate

# To see what each coordinate moves, the function is probed in at most this many groups,
_PROBED_GROUPS = 8
_PROBED_STARTS = 5  # and at this many scattered starts, since the user's may hide a term
_MOST_RELABELLED = 15  # parameters, which give some 350 swaps and changes of sign

# The noise is sought under a mixture, in which a row is an outlier at these odds.
_OUTLIER_ODDS = 0.1
_OUTLIER_SPAN = 5  # an outlier is uniform over this many interdecile ranges of the responses
_OUTLIER_CENSORED = 0.01  # the likelihood of a censored row, if it is an outlier
_NOISE_ROUNDS = 10  # the most sweeps over the noise's coordinates. Two or three are usual.
_LOG_FACTORS = np.array([0.2, 0.6, 2.0, 6.0, 18.0])  # by which each is tried, upwards and downwards
# A move must gain this much log likelihood, or a shape would run off to where it has no effect,
_LEAST_GAIN = 0.2
_GAIN_BY_LENGTH = 0.3  # and this much more for each unit of its log factor
_MANY_TIES = 0.2  # responses count as rounded if over this share of them repeat an earlier one
_EXACT = 1e-13  # a noise under this share of the responses' median size is only rounding

# The step of central differences, as a share of an entry's reach: the cube root of machine epsilon.
_DIFFERENCE_STEP = 6e-6
_REFINEMENTS = 4  # of the steps of derivatives: for their sizes, and then for their directions
_STREAM = 0xC0  # with the user's seed, it picks random numbers that only this search uses


def started(
    model: ConditionalRegression, rows: Rows, units: Standardization
) -> ConditionalRegression:
    """Return the model in standard units about its start."""
    sample = rows.samples
    rng = np.random.default_rng([units.seed, _STREAM])
    size = max(_SEARCH_ROWS, _ROWS_TO_AN_ENTRY * model.space.size)
    search_rows = model.split(sample[:, thinning(sample.shape[1], size)])
    start = np.repeat(model.space.encode(model.function.definition.start), len(sample), axis=0)
    moves = _moves(model, search_rows, start, rng)
    of_curve, of_noise = moves[0], ~moves[0]
    needed = max(of_curve.sum() + 1, model.space.size)
    if rows.count < needed:
        message = f"too few rows: there are {rows.count}, and the model's parameters need {needed}"
        raise Refusal(message, "tiny", groups=True)

    curves = Curves(model, search_rows, of_curve, np.ones(search_rows.y.shape))
    least_noise = 0.0
    if not moves[1:2, of_curve].any():  # the rows' relative scales are known beforehand
        curves = curves.weighted(start)
        least_noise = _least_noise(model, search_rows, start, of_noise)
    half_step = _rounding(model, search_rows) / 2
    curves = replace(curves, least_noise=np.maximum(least_noise, half_step))
    theta = _searched(curves, start, rng) if of_curve.any() else start
    theta = _with_noise(model, search_rows, theta, of_noise)

    whole_sample = model.split(sample)
    if of_curve.any():
        curves = replace(curves, rows=whole_sample, weights=np.ones(whole_sample.y.shape))
        theta = curves.weighted(theta).descend(theta, np.arange(len(theta)), _STEPS)
        if moves[1:, of_curve].any():  # the new curve has changed the noise too
            theta = _with_noise(model, search_rows, theta, of_noise)
    _check(model, whole_sample, theta)

    medians = np.quantile(search_rows.x[0], 0.5, axis=0, method="lower")
    model = model.changed(function=replace(model.function, typical_row=tuple(medians.tolist())))
    model = model.moved_by(moves.any(axis=1), int(of_curve.sum()))
    placed = _standardised(
        model.changed(first_moved=moves.argmax(axis=0)), search_rows, theta, units
    )
    ones = np.ones((len(sample), len(model.predictors)))
    around_the_design = Bulk.of_a_design(sample[..., bulk.bulk_columns(model)])
    return placed.changed(bulk=around_the_design, origins=0 * ones, predictor_units=ones)


def _rounding(model: ConditionalRegression, rows: Split) -> Array:
    """Return each group's step of rounding, lest a fit shrink onto its tied responses.

    It is 0 unless the family has a location and the responses have many ties.
    """
    has_many_ties = (np.diff(np.sort(rows.y)) == 0).mean(axis=1) > _MANY_TIES
    return Ties.of(rows.y).step * has_many_ties * (model.family.moves == "loc")


def _least_noise(model: ConditionalRegression, rows: Split, start: Array, noisy: Array) -> Any:
    """Return a typical row's scale where the ``noisy`` coordinates are at their lower bounds.

    It is 0 if one of them has no lower bound, or if the family has no location.
    """
    lowest = np.where(noisy, model.space.box()[0], start)
    if model.family.moves != "loc" or not np.isfinite(lowest).all():
        return 0.0
    logs = (model.function.predictors(model.entries(theta), rows.x)[1] for theta in (lowest, start))
    return nan_to_num(np.exp(median(np.minimum(*logs), axis=1)))


def _scattered(
    model: ConditionalRegression, rows: Split, start: Array, count: int, rng: np.random.Generator
) -> Array:
    """Return thetas (count, groups, p): multiples of the start, and sizes that the rows suggest."""
    shape = count, 1, start.shape[1]
    low, high = model.space.box()[:, 0]
    logs = rng.standard_normal(shape) * rng.choice(_LOG_DEVIATIONS, (count, 1, 1))
    signs = np.where(rng.random(shape) < _SIGN_CHANGED, -1.0, 1.0)
    scattered = np.where(start == 0, logs, start * signs * np.exp(logs))
    suggested = _suggested_sizes(rows, shape, rng)
    scattered = np.where(rng.random(shape) < _SUGGESTED, suggested, scattered)
    with np.errstate(all="ignore"):
        uniform = low + (high - low) * rng.random(shape)
        within_bounds = np.where(np.isfinite(high - low), uniform, start)
    return np.where((scattered > low) & (scattered < high), scattered, within_bounds)


def _suggested_sizes(rows: Split, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return values of a response or a covariate, or as for a rate the inverse of a covariate."""
    columns = np.sort(np.dstack([rows.y, rows.x]), axis=1)
    covariate = rng.integers(1, max(columns.shape[2], 2), shape)
    column = np.where(rng.random(shape) < _BY_A_COVARIATE, covariate, 0) % columns.shape[2]
    row = rng.integers(columns.shape[1], size=shape)
    sizes = columns[:, row, column][:, :, 0].swapaxes(0, 1)
    with np.errstate(all="ignore"):
        return np.where((rng.random(shape) < _INVERTED) & (column > 0), 1 / sizes, sizes)


def _moves(
    model: ConditionalRegression, rows: Split, start: Array, rng: np.random.Generator
) -> Array:
    """Return whether each coordinate moves each predictor, of shape (predictors, p)."""
    p = start.shape[1]
    high = model.space.box()[1, 0]
    moves = np.zeros((len(model.predictors), p), bool)
    x = rows.x[:_PROBED_GROUPS]
    bases = np.concatenate([[start], _scattered(model, rows, start, _PROBED_STARTS, rng)])
    for base in bases[:, :_PROBED_GROUPS]:
        step = 0.1 * np.minimum(high - base, size_or_one(base))
        thetas = base + np.eye(p + 1, p)[:, None] * step
        predictors = model.function.predictors(
            model.entries(thetas.reshape(-1, p)), np.tile(x, (p + 1, 1, 1))
        )
        predictors = predictors.reshape(len(predictors), p + 1, -1)
        with np.errstate(all="ignore"):
            rounding = 1e-14 * (np.abs(predictors[:, -1:]) + (model.family.moves != "loc"))
            moves |= (np.abs(predictors[:, :-1] - predictors[:, -1:]) > rounding).any(axis=2)
    if not moves.any():
        raise Refusal(
            "the law has no finite value near the start, or no parameter changes it. Check the "
            "function on the start, and give bounds"
        )
    return moves


def _searched(curves: Curves, start: Array, rng: np.random.Generator) -> Array:
    """Return each group's best curve, from the start itself and from starts around it."""
    groups = np.arange(len(start))
    from_the_start, scattered = _first_descents(curves, start, rng)
    best = _best(curves, from_the_start, groups, start)
    best, groups = _improved(curves, best, scattered, groups, start)
    for count, steps in _ROUNDS:
        groups = groups[curves.patterned(best)[groups]]
        if not len(groups):
            break
        tried = np.concatenate(_scattered_curves(curves, start, count, rng)[:, groups])
        levels = np.resize(_SCATTERED_LEVELS, count).repeat(len(groups))
        descended = curves.descend(tried, np.tile(groups, count), steps, levels)
        best, groups = _improved(
            curves, best, descended.reshape(count, len(groups), -1), groups, start
        )
    return _relabelled(curves, best, start)


def _first_descents(curves: Curves, start: Array, rng: np.random.Generator) -> list[Array]:
    """Return the ends of the descents from the start, and of the first round's: (tries, groups, p).

    They are made in one batch, since a step of a small batch costs as much as a step of one.
    """
    count, steps = _FIRST_ROUND
    own_count = len(_OWN_LEVELS)
    group_count = len(start)
    tried = np.concatenate([[start] * own_count, _scattered_curves(curves, start, count, rng)])
    # One descent is without the rows of remote covariates, which may be bad leverage points.
    row_masks = np.ones((own_count + count, *curves.rows.y.shape))
    row_masks[own_count - 1] = _central(curves.rows.x)
    descended = curves.descend(
        np.concatenate(tried),
        np.tile(np.arange(group_count), own_count + count),
        np.repeat([_STEPS] * own_count + [steps] * count, group_count),
        np.repeat([*_OWN_LEVELS, *np.resize(_SCATTERED_LEVELS, count)], group_count),
        np.concatenate(row_masks),
    )
    return np.split(descended.reshape(tried.shape), [own_count])


def _central(x: Array) -> Array:
    """Return which rows have every covariate within three times a typical gap from its median.

    The typical gap is that within which 60% of the rows lie, so that a cloud of 40% cannot set it.
    """
    gaps = np.abs(x - median(x, axis=1, keepdims=True))
    typical = np.quantile(gaps, 0.6, axis=1, keepdims=True)
    return ((gaps <= 3 * typical) | (typical == 0)).all(axis=2)


def _scattered_curves(curves: Curves, start: Array, count: int, rng: np.random.Generator) -> Array:
    """Return ``_scattered`` thetas in which the noise keeps its start."""
    return np.where(curves.used, _scattered(curves.model, curves.rows, start, count, rng), start)


def _improved(
    curves: Curves, best: Array, tries: Array, groups: Array, start: Array
) -> tuple[Array, Array]:
    """Return the best thetas after a round of tries in some groups, and those still in doubt."""
    count = len(tries)
    gains = curves.merits(np.concatenate(tries), np.tile(groups, count)).reshape(count, -1)
    gains -= curves.merits(best[groups], groups)
    better = (gains > _TIE).any(axis=0)
    best = best.copy()
    if better.any():
        best[groups[better]] = _best(curves, tries, groups, start[groups])[better]
    confirmed = (np.abs(gains) < _TIE).sum(axis=0) >= max(
        count * _CONFIRMING_SHARE, _LEAST_CONFIRMING
    )
    return best, groups[better | ~confirmed]


def _relabelled(curves: Curves, theta: Array, start: Array) -> Array:
    """Return the same curves, with signs, phases and the order of terms nearest to the start."""
    used = np.flatnonzero(curves.used)
    low, high = curves.model.space.box()[:, 0]
    p = theta.shape[1]
    every_group = np.arange(len(theta))
    if len(used) > _MOST_RELABELLED:
        return theta
    maps = _relabellings(used, p)
    middles = curves.middles(theta, every_group)
    theta = theta.copy()
    for _ in used:
        turns = 2 * np.pi * np.round((theta - start) / (2 * np.pi)) * np.eye(p)[used, None]
        tries = np.concatenate([theta @ maps, theta - turns])
        distances = _distances(tries, start)
        candidates, groups = np.nonzero(
            (distances < _distances(theta, start)) & ((tries >= low) & (tries <= high)).all(axis=2)
        )
        if not len(groups):
            break
        tried_middles = curves.middles(tries[candidates, groups], groups)
        same = np.isclose(tried_middles, middles[groups], rtol=1e-9, atol=0).all(axis=1)
        if not same.any():
            break
        theta[groups[same]] = tries[candidates[same], groups[same]]
    return theta


def _relabellings(used: Array, p: int) -> Array:
    """Return matrices that change one or two signs, or swap two runs of up to three coordinates."""
    maps = [
        np.diag(np.where(np.isin(np.arange(p), pair), -1.0, 1.0))
        for pair in combinations_with_replacement(used, 2)
    ]
    for size, (a, b) in product((1, 2, 3), combinations(range(len(used)), 2)):
        if a + size <= b <= len(used) - size:
            order, first, second = np.arange(p), used[a : a + size], used[b : b + size]
            order[first], order[second] = second, first
            maps.append(np.eye(p)[order])
    return np.array(maps)


def _distances(thetas: Array, start: Array) -> Array:
    """Return distances from the start, in which large factors count by their logarithms."""
    unit = size_or_one(start) / 3
    with np.errstate(all="ignore"):
        return ((np.arcsinh(thetas / unit) - np.arcsinh(start / unit)) ** 2).sum(axis=-1)


def _best(curves: Curves, thetas: Array, groups: Array, start: Array) -> Array:
    """Return each group's best theta. Of equal curves, that is the nearest to the start."""
    merits = curves.merits(np.concatenate(thetas), np.tile(groups, len(thetas)))
    merits = nan_to_num(merits.reshape(len(thetas), -1), nan=-np.inf)
    distances = np.where(merits >= merits.max(axis=0) - _TIE, _distances(thetas, start), np.inf)
    return pick(thetas.swapaxes(0, 1), distances.argmin(axis=0))


def _log_likelihoods(model: ConditionalRegression, rows: Split, thetas: Array) -> Array:
    """Return the mixture's log likelihood (tries, groups) at thetas (tries, groups, p).

    Each row's likelihood is taken relative to an outlier's, which only shifts the result.
    """
    entries = model.entries(np.concatenate(thetas))
    etas = model.function.predictors(entries, np.tile(rows.x, (len(thetas), 1, 1)))
    laws = model.laws_at(list(etas.reshape(len(etas), *thetas.shape[:2], -1)), rows)
    with np.errstate(all="ignore"):
        span = _OUTLIER_SPAN * np.ptp(np.quantile(rows.y, [0.1, 0.9], axis=1), axis=0)[:, None]
        span = np.where(span > 0, span, np.ptp(rows.y, axis=1, keepdims=True))
        logs = log_likelihoods(laws, rows)
        rounded = np.minimum(logs, -np.log(_rounding(model, rows))[:, None])  # a mass is at most 1
        logs = np.where(
            seen_exactly(rows), rounded + np.log(span), logs - np.log(_OUTLIER_CENSORED)
        )
        logs = nan_to_num(logs, nan=-np.inf, posinf=0)
        return np.logaddexp(logs, np.log(_OUTLIER_ODDS)).sum(axis=2)


def _with_noise(model: ConditionalRegression, rows: Split, theta: Array, used: Array) -> Array:
    """Return thetas whose ``used`` coordinates are about the likeliest, by a search along each."""
    theta = theta.copy()
    low, high = model.space.box()[:, 0]
    log_moves = np.r_[0, _LOG_FACTORS, -_LOG_FACTORS][:, None]
    unsettled = np.ones(len(theta), bool)
    for _ in range(_NOISE_ROUNDS):
        before = theta.copy()
        for j in np.flatnonzero(used):
            bound = next(filter(np.isfinite, (low[j], high[j], 0.0)))
            values = bound + (theta[:, j] - bound) * np.exp(log_moves)
            if np.isinf([low[j], high[j]]).all():  # it may be a logarithm already
                values = np.vstack([values, theta[:, j] + log_moves[1:]])
            if model.family.moves == "loc":  # the noise may be off by more than any fixed factor
                factor = _residuals_over_noise(model, rows, theta)
                values = np.vstack([values, bound + (theta[:, j] - bound) * factor])
            tries = np.repeat(theta[None], len(values), axis=0)
            tries[..., j] = np.where((values > low[j]) & (values < high[j]), values, theta[:, j])
            costs = np.r_[
                0, np.resize(_LEAST_GAIN + _GAIN_BY_LENGTH * _LOG_FACTORS, len(values) - 1)
            ]
            merits = _log_likelihoods(model, rows, tries) - costs[:, None]
            theta[unsettled] = pick(tries.swapaxes(0, 1), merits.argmax(axis=0))[unsettled]
        unsettled = (theta != before).any(axis=1)
        if not unsettled.any():
            break
    return theta


def _residuals_over_noise(model: ConditionalRegression, rows: Split, theta: Array) -> Array:
    """Return each group's median size of a residual over its law's scale."""
    loc, log_scale = model.function.predictors(model.entries(theta), rows.x)[:2]
    with np.errstate(all="ignore"):
        return median(np.abs(rows.y - loc) / np.exp(log_scale), axis=1)


def _check(model: ConditionalRegression, rows: Split, theta: Array) -> None:
    """Refuse a best curve that lacks a value at some row, or that leaves no noise."""
    etas = model.function.predictors(model.entries(theta), rows.x)
    lacking = ~np.isfinite(etas)
    if lacking.any():
        k, group, row = np.argwhere(lacking)[0]
        table = model.function.decoder(rows.x[group, [row]])
        where = table[0] if isinstance(table, np.ndarray) else table.iloc[0].to_dict()
        raise Refusal(
            f"the law has no possible {model.family.parts[k].name} at the covariates {where}, with "
            "the best values that the search found. Check the function there, or give a nearer "
            "start or bounds",
            groups=lacking.any(axis=(0, 2)),
        )
    if model.family.moves == "loc":
        exact = median(np.exp(etas[1]), axis=1) < _EXACT * median(np.abs(rows.y), axis=1)
        if exact.any():
            raise Refusal(
                "most rows lie exactly on the curve, so its noise is 0. Fix the noise, or give it "
                "a lower bound",
                groups=exact,
            )


def _standardised(
    model: ConditionalRegression, rows: Split, theta: Array, units: Standardization
) -> ConditionalRegression:
    """Return the model whose theta is 0 at a start, and whose steps move the laws alike."""
    function = model.function
    entries = model.entries(theta)
    chain = model.entry_slopes(theta)
    etas = function.predictors(entries, rows.x)
    stencil = Stencil.of_axes(entries)
    scales = np.ones(etas.shape)
    scales[0] = model.laws_at(list(etas), rows).unit(0)
    extents = np.ptp(etas, axis=2) + median(scales, axis=2)
    for _ in range(_REFINEMENTS):
        steps = stencil.steps(entries, function.start, _DIFFERENCE_STEP) * chain.any(
            axis=2, keepdims=True
        )
        slopes = function.slopes(entries, steps, rows.x)
        with np.errstate(all="ignore"):
            stencil = stencil.refined(np.hstack(slopes / extents[..., None, None]), entries)
    with np.errstate(all="ignore"):
        sizes = np.sqrt(((slopes @ chain / scales[..., None]) ** 2).sum(axis=0).mean(axis=1))
        spread = np.where(sizes > 1e-100, 1 / sizes, np.maximum(np.abs(theta), 1.0))
    placing = {}
    start = theta.copy()
    stacked = units.centre.ndim > 1
    for p, cut in model.space.free:
        if p.size == np.prod(p.shape):  # weights that add up to 1 keep their own coordinates
            shape = (len(theta), *p.shape) if stacked else p.shape
            placing[p.name] = theta[:, cut].reshape(shape), spread[:, cut].reshape(shape)
            start[:, cut] = 0.0
    plain = replace(units, centre=0 * units.centre, bandwidth=np.ones(units.bandwidth.shape))
    return model.changed(placing=placing, differences=steps, starts=start[:, None]).bound(plain)
