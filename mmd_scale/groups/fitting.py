"""Fitting one task's groups, and writing their estimates into a table.

Small groups with equally many rows are fitted together as a stack: one array of shape (groups,
rows, columns). Any other group is fitted by itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmd_scale import diagnostics
from mmd_scale.data import bandwidth
from mmd_scale.errors import REFUSALS, Refusal, abridged
from mmd_scale.estimation.building import (
    build_problem,
    build_stacked,
    declare,
    longest_stacked,
)
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import estimate_groups, within_bounds
from mmd_scale.groups.base import Arguments, Groups, Piece, without_rows
from mmd_scale.models.base import Law, Model
from mmd_scale.notes import Note, Severity, doubts, note
from mmd_scale.objectives.contamination import contamination
from mmd_scale.problems.problem import Problem
from mmd_scale.problems.settings import Settings
from mmd_scale.regression import Regression
from mmd_scale.results import regressions
from mmd_scale.results.entries import Entries, Entry
from mmd_scale.results.intervals import COLUMNS, check_level
from mmd_scale.types import Array

#: The columns of a Table's ``texts``: a group's warnings, their codes, and its milder notes.
TEXTS = ("note", "note_codes", "remark")
NOTE_CODES = TEXTS.index("note_codes")
#: The ``TEXTS`` of a group with no rows, and of one with no complete rows.
EMPTY = "the group has no rows", "empty", ""
_ALL_MISSING = "data is empty: every row has a missing value", "empty", ""
#: The columns of a Table's ``facts``.
COUNT, CONVERGED, BANDWIDTHS = 0, 1, slice(2, None)
_MOST_NAMED = 5  # absent levels that a note lists
_STACKED_NUMBERS = 2**17  # about the most groups x rows x columns in a stack, to stay in a cache


class Table(NamedTuple):
    """The results of some groups, with a first axis of groups in each array.

    ``estimates`` has the ``COLUMNS`` of each entry and then of each quantile. ``facts`` has n,
    whether the fit converged, and the bandwidths. ``texts`` has the ``TEXTS``.
    """

    estimates: Array
    facts: Array
    texts: Array


def texts(notes: list[Note]) -> list[str]:
    """Return the ``TEXTS`` of a group that has these notes."""
    warnings = doubts(notes)
    words = "; ".join(warning.text for warning in warnings)
    codes = " ".join(warning.code for warning in warnings)
    remarks = "; ".join(each.text for each in notes if each not in warnings)
    return [words, codes, remarks]


def refusal(error: Exception) -> list[str]:
    """Return the ``TEXTS`` of a group whose fit was refused with this error."""
    return [str(error), error.code if isinstance(error, Refusal) else "refused", ""]


def problem_of_one_group(data: Any, settings: Settings, alpha: float | None = None) -> Problem:
    """Return one group's problem. A group with no more numbers than parameters is refused."""
    return _with_enough_rows(build_problem(data, settings, alpha))


def _with_enough_rows(problem: Problem) -> Problem:
    """Return the problem, or refuse a law that has no more numbers than parameters."""
    if isinstance(problem.model, Regression):  # which has checked that for itself
        return problem
    count = problem.data.count
    if count * problem.model.responses <= problem.reported_space.size:
        message = f"too few rows: there are {count}, for {problem.reported_space.size} parameters"
        raise Refusal(message, "tiny", groups=True)
    return problem


