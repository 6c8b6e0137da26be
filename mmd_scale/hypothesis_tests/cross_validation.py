"""Laws without covariates, ranked by their loss on rows that they were not fitted to."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mmd_scale import diagnostics
from mmd_scale.arrays import cuts
from mmd_scale.data import bandwidth as bandwidths
from mmd_scale.data.early_summary import EarlySummary
from mmd_scale.data.rows import Block, Cleaner, Rows
from mmd_scale.data.splits import PARTS, Splitter
from mmd_scale.data.summarised import Summarised
from mmd_scale.data.summary import Grid, Summary
from mmd_scale.data.summary_rule import SummaryRule
from mmd_scale.data.survey import Empty, survey
from mmd_scale.errors import REFUSALS
from mmd_scale.estimation.building import (
    ONE_COLUMN_TOLERANCE,
    aimed_bound,
    build_problem,
    in_standard_units,
    known_bandwidth,
)
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import bounded, estimate
from mmd_scale.families.catalogue import resolve
from mmd_scale.hypothesis_tests.standings import (
    Standing,
    Standings,
    check_clusters,
    check_count,
    splitter_for,
)
from mmd_scale.kernels import kernel_named
from mmd_scale.models.gaussian import NormalMixture
from mmd_scale.objectives.variance import Variance, by_values
from mmd_scale.problems.inputs import ROW_METADATA, Inputs
from mmd_scale.problems.settings import Settings
from mmd_scale.regression.specification import GIVEN_OPTIONS
from mmd_scale.types import Array

# A model is fitted to the fewest parts that hold this many rows, and to at most half of the parts.
# A small training set makes a needless parameter costly, so the simpler of two true models wins.
_TRAINING_ROWS = 250
# The survey's summary is made before the bandwidth is known. It serves one this many times smaller
# than a block suggests. That is twice a fit's margin, to allow for the narrowest of the models.
_MARGIN = 4.0
_NUMBERS_PER_ROW = 128  # a round allowance for the temporary arrays of one row's loss


def standings(data: Any, settings: Settings, entries: Mapping[str, Settings]) -> Standings:
    """Return each law's held-out loss, under one kernel for them all."""
    validation = _CrossValidation.of(data, settings, list(entries.values()))
    held_out = {label: validation.held_out_loss(entry) for label, entry in entries.items()}
    fitted = (label for label, each in held_out.items() if not np.isnan(each.loss))
    best_first = sorted(fitted, key=lambda label: held_out[label].loss)
    errors = {}
    if best_first:
        best, *others = (held_out[label] for label in best_first)
        errors = dict(zip(best_first, [0.0, *validation.errors(best, others)], strict=True))
    by_label = {}
    for label, each in held_out.items():
        parameters = each.fits[0].problem.reported_space.size if each.fits else None
        by_label[label] = Standing(each.loss, errors.get(label, np.nan), parameters, each.note)
    return Standings(by_label, validation.rows, validation.bandwidth)


class HeldOutLoss(NamedTuple):
    """One model's held-out loss in each split, and its fit to each training set.

    ``note`` describes a refusal or a common fault, or is empty. A model that has failed has losses
    of NaN, and one that was refused has no fits either.
    """

    losses: Array
    fits: list[Estimate]
    note: str

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    def by_row(self, x: Array) -> Array:
        """Return each row's loss, averaged over the fits. The rows are in the user's units."""
        return np.mean([_row_losses(fitted, x) for fitted in self.fits], axis=0)


