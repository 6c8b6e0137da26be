"""Rows that the model could never give."""

from __future__ import annotations

import numpy as np

from mmd_scale.estimation.estimate import Estimate
from mmd_scale.families.classes import Classes
from mmd_scale.models.base import Model
from mmd_scale.notes import Note, NotesByGroup, Severity, note
from mmd_scale.regression.model import Regression
from mmd_scale.regression.observations import possible
from mmd_scale.regression.specification import HIGH, LOW
from mmd_scale.types import Array

_HEAP = 0.01  # the share of exact zeros from which they are too many to be slips in recording
# Rows outside the support look like part of the data if more distinct values than both of these
# lie close to the other rows. Codes for missing values are few, and mostly far.
_ADJOINING_SHARE, _ADJOINING_VALUES = 0.02, 4


def notes(estimate: Estimate) -> NotesByGroup:
    """Yield a note for each group that has rows outside the model's support."""
    problem = estimate.problem
    y = problem.data.samples[..., 0]
    outside, support = _outside(estimate)
    counted_exactly = estimate.findings is not None or problem.data.all_sampled
    counts = np.round(outside.mean(axis=1) * problem.data.count)
    if estimate.findings is not None:
        counts = np.array([each.outside for each in estimate.findings])
    for k in np.flatnonzero(counts).tolist():
        values, frequencies = np.unique(y[k, outside[k]], return_counts=True)
        commonest = values[np.argsort(-frequencies, kind="stable")[:3]]
        examples = ", ".join(_as_given(problem.model, value) for value in commonest)
        share = counts[k] / problem.data.count
        zero_share = frequencies[values == 0].sum() / y.shape[1]
        if problem.model.categorical:  # whose response of 0 is only the first label's number
            zero_share = 0.0
        outside_note = note(
            "outside-support",
            count=f"{'' if counted_exactly else 'about '}{counts[k]:,.0f}",
            share=share,
            support=support,
            model=problem.model.name,
            examples=examples and f", such as {examples}",
            advice=_advice(estimate, zero_share >= _HEAP),
        )
        yield k, _graded(estimate, outside_note, y[k], outside[k], zero_share)


def _as_given(model: Model, response: float) -> str:
    """Return a response as the user wrote it, which for a numbered class is its label."""
    family = model.family if isinstance(model, Regression) else None
    if isinstance(family, Classes) and family.name == "ordinal":  # with wrong labels or without
        response = float(family.labels[int(response)])
    return f"{response:.10g}"


def _outside(estimate: Estimate) -> tuple[Array, str]:
    """Return a mask of each group's sampled rows outside the support, and the support in words.

    A law without covariates is checked only at its lower end, and only if that end is fixed.
    """
    model = estimate.problem.model
    sample = estimate.problem.sample
    if isinstance(model, Regression):
        rows = model.split(estimate.problem.rows.subsample)
        limited = not rows.given.keys().isdisjoint((LOW, HIGH))
        support = "within the limits of truncated" if limited else model.family.support
        return np.atleast_2d(~possible(model.laws_at([0.0], rows), rows)), support
    y = estimate.problem.data.samples[..., 0]
    law = model.law
    if (
        law is None
        or "loc" not in model.fixed
        or not np.isfinite(law.a)
        or (law.a and "scale" in model.space.labels)
    ):
        return np.zeros(sample.shape[:2], bool), ""
    # SciPy's ``a`` is the lower end of the law with loc = 0 and scale = 1.
    end = model.fixed["loc"] + law.a * model.fixed.get("scale", 1)
    if model.continuous:
        return y <= end, f"over {end:g}"
    return y < end, f"at least {end:g}"


def _advice(estimate: Estimate, heaped: bool) -> str:
    """Return the note's closing advice: on a heap of zeros, on freeing loc, or none."""
    if heaped:
        return (
            ". If 0 is a state of its own, give zeros='hurdle', and if it stands for a value under "
            "a limit, censored="
        )
    if estimate.problem.model.law is None:
        return ""
    return ". If they are sound, free loc, with fixed={'loc': None}"


def _graded(estimate: Estimate, outside_note: Note, y: Array, outside: Array, zeros: float) -> Note:
    """Return the note as a warning if the rows look like part of the data, and not like faults.

    They do if they are a heap of zeros for which the user has not allowed, or if they are many,
    differ, and adjoin the other rows.

    ``y`` has one group's sampled responses, and ``outside`` marks those outside the support.
    ``zeros`` is the share of ``y`` that are both 0 and outside.
    """
    inner = y[~outside]
    outer = y[outside]
    near = outer
    if len(inner):  # near is within an interquartile range of the other rows
        gaps = np.abs(outer - np.clip(outer, inner.min(), inner.max()))
        upper_quartile, lower_quartile = np.quantile(inner, [0.75, 0.25])
        near = outer[gaps < upper_quartile - lower_quartile]
    heaped = zeros >= _HEAP and not estimate.problem.contamination.reported
    adjoining = len(np.unique(near)) > max(_ADJOINING_SHARE * len(y), _ADJOINING_VALUES)
    return outside_note._replace(severity=Severity.WARNING) if heaped or adjoining else outside_note
