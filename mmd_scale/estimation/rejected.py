"""Levels and regions of the covariates in which a fit on normal scores leaves out most rows.

The sandwich then rests on the few rows that happen to lie together, and is far too narrow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtri

from mmd_scale.arrays import MAD_TO_DEVIATION, TINY, outer, pick
from mmd_scale.design.groupings import Grouping
from mmd_scale.estimation.roots import Solution
from mmd_scale.matrices import inverse_of_positive
from mmd_scale.notes import Note, Severity, note
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.observations import cut_off
from mmd_scale.regression.row_terms import RowTerms
from mmd_scale.regression.scores_metric import NARROW, Rung, ScoresRegression
from mmd_scale.types import Array

# A set of rows is mostly left out if its mean closeness is under this share of all rows'. That is
# so where its noise is three times the model's, and seldom where it is twice.
_LOW_CLOSENESS = 0.62
_FALSE_NOTE_RATE = 0.002  # the chance of a note where outliers fall at random
_REGIONS = 5  # each covariate is cut into this many ranges, with equally many rows
_REJECTED = 3.0  # the normal score beyond which a row counts as rejected
# The normal score beyond which a row is plainly an outlier. Noise that is merely larger than the
# model's leaves many rejected rows short of it.
_FAR = 6.0
_MEDIAN_ERROR = 1.25  # the standard error of a normal sample's median, over that of its mean
_MANY_LEFT_OUT = 0.2  # of the rows, which is more than errors usually spoil
_MOST_NOTES = 3  # of a group, since more would repeat one cause


#: A sparse indicator matrix (rows, levels), and a function from a level's index to its name.
_Levels = tuple[Any, Callable[[int], str]]


class _RowSet(NamedTuple):
    """The indices of some ``rows`` of a ``group``, and the ``name`` that messages give them.

    They are a level of a factor if ``is_level``, and otherwise a range of one covariate.
    """

    group: int
    name: str
    rows: Array
    is_level: bool


def rejected_sets(
    equations: Equations, solution: Solution, rung: Rung
) -> tuple[list[list[Note]], Array]:
    """Return each group's notes, and the covariance that theta must have beside its sandwich.

    That covariance, of shape (groups, p, p), widens the interval of a mostly rejected set's fitted
    value until it holds the median of all the set's rows.
    """
    notes: list[list[Note]] = [[] for _ in solution.theta]
    model = equations.model
    extra_covariance = np.zeros(solution.information.shape)
    if model.categorical or not (model.slope_count or model.groupings):
        return notes, extra_covariance
    equations = equations.at(solution.theta)
    compared = equations.compared(solution.theta)
    if rung.is_top:
        closeness = 1.0 * equations.attached(compared)
    else:
        closeness = compared.terms(NARROW, derivatives=False).closeness
    sets = [*_levels(equations, closeness), *_regions(equations, closeness)]
    if not sets:
        return notes, extra_covariance
    terms = equations.terms(compared, rung)
    # An impossible response has no distance from its law, so it counts as merely far.
    all_scores = compared.plain_scores.nearest
    all_scores = np.where(np.isfinite(all_scores), all_scores, cut_off(all_scores))
    is_code = np.zeros(closeness.shape, bool)
    if model.attachment:
        y = equations.rows.y
        is_code = (y < model.attachment.lowest[:, None]) | (y > model.attachment.highest[:, None])
    for row_set in sets:
        k = row_set.group
        scores = all_scores[k, row_set.rows]
        left_out = 1 - closeness[k, row_set.rows].mean()
        set_note = note("rejected-rows", where=row_set.name, share=left_out, advice=_advice(model))
        # A level's own coefficient may follow the wrong rows, unless those left out are codes or
        # are the fewer.
        uncoded = row_set.rows[~is_code[k, row_set.rows]]
        follows_most = 2 * closeness[k, uncoded].sum() > len(uncoded)
        if (follows_most or not row_set.is_level) and _mostly_far(scores):
            notes[k].append(set_note._replace(severity=Severity.REMARK))
            continue
        notes[k].append(set_note)
        shift = _shift_by_a_score(equations, terms, closeness, row_set)
        extra_covariance[k] += _squared_error_of_median(scores) * outer(shift, shift)
    return [each[:_MOST_NOTES] for each in notes], extra_covariance


def notes_on_uneven_weights(equations: Equations, solution: Solution, rung: Rung) -> list[Note]:
    """Return a note if the rows left out are many but light, or hold most of the weight.

    They may then be a stratum that was sampled at another rate, and no outliers.
    """
    if not (rung.is_top and equations.unequally_weighted):
        return []
    at = equations.at(solution.theta)
    apart = ~at.attached(at.compared(solution.theta))
    row_share = np.average(apart, weights=at.counts)
    weight_share = np.average(apart, weights=at.weights)
    many_but_light = row_share > _MANY_LEFT_OUT and row_share > 2 * weight_share
    if many_but_light or weight_share > 0.5:
        return [note("uneven-weights", rows=row_share, weight=weight_share)]
    return []


def _mostly_far(scores: Array) -> bool:
    """Return whether at least two in three of the rejected scores are those of plain outliers."""
    sizes = np.abs(scores)
    return bool(3 * (sizes > _FAR).sum() >= 2 * (sizes > _REJECTED).sum())


def _shift_by_a_score(
    equations: Equations, terms: RowTerms, closeness: Array, row_set: _RowSet
) -> Array:
    """Return theta's move if the laws of a set's rows were to rise by one normal score.

    ``terms`` are those of the fit's own rung, by which a level moves only its own coefficient.
    """
    assert terms.information is not None
    k = row_set.group
    pulls = np.zeros(terms.contributions.shape)
    pulls[:-1, k, row_set.rows] = terms.information[:, 0, k][:, row_set.rows]
    move = (
        inverse_of_positive(equations.sums(terms).information[k]) @ equations.total(pulls)[k, :-1]
    )
    mean_information = pulls[0].sum() / (closeness[k, row_set.rows].sum() + TINY)
    return move / np.sqrt(mean_information + TINY)


def _squared_error_of_median(scores: Array) -> float:
    """Return the square of the scores' median, plus its variance were they normal."""
    median = np.median(scores)
    deviation = MAD_TO_DEVIATION * np.median(np.abs(scores - median))
    return float(median**2 + (_MEDIAN_ERROR * deviation) ** 2 / len(scores))


