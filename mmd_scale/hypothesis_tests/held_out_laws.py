"""Regressions ranked by the chance that they give to rows that they were not fitted to.

A row's loss is -log(1 + P / floor). P is a model's chance of what was seen of the row, and the
floor is the same for all the models. Near the laws that is the log score, which is the most
powerful. A bad row has a loss of 0 under each, and so favours none. That is a row which some model
leaves out for its covariates, or which stands apart from one model and is in the tails of all.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from mmd_scale import diagnostics
from mmd_scale.arrays import TINY, cuts
from mmd_scale.data.rows import CLUSTERS, PLACE, Block, Cleaner, Rows
from mmd_scale.data.splits import Splitter
from mmd_scale.data.survey import survey
from mmd_scale.errors import REFUSALS
from mmd_scale.estimation.building import declare, regression_on
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import estimate
from mmd_scale.families.classes import Classes
from mmd_scale.families.row_laws import RowLaws, normal_mass, score_of
from mmd_scale.hypothesis_tests.standings import (
    Standing,
    Standings,
    check_clusters,
    check_count,
    splitter_for,
)
from mmd_scale.objectives.variance import Variance, by_values
from mmd_scale.problems import censoring
from mmd_scale.problems.inputs import Inputs
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.conditional.model import regression_for
from mmd_scale.regression.equations import Equations
from mmd_scale.regression.identification import Redundant
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import cut_off, seen_exactly, widening_by_effects
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.regression.specification import CENSORED, CENSORED_TO
from mmd_scale.regression.tails import NEAREST
from mmd_scale.runtime import execution
from mmd_scale.types import Array, Frame

if TYPE_CHECKING:
    import pandas as pd

_FOLDS = 3  # each is held out once, and so costs one more fit of every model
_FLOOR = 0.0017  # the normal density at a score of 3.3, beyond which a row counts as an outlier
# An exact value is taken as an interval of this share of the response's spread, on either side.
_NARROW = 1e-6
_FAR = 8.0  # the normal score beyond which a law's slope is lost in rounding
ONE_RESPONSE = (
    "compare needs the same response in every formula. To compare y with log(y), give the "
    "families 'normal' and 'lognorm'"
)


class Candidate(NamedTuple):
    """A declared model, its own rows' cleaner, and its ``columns`` among all the models'.

    ``columns`` is its slice of the rows in which all the models' columns lie side by side, and
    ``names`` are the names of those columns.
    """

    model: ScoresRegression
    settings: Settings
    cleaner: Cleaner
    names: tuple[str, ...] | None
    columns: slice


class _Fit(NamedTuple):
    """A model that was fitted without one fold, and its theta."""

    model: ScoresRegression
    theta: Array


def standings(data: Any, entries: Mapping[str, Settings]) -> Standings:
    """Return each model's held-out loss, on the rows that all of them can use."""
    shared = next(iter(entries.values()))
    check_clusters(shared)
    candidates, rows, notes = _declared(data, entries)
    check_count(rows)
    folded = _with_folds(rows, splitter_for(rows, shared))
    fits = {}
    for label, candidate in candidates.items():
        try:
            estimates = [_fitted(candidate, folded, fold) for fold in range(_FOLDS)]
        except REFUSALS as error:
            notes[label] = str(error)
            continue
        faults = [fault.text for fitted in estimates for fault in diagnostics.faults(fitted)]
        notes[label] = faults[0] if 2 * len(faults) > _FOLDS else ""  # a rare fault is let pass
        fits[label] = [_Fit(_for_new_levels(each.problem.model), each.theta) for each in estimates]
    by_label = {label: Standing(note=notes[label]) for label in entries}
    if not fits:
        return Standings(by_label, rows)
    deviations = np.abs(rows.subsample[:, 0] - np.median(rows.subsample[:, 0]))
    spread = np.median(deviations) or deviations.mean()
    losses = _Losses([(candidates[label].columns, fits[label]) for label in fits], spread)
    means = folded.reduce(losses.total, "held-out") / folded.total_weight
    best = int(means.argmin())
    gaps = functools.partial(_gaps, losses, best)
    measured = Variance.of(rows, bool(shared.serial)).measured(
        by_values(gaps), folded, np.eye(len(fits))
    )
    errors = np.sqrt(np.abs(np.diag(measured.covariance)) / rows.count) * measured.widening
    errors[best] = 0.0
    for label, mean, error_of_gap in zip(fits, means, errors, strict=True):
        parameters = _parameter_count(fits[label][0].model)
        by_label[label] = Standing(mean, error_of_gap, parameters, notes[label])
    return Standings(by_label, rows)


