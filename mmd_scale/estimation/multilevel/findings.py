"""The effects and their variances in the user's units, and the notes on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, ndtri

from mmd_scale.arrays import TINY, diagonal, nan_to_num
from mmd_scale.design.groupings import Grouping
from mmd_scale.estimation.multilevel.point import Factor, Point
from mmd_scale.estimation.multilevel.system import FactorSums, SmoothTerm, System
from mmd_scale.inference import components
from mmd_scale.inference.components import Judgement
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.notes import Note, note
from mmd_scale.regression import basis
from mmd_scale.regression.effects import OUTLYING, Effects, correlated_pairs
from mmd_scale.regression.observations import cut_off
from mmd_scale.regression.scores_metric import NARROW, ScoresRegression
from mmd_scale.types import Array

# A smooth whose degrees of freedom pass this share of its columns might bend more if it had more.
_FULL_SHARE = 0.95
_FEW_LEVELS = 5  # under which no level can be told from the others as an outlier
# With fewer rows than this for each effect, under one level in 20 has a row to spare.
_NEARLY_ONE = 1.05
_MOST_NAMED = 5  # outlying levels that a note lists


class _Variation(NamedTuple):
    """How a factor's effects vary between its levels. These are the last fields of ``Effects``."""

    covariance: Array
    spreads: Array
    correlations: Array


def effects(
    point: Point, system: System, judgements: Mapping[int, Judgement], covariance: Array
) -> tuple[list[Effects], Array | None]:
    """Return each factor's effects, and the model's ``factor_shares``.

    The ``covariance`` is theta's. The factors are taken from the finest to the coarsest, since the
    noise in a level's estimate is known only as well as the variances of the finer ones are.
    """
    model = point.model
    by_factor = {}
    factor_shares = []
    to_user, centre = _first_predictor(point)
    freedom = system.tallies.weight - sum(each.sum() for each in system.freedoms)
    freedom = max(freedom - len(point.theta), 1.0) if model.continuous else np.inf
    for k in sorted(range(len(point.factors)), key=lambda k: -len(point.factors[k].values)):
        factor = point.factors[k]
        sums = system.factor_sums[k]
        grouping = model.groupings[k]
        to_terms = factor.basis
        fitted_variances = system.fitted_variances(k)
        loadings = system.loadings[k]
        values = factor.values
        if grouping.absorbed:
            variances = fitted_variances + loadings @ covariance @ loadings.mT
            variation = _Variation(np.zeros((1, 1)), np.empty((0, 3)), np.empty((0, 2)))
            distances = np.zeros(len(variances))
        else:
            variances = system.marginal(k, covariance)
            judged = judgements[k]
            final = components.final_covariance(judged, factor.covariance, grouping.blocks)
            variation = _variation(grouping, to_terms, final, judged, freedom)
            distances = judged.distances
            # In a term without any variance, only outlying levels keep an effect.
            values = values * ((np.diag(final) > 0) | ~factor.attached[:, None])
            least_freedom = variation.spreads[:, 2].min()
            freedom = min(freedom, least_freedom)
            factor_shares.append(_part_of_covariance(system, k, judged) / least_freedom**0.5)
        by_factor[k] = Effects(
            values @ to_terms.T,
            np.sqrt(np.abs(diagonal(to_terms @ variances @ to_terms.T))),
            _outlier_scores(distances, sums, factor),
            to_terms @ fitted_variances @ to_terms.T,
            to_terms @ loadings @ to_user,
            centre,
            *variation,
        )
    in_order = [by_factor[k] for k in sorted(by_factor)]
    return in_order, np.array(factor_shares) if factor_shares else None


def _part_of_covariance(system: System, k: int, judged: Judgement) -> Array:
    """Return the part of theta's covariance, (p, p), that comes through factor k's levels."""
    influence = system.factor_sums[k].prior @ system.loadings[k] @ system.covariance
    times_variance = inverse_of_positive(judged.precision) @ influence
    return np.tensordot(influence, times_variance, ([0, 1], [0, 1]))


def _first_predictor(point: Point) -> tuple[Array, Array]:
    """Return theta's derivatives in the first predictor's coefficients, and those coefficients.

    The coefficients are in the user's units, with the intercept first. The derivatives have the
    shape (p, coefficients).
    """
    model = point.model
    first = point.model.predictors[0]
    units = model.units
    columns = first.columns
    slopes = np.diag(np.r_[1.0, units.bandwidth[columns]])
    slopes[0, 1:] = units.centre[columns]
    theta_slopes = np.zeros((len(point.theta), len(slopes)))
    theta_slopes[model.owners == 0] = slopes[model.moving[0]] / model.predictor_units[0, 0]
    values = model.space.values_at(point.theta)
    return theta_slopes, np.r_[values[first.intercept], values[first.coef]]


