"""From a piece of groups to a table of their estimates: in batches where possible."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.data import bandwidth
from mmd_scale.engine.batch.fits import Batcher, Fits
from mmd_scale.engine.diagnostics.convergence import UNEXPLAINED
from mmd_scale.engine.estimation.building import build_problem, declare
from mmd_scale.engine.problem import Problem
from mmd_scale.engine.settings import Settings
from mmd_scale.errors import REFUSALS
from mmd_scale.groups.base import Arguments, Groups, Piece, without_rows
from mmd_scale.models.base import Model
from mmd_scale.notes import Note, doubts, note
from mmd_scale.objectives.contamination import contamination
from mmd_scale.results.entries import COLUMNS, Entries, Entry, critical, derived, interval
from mmd_scale.results.fit import fit_problem
from mmd_scale.types import Array

#: What is kept of each group in words.
TEXTS = ("note", "note_codes", "remark")
#: Why a group may have no estimate, by the words of its refusal.
_CAUSES = {
    "empty": ("is empty", "has no rows"),
    "missing-values": ("holds NaN",),
    "constant": ("is constant",),
    "tiny": ("only one row", "too few rows"),
}


class Table(NamedTuple):
    """For some groups: ``COLUMNS`` for each entry and quantile; n, whether it converged, and the
    bandwidths; and the ``TEXTS``.
    """

    estimates: Array
    facts: Array
    texts: Array


def texts(notes: list[Note]) -> list[str]:
    grave = doubts(notes)
    remarks = (each.text for each in notes if each not in grave)
    return ["; ".join(e.text for e in grave), " ".join(e.code for e in grave), "; ".join(remarks)]


def refusal(error: Exception) -> list[str]:
    text = str(error)
    causes = (code for code, words in _CAUSES.items() if any(each in text for each in words))
    return [text, next(causes, "refused"), ""]


def posed(data: Any, settings: Settings, alpha: float | None = None) -> Problem:
    problem = build_problem(data, settings, alpha)
    if (count := problem.data.count) * problem.model.bandwidth.size <= problem.space.size:
        raise ValueError(f"too few rows: there are {count}, for {problem.space.size} parameters")
    return problem


@dataclass(frozen=True)
class Fitter:
    """The ``model`` and the ``columns`` are those of all the groups together."""

    settings: Settings
    model: Model
    columns: tuple[str, ...] | None
    levels: Array
    level: float

    @classmethod
    def of(cls, groups: Groups, settings: Settings, levels: Array, level: float) -> Fitter:
        """A fault of the arguments is raised here, once, and not noted for every group."""
        critical(level, math.inf)
        _, rows, model = declare(*groups.example(settings))
        bandwidth.given(settings.bandwidth, model.bandwidth.size)
        if len(levels) and (model.coefficients or model.d > 1):
            model.quantile(np.zeros(model.space.size), levels)  # which refuses them
        return cls(without_rows(settings), model, rows.columns, levels, level)

    @cached_property
    def layout(self) -> Entries:
        share, none = contamination(self.settings.estimate_contamination), np.empty(0)
        return Entries(self.model, share, none, none, none, math.inf, self.columns)

    @property
    def entries(self) -> list[Entry]:
        return self.layout.entries

    @cached_property
    def batcher(self) -> Batcher | None:
        return Batcher.of(self.model, self.settings)

    def blank(self, count: int) -> Table:
        estimates = np.full((count, len(self.entries) + len(self.levels), len(COLUMNS)), np.nan)
        facts = np.full((count, 2 + self.model.bandwidth.size), np.nan)
        facts[:, :2] = 0
        return Table(estimates, facts, np.tile(np.array(EMPTY, object), (count, 1)))

    def table(self, piece: Piece) -> Table:
        table, left = self.blank(len(piece.codes)), piece.sizes > 0
        if self.batcher and (x := piece.numbers(self.settings)) is not None:
            whole = np.r_[0, np.cumsum(~np.isnan(x).any(axis=1))]
            counts = np.diff(whole[np.r_[0, piece.sizes.cumsum()]])
            table.texts[left & (counts == 0)] = ALL_MISSING
            left &= counts > 0
            for which, sets in self._batches(piece, x, counts):
                if found := self.batcher.fits(sets):
                    self._write_batch(table, which[found.served], found, sets.shape[1])
                    left[which[found.served]] = False
        for k in np.flatnonzero(left).tolist():
            self.write_one(table, k, piece.arguments(k, self.settings), piece.sizes[k])
        return table

    def _batches(self, piece: Piece, x: Array, counts: Array) -> Iterator[tuple[Array, Array]]:
        """Groups that have equally many whole rows, and those rows (group, row, column)."""
        assert self.batcher
        x, starts = x[~np.isnan(x).any(axis=1)], counts.cumsum() - counts
        usable = (counts == piece.sizes) | (self.settings.nan_policy == "omit")
        for n in np.unique(counts[usable]).tolist():
            if most := self.batcher.most_sets(n):
                same = np.flatnonzero(usable & (counts == n))
                for which in np.array_split(same, -(-len(same) // most)):
                    sets = x[starts[which, None] + np.arange(n)]
                    if (finite := np.isfinite(sets).all(axis=(1, 2))).any():
                        yield which[finite], sets[finite]

    def _write_batch(self, table: Table, which: Array, found: Fits, n: int) -> None:
        assert self.batcher
        reach, share = critical(self.level, math.inf), self.layout.contamination
        for k, (_, p, place) in enumerate(self.entries):
            ends = interval(found.values[:, k], found.errors[:, k], *p.range(place), reach)
            ends = np.clip(ends, *p.uniform_on) if p.uniform_on else ends
            table.estimates[which, k] = np.column_stack(
                [found.values[:, k], found.stderr[:, k], *ends]
            )
        if len(self.levels):
            function = functools.partial(self.batcher.quantiles, found, self.levels)
            table.estimates[which, len(self.entries) :] = derived(
                function, share.own(found.thetas), found.covariance, reach, self.model.stepped
            )
        table.facts[which, :2], table.facts[which, 2], table.texts[which] = (
            (n, 1),
            found.bandwidth,
            "",
        )
        if share.estimated:
            table.texts[which[found.thetas[:, -1] == 0], 2] = note("no-contamination").text
        else:
            percents = np.round(100 * (1 - found.explained)) * (found.explained < 1 - UNEXPLAINED)
            for percent in np.unique(percents[percents > 0]):
                remark = note("unexplained", share=percent / 100).text
                table.texts[which[percents == percent], 2] = remark

    def write_one(self, table: Table, k: int, arguments: Arguments, size: int) -> None:
        try:
            fit = fit_problem(posed(*arguments))
        except REFUSALS as error:
            table.texts[k] = refusal(error)
            table.facts[k, 0] = size * (table.texts[k, 1] != "empty")
            return
        frame, labels = fit.to_frame(self.level), [entry.label for entry in self.entries]
        table.estimates[k, : len(labels)] = frame.reindex(labels)[list(COLUMNS)]
        if len(self.levels):
            table.estimates[k, len(labels) :] = fit.quantiles(self.levels, self.level)
        table.facts[k, :2], table.facts[k, 2:] = (fit.n, fit.converged), fit.bandwidth
        table.texts[k] = texts([*fit._notes, *self.absent(fit.columns)])

    def absent(self, columns: tuple[str, ...] | None) -> list[Note]:
        names = [name for name in self.columns or () if name not in (columns or (name,))]
        return [note("absent-levels", names=", ".join(names[:5]))] * bool(names)


EMPTY = "the group has no rows", "empty", ""
ALL_MISSING = "data is empty: every row has a missing value", "empty", ""
