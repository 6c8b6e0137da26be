"""A curve whose caller has said nothing of its noise, which may be uneven, rounded or absent.

Under one normal noise, a narrow kernel would take the loudest stretch of good points for outliers.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mmd_scale.engine import diagnostics
from mmd_scale.engine.estimation.building import build_problem
from mmd_scale.engine.estimation.estimate import Estimate
from mmd_scale.engine.estimation.solving import estimate
from mmd_scale.engine.problem import Problem
from mmd_scale.engine.settings import Settings
from mmd_scale.models.conditional import Conditional
from mmd_scale.notes import Note
from mmd_scale.regression.conditional.curves import alike
from mmd_scale.regression.scores_metric import Rung
from mmd_scale.types import Array

KEPT = 4.0  # normal scores, within which a point counts as good
_NOISE = "the noise"  # which can be no argument's name
_LEAST_NOISE = 1e-11  # of the responses, so that points without any noise have an answer
_WIDE = Rung(6.5)  # under which a point 14 deviations out counts 1%
# Over the root of the rows: how far the logarithms of two kernels' noise differ once in 500 fits.
_CHANCE = 1.7
# Noise grows with the signal if at the curve's top it is so many times the rest, and under this
# share of the top's height. More than that is a stretch of outliers.
_LOUDER, _OF_THE_HEIGHT = 2.5, 0.15
_TOP = 7  # points at least, whose median a few outliers cannot move
# The chances of taking outliers that lie at random for a pattern. The second holds where a wide
# kernel finds so many times the noise, since a mistake then costs most.
_UNEVEN, _CLEARLY_UNEVEN, _MUCH_WIDER = 0.05, 1e-3, 2.0
# Normal scores have a median size of 0.67. Under this one, a few outliers have set the noise.
_HOLLOW = 0.2


def curve_estimate(
    curve: Conditional, table: Array, y: Array, sigma: Array
) -> tuple[Estimate, list[Note]]:
    """Return the estimate, whose last parameter is a multiple of ``sigma``, and its notes."""

    def posed(start: dict[str, Any], least: float) -> Problem:
        noise, bounds = max(float(np.std(y / sigma)), 2 * least), {_NOISE: (least, None)}
        own = replace(curve, start=start | {_NOISE: noise}, bounds={**curve.bounds, **bounds})
        return build_problem(y, Settings(model=own, covariates=table, serial=False))

    least = _LEAST_NOISE * (float(np.quantile(np.abs(y / sigma), 0.75)) or 1.0)
    least = max(least, _rounding(y) / 2 / float(np.median(sigma)))
    found, usual = _on_the_best_kernel(posed(dict(curve.start), least))
    for _ in range(3):
        if not (loud := _noise_at_the_top(found, table, y, sigma)):
            break
        found, usual = _on_the_best_kernel(posed(dict(curve.start), least := loud))
    if _values(found)[-1] < 1.5 * least:  # and so the residuals are of no normal law
        return found, diagnostics.faults(found)
    return found, [each for each in diagnostics.notes(found) if usual or each.code != "misfit"]


def _values(found: Estimate) -> Array:
    model: Any = found.problem.model
    return model.entries(found.theta[None])[0]


def _rounding(y: Array) -> float:
    """Return the step of responses that often tie and lie on one grid, and else 0."""
    gaps = np.diff(np.unique(y))
    if not 0 < len(gaps) < 0.8 * len(y):
        return 0.0
    steps = gaps / gaps.min()
    return float(gaps.min()) * bool(np.mean(np.abs(steps - steps.round()) < 1e-3) > 0.7)


def _noise_at_the_top(found: Estimate, table: Array, y: Array, sigma: Array) -> float:
    """Return the noise where the curve is furthest from its middle, if that is loud, and else 0."""
    model: Any = found.problem.model
    curve = model.function.predictors((values := _values(found))[None], table)[0, 0]
    heights = np.abs(curve - np.median(curve)) / sigma
    top = np.argsort(heights)[-max(_TOP, int((heights > heights.max() / 2).sum())) :]
    # The curve may pass through as many of them as it has parameters, which then say nothing.
    sizes = np.sort(np.abs((y - curve) / sigma)[top])
    loud = 1.4826 * float(np.median(sizes[min(model.coefficients, len(sizes) // 3) :]))
    return loud * bool(_LOUDER * values[-1] < loud < _OF_THE_HEIGHT * heights[top].mean())


def _on_the_best_kernel(problem: Problem) -> tuple[Estimate, bool]:
    """Return the usual estimate, or a wide kernel's if that has no outliers to fear; and which."""
    found = estimate(problem)
    wide = estimate(replace(problem, model=problem.model.changed(ladder=(_WIDE,))))
    model: Any = wide.problem.model
    rows = model.split(sample := problem.rows.subsample)
    narrow, broad = (model.laws(each.theta, sample).score(rows.y)[0] for each in (found, wide))
    # The points that only the wide kernel keeps decide: outliers would lie at random.
    scores, x = np.clip(narrow, -KEPT, KEPT)[kept := np.abs(broad) < KEPT], rows.x[None, kept]
    widening = _values(wide)[-1] / _values(found)[-1]
    chance = _UNEVEN if widening < _MUCH_WIDER else _CLEARLY_UNEVEN
    uneven = any(alike((each - each.mean())[None], x, chance)[0] for each in (scores, scores**2))
    floored = _values(found)[-1] < 2 * model.function.ends[0, -1]  # so most residuals are slight
    uneven &= bool(floored or widening < _MUCH_WIDER or np.median(np.abs(broad)) > _HOLLOW)
    # With few rows a narrower kernel often seems more precise by chance.
    same = np.log(widening) < _CHANCE / (problem.rows.count - model.coefficients) ** 0.5
    return (wide, not uneven) if (uneven or same) and wide.converged else (found, True)
