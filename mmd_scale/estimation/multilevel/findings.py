"""The effects and their variances in the user's units, and the notes on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.special import chdtrc, ndtri

from mmd_scale.arrays import TINY, diagonal, without_nan
from mmd_scale.design.groupings import Grouping
from mmd_scale.estimation.multilevel.point import Point
from mmd_scale.estimation.multilevel.system import Curve, Level, System
from mmd_scale.inference import components
from mmd_scale.inference.components import Judgement
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.notes import Note, note
from mmd_scale.regression import basis
from mmd_scale.regression.effects import Effects, correlated_pairs
from mmd_scale.regression.observations import cut_off
from mmd_scale.regression.scores_metric import NARROW, ScoresRegression
from mmd_scale.types import Array

_FULL = 0.95  # the share of its basis from which a smooth might bend more if it could
_FEW_LEVELS = 5  # under which no level can be told from the others as an outlier
_NEARLY_ONE = 1.05  # rows to an effect, so that under one level in 20 has a row to spare
_NAMED = 5  # outlying levels that a note lists


def effects(
    point: Point, system: System, judgements: Mapping[int, Judgement], covariance: Array
) -> tuple[list[Effects], Array | None]:
    """Return each factor's effects, and the model's ``factor_shares``.

    The ``covariance`` is theta's.
    """
    model = point.model
    by_factor = {}
    factor_shares = []
    to_user, centre = _first_predictor(point)
    freedom = system.tallies.weight - sum(each.sum() for each in system.freedoms)
    freedom = max(freedom - len(point.theta), 1.0) if model.continuous else np.inf
    for k in sorted(range(len(point.factors)), key=lambda k: -len(point.factors[k].values)):
        factor = point.factors[k]
        level = system.levels[k]
        grouping = model.groupings[k]
        to_terms = factor.basis
        shares = system.shares(k)
        if grouping.absorbed:
            variances = shares + system.loadings[k] @ covariance @ system.loadings[k].mT
            spread = np.zeros((1, 1)), np.empty((0, 3)), np.empty((0, 2))
            values = factor.values
            distances = np.zeros(len(variances))
        else:
            variances = system.marginal(k, covariance)
            judged = judgements[k]
            settled = components.settled(judged, factor.covariance, grouping.blocks)
            spread = _components(grouping, to_terms, settled, judged, freedom)
            values = factor.values
            distances = judged.distances
            if not settled.any():
                values = values * ~factor.attached[:, None]
            least_freedom = spread[1][:, 2].min()
            freedom = min(freedom, least_freedom)
            pulled = level.prior @ system.loadings[k] @ system.covariance
            total = inverse_of_positive(judged.precision) @ pulled
            factor_shares.append(np.tensordot(pulled, total, ([0, 1], [0, 1])) / least_freedom**0.5)
        by_factor[k] = Effects(
            values @ to_terms.T,
            np.sqrt(np.abs(diagonal(to_terms @ variances @ to_terms.T))),
            _outlier_scores(distances, level, values.shape[1]),
            to_terms @ shares @ to_terms.T,
            to_terms @ system.loadings[k] @ to_user,
            centre,
            *spread,
        )
    return [by_factor[k] for k in sorted(by_factor)], np.array(
        factor_shares
    ) if factor_shares else None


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
    theta_slopes[model.owners == 0] = slopes[model.moving[0]] / model.steps[0, 0]
    values = model.space.values_at(point.theta)
    return theta_slopes, np.r_[values[first.intercept], values[first.coef]]


def _components(
    grouping: Grouping, to_terms: Array, covariance: Array, judged: Judgement, freedom: float
) -> tuple[Array, Array, Array]:
    """Return the ``covariance``, ``spreads`` and ``correlations`` of a factor's ``Effects``.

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
    correlations = []
    for a, b in correlated_pairs(grouping):
        with np.errstate(all="ignore"):
            size = np.sqrt(variances[a] * variances[b])
            value = np.clip(term_covariance[a, b] / size, -1, 1)
            changes = slopes[:, a, a] / variances[a] + slopes[:, b, b] / variances[b]
            slope = slopes[:, a, b] / size - value / 2 * changes
            error = np.sqrt(slope @ judged.error_covariance @ slope) / (1 - value**2)
        correlations.append([float(without_nan(value)), float(np.fmin(error, 1e3))])
    return term_covariance, spreads, np.reshape(correlations, (-1, 2))


def _outlier_scores(distances: Array, level: Level, width: int) -> Array:
    """Return each level's outlier score from 0 to 1, or NaN for a level without rows.

    It is on the scale of a row's. A level whose rows are mostly left out scores high too.
    """
    scores = cut_off(-ndtri(chdtrc(width, distances) / 2))
    far = 1 - np.minimum(basis.at_points(scores, NARROW, 0)[0], 1)
    left_out = 1 - 2 * level.closeness / np.maximum(level.rows, TINY)
    return np.where(level.rows > 0, np.clip(np.maximum(far, left_out), 0, 1), np.nan)


def notes(model: ScoresRegression, system: System, curves: Sequence[Curve]) -> Iterator[Note]:
    """Yield the notes on the smooths and on each factor's levels and variances."""
    for curve in curves:
        if model.smoothness[curve.name] > _FULL * len(curve.columns) > 3:
            yield note("full-smooth", name=curve.name, count=len(curve.columns))
    has_a_free_shape = any(moving[0] for moving in model.moving[1:])
    for k, (grouping, factor_effects) in enumerate(
        zip(model.groupings, model.effects, strict=True)
    ):
        name = grouping.name
        level = system.levels[k]
        factor = system.point.factors[k]
        used = level.rows > 0
        rows_per_level = (level.rows / factor.masses).sum() / used.sum()
        single_rows = rows_per_level < _NEARLY_ONE * len(grouping.terms)
        if single_rows and (grouping.absorbed or model.binary or has_a_free_shape):
            yield note("single-rows", name=name)
        if grouping.absorbed:
            continue
        if used.sum() < _FEW_LEVELS:
            yield note("few-levels", name=name, count=used.sum())
        zero_terms = [
            term
            for term, variance in zip(grouping.terms, factor_effects.spreads[:, 0], strict=True)
            if not variance
        ]
        if zero_terms:
            yield note("zero-variance", name=name, terms=" and ".join(zero_terms))
        far = np.flatnonzero(~factor.attached)
        if len(far):
            labels = ", ".join(map(str, grouping.levels[far[:_NAMED]]))
            labels += ", ..." if len(far) > _NAMED else ""
            yield note("outlying-levels", name=name, count=len(far), labels=labels)
