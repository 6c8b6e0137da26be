"""Sampling on a surrogate of the loss, which one pass over the rows then checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.surrogate import Quadratic, Surrogate
from mmd_scale.posterior.base import Posterior
from mmd_scale.types import SampledLoss

#: The spread of the error in the log posterior, which moves a mean by at most so many deviations.
TOLERATED = 0.05
_CHECKED, _AMONG = 16, 200  # draws
_DEEP = 200  # how far the plateau must lie under the peak, in the log posterior


def posterior_on(
    estimate: Estimate, prepare: Callable[[SampledLoss | None], Posterior]
) -> Posterior:
    """``prepare`` makes the posterior on a loss that stands for every row, or on every row."""
    if estimate.problem.model.metric == "scores":  # whose frozen loss is known without any row
        return prepare(Quadratic(estimate.local.at, estimate.local.n))
    if not _suits(estimate):
        return prepare(None)
    few = estimate.problem.small_objective()
    posterior = prepare(Surrogate.around(estimate.local, few))
    error = _error(posterior)
    facts = {"surrogate_error": error, "scoring": "surrogate" if error <= TOLERATED else "exact"}
    posterior = posterior if error <= TOLERATED else prepare(None)
    return replace(posterior, facts={**posterior.facts, **facts})


def _suits(estimate: Estimate) -> bool:
    """Whether the posterior is one narrow peak, and every row dear."""
    problem, objective = estimate.problem, estimate.problem.objective()
    if problem.summary or problem.rule.asked is False or problem.rows.size <= 2 * SUBSAMPLE:
        return False
    if (
        objective.roughness
        or estimate.steps
        or estimate.local.undetermined.any()
        or not estimate.calibration
    ):
        return False
    alpha = problem.alpha or estimate.calibration.alpha
    return -alpha * estimate.local.at.value > _DEEP and not len(estimate.close_rivals(alpha).values)


def _error(posterior: Posterior) -> float:
    """The spread of the surrogate's error in the log posterior, at some draws. One pass.

    Half of them are those furthest out in one coordinate, where a rare level would show.
    """
    target, rngs = posterior.target, {0: np.random.default_rng([posterior.seed, 0x5A])}
    assert target
    drawn = posterior.sampler.run(rngs, _AMONG).draws[0]
    widest = np.argsort(-drawn.std(axis=0))[: _CHECKED // 4]
    far = np.r_[drawn[:, widest].argmin(axis=0), drawn[:, widest].argmax(axis=0)]
    thetas = target.corrected(
        drawn[np.r_[far, np.linspace(0, _AMONG - 1, _CHECKED // 2, dtype=int)]]
    )
    gaps = posterior.found.problem.objective().value(thetas) - target.loss.value(thetas)
    return float(np.nan_to_num(target.calibration.alpha * gaps.std(), nan=np.inf))