def _advice(model: ScoresRegression) -> str:
    """Return how the model could take in rows that are noisier, or follow another relation."""
    if model.specification.function:
        return "change the function"
    if not model.fits_a_spread:
        return "add a term"
    return f"add a term, or give the spread a formula, such as '{model.family.parts[1].name} ~ x'"


def _is_low(means: Array, counts: Array, overall: Array | float, spread: Array | float) -> Array:
    """Return a mask of the sets whose mean closeness is low, and significantly so by Bonferroni.

    ``counts`` are the sets' numbers of rows. ``overall`` and ``spread`` are the mean and the
    standard deviation of the closeness of all the rows.
    """
    sets_per_group = counts[0].size if counts.ndim > 1 else counts.size
    critical_value = -ndtri(_FALSE_NOTE_RATE / sets_per_group)
    low = means < _LOW_CLOSENESS * overall
    return low & ((overall - means) * np.sqrt(counts) > critical_value * spread)


def _levels(equations: Equations, closeness: Array) -> Iterator[_RowSet]:
    """Yield the levels that are mostly left out: of indicators, baselines and absorbed factors."""
    for k, group_closeness in enumerate(closeness):
        for members, label in (*_indicators(equations, k), *_absorbed_levels(equations)):
            counts = members.sum(axis=0)
            means = group_closeness @ members / np.maximum(counts, 1)
            low = _is_low(means, counts, group_closeness.mean(), group_closeness.std())
            for j in np.flatnonzero(low):
                yield _RowSet(k, label(int(j)), members[:, [j]].nonzero()[0], is_level=True)


