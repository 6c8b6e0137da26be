"""What is doubtful about an estimate. Every way of fitting or sampling reports these notes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from mmd_scale.engine.estimation import Estimate
from mmd_scale.inference import lattice
from mmd_scale.notes import Note, note, ranked

# A fit is on a plateau if it explains under this share of the rows, or is under the second share
# as close to them as they are to each other. A narrow law on one row can do the first alone.
_PLATEAU, _DISTANT = 0.05, 0.02
_UNEXPLAINED = 0.05  # the share of outliers from which a scale is inflated by over 5%


def notes(found: Estimate) -> list[Note]:
    found = found.bounded
    return ranked([*_faults(found), *found.problem.notes, *_remarks(found)])


def _faults(found: Estimate) -> Iterator[Note]:
    problem, local = found.problem, found.local
    own = problem.model.labels(problem.data.columns)
    labels = np.array([*own, *problem.space.labels[len(own) :]], object)
    closeness = problem.model.closeness(problem.rows.subsample)
    if found.explained < _PLATEAU or local.at.terms[1] < _DISTANT * closeness:
        yield note("plateau")
    elif local.undetermined.any():
        yield note("flat", names=", ".join(dict.fromkeys(labels[local.undetermined])))
    elif not found.converged:
        yield note("not-converged", name=labels[np.abs(local.step).argmax()])
    if found.steps is not None and len(found.steps.values) >= lattice.MOST_POINTS:
        yield note("loose-integer", names=", ".join(labels[problem.space.integer]))


def _remarks(found: Estimate) -> Iterator[Note]:
    contamination = found.problem.contamination
    if not contamination.estimated and _PLATEAU <= found.explained < 1 - _UNEXPLAINED:
        yield note("unexplained", share=1 - found.explained)
    if contamination.estimated and contamination.share(found.theta) == 0:
        yield note("no-contamination")
    if found.calibration and len(found.close_rivals(found.calibration.alpha).values):
        yield note("rival-minimum")
