"""Sampling on a surrogate of the loss, which one pass over the rows then checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mmd_scale.data.survey import SUBSAMPLE
from mmd_scale.estimation.estimate import Estimate
from mmd_scale.inference.surrogate import Quadratic, Surrogate
from mmd_scale.posterior import streams
from mmd_scale.posterior.base import Posterior
from mmd_scale.types import SampledLoss

#: The largest standard deviation of a surrogate's error in the log posterior. Such an error moves
#: a posterior mean by at most so many of its standard deviations.
TOLERATED = 0.05
# The error is measured at so many of the trial draws. Each of those costs a sum over all the rows.
_CHECKED_DRAWS, _TRIAL_DRAWS = 16, 200
# Far from the data the loss is flat. A surrogate is wrong there, so that plateau must lie this far
# under the peak of the log posterior, and hold no mass. To hold some, it would need 10^87 times
# the peak's volume.
_PLATEAU_DEPTH = 200


def posterior_on(
    estimate: Estimate, prepare: Callable[[SampledLoss | None], Posterior]
) -> Posterior:
    """Return the posterior on a surrogate of the loss if that is close enough, or on the loss.

    ``prepare`` makes a posterior from a surrogate, or from None for the problem's own loss. A fit
    on normal scores always gets its quadratic, which is not checked.
    """
    if estimate.problem.model.metric == "scores":  # whose frozen loss is known without any row
        return prepare(Quadratic(estimate.local.at, estimate.local.n))
    if not _surrogate_can_pay(estimate):
        return prepare(None)
    on_the_subsample = estimate.problem.small_objective()
    posterior = prepare(Surrogate.around(estimate.local, on_the_subsample))
    error = _surrogate_error(posterior)
    facts = {"surrogate_error": error, "scoring": "surrogate" if error <= TOLERATED else "exact"}
    posterior = posterior if error <= TOLERATED else prepare(None)
    return replace(posterior, facts={**posterior.facts, **facts})


def _surrogate_can_pay(estimate: Estimate) -> bool:
    """Return whether a surrogate can pay: there are many rows, and one smooth, narrow peak."""
    problem, objective = estimate.problem, estimate.problem.objective()
    if problem.summary or problem.rule.asked is False or problem.rows.size <= 2 * SUBSAMPLE:
        return False
    if objective.roughness or estimate.steps:
        return False
    if estimate.local.undetermined.any() or not estimate.calibration:
        return False
    alpha = problem.alpha or estimate.calibration.alpha
    depth = -alpha * estimate.local.at.value
    return depth > _PLATEAU_DEPTH and not len(estimate.close_rivals(alpha).values)


def _surrogate_error(posterior: Posterior) -> float:
    """Return the standard deviation of the surrogate's error in the log posterior, in one pass.

    It is taken over some draws. Half of them are those furthest out in one coordinate, where a rare
    level would show.
    """
    target, rngs = (
        posterior.target,
        {0: np.random.default_rng([posterior.seed, streams.SURROGATE_CHECK])},
    )
    assert target
    drawn = posterior.sampler.run(rngs, _TRIAL_DRAWS).draws[0]
    widest = np.argsort(-drawn.std(axis=0))[: _CHECKED_DRAWS // 4]
    far = np.r_[drawn[:, widest].argmin(axis=0), drawn[:, widest].argmax(axis=0)]
    evenly_spaced = np.linspace(0, _TRIAL_DRAWS - 1, _CHECKED_DRAWS // 2, dtype=int)
    thetas = target.corrected(drawn[np.r_[far, evenly_spaced]])
    gaps = posterior.estimate.problem.objective().value(thetas) - target.loss.value(thetas)
    return float(np.nan_to_num(target.calibration.alpha * gaps.std(), nan=np.inf))