def _for_new_levels(model: Any) -> Any:
    """Return the model in which an absorbed level without rows varies as the other levels do."""
    effects = list(model.effects)
    for k, (grouping, each) in enumerate(zip(model.groupings, effects, strict=True)):
        if grouping.absorbed:
            unseen = np.isnan(each.outlier_scores)
            spread = max(each.values[~unseen].var() - each.variances[~unseen].mean(), 0.0)
            variances = np.where(unseen[:, None, None], spread, each.variances)
            effects[k] = each._replace(variances=variances)
    return model.changed(effects=effects) if effects else model


def _left_out(model: ScoresRegression, x: Array, scores: Array) -> tuple[Array, Array]:
    """Return which raw rows a fit would leave out for their covariates, and which at all.

    ``scores`` are the rows' normal scores. Only a fit on the top rung has limits on those.
    """
    block = Block(model.units.standardise(x) if x.shape[1] == model.d else x)
    equations = Equations(model, block)
    remote = equations.leverage_weights(model.fitted_rung)[0] < 0.5  # most of the weight is lost
    limits = model.attachment
    if not (limits and model.fitted_rung.is_top):
        return remote, remote
    eligible = equations.within(limits.squared_radius, limits.lowest, limits.highest)[0]
    return remote, ~eligible | (scores < limits.low) | (scores > limits.high)


def _parameter_count(model: Any) -> int:
    """Return a model's number of parameters.

    A smooth counts by its degrees of freedom, a random factor by its variances and correlations,
    and an absorbed one by its levels less 1.
    """
    curves = [curve for each in model.predictors if each.design for curve in each.design.smooths]
    count = model.space.size - sum(len(c.columns) for c in curves) + sum(model.smoothness.values())
    for grouping, effects in zip(model.groupings, model.effects, strict=True):
        components = len(effects.spreads) + len(effects.correlations)  # 0 for an absorbed factor
        count += components or len(grouping.levels) - 1
    return round(count)


def _declared(
    data: Frame | pd.Series, entries: Mapping[str, Settings]
) -> tuple[dict[str, Candidate], Rows, dict[str, str]]:
    """Return the models, their columns side by side as surveyed rows, and why any is refused."""
    candidates, notes = {}, {}
    columns = []
    start = 0
    inputs: Inputs | None = None
    for label, settings in entries.items():
        responses_alone, censored = censoring.taken_apart(data, vars(settings))
        settings = replace(settings, **censored)
        try:
            inputs, own_rows, model = declare(responses_alone, settings)
        except REFUSALS as error:
            notes[label] = str(error)
            continue
        assert isinstance(model, ScoresRegression)
        own_columns = inputs.columns(model, None)
        columns += own_columns
        place = slice(start, start + sum(each.width for each in own_columns))
        start = place.stop
        settings = replace(settings, serial=False, clusters=None, estimate_contamination=False)
        candidates[label] = Candidate(model, settings, own_rows.cleaner, own_rows.columns, place)
    if inputs is None:
        raise ValueError(next(iter(notes.values())))
    rows = survey(inputs.rows_with_metadata(columns, None, settings.nan_policy))[0].persisted()
    responses = np.column_stack([_responses(each, rows.subsample) for each in candidates.values()])
    if (responses != responses[:, :1]).any():
        raise ValueError(ONE_RESPONSE)
    return candidates, rows, notes