def _variation(
    grouping: Grouping, to_terms: Array, covariance: Array, judged: Judgement, freedom: float
) -> _Variation:
    """Return the variation of a factor's effects in the user's terms, from their ``covariance``.

    ``to_terms`` takes the effects from the factor's basis to the user's terms. The spreads have a
    row for each term: its variance, the variance of the noise in a level's estimate, and their
    degrees of freedom. That noise is itself known only to some degrees of ``freedom``.
    """
    term_covariance = to_terms @ covariance @ to_terms.T
    slopes = to_terms @ judged.basis @ to_terms.T
    variances = np.maximum(np.diag(term_covariance), 0)
    totals = np.diag(to_terms @ inverse_of_positive(judged.precision) @ to_terms.T)
    noise = np.maximum(totals - variances, 1e-6 * totals)
    error_variances = np.einsum(
        "ka,kl,la->a", diagonal(slopes), judged.error_covariance, diagonal(slopes)
    )
    error_variances = error_variances + 2 * noise**2 / freedom
    term_freedoms = np.maximum(2 * (variances + noise) ** 2 / error_variances, 0.5)
    spreads = np.c_[variances, noise, term_freedoms]
    correlations = []  # each with the error of its Fisher transform, by the delta method
    for a, b in correlated_pairs(grouping):
        with np.errstate(all="ignore"):
            size = np.sqrt(variances[a] * variances[b])
            value = np.clip(term_covariance[a, b] / size, -1, 1)
            changes = slopes[:, a, a] / variances[a] + slopes[:, b, b] / variances[b]
            slope = slopes[:, a, b] / size - value / 2 * changes
            error = np.sqrt(slope @ judged.error_covariance @ slope) / (1 - value**2)
        correlations.append([float(nan_to_num(value)), float(np.fmin(error, 1e3))])
    return _Variation(term_covariance, spreads, np.reshape(correlations, (-1, 2)))


def _outlier_scores(distances: Array, sums: FactorSums, factor: Factor) -> Array:
    """Return each level's outlier score from 0 to 1, or NaN for a level without rows.

    It is on the scale of a row's. A level whose rows are mostly left out scores high too. A score
    over ``OUTLYING`` says that a level has no say in the fit, so no distance gives a kept one that.
    """
    scores = cut_off(-ndtri(chdtrc(factor.values.shape[1], distances) / 2))
    far = 1 - np.minimum(basis.at_points(scores, NARROW, 0)[0], 1)
    far = np.where(factor.attached, np.minimum(far, OUTLYING), 1.0)
    left_out = 1 - 2 * sums.closeness / np.maximum(sums.rows, TINY)
    return np.where(sums.rows > 0, np.clip(np.maximum(far, left_out), 0, 1), np.nan)


def notes(model: ScoresRegression, system: System, smooths: Sequence[SmoothTerm]) -> Iterator[Note]:
    """Yield the notes on the smooths and on each factor's levels and variances."""
    for smooth in smooths:
        nearly_full = _FULL_SHARE * len(smooth.columns)
        if nearly_full > 3 and model.smoothness[smooth.name] > nearly_full:
            yield note("full-smooth", name=smooth.name, count=len(smooth.columns))
    has_a_free_shape = any(moving[0] for moving in model.moving[1:])
    for k, (grouping, factor_effects) in enumerate(
        zip(model.groupings, model.effects, strict=True)
    ):
        name = grouping.name
        sums = system.factor_sums[k]
        factor = system.point.factors[k]
        has_rows = sums.rows > 0
        rows_per_level = (sums.rows / factor.sampling_weights).sum() / has_rows.sum()
        single_rows = rows_per_level < _NEARLY_ONE * len(grouping.terms)
        if single_rows and (grouping.absorbed or model.categorical or has_a_free_shape):
            yield note("single-rows", name=name)
        if grouping.absorbed:
            continue
        if has_rows.sum() < _FEW_LEVELS:
            yield note("few-levels", name=name, count=has_rows.sum())
        zero_terms = [
            term
            for term, variance in zip(grouping.terms, factor_effects.spreads[:, 0], strict=True)
            if not variance
        ]
        if zero_terms:
            yield note("zero-variance", name=name, terms=" and ".join(zero_terms))
        far = np.flatnonzero(~factor.attached)
        if len(far):
            labels = ", ".join(map(str, grouping.levels[far[:_MOST_NAMED]]))
            labels += ", ..." if len(far) > _MOST_NAMED else ""
            yield note("outlying-levels", name=name, count=len(far), labels=labels)
