"""What is doubtful about an estimate. Every way of fitting or sampling reports these notes.

A check takes the estimate of some groups, and yields each note with its group's index. Checks
work on the subsample, or on a summary. Only a parameter at an extreme value costs a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from mmd_scale.diagnostics import (
    adequacy,
    convergence,
    covariates,
    dependence,
    dispersion,
    residuals,
    support,
    ties,
)
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.estimation.solving import bounded
from mmd_scale.notes import Note, Severity, doubts, ranked
from mmd_scale.regression.scores_metric import ScoresRegression
from mmd_scale.types import Array

# The codes of the notes which say that the law does not suit the rows.
_MISFITS = ("excess-zeros", "long-tails", "misfit", "overdispersed", "tied-rows")
#: From the estimate of some groups to notes, each with its group's index.
Check = Callable[[Estimate], Iterable[tuple[int, Note]]]


def notes(estimate: Estimate) -> list[Note]:
    """Return the notes on one group's estimate. One that rests on a prior has none."""
    if estimate.by_prior:
        return []
    return notes_by_group(bounded(estimate).take(None))[0]


def faults(estimate: Estimate) -> list[Note]:
    """Return the reasons why one group's estimate may be no minimum."""
    candidates = [
        *estimate.problem.notes,
        *(each for _, each in convergence.faults(estimate.take(None))),
    ]
    return [each for each in candidates if each.severity == Severity.FAULT]


def without_errors(estimate: Estimate, notes: list[list[Note]]) -> Array:
    """Return a mask of the coordinates that get no standard error, given each group's notes.

    They are the undetermined ones, and all of a group that is on a plateau or has not converged.
    """
    diverged = [
        any(each.code in ("plateau", "not-converged") for each in group_notes)
        for group_notes in notes
    ]
    loose = estimate.local.undetermined
    return loose | np.reshape(diverged, (*loose.shape[:-1], 1))


def _keeps_tails(estimate: Estimate) -> bool:
    """Return whether the fit could choose the top rung, so that a misfit does not bias it."""
    model = estimate.problem.model
    if not isinstance(model, ScoresRegression):
        return False
    return model.keeps_tails and model.rung is not None


def _misfit_as_remark(cause: Note) -> Note:
    """Return a note of a misfit as a remark, and any other note as it is.

    It is for fits whose estimates are the usual ones in spite of a misfit.
    """
    if cause.code not in _MISFITS:
        return cause
    text = f"{cause.text}. The errors allow for this, and intervals for new responses do not"
    return Note(cause.code, Severity.REMARK, text)


def notes_by_group(estimate: Estimate) -> list[list[Note]]:
    """Return each group's notes, with a cause before the fault that it led to."""
    faults, causes, remarks = _Notes(estimate), _Notes(estimate), _Notes(estimate)
    for k, of_group in enumerate(causes.by_group):
        of_group += estimate.problem.notes
        if estimate.findings is not None:
            of_group += estimate.findings[k].notes
    with np.errstate(all="ignore"):
        faults.add(convergence.faults)
        _add_causes(causes, faults)
        remarks.add(convergence.remarks)
    if _keeps_tails(estimate):
        causes.by_group = [list(map(_misfit_as_remark, each)) for each in causes.by_group]
    return list(map(_in_order, causes.by_group, faults.by_group, remarks.by_group))


class _Notes:
    """Some notes on each group of an estimate, to which checks add."""

    def __init__(self, estimate: Estimate) -> None:
        self.estimate = estimate
        self.by_group: list[list[Note]] = [[] for _ in estimate.theta]

    def add(self, *checks: Check, where: Array | bool = True) -> None:
        """Run checks on the groups in a mask, and add their notes."""
        groups = np.flatnonzero(np.broadcast_to(where, len(self.by_group)))
        if not len(groups):
            return
        every_group = len(groups) == len(self.by_group)
        estimate = self.estimate if every_group else self.estimate.take(groups)
        for check in checks:
            for k, each in check(estimate):
                self.by_group[groups[k]].append(each)

    def lack(self, code: str) -> Array:
        """Return which groups have no note with a code."""
        return np.array([all(each.code != code for each in notes) for notes in self.by_group])

    def are_under(self, severity: Severity) -> Array:
        """Return which groups have only notes that are less severe than some ``severity``."""
        return np.array(
            [all(each.severity < severity for each in notes) for notes in self.by_group]
        )


def _add_causes(causes: _Notes, faults: _Notes) -> None:
    """Run the checks that name a cause. The general ones speak only where no known cause has."""
    metric = causes.estimate.problem.model.metric
    has_no_fault = faults.are_under(Severity.FAULT)
    causes.add(convergence.too_few, ties.notes, support.notes)
    if metric == "response":  # whose kernel does not follow the law, or leave out leverage
        causes.add(covariates.leverage, dispersion.notes, where=faults.lack("plateau"))
    noisy = ~convergence.noiseless(causes.estimate)
    causes.add(dependence.notes, where=has_no_fault & noisy)
    if metric == "scores":
        causes.add(residuals.notes, where=causes.lack("tied-rows") & noisy)
    if metric == "response":
        causes.add(covariates.remote_rows, where=has_no_fault & causes.lack("leverage"))
        without_doubts = causes.are_under(Severity.WARNING)
        causes.add(convergence.not_quadratic, adequacy.notes, where=has_no_fault & without_doubts)


def _in_order(causes: list[Note], faults: list[Note], remarks: list[Note]) -> list[Note]:
    """Return one group's notes: the causes that warn, and then the others by their severity."""
    slight_causes = [each for each in causes if each.severity == Severity.REMARK]
    return [*doubts(causes), *ranked([*faults, *slight_causes, *remarks])]
