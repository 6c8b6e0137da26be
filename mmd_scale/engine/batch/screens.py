"""Which sets no check of the general engine would remark on, with a margin for rounding."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmd_scale.data import order
from mmd_scale.data.survey import run_places
from mmd_scale.engine.batch.errors import Errors
from mmd_scale.engine.batch.solving import Solved, diagonal
from mmd_scale.engine.diagnostics import adequacy, convergence, covariates, ties
from mmd_scale.engine.estimation.solving import LOG_THOUSAND
from mmd_scale.kernels.bump_loops import bump_sums
from mmd_scale.types import Array

_MARGIN = 0.99
# A step of rounding, in bandwidths, that moves no estimate from 1,000 rows by a third of an error.
_FINE = 0.12
_DRAWN = 0.9  # the check of overdispersion simulates its reference, to well within this share


def quiet(found: Solved, errors: Errors, check_order: bool) -> Array:
    losses = found.losses
    model, n = losses.law.model, losses.sets.x.shape[1]
    good = (errors.rows * _MARGIN > convergence.FEW_EVENTS) & (n >= convergence.least_rows(model))
    good &= _alone(found) & _quadratic(found, errors) & _untilted(found)
    good &= _untied(found) if model.continuous else _dispersed_as_the_law(found)
    if check_order and len(places := run_places(n)) >= order.LEAST_RUNS:
        own = found.inverse[..., : min(model.space.size, order.COORDINATES)]
        good &= order.between_runs((found.near.scores @ own)[:, places])[1].max(-1) < _MARGIN
    explained = found.near.terms[1] / found.near.terms[0]
    inflated = (explained < 1 - convergence.UNEXPLAINED) & (not losses.contamination.estimated)
    return good & (inflated | _adequate(found))


def _alone(found: Solved) -> Array:
    """A law on the rows that are left out has a loss of at least minus their share squared."""
    (a, b), n, p = found.near.terms, found.losses.sets.x.shape[1], found.thetas.shape[1]
    alpha = n * np.abs(np.linalg.det(found.hessian) / np.linalg.det(found.spread)) ** (1 / p)
    left_out = np.maximum(1 - b / a, 0) * (1 if found.losses.contamination.estimated else 2)
    # Half of that gap leaves room for a law between the two.
    return alpha * (-found.near.value - left_out**2) / 2 > LOG_THOUSAND + p


def _quadratic(found: Solved, errors: Errors) -> Array:
    size = found.losses.law.model.space.size
    variances = diagonal(errors.covariance)[:, :size] / errors.widening[:, None] ** 2
    good = (2 * variances < convergence.LOOSE**2).all(axis=1)  # a location's units may differ
    for k in range(size):
        move = (
            2 * errors.covariance[:, k] / (np.sqrt(variances[:, k]) * errors.widening**2)[:, None]
        )
        predicted = np.vecdot(np.vecdot(found.hessian, move[:, None]), move) / 2
        for sign in (-1, 1):
            rise = (found.losses.both(found.thetas + sign * move)[0] - found.near.value) / predicted
            good &= (rise * _MARGIN > convergence.LEAST_RISE) & (
                rise < _MARGIN * convergence.MOST_RISE
            )
    return good


def _untilted(found: Solved) -> Array:
    """The fit reaches most rows that are remote in the covariates, and the others agree with it.

    Where it does not reach them, a tilted fit that does may be a rival.
    """
    losses, k = found.losses, found.losses.law.coefficients
    if losses.sets.design is None:
        return np.ones(len(found.thetas), bool)
    remote = covariates.remote_among(losses.sets.design)
    a, g = losses.law.terms(losses.contamination.own(found.thetas), losses.sets)
    reached = 2 * (remote & (g[:, 0] > a[:, :1] / 2)).sum(axis=1) >= remote.sum(axis=1)
    # The evidence is the same with scores of 0 as without their rows.
    evidence = adequacy.shift(np.nan_to_num(found.near.scores[..., :k]) * ~remote[..., None])[1]
    return reached & (~covariates.testable(remote, k) | (evidence < _MARGIN * covariates.slight(k)))


def _untied(found: Solved) -> Array:
    """No value is thrice there; or none is a pile, and the repeated ones have near neighbours."""
    sets = found.losses.sets
    x = np.sort(sets.x, axis=1)
    good, n = ~(x[:, 2:] == x[:, :-2]).any(axis=1), x.shape[1]
    if good.all():
        return good
    x, places = x[~good], np.arange(n)
    firsts = np.diff(x, prepend=np.nan) != 0
    numbers, count = firsts.cumsum(axis=1) - 1, len(x)
    sizes = np.bincount((numbers + n * np.arange(count)[:, None]).ravel(), minlength=x.size)
    sizes = np.pad(sizes.reshape(x.shape), ((0, 0), (2, 2)))
    beside = np.max([sizes[:, k + places] for k in (0, 1, 3, 4)], axis=0)
    sizes, values = sizes[:, 2:-2], np.full(x.shape, np.nan)
    np.put_along_axis(values, numbers, x, 1)
    gaps = np.diff(values, prepend=np.nan, append=np.nan)
    near = np.fmin(gaps[:, :-1], gaps[:, 1:]) < _FINE * np.minimum(sets.wide[~good, None], 1)
    fine = (near & (sizes > 1)).sum(axis=1) > (sizes > 1).sum(axis=1) / 2
    good[~good] = fine & ~((sizes >= 5) & (sizes >= ties.PILE * beside)).any(axis=1)
    return good


def _dispersed_as_the_law(found: Solved) -> Array:
    sets, own = found.losses.sets, found.losses.contamination.own(found.thetas)
    law = found.losses.law.quadrature_points(own, sets)
    assert law
    mean = np.vecdot(law.x, law.weights)[:, None]
    variance = np.vecdot((law.x - mean) ** 2, law.weights)[:, None]

    def moments(x: Array, weights: Array) -> list[Array]:
        each = (x - mean) ** 2 / (variance + 1)
        return [np.vecdot(np.minimum(each, 9) ** k, weights * (each < 36)) for k in range(3)]

    (share, seen, _), (_, drawn, square) = moments(sets.x, sets.weights), moments(*law[:2])
    error = np.sqrt((square - drawn**2) / (share * sets.x.shape[1]))
    return seen / share < _DRAWN * np.maximum(adequacy.OVERDISPERSED * drawn, drawn + 4.5 * error)


def _adequate(found: Solved) -> Array:
    losses, (count, n) = found.losses, found.losses.sets.x.shape
    sets, own, good = losses.sets, losses.contamination.own(found.thetas), np.ones(count, bool)
    if n >= 10 * found.thetas.shape[1]:
        narrow = replace(losses, sets=sets._replace(wide=sets.wide / 2))
        good &= adequacy.shift(np.nan_to_num(narrow.near(found.thetas).scores))[1] < _MARGIN
    if law := losses.law.quadrature_points(own, sets):
        rows = np.clip(sets.x, -1e30, 1e30)[:, None]
        rates = np.broadcast_to(sets.wide[:, None, None] ** -2.0, rows.shape)
        seen, squares = (
            bump_sums(law.x, rows, k * rates, sets.weights[:, None])[0][:, 0] for k in (1, 2)
        )
        expected, counts = losses.law.terms(own, law)[1][:, 0], adequacy.place_counts(law.weights)
        good &= adequacy.misfit(counts, expected, seen, squares, n)[1] < _MARGIN
    return good