def _responses(candidate: Candidate, x: Array) -> Array:
    """Return a model's responses, with the labels of classes in their place if those are whole.

    Another model's chance of such a label is that of an interval one count wide.
    """
    y, family = x[:, candidate.columns.start], candidate.model.family
    labels = np.array(family.labels if isinstance(family, Classes) else ())
    are_whole = len(labels) and labels.dtype.kind in "iuf" and (labels % 1 == 0).all()
    return labels[y.astype(int)] if are_whole else y


def _mapped(rows: Rows, function: Any, label: str) -> list[Any]:
    """Return a function of each part and its first row's number, as tasks if the rows are lazy."""
    run = functools.partial(execution.task, label, function) if rows.lazy else function
    return [run(*pair) for pair in zip(rows.parts, rows.starts, strict=True)]


def _with_folds(rows: Rows, splitter: Splitter) -> Rows:
    """Return the rows with a last column for their fold."""
    parts = _mapped(rows, functools.partial(_labelled, splitter, rows.cleaner), "split")
    cleaner = replace(rows.cleaner, counted_before={})
    return replace(rows, parts=parts, d=rows.d + 1, cleaner=cleaner, copied=True)


def _labelled(splitter: Splitter, cleaner: Cleaner, part: Any, start: int) -> Block:
    """Return one part's cleaned rows, with each row's fold as a last column."""
    block = cleaner(part, start)
    splits = splitter.parts(block._replace(extra={**block.extra, PLACE: block.places}))
    return Block.joined(
        [
            split._replace(x=np.c_[split.x, np.full(len(split.x), k % _FOLDS)])
            for k, split in enumerate(splits)
        ]
    )


def _training(
    columns: slice, row_metadata_names: Sequence[str], fold: int, block: Block, _: int
) -> Array:
    """Return a block's rows outside one fold: a model's columns, and then its row metadata."""
    training_rows = np.column_stack(
        [block.x[:, columns], *(block.extra[name] for name in row_metadata_names)]
    )
    return training_rows[block.x[:, -1] != fold]


def _fitted(candidate: Candidate, folded: Rows, fold: int) -> Estimate:
    """Return the estimate without one fold. A coefficient that only that fold settles is 0."""
    row_metadata_names = tuple(
        name for name in candidate.cleaner.row_metadata if name not in CLUSTERS
    )
    cleaner = replace(candidate.cleaner, row_metadata=row_metadata_names, omit=False)
    model = candidate.model
    parts = _mapped(
        folded, functools.partial(_training, candidate.columns, row_metadata_names, fold), "split"
    )
    lengths = None if folded.lazy else list(map(len, parts))
    rows = Rows(parts, model.d, lengths, cleaner, columns=candidate.names)
    while True:
        try:
            return estimate(
                regression_on(rows, model, candidate.settings, None, allow_separation=True)
            )
        except Redundant as fault:
            label = None if fault.code == "tiny" else _coefficient_named_in(model, str(fault))
            if not label:
                raise
            fresh = regression_for(model.specification, model.given | {label: 0.0})
            model = fresh.changed(ladder=model.ladder, keeps_tails=model.keeps_tails)


def _coefficient_named_in(model: Regression, message: str) -> str | None:
    """Return the last free coefficient that a refusal names."""
    labels = [
        label
        for each in model.predictors
        if each.design
        for name, label in zip(each.design.names or (), each.labels, strict=True)
        if repr(name) in message and label not in model.given
    ]
    return labels[-1] if labels else None