@dataclass(frozen=True)
class _CrossValidation:
    """Rows that are split into parts, so that models can be fitted to some and judged on others.

    ``cells`` are the summaries of the parts, where those stand for the rows.
    """

    rows: Rows
    settings: Settings
    bandwidth: Array
    splitter: Splitter
    cells: list[Summary] | None

    @classmethod
    def of(cls, data: Any, settings: Settings, entries: Sequence[Settings]) -> _CrossValidation:
        """Return the data surveyed and cut into parts, with one bandwidth for all the entries.

        That takes one pass for one column whose rows are counted, and two for other summaries.
        """
        for name in (*GIVEN_OPTIONS, "link", "absorb"):
            if getattr(settings, name) is not None:
                raise ValueError(f"{name} is for a regression: give covariates, or a formula")
        check_clusters(settings)
        rows = Inputs.of(data, None, vars(settings)).rows(settings.nan_policy)
        kernel = kernel_named(settings.kernel)
        rule = SummaryRule.of(settings.summary, kernel, rows.d)
        early_splitter = None
        if rule.wants(rows) and rows.d == 1 and rows.lengths and len(rows.parts) > 1:
            early = EarlySummary(kernel, ONE_COLUMN_TOLERANCE, _MARGIN)
            early_splitter = splitter_for(rows, settings, early)
        rows, early_summaries = survey(rows, early_splitter)
        check_count(rows)
        bandwidth = _one_bandwidth(rows, settings, entries)
        cells: Any = None
        if rule.wants(rows):
            grid = Grid.within(aimed_bound(rows.count, rows.d, None), kernel, bandwidth)
            cells = _summaries_of_parts(rows, settings, grid, early_summaries)
        splitter = splitter_for(rows, settings)
        if rule.outcome(rows, cells and Summary.merge(cells)).summary:
            return cls(rows, settings, bandwidth, splitter, cells)
        return cls(rows.persisted(), settings, bandwidth, splitter, None)

    @functools.cached_property
    def _splits(self) -> list[tuple[Any, Rows]]:
        """For each split, the data to fit and the surveyed rows to judge that fit on."""
        parts = self.splitter.filled(self.rows)
        fitted_parts = min(
            math.ceil(_TRAINING_ROWS * len(parts) / self.rows.count), len(parts) // 2
        )
        rotations = [np.roll(parts, -k).tolist() for k in range(len(parts))]
        too_few = ValueError("there are too few clusters or rows to hold some out")
        if not fitted_parts:
            raise too_few
        try:
            return [
                (self._to_fit(order[:fitted_parts]), self._points(order[fitted_parts:]))
                for order in rotations
            ]
        except Empty:
            raise too_few from None

    def _merged(self, which: Sequence[int]) -> Summary:
        """Return the summary of some parts together, or refuse one that has no rows."""
        assert self.cells
        merged = Summary.merge([self.cells[k] for k in which])
        assert merged
        if not merged.count:
            raise Empty("a part has no rows")
        return merged

    def _points(self, which: Sequence[int]) -> Rows:
        """Return some parts as surveyed rows, or as the points of their summary."""
        if self.cells:
            return self._merged(which).standing_for(self.rows)
        return survey(self.splitter.some(self.rows, which))[0]

    def _to_fit(self, which: Sequence[int]) -> Any:
        """Return some parts as data for a fit: their rows, or a ``Summarised`` of them."""
        if not self.cells:
            return self._points(which)
        cells = self._merged(which)
        return Summarised(
            n=cells.count,
            left_out=0,
            columns=self.rows.columns,
            kernel=kernel_named(self.settings.kernel),
            finest=None,
            cells=cells,
            sample=self.rows.subsample,  # which only gives the starts
            priorities=np.empty(0),
            order_effect=1.0,
        )

    def held_out_loss(self, entry: Settings) -> HeldOutLoss:
        """Return one model's held-out losses and fits. The losses are NaN if it has failed."""
        # The parts already carry their weights and counts, so the options for those are cleared.
        shared: dict[str, Any] = dict.fromkeys(ROW_METADATA) | {"bandwidth": self.bandwidth}
        entry = replace(entry, serial=False, summary=None if self.cells else False, **shared)
        splits = self._splits
        try:
            fits = [bounded(estimate(build_problem(data, entry))) for data, _ in splits]
        except REFUSALS as error:
            return HeldOutLoss(np.full(len(splits), np.nan), [], str(error))
        faults = [each for fitted in fits for each in diagnostics.faults(fitted)]
        fits = list(map(_without_background, fits))
        losses = [_mean_loss(fitted, rows) for fitted, (_, rows) in zip(fits, splits, strict=True)]
        if len(faults) * 2 < len(splits):  # a fault in under half of the fits is let pass
            return HeldOutLoss(np.array(losses), fits, "")
        failed = sum(each.code == "plateau" for each in faults) * 2 >= len(splits)
        return HeldOutLoss(np.array(losses) * (np.nan if failed else 1), fits, faults[0].text)

    def errors(self, best: HeldOutLoss, others: Sequence[HeldOutLoss]) -> Array:
        """Return the standard error of each other model's loss less the best one's.

        It adds the variance from the rows that judge to that from the rows that were fitted.
        """
        if not others:
            return np.empty(0)
        gaps = functools.partial(_gaps, best, others)
        variance = Variance.of(self.rows, bool(self.settings.serial))
        if variance.plain:
            points = self._points(range(PARTS))
            sums = points.reduce(functools.partial(_sums_and_squares, gaps), "differences")
            mean, square = sums / points.total_weight
            row_variances = np.maximum(square - mean**2, 0)
        else:
            measured = variance.measured(by_values(gaps), self.rows, np.eye(len(others)))
            row_variances = np.diag(measured.covariance)
        split_variances = np.array([np.var(each.losses - best.losses, ddof=1) for each in others])
        return np.sqrt(row_variances / self.rows.count + split_variances / len(best.losses))