def _indicators(equations: Equations, group: int) -> Iterator[_Levels]:
    """Yield one group's indicator columns and their factors' baselines, if it has any."""
    design = equations.model.design
    x = equations.rows.x
    if sparse.issparse(x):
        members = equations.nonzero_covariates(group)
        maxima = x.max(axis=0).toarray().ravel()
        totals = x.sum(axis=0)
        is_indicator = np.abs(maxima * members.sum(axis=0) - totals) < 1e-6 * totals
    else:
        x = x[group] if x.ndim == 3 else x
        if not ((x == x.min(axis=0)) | (x == x.max(axis=0))).all(axis=0).any():
            return
        members = equations.nonzero_covariates(group)
        is_indicator = ~(members.toarray() & (x != x.max(axis=0))).any(axis=0)
    names = design.names or [f"column {k}" for k in range(design.width)]
    spans = design.encoder.spans if design.encoder else [(k, k + 1) for k in range(design.width)]
    factors = [
        slice(*span) for span in spans if span[1] > span[0] and is_indicator[slice(*span)].all()
    ]
    baselines = [members[:, factor].sum(axis=1)[:, None] == 0 for factor in factors]
    labels = [f"the level {name!r}" for name in np.array(names)[is_indicator].tolist()]
    labels += [f"the baseline of {names[factor.start]!r}" for factor in factors]
    if labels:
        sets = sparse.hstack([members[:, np.flatnonzero(is_indicator)], *baselines], "csc")
        yield sets, labels.__getitem__


def _absorbed_levels(equations: Equations) -> Iterator[_Levels]:
    """Yield each absorbed factor's levels: which rows are in each, and what names them."""
    for grouping, rows in zip(equations.model.groupings, equations.rows.members, strict=True):
        if grouping.absorbed:
            members = rows.indicators(len(grouping.levels)).tocsc()
            yield members, functools.partial(_absorbed_label, grouping)


def _absorbed_label(grouping: Grouping, place: int) -> str:
    return f"the level {str(grouping.levels[place])!r} of {grouping.name!r}"


def _regions(equations: Equations, closeness: Array) -> Iterator[_RowSet]:
    """Yield the fifths of a covariate that are mostly left out, leverage points aside."""
    model = equations.model
    x = equations.bulk_covariates
    x = x.reshape(len(closeness), *x.shape[-2:])
    in_bulk = equations.squared_radii <= 1
    rows_per_region = x.shape[1] // _REGIONS
    if rows_per_region == 0 or not x.shape[2]:
        return
    ranks = np.linspace(0, x.shape[1] - 1, rows_per_region * _REGIONS).astype(int)
    order = np.argsort(x.mT)[..., ranks]
    order = order.reshape(*order.shape[:2], _REGIONS, rows_per_region)
    sums, counts = (pick(each, order).sum(axis=3) for each in (closeness * in_bulk, in_bulk))
    overall = ((closeness * in_bulk).sum(axis=1) / in_bulk.sum(axis=1))[:, None, None]
    means = sums / np.maximum(counts, 1)
    low = _is_low(means, counts, overall, closeness.std(axis=1)[:, None, None])
    eligible = model.bulk.whitening.any(axis=2, keepdims=True) | bool(model.specification.function)
    names = [
        name
        for each in model.predictors
        if each.design
        for name in each.design.names or map("column {}".format, range(each.design.width))
    ]
    for k, j, region in np.argwhere(low & eligible):
        rows = order[k, j, region]
        place = model.bulk_columns[j]
        if place > len(names):  # an offset, which has no name
            continue
        centre = np.atleast_2d(model.units.centre)[k, place]
        unit = np.atleast_2d(model.units.bandwidth)[k, place]
        rows = rows[in_bulk[k, rows]]
        first, last = centre + unit * x[k, rows[[0, -1]], j]
        yield _RowSet(
            k, f"{names[place - 1]!r} from {first:.4g} to {last:.4g}", rows, is_level=False
        )