@dataclass(frozen=True)
class _Losses:
    """Computes held-out rows' losses under each model, of shape (rows, models), when called.

    For each model, ``fits`` has its columns, and its fitted model and theta without each fold.
    ``spread`` is the responses' typical distance from their median, which sets the width of the
    interval that stands for an exact value. The rows' last column is their fold.
    """

    fits: list[tuple[slice, list[_Fit]]]
    spread: float

    def __call__(self, x: Array) -> Array:
        ends, remote, apart = self._held_out_scores(x)
        low, high = cut_off(ends)
        sizes = np.abs(np.clip(0, low, high))  # of the score nearest to 0 in each interval
        bad = remote | (apart & (sizes > NEAREST).all(axis=0))
        # The floor is a density, so it is multiplied by the width of the row's interval of scores.
        # That width is averaged over the models that find the row near, so that all have one floor.
        near = (sizes < _FAR) & ~bad
        widths = (np.minimum(high - low, 1) * near).sum(axis=0) / np.maximum(near.sum(axis=0), 1)
        return -np.log1p(near * normal_mass(low, high) / (_FLOOR * widths + TINY)).T

    def _held_out_scores(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the ends of the rows' intervals of scores, (2, models, rows), and two masks.

        Each row is scored by the fits without its fold. The masks are the rows that some model
        leaves out for their covariates, and those that some model leaves out for any reason.
        """
        ends = np.zeros((2, len(self.fits), len(x)))
        remote, apart = np.zeros((2, len(x)), bool)
        for fold in range(_FOLDS):
            in_the_fold = x[:, -1] == fold
            if not in_the_fold.any():
                continue
            rows = x[in_the_fold]
            models = [fits[fold].model for _, fits in self.fits]
            unit = max((each.response_unit for each in models if each.family.discrete), default=0.0)
            for k, (columns, fits) in enumerate(self.fits):
                model, theta = fits[fold]
                scores = self._scores(model, theta, rows[:, columns], unit)
                ends[:, k, in_the_fold] = scores
                is_remote, is_apart = _left_out(model, rows[:, columns], np.clip(0, *scores))
                remote[in_the_fold] |= is_remote
                apart[in_the_fold] |= is_apart
        return ends, remote, apart

    def _scores(self, model: ScoresRegression, theta: Array, x: Array, unit: float) -> Array:
        """Return the ends of the interval of normal scores that each row was seen in, as (2, rows).

        If any model is of counts, that interval is one count wide: ``unit`` in the responses.
        Otherwise ``unit`` is 0, and the interval is narrow.
        """
        units, y = model.units, x[:, 0]
        if x.shape[1] == model.d:
            x = units.standardise(x)
        rows = model.split(x)
        if unit:
            half_width = np.full(len(y), 0.5 * unit / model.response_unit)
        else:
            scale = np.minimum(self.spread, np.where(y, np.abs(y), np.inf))
            # The second term keeps the interval of a large response from vanishing in rounding.
            half_width = np.where(seen_exactly(rows), _NARROW * scale + 1e-14 * np.abs(y), 0.0)
        low = rows.y - half_width
        high = np.maximum(rows.given.get(CENSORED_TO, rows.y), rows.y) + half_width
        with np.errstate(all="ignore"):
            laws = model.laws(theta, x)
            side = rows.given.get(CENSORED, 0)
            low_scores = np.where(side < 0, -np.inf, _score_at(laws, low))
            high_scores = np.where(side > 0, np.inf, _score_at(laws, high))
            widening = widening_by_effects(model, theta, rows, known=True) if model.effects else 1
        return np.reshape([low_scores, high_scores], (2, -1)) / widening

    def total(self, block: Block) -> Array:
        """Return each model's weighted sum of losses over a block."""
        totals = np.zeros(len(self.fits))
        for cut in cuts(len(block.x), 8):  # a row needs several temporary numbers
            totals += block.weights[cut] @ self(block.x[cut])
        return totals


def _gaps(losses: _Losses, best: int, x: Array) -> Array:
    """Return each row's loss under each model less the best's, of shape (rows, models)."""
    row_losses = losses(x)
    return row_losses - row_losses[:, [best]]


def _score_at(laws: RowLaws, y: Array) -> Array:
    """Return the laws' normal scores at y, with each count's mass spread evenly around it."""
    if not laws.family.discrete:
        return laws.score(y)
    count = np.floor(y + 0.5)
    share_under = y + 0.5 - count
    before = laws.score(count - 1)
    if not share_under.any():
        return before
    after = laws.score(count)
    below, above = (
        (1 - share_under) * ndtr(side * before) + share_under * ndtr(side * after)
        for side in (1, -1)
    )
    return score_of(below, above)