@dataclass(frozen=True)
class Fitter:
    """Fits groups with the same settings, and writes their results into a Table.

    The ``model`` and the ``columns`` are those of all the groups together. ``probabilities`` are
    those of the quantiles to report, and ``level`` is the coverage of the intervals.
    """

    settings: Settings
    model: Model
    columns: tuple[str, ...] | None
    probabilities: Array
    level: float
    #: The options with a value for each row, each with its column if it named one.
    named: Mapping[str, str | None]

    @classmethod
    def of(cls, groups: Groups, settings: Settings, probabilities: Array, level: float) -> Fitter:
        """Return the fitter for some groups.

        A fault of the arguments is raised here, once, and not noted for every group.
        """
        check_level(level)
        inputs, rows, model = declare(*groups.example(settings))
        bandwidth.given(settings.bandwidth, model.bandwidth.size)  # which refuses a wrong one
        if len(probabilities) and (model.coefficient_count or model.responses > 1):
            # Such a model has no quantiles, and raises its own error.
            model.quantile(np.zeros(model.space.size), probabilities)
        return cls(without_rows(settings), model, rows.columns, probabilities, level, inputs.named)

    @cached_property
    def layout(self) -> Entries:
        """Entries without values, which give the names and shapes of what is reported."""
        share = contamination(self.settings.estimate_contamination)
        empty = np.empty(0)
        return Entries(self.model, share, empty, empty, empty, math.inf, self.columns)

    @property
    def entries(self) -> list[Entry]:
        """The entries that are reported for every group."""
        return self.layout.entries

    @property
    def several_bandwidths(self) -> bool:
        """Whether each column has a bandwidth of its own."""
        return self.model.bandwidth_by_column or np.unique(self.settings.bandwidth).size > 1

    @cached_property
    def longest_stacked(self) -> int:
        """The most rows that a group may have to be fitted in a stack, or 0 if none can be.

        A design that learns from its rows, as a spline does, differs from group to group.
        """
        learns = any(design.learns for design in regressions.designs(self.model))
        return 0 if learns else longest_stacked(self.model, self.settings)

    def blank(self, count: int) -> Table:
        """Return a Table of ``count`` groups, each marked as having no rows."""
        estimates = np.full(
            (count, len(self.entries) + len(self.probabilities), len(COLUMNS)), np.nan
        )
        facts = np.full((count, BANDWIDTHS.start + self.model.bandwidth.size), np.nan)
        facts[:, [COUNT, CONVERGED]] = 0
        return Table(estimates, facts, np.tile(np.array(EMPTY, object), (count, 1)))

    def table(self, piece: Piece) -> Table:
        """Return the Table of a piece's groups, fitted in stacks where they can be."""
        table = self.blank(len(piece.codes))
        for k in self._write_stacks(table, piece).tolist():
            self.write_one(table, k, piece.arguments(k, self.settings), piece.sizes[k])
        return table

    def _write_stacks(self, table: Table, piece: Piece) -> Array:
        """Fit and write the groups that can be stacked. Return the others' places in the piece."""
        pending = piece.sizes > 0
        if not (pending & (piece.sizes <= self.longest_stacked)).any():
            return np.flatnonzero(pending)
        try:
            _, rows, model = declare(*piece.together(self.settings))
            x = np.concatenate(rows.parts, dtype=float)
        except REFUSALS:  # each group will say why
            return np.flatnonzero(pending)
        complete = ~np.isnan(x).any(axis=1)
        group_of_row = np.repeat(np.arange(len(pending)), piece.sizes)
        complete_counts = np.bincount(group_of_row[complete], minlength=len(pending))
        table.texts[pending & (complete_counts == 0)] = _ALL_MISSING
        pending = complete_counts > 0
        stackable = (complete_counts == piece.sizes) | (self.settings.nan_policy == "omit")
        stackable[group_of_row[np.isinf(x).any(axis=1)]] = False
        if rows.cleaner.requirement:  # a group that fails it is refused alone, with the cause
            stackable[group_of_row[complete & ~rows.cleaner.requirement.test(x[:, 0])]] = False
        stackable &= pending & (piece.sizes <= longest_stacked(model, self.settings))
        x = x[complete]
        starts = complete_counts.cumsum() - complete_counts
        for n in np.unique(complete_counts[stackable]).tolist():
            same_size = np.flatnonzero(stackable & (complete_counts == n))
            stack_count = math.ceil(len(same_size) * n * rows.d / _STACKED_NUMBERS)
            for members in np.array_split(same_size, stack_count):
                stack = x[starts[members, None] + np.arange(n)]
                pending[self._write_stack(table, members, stack, model, rows.columns)] = False
        return np.flatnonzero(pending)

    def _write_stack(
        self, table: Table, places: Array, x: Array, model: Law | Regression, columns: Any
    ) -> Array:
        """Fit stacked groups, but for any that are refused. Return the places of those written.

        ``x`` has the shape (groups, rows, columns), and ``columns`` names its last axis.
        ``places`` has each group's place in the table.
        """
        if not len(places):
            return places
        try:
            problem = _with_enough_rows(build_stacked(x, model, columns, self.settings))
            self._write(table, places, problem)
        except REFUSALS as error:
            # This is a mask of the groups at fault, True for all of them, or None if unknown.
            refused: Any = error.groups if isinstance(error, Refusal) else None
            if np.shape(refused) == places.shape:
                masks_to_retry = [~np.asarray(refused)]
            elif refused is True or len(places) == 1:
                return places[:0]
            else:  # halving finds the groups at fault
                in_first_half = np.arange(len(places)) < len(places) // 2
                masks_to_retry = [in_first_half, ~in_first_half]
            return np.hstack(
                [
                    self._write_stack(table, places[chosen], x[chosen], model, columns)
                    for chosen in masks_to_retry
                ]
            )
        return places

    def write_one(self, table: Table, k: int, arguments: Arguments, size: int) -> None:
        """Fit one group of ``size`` rows, and write its results or its refusal in row k."""
        try:
            self._write(table, np.array([k]), problem_of_one_group(*arguments))
        except REFUSALS as error:
            table.estimates[k] = np.nan
            table.facts[k, BANDWIDTHS] = np.nan
            table.texts[k] = refusal(error)
            table.facts[k, COUNT] = 0 if table.texts[k, NOTE_CODES] == "empty" else size
            table.facts[k, CONVERGED] = False

    def _write(self, table: Table, table_rows: Array, problem: Problem) -> None:
        """Solve a problem of one group or a stack, and write the results in ``table_rows``."""
        for in_problem, unbounded in estimate_groups(problem):
            for in_part, estimate in within_bounds(unbounded):
                self._write_estimate(table, table_rows[in_problem[in_part]], estimate)

    def _write_estimate(self, table: Table, table_rows: Array, estimate: Estimate) -> None:
        """Write an estimate's values, intervals and notes in ``table_rows``."""
        entries = Entries.of(estimate)
        notes = diagnostics.notes_by_group(estimate)
        values = entries.values(estimate.theta)
        errors = entries.standard_errors(
            estimate.small_sample.strength, diagnostics.without_errors(estimate, notes)
        )
        columns = np.stack([values, errors, *entries.ends(values, errors, self.level)], axis=-1)
        places = self._entry_places(entries)
        for k, entry in enumerate(self.entries):
            if entry.label in places:
                table.estimates[table_rows, k] = columns[:, places[entry.label]]
        if len(self.probabilities):
            quantiles = entries.quantiles(self.probabilities, errors, self.level)
            table.estimates[table_rows, len(self.entries) :] = quantiles
        table.facts[table_rows, COUNT] = estimate.problem.data.count
        table.facts[table_rows, BANDWIDTHS] = entries.model.reported_bandwidth
        table.facts[table_rows, CONVERGED] = [
            all(each.severity < Severity.FAULT for each in group_notes) for group_notes in notes
        ]
        absent = self.absence_notes(entries)
        table.texts[table_rows] = [texts([*group_notes, *absent]) for group_notes in notes]

    def _entry_places(self, entries: Entries) -> dict[str, int]:
        """Return the place of each of a group's entries, by its label among all the groups."""
        renamed = self.shared_cut_names(entries.model)
        labels = (entry.label for entry in entries.entries)
        return {renamed.get(label, label): k for k, label in enumerate(labels)}

    def shared_cut_names(self, model: Model) -> dict[str, str]:
        """Return a map from the cut points of one group's ordinal model to their names among all.

        A cut point is numbered by the class under it. So in a group that lacks the first class,
        "cut1" is the others' "cut2". The map is empty for any other model.
        """
        if self.model.name != "ordinal":
            return {}
        assert isinstance(self.model, Regression) and isinstance(model, Regression)
        numbers = {label: k for k, label in enumerate(regressions.class_labels(self.model), 1)}
        under_a_cut = enumerate(regressions.class_labels(model)[:-1], 1)
        return {f"cut{k}": f"cut{numbers.get(label, 0)}" for k, label in under_a_cut}

    def absence_notes(self, entries: Entries) -> list[Note]:
        """Return a list with one note if a group lacks some entries, or else an empty list."""
        present = self._entry_places(entries)
        names = [entry.label for entry in self.entries if entry.label not in present]
        return [note("absent-levels", names=abridged(names, _MOST_NAMED))] if names else []