def _summaries_of_parts(rows: Rows, settings: Settings, grid: Grid, early: Any) -> Any:
    """Return each part's summary on a grid.

    They come from the survey's ``early`` summaries if those are fine enough, or else from a pass.
    """
    if early and all(max(part.by_width) <= grid.widths[0] for part in early):
        return [grid.merge([each.summary for each in part.by_width.values()]) for part in early]
    splitter = splitter_for(rows, settings, grid)
    return rows.reduce(splitter.summarise, "summarise", splitter.merge)


def _one_bandwidth(rows: Rows, settings: Settings, entries: Sequence[Settings]) -> Array:
    """Return the narrowest bandwidth of any model's own fit, so that none is blurred."""
    given = bandwidths.given(settings.bandwidth, rows.d, rows.columns)
    if given is not None:
        return given
    candidates = []
    for entry in entries:
        with contextlib.suppress(*REFUSALS):  # its own row will say why
            model = resolve(entry.model, entry.fixed, rows.d)
            known = known_bandwidth(model, settings, rows.columns)
            candidates.append(
                in_standard_units(model, model.admitted(rows), settings, known).bandwidth
            )
    return np.min(candidates or [bandwidths.by_rule(settings.bandwidth, rows.subsample)], axis=0)


def _without_background(estimate: Estimate) -> Estimate:
    """Return the estimate without any part of its model that only describes outliers.

    Where outliers are allowed for, a model gains nothing by describing them.
    """
    contamination, model = estimate.problem.contamination, estimate.problem.model
    if not (contamination.estimated and isinstance(model, NormalMixture)):
        return estimate
    theta = model.without_background(contamination.without_share(estimate.theta))
    return replace(estimate, theta=contamination.joined(theta, contamination.share(estimate.theta)))


def _row_losses(estimate: Estimate, x: Array) -> Array:
    """Return an estimate's loss at each of some rows in the user's units."""
    units = estimate.problem.model.units
    objective = estimate.problem.objective()
    z = Cleaner(centre=units.centre, scale=units.bandwidth).standardise(x)
    losses = [objective.by_row(estimate.theta, z[cut]) for cut in cuts(len(z), _NUMBERS_PER_ROW)]
    return np.concatenate(losses) if losses else np.empty(0)


def _mean_loss(estimate: Estimate, rows: Rows) -> float:
    """Return an estimate's loss over some held-out rows."""
    units = estimate.problem.model.units
    objective = replace(
        estimate.problem.objective(), rows=rows.standardised(units.centre, units.bandwidth)
    )
    return float(objective.value(estimate.theta[None])[0])


def _gaps(best: HeldOutLoss, others: Sequence[HeldOutLoss], x: Array) -> Array:
    """Return each row's loss under each other model less the best's, of shape (rows, others)."""
    return np.column_stack([each.by_row(x) for each in others]) - best.by_row(x)[:, None]


def _sums_and_squares(gaps: Any, block: Block) -> Array:
    """Return a block's weighted sums of the differences in loss, and of their squares."""
    differences = gaps(block.x)
    return np.stack([block.weights @ differences, block.weights @ differences**2])
