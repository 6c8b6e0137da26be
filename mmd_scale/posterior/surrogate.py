"""Sampling on a surrogate: an approximation of the loss that needs no pass over all the rows.

One pass then measures its error, and the loss itself is sampled if that is too large.
"""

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
#: a posterior mean by at most this many of its standard deviations.
TOLERATED = 0.05
_TRIAL_DRAWS = 200  # from the surrogate's posterior, enough that some lie in its tails
_CHECKED_DRAWS = 16  # of those, at which the error is measured. Each costs a sum over all the rows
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
    if objective.roughness or estimate.integer_minima:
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
    target = posterior.target
    assert target
    rngs = {0: np.random.default_rng([posterior.seed, streams.SURROGATE_CHECK])}
    drawn = posterior.sampler.run(rngs, _TRIAL_DRAWS).draws[0]
    widest_coordinates = np.argsort(-drawn.std(axis=0))[: _CHECKED_DRAWS // 4]  # two draws each
    columns = drawn[:, widest_coordinates]
    extremes = np.r_[columns.argmin(axis=0), columns.argmax(axis=0)]
    evenly_spaced = np.linspace(0, _TRIAL_DRAWS - 1, _CHECKED_DRAWS // 2, dtype=int)
    thetas = target.corrected(drawn[np.r_[extremes, evenly_spaced]])
    gaps = posterior.estimate.problem.objective().value(thetas) - target.loss.value(thetas)
    return float(np.nan_to_num(target.calibration.alpha * gaps.std(), nan=np.inf))
