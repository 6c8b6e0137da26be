"""What is doubtful about an estimate. Every way of fitting or sampling reports these notes.

A check takes the estimate of some groups, and yields each note with its group's place. Checks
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
#: From the estimate of some groups to notes, each with its group's place.
Check = Callable[[Estimate], Iterable[tuple[int, Note]]]


def notes(estimate: Estimate) -> list[Note]:
    """Return the notes on one group's estimate."""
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
    """Return the coordinates that have no error: those left open, and all if it diverged."""
    diverged = [
        any(each.code in ("plateau", "not-converged") for each in group_notes)
        for group_notes in notes
    ]
    loose = estimate.local.undetermined
    return loose | np.reshape(diverged, (*loose.shape[:-1], 1))


def _keeps_tails(estimate: Estimate) -> bool:
    """Return whether the fit had the top rung to choose, so that a misfit does not bias it."""
    model = estimate.problem.model
    if not isinstance(model, ScoresRegression):
        return False
    return model.keeps_tails and model.rung is not None


def _as_of_the_law(cause: Note) -> Note:
    """Return a misfit as a remark. The estimates are the usual ones in spite of it."""
    if cause.code not in _MISFITS:
        return cause
    text = f"{cause.text}. The errors allow for this, and intervals for new responses do not"
    return Note(cause.code, Severity.REMARK, text)


def notes_by_group(estimate: Estimate) -> list[list[Note]]:
    """Return each group's notes. The general checks speak only where no known cause has."""
    faults: list[list[Note]] = [[] for _ in estimate.theta]
    causes = [list(estimate.problem.notes) for _ in faults]
    remarks = [[*each] for each in faults]

    def run(into: list[list[Note]], wanted: Iterable[bool], *checks: Check) -> None:
        """Run checks on the ``wanted`` groups, and add their notes to those groups' lists."""
        groups = np.flatnonzero(list(wanted))
        if len(groups):
            of_groups = estimate if len(groups) == len(into) else estimate.take(groups)
            for check in checks:
                for k, each in check(of_groups):
                    into[groups[k]].append(each)

    def without(code: str, lists: list[list[Note]]) -> list[bool]:
        """Return for each group whether it has no note with a code."""
        return [all(each.code != code for each in group_notes) for group_notes in lists]

    everywhere = [True] * len(faults)
    metric = estimate.problem.model.metric
    all_findings = () if estimate.findings is None else estimate.findings
    for notes_of_group, findings in zip(causes, all_findings, strict=False):
        notes_of_group += findings.notes
    with np.errstate(all="ignore"):
        run(faults, everywhere, convergence.faults)
        run(causes, everywhere, convergence.too_few, ties.notes, support.notes)
        sound = np.array(
            [all(each.severity < Severity.FAULT for each in group_notes) for group_notes in faults]
        )
        if metric == "response":  # whose kernel does not follow the law, or leave out leverage
            run(causes, without("plateau", faults), covariates.leverage, adequacy.overdispersion)
        run(causes, sound, dependence.notes)
        if metric == "response":
            run(causes, sound & without("leverage", causes), covariates.remote_rows)
        if metric == "scores":
            run(causes, without("tied-rows", causes), residuals.notes)
        elif metric == "response":
            without_doubts = [not doubts(group_notes) for group_notes in causes]
            run(causes, sound & without_doubts, convergence.shape, adequacy.notes)
        run(remarks, everywhere, convergence.remarks)
    if _keeps_tails(estimate):
        causes = [[_as_of_the_law(each) for each in group_notes] for group_notes in causes]
    # A cause comes before the fault that it led to.
    by_group = []
    for group_causes, group_faults, group_remarks in zip(causes, faults, remarks, strict=True):
        serious_causes = doubts(group_causes)
        slight_causes = [each for each in group_causes if not each.severity]
        by_group.append([*serious_causes, *ranked([*group_faults, *slight_causes, *group_remarks])])
    return by_group
