"""The density exp(-alpha L) times the prior, calibrated, and normal laws at its modes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmd_scale.engine.estimation.estimate import Estimate
from mmd_scale.engine.posterior.scale_mixture import ScaleMixture
from mmd_scale.inference.calibration import Calibration
from mmd_scale.inference.newton import measure
from mmd_scale.inference.proposal import normalised
from mmd_scale.inference.target import Target
from mmd_scale.models.priors import Prior
from mmd_scale.notes import Note, note
from mmd_scale.objectives.contamination import CONTAMINATION
from mmd_scale.types import Array, SampledLoss

# Each mode is a component of the proposal, whose cost grows with their number.
_MOST_STEPS, _MOST_RIVALS = 60, 6
# A model that spreads out without end has a loss of 0. Unless the log posterior there is this
# far under its peak, the plateau's great volume can hold some of the mass.
_SHALLOW = 30


class Gibbs(NamedTuple):
    """``normals`` are means and covariances in z, and ``masses`` their rough shares.

    The posterior is ``shallow`` if the loss's plateau may hold some of its mass.
    """

    target: Target
    normals: list[tuple[Array, Array]]
    masses: Array
    prior_draws: Array
    notes: list[Note]
    shallow: bool = False

    @classmethod
    def of(
        cls, found: Estimate, laws: Mapping[str, Any] | None, loss: SampledLoss | None = None
    ) -> Gibbs:
        """On every row, unless another ``loss`` stands for them."""
        problem = found.problem
        calibration, notes = _calibration(found)
        # On clean rows the contamination is on its bound, and a posterior that is cut there
        # misplaces the other parameters. So it may pass the bound, and is clipped when drawn.
        laws = {**problem.model.prior, **(laws or {})}
        exact = problem.alpha or CONTAMINATION in laws
        space = problem.space if exact else problem.contamination.space(problem.model.space, -1.0)
        prior = Prior(space, laws, found.theta, list(found.labels))
        if isinstance(loss, ScaleMixture):  # which is calibrated as it stands
            target = Target.around(loss, prior, Calibration(loss.n), found.theta, loss.hessian)
            normal = target.normal_near(found.theta, loss.hessian)
            return cls(target, [normal], np.ones(1), target.z(prior.draws), [])
        hessian = found.local.at.hessian
        target = Target.around(
            loss or problem.objective(), prior, calibration, found.theta, hessian
        )
        shallow = -calibration.alpha * found.local.at.value < _SHALLOW and found.steps is None
        return cls(target, *_modes(found, target, prior), target.z(prior.draws), notes, shallow)


def _calibration(found: Estimate) -> tuple[Calibration, list[Note]]:
    if found.problem.alpha:
        return Calibration(found.problem.alpha), []
    if found.calibration is None:
        return Calibration(float(found.local.n)), [note("uncalibrated")]
    if len(found.close_rivals(found.calibration.alpha).values):
        return Calibration(found.calibration.alpha), [note("calibrated-at-one-minimum")]
    return found.calibration, []


def _modes(found: Estimate, target: Target, prior: Prior) -> tuple[list[Any], Array]:
    """A normal law at each minimum that may matter, and its rough share of the posterior."""
    alpha, local = target.calibration.alpha, found.local
    modes = [(found.theta, 0.0, local.at.hessian)]
    rivals = found.rivals if not prior.plain else found.close_rivals(alpha)
    if found.steps is not None:
        order = np.argsort(found.steps.values)[:_MOST_STEPS]
        # The loss is a staircase in an integer coordinate, and a step's variance is 1/12.
        hessian = local.at.hessian * np.outer(local.movable, local.movable)
        hessian += np.diag(~local.movable * 12 / alpha)
        modes = [(found.steps.thetas[i], found.steps.values[i], hessian) for i in order]
    elif target.calibration.correction is None:
        small = found.problem.small_objective()
        for theta, value in zip(rivals.thetas[:_MOST_RIVALS], rivals.values, strict=False):
            modes.append((theta, value, measure(small, theta, local.movable).at.hessian))
    normals = [target.normal_near(theta, hessian) for theta, _, hessian in modes]
    means, covariances = (np.array(each) for each in zip(*normals, strict=True))
    logs = target.log_prior(means) + np.linalg.slogdet(covariances)[1] / 2
    logs = np.maximum(logs, -1e300) - alpha * np.array([value for _, value, _ in modes])
    return normals, normalised(logs)
