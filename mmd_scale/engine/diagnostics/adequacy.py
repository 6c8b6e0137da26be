"""Whether the fitted law is like the rows that it reaches.

No model is exactly right, and with enough rows that always shows. So a misfit is a warning only
where it is large as well as clear, and otherwise a remark.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import chdtri

from mmd_scale.data.rows import Block
from mmd_scale.engine.diagnostics.convergence import UNEXPLAINED
from mmd_scale.engine.estimation.solving import Estimate
from mmd_scale.kernels.rescaled import Rescaled
from mmd_scale.notes import Note, Severity, note
from mmd_scale.types import Array

_ROWS, _PLACES = 2048, 256
CHANCE = 1e-4  # of a false alarm from each check
_LARGE_MISFIT = 0.15  # the relative error of the smoothed density
_LARGE_SHIFT = 0.4  # in standard deviations of the estimate from one row
OVERDISPERSED = 1.2  # a ratio of variances


def notes(found: Estimate) -> Iterator[Note]:
    problem = found.problem
    if not problem.contamination.estimated and found.explained < 1 - UNEXPLAINED:
        return  # that outliers have inflated it is known, and has its own remark
    if (
        law := problem.model.quadrature_points(
            problem.contamination.own(found.theta), problem.rows.subsample[:1]
        )
    ) is None and not problem.model.coefficients:
        return
    remarks = []
    if gap := 0.0 if problem.model.coefficients or law is None else _misfit(found, law):
        remarks.append((gap > _LARGE_MISFIT, note("misfit", model=problem.model.name, size=gap)))
    if moved := _shift(found):
        remarks.append((moved > _LARGE_SHIFT, note("bandwidth-dependent")))
    if remarks:
        large, gravest = max(remarks, key=lambda pair: pair[0])
        # Values that the user has fixed are an assumption, and may well be meant as a rough one.
        yield (
            gravest
            if large and not problem.model.constrained
            else gravest._replace(severity=Severity.REMARK)
        )


def noisiness(found: Estimate) -> float:
    """How much noisier the subsample is than independent rows, at the most."""
    return max(float(found.effects.max()), 1.0)


def _misfit(found: Estimate, law: Block) -> float:
    """The relative gap between the rows' smoothed density and the law's, where the law has mass.

    It is 0 where chance explains it. The law is scaled to fit best, so far outliers do not count.
    """
    problem, sample = found.problem, found.problem.rows.subsample[:_ROWS]
    counts = place_counts(law.weights)
    places, kernel = law.x[counts > 0], problem.model.units.kernel
    own = problem.contamination.own(found.theta)
    expected = problem.objective().criterion.rows(own, places, False)[1, :, 0]
    seen, squares = (kernel.field(places, sample, rates=r)[:, 0] / len(sample) for r in (1.0, 2.0))
    size, evidence = misfit(counts[counts > 0], expected, seen, squares, len(sample))
    return float(size) if evidence > noisiness(found) else 0.0


def place_counts(weights: Array) -> Array:
    """How many of some evenly spaced quantiles fall on each of a law's points."""
    totals = np.minimum(np.floor(weights.cumsum(axis=-1) * _PLACES + 0.5), _PLACES)
    totals[..., -1] = _PLACES
    return np.diff(totals, prepend=0)


def misfit(counts: Array, expected: Array, seen: Array, squares: Array, n: int) -> tuple[Any, Any]:
    """Its size; and the evidence for it, which chance seldom takes past 1."""
    scale = np.vecdot(counts, seen * expected) / np.vecdot(counts, expected**2)
    expected = expected * scale[..., None]
    # The kernel at twice the rate is its square, or for the others at least that.
    gap, noise = np.vecdot(counts, (seen - expected) ** 2), np.vecdot(counts, squares - seen**2) / n
    size = np.sqrt(np.abs(gap - noise) / np.vecdot(counts, expected**2))
    return size, gap / (chdtri(1, CHANCE) / 2 * noise)


def _shift(found: Estimate) -> float:
    """How far the estimate would move at half the bandwidth; 0 where chance explains it."""
    problem, sample = found.problem, found.problem.rows.subsample[: _ROWS // 2]
    if len(sample) < 10 * found.local.movable.sum() or not found.local.movable.any():
        return 0.0
    model = problem.model.with_kernel(Rescaled(problem.model.units.kernel, 0.5))
    scores = (
        replace(problem, model=model)
        .objective()
        .scores(found.theta, sample)[:, found.local.movable]
    )
    size, evidence = shift(scores)
    return float(size) if evidence > noisiness(found) else 0.0


def shift(scores: Array) -> tuple[Any, Any]:
    """How far from 0 the mean of some scores (..., row, p) is; and the evidence for that."""
    n, p = scores.shape[-2:]
    scores = scores / (np.sqrt((scores**2).mean(axis=-2, keepdims=True)) + 1e-300)
    mean, inverse = scores.mean(axis=-2), np.linalg.pinv(scores.mT @ scores / n, 1e-8, True)
    square = np.vecdot(mean, np.vecdot(inverse, mean[..., None, :]))
    return np.sqrt(square), n * square / chdtri(p, CHANCE)


def overdispersion(found: Estimate) -> Iterator[Note]:
    """Of the counts within six deviations of their means, beside counts from the fitted law."""
    problem, sample = found.problem, found.problem.rows.subsample
    own = problem.contamination.own(found.theta)
    if problem.model.count_moments(own, sample[:1]) is None:
        return
    many, rng = np.resize(sample, (4 * _ROWS, sample.shape[1])), np.random.default_rng(0)
    squares = []
    for rows in (sample, problem.model.simulated(own, many, rng)):
        mean, deviation = problem.model.count_moments(own, rows)  # type: ignore[misc]
        # With the unit added, one event where few are expected is not far out.
        each = (rows[:, 0] - mean) ** 2 / (deviation**2 + problem.model.units.bandwidth[0] ** -2.0)
        squares.append(np.minimum(each[each < 36], 9))
    seen, drawn = squares
    if len(seen) and len(drawn):
        error = drawn.std() * np.sqrt(noisiness(found) / len(seen) + 1 / len(drawn))
        if seen.mean() > max(OVERDISPERSED * drawn.mean(), drawn.mean() + 4.5 * error):
            yield note("overdispersed", model=problem.model.name)
