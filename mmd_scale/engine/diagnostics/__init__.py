"""What is doubtful about an estimate. Every way of fitting or sampling reports these notes.

No check reads the data again: each works on the subsample, or on a summary.
"""

from __future__ import annotations

import numpy as np

from mmd_scale.engine.diagnostics import adequacy, convergence, covariates, dependence, ties
from mmd_scale.engine.estimation.solving import Estimate
from mmd_scale.notes import Note, Severity, doubts, ranked


def notes(found: Estimate) -> list[Note]:
    """The general checks speak only where no known cause has."""
    found = found.bounded
    with np.errstate(all="ignore"):
        faults = list(convergence.faults(found))
        causes = [*found.problem.notes, *convergence.too_few(found), *ties.notes(found)]
        if not any(each.code == "plateau" for each in faults):
            causes += [*covariates.leverage(found), *adequacy.overdispersion(found)]
        sound = not any(each.severity == Severity.FAULT for each in faults)
        if sound:
            causes += dependence.notes(found)
        if sound and not any(each.code == "leverage" for each in causes):
            causes += covariates.remote_rows(found)
        if sound and not doubts(causes):
            causes += [*convergence.shape(found), *adequacy.notes(found)]
    # A cause comes before the fault that it led to.
    return [
        *doubts(causes),
        *ranked([*faults, *(c for c in causes if not c.severity), *convergence.remarks(found)]),
    ]
